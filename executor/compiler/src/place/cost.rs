//! Estimates of the time that steps and copies take: compute, launches and bytes moved.

use millrace_ir::{Block, Speeds, Step, ValueId};
use millrace_ops::fused::{Attention, ChannelsLast, Pointwise, Sliced};

/// A product or convolution with this many bytes of weights always pays for the GPU.
const LARGE_WEIGHTS: f64 = (1 << 20) as f64;

/// The typical sizes of a block's values.
pub struct Sizes<'a> {
    pub block: &'a Block,
    pub shapes: &'a [Vec<u64>],
    pub bases: &'a [ValueId],
}

impl Sizes<'_> {
    fn elements(&self, value: ValueId) -> f64 {
        self.shapes[value.index()].iter().copied().fold(1, u64::saturating_mul) as f64
    }

    fn bytes(&self, value: ValueId) -> f64 {
        self.elements(value) * self.block.fact(value).dtype.size() as f64
    }

    fn is_constant(&self, value: ValueId) -> bool {
        self.block.value(self.bases[value.index()]).constant.is_some()
    }

    pub fn copy_ns(&self, value: ValueId, speeds: Speeds) -> f64 {
        speeds.copy_ns as f64 + self.bytes(value) / speeds.copied_bytes_per_ns as f64
    }

    /// For a product or a convolution, how many multiplications it makes.
    pub fn multiplications(&self, step: &Step) -> Option<f64> {
        let operand = |position: usize| *step.inputs.get(position)?;
        let shape = |position| Some(&self.shapes[operand(position)?.index()]);
        let each_filter =
            |position| Some(self.elements(operand(position)?) / (*shape(position)?.first()?).max(1) as f64);
        let result = self.elements(*step.outputs.first()?);
        let wrapped = ChannelsLast::of(&step.op);
        Some(match wrapped.as_ref().map_or(&step.op, |it| &it.inner).name.as_str() {
            "MatMul" | "Linear" | "MatMulInteger" | "QLinearMatMul" | "QuantizedLinear" => {
                result * *shape(0)?.last()? as f64
            }
            // Exact for two matrices, however they are transposed.
            "Gemm" | "Einsum" => (result * self.elements(operand(0)?) * self.elements(operand(1)?)).sqrt(),
            "Conv" | "ConvInteger" => result * each_filter(1)?,
            "QLinearConv" => result * each_filter(3)?,
            "ConvTranspose" => self.elements(operand(0)?) * each_filter(1)?,
            "Attention" => {
                let keys = Attention::of(&step.op).unwrap_or_default().perms[1][2];
                (self.elements(operand(0)?) + result) * *shape(1)?.get(keys)? as f64
            }
            // Its operands hold more than the queries, which are about as large as the result.
            "Sliced" => 2.0 * result * *shape(1)?.get(Attention::of(&Sliced::of(&step.op)?.inner)?.perms[1][2])? as f64,
            _ => return None,
        })
    }
}

pub struct Work {
    operations: f64,
    bytes: f64,
    pub has_large_weights: bool,
    /// The CPU has no kernel for a product in 16 bits.
    pub is_half_product: bool,
}

impl Work {
    pub fn of(step: &Step, sizes: &Sizes<'_>) -> Self {
        let written: f64 = step.outputs.iter().map(|&result| sizes.bytes(result)).sum();
        let (weights, data): (Vec<_>, Vec<_>) = step.operands().partition(|&operand| sizes.is_constant(operand));
        let [weights, data] = [weights, data].map(|values| values.iter().map(|&it| sizes.bytes(it)).sum::<f64>());
        if let Some(multiplications) = sizes.multiplications(step) {
            let has_large_weights = weights >= LARGE_WEIGHTS;
            let is_half_product = crate::halves::is_half(sizes.block.fact(step.outputs[0]).dtype);
            let (operations, bytes) = (2.0 * multiplications, weights + data + written);
            return Self { operations, bytes, has_large_weights, is_half_product };
        }
        let terms = Pointwise::of(&step.op).map_or(1, |it| it.formula.terms.len());
        let elements: f64 = step.outputs.iter().map(|&result| sizes.elements(result)).sum();
        // A look-up reads only as much of its table as it writes.
        let bytes = weights.min(written) + data + written;
        Self { operations: elements * terms as f64, bytes, has_large_weights: false, is_half_product: false }
    }

    pub fn time_ns(&self, speeds: Speeds) -> f64 {
        let computing = self.operations / speeds.operations_per_ns as f64;
        speeds.launch_ns as f64 + computing.max(self.bytes / speeds.bytes_per_ns as f64)
    }
}
