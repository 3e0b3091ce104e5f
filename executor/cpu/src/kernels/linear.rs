//! Products with a constant matrix, which stays in its own encoding.

use std::sync::Arc;

use millrace_ir::{DType, Result};
use millrace_ops::fused;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::weights::Weights;
use super::{Operands, epilogue};
use crate::Cpu;
use crate::formula::Program;
use crate::gemm::{Matrix, Packed, Product};
use crate::memory::SharedOut;
use crate::streams::Fetch;

struct Linear {
    cpu: Cpu,
    weights: Weights,
    activation: Option<Program>,
}

pub fn choose(cpu: Cpu, step: &fused::Linear, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    operands[0].filter(|x| x.fact.dtype == DType::F32)?;
    let weights = Weights::new(&cpu, step, operands[1]?)?;
    Some(Box::new(Linear { cpu, weights, activation: Program::of_activation(step.activation.as_ref())? }))
}

impl Kernel for Linear {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        Some(self.weights.packing(1))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (out, panels) = (results[0].data()?, self.weights.panels);
        let product = Product {
            rows: out.len() / panels.columns,
            left: &Matrix { elements: operands.get(0)?.data(), stride: panels.depth },
            panels,
            packed: Packed {
                encoding: self.weights.encoding,
                bytes: operands.get(1)?.bytes(),
                fetch: Fetch::of(&self.cpu, operands),
            },
            epilogue: epilogue(operands, &self.activation),
            out: SharedOut::new(out),
            out_stride: panels.columns,
        };
        // SAFETY: the product has the whole result to itself.
        unsafe { product.run(&self.cpu.pool) };
        Ok(())
    }
}
