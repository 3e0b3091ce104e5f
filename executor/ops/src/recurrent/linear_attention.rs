//! `LinearAttention`: each head keeps a matrix from keys to values, which every token decays, writes and reads.

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape, View, ensure};

use crate::pace::Pace;
use crate::pointwise::Built;
use crate::shape::{batch_rows, check_shape, ranked};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

const PAST: usize = 3;
const DECAY: usize = 4;
const BETA: usize = 5;

pub(super) struct LinearAttention {
    query_heads: usize,
    key_heads: usize,
    /// Each has a matrix.
    value_heads: usize,
    gated: bool,
    /// Whether a token writes only what the matrix does not yet give for its key.
    delta: bool,
    /// 0 for the usual one.
    scale: f32,
}

/// Writes `vector` times the matrix whose rows are as long as `to`.
fn read_matrix(matrix: &[f32], vector: &[f32], to: &mut [f32]) {
    to.fill(0.0);
    for (row, factor) in matrix.chunks_exact(to.len()).zip(vector) {
        to.iter_mut().zip(row).for_each(|(to, element)| *to += factor * element);
    }
}

/// Part `index` of `count` equal ones.
fn part(elements: &[f32], index: usize, count: usize) -> &[f32] {
    let len = elements.len() / count;
    &elements[index * len..][..len]
}

impl LinearAttention {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let query_heads = attributes.required("q_num_heads", Attributes::count)?;
        let key_heads = attributes.required("kv_num_heads", Attributes::count)?;
        ensure!(query_heads.is_multiple_of(key_heads), "q_num_heads must be a multiple of kv_num_heads");
        let value_heads = match attributes.int_or("v_num_heads", 0)? {
            0 => key_heads,
            _ => {
                let heads = attributes.count_or("v_num_heads", key_heads)?;
                let fits = query_heads == key_heads && heads.is_multiple_of(key_heads);
                ensure!(fits, "v_num_heads must be a multiple of kv_num_heads, and q_num_heads must equal that");
                heads
            }
        };
        // A hint, which changes no result.
        attributes.int("chunk_size")?;
        let rules = [
            ("gated_delta", (true, true)),
            ("gated", (true, false)),
            ("delta", (false, true)),
            ("linear", (false, false)),
        ];
        let ((gated, delta), scale) = (attributes.choice("update_rule", &rules)?, attributes.float_or("scale", 0.0)?);
        Ok(Box::new(Self { query_heads, key_heads, value_heads, gated, delta, scale }))
    }

    fn output_heads(&self) -> usize {
        self.query_heads.max(self.value_heads)
    }

    /// Takes `states` from the initial matrices to the final ones. `trail` is empty, or gets them after each token.
    fn recur(&self, operands: &Inputs<'_>, states: &mut [f32], output: &mut [f32], trail: &mut [f32]) -> Result<()> {
        let (shape, heads) = (operands.get(1)?.shape, self.value_heads);
        let (length, tokens) = (shape[1], shape[0] * shape[1]);
        let (key_width, value_width) = (shape[2] / self.key_heads, operands.get(2)?.shape[2] / heads);
        let (queries, keys, values) = (operands.numbers(0)?, operands.numbers(1)?, operands.numbers(2)?);
        let (decays, rates) = (operands.optional_numbers::<f32>(DECAY), operands.optional_numbers::<f32>(BETA));
        let scale = if self.scale == 0.0 { 1.0 / (key_width as f32).sqrt() } else { self.scale };
        let (readers, mut pace) = (self.output_heads() / heads, Pace::new(operands));
        let mut update = heap::filled(0.0, value_width);
        for (index, state) in states.chunks_exact_mut(key_width * value_width).enumerate() {
            let (sample, head) = (index / heads, index % heads);
            for token in sample * length..(sample + 1) * length {
                pace.spend((3 + readers) * state.len())?;
                let slot = token * heads + head;
                let key = part(&keys, slot / (heads / self.key_heads), tokens * self.key_heads);
                if let Some(decays) = &decays {
                    let decays = part(decays, slot, tokens * heads);
                    for (rows, decay) in state.chunks_exact_mut(key_width * value_width / decays.len()).zip(decays) {
                        let factor = decay.exp();
                        rows.iter_mut().for_each(|element| *element *= factor);
                    }
                }
                let value = part(&values, slot, tokens * heads);
                if let Some(rates) = &rates {
                    let rate = rates[if rates.len() == tokens { token } else { slot }];
                    read_matrix(state, key, &mut update);
                    update.iter_mut().zip(value).for_each(|(known, value)| *known = rate * (value - *known));
                } else {
                    update.copy_from_slice(value);
                }
                for (row, factor) in state.chunks_exact_mut(value_width).zip(key) {
                    row.iter_mut().zip(&update).for_each(|(element, update)| *element += factor * update);
                }
                for reader in slot * readers..(slot + 1) * readers {
                    let query = reader / (self.output_heads() / self.query_heads);
                    let to = &mut output[reader * value_width..][..value_width];
                    read_matrix(state, part(&queries, query, tokens * self.query_heads), to);
                    to.iter_mut().for_each(|to| *to *= scale);
                }
                if !trail.is_empty() {
                    trail[slot * state.len()..][..state.len()].copy_from_slice(state);
                }
            }
        }
        Ok(())
    }
}

/// The width of each head that is packed into an axis.
fn head_width(packed: &Dim, heads: usize) -> Result<Dim> {
    let splits = packed.size().is_none_or(|size| size > 0 && size.is_multiple_of(heads));
    ensure!(splits, "a last axis of {packed} does not split into {heads} heads");
    Ok(packed.div_floor(&heads.into()))
}

impl Operator for LinearAttention {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let narrow = |index| operands.expect(index, "FP32, FP16 or BF16", |it| it.is_float() && it != DType::F64);
        let dtype = operands.exactly(2, operands.exactly(1, narrow(0)?)?)?;
        for (index, name, needed) in [(DECAY, "decay", self.gated), (BETA, "beta", self.delta)] {
            let verb = if needed { "needs" } else { "does not take" };
            ensure!(operands.optional(index).is_some() == needed, "this update_rule {verb} input {index}, {name}");
            operands.optional_exactly(index, dtype)?;
        }
        let state = operands.optional(PAST).map_or(Ok(dtype), |_| narrow(PAST))?;
        Ok(vec![dtype, state, state])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let ([batch, length, queries], [.., values]) = (ranked(operands, 0)?, ranked::<3>(operands, 2)?);
        let heads = Dim::from(self.value_heads);
        let (key_width, value_width) =
            (head_width(&queries, self.query_heads)?, head_width(&values, self.value_heads)?);
        let per_token = |last: Dim| vec![batch.clone(), length.clone(), last];
        check_shape(operands, 1, &per_token(&key_width * self.key_heads))?;
        check_shape(operands, 2, &per_token(values))?;
        for (index, other) in
            [(DECAY, &heads * &key_width), (BETA, Dim::ONE)].into_iter().filter(|it| operands.has(it.0))
        {
            check_shape(operands, index, &per_token(other))
                .or_else(|_| check_shape(operands, index, &per_token(heads.clone())))?;
        }
        let output = per_token(&value_width * self.output_heads());
        let state = vec![batch, heads, key_width, value_width];
        if operands.has(PAST) {
            check_shape(operands, PAST, &state)?;
        }
        let trail = [&state[..1], &[length], &state[1..]].concat();
        Ok(vec![output, state, trail])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (keys, values) = (operands.get(1)?.shape, operands.get(2)?.shape);
        let shape = [keys[0], keys[2] / self.key_heads, values[2]];
        results[0].admit(DType::F32, &shape)?;
        let past = operands.optional_numbers::<f32>(PAST);
        let mut states = past.map_or_else(|| vec![0.0; shape.iter().product()], heap::owned);
        let (output, rest) = results.split_at_mut(1);
        output[0].compute(|output| match rest.get_mut(1) {
            Some(trail) => trail.compute(|trail| self.recur(operands, &mut states, output, trail)),
            None => self.recur(operands, &mut states, output, &mut []),
        })?;
        rest.first_mut().map_or(Ok(()), |present| present.copy_from(View::of(&shape, &states)))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        batch_rows(operands, &[0, 1, 2, PAST, DECAY, BETA])
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::*;

    fn op(rule: &str, query_heads: i64) -> Op {
        let op = Op::new("LinearAttention").with("q_num_heads", query_heads).with("kv_num_heads", 1);
        op.with("update_rule", rule).with("scale", 1)
    }

    fn tokens(count: usize, elements: &[f32]) -> Option<Tensor> {
        Some(floats(&[1, count, elements.len() / count], elements))
    }

    #[test]
    fn each_rule_updates_the_state() {
        let (half, past) = (0.5f32.ln(), Some(floats(&[1; 4], &[4.])));
        let run = |rule, decay, beta| {
            case(
                op(rule, 1),
                [tokens(2, &[1., 2.]), tokens(2, &[1., 1.]), tokens(2, &[6., 8.]), past.clone(), decay, beta],
            )
        };
        let states = |first: f32, second: f32| {
            let output = floats(&[1, 2, 1], &[first, 2. * second]);
            [output, floats(&[1; 4], &[second]), floats(&[1, 2, 1, 1, 1], &[first, second])]
        };
        let (decay, beta) = (|| tokens(2, &[half; 2]), || tokens(2, &[0.5; 2]));
        check([
            run("linear", None, None).gives(states(10., 18.)),
            run("gated", decay(), None).gives(states(8., 12.)),
            run("delta", None, beta()).gives(states(5., 6.5)),
            run("gated_delta", decay(), beta()).gives(states(4., 5.)),
            run("gated", None, None).fails("needs input 4, decay"),
            run("linear", None, beta()).fails("does not take input 5, beta"),
            run("gated", tokens(2, &[0.; 4]), None).fails("must have [1, 2, 1]"),
        ]);
    }

    #[test]
    fn heads_are_shared() {
        let one = |elements| tokens(1, elements);
        let output = |elements| [floats(&[1, 1, 2], elements)];
        check([
            case(op("linear", 2), [one(&[1., 0., 0., 1.]), one(&[2., 3.]), one(&[5.])]).gives(output(&[10., 15.])),
            case(op("linear", 1).with("v_num_heads", 2), [one(&[2.]), one(&[3.]), one(&[1., 5.])])
                .gives(output(&[6., 30.])),
            case(op("linear", 1).with("scale", 0), [one(&[1.; 4]), one(&[1.; 4]), one(&[1., 5.])])
                .gives(output(&[2., 10.])),
            case(op("linear", 2), [one(&[1.; 3]), one(&[1.]), one(&[1.])]).fails("does not split into 2 heads"),
        ]);
    }
}
