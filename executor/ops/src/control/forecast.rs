//! The shapes that a block would give, found without running it. A loop of no turns needs them for its scan outputs.

use millrace_ir::{Block, DType, Data, Dim, Fact, Shape, Step, StepKind, Tensor, ValueId, View, known_sizes, shape_of};

use super::block_inputs;
use crate::{Facts, Operand, build};

/// The most bytes of a value whose data is followed, as that of a list of sizes is.
const SMALL: usize = 512;

/// What is known of a value. Sizes are numbers or [`Dim::Unknown`].
#[derive(Clone)]
pub(super) struct Known {
    pub fact: Fact,
    data: Option<Tensor>,
}

impl Known {
    pub fn of(tensor: View<'_>) -> Self {
        let is_small = tensor.dtype != DType::Text && tensor.bytes().len() <= SMALL;
        Self { fact: Fact::of(tensor), data: is_small.then(|| tensor.to_tensor()) }
    }

    pub fn shaped(fact: Fact) -> Self {
        Self { fact, data: None }
    }

    fn operand(&self) -> Option<Operand<'_>> {
        let tensor = self.data.as_ref().map(Tensor::view);
        Some(Operand { tensor, ..Operand::shaped(self.fact.dtype, self.fact.shape.as_ref()?) })
    }
}

/// The sizes that `first` knows, and elsewhere those of `second` if it has the same rank.
pub(super) fn merged(first: Option<&[Dim]>, second: Option<&[Dim]>) -> Option<Shape> {
    let shape = first.or(second)?;
    let second = second.filter(|second| second.len() == shape.len()).unwrap_or(shape);
    Some(shape.iter().zip(second).map(|(a, b)| a.known().or(b.known()).map_or(Dim::Unknown, Dim::Known)).collect())
}

/// A block's outputs. `constants` are the plan's.
pub(super) fn outputs(block: &Block, constants: &[Option<Tensor>], inputs: Vec<Known>) -> Vec<Fact> {
    let compiled = |value: &millrace_ir::Value| match value.constant.and_then(|id| constants[id.index()].as_ref()) {
        Some(tensor) => Known::of(tensor.view()),
        None => Known::shaped(Fact { dtype: value.fact.dtype, shape: merged(value.fact.shape.as_deref(), None) }),
    };
    let mut values: Vec<_> = block.values.iter().map(compiled).collect();
    let learn = |values: &mut [Known], ids: &[ValueId], found: Vec<Known>| {
        for (id, found) in ids.iter().zip(found) {
            let Known { fact, data } = &mut values[id.index()];
            (fact.shape, *data) = (merged(fact.shape.as_deref(), found.fact.shape.as_deref()), found.data);
        }
    };
    learn(&mut values, &block.inputs, inputs);
    for step in &block.steps {
        let operands: Vec<_> = step.inputs.iter().map(|input| input.map(|id| &values[id.index()])).collect();
        let found = results(step, constants, &operands).unwrap_or_default();
        learn(&mut values, &step.outputs, found);
    }
    block.outputs.iter().map(|output| values[output.index()].fact.clone()).collect()
}

/// Only the results' shapes and data are told. `None` if nothing follows, or if the step would fail.
fn results(step: &Step, constants: &[Option<Tensor>], operands: &[Option<&Known>]) -> Option<Vec<Known>> {
    let shaped = |shape| Known::shaped(Fact { shape, ..Fact::default() });
    let blocks = nested(step, constants, operands)?;
    if step.op.is("Loop") {
        return Some(of_loop(step, &blocks[0], operands).into_iter().map(shaped).collect());
    }
    let operator = build(&step.op, step.inputs.len(), step.outputs.len()).ok()?;
    let sizes: Vec<_> = operands.iter().map(|&operand| known_sizes(operand?.fact.shape.as_ref()?)).collect();
    let views = operands.iter().zip(&sizes).map(|(operand, shape)| {
        let Some(Known { fact, data }) = operand else { return Some(None) };
        let raw = if step.kind == StepKind::Measure { Data::Bytes(&[]) } else { data.as_ref()?.view().raw };
        Some(Some(View { dtype: fact.dtype, shape: shape.as_ref()?, raw }))
    });
    if let Some(views) = views.collect::<Option<Vec<_>>>()
        && blocks.is_empty()
        && operator.role().is_pure()
        && let Ok(tensors) = operator.evaluate(&views, SMALL)
    {
        return Some(tensors.iter().map(|tensor| Known::of(tensor.view())).collect());
    }
    let operands = operands.iter().map(|operand| operand.map_or(Some(None), |known| known.operand().map(Some)));
    let operands = operands.collect::<Option<Vec<_>>>()?;
    let mut facts = Facts::new(&operands);
    facts.blocks = &blocks;
    Some(operator.shapes(&facts).ok()??.into_iter().map(Some).map(shaped).collect())
}

fn own_operands<'a, 'k>(step: &Step, operands: &'a [Option<&'k Known>]) -> &'a [Option<&'k Known>] {
    &operands[..operands.len() - step.op.int("$captures").unwrap_or(0) as usize]
}

/// The outputs of each block that a step owns, on its first turn.
fn nested(step: &Step, constants: &[Option<Tensor>], operands: &[Option<&Known>]) -> Option<Vec<Vec<Fact>>> {
    let own = own_operands(step, operands);
    let facts: Vec<_> = own.iter().map(|operand| operand.map(|known| known.fact.clone())).collect();
    let mut inputs = block_inputs(&step.op, &facts).ok()?;
    if step.op.is("Loop") {
        inputs.splice(2.., facts.into_iter().skip(2).flatten());
    }
    let captures = operands[own.len()..].iter().flatten().map(|&known| known.clone());
    let inputs: Vec<_> = inputs.into_iter().map(Known::shaped).chain(captures).collect();
    let mut blocks: Vec<_> = step.blocks.iter().map(|block| outputs(block, constants, inputs.clone())).collect();
    if step.op.is("If")
        && let Some(&[holds]) = own[0]?.data.as_ref().map(Tensor::data::<u8>)
    {
        blocks = vec![blocks.swap_remove(usize::from(holds == 0)); 2];
    }
    Some(blocks)
}

/// A carried value keeps the sizes that its first turn keeps. Turns are counted only if no condition can end them.
fn of_loop(step: &Step, body: &[Fact], operands: &[Option<&Known>]) -> Vec<Option<Shape>> {
    let own = own_operands(step, operands);
    let (carried, scanned) = body[1..].split_at(own.len() - 2);
    let kept = |(initial, next): (&Option<&Known>, &Fact)| {
        let (initial, next) = initial.as_ref()?.fact.shape.as_ref().zip(next.shape.as_ref())?;
        let sizes = initial.iter().zip(next).map(|(a, b)| if a.same(b) { a.clone() } else { Dim::Unknown });
        (initial.len() == next.len()).then(|| sizes.collect())
    };
    let passes_condition_on = step.blocks[0].outputs[0] == step.blocks[0].inputs[1];
    let starts = own[1].is_none_or(|condition| condition.data.as_ref().is_some_and(|it| it.data::<u8>() == [1]));
    let turns = match own[0].and_then(|trips| trips.data.as_ref()).map(Tensor::data::<i64>) {
        Some(&[trips]) if starts && passes_condition_on => shape_of(&[trips.max(0) as usize]),
        _ => vec![Dim::Unknown],
    };
    let stacked = scanned.iter().map(|fact| Some([&turns[..], fact.shape.as_ref()?].concat()));
    own[2..].iter().zip(carried).map(kept).chain(stacked).collect()
}
