//! The operators of quantised ONNX models: products of bytes, whose sums are exact, and what makes their factors.

use std::sync::Arc;

use millrace_ir::DType;
use millrace_ops::fused::{BIAS, QuantizedProduct, RESIDUAL};

use super::matmul::Stacks;
use super::weights::Transposed;
use crate::command::Argument;
use crate::kernels::launch::{arguments, type_name, walk_words};
use crate::kernels::{Node, expression};
use crate::source::THREADS;
use crate::{Lowered, Source};

/// Where an operator has each operand of `multiply_bytes.cu`. Pairs are for the left factor and then the right.
#[derive(Clone, Copy, Default)]
struct Positions {
    right: usize,
    zero_points: [Option<usize>; 2],
    scales: [Option<usize>; 2],
    /// The scale and the zero point.
    of_result: [Option<usize>; 2],
    /// The bias and the residual.
    addends: [Option<usize>; 2],
}

pub fn matmul_integer(node: &Node<'_>) -> Option<Lowered> {
    product(node, Positions { right: 1, zero_points: [2, 3].map(Some), ..Positions::default() }, "result[at] = sum;")
}

pub fn quantized_matmul(node: &Node<'_>) -> Option<Lowered> {
    let [zero_points, scales, of_result] = [[2, 5], [1, 4], [6, 7]].map(|pair| pair.map(Some));
    let finish = "f32 scale = convert<f32>(a_scales[row * shape.a_scale_step]) * convert<f32>(b_scales[column * shape.b_scale_step]);
            result[at] = quantized<$R>(times((f32)sum, scale / convert<f32>(*result_scale)), *result_zero);";
    product(node, Positions { right: 3, zero_points, scales, of_result, ..Positions::default() }, finish)
}

pub fn quantized_linear(node: &Node<'_>, step: &QuantizedProduct) -> Option<Lowered> {
    let positions = Positions {
        right: 1,
        zero_points: QuantizedProduct::ZERO_POINTS.map(Some),
        scales: [None, Some(QuantizedProduct::SCALE)],
        addends: [BIAS, RESIDUAL].map(Some),
        ..Positions::default()
    };
    let finish = format!(
        "f32 x0 = times((f32)sum, b_scales[column * shape.b_scale_step]);
            if (bias) x0 += bias[column];
            if (residual) x0 += residual[at];
            result[at] = {};",
        expression::of_activation(step.activation.as_ref())?
    );
    product(node, positions, &finish)
}

/// `finish` writes `result[at]`, given `sum`.
fn product(node: &Node<'_>, positions: Positions, finish: &str) -> Option<Lowered> {
    let Positions { right, zero_points, scales, of_result, addends } = positions;
    for (side, factor) in [0, right].into_iter().enumerate() {
        let parameters = [zero_points[side], scales[side]].into_iter().filter_map(|index| node.operand(index?));
        let are_single = parameters.map(|it| it.fact.sizes()).all(|it| it.is_some_and(|it| it.iter().all(|&n| n == 1)));
        // A parameter may vary along a matrix's lines, but not from one matrix to another.
        (node.rank(factor)? <= 2 || are_single).then_some(())?;
    }
    let blanks = [
        ("finish", finish),
        ("R", type_name(node.result)),
        ("A", type_name(node.dtype(0)?)),
        ("B", type_name(node.dtype(right)?)),
        ("S", type_name(scales[1].and_then(|index| node.dtype(index)).unwrap_or(DType::F32))),
    ];
    let source = Source::with_bounds("multiply_bytes", include_str!("../cu/multiply_bytes.cu"), &blanks, THREADS, 2);
    let packing = Transposed::of_bytes(right, node.operand(right)?);
    let is_transposed = packing.is_some();
    let mut lowered = Lowered::new(vec![source.clone()], move |call, stream| {
        let (a, b, result) = (call.tensor(0)?, call.tensor(right)?, &call.results[0]);
        let stacks = Stacks::new(a, b, result);
        let Stacks { rows, columns, depth, .. } = stacks;
        let parameters = [zero_points, scales, of_result, addends].concat();
        let parameters = Vec::from_iter(parameters.into_iter().map(|index| call.optional(index?)));
        let steps = parameters[..4].iter().map(|parameter| usize::from(parameter.is_some_and(|it| it.len() > 1)));
        let b_strides = if is_transposed { [depth, 1] } else { [1, columns] };
        let shape =
            Vec::from_iter([rows, columns, depth].into_iter().chain(b_strides).chain(steps).map(|it| it as i64));
        let mut arguments = arguments![result, a, b];
        arguments.extend(parameters.into_iter().map(Argument::from));
        arguments.extend(arguments![shape, walk_words(&stacks.walk())?, stacks.tiles()]);
        stream.launch_blocks(&source, stacks.tiles(), arguments);
        Ok(())
    });
    lowered.packing = packing.map(|packing| Arc::new(packing) as _);
    Some(lowered)
}

/// `DynamicQuantizeLinear`.
pub fn quantize_dynamically(_: &Node<'_>) -> Option<Lowered> {
    let source = Source::new("quantize_dynamic", include_str!("../cu/quantize_dynamic.cu"), &[]);
    Some(Lowered::new(vec![source.clone()], move |call, stream| {
        let (x, [levels, scale, zero_point]) = (call.tensor(0)?, [0, 1, 2].map(|index| call.results.get(index)));
        // Each thread takes a few quads, and one block can join all the parts.
        let blocks = x.len().div_ceil(16 * THREADS).max(1);
        let parts = blocks.min(THREADS);
        let ranges = stream.scratch(DType::F32, vec![parts, 2])?;
        for (blocks, quantizes) in [(parts, false), (blocks, true)] {
            let arguments = arguments![levels, scale, zero_point, x, &ranges, x.len(), parts, quantizes];
            stream.launch_blocks(&source, blocks, arguments);
        }
        Ok(())
    }))
}
