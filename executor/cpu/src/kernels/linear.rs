//! Products with a constant matrix.

use std::sync::Arc;

use millrace_ir::{Op, Result};
use millrace_ops::fused::ACTIVATION;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::{Operands, epilogue, packing, weights_shape};
use crate::Cpu;
use crate::formula::Program;
use crate::gemm::{Matrix, Panels, Product, Strided};
use crate::memory::SharedOut;

struct Linear {
    cpu: Cpu,
    panels: Panels,
    transposed: bool,
    activation: Option<Program>,
}

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let [rows, columns] = weights_shape(operands)?[..] else { return None };
    let transposed = op.flag("transposed");
    let (depth, columns) = if transposed { (columns, rows) } else { (rows, columns) };
    let panels = Panels { isa: cpu.isa, depth, columns };
    Some(Box::new(Linear { cpu, panels, transposed, activation: Program::of_attribute(op, ACTIVATION)? }))
}

impl Kernel for Linear {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        let panels = self.panels;
        let (row_stride, column_stride) = if self.transposed { (1, panels.depth) } else { (panels.columns, 1) };
        let layout = format!("{}, transposed {}", panels.layout(), self.transposed);
        packing(layout, panels.len(), move |weights, into| {
            panels.pack(Strided { elements: weights.data(), row_stride, column_stride }, into);
        })
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let out = results[0].data()?;
        let product = Product {
            rows: out.len() / self.panels.columns,
            left: &Matrix { elements: operands.get(0)?.data(), stride: self.panels.depth },
            panels: self.panels,
            packed: operands.get(1)?.data(),
            epilogue: epilogue(operands, &self.activation),
            out: SharedOut::new(out),
            out_stride: self.panels.columns,
        };
        // SAFETY: the product has the whole result to itself.
        unsafe { product.run(&self.cpu.pool) };
        Ok(())
    }
}
