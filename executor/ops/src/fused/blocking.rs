//! Quantises weights into [`Blocks`], for a target that multiplies those by activations as they are.

use millrace_ir::{DType, Dim, Element, Op, Result, Shape, View, ensure, heap};

use super::encoding::{Blocks, Coding, Encoding};
use super::groups::round;
use super::integer::{columns_of, widen_column};
use crate::pace::Pace;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// From a matrix of floats, shaped as [`super::QuantizeWeights`] takes it, to blocks with no zero points.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeBlocks {
    pub blocks: Blocks,
    /// Whether the matrix is `[N, K]`, and not `[K, N]`.
    pub transposed: bool,
}

impl QuantizeBlocks {
    /// With its scale, a weight takes 8.5 or 5 bits.
    pub fn new(bits: usize, depth: usize, transposed: bool) -> Self {
        let coding = Coding { bits, block: if bits == 8 { 64 } else { 32 } };
        Self { blocks: Blocks { coding, depth, has_zero_points: false, rounds_activations: false }, transposed }
    }

    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("QuantizeBlocks").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let blocks = Blocks::read(attributes)?;
        ensure!(!blocks.has_zero_points && blocks.depth > 0, "the blocks must have weights, and no zero points");
        Ok(Self { blocks, transposed: attributes.flag("transposed", false)? })
    }

    pub fn op(self) -> Op {
        self.blocks.describe(Op::fused("QuantizeBlocks").with("transposed", self.transposed))
    }

    /// Makes one row of the result, from a matrix at any alignment. `scratch` is as long as the depth.
    pub fn encode(self, matrix: View<'_>, index: usize, scratch: &mut [f32], row: &mut [u8]) {
        let coding = self.blocks.coding;
        widen_column(matrix, self.transposed, index, scratch);
        for (weights, block) in scratch.chunks(coding.block).zip(row.chunks_exact_mut(4 * self.blocks.block_words())) {
            let scale = self.best_scale(weights);
            block.fill(0);
            block[..4].copy_from_slice(&scale.to_le_bytes());
            for (at, &weight) in weights.iter().enumerate() {
                let level = (self.level(weight, scale) + coding.middle()) as u8;
                block[4 + at * coding.bits / 8] |= level << (at * coding.bits % 8);
            }
        }
    }

    /// Puts the weight of most magnitude near the least level, which has no opposite, wherever the error is least.
    fn best_scale(self, weights: &[f32]) -> f32 {
        let peak = weights.iter().fold(0f32, |peak, &weight| if weight.abs() > peak.abs() { weight } else { peak });
        let scale_for = |beyond: f32| -peak / (self.blocks.coding.middle() + beyond);
        if self.blocks.coding.bits == 8 {
            return scale_for(0.0);
        }
        let error = |scale: f32| {
            let share = |&weight: &f32| (self.level(weight, scale) * scale - weight) / peak;
            weights.iter().map(share).map(|share| share * share).sum::<f32>()
        };
        let tries = [0.0, 0.5, -0.5, -1.0].map(scale_for).map(|scale| (error(scale), scale));
        tries.into_iter().fold(tries[0], |best, other| if other.0 < best.0 { other } else { best }).1
    }

    /// Counted from the middle one.
    #[inline(always)]
    fn level(self, weight: f32, scale: f32) -> f32 {
        let middle = self.blocks.coding.middle();
        if scale == 0.0 { 0.0 } else { round((weight / scale).clamp(-middle, middle - 1.0)) }
    }
}

impl Operator for QuantizeBlocks {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Encoding::of(operands.get(0)?, None).map(|_| vec![DType::U32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let columns = columns_of(operands.shape(0)?, self.transposed, self.blocks.depth)?;
        Ok(vec![vec![columns, Dim::from(self.blocks.count()), self.blocks.block_words().into()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (depth, mut pace) = (self.blocks.depth, Pace::new(operands));
        let rows = u8::write(results[0].raw()?).chunks_exact_mut(Encoding::Blocks(self.blocks).bytes(depth));
        let mut scratch = heap::filled(0.0, depth);
        for (index, row) in rows.enumerate() {
            pace.spend(depth)?;
            self.encode(operands.get(0)?, index, &mut scratch, row);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;

    use super::*;
    use crate::evaluate;
    use crate::testing::{case, cast, check, floats};

    #[test]
    fn a_matrix_is_quantised_either_way_round() {
        let quantize = |transposed, shape: &[usize], dtype| {
            case(QuantizeBlocks::new(4, 2, transposed).op(), [cast(&floats(shape, &[16.0, -6.0]), dtype)])
        };
        let expected = || [Tensor::from_vec(vec![1, 1, 5], vec![(-2f32).to_bits(), 0xB0, 0, 0, 0])];
        check([
            quantize(true, &[1, 2, 1], DType::F32).gives(expected()),
            quantize(false, &[2, 1], DType::BF16).gives(expected()),
            quantize(true, &[2, 1], DType::F16).fails("not a matrix's of depth 2"),
        ]);
    }

    #[test]
    fn weights_of_any_size_stay_near() {
        for seed in 0..400 {
            let (mut random, (bits, most_error)) =
                (fastrand::Rng::with_seed(seed), [(8, 0.012), (4, 0.13)][seed as usize % 2]);
            let (size, power) = (random.choice([0.0, 1e-25, 1.0, 1e37]).unwrap(), random.choice([1, 15]).unwrap());
            let weights =
                Vec::from_iter((0..random.usize(64..200)).map(|_| size * (2.0 * random.f32() - 1.0).powi(power)));
            let (how, mut decoded) = (QuantizeBlocks::new(bits, weights.len(), true), weights.clone());
            let words = evaluate(&how.op(), &[Some(floats(&[1, weights.len()], &weights).view())]).unwrap();
            Encoding::Blocks(how.blocks).decode(words.view().bytes(), &mut decoded);
            let error: f64 = weights.iter().zip(decoded).map(|(&a, b)| f64::from(a - b).powi(2)).sum();
            let length: f64 = weights.iter().map(|&weight| f64::from(weight).powi(2)).sum();
            assert!(error.sqrt() <= most_error * length.sqrt(), "seed {seed}");
        }
    }
}
