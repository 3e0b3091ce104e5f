//! Convolutions of every float type and with every epilogue, on cuDNN and on the project's own kernels.

use millrace_compiler::Options;
use millrace_cuda::driver::Precision;
use millrace_ir::{Axis, DType, Op, Program, Tensor, TensorSpec};
use millrace_ops::composite::draw_program;
use millrace_ops::fused::cast;
use millrace_testing::{Source, noise, request, run};

use crate::harness::{OnGpu, assert_close, calls, oracle, pool};

const CHANNELS: usize = 9;

fn program(dtype: DType) -> Program {
    let [n, h, w] = ["n", "h", "w"].map(|name| Axis::Named(name.into()));
    let shape = Some(vec![n, Axis::Fixed(CHANNELS), h, w]);
    let inputs = ["x", "z"].map(|name| TensorSpec { name: name.into(), dtype, shape: shape.clone(), default: None });
    let drawn = draw_program(inputs.into(), |trace| {
        let (x, z, mut seed) = (trace.operand(0)?, trace.operand(1)?, 0);
        let mut convolve = |pads: [i64; 4], groups: usize, has_bias: bool| {
            seed += 1;
            let constant = |shape: &[usize]| trace.constant(cast(noise(shape, seed).view(), dtype).unwrap());
            let (filters, bias) = (constant(&[CHANNELS, CHANNELS / groups, 3, 3]), constant(&[CHANNELS]));
            let op = Op::new("Conv").with("pads", pads.to_vec()).with("group", groups as i64);
            trace.apply(op, [Some(x), Some(filters), has_bias.then_some(bias)])
        };
        Ok(vec![
            ("plain", convolve([1; 4], 1, false)?),
            ("bias", convolve([1; 4], 1, true)?),
            ("relu", convolve([1; 4], 1, true)?.then(Op::new("Relu"))?),
            ("residual", convolve([1; 4], 1, true)?.with("Add", z)?),
            ("both", convolve([1; 4], 1, true)?.with("Add", z)?.then(Op::new("Relu"))?),
            ("itself", convolve([1; 4], 1, true)?.with("Add", x)?),
            ("leaky", convolve([1; 4], 1, true)?.then(Op::new("LeakyRelu"))?),
            ("uneven", convolve([2, 0, 0, 2], 1, true)?),
            ("depthwise", convolve([1; 4], CHANNELS, true)?),
        ])
    });
    drawn.unwrap()
}

#[test]
fn every_type_and_epilogue_matches_plain_evaluation() {
    let Some(pool) = pool() else { return };
    let mut random = fastrand::Rng::with_seed(0);
    for (dtype, tolerance) in [(DType::F32, 2e-3), (DType::F16, 4e-3), (DType::BF16, 3e-2)] {
        let program = program(dtype);
        let (mut gpu, oracle) = (OnGpu::load(&pool, &program, &Options::default()), oracle(&program));
        for turn in 0..6 {
            gpu.precision = if turn % 2 == 0 { Precision::Exact } else { Precision::Tf32 };
            let mut inputs = |images: usize| {
                let shape = [images, CHANNELS, random.usize(1..7), random.usize(1..7)];
                ["x", "z"].map(|name| {
                    let mut numbers = noise(&shape, random.u64(..)).data::<f32>().to_vec();
                    // Only an exact run promises to keep them.
                    if turn % 2 == 0 && images > 0 {
                        let at = random.usize(..numbers.len());
                        numbers[at] = [f32::NAN, f32::INFINITY, f32::NAN][turn / 2];
                    }
                    (name, cast(Tensor::from_vec(shape.into(), numbers).view(), dtype).unwrap())
                })
            };
            let batch = [1, 0, 2].map(&mut inputs);
            let requests = Vec::from_iter(batch.iter().map(|inputs| request(&gpu.model, inputs, &[]).unwrap()));
            for (answer, inputs) in gpu.run(&requests).into_iter().zip(&batch) {
                let case = format!("{dtype}, turn {turn}");
                assert_close(&answer.unwrap(), &run(&oracle, inputs, &[]).unwrap(), tolerance, &case);
            }
        }
    }
    if let Some(fused) = calls("cudnnConvolutionBiasActivationForward") {
        for form in ["relu=0 residual=0", "relu=0 residual=1", "relu=1 residual=0", "relu=1 residual=1"] {
            assert!(fused.iter().any(|call| call.ends_with(&format!("{form} status=0"))), "{form}");
        }
    }
}

#[test]
fn a_transposed_convolutions_infinite_weight_reaches_only_the_results_under_its_tap() {
    let Some(pool) = pool() else { return };
    // One filter takes the direct kernel, and eight the tiled one.
    for filters in [1, 8] {
        let source = Source::new(&format!("x:FP32[1,1,3] w:FP32[1,{filters},2]"), "y");
        let program = source.ops("y = ConvTranspose x w strides=[2]").import().unwrap();
        let gpu = OnGpu::load(&pool, &program, &Options::default());
        let inputs = [
            ("x", Tensor::from_vec(vec![1, 1, 3], vec![1f32, -0.0, -2.0])),
            ("w", Tensor::from_vec(vec![1, filters, 2], [f32::INFINITY, 3.0].repeat(filters))),
        ];
        let row = [f32::INFINITY, 3.0, f32::NAN, 0.0, f32::NEG_INFINITY, -6.0];
        let expected = [Tensor::from_vec(vec![1, filters, 6], row.repeat(filters))];
        assert_close(&run(&oracle(&program), &inputs, &[]).unwrap(), &expected, 0.0, "plainly");
        let answer = gpu.run(&[request(&gpu.model, &inputs, &[]).unwrap()]).remove(0).unwrap();
        assert_close(&answer, &expected, 0.0, &format!("{filters} filters"));
    }
}
