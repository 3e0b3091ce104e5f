//! Norms, reductions and formulas in FP32 and in 16 bits, and networks that the compiler has narrowed.

use millrace_compiler::Options;
use millrace_ir::{DType, Tensor};
use millrace_ops::fused::cast;
use millrace_testing::{Source, noise, request, run};

use crate::harness::{OnGpu, assert_close, oracle, pool};

const TYPES: [(DType, f64); 3] = [(DType::F32, 2e-5), (DType::F16, 2e-3), (DType::BF16, 1.6e-2)];

/// Plain, equal, far from 0, vast, tiny, with an outlier first, and with a number that is not finite.
fn row(random: &mut fastrand::Rng, dtype: DType, len: usize) -> Vec<f32> {
    let most = if dtype == DType::F16 { 6e4 } else { 3e38 };
    let kinds = [(1.0, 0.0), (1.0, 0.0), (0.0, 7.3), (0.0, most), (1.0, 1e3), (most, 0.0), (1e-30, 0.0)];
    let (scale, offset) = kinds[random.usize(..kinds.len())];
    let mut row = Vec::from_iter(noise(&[len], random.u64(..)).data::<f32>().iter().map(|x| x * scale + offset));
    match random.usize(..12) {
        0 if len > 0 => row[0] = 1e4,
        1 if len > 0 => row[random.usize(..len)] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][random.usize(..3)],
        _ => {}
    }
    row
}

/// Each row is held to its own scale.
fn assert_rows_close(actual: &[Tensor], expected: &[Tensor], tolerance: f64, case: &str) {
    for (index, pair) in actual.iter().zip(expected).enumerate() {
        assert_eq!((pair.0.dtype(), pair.0.shape()), (pair.1.dtype(), pair.1.shape()), "{case}");
        let [actual, expected] = [pair.0, pair.1].map(|tensor| cast(tensor.view(), DType::F32).unwrap());
        let len = (actual.view().len() / actual.shape()[0]).max(1);
        for (actual, expected) in actual.data::<f32>().chunks(len).zip(expected.data::<f32>().chunks(len)) {
            let [actual, expected] = [actual, expected].map(|row| [Tensor::vector(row.to_vec())]);
            assert_close(&actual, &expected, tolerance, &format!("result {index} of {case}"));
        }
    }
}

#[test]
fn rows_of_any_length_and_scale_match_plain_evaluation() {
    let Some(pool) = pool() else { return };
    let mut random = fastrand::Rng::with_seed(0);
    for (dtype, tolerance) in TYPES {
        let inputs = format!("x:{dtype}[n,len] k:{dtype}[len] pair:{dtype}[2]");
        let source = Source::new(&inputs, "layer factor rms group soft sum mean length spread formula").ops(
            "layer,centre,factor = LayerNormalization x k k; rms = RMSNormalization x k epsilon=0.0;
             column = Unsqueeze x [1]; twice = Concat column column axis=1;
             group = GroupNormalization twice pair pair num_groups=1; soft = Softmax x;
             sum = ReduceSum x [1]; mean = ReduceMean x [1]; length = ReduceL2 x [1]; spread = ReduceLogSumExp x [1];
             positive = Relu x; formula = Mul positive k",
        );
        let program = source.import().unwrap();
        let (gpu, oracle) = (OnGpu::load(&pool, &program, &Options::default()), oracle(&program));
        // Within a pack, a warp's registers and a block's, and beyond them.
        for (rows, len) in [(9, 1), (40, 7), (20, 64), (9, 250), (9, 1024), (5, 1031), (3, 8203)] {
            let x = Tensor::from_vec(vec![rows, len], (0..rows).flat_map(|_| row(&mut random, dtype, len)).collect());
            let inputs = [("x", x), ("k", noise(&[len], 1)), ("pair", noise(&[2], 2))];
            let inputs = inputs.map(|(name, tensor)| (name, cast(tensor.view(), dtype).unwrap()));
            let actual = gpu.run(&[request(&gpu.model, &inputs, &[]).unwrap()]).remove(0).unwrap();
            let expected = run(&oracle, &inputs, &[]).unwrap();
            assert_rows_close(&actual, &expected, tolerance, &format!("{dtype} [{rows}, {len}]"));
        }
    }
}

#[test]
fn a_narrowed_network_runs_wholly_on_the_gpu() {
    let Some(pool) = pool() else { return };
    let source = Source::new("ids:INT64[1,n]", "y").weights("table", &[70, 32]).weights("k", &[32]);
    let source = source.weights("up", &[32, 48]).weights("gate", &[32, 48]).weights("down", &[48, 32]).ops(
        "x = Gather table ids; n = LayerNormalization x k k; a = Attention n n n q_num_heads=2 kv_num_heads=2;
         h = Add a x; m = RMSNormalization h k; u = MatMul m up; g = MatMul m gate; s = Swish g; gated = Mul s u;
         d = MatMul gated down; r = Add d h; head = Transpose table; y = MatMul r head",
    );
    let program = source.import().unwrap();
    for (half, tolerance) in [(DType::F16, 4e-3), (DType::BF16, 3e-2)] {
        let gpu = OnGpu::load(&pool, &program, &Options { half: Some(half), ..Options::default() });
        let root = &gpu.model.plan().root;
        let casts = Vec::from_iter(root.steps.iter().filter(|step| step.op.is("Cast")));
        assert!(matches!(casts[..], [logits] if root.fact(logits.inputs[0].unwrap()).dtype == half), "{half}");
        for len in [1, 19] {
            let inputs = [("ids", Tensor::from_vec(vec![1, len], (0..len as i64).map(|at| at * 7 % 70).collect()))];
            let actual = gpu.run(&[request(&gpu.model, &inputs, &[]).unwrap()]).remove(0).unwrap();
            assert_close(&actual, &run(&oracle(&program), &inputs, &[]).unwrap(), tolerance, half.name());
        }
    }
}
