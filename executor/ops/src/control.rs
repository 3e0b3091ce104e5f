//! Operators that own blocks: `If`, `Loop` and `Scan`.
//!
//! Their last `$captures` operands are what the blocks read from outside, and are handed on to every call.

mod forecast;

use millrace_ir::heap;
use millrace_ir::{Axis, DType, Dim, Fact, Op, OwnedData, Result, Shape, Tensor, View, ensure, shape_of, show_shape};

use self::forecast::{Known, merged};
use crate::strided::{gather, strides_of};
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Stop, Types, axis_index, with_width};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("If", (1, Definition::MANY), |attributes| {
        Ok(Box::new(If { captures: captures(attributes)?, results: attributes.results() }))
    }),
    Definition::new("Loop", (0, Definition::MANY), |attributes| {
        Ok(Box::new(Loop { captures: captures(attributes)?, declared: Declared::read(attributes)? }))
    }),
    Definition::new("Scan", (1, Definition::MANY), |attributes| Ok(Box::new(Scan::new(attributes)?))),
];

fn captures(attributes: &mut Attributes<'_>) -> Result<usize> {
    Ok(attributes.int_or("$captures", 0)?.try_into().unwrap_or(0))
}

/// What is known of the inputs of each block that `op` owns, ahead of the captures. `operands` leaves those out too.
pub fn block_inputs(op: &Op, operands: &[Option<Fact>]) -> Result<Vec<Fact>> {
    let dtypes: Vec<_> = operands.iter().map(|fact| fact.as_ref().map(|fact| fact.dtype)).collect();
    let types = Types::new(&dtypes, &[]);
    match op.standard_name() {
        "Loop" => {
            let counters = [DType::I64, DType::Bool].map(|dtype| Ok(Fact::new(dtype, Shape::new())));
            // A carried value may change its shape, and even its rank, from turn to turn.
            counters.into_iter().chain((2..operands.len()).map(|index| types.get(index).map(Fact::unranked))).collect()
        }
        "Scan" => {
            let scan = Scan::new(&mut Attributes::new(op, 1))?;
            let states = scan.states(operands.len())?;
            let describe = |(index, fact): (usize, &Option<Fact>)| {
                let (dtype, mut shape) = (types.get(index)?, fact.as_ref().and_then(|fact| fact.shape.clone()));
                if let (Some(scanned), Some(shape)) = (index.checked_sub(states), &mut shape) {
                    shape.remove(scan.inputs.axis(scanned, shape.len())?);
                }
                Ok(Fact { dtype, shape })
            };
            operands.iter().enumerate().map(describe).collect()
        }
        _ => Ok(Vec::new()),
    }
}

fn captured<'a>(operands: &Inputs<'a>, count: usize) -> impl Iterator<Item = View<'a>> + use<'a> {
    operands.all()[operands.all().len() - count..].iter().copied().flatten()
}

fn truth(condition: View<'_>) -> Result<bool> {
    ensure!(condition.len() == 1, "the condition must have one element, but has shape {:?}", condition.shape);
    Ok(condition.data::<u8>()[0] != 0)
}

fn set_all(results: &mut [Output<'_>], tensors: impl IntoIterator<Item = Result<Tensor>>) -> Result<()> {
    results.iter_mut().zip(tensors).try_for_each(|(result, tensor)| result.set(tensor?))
}

fn body<'a>(operands: &Types<'a>) -> Result<&'a [Fact]> {
    ensure!(operands.blocks.len() == 1, "needs a body");
    Ok(&operands.blocks[0])
}

/// Checks that a body gives back the types that it was given as operands `first..`.
fn check_carried(operands: &Types<'_>, first: usize, carried: &[Fact]) -> Result<()> {
    for (index, fact) in (first..).zip(carried) {
        let dtype = operands.get(index)?;
        ensure!(dtype == fact.dtype, "input {index} is {dtype}, but the body carries it on as {}", fact.dtype);
    }
    Ok(())
}

struct If {
    captures: usize,
    results: usize,
}

impl Operator for If {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::Bool)?;
        ensure!(operands.count() == self.captures + 1, "takes one input, the condition");
        ensure!(operands.blocks.len() == 2, "needs a then_branch and an else_branch");
        let [then, otherwise] =
            [0, 1].map(|block| operands.blocks[block].iter().map(|it| it.dtype).collect::<Vec<_>>());
        ensure!(
            then == otherwise,
            "then_branch gives {}, but else_branch gives {}",
            show_shape(&then),
            show_shape(&otherwise)
        );
        ensure!(self.results <= then.len(), "has {} outputs, but its branches give {}", self.results, then.len());
        Ok(then)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        operands.check_single(0)?;
        let [then, otherwise] = operands.blocks else { return Err(Stop::Unknown) };
        let either = |(a, b): (&Fact, &Fact)| {
            let (a, b) = a.shape.as_ref().zip(b.shape.as_ref()).filter(|(a, b)| a.len() == b.len())?;
            Some(a.iter().zip(b).map(|(a, b)| if a.same(b) { a.clone() } else { Dim::Unknown }).collect())
        };
        then.iter().zip(otherwise).map(either).collect::<Option<_>>().ok_or(Stop::Unknown)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (block, name) = if truth(operands.get(0)?)? { (0, "then_branch") } else { (1, "else_branch") };
        let made = operands.blocks.run(block, &captured(operands, self.captures).collect::<Vec<_>>());
        set_all(results, made.map_err(|error| error.within(name))?.into_iter().map(Ok))
    }
}

/// The shapes that a program declares for the outputs of a body.
pub struct Declared(Vec<Option<Shape>>);

impl Declared {
    /// Each shape as its rank and then its sizes, with -1 for whatever is not a number.
    const ATTRIBUTE: &str = "$declared";

    pub fn write<'a>(op: &mut Op, shapes: impl Iterator<Item = Option<&'a [Axis]>>) {
        let size = |axis: &Axis| if let Axis::Fixed(size) = axis { i64::try_from(*size).unwrap_or(-1) } else { -1 };
        let listed = |axes: &[Axis]| [axes.len() as i64].into_iter().chain(axes.iter().map(size)).collect();
        let numbers: Vec<_> = shapes.flat_map(|shape| shape.map_or(vec![-1], listed)).collect();
        if numbers.iter().any(|&number| number >= 0) {
            op.set(Self::ATTRIBUTE, numbers);
        }
    }

    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let (mut numbers, mut shapes) = (attributes.ints(Self::ATTRIBUTE)?.unwrap_or_default().into_iter(), Vec::new());
        let size = |size: i64| if size < 0 { Dim::Unknown } else { size.into() };
        while let Some(rank) = numbers.next() {
            shapes.push(usize::try_from(rank).ok().map(|rank| numbers.by_ref().take(rank).map(size).collect()));
        }
        Ok(Self(shapes))
    }

    /// Says more of the scan outputs, which are the body's last, when there was no turn to show their shapes.
    /// `inputs` are what a first turn would have been given, ahead of the captures.
    fn complete(&self, scanned: &mut [Fact], inputs: Vec<Known>, operands: &Inputs<'_>, captures: usize) {
        if scanned.iter().all(|fact| fact.sizes().is_some()) {
            return;
        }
        let Some((body, constants)) = operands.blocks.compiled(0) else { return };
        let inputs = inputs.into_iter().chain(captured(operands, captures).map(Known::of)).collect();
        let mut declared = self.0.iter().rev();
        for (fact, found) in scanned.iter_mut().rev().zip(forecast::outputs(body, constants, inputs).iter().rev()) {
            fact.shape = merged(found.shape.as_deref(), declared.next().and_then(Option::as_deref));
        }
    }
}

/// The tensors that one body output gave, turn by turn.
#[derive(Default)]
struct Stack {
    turns: Vec<Tensor>,
}

impl Stack {
    /// Adds a turn to each stack, while all of them together fit in the memory limit.
    fn push_all(stacks: &mut [Self], tensors: Vec<Tensor>) -> Result<()> {
        for (stack, tensor) in stacks.iter_mut().zip(tensors) {
            let first = stack.turns.first().map_or(tensor.shape(), Tensor::shape);
            ensure!(first == tensor.shape(), "a scan output changed its shape from {first:?} to {:?}", tensor.shape());
            // Joining takes as much again, so a stack that could never be joined ends early.
            let joined = (stack.turns.len() + 1) * (tensor.view().len() * tensor.dtype().size() + size_of::<Tensor>());
            heap::try_reserve(joined).map_err(|error| error.within("the scan outputs"))?;
            heap::push(&mut stack.turns, tensor);
        }
        Ok(())
    }

    /// Joins the turns along a new axis. With no turn, the other sizes are those of `fact`, or 0.
    fn join(self, fact: &Fact, axis: i64, reversed: bool) -> Result<Tensor> {
        let unseen = || fact.shape.iter().flatten().map(|dim| dim.size().unwrap_or(0)).collect();
        let mut shape: Vec<usize> = self.turns.first().map_or_else(unseen, |first| first.shape().to_vec());
        let axis = axis_index(axis, shape.len() + 1)?;
        shape.insert(axis, self.turns.len());
        let mut joined = OwnedData::zeroed(fact.dtype, millrace_ir::element_count(&shape)?);
        let inner: usize = shape[axis + 1..].iter().product();
        with_width!(fact.dtype, T => {
            let chunks = <T as millrace_ir::Element>::write(joined.as_mut()).chunks_mut(inner.max(1));
            for (index, chunk) in chunks.enumerate() {
                let (outer, turn) = (index / self.turns.len(), index % self.turns.len());
                let turn = if reversed { self.turns.len() - 1 - turn } else { turn };
                chunk.clone_from_slice(&self.turns[turn].data::<T>()[outer * inner..][..inner]);
            }
        });
        Ok(joined.into_tensor(fact.dtype, shape))
    }
}

struct Loop {
    captures: usize,
    declared: Declared,
}

impl Operator for Loop {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        ensure!(
            operands.count() >= self.captures + 2,
            "takes a trip count and a condition first, though either may be left empty"
        );
        operands.optional_exactly(0, DType::I64)?;
        operands.optional_exactly(1, DType::Bool)?;
        let (body, carried) = (body(operands)?, operands.count() - self.captures - 2);
        ensure!(
            body.len() > carried,
            "the body must give a condition and {carried} carried values, but gives {} outputs",
            body.len()
        );
        ensure!(
            body[0].dtype == DType::Bool,
            "the body's first output is the condition, so it cannot be {}",
            body[0].dtype
        );
        check_carried(operands, 2, &body[1..=carried])?;
        Ok(body[1..].iter().map(|fact| fact.dtype).collect())
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Err(Stop::Unknown)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let trips = operands.optional_scalar::<i64>(0)?.unwrap_or(i64::MAX);
        let mut going = operands.optional(1).map_or(Ok(true), truth)?;
        let initial = &operands.all()[2..operands.all().len() - self.captures];
        let mut carried: Vec<_> = initial.iter().flatten().map(View::to_tensor).collect();
        let mut scanned = operands.blocks.output_facts(0).split_off(1 + carried.len());
        if trips <= 0 || !going {
            let counters = [DType::I64, DType::Bool].map(|dtype| Known::shaped(Fact::new(dtype, Shape::new())));
            let inputs = counters.into_iter().chain(initial.iter().flatten().copied().map(Known::of));
            self.declared.complete(&mut scanned, inputs.collect(), operands, self.captures);
        }
        let mut stacks: Vec<_> = scanned.iter().map(|_| Stack::default()).collect();
        for turn in 0..trips {
            if !going {
                break;
            }
            // Carried values are no step's results during a turn, and they may grow.
            heap::try_reserve(0).map_err(|error| error.within("the carried values"))?;
            let counters = [Tensor::scalar(turn), Tensor::from_bools(Vec::new(), [true])];
            let inputs = counters.iter().chain(&carried).map(Tensor::view);
            let mut inputs: Vec<_> = inputs.collect();
            captured(operands, self.captures).for_each(|capture| inputs.push(capture));
            let mut made =
                operands.blocks.run(0, &inputs).map_err(|error| error.within(format_args!("turn {turn}")))?;
            Stack::push_all(&mut stacks, made.split_off(1 + carried.len()))?;
            carried = made.split_off(1);
            // ONNX's text ignores the body's condition when the operand is left out, but its runtimes do not.
            going = truth(made[0].view())?;
        }
        let joined = stacks.into_iter().zip(&scanned).map(|(stack, fact)| stack.join(fact, 0, false));
        set_all(results, carried.into_iter().map(Ok).chain(joined))
    }
}

/// The axis and direction of each scanned input, or of each scan output.
struct Sweeps {
    axes: Vec<i64>,
    directions: Vec<i64>,
}

impl Sweeps {
    fn new(attributes: &mut Attributes<'_>, axes: &'static str, directions: &'static str) -> Result<Self> {
        Ok(Self {
            axes: attributes.ints(axes)?.unwrap_or_default(),
            directions: attributes.ints(directions)?.unwrap_or_default(),
        })
    }

    fn check(&self, count: usize, side: &str) -> Result<()> {
        let fits = |list: &[i64]| list.is_empty() || list.len() == count;
        ensure!(
            fits(&self.axes) && fits(&self.directions),
            "scan_{side}_axes and scan_{side}_directions must have {count} entries"
        );
        ensure!(self.directions.iter().all(|it| matches!(it, 0 | 1)), "scan_{side}_directions must hold 0 or 1");
        Ok(())
    }

    fn written_axis(&self, index: usize) -> i64 {
        self.axes.get(index).copied().unwrap_or(0)
    }

    fn axis(&self, index: usize, rank: usize) -> Result<usize> {
        axis_index(self.written_axis(index), rank)
    }

    fn reversed(&self, index: usize) -> bool {
        self.directions.get(index) == Some(&1)
    }
}

struct Scan {
    captures: usize,
    scanned: i64,
    inputs: Sweeps,
    outputs: Sweeps,
    declared: Declared,
}

impl Scan {
    fn new(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self {
            captures: captures(attributes)?,
            scanned: attributes.required("num_scan_inputs", Attributes::int)?,
            inputs: Sweeps::new(attributes, "scan_input_axes", "scan_input_directions")?,
            outputs: Sweeps::new(attributes, "scan_output_axes", "scan_output_directions")?,
            declared: Declared::read(attributes)?,
        })
    }

    /// How many of these operands, which leave out the captures, are states.
    fn states(&self, operands: usize) -> Result<usize> {
        ensure!(
            (1..=operands as i64).contains(&self.scanned),
            "num_scan_inputs is {}, but there are {operands} inputs",
            self.scanned
        );
        Ok(operands - self.scanned as usize)
    }

    /// The number of turns, on which all scanned inputs must agree.
    fn turns(&self, scanned: &[&[Dim]]) -> Result<Dim> {
        scanned.iter().enumerate().try_fold(Dim::Unknown, |turns, (index, shape)| {
            let length = &shape[self.inputs.axis(index, shape.len())?];
            turns
                .unify(length)
                .ok_or_else(|| millrace_ir::Error::invalid(format!("scanned inputs have lengths {turns} and {length}")))
        })
    }

    fn slice(&self, index: usize, tensor: View<'_>, turn: usize) -> Result<Tensor> {
        let axis = self.inputs.axis(index, tensor.rank())?;
        let (mut shape, mut strides) = (tensor.shape.to_vec(), strides_of(tensor.shape));
        let (length, stride) = (shape.remove(axis), strides.remove(axis));
        let start = if self.inputs.reversed(index) { length - 1 - turn } else { turn } * stride as usize;
        let mut slice = Output::on_heap(tensor.dtype, Some(shape.clone()), usize::MAX);
        with_width!(tensor.dtype, T => gather(tensor.data::<T>(), start, &strides, &shape, slice.data()?));
        slice.into_tensor()
    }
}

impl Operator for Scan {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let (body, states) = (body(operands)?, self.states(operands.count().saturating_sub(self.captures))?);
        ensure!(body.len() >= states, "the body must give {states} states, but gives {} outputs", body.len());
        (0..operands.count()).try_for_each(|index| operands.get(index).map(drop))?;
        check_carried(operands, 0, &body[..states])?;
        self.inputs.check(self.scanned as usize, "input")?;
        self.outputs.check(body.len() - states, "output")?;
        Ok(body.iter().map(|fact| fact.dtype).collect())
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let own: Vec<_> = operands.present().take(operands.count() - self.captures).map(|it| it.shape).collect();
        let (states, scanned) = own.split_at(self.states(own.len())?);
        let turns = self.turns(scanned)?;
        let [body] = operands.blocks else { return Err(Stop::Unknown) };
        let stacked = body[states.len()..].iter().enumerate().map(|(index, fact)| {
            let mut shape = fact.shape.clone().ok_or(Stop::Unknown)?;
            shape.insert(self.outputs.axis(index, shape.len() + 1)?, turns.clone());
            Ok(shape)
        });
        states.iter().map(|shape| Ok(shape.to_vec())).chain(stacked).collect()
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let own: Vec<_> = operands.all()[..operands.all().len() - self.captures].iter().copied().flatten().collect();
        let (initial, scanned) = own.split_at(self.states(own.len())?);
        let shapes: Vec<_> = scanned.iter().map(|tensor| shape_of(tensor.shape)).collect();
        let turns = self.turns(&shapes.iter().map(Vec::as_slice).collect::<Vec<_>>())?.size().unwrap_or(0);
        let mut states: Vec<_> = initial.iter().map(View::to_tensor).collect();
        let mut facts = operands.blocks.output_facts(0).split_off(states.len());
        if turns == 0 {
            let mut inputs: Vec<_> = initial.iter().copied().map(Known::of).collect();
            for (index, (tensor, mut shape)) in scanned.iter().zip(shapes).enumerate() {
                shape.remove(self.inputs.axis(index, shape.len())?);
                inputs.push(Known::shaped(Fact::new(tensor.dtype, shape)));
            }
            self.declared.complete(&mut facts, inputs, operands, self.captures);
        }
        let mut stacks: Vec<_> = facts.iter().map(|_| Stack::default()).collect();
        for turn in 0..turns {
            let slices = scanned.iter().enumerate().map(|(index, tensor)| self.slice(index, *tensor, turn));
            let slices = slices.collect::<Result<Vec<_>>>()?;
            let mut inputs: Vec<_> = states.iter().chain(&slices).map(Tensor::view).collect();
            captured(operands, self.captures).for_each(|capture| inputs.push(capture));
            let mut made =
                operands.blocks.run(0, &inputs).map_err(|error| error.within(format_args!("turn {turn}")))?;
            Stack::push_all(&mut stacks, made.split_off(states.len()))?;
            for (before, after) in initial.iter().zip(&made) {
                ensure!(
                    before.shape == after.shape(),
                    "a state changed its shape from {:?} to {:?}",
                    before.shape,
                    after.shape()
                );
            }
            states = made;
        }
        let joined = stacks.into_iter().zip(&facts).enumerate();
        let joined = joined.map(|(index, (stack, fact))| {
            stack.join(fact, self.outputs.written_axis(index), self.outputs.reversed(index))
        });
        set_all(results, states.into_iter().map(Ok).chain(joined))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::ErrorKind;

    use super::*;

    #[test]
    fn a_scan_output_of_no_turns_has_its_declared_sizes_unless_they_overflow() {
        let joined = |sizes: &[usize]| Stack::default().join(&Fact::new(DType::F32, shape_of(sizes)), 0, false);
        assert_eq!(joined(&[2, 3]).unwrap().shape(), [0, 2, 3]);
        assert_eq!(joined(&[1 << 40, 1 << 40]).unwrap_err().kind, ErrorKind::TooLarge);
    }
}
