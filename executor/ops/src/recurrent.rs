//! `RNN`, `GRU` and `LSTM`: one driver that takes a cell along each sequence.

mod activation;
mod cell;
mod linear_attention;

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape, View, bail, ensure, show_shape};

use self::activation::Activation;
use self::cell::{Cell, Kind, Weights};
use crate::number::Float;
use crate::pace::Pace;
use crate::shape::may_be_equal;
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("GRU", (3, 6), |attributes| {
        Recurrent::build(Kind::Gru { linear_before_reset: attributes.flag("linear_before_reset", false)? }, attributes)
    }),
    Definition::new("LSTM", (3, 8), |attributes| {
        Recurrent::build(Kind::Lstm { couples_gates: attributes.flag("input_forget", false)? }, attributes)
    }),
    Definition::new("LinearAttention", (3, 6), linear_attention::LinearAttention::build),
    Definition::new("RNN", (3, 6), |attributes| Recurrent::build(Kind::Plain, attributes)),
];

const INPUT_WEIGHTS: usize = 1;
const HIDDEN_WEIGHTS: usize = 2;
const BIAS: usize = 3;
const LENGTHS: usize = 4;
const INITIAL_HIDDEN: usize = 5;
const INITIAL_MEMORY: usize = 6;
const PEEPHOLES: usize = 7;

struct Recurrent {
    kind: Kind,
    /// For each direction, whether it runs backwards.
    reversed: &'static [bool],
    batch_first: bool,
    hidden_size: Dim,
    clip: f32,
    /// Those of each direction in turn.
    activations: Vec<Activation>,
}

/// The sizes of one evaluation, and where things are in its layout.
struct Layout {
    batch_first: bool,
    steps: usize,
    batch: usize,
    directions: usize,
    features: usize,
    hidden: usize,
}

impl Layout {
    fn input(&self, step: usize, row: usize) -> usize {
        self.features * if self.batch_first { row * self.steps + step } else { step * self.batch + row }
    }

    fn state(&self, direction: usize, row: usize) -> usize {
        self.hidden * if self.batch_first { row * self.directions + direction } else { direction * self.batch + row }
    }

    fn output(&self, step: usize, direction: usize, row: usize) -> usize {
        match self.batch_first {
            true => ((row * self.steps + step) * self.directions + direction) * self.hidden,
            false => step * self.directions * self.batch * self.hidden + self.state(direction, row),
        }
    }
}

impl Recurrent {
    fn build(kind: Kind, attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let directions: [(_, &[bool]); 3] =
            [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
        let reversed = attributes.choice("direction", &directions)?;
        let (layout, clip) = (attributes.int_or("layout", 0)?, attributes.float_or("clip", f32::INFINITY)?);
        ensure!(matches!(layout, 0 | 1), "attribute 'layout' is {layout}, but must be 0 or 1");
        ensure!(clip > 0.0, "attribute 'clip' is {clip}, but must be positive");
        Ok(Box::new(Self {
            kind,
            reversed,
            batch_first: layout == 1,
            hidden_size: attributes.int("hidden_size")?.map_or(Dim::Unknown, Dim::Known),
            clip,
            activations: Activation::read(attributes, kind.default_activations(), reversed.len())?,
        }))
    }

    /// Puts a time or direction size and the batch size in the layout's order, or takes them back out of it.
    fn arranged<T>(&self, first: T, second: T) -> (T, T) {
        if self.batch_first { (second, first) } else { (first, second) }
    }

    /// Writes every step's output, and takes `states`, hidden and memory, from their first values to their last.
    fn run<T: Float>(
        &self,
        operands: &Inputs<'_>,
        layout: &Layout,
        states: &mut [Vec<T>; 2],
        outputs: &mut [T],
    ) -> Result<()> {
        let (inputs, lengths) = (operands.numbers::<T>(0)?, operands.optional_numbers::<i64>(LENGTHS));
        let weights = [INPUT_WEIGHTS, HIDDEN_WEIGHTS, BIAS, PEEPHOLES]
            .map(|index| operands.optional_numbers::<T>(index).unwrap_or_default());
        let mut pace = Pace::new(operands);
        outputs.fill(T::ZERO);
        let activations = self.activations.chunks_exact(self.kind.default_activations().len());
        for (direction, (&reversed, activations)) in self.reversed.iter().zip(activations).enumerate() {
            let [input, hidden, bias, peepholes] = weights.each_ref().map(|all| {
                let len = all.len() / layout.directions;
                &all[direction * len..][..len]
            });
            let (weights, work) = (Weights { input, hidden, bias, peepholes }, input.len() + hidden.len());
            let mut cell = Cell::new(self.kind, weights, activations, self.clip, layout.hidden);
            for row in 0..layout.batch {
                let (steps, length) = (layout.steps, lengths.as_ref().map_or(layout.steps as i64, |all| all[row]));
                ensure!((0..=steps as i64).contains(&length), "sequence length {length} is not from 0 to {steps}");
                let [hidden, memory] =
                    states.each_mut().map(|state| &mut state[layout.state(direction, row)..][..layout.hidden]);
                // ONNX leaves the last state of an empty sequence open, and ONNX Runtime gives zeros.
                if length == 0 {
                    hidden.fill(T::ZERO);
                    memory.fill(T::ZERO);
                }
                for turn in 0..length as usize {
                    let step = if reversed { length as usize - 1 - turn } else { turn };
                    cell.advance(&inputs[layout.input(step, row)..][..layout.features], hidden, memory);
                    outputs[layout.output(step, direction, row)..][..layout.hidden].copy_from_slice(hidden);
                    pace.spend(work)?;
                }
            }
        }
        Ok(())
    }

    fn eval_as<T: Float>(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let shape = operands.get(0)?.shape;
        let (steps, batch) = self.arranged(shape[0], shape[1]);
        let (directions, hidden) = (self.reversed.len(), operands.get(HIDDEN_WEIGHTS)?.shape[2]);
        let layout = Layout { batch_first: self.batch_first, steps, batch, directions, features: shape[2], hidden };
        results[0].admit(T::DTYPE, &[2, directions, batch, hidden])?;
        let mut states = [INITIAL_HIDDEN, INITIAL_MEMORY].map(|index| match operands.optional_numbers(index) {
            Some(initial) => heap::owned(initial),
            None => heap::filled(T::ZERO, directions * batch * hidden),
        });
        results[0].compute(|outputs| self.run(operands, &layout, &mut states, outputs))?;
        let mut lasts = results[1..].iter_mut().zip(&states);
        lasts.try_for_each(|(result, state)| result.copy_from(View::of(&[state.len()], state)))
    }
}

impl Operator for Recurrent {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.float(0)?;
        operands.exactly(INPUT_WEIGHTS, dtype)?;
        operands.exactly(HIDDEN_WEIGHTS, dtype)?;
        operands.optional_index(LENGTHS)?;
        for index in [BIAS, INITIAL_HIDDEN, INITIAL_MEMORY, PEEPHOLES] {
            operands.optional_exactly(index, dtype)?;
        }
        Ok(vec![dtype; if matches!(self.kind, Kind::Lstm { .. }) { 3 } else { 2 }])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (input, recurrence) = (operands.shape(0)?, operands.shape(HIDDEN_WEIGHTS)?);
        let ([first, second, features], [_, _, hidden]) = (input, recurrence) else {
            bail!("'X' {} and 'R' {} must have 3 axes each", show_shape(input), show_shape(recurrence));
        };
        let Some(hidden) = hidden.unify(&self.hidden_size) else {
            bail!("attribute 'hidden_size' is {}, but 'R' has shape {}", self.hidden_size, show_shape(recurrence));
        };
        let (steps, batch) = self.arranged(first.clone(), second.clone());
        let (directions, gates) = (Dim::from(self.reversed.len()), &hidden * self.kind.gates());
        let (outer, inner) = self.arranged(directions.clone(), batch.clone());
        let state = vec![outer, inner, hidden.clone()];
        for (index, name, expected) in [
            (INPUT_WEIGHTS, "W", vec![directions.clone(), gates.clone(), features.clone()]),
            (HIDDEN_WEIGHTS, "R", vec![directions.clone(), gates.clone(), hidden.clone()]),
            (BIAS, "B", vec![directions.clone(), gates * 2]),
            (LENGTHS, "sequence_lens", vec![batch.clone()]),
            (INITIAL_HIDDEN, "initial_h", state.clone()),
            (INITIAL_MEMORY, "initial_c", state.clone()),
            (PEEPHOLES, "P", vec![directions.clone(), &hidden * 3]),
        ] {
            let Some(shape) = operands.optional(index).map(|operand| operand.shape) else { continue };
            let fits = may_be_equal(shape, &expected);
            ensure!(fits, "'{name}' has shape {}, but must have {}", show_shape(shape), show_shape(&expected));
        }
        let outputs = match self.batch_first {
            true => vec![batch, steps, directions, hidden],
            false => vec![steps, directions, batch, hidden],
        };
        Ok(vec![outputs, state.clone(), state])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.eval_as::<T>(operands, results))
    }

    /// A sequence length can be out of range, which must fail only its own request.
    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let all = |indices: &[usize], constant| {
            indices.iter().filter_map(|&index| operands.optional(index)).all(|operand| operand.constant == constant)
        };
        let shared = all(&[INPUT_WEIGHTS, HIDDEN_WEIGHTS, BIAS, PEEPHOLES], true);
        let own = all(&[0, INITIAL_HIDDEN, INITIAL_MEMORY], false);
        usize::from(self.batch_first && shared && own && !operands.has(LENGTHS))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor, Text};

    use crate::testing::{case, check, counting, floats};

    fn activated(name: &str, activations: &[&'static str]) -> Op {
        Op::new(name).with("activations", activations.iter().copied().map(Text::from).collect::<Vec<_>>())
    }

    fn one(value: f32) -> Tensor {
        floats(&[1, 1, 1], &[value])
    }

    fn gates(weights: &[f32]) -> Tensor {
        floats(&[1, weights.len(), 1], weights)
    }

    #[test]
    fn directions_lengths_and_layouts() {
        let both = || activated("RNN", &["Relu", "Relu"]).with("direction", "bidirectional");
        // Each step shifts the state by one decimal digit, so the results spell the order of the inputs.
        let operands = |input: &[f32], lengths: [i32; 2]| {
            let (weights, recurrence) = (floats(&[2, 1, 1], &[1., 1.]), floats(&[2, 1, 1], &[10., 10.]));
            let lengths = Tensor::vector(lengths.to_vec());
            [Some(floats(&[2, 2, 1], input)), Some(weights), Some(recurrence), None, Some(lengths)]
        };
        check([
            case(both(), operands(&[1., 3., 2., 4.], [2, 1])).gives([
                floats(&[2, 2, 2, 1], &[1., 3., 21., 3., 12., 0., 2., 0.]),
                floats(&[2, 2, 1], &[12., 3., 21., 3.]),
            ]),
            case(both().with("layout", 1), operands(&[1., 2., 3., 4.], [2, 0])).gives([
                floats(&[2, 2, 2, 1], &[1., 21., 12., 2., 0., 0., 0., 0.]),
                floats(&[2, 2, 1], &[12., 21., 0., 0.]),
            ]),
            case(activated("RNN", &["Relu"]).with("direction", "reverse"), [counting(&[3, 1, 1]), one(1.), one(10.)])
                .gives([floats(&[3, 1, 1, 1], &[210., 21., 2.]), one(210.)]),
            case(Op::new("RNN"), [counting(&[0, 1, 1]), one(1.), one(1.)]).gives([counting(&[0, 1, 1, 1]), one(0.)]),
            case(both(), operands(&[0.; 4], [3, 1])).fails("sequence length 3"),
            case(both(), [one(1.), one(1.), one(1.)]).fails("'W' has shape [1, 1, 1], but must have [2, 1, 1]"),
            case(Op::new("RNN").with("hidden_size", 2), [one(1.), one(1.), one(1.)]).fails("'hidden_size' is 2"),
            case(Op::new("RNN"), [counting(&[1]), one(1.), one(1.)]).fails("3 axes"),
        ]);
    }

    #[test]
    fn activations() {
        let step = |op, input, output| {
            case(op, [one(input), one(1.), one(0.)]).gives([floats(&[1, 1, 1, 1], &[output]), one(output)])
        };
        let rnn = |name| activated("RNN", &[name]);
        let tuned = |name| rnn(name).with("activation_alpha", vec![2f32]).with("activation_beta", vec![3f32]);
        check([
            step(Op::new("RNN"), 0.5, 0.5f32.tanh()),
            step(Op::new("RNN").with("clip", 0.25f32), -9., -0.25f32.tanh()),
            step(rnn("Sigmoid"), 3f32.ln(), 0.75),
            step(rnn("LeakyRelu"), -100., -1.),
            step(rnn("HardSigmoid"), 1., 0.7),
            step(rnn("softsign"), -3., -0.75),
            step(rnn("Softplus"), 200., 200.),
            step(tuned("Affine"), 5., 13.),
            step(tuned("ScaledTanh"), 0.25, 2. * 0.75f32.tanh()),
            step(tuned("ThresholdedRelu"), 1.5, 0.),
            step(tuned("Elu"), 0.5f32.ln(), -1.),
            case(rnn("Gelu"), [one(1.), one(1.), one(1.)]).fails("'Gelu' is not supported"),
            case(activated("GRU", &["Tanh"]), [one(1.), one(1.), one(1.)]).fails("needs 2"),
        ]);
    }

    #[test]
    fn gru() {
        let gru = || activated("GRU", &["Affine", "Affine"]).with("activation_alpha", vec![0.1f32, 1.]);
        let operands = || {
            let bias = floats(&[1, 6], &[0., 1., 1., 0., 1., 4.]);
            [Some(one(1.)), Some(gates(&[2., 1., 3.])), Some(gates(&[0., 1., 5.])), Some(bias), None, Some(one(2.))]
        };
        // The update gate is 0.2 and the reset gate 0.5, so the candidate is 4 + 5 + 4, or else 4 + (10 + 4) / 2.
        check([
            case(gru(), operands()).gives([floats(&[1, 1, 1, 1], &[10.8])]),
            case(gru().with("linear_before_reset", 1), operands()).gives([floats(&[1, 1, 1, 1], &[9.2])]),
        ]);
    }

    #[test]
    fn lstm() {
        let linear = || activated("LSTM", &["Relu"; 3]);
        let operands = |peepholes: Option<Tensor>| {
            let (weights, recurrence) = (gates(&[2., 3., 4., 4.]), gates(&[0., 0., 0., 1.]));
            [Some(one(1.)), Some(weights), Some(recurrence), None, None, Some(one(1.)), Some(one(10.)), peepholes]
        };
        let results = |hidden, memory| [floats(&[1, 1, 1, 1], &[hidden]), one(hidden), one(memory)];
        check([
            case(linear(), operands(None)).gives(results(150., 50.)),
            case(linear(), operands(Some(floats(&[1, 3], &[0.1, 0.2, 0.3])))).gives(results(1700., 85.)),
            case(linear().with("input_forget", 1), operands(None)).gives(results(0., 0.)),
            case(linear().with("clip", 3f32), operands(None)).gives(results(108., 36.)),
            case(Op::new("LSTM"), [one(1.), gates(&[0., 0., 0., 1.]), gates(&[0.; 4])])
                .gives(results((1f32.tanh() / 2.).tanh() / 2., 1f32.tanh() / 2.)),
        ]);
    }
}
