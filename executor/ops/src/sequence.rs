//! What import turns ONNX's sequences and optionals into. Programs cannot name these operators.
//!
//! A sequence is two tensors: its [`chunks`], and an empty one of its elements' type. An optional is its value, or an
//! empty stand-in, and a flag. So nothing else has to know of either.

mod chunks;
mod split;

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Error, Op, Result, Shape, Tensor, View, ensure};

use self::chunks::{Chunks, record};
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Stop, Types, axis_index, evaluate};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("ConcatFromSequence", (2, 2), |attributes| {
        let axis = attributes.required("axis", Attributes::int)?;
        Ok(Box::new(Join { axis, new_axis: attributes.flag("new_axis", false)? }))
    }),
    Definition::new("OptionalGetElement", (2, 2), |_| Ok(Box::new(Unwrap))),
    Definition::new("SequenceAt", (3, 3), |_| Ok(Box::new(At))),
    Definition::new("SequenceConstruct", (1, Definition::MANY), |_| Ok(Box::new(Construct))),
    Definition::new("SequenceErase", (1, 2), |_| Ok(Box::new(Erase))),
    Definition::new("SequenceInsert", (3, 4), |_| Ok(Box::new(Insert))),
    Definition::new("SequenceLength", (1, Definition::MANY), |_| Ok(Box::new(Length))),
    Definition::new("SplitPart", (3, 3), split::Part::build),
    Definition::new("SplitToSequence", (1, 2), split::Whole::build),
];

/// A position that may count from the end, and must be below `end`.
fn position_index(position: i64, len: usize, end: usize) -> Result<usize> {
    let index = if position < 0 { position + len as i64 } else { position };
    ensure!((0..end as i64).contains(&index), "position {position} is out of range for a sequence of {len}");
    Ok(index as usize)
}

fn chunks_shape() -> Inferred<Vec<Shape>> {
    Ok(vec![vec![Dim::Unknown]])
}

/// The elements' type, where the first two operands are a sequence.
fn element_type(operands: &Types<'_>) -> Result<DType> {
    operands.exactly(0, DType::Text)?;
    operands.get(1)
}

struct Construct;

impl Operator for Construct {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        (1..operands.count()).try_fold(operands.get(0)?, |dtype, index| operands.exactly(index, dtype))?;
        Ok(vec![DType::Text])
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        chunks_shape()
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let records = operands.all().iter().flatten().map(|&tensor| Ok(record(tensor)));
        chunks::collect(records, &mut results[0])
    }
}

/// Takes a sequence, a tensor, and perhaps a position.
struct Insert;

impl Operator for Insert {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let (held, given) = (element_type(operands)?, operands.get(2)?);
        ensure!(held == given, "a sequence of {held} cannot take a tensor of {given}");
        operands.optional_index(3).map(|()| vec![DType::Text])
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        chunks_shape()
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let chunks = Chunks::of(operands.get(0)?)?;
        let position = operands.optional_scalar(3)?.unwrap_or(chunks.len() as i64);
        let index = position_index(position, chunks.len(), chunks.len() + 1)?;
        results[0].set(chunks.spliced(index, Some(&record(operands.get(2)?)))?)
    }
}

/// Takes chunks, and perhaps a position.
struct Erase;

impl Operator for Erase {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional_index(1)?;
        Ok(vec![operands.exactly(0, DType::Text)?])
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        chunks_shape()
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let chunks = Chunks::of(operands.get(0)?)?;
        let index = position_index(operands.optional_scalar(1)?.unwrap_or(-1), chunks.len(), chunks.len())?;
        results[0].set(chunks.spliced(index, None)?)
    }
}

/// Takes a sequence and a position.
struct At;

impl Operator for At {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.index(2)?;
        Ok(vec![element_type(operands)?])
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Err(Stop::Unknown)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let chunks = Chunks::of(operands.get(0)?)?;
        let index = position_index(operands.scalar(2)?, chunks.len(), chunks.len())?;
        let tensor = chunks.get(index, results[0].dtype())?;
        // A copy, since the tensor would keep its whole chunk alive while the ledger counted only its own bytes.
        results[0].set_shape(tensor.shape())?;
        results[0].copy_from(tensor.view())
    }
}

/// Takes the chunks of sequences that must be equally long.
struct Length;

impl Operator for Length {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        (0..operands.count()).try_for_each(|index| operands.exactly(index, DType::Text).map(drop))?;
        Ok(vec![DType::I64])
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![Shape::new()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let len = Chunks::of(operands.get(0)?)?.len();
        for &other in operands.all()[1..].iter().flatten() {
            let other = Chunks::of(other)?.len();
            ensure!(other == len, "the sequences have lengths {len} and {other}");
        }
        results[0].copy_from(View::of(&[], &[len as i64]))
    }
}

struct Join {
    axis: i64,
    new_axis: bool,
}

impl Operator for Join {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![element_type(operands)?])
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Err(Stop::Unknown)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (chunks, dtype) = (Chunks::of(operands.get(0)?)?, results[0].dtype());
        ensure!(chunks.len() > 0, "an empty sequence cannot be joined");
        heap::reserve(chunks.len().saturating_mul(crate::OPERAND_BYTES));
        let with_axis = |tensor: Tensor| {
            let mut shape = tensor.shape().to_vec();
            if self.new_axis {
                shape.insert(axis_index(self.axis, shape.len() + 1)?, 1);
            }
            tensor.reshaped(shape)
        };
        let parts = chunks.all(dtype)?.into_iter().map(with_axis).try_collect_reserved()?;
        let views: Vec<_> = parts.iter().map(|part| Some(part.view())).collect_reserved();
        results[0].set(evaluate(&Op::new("Concat").with("axis", self.axis), &views)?)
    }
}

/// Takes a value, and whether it is really there.
struct Unwrap;

impl Operator for Unwrap {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(1, DType::Bool)?;
        Ok(vec![operands.get(0)?])
    }

    // The stand-in is empty, so evaluation would never see it.
    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        match operands.ints(1)?[..] {
            [1] => Ok(vec![operands.shape(0)?.to_vec()]),
            _ => Err(Error::invalid("the optional is empty").into()),
        }
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        results[0].copy_from(operands.get(0)?)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Text;

    use super::*;
    use crate::testing::*;

    pub fn of(tensors: &[Tensor]) -> Tensor {
        let views: Vec<_> = tensors.iter().map(|tensor| Some(tensor.view())).collect();
        evaluate(&Op::fused("SequenceConstruct"), &views).unwrap_or_else(|_| Tensor::vector::<Text>(Vec::new()))
    }

    #[test]
    fn tensors_of_any_shape_go_in_and_come_out() {
        let (op, at, like) = (Op::fused, Tensor::scalar::<i64>, || counting(&[0]));
        let [a, b, c] = [&[2, 3][..], &[], &[0, 4]].map(counting);
        let (pair, triple) = (|| of(&[a.clone(), c.clone()]), || of(&[a.clone(), b.clone(), c.clone()]));
        check([
            case(op("SequenceAt"), [triple(), like(), at(-3)]).gives([a.clone()]),
            case(op("SequenceAt"), [triple(), like(), at(2)]).gives([c.clone()]),
            case(op("SequenceAt"), [of(&[words("a  bcdefghij")]), words("x"), at(0)]).gives([words("a  bcdefghij")]),
            case(op("SequenceAt"), [triple(), like(), at(3)]).fails("position 3 is out of range for a sequence of 3"),
            case(op("SequenceInsert"), [pair(), like(), b.clone(), at(-1)]).gives([triple()]),
            case(op("SequenceInsert"), [of(&[]), like(), b.clone()]).gives([of(std::slice::from_ref(&b))]),
            case(op("SequenceInsert"), [pair(), like(), at(1)]).fails("of FP32 cannot take a tensor of INT64"),
            case(op("SequenceErase"), [triple(), at(1)]).gives([pair()]),
            case(op("SequenceErase"), [of(&[])]).fails("position -1"),
            case(op("SequenceLength"), [triple()]).gives([at(3)]),
            case(op("SequenceLength"), [triple(), pair()]).fails("lengths 3 and 2"),
            case(op("OptionalGetElement"), [a.clone(), bools(&[], &[1])]).gives([a.clone()]),
            case(op("OptionalGetElement"), [like(), bools(&[], &[0])]).fails("is empty"),
        ]);
    }

    #[test]
    fn sequences_are_joined_or_stacked() {
        let join = |new_axis: i64, parts: &[Tensor]| {
            case(Op::fused("ConcatFromSequence").with("axis", -1).with("new_axis", new_axis), [of(parts), list(&[])])
        };
        check([
            join(0, &[list(&[1, 2]), list(&[3])]).gives([list(&[1, 2, 3])]),
            join(1, &[list(&[1, 2]), list(&[3, 4])]).gives([ints(&[2, 2], &[1, 3, 2, 4])]),
            join(1, &[list(&[1, 2]), list(&[3])]).fails("cannot join"),
            join(0, &[]).fails("an empty sequence"),
        ]);
    }
}
