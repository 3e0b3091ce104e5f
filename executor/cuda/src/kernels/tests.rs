//! What can be checked without running a kernel. `tests/cuda` compares their results with the CPU's.

use std::io::Write;
use std::process::Stdio;

use millrace_ir::{ConstId, DType, Fact, Formula, Op, Tensor, Term, Value, shape_of};
use millrace_ops::fused::{ChannelsLast, Linear, Pointwise, RotaryEmbedding};

use super::{lower, operators};
use crate::{Call, Command, DeviceTensor, Lowered, Operand, program};

type Spec<'a> = (DType, &'a [usize]);

const IMAGE: &[usize] = &[8, 8, 3, 3];
const LIST: Spec<'static> = (DType::I64, &[1]);

pub(super) fn lowered(op: &Op, operands: &[Spec<'_>]) -> Option<Lowered> {
    let value = |&(dtype, shape): &Spec<'_>| Value {
        fact: Fact::new(dtype, shape_of(shape)),
        constant: Some(ConstId(0)),
        ..Value::default()
    };
    let values: Vec<_> = operands.iter().map(value).collect();
    lower(op, &values.iter().map(Some).collect::<Vec<_>>())
}

fn alike<'a>(dtype: DType, shapes: &[&'a [usize]]) -> Vec<Spec<'a>> {
    shapes.iter().map(|&shape| (dtype, shape)).collect()
}

/// An operator with the attributes that it needs, and with each choice that changes its kernel.
fn spellings(name: &str) -> Vec<Op> {
    let op = Op::new(name);
    let each = |attribute, texts: &[&str]| texts.iter().map(|&text| op.clone().with(attribute, text)).collect();
    match name {
        "ArgMax" | "ArgMin" => vec![op.clone().with("select_last_index", true), op],
        "AveragePool" | "MaxPool" => vec![op.with("kernel_shape", vec![2i64, 2])],
        "BitCast" => each("to", &["BOOL", "INT32"]),
        "BitShift" => each("direction", &["LEFT", "RIGHT"]),
        "Cast" => each("to", &DType::all().map(DType::name).collect::<Vec<_>>()),
        "Concat" => vec![op.with("axis", 0)],
        "Conv" | "ConvTranspose" => vec![op.clone().with("group", 8), op],
        "DepthToSpace" | "SpaceToDepth" => vec![op.with("blocksize", 2)],
        "Gelu" | "GeGLU" => each("approximate", &["none", "tanh"]),
        "GroupNormalization" => vec![op.with("num_groups", 2)],
        "Mod" => vec![op.clone().with("fmod", 1), op],
        "Pad" => each("mode", &["constant", "reflect", "edge", "wrap"]),
        _ => vec![op],
    }
}

/// An operator on the first list of operands of this type that it takes.
fn on_type(op: &Op, dtype: DType) -> Option<Lowered> {
    let x = (dtype, IMAGE);
    let (bytes, scale, zero_point) = ((DType::U8, IMAGE), (dtype, &[][..]), (DType::U8, &[][..]));
    if op.is("MatMulInteger") {
        return lowered(op, &[bytes; 2]);
    }
    let lists: [&[Spec<'_>]; 9] = [
        &[x, x],
        &[x],
        &[x, LIST],
        &[x, x, x],
        &[x, LIST, LIST],
        &[(DType::Bool, IMAGE), x, x],
        &[x, (DType::F32, &[])],
        &[x; 5],
        &[bytes, scale, zero_point, bytes, scale, zero_point, scale, zero_point],
    ];
    lists.into_iter().find_map(|operands| lowered(op, operands))
}

fn fused(dtype: DType) -> Vec<Option<Lowered>> {
    let gelu = Formula::unary(Op::new("Gelu"));
    let wrapped = |inner: Op| ChannelsLast { inner, activation: Some(gelu.clone()) }.op();
    let mut sum: Vec<_> = (0..12).map(Term::Operand).collect();
    sum.push(Term::Apply(Op::new("Sum"), (0..12).collect()));
    let mut all = vec![
        lowered(&Pointwise { formula: Formula { terms: sum } }.op(), &alike(dtype, &[IMAGE; 12])),
        lowered(
            &Linear { activation: Some(gelu.clone()), ..Linear::default() }.op(),
            &alike(dtype, &[&[8, 8], &[8, 8], &[8], &[8, 8]]),
        ),
    ];
    let convolutions = ["Conv", "ConvTranspose"].into_iter().flat_map(spellings);
    all.extend(convolutions.map(|op| lowered(&wrapped(op), &alike(dtype, &[IMAGE, IMAGE, &[8], IMAGE]))));
    for flag in [false, true] {
        let op = RotaryEmbedding { heads_first: flag, interleaved: flag }.op();
        all.push(lowered(&op, &alike(dtype, &[&[1, 2, 2, 8], &[1, 2, 4], &[1, 2, 4]])));
    }
    all
}

/// Every operator on the commonest types, and on every type where its code could differ.
fn catalogue() -> Vec<Lowered> {
    let mut all: Vec<_> = [DType::F32, DType::F16].into_iter().flat_map(fused).map(Option::unwrap).collect();
    all.extend(super::product::tests::catalogue());
    let words = |shape| (DType::U32, shape);
    all.push(
        lowered(&Op::fused("Sample"), &[(DType::F32, &[1, 9]), words(&[1, 20][..]), words(&[0]), words(&[0, 0])])
            .unwrap(),
    );
    for name in operators() {
        let everywhere = ["DequantizeLinear", "Div", "Gather", "MaxPool", "Pow", "ReduceMax", "Softmax", "Transpose"]
            .contains(&name)
            || matches!(name, "Gelu" | "LayerNormalization" | "RMSNormalization" | "ReduceMean");
        let is_common = |dtype: &DType| matches!(dtype, DType::F32 | DType::F16 | DType::I64 | DType::Bool);
        let (before, dtypes) = (all.len(), DType::all().filter(|dtype| everywhere || is_common(dtype)));
        all.extend(dtypes.flat_map(|dtype| spellings(name).into_iter().filter_map(move |op| on_type(&op, dtype))));
        assert!(all.len() > before, "{name} is listed, but was never lowered");
    }
    all
}

/// A call whose tensors lie a mebibyte apart, from `start`. The last shape is the result's.
fn call_at(start: u64, shapes: &[&[usize]]) -> Call<'static> {
    let tensor = |(index, shape): (u64, &&[usize])| DeviceTensor {
        dtype: DType::F32,
        shape: shape.to_vec(),
        address: start + (index << 20),
    };
    let mut tensors: Vec<_> = (1..).zip(shapes).map(tensor).collect();
    let results = tensors.split_off(shapes.len() - 1);
    Call {
        operands: tensors.into_iter().map(|tensor| Some(Operand::Device(tensor))).collect(),
        results,
        fault: 8,
        padded_rows: None,
        cache: None,
    }
}

fn commands(op: &Op, shapes: &[&[usize]]) -> Vec<Command> {
    lowered(op, &alike(DType::F32, &shapes[..shapes.len() - 1]))
        .unwrap()
        .commands(&[call_at(0, shapes)], 0, 0)
        .unwrap()
        .0
}

/// `script` is one of `tests/python`, which compiles the kernels with NVIDIA's NVRTC and checks what comes out.
pub(super) fn assert_nvrtc_passes(script: &str, kernels: &[Lowered]) {
    if !cfg!(target_os = "linux") {
        return millrace_needs::skip("NVRTC needs Linux");
    }
    let Some(mut script) = millrace_needs::script(script) else { return };
    let mut child = script.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(program(kernels.iter().flat_map(Lowered::sources)).as_bytes()).unwrap();
    let status = child.wait().unwrap();
    assert!(status.success(), "{status}");
}

#[test]
fn nvrtc_compiles_every_kernel_without_spills() {
    assert_nvrtc_passes("compile_kernels.py", &catalogue());
}

#[test]
fn what_has_a_kernel_for_fp16_has_one_for_bf16() {
    let lacks = |op: &Op| on_type(op, DType::F16).is_some() && on_type(op, DType::BF16).is_none();
    assert_eq!(Vec::from_iter(operators().into_iter().flat_map(spellings).filter(lacks).map(|op| op.name)), [""; 0]);
}

#[test]
fn at_least_ninety_operators_have_kernels() {
    assert!(operators().len() >= 90, "{:?}", operators());
}

#[test]
fn what_no_kernel_implements_is_left_to_the_cpu() {
    let (x, deep) = ((DType::F32, IMAGE), (DType::F32, &[2usize; 9][..]));
    let refused: [(Op, &[Spec<'_>]); 8] = [
        (Op::new("Equal"), &[(DType::Text, IMAGE); 2]),
        (Op::new("Cast").with("to", "BYTES"), &[x]),
        (Op::new("MatMul"), &[(DType::I64, IMAGE); 2]),
        (Op::new("Add"), &[deep, x]),
        (Op::new("BatchNormalization").with("training_mode", true), &[x; 5]),
        (Op::new("QuantizeLinear").with("block_size", 2), &[x, x]),
        (Op::new("TopK"), &[x, LIST]),
        (Op::fused("Attention"), &[(DType::F32, &[1, 1, 4, 257][..]); 3]),
    ];
    for (op, operands) in refused {
        assert!(lowered(&op, operands).is_none(), "{op:?}");
    }
}

#[test]
fn attention_on_mixed_lengths_is_one_launch() {
    let attention = lowered(&Op::fused("Attention"), &alike(DType::F32, &[&[1, 2, 9, 64][..]; 3])).unwrap();
    let call = |(index, length)| call_at(index << 30, &[&[1, 2, length, 64][..]; 4]);
    let calls: Vec<_> = (0u64..).zip([1, 64, 0, 65]).map(call).collect();
    let [Command::Launch(launch)] = &attention.commands(&calls, 0, 0).unwrap().0[..] else { panic!("not one launch") };
    assert_eq!((launch.calls, launch.blocks), (3, 4));
}

#[test]
fn cudnn_is_asked_only_for_even_padding() {
    let padded = |pads: [i64; 4], side| {
        let op = Op::new("Conv").with("pads", pads.to_vec());
        commands(&op, &[&[1, 8, 5, 5], IMAGE, &[1, 8, side, side]])
    };
    assert!(matches!(&padded([1; 4], 5)[..], [Command::Convolution(it)] if it.instead.len() == 1));
    assert!(matches!(padded([0, 0, 1, 1], 4)[..], [Command::Launch(_)]));
}

#[test]
fn counts_beyond_32_bits_reach_the_kernel_whole() {
    let [Command::Launch(launch)] = &commands(&Op::new("Relu"), &[&[1 << 35][..]; 2])[..] else { panic!("no launch") };
    assert!(launch.words.contains(&(1 << 33)) && launch.blocks < 1 << 31);
}

#[test]
fn filters_are_packed_with_their_channels_last() {
    let convolution =
        lowered(&ChannelsLast::wrap(&Op::new("Conv")), &alike(DType::F32, &[&[1, 3, 2], &[1, 2, 3]])).unwrap();
    let (packing, weights) =
        (convolution.packing().unwrap(), Tensor::from_vec(vec![1, 2, 3], vec![0f32, 1., 2., 3., 4., 5.]));
    let mut packed = [0f32; 6];
    packing.pack(weights.view(), bytemuck::cast_slice_mut(&mut packed));
    assert_eq!(packed, [0., 3., 1., 4., 2., 5.]);
}
