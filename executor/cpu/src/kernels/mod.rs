//! The kernels, and which operators each takes. All others are evaluated plainly.

mod attention;
mod convolution;
mod depthwise;
mod finite_weights;
mod forest;
mod image;
#[cfg(target_arch = "x86_64")]
mod integer;
mod linear;
mod lookup;
mod matmul;
mod normalization;
mod one_filter;
mod pointwise;
mod pooling;
mod quantize;
mod rotary;
mod softmax;
mod transposed;
mod weights;
mod winograd;

use std::sync::Arc;

use millrace_ir::{DType, Element, Op, Value, View};
use millrace_ops::Inputs;
use millrace_ops::fused::{Attention, BIAS, RESIDUAL, RotaryEmbedding};
use millrace_runtime::{Kernel, Packing};

use crate::Cpu;
use crate::formula::Program;
use crate::gemm::Epilogue;

type Operands<'a> = [Option<&'a Value>];

pub fn choose(cpu: &Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    #[cfg(target_arch = "x86_64")]
    if op.is("MatMulInteger") || op.is_fused("QuantizedLinear") {
        return integer::choose(cpu.clone(), op, operands);
    }
    if op.is_fused("Linear") {
        return linear::choose(cpu.clone(), op, operands);
    }
    if op.is_fused("Lookup") {
        return lookup::choose(cpu.clone(), op, operands);
    }
    if op.is_fused("Forest") {
        return forest::choose(cpu.clone(), op);
    }
    if let Some(settings) = Attention::of(op) {
        return attention::choose(cpu.clone(), settings, operands);
    }
    if operands.iter().flatten().any(|operand| operand.fact.dtype != DType::F32) {
        return None;
    }
    let cpu = cpu.clone();
    match (op.standard_name(), op.name.as_str()) {
        ("MatMul", _) => Some(Box::new(matmul::MatMul(cpu))),
        ("DynamicQuantizeLinear", _) => Some(Box::new(quantize::DynamicQuantize(cpu))),
        ("Softmax", _) => softmax::choose(cpu, op, operands),
        ("LayerNormalization" | "RMSNormalization", _) => normalization::choose(cpu, op, operands),
        _ if op.is_fused("Pointwise") => pointwise::choose(cpu, op),
        _ if op.is_fused("ChannelsLast") && op.text("$op") == Some("Conv") => convolution::choose(cpu, op, operands),
        _ if op.is_fused("ChannelsLast") && op.text("$op") == Some("ConvTranspose") => {
            transposed::choose(cpu, op, operands)
        }
        _ if op.is_fused("ChannelsLast") => pooling::choose(cpu, op, operands),
        _ => RotaryEmbedding::of(op).map(|settings| Box::new(rotary::Rotary(cpu, settings)) as _),
    }
}

/// The shape of the second operand, if it is a constant that is not empty.
fn weights_shape(operands: &Operands<'_>) -> Option<Vec<usize>> {
    let weights = operands.get(1).copied()?.filter(|weights| weights.constant.is_some())?;
    weights.fact.sizes().filter(|sizes| !sizes.contains(&0))
}

fn epilogue<'a>(operands: &Inputs<'a>, activation: &'a Option<Program>) -> Epilogue<'a> {
    let floats = |index| operands.optional(index).map(|operand| operand.data());
    Epilogue { bias: floats(BIAS), residual: floats(RESIDUAL), activation: activation.as_ref() }
}

/// Packs the second operand into `len` elements with a closure.
fn packing<T: Element>(
    layout: String,
    len: usize,
    pack: impl Fn(View<'_>, &mut [T]) + Send + Sync + 'static,
) -> Option<Arc<dyn Packing>> {
    type Pack = dyn Fn(View<'_>, &mut [u8]) + Send + Sync;
    struct Weights(String, usize, Box<Pack>);

    impl Packing for Weights {
        fn operand(&self) -> usize {
            1
        }

        fn layout(&self) -> String {
            self.0.clone()
        }

        fn size_bytes(&self) -> usize {
            self.1
        }

        fn pack(&self, weights: View<'_>, into: &mut [u8]) {
            self.2(weights, into);
        }
    }

    let pack = move |weights: View<'_>, into: &mut [u8]| pack(weights, T::write(millrace_ir::DataMut::Bytes(into)));
    Some(Arc::new(Weights(layout, len * size_of::<T>(), Box::new(pack))))
}
