//! A product with a matrix of weights in any [`Encoding`], and its epilogue.

use millrace_ir::{DType, Dim, Formula, Op, Result, Shape, Tensor, ensure, heap, show_shape};

use super::encoding::{Blocks, Encoding, Rounded, matrix_shape};
use super::{ACTIVATION, BIAS, RESIDUAL, TAKEN, cast, check_residual, finish, in_fp32, takes, transposed};
use crate::pace::Pace;
use crate::shape::batch_rows;
use crate::table::evaluate_within;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, operations};

/// `activation(x W + bias + residual)`, where `x` is `[.., K]`, `W` is `[K, N]` and the bias is `[N]`.
///
/// With FP32 operands the weights may have any encoding. Otherwise they are blocks, or of the operands' type.
#[derive(Clone, Debug, Default)]
pub struct Linear {
    /// Whether the weights are given as `[N, K]`, as blocks always are.
    pub transposed: bool,
    /// `None` if the weights are floats.
    pub blocks: Option<Blocks>,
    pub activation: Option<Formula>,
}

impl Linear {
    pub fn of_blocks(blocks: Blocks) -> Self {
        Self { transposed: true, blocks: Some(blocks), activation: None }
    }

    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("Linear").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let (transposed, blocks) = (attributes.flag("transposed", false)?, Blocks::read_optional(attributes)?);
        ensure!(transposed || blocks.is_none(), "weights in blocks must be transposed");
        Ok(Self { transposed, blocks, activation: attributes.formula(ACTIVATION)? })
    }

    pub fn op(&self) -> Op {
        let mut op = Op::fused("Linear").with("transposed", self.transposed);
        self.activation.iter().for_each(|formula| op.set(ACTIVATION, formula.clone()));
        self.blocks.iter().fold(op, |op, blocks| blocks.describe(op))
    }

    /// `[K, N]`, from the sizes of the weights.
    pub fn sizes(&self, weights: &[usize]) -> Option<[usize; 2]> {
        match (weights, self.blocks) {
            (&[columns, _, _], Some(blocks)) => Some([blocks.depth, columns]),
            (&[columns, depth], None) if self.transposed => Some([depth, columns]),
            (&[depth, columns], None) => Some([depth, columns]),
            _ => None,
        }
    }

    fn product(&self, operands: &Inputs<'_>) -> Result<Tensor> {
        let (x, weights) = (operands.get(0)?, operands.get(1)?);
        let Some(blocks) = self.blocks else {
            let weights = transposed(weights, if self.transposed { &[1, 0] } else { &[0, 1] })?;
            let weights = if weights.dtype() == DType::F32 { weights } else { cast(weights.view(), DType::F32)? };
            return evaluate_within(&Op::new("MatMul"), &[Some(x), Some(weights.view())], operands.blocks);
        };
        // Blocks that are not constants are always evaluated here, so only one column at a time is widened.
        let (encoding, columns) = (Encoding::Blocks(blocks), weights.shape[0]);
        let shape = [&x.shape[..x.rank() - 1], &[columns]].concat();
        let (mut sums, mut widened) = (heap::filled(0f32, shape.iter().product()), heap::filled(0.0, blocks.depth));
        let (mut pace, rounded) = (Pace::new(operands), blocks.rounds_activations.then(|| rounded(x.data(), blocks)));
        let x = rounded.as_deref().unwrap_or(x.data());
        for (column, bytes) in weights.bytes().chunks_exact(encoding.bytes(blocks.depth)).enumerate() {
            pace.spend(x.len())?;
            encoding.decode(bytes, &mut widened);
            for (sums, row) in sums.chunks_exact_mut(columns).zip(x.chunks_exact(blocks.depth)) {
                sums[column] = row.iter().zip(&widened).map(|(x, weight)| f64::from(x * weight)).sum::<f64>() as f32;
            }
        }
        Ok(Tensor::from_vec(shape, sums))
    }
}

fn rounded(rows: &[f32], blocks: Blocks) -> Vec<f32> {
    let mut rounded = heap::with_capacity(rows.len());
    for run in rows.chunks_exact(blocks.depth).flat_map(|row| row.chunks(blocks.run())) {
        let Rounded { scale, levels } = Rounded::of(run);
        rounded.extend(levels[..run.len()].iter().map(|&level| (f32::from(level) * scale).clamp(f32::MIN, f32::MAX)));
    }
    rounded
}

impl Operator for Linear {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.expect(0, TAKEN, takes)?;
        Encoding::of(operands.get(1)?, self.blocks)?;
        let alike = if dtype == DType::F32 || self.blocks.is_some() { BIAS } else { 1 };
        (alike..operands.count()).try_for_each(|index| operands.optional_exactly(index, dtype))?;
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let mut weights = matrix_shape(operands.shape(1)?, self.blocks)?;
        weights.rotate_left(usize::from(self.transposed));
        shapes(operands, weights)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        in_fp32(operands, &mut results[0], |operands| {
            finish(self.product(operands)?, &operands.all()[BIAS..], self.activation.as_ref())
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        row_axes(operands)
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        operations::product(operands, result)
    }
}

/// For any linear layer whose matrix is `[K, N]`.
pub(super) fn shapes(operands: &Facts<'_>, weights: [Dim; 2]) -> Inferred<Vec<Shape>> {
    let ([depth, columns], mut shape) = (&weights, operands.shape(0)?.to_vec());
    let fits = shape.pop().is_some_and(|given| !given.differs(depth));
    ensure!(fits, "cannot multiply {} by {}", show_shape(operands.shape(0)?), show_shape(&weights));
    shape.push(columns.clone());
    let biased = operands.optional(BIAS).is_none_or(|bias| matches!(bias.shape, [len] if !len.differs(columns)));
    ensure!(biased, "the bias must have {columns} elements");
    check_residual(operands, &shape)?;
    Ok(vec![shape])
}

pub(super) fn row_axes(operands: &Facts<'_>) -> usize {
    batch_rows(operands, &[0, RESIDUAL]) * operands.rank(0).saturating_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fused::Coding;
    use crate::testing::{case, cast, check, counting, floats};

    #[test]
    fn narrow_weights_are_widened() {
        let product = |x, weights| {
            let op = Linear { transposed: true, ..Linear::default() }.op();
            case(op, [cast(&floats(&[1, 2], &[1.0, 4097.0]), x), cast(&counting(&[2, 2]), weights)])
        };
        check([
            product(DType::F32, DType::F16).gives([floats(&[1, 2], &[4097.0, 12293.0])]),
            product(DType::F32, DType::BF16).gives([floats(&[1, 2], &[4097.0, 12293.0])]),
            product(DType::F16, DType::BF16).fails("FP16"),
            product(DType::F32, DType::U32).fails("the weights are UINT32"),
        ]);
    }

    #[test]
    fn blocks_have_an_epilogue() {
        let blocks = Blocks {
            coding: Coding { bits: 4, block: 16 },
            depth: 2,
            has_zero_points: false,
            rounds_activations: false,
        };
        let op = Linear { activation: Some(Formula::unary(Op::new("Neg"))), ..Linear::of_blocks(blocks) }.op();
        let product = |words: &[u32]| {
            let weights = Tensor::from_vec(vec![1, 1, words.len()], words.to_vec());
            case(op.clone(), [floats(&[1, 2], &[1.0, 10.0]), weights, floats(&[1], &[0.5]), floats(&[1, 1], &[100.0])])
        };
        check([
            product(&[2f32.to_bits(), 0xA9, 0]).gives([floats(&[1, 1], &[-142.5])]),
            product(&[2f32.to_bits(), 0xA9]).fails("not a matrix's"),
        ]);
    }
}
