//! Operators that are defined as a graph of others.
//!
//! One function draws that graph from what is known of the operands. The compiler puts it in the node's place, where
//! the passes find their tuned steps in it. If too little is known then, it is drawn for each request and evaluated.
//!
//! An importer draws a whole program in the same way, with [`draw_program`].

mod program;
mod trace;
mod wire;

use millrace_ir::{DType, Dim, Error, Literal, Op, Result, Shape, Tensor, shape_of};

pub use self::program::draw_program;
pub use self::trace::Trace;
pub use self::wire::Wire;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operand, Operator, Output, Stop, Types, build};

/// Values are numbered: the node's operands first, and then the results of each part in turn.
pub struct Expansion {
    pub parts: Vec<Part>,
    pub results: Vec<usize>,
}

pub enum Part {
    Constant(Literal),
    /// An INT64 list of sizes, of which some are symbolic.
    Sizes(Vec<Dim>),
    Apply {
        op: Op,
        operands: Vec<Option<usize>>,
        results: usize,
    },
}

impl Part {
    fn results(&self) -> usize {
        if let Self::Apply { results, .. } = self { *results } else { 1 }
    }
}

type Typing = dyn Fn(&Types<'_>) -> Result<Vec<DType>> + Send + Sync;
type Drawing = dyn for<'t> Fn(&'t Trace<'t>) -> Inferred<Vec<Wire<'t>>> + Send + Sync;

struct Composite {
    types: Box<Typing>,
    draw: Box<Drawing>,
}

/// `draw` gives every result that `types` does, and each is then cast to its type.
pub(crate) fn composite(
    types: impl Fn(&Types<'_>) -> Result<Vec<DType>> + Send + Sync + 'static,
    draw: impl for<'t> Fn(&'t Trace<'t>) -> Inferred<Vec<Wire<'t>>> + Send + Sync + 'static,
) -> Built {
    Ok(Box::new(Composite { types: Box::new(types), draw: Box::new(draw) }))
}

/// The types of an operator with one result, whose operands are all of one float type.
pub(crate) fn alike_floats(operands: &Types<'_>) -> Result<Vec<DType>> {
    let dtype = operands.float(0)?;
    (1..operands.count()).try_for_each(|index| operands.optional_exactly(index, dtype))?;
    Ok(vec![dtype])
}

/// Refuses an attribute that is not implemented, unless it is absent or has the value that turns it off.
pub(crate) fn refuse_attribute(attributes: &mut Attributes<'_>, name: &'static str, off: &[i64]) -> Result<()> {
    match attributes.int(name)?.filter(|value| !off.contains(value)) {
        Some(value) => Err(Error::unsupported(format!("attribute '{name}' is {value}, which is not supported"))),
        None => Ok(()),
    }
}

/// Refuses operands that are not implemented. The names are those of the operands from `first` on.
pub(crate) fn refuse_operands(operands: &Types<'_>, first: usize, names: &[&str]) -> Result<()> {
    match (first..).zip(names).find(|(index, _)| operands.optional(*index).is_some()) {
        Some((index, name)) => Err(Error::unsupported(format!("input {index} ({name}) is not supported"))),
        None => Ok(()),
    }
}

/// A standard operator with one result that takes over the node's attributes, except those named.
pub(crate) fn forwarded(attributes: &mut Attributes<'_>, name: &str, operands: usize, own: &[&str]) -> Result<Op> {
    attributes.delegate();
    let mut op = Op { attributes: attributes.op().attributes.clone(), ..Op::new(name) };
    op.attributes.retain(|attribute, _| !own.contains(&attribute.as_str()) && !attribute.starts_with('$'));
    build(&op, operands, 1).map(|_| op)
}

impl Composite {
    fn trace(&self, operands: &Facts<'_>, keeps_halves: bool) -> Inferred<(Expansion, Vec<Shape>)> {
        let dtypes: Vec<_> = (0..operands.count()).map(|index| Some(operands.optional(index)?.dtype)).collect();
        let types = (self.types)(&Types::new(&dtypes, &[]))?;
        let trace = Trace::new(operands, keeps_halves);
        let results = (self.draw)(&trace)?.into_iter().zip(types).map(|(result, dtype)| result.cast(dtype));
        let results = results.collect::<Inferred<Vec<_>>>()?;
        let shapes = results.iter().map(|result| result.shape()).collect();
        let results = results.iter().map(|result| result.id).collect();
        Ok((Expansion { parts: trace.into_parts(), results }, shapes))
    }
}

impl Operator for Composite {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        (self.types)(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(self.trace(operands, false)?.1)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let shapes: Vec<_> = operands.all().iter().map(|view| view.map(|view| shape_of(view.shape))).collect();
        let known =
            operands.all().iter().zip(&shapes).map(|(view, shape)| Some(Operand::of((*view)?, shape.as_ref()?)));
        match self.trace(&Facts::new(&known.collect::<Vec<_>>()), false) {
            Ok((expansion, _)) => expansion.evaluate(operands, results),
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Unknown) => Err(overflow()),
        }
    }

    fn expand(&self, operands: &Facts<'_>, keeps_halves: bool) -> Option<Expansion> {
        let (expansion, _) = self.trace(operands, keeps_halves).ok()?;
        let is_open = |part: &Part| matches!(part, Part::Sizes(sizes) if sizes.iter().any(Dim::is_unknown));
        (!expansion.parts.iter().any(is_open)).then_some(expansion)
    }
}

/// With real operands, nothing else leaves a size unknown.
fn overflow() -> Error {
    Error::too_large("the size of a result overflows")
}

impl Expansion {
    /// Evaluates the parts that these results need, and drops each value after its last use.
    fn evaluate(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let given = operands.all().len();
        let mut uses = vec![0usize; given + self.parts.iter().map(Part::results).sum::<usize>()];
        self.results.iter().take(results.len()).for_each(|&id| uses[id] += 1);
        let (mut end, mut needed) = (uses.len(), Vec::new());
        for part in self.parts.iter().rev() {
            end -= part.results();
            if uses[end..][..part.results()].iter().any(|&count| count > 0) {
                needed.push((end, part));
                if let Part::Apply { operands, .. } = part {
                    operands.iter().flatten().for_each(|&id| uses[id] += 1);
                }
            }
        }

        let mut values: Vec<Option<Tensor>> = vec![None; uses.len()];
        for (first, part) in needed.into_iter().rev() {
            let made = match part {
                Part::Constant(literal) => vec![literal.to_tensor()?],
                Part::Sizes(_) => return Err(overflow()),
                Part::Apply { op, operands: ids, results: count } => {
                    let view = |id: usize| values[id].as_ref().map(Tensor::view).or(operands.optional(id));
                    let views: Vec<_> = ids.iter().map(|id| id.and_then(view)).collect();
                    let inputs = Inputs::new(&views, operands.blocks);
                    let made = build(op, views.len(), *count)?.evaluate_within(&inputs, results[0].limit())?;
                    for &id in ids.iter().flatten() {
                        uses[id] -= 1;
                        values[id].take_if(|_| uses[id] == 0);
                    }
                    made
                }
            };
            values[first..].iter_mut().zip(made).for_each(|(value, tensor)| *value = Some(tensor));
        }
        results.iter_mut().zip(&self.results).try_for_each(|(result, &id)| match &values[id] {
            Some(tensor) => result.set(tensor.clone()),
            None => result.set(operands.get(id)?.to_tensor()),
        })
    }
}
