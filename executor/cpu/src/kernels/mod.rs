//! The kernels, and which operators each takes. All others are evaluated plainly.

mod attention;
mod byte_pooling;
mod cast;
mod concat;
mod convolution;
mod depthwise;
mod finite_weights;
mod forest;
mod groups;
mod image;
mod integer;
mod levels;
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
mod transpose;
mod transposed;
mod weights;
mod winograd;

use std::sync::Arc;

use millrace_ir::{DType, Element, Op, Value, View};
use millrace_ops::Inputs;
use millrace_ops::fused::{
    Attention, BIAS, ChannelsLast, Linear, Lookup, PagedAttention, Pointwise, QuantizedProduct, RESIDUAL,
    RotaryEmbedding,
};
use millrace_runtime::{Kernel, Packing};

use crate::Cpu;
use crate::formula::Program;
use crate::gemm::Epilogue;

type Operands<'a> = [Option<&'a Value>];

pub fn choose(cpu: &Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    if op.is("MatMulInteger") || QuantizedProduct::of(op).is_some() {
        return integer::choose(cpu.clone(), op, operands);
    }
    if let Some(step) = Linear::of(op) {
        let rounds = step.blocks.is_some_and(|blocks| blocks.rounds_activations);
        let choose = if rounds { integer::nibbles::choose } else { linear::choose };
        return choose(cpu.clone(), &step, operands);
    }
    if Lookup::of(op).is_some() {
        return lookup::choose(cpu.clone(), op, operands);
    }
    if let Some(kernel) = groups::choose(cpu, op, operands) {
        return Some(kernel);
    }
    if op.is_fused("Forest") {
        return forest::choose(cpu.clone(), op);
    }
    if let Some(settings) = PagedAttention::of(op) {
        let is_fp32 = operands[0].or(operands[1]).is_some_and(|first| first.fact.dtype == DType::F32);
        return is_fp32.then(|| Box::new(attention::Paged(cpu.clone(), settings)) as _);
    }
    if let Some(settings) = Attention::of(op) {
        return attention::choose(cpu.clone(), settings, operands);
    }
    match op.standard_name() {
        "Cast" => return cast::choose(cpu.clone(), op, operands),
        "QuantizeLinear" | "DequantizeLinear" => return quantize::choose(cpu.clone(), op, operands),
        "QLinearMatMul" => return integer::stacked::choose(cpu.clone(), operands),
        "Transpose" => return transpose::choose(cpu.clone(), op, operands),
        _ => {}
    }
    if let ([Some(x)], Some(step)) = (operands, ChannelsLast::of(op))
        && matches!(x.fact.dtype, DType::U8 | DType::I8)
    {
        return byte_pooling::choose(cpu.clone(), &step.inner, operands);
    }
    if operands.iter().flatten().any(|operand| operand.fact.dtype != DType::F32) {
        return None;
    }
    let cpu = cpu.clone();
    if let Some(step) = Pointwise::of(op) {
        return pointwise::choose(cpu, &step.formula);
    }
    if let Some(step) = ChannelsLast::of(op) {
        return match step.inner.standard_name() {
            "Conv" => convolution::choose(cpu, &step, operands),
            "ConvTranspose" => transposed::choose(cpu, &step, operands),
            _ => pooling::choose(cpu, &step, operands),
        };
    }
    match op.standard_name() {
        "Concat" => Some(Box::new(concat::Concat(cpu, op.int("axis").unwrap_or(0)))),
        "MatMul" => Some(Box::new(matmul::MatMul(cpu))),
        "DynamicQuantizeLinear" => Some(Box::new(quantize::DynamicQuantize(cpu))),
        "Softmax" => softmax::choose(cpu, op, operands),
        "LayerNormalization" | "RMSNormalization" => normalization::choose(cpu, op, operands),
        _ => RotaryEmbedding::of(op).map(|settings| Box::new(rotary::Rotary(cpu, settings)) as _),
    }
}

/// The shape of the second operand, if it is a constant that is not empty.
fn weights_shape(operands: &Operands<'_>) -> Option<Vec<usize>> {
    let weights = operands.get(1).copied()?.filter(|weights| weights.constant.is_some())?;
    weights.fact.sizes().filter(|sizes| !sizes.contains(&0))
}

fn is_single(value: &Value) -> bool {
    value.fact.sizes().is_some_and(|sizes| sizes.iter().all(|&size| size == 1))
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
