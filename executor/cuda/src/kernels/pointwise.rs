//! The operators that are one [`Map`].

use millrace_ir::{DType, Formula};
use millrace_ops::{Attributes, axis_index};

use super::launch::{literal, type_name};
use super::map::{Map, along_axis};
use super::{Node, expression};
use crate::{DeviceTensor, Lowered};

fn dtypes(node: &Node<'_>) -> Vec<DType> {
    node.operands.iter().flatten().map(|operand| operand.fact.dtype).collect()
}

fn map_all(node: &Node<'_>, expression: &str) -> Option<Lowered> {
    // One operand is walked as a vector, whatever its rank.
    if node.operands.len() > 1 {
        node.all_ranked()?;
    }
    Some(Map::new(&dtypes(node), node.result, expression)?.lowered(node.operands.len()))
}

pub fn lower(node: &Node<'_>) -> Option<Lowered> {
    let dtypes = dtypes(node);
    let mut names: Vec<_> = (0..dtypes.len()).map(|index| format!("x{index}")).collect();
    if node.op.is("Clip") {
        for (index, bound) in [(1, "lowest<T>()"), (2, "highest<T>()")] {
            if node.operand(index).is_none() {
                names.insert(index, bound.to_owned());
            }
        }
    }
    map_all(node, &expression::apply(&node.op, &names, &dtypes)?)
}

pub fn formula(node: &Node<'_>, formula: &Formula) -> Option<Lowered> {
    map_all(node, &expression::of_formula(formula, dtypes(node).len())?)
}

fn converted(from: DType, to: DType) -> Option<Lowered> {
    Some(Map::new(&[from], to, if to == DType::Bool { "x0 != T(0)" } else { "x0" })?.lowered(1))
}

pub fn cast(node: &Node<'_>) -> Option<Lowered> {
    converted(node.dtype(0)?, node.result)
}

pub fn bit_cast(node: &Node<'_>) -> Option<Lowered> {
    if node.result == DType::Bool {
        return converted(DType::U8, DType::Bool);
    }
    Some(Lowered::new(Vec::new(), |call, stream| {
        stream.copy(call.tensor(0)?.address, call.results[0].address, call.results[0].size_bytes());
        Ok(())
    }))
}

/// A step whose operands after the first hold one number, or one for each position along an axis.
fn with_parameters(node: &Node<'_>, axis: i64, expression: &str) -> Option<Lowered> {
    let map = Map::new(&dtypes(node), node.result, expression)?;
    Some(Lowered::new(vec![map.source.clone()], move |call, stream| {
        let x = call.tensor(0)?;
        let aligned = |parameter: &DeviceTensor| match parameter.len() {
            1 => Ok(parameter.reshaped(Vec::new())),
            _ => axis_index(axis, x.shape.len()).map(|axis| along_axis(parameter, x.shape.len() - 1 - axis)),
        };
        let parameters = (1..call.operands.len()).filter_map(|index| call.optional(index)).map(aligned);
        let parameters = parameters.collect::<Result<Vec<_>, _>>()?;
        map.launch(stream, &call.results[0], &[x].into_iter().chain(&parameters).collect::<Vec<_>>(), 0)
    }))
}

pub fn batch_normalization(node: &Node<'_>) -> Option<Lowered> {
    if node.op.flag("training_mode") {
        return None;
    }
    let wide = if dtypes(node).contains(&DType::F64) { "f64" } else { "f32" };
    let epsilon = literal(node.op.float("epsilon").unwrap_or(1e-5));
    with_parameters(node, 1, &format!("(({wide})x0 - x3) * (x1 / sqrt(({wide})x4 + {epsilon})) + x2"))
}

/// `QuantizeLinear` and `DequantizeLinear`, but not in blocks.
pub fn quantization(node: &Node<'_>) -> Option<Lowered> {
    if node.op.flag("block_size") {
        return None;
    }
    let zero_point = if node.operand(2).is_some() { "x2" } else { "0" };
    let expression = if node.op.is("QuantizeLinear") {
        let precision = Attributes::new(&node.op, 1).dtype("precision").ok()?.or(node.dtype(1))?;
        let precision = type_name(if precision.is_float() { precision } else { DType::F64 });
        let rounded = |value: &str| format!("widen(convert<{precision}>({value}))");
        format!("quantized<R>({}, {zero_point})", rounded(&format!("{} / {}", rounded("x0"), rounded("x1"))))
    } else {
        format!("((Wide<R>)x0 - (Wide<R>){zero_point}) * (Wide<R>)x1")
    };
    with_parameters(node, node.int_or("axis", 1), &expression)
}
