//! Every change of spelling or meaning in ONNX's own domain.
//!
//! A version that only added a type, or an attribute or input whose default keeps the old meaning, needs no rule.

use millrace_ir::{DType, Error, MAX_RANK, Op, Result, Tensor, bail};

use super::Rewrite;
use crate::written::Name;

pub(super) fn apply(node: &mut Rewrite<'_, '_>, opset: i64) -> Result<()> {
    let name = node.node.op.name.clone();
    if opset < 7 {
        before_opset_7(node, &name, opset)?;
    }
    match (name.as_str(), opset) {
        ("BatchNormalization", ..14) => batch_normalization(node)?,
        ("Clip", ..11) => {
            for (index, bound) in [(1, "min"), (2, "max")] {
                if let Some(value) = node.take_float(bound)? {
                    add_input_like_data(node, index, bound, value)?;
                }
            }
        }
        ("DFT", ..20) => {
            let axis = node.take_int("axis")?.unwrap_or(1);
            node.add_constant_input(2, "axis", Tensor::scalar(axis))?;
        }
        ("Dropout", ..12) => dropout(node, opset)?,
        ("GridSample", ..20) => match node.node.op.text("mode") {
            Some("bilinear") => node.node.op.set("mode", "linear"),
            Some("bicubic") => node.node.op.set("mode", "cubic"),
            _ => {}
        },
        ("GroupNormalization", ..21) => node.node.op.set("$per_group", 1),
        ("HammingWindow", ..29) => {
            node.default("alpha", 25.0f32 / 46.0);
            node.default("beta", 21.0f32 / 46.0);
        }
        ("Hardmax" | "LogSoftmax" | "Softmax", ..13) => {
            node.default("axis", 1);
            node.node.op.set("$flatten", 1);
        }
        ("OneHot", ..11) => one_hot(node),
        ("Pad", ..11) => {
            move_required_list(node, "pads", 1)?;
            if let Some(value) = node.take_float("value")?.filter(|value| value.to_bits() != 0) {
                add_input_like_data(node, 2, "value", value)?;
            }
        }
        ("ReduceSum" | "Squeeze", ..13)
        | (
            "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceMax" | "ReduceMean" | "ReduceMin"
            | "ReduceProd" | "ReduceSumSquare",
            ..18,
        ) => move_list(node, "axes", 1)?,
        ("Resize", ..11) | ("Upsample", _) => resize(node, opset)?,
        ("RoiAlign", ..16) => node.default("coordinate_transformation_mode", "output_half_pixel"),
        ("Scan", ..9) => super::scan::upgrade(node)?,
        ("Scatter", _) => node.node.op.name = "ScatterElements".to_owned(),
        ("Slice", ..10) => {
            move_required_list(node, "starts", 1)?;
            move_required_list(node, "ends", 2)?;
            move_list(node, "axes", 3)?;
        }
        ("Split", _) => {
            if opset < 13 {
                move_list(node, "split", 1)?;
            }
            if node.input(1).is_none() {
                node.default("num_outputs", node.node.outputs.len() as i64);
            }
        }
        ("TopK", ..10) => {
            let Some(k) = node.take_int("k")? else { bail!("TopK needs attribute 'k'") };
            node.add_constant_input(1, "k", Tensor::vector(vec![k]))?;
        }
        ("Unsqueeze", ..13) => move_required_list(node, "axes", 1)?,
        _ => {}
    }
    Ok(())
}

/// Brings a node up to opset 7, if its meaning is certain.
fn before_opset_7(node: &mut Rewrite<'_, '_>, name: &str, opset: i64) -> Result<()> {
    // A hint about memory.
    node.discard("consumed_inputs");
    match (name, opset) {
        ("Add" | "And" | "Div" | "Equal" | "Gemm" | "Greater" | "Less" | "Mul" | "Or" | "Pow" | "Sub" | "Xor", _) => {
            // Without an axis, the old broadcasting is a special case of today's.
            let broadcasts = node.take_int("broadcast")?.is_some_and(|flag| flag != 0);
            if node.take_int("axis")?.is_some() && broadcasts {
                return Err(too_old(&format!("{name} with an axis"), opset, 7));
            }
        }
        ("BatchNormalization" | "Dropout", _) => {
            if node.take_int("is_test")?.unwrap_or(0) == 0 {
                return Err(too_old(&format!("{name} without is_test"), opset, 7));
            }
            if name == "BatchNormalization" && node.node.outputs.len() > 1 {
                return Err(too_old("BatchNormalization with several outputs", opset, 7));
            }
        }
        ("Concat", ..4) => node.default("axis", 1),
        ("Reshape", ..5) => move_required_list(node, "shape", 1)?,
        ("Selu", ..6) => {
            node.default("alpha", 1.6732f32);
            node.default("gamma", 1.0507f32);
        }
        ("GlobalLpPool" | "LpPool" | "Pad" | "Split", ..2)
        | ("Cast" | "Tile", ..6)
        | ("GRU" | "LSTM" | "PRelu" | "RNN" | "Upsample", _) => return Err(too_old(name, opset, 7)),
        _ => {}
    }
    Ok(())
}

fn too_old(what: &str, opset: i64, oldest: i64) -> Error {
    Error::unsupported(format!(
        "{what} is not supported in opset {opset}; convert the model to opset {oldest} or later"
    ))
}

/// Turns a list of integers into an input. An empty list meant the same as none.
fn move_list(node: &mut Rewrite<'_, '_>, attribute: &'static str, index: usize) -> Result<()> {
    let list = node.take_ints(attribute)?.filter(|list| !list.is_empty());
    list.map_or(Ok(()), |list| node.add_constant_input(index, attribute, Tensor::vector(list)))
}

fn move_required_list(node: &mut Rewrite<'_, '_>, attribute: &'static str, index: usize) -> Result<()> {
    let Some(list) = node.take_ints(attribute)? else {
        bail!("{} needs attribute '{attribute}' in this opset", node.node.op.name);
    };
    node.add_constant_input(index, attribute, Tensor::vector(list))
}

/// Adds a scalar input of the first input's type, which is not known yet.
fn add_input_like_data(node: &mut Rewrite<'_, '_>, index: usize, role: &str, value: f32) -> Result<()> {
    let operands = vec![Some(node.constant(role, Tensor::scalar(value))), node.input(0)];
    let cast = node.compute(role, Op::new("CastLike"), operands);
    node.add_input(index, cast)
}

fn batch_normalization(node: &mut Rewrite<'_, '_>) -> Result<()> {
    let by_element = node.take_int("spatial")? == Some(0);
    match node.node.outputs.len() {
        0 | 1 if by_element => batch_normalization_by_element(node),
        0 | 1 => {}
        _ if by_element => return Err(Error::unsupported("training with spatial=0 is not supported")),
        2 | 3 => node.node.op.set("training_mode", 1),
        _ => return Err(Error::unsupported("BatchNormalization's saved_mean and saved_var are not supported")),
    }
    Ok(())
}

/// Each element of a sample had statistics of its own, as if it were a channel.
fn batch_normalization_by_element(node: &mut Rewrite<'_, '_>) {
    let (Some(data), Some(Some(result))) = (node.input(0), node.node.outputs.first().cloned()) else { return };
    node.node.inputs[0] = Some(node.apply("Flatten", [&data]));
    let flat = node.list(&[-1]);
    for index in 1..node.node.inputs.len() {
        node.node.inputs[index] = node.input(index).map(|parameter| node.apply("Reshape", [&parameter, &flat]));
    }
    let (rows, shape) = (Some(node.new_name("rows")), Some(node.apply("Shape", [&data])));
    node.node.outputs[0].clone_from(&rows);
    let restore = node.part(Op::new("Reshape").with("allowzero", 1), vec![rows, shape], result);
    node.after.push(restore);
}

fn dropout(node: &mut Rewrite<'_, '_>, opset: i64) -> Result<()> {
    if let Some(ratio) = node.take_float("ratio")? {
        node.add_constant_input(1, "ratio", Tensor::scalar(ratio))?;
    }
    // The mask had the data's type.
    if opset < 10
        && let Some(Some(mask)) = node.node.outputs.get(1).cloned()
    {
        let flags = Some(node.new_name("mask"));
        node.node.outputs[1].clone_from(&flags);
        let cast = node.part(Op::new("CastLike"), vec![flags, node.input(0)], mask);
        node.after.push(cast);
    }
    Ok(())
}

/// A negative index selected nothing, where now it counts from the end.
fn one_hot(node: &mut Rewrite<'_, '_>) {
    let Some(indices) = node.input(0) else { return };
    let cast = Op::new("Cast").with("to", DType::I64.onnx_code());
    let indices = Some(node.compute("indices", cast, vec![Some(indices)]));
    let zero = Some(node.constant("zero", Tensor::scalar(0i64)));
    let outside = Some(node.constant("outside", Tensor::scalar(i64::MAX)));
    let negative = Some(node.compute("negative", Op::new("Less"), vec![indices.clone(), zero]));
    node.node.inputs[0] = Some(node.compute("selected", Op::new("Where"), vec![negative, outside, indices]));
}

/// `Upsample`, and `Resize` in opset 10.
fn resize(node: &mut Rewrite<'_, '_>, opset: i64) -> Result<()> {
    if opset < 9
        && let Some(scales) = node.take("scales", |attributes, name| attributes.floats(name))?
    {
        node.add_constant_input(1, "scales", Tensor::vector(scales))?;
    }
    let [Some(mut data), Some(mut scales)] = <[_; 2]>::try_from(node.node.inputs.clone()).unwrap_or_default() else {
        bail!("{} takes data and scales in this opset", node.node.op.name);
    };
    let may_shrink = node.node.op.is("Resize") && !only_enlarges(node, &scales);
    let op = &mut node.node.op;
    op.name = "Resize".to_owned();
    op.set("coordinate_transformation_mode", "asymmetric");
    op.set("nearest_mode", "floor");
    // The nearest element was found by rounding up on an axis that shrinks, and down on one that grows.
    if may_shrink && op.text("mode").is_none_or(|mode| mode == "nearest") {
        let shrink = op.clone().with("nearest_mode", "ceil");
        let operands = vec![Some(scales), Some(node.constant("one", Tensor::scalar(1f32)))];
        let shrinking = node.compute("shrinking", Op::new("Min"), operands.clone());
        data = node.compute("shrunk", shrink, vec![Some(data), None, Some(shrinking)]);
        scales = node.compute("growing", Op::new("Max"), operands);
    }
    node.node.inputs = vec![Some(data), None, Some(scales)];
    Ok(())
}

fn only_enlarges(node: &Rewrite<'_, '_>, scales: &Name) -> bool {
    let literal = node.constants.get(scales).map(|id| &node.import.literals[id.index()]);
    let short = literal.filter(|it| it.dtype() == DType::F32 && matches!(it.shape(), [..=MAX_RANK]));
    let tensor = short.and_then(|literal| literal.to_tensor().ok());
    tensor.is_some_and(|tensor| tensor.data::<f32>().iter().all(|&scale| scale >= 1.0))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::testing::{check_imports, check_refusals, op, program};

    fn at(opset: i64, node: &str, attributes: Value) -> String {
        program(opset, [op(node, attributes)])
    }

    #[test]
    fn attributes_become_inputs() {
        let slice = json!({"starts": [1], "ends": [i64::MAX], "axes": [2]});
        check_imports([
            (at(12, "y = Squeeze(x)", json!({"axes": [1]})), "y = Squeeze(x, INT64 [1] [1])"),
            (at(12, "y = Squeeze(x)", json!({"axes": []})), "y = Squeeze(x)"),
            (at(11, "y = Unsqueeze(x)", json!({"axes": [0, -1]})), "y = Unsqueeze(x, INT64 [2] [0, -1])"),
            (at(12, "y = ReduceSum(x)", json!({"axes": [1]})), "y = ReduceSum(x, INT64 [1] [1])"),
            (at(13, "y = ReduceSum(x,a)", json!({})), "y = ReduceSum(x, a)"),
            (
                at(17, "y = ReduceMax(x)", json!({"axes": [1], "keepdims": 0})),
                "y = ReduceMax<keepdims=0>(x, INT64 [1] [1])",
            ),
            (at(18, "y = ReduceMax(x)", json!({"axes": [1]})), "y = ReduceMax<axes=Ints([1])>(x)"),
            (at(11, "y,z = Split(x)", json!({"split": [1, 2]})), "y, z = Split(x, INT64 [2] [1, 2])"),
            (at(13, "y,z = Split(x)", json!({})), "y, z = Split<num_outputs=2>(x)"),
            (
                at(9, "y = Slice(x)", slice),
                "y = Slice(x, INT64 [1] [1], INT64 [1] [9223372036854775807], INT64 [1] [2])",
            ),
            (at(9, "y,z = TopK(x)", json!({"k": 3})), "y, z = TopK(x, INT64 [1] [3])"),
            (at(17, "y = DFT(x)", json!({})), "y = DFT(x, _, INT64 [] [1])"),
            (at(10, "y = Pad(x)", json!({"pads": [1, 2], "value": 0})), "y = Pad(x, INT64 [2] [1, 2])"),
            (
                at(10, "y = Pad(x)", json!({"pads": [1, 2], "value": 3})),
                "y:value = CastLike(FP32 [] [3.0], x); y = Pad(x, INT64 [2] [1, 2], y:value)",
            ),
            (at(10, "y = Clip(x)", json!({"max": 6})), "y:max = CastLike(FP32 [] [6.0], x); y = Clip(x, _, y:max)"),
            (at(10, "y,m = Dropout(x)", json!({"ratio": 0.25})), "y, m = Dropout(x, FP32 [] [0.25])"),
            (at(4, "y = Reshape(x)", json!({"shape": [-1]})), "y = Reshape(x, INT64 [1] [-1])"),
        ]);
    }

    #[test]
    fn old_meanings_are_kept() {
        let bare = |opset, node| at(opset, node, json!({}));
        check_imports([
            (bare(12, "y = Softmax(x)"), "y = Softmax<$flatten=1, axis=1>(x)"),
            (at(7, "y = Hardmax(x)", json!({"axis": 2})), "y = Hardmax<$flatten=1, axis=2>(x)"),
            (bare(13, "y = LogSoftmax(x)"), "y = LogSoftmax(x)"),
            (bare(18, "y = GroupNormalization(x,a,b)"), "y = GroupNormalization<$per_group=1>(x, a, b)"),
            (bare(21, "y = GroupNormalization(x,a,b)"), "y = GroupNormalization(x, a, b)"),
            (bare(28, "y = HammingWindow(x)"), "y = HammingWindow<alpha=0.54347825, beta=0.45652175>(x)"),
            (
                bare(15, "y = RoiAlign(x,a,b)"),
                "y = RoiAlign<coordinate_transformation_mode=output_half_pixel>(x, a, b)",
            ),
            (at(16, "y = GridSample(x,a)", json!({"mode": "bicubic"})), "y = GridSample<mode=cubic>(x, a)"),
            (bare(9, "y = Scatter(x,a,b)"), "y = ScatterElements(x, a, b)"),
            (at(7, "y = BatchNormalization(x)", json!({"spatial": 1})), "y = BatchNormalization(x)"),
            (bare(9, "y,m,v,, = BatchNormalization(x)"), "y, m, v = BatchNormalization<training_mode=1>(x)"),
            (bare(9, "y,m = Dropout(x)"), "y, y:mask = Dropout(x); m = CastLike(y:mask, x)"),
            (
                bare(9, "y = OneHot(x,a,b)"),
                "y:indices = Cast<to=7>(x); y:negative = Less(y:indices, INT64 [] [0]); y:selected = \
                 Where(y:negative, INT64 [] [9223372036854775807], y:indices); y = OneHot(y:selected, a, b)",
            ),
            (at(6, "y = Add(x,a)", json!({"broadcast": 1})), "y = Add(x, a)"),
            (at(6, "y = Cast(x)", json!({"to": 1})), "y = Cast<to=1>(x)"),
            (at(6, "y = Dropout(x)", json!({"is_test": 1})), "y = Dropout(x)"),
            (at(1, "y = Selu(x)", json!({"consumed_inputs": [0]})), "y = Selu<alpha=1.6732, gamma=1.0507>(x)"),
            (bare(3, "y = Concat(x,a)"), "y = Concat<axis=1>(x, a)"),
        ]);
    }

    #[test]
    fn old_resizes_keep_their_coordinates_and_rounding() {
        let enlarging =
            "y = Resize<coordinate_transformation_mode=asymmetric, nearest_mode=floor>(x, _, FP32 [2] [1.0, 2.0])";
        check_imports([
            (at(7, "y = Upsample(x)", json!({"scales": [1, 2]})), enlarging),
            (at(9, "y = Upsample(x,k)", json!({})), enlarging),
            (at(10, "y = Resize(x,k)", json!({})), enlarging),
            (
                at(10, "y = Resize(x,a)", json!({"mode": "linear"})),
                "y = Resize<coordinate_transformation_mode=asymmetric, mode=linear, nearest_mode=floor>(x, _, a)",
            ),
            (
                at(10, "y = Resize(x,a)", json!({})),
                "y:shrinking = Min(a, FP32 [] [1.0]); \
                 y:shrunk = Resize<coordinate_transformation_mode=asymmetric, nearest_mode=ceil>(x, _, y:shrinking); \
                 y:growing = Max(a, FP32 [] [1.0]); \
                 y = Resize<coordinate_transformation_mode=asymmetric, nearest_mode=floor>(y:shrunk, _, y:growing)",
            ),
        ]);
    }

    #[test]
    fn what_cannot_be_vouched_for_is_refused() {
        check_refusals([
            (at(6, "y = Add(x,a)", json!({"broadcast": 1, "axis": 1})), "Add with an axis is not supported in opset 6"),
            (at(6, "y = PRelu(x,a)", json!({})), "PRelu is not supported in opset 6"),
            (at(6, "y = Dropout(x)", json!({})), "without is_test"),
            (at(5, "y = Tile(x,a,b)", json!({})), "Tile is not supported in opset 5"),
            (at(7, "y,m = BatchNormalization(x)", json!({"spatial": 0})), "spatial=0"),
            (at(9, "y,m,v,s = BatchNormalization(x)", json!({})), "saved_mean"),
            (at(11, "y = Unsqueeze(x,a)", json!({})), "Unsqueeze needs attribute 'axes'"),
            (at(11, "y = Squeeze(x,a)", json!({"axes": [0]})), "too many inputs"),
            (at(11, "y = Squeeze(x)", json!({"axes": 0})), "must be a list of integers"),
            (at(9, "y = Upsample(x)", json!({})), "Upsample takes data and scales"),
        ]);
    }
}
