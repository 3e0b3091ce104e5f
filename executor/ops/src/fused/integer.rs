//! The operators that make and read weights in [`Groups`].

use half::{bf16, f16};
use millrace_ir::{DType, Dim, Formula, Op, Result, Shape, Tensor, View, ensure, heap, show_shape};

use super::encoding::Encoding;
use super::groups::{Activations, BLOCK, GROUP, Groups, SPAN};
use super::{ACTIVATION, BIAS, RESIDUAL, finish, linear};
use crate::indexing::position;
use crate::pace::Pace;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, operations};

/// From a matrix of floats to [`Groups`], with a row for each of a product's columns.
///
/// Axes after the second have the size 1, as those of a pointwise convolution's weights do.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeWeights {
    pub groups: Groups,
    /// Whether the matrix is `[N, K]`, and not `[K, N]`.
    pub transposed: bool,
}

impl QuantizeWeights {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("QuantizeWeights").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self { groups: Groups::read(attributes)?, transposed: attributes.flag("transposed", false)? })
    }

    pub fn op(self) -> Op {
        self.groups.describe(Op::fused("QuantizeWeights").with("transposed", self.transposed))
    }

    /// Makes one row of the result, from a matrix at any alignment. `scratch` has room for whole spans.
    #[inline(always)]
    pub fn encode(self, matrix: View<'_>, index: usize, scratch: &mut [f32], row: &mut [u32]) {
        let (weights, padding) = scratch.split_at_mut(self.groups.depth);
        widen_column(matrix, self.transposed, index, weights);
        padding.fill(0.0);
        self.groups.encode(scratch, row);
    }
}

/// The weights of one of a product's columns, from a matrix at any alignment.
#[inline(always)]
pub(super) fn widen_column(matrix: View<'_>, transposed: bool, index: usize, weights: &mut [f32]) {
    #[inline(always)]
    fn widen<const N: usize>(bytes: &[u8], step: usize, into: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
        let elements = bytes.as_chunks().0;
        match step {
            1 => into.iter_mut().zip(elements).for_each(|(to, &from)| *to = widen(from)),
            _ => into.iter_mut().zip(elements.iter().step_by(step)).for_each(|(to, &from)| *to = widen(from)),
        }
    }
    let (first, step) = if transposed { (index * weights.len(), 1) } else { (index, matrix.shape[1]) };
    let bytes = &matrix.bytes()[first * matrix.dtype.size()..];
    match matrix.dtype {
        DType::F16 => widen(bytes, step, weights, |bytes| f16::from_le_bytes(bytes).to_f32_const()),
        DType::BF16 => widen(bytes, step, weights, |bytes| bf16::from_le_bytes(bytes).to_f32_const()),
        _ => widen(bytes, step, weights, f32::from_le_bytes),
    }
}

/// How many columns a matrix of floats gives a product of this depth.
pub(super) fn columns_of(shape: &[Dim], transposed: bool, depth: usize) -> Result<Dim> {
    let fits = shape.len() >= 2
        && !shape[usize::from(transposed)].differs(&depth.into())
        && !shape[2..].iter().any(|size| size.differs(&Dim::ONE));
    ensure!(fits, "the weights have shape {}, which is not a matrix's of depth {depth}", show_shape(shape));
    Ok(shape[usize::from(!transposed)].clone())
}

impl Operator for QuantizeWeights {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Encoding::of(operands.get(0)?, None).map(|_| vec![DType::U32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let columns = columns_of(operands.shape(0)?, self.transposed, self.groups.depth)?;
        Ok(vec![vec![columns, self.groups.row_words().into()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (rows, mut pace) = (results[0].data()?.chunks_exact_mut(self.groups.row_words()), Pace::new(operands));
        let mut scratch = heap::filled(0.0, self.groups.spans() * SPAN);
        for (index, row) in rows.enumerate() {
            pace.spend(scratch.len())?;
            self.encode(operands.get(0)?, index, &mut scratch, row);
        }
        Ok(())
    }
}

/// The rows of the matrix that an operand of this shape holds.
fn rows_of(shape: &[Dim], groups: Groups) -> Result<Dim> {
    let fits = matches!(shape, [_, words] if !words.differs(&groups.row_words().into()));
    ensure!(fits, "the weights have shape {}, which is not a matrix's", show_shape(shape));
    Ok(shape[0].clone())
}

/// `Linear` in FP32, with weights that [`QuantizeWeights`] made.
///
/// Each row of the input becomes blocks of [`Activations`]. A block's products with the weights' levels and multipliers
/// are summed exactly. Those sums are scaled and added up in order, and the total takes the weights' scale last.
#[derive(Clone, Debug)]
pub struct IntegerLinear {
    pub groups: Groups,
    pub activation: Option<Formula>,
}

impl IntegerLinear {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("IntegerLinear").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self { groups: Groups::read(attributes)?, activation: attributes.formula(ACTIVATION)? })
    }

    pub fn op(&self) -> Op {
        let mut op = self.groups.describe(Op::fused("IntegerLinear"));
        self.activation.iter().for_each(|formula| op.set(ACTIVATION, formula.clone()));
        op
    }

    fn dot(&self, blocks: &[Activations], weights: &[u32]) -> f32 {
        let mut total = 0.0;
        for (index, Activations { scale, levels }) in blocks.iter().enumerate() {
            let sums = levels.chunks(GROUP).enumerate().map(|(half, levels)| {
                let (multiplier, weights) = self.groups.group(weights, 2 * index + half);
                multiplier * levels.iter().zip(weights).map(|(&level, weight)| i32::from(level) * weight).sum::<i32>()
            });
            total = (sums.sum::<i32>() as f32).mul_add(*scale, total);
        }
        total * f32::from_bits(weights[0])
    }
}

impl Operator for IntegerLinear {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        [0, BIAS, RESIDUAL].into_iter().try_for_each(|index| operands.optional_exactly(index, DType::F32))?;
        operands.exactly(1, DType::U32).map(|_| vec![DType::F32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        linear::shapes(operands, [self.groups.depth.into(), rows_of(operands.shape(1)?, self.groups)?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (x, weights, depth) = (operands.get(0)?, operands.get(1)?, self.groups.depth);
        let shape = [&x.shape[..x.rank() - 1], &weights.shape[..1]].concat();
        let (mut sums, mut pace) = (heap::with_capacity(shape.iter().product()), Pace::new(operands));
        let mut blocks = heap::filled(Activations::default(), depth.div_ceil(BLOCK));
        for row in x.data::<f32>().chunks_exact(depth) {
            for (block, values) in blocks.iter_mut().zip(row.chunks(BLOCK)) {
                *block = Activations::of(&std::array::from_fn(|at| values.get(at).copied().unwrap_or(0.0)));
            }
            for column in weights.data().chunks_exact(self.groups.row_words()) {
                pace.spend(BLOCK * blocks.len())?;
                sums.push(self.dot(&blocks, column));
            }
        }
        results[0].set(finish(Tensor::from_vec(shape, sums), &operands.all()[BIAS..], self.activation.as_ref())?)
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        linear::row_axes(operands)
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        operations::product(operands, result)
    }
}

/// `Lookup` in a table that [`QuantizeWeights`] made.
#[derive(Clone, Copy, Debug)]
pub struct IntegerLookup(pub Groups);

impl IntegerLookup {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("IntegerLookup").then(|| Groups::read(&mut Attributes::new(op, 1)).ok().map(Self))?
    }

    pub fn op(self) -> Op {
        self.0.describe(Op::fused("IntegerLookup"))
    }
}

impl Operator for IntegerLookup {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::U32)?;
        operands.index(1).map(|_| vec![DType::F32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        rows_of(operands.shape(0)?, self.0)?;
        Ok(vec![[operands.shape(1)?, &[self.0.depth.into()]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (table, indices, mut pace) = (operands.get(0)?, operands.numbers::<i64>(1)?, Pace::new(operands));
        for (out, &index) in results[0].data::<f32>()?.chunks_exact_mut(self.0.depth).zip(indices.iter()) {
            pace.spend(out.len())?;
            self.0.decode(&table.data()[position(index, 0, table.shape[0])? * self.0.row_words()..], out);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, cast, check, floats, list};

    const GROUPS: Groups = Groups { bits: 4, depth: 2 };

    /// One row, whose first group has the levels −7 and 3.
    fn words(scale: f32, multipliers: u32) -> Tensor {
        let mut words = vec![scale.to_bits(), multipliers, 0x8888_88B1];
        words.resize(GROUPS.row_words(), 0x8888_8888);
        Tensor::from_vec(vec![1, words.len()], words)
    }

    #[test]
    fn a_matrix_is_quantised_either_way_round() {
        let quantize = |transposed, shape: &[usize], dtype| {
            case(QuantizeWeights { groups: GROUPS, transposed }.op(), [cast(&floats(shape, &[7.0, -3.0]), dtype)])
        };
        // The multiplier is −127, and those of the padding are −1.
        let expected = || [words(1.0 / 7.0 / 127.0 * 7.0, 0xFFFF_FF81)];
        check([
            quantize(true, &[1, 2, 1], DType::F32).gives(expected()),
            quantize(false, &[2, 1], DType::BF16).gives(expected()),
            quantize(true, &[1, 2], DType::F16).gives(expected()),
            quantize(true, &[2, 1], DType::F32).fails("not a matrix's of depth 2"),
        ]);
    }

    #[test]
    fn activations_are_rounded_to_their_levels() {
        let op = IntegerLinear { groups: GROUPS, activation: Some(Formula::unary(Op::new("Neg"))) }.op();
        let addends = [floats(&[1], &[0.5]), floats(&[1, 1], &[100.0])];
        let product = |x| case(op.clone(), [[x, words(0.5, 0xFC)], addends.clone()].concat());
        check([
            product(floats(&[1, 2], &[127.0, 9.7])).gives([floats(&[1, 1], &[-1818.5])]),
            product(floats(&[1, 1], &[1.0])).fails("cannot multiply"),
        ]);
    }

    #[test]
    fn rows_are_widened() {
        let rows = |indices| case(IntegerLookup(GROUPS).op(), [words(0.5, 0xFC), list(indices)]);
        check([
            rows(&[-1]).gives([floats(&[1, 2], &[14.0, -6.0])]),
            rows(&[1]).fails("index 1 is out of range for axis 0 of size 1"),
        ]);
    }
}
