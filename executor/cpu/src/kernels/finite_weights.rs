//! Keeps weights that are NaN or infinite from the kernels that skip padding or add some, since 0 times those is NaN.

use std::sync::Arc;

use millrace_ir::{Data, Op, Result, View};
use millrace_ops::{Inputs, Output, build};
use millrace_runtime::{Kernel, Packing};

/// A kernel if all its FP32 weights are finite, and otherwise the plain evaluation of its operator.
pub struct FiniteWeights {
    kernel: Box<dyn Kernel>,
    op: Op,
}

impl FiniteWeights {
    pub fn around(kernel: impl Kernel + 'static, op: &Op) -> Box<dyn Kernel> {
        Box::new(Self { kernel: Box::new(kernel), op: op.clone() })
    }
}

/// The kernel's own layout and a word of 0, or the weights as they are and a word of 1.
struct Flagged(Arc<dyn Packing>);

const WORD: usize = size_of::<f32>();

impl Packing for Flagged {
    fn operand(&self) -> usize {
        self.0.operand()
    }

    fn layout(&self) -> String {
        format!("{}, if finite", self.0.layout())
    }

    fn size_bytes(&self) -> usize {
        self.0.size_bytes() + WORD
    }

    fn pack(&self, weights: View<'_>, into: &mut [u8]) {
        let (into, flag) = into.split_at_mut(self.0.size_bytes());
        if weights.data::<f32>().iter().all(|weight| weight.is_finite()) {
            return self.0.pack(weights, into);
        }
        into[..weights.bytes().len()].copy_from_slice(weights.bytes());
        flag[0] = 1;
    }
}

impl Kernel for FiniteWeights {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        Some(Arc::new(Flagged(self.kernel.packing()?)))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let weights = operands.get(1)?;
        let packed = weights.bytes();
        if packed[packed.len() - WORD] == 0 {
            return self.kernel.launch(operands, results);
        }
        let mut plain = operands.all().to_vec();
        plain[1] = Some(View { raw: Data::Bytes(&packed[..weights.len() * WORD]), ..weights });
        build(&self.op, plain.len(), results.len())?.eval(&Inputs::new(&plain, operands.blocks), results)
    }
}
