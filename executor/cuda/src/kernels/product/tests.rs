//! Which way each product goes. `tests/device/products.rs` checks their answers.

use millrace_ir::{ConstId, DType, Fact, Formula, Op, Value, shape_of};
use millrace_ops::fused::{Blocks, Coding, Linear, Lookup, QuantizedProduct};

use crate::command::{Activation, Factor, ProductFusion};
use crate::{Call, Command, DeviceTensor, Lowered, Operand, lower};

type Spec = (DType, Vec<usize>);

/// Operands up to the one at `constants` are constants.
fn lowered(op: &Op, operands: &[Spec], constants: usize) -> Lowered {
    let value = |(index, (dtype, shape)): (usize, &Spec)| Value {
        fact: Fact::new(*dtype, shape_of(shape)),
        constant: (index <= constants).then_some(ConstId(0)),
        ..Value::default()
    };
    let values = Vec::from_iter(operands.iter().enumerate().map(value));
    lower(op, &Vec::from_iter(values.iter().map(Some))).unwrap()
}

/// Tensors lie 2^32 bytes apart. The last is the result.
fn call(tensors: &[Spec], padded_rows: Option<usize>) -> Call<'static> {
    let tensor = |(index, (dtype, shape)): (u64, &Spec)| DeviceTensor {
        dtype: *dtype,
        shape: shape.clone(),
        address: index << 32,
    };
    let mut tensors = Vec::from_iter((1..).zip(tensors).map(tensor));
    let results = tensors.split_off(tensors.len() - 1);
    let operands = tensors.into_iter().map(|tensor| Some(Operand::Device(tensor))).collect();
    Call { operands, results, fault: 8, padded_rows, cache: None }
}

fn blocks(bits: usize, block: usize, has_zero_points: bool) -> Option<Blocks> {
    Some(Blocks { coding: Coding { bits, block }, depth: 4096, has_zero_points, rounds_activations: false })
}

/// A layer of depth 4,096 with a bias and a residual, and its tensors.
fn layer(step: &Linear, [dtype, weights]: [DType; 2], rows: usize, columns: usize) -> (Lowered, [Spec; 5]) {
    let matrix = match step.blocks {
        Some(blocks) => (DType::U32, vec![columns, blocks.count(), blocks.block_words()]),
        None => (weights, vec![columns, 4096]),
    };
    let result = (dtype, vec![rows, columns]);
    let tensors = [(dtype, vec![rows, 4096]), matrix, (dtype, vec![columns]), result.clone(), result];
    (lowered(&Linear { transposed: true, ..step.clone() }.op(), &tensors[..4], 2), tensors)
}

/// The kernels whose registers differ most.
pub fn catalogue() -> Vec<Lowered> {
    use DType::{BF16, F16, F32, I8, U8, U32};
    let layers = [
        ([F32, F32], None, 1024),
        ([F32, BF16], None, 4096),
        ([F32, F16], None, 1024),
        ([BF16, BF16], None, 4096),
        ([F16, F16], None, 1024),
        ([F32, U32], blocks(4, 32, true), 4096),
        ([F32, U32], blocks(8, 64, false), 1024),
        ([BF16, U32], blocks(4, 32, false), 4096),
        ([F16, U32], blocks(2, 16, true), 4096),
    ];
    let activation = Some(Formula::unary(Op::new("Gelu")));
    let of_layer = |(dtypes, blocks, columns)| {
        layer(&Linear { transposed: true, blocks, activation: activation.clone() }, dtypes, 1, columns).0
    };
    let mut all = Vec::from(layers.map(of_layer));
    let table = Lookup { blocks: blocks(8, 64, false), tied: false }.op();
    all.push(lowered(&table, &[(U32, vec![9, 64, 17]), (DType::I32, vec![3])], 0));
    let (x, weights, vector) = ((U8, vec![8, 8]), (I8, vec![8, 8]), (F32, vec![8]));
    let operands = [x, weights, vector.clone(), (F32, vec![8, 8]), vector];
    all.push(lowered(&QuantizedProduct { activation, ..QuantizedProduct::default() }.op(), &operands, 2));
    all
}

fn commands(step: &Linear, dtypes: [DType; 2], rows: usize, columns: usize) -> (Vec<Command>, usize) {
    let (lowered, tensors) = layer(step, dtypes, rows, columns);
    lowered.commands(&[call(&tensors, Some(rows.max(16)))], 0, 1 << 40).unwrap()
}

#[test]
fn decoding_is_one_launch_of_one_kernel_that_fills_a_large_gpu() {
    for dtypes in [[DType::F32; 2], [DType::F32, DType::BF16], [DType::BF16; 2], [DType::F16; 2]] {
        for blocks in [None, blocks(4, 32, false)] {
            let step = Linear { blocks, activation: Some(Formula::unary(Op::new("Tanh"))), transposed: true };
            let kernels = [1, 5, 16].map(|rows| match &commands(&step, dtypes, rows, 1024).0[..] {
                [Command::Launch(launch)] if launch.blocks >= 128 => launch.kernel.clone(),
                other => panic!("{other:?}"),
            });
            assert!(kernels.iter().all(|kernel| *kernel == kernels[0]));
        }
    }
}

#[test]
fn the_library_is_offered_the_epilogues_that_it_has() {
    let fusion = |name: &str| {
        let step =
            Linear { activation: (!name.is_empty()).then(|| Formula::unary(Op::new(name))), ..Linear::default() };
        let [Command::Product(product)] = &commands(&step, [DType::BF16; 2], 64, 8).0[..] else {
            panic!("not one product")
        };
        assert_eq!((product.then.len(), product.instead.len()), (1, 1));
        product.fusion
    };
    let with =
        |activation| Some(ProductFusion { bias: Some(3 << 32), addend: Some((Factor(1.0), 4 << 32)), activation });
    let expected = [with(None), with(Some(Activation::Relu)), with(Some(Activation::Gelu)), None];
    assert_eq!(["", "Relu", "Gelu", "Tanh"].map(fusion), expected);
}

#[test]
fn a_huge_head_needs_little_scratch_memory() {
    for (weights, blocks) in [(DType::BF16, None), (DType::F16, None), (DType::U32, blocks(8, 64, false))] {
        let (_, bytes) = commands(&Linear { blocks, ..Linear::default() }, [DType::F32, weights], 2048, 152_064);
        assert!(bytes < 256 << 20, "{weights}: {bytes}");
    }
}

#[test]
fn small_products_of_each_request_share_a_launch() {
    let tensors = |len| [[1, 1, len], [1, len, 768], [1, 1, 768]].map(|shape| (DType::F32, shape.to_vec()));
    let pooling = lowered(&Op::new("MatMul"), &tensors(9)[..2], 0);
    let (commands, _) = pooling.commands(&[1, 40, 8192].map(|len| call(&tensors(len), None)), 0, 0).unwrap();
    assert!(matches!(&commands[..], [Command::Launch(launch)] if launch.calls == 3));
}

#[test]
fn products_with_a_constant_matrix_take_their_padded_rows() {
    let tensors = [[3, 4], [4, 5], [3, 5]].map(|shape| (DType::BF16, shape.to_vec()));
    for name in ["MatMul", "Gemm"] {
        let product = lowered(&Op::new(name), &tensors[..2], 1);
        let (commands, _) = product.commands(&[call(&tensors, Some(16))], 0, 0).unwrap();
        assert!(product.pads_rows && matches!(&commands[..], [Command::Product(it)] if it.multiplication.rows == 16));
    }
}
