//! A long launch stops early once its request is not wanted.

use millrace_ir::{DType, Error, ErrorKind, Fact, Op, OwnedData, Result, Tensor, View};
use millrace_ops::fused::{
    Attention, Blocks, ChannelsLast, Coding, Ending, Groups, IntegerLinear, Linear, QuantizedProduct,
};
use millrace_ops::{RunContext, build};

use crate::harness::{CPUS, DIRT, launch_within};

struct Cancelled;

impl RunContext for Cancelled {
    fn run(&self, _: usize, _: &[View<'_>]) -> Result<Vec<Tensor>> {
        unreachable!()
    }

    fn output_facts(&self, _: usize) -> Vec<Fact> {
        unreachable!()
    }

    fn check_wanted(&self) -> Result<()> {
        Err(Error::new(ErrorKind::Cancelled, "gone"))
    }
}

fn zeros(dtype: DType, shape: &[usize]) -> Tensor {
    OwnedData::zeroed(dtype, shape.iter().product()).into_tensor(dtype, shape.to_vec())
}

#[test]
fn products_attention_and_windows_stop_early() {
    let image = |name: &str| Op::new(name).with("pads", vec![1i64; 4]);
    let conv = |op: Op| ChannelsLast::wrap(&op);
    let attention = Attention::default().op();
    let few_bits =
        Blocks { coding: Coding { bits: 4, block: 32 }, depth: 704, has_zero_points: false, rounds_activations: false };
    let groups = Groups { bits: 8, depth: 700 };
    let convolution = Some(image("ConvInteger"));
    let bytes = QuantizedProduct { convolution, ending: Ending::Sums, ..QuantizedProduct::default() };
    let cases: [(Op, DType, &[&[usize]]); 14] = [
        (Op::fused("Linear"), DType::F32, &[&[1500, 700], &[700, 1000]]),
        (Op::new("MatMul"), DType::F32, &[&[1500, 700], &[700, 1000]]),
        (Op::new("MatMulInteger"), DType::U8, &[&[1500, 700], &[700, 1000]]),
        (
            Linear::of_blocks(few_bits).op(),
            DType::F32,
            &[&[1500, 704], &[1000, few_bits.count(), few_bits.block_words()]],
        ),
        (IntegerLinear { groups, activation: None }.op(), DType::F32, &[&[1500, 700], &[1000, groups.row_words()]]),
        (bytes.op(), DType::U8, &[&[1, 200, 200, 64], &[64, 64, 3, 3]]),
        (attention.clone(), DType::F32, &[&[1, 1, 6000, 16], &[1, 1, 6000, 16], &[1, 1, 6000, 16]]),
        (attention, DType::F32, &[&[1, 600, 1, 16], &[1, 1, 6000, 16], &[1, 1, 6000, 16]]),
        (conv(image("Conv")), DType::F32, &[&[1, 200, 200, 64], &[64, 64, 3, 3]]),
        (conv(image("Conv")), DType::F32, &[&[1, 200, 200, 32], &[32, 32, 5, 5]]),
        (conv(image("Conv").with("group", 32)), DType::F32, &[&[1, 200, 200, 32], &[32, 1, 15, 15]]),
        (conv(image("Conv")), DType::F32, &[&[1, 200, 200, 32], &[1, 32, 15, 15]]),
        (conv(image("ConvTranspose")), DType::F32, &[&[1, 200, 200, 32], &[32, 32, 5, 5]]),
        (conv(image("MaxPool").with("kernel_shape", vec![15i64, 15])), DType::F32, &[&[1, 200, 200, 32]]),
    ];
    for (op, dtype, shapes) in cases {
        let operands: Vec<_> = {
            let has_words = Linear::of(&op).is_some_and(|it| it.blocks.is_some()) || IntegerLinear::of(&op).is_some();
            let dtypes = [dtype, if has_words { DType::U32 } else { dtype }, dtype];
            shapes.iter().zip(dtypes).map(|(shape, dtype)| Some(zeros(dtype, shape))).collect()
        };
        let views: Vec<_> = operands.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
        let shape = build(&op, views.len(), 1).unwrap().sizes(&views).unwrap().remove(0).unwrap();
        let like = zeros(if dtype == DType::U8 { DType::I32 } else { dtype }, &shape);
        for cpu in CPUS.iter().flatten() {
            let (outcome, result) = launch_within(&Cancelled, cpu, &op, &operands, &like).expect("there is a kernel");
            // How far workers get before the launching thread asks is up to the system's scheduler.
            let samples = result.view().bytes().iter().step_by(44);
            let (all, written) = (samples.len(), samples.filter(|&&byte| byte != DIRT).count());
            match outcome {
                Ok(()) => assert!(cpu.threads() > 1 && written == all, "{op:?} on {shapes:?} did not fail"),
                Err(error) => {
                    assert_eq!(error.kind, ErrorKind::Cancelled);
                    assert!(cpu.threads() > 1 || written < all / 4, "{op:?} on {shapes:?} went on");
                }
            }
        }
    }
}
