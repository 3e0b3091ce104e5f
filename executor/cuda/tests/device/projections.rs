//! One product makes Q, K and V, and gives what three would.

use std::sync::Arc;

use fastrand::Rng;
use millrace_compiler::{Options, compile};
use millrace_cpu::CpuTarget;
use millrace_cuda::CudaTarget;
use millrace_ir::DType::{F16, F32};
use millrace_ir::{Op, Plan, Program, StepKind, Target, Value, step};
use millrace_ops::composite::draw_program;
use millrace_ops::fused::{PagedAttention, cast};
use millrace_runtime::{Plain, Prepared};
use millrace_testing::{Source, noise, request, run};

use crate::attention::{input, spoilt};
use crate::harness::{OnGpu, assert_close, oracle, pool};
use crate::paged::{self, Decoding};

/// `more` makes `rq` and `rk` of `q` and `k`.
fn layer(outputs: &str, more: &str) -> Program {
    let mut source = Source::new("x:FP32[b,n,20] at:INT64[b,n]", outputs);
    for (name, shape) in [("wq", [20, 32]), ("wk", [20, 16]), ("wv", [20, 16]), ("cos", [40, 4]), ("sin", [40, 4])] {
        source = source.weights(name, &shape);
    }
    let source = source.weights("bq", &[32]).weights("bv", &[16]);
    let source =
        source.ops("pq = MatMul x wq; q = Add pq bq; k = MatMul x wk; pv = MatMul x wv; v = Add pv bv").ops(more);
    source.ops("y = Attention rq rk v q_num_heads=4 kv_num_heads=2 is_causal=1").import().unwrap()
}

const PLAIN: &str = "rq = Identity q; rk = Identity k";
const ROTATED: &str = "rq = RotaryEmbedding q cos sin at num_heads=4; rk = RotaryEmbedding k cos sin at num_heads=2";

/// How many steps are products, and how many read slices.
fn counts(plan: &Plan) -> [usize; 2] {
    let computed = || plan.root.steps.iter().filter(|step| step.kind == StepKind::Compute);
    ["Linear", "Sliced"].map(|name| computed().filter(|step| step.op.is_fused(name)).count())
}

#[test]
fn attention_and_rotary_embedding_read_the_joined_result() {
    let Some(pool) = pool() else { return };
    for (more, expected) in [(PLAIN, [1, 1]), (ROTATED, [1, 2])] {
        let (program, random) = (layer("y", more), &mut Rng::with_seed(0));
        let (gpu, oracle) = (OnGpu::load(&pool, &program, &Options::default()), oracle(&program));
        assert_eq!(counts(gpu.model.plan()), expected, "{more}");
        assert!(!gpu.model.plan().root.steps.iter().any(|step| step.op.is("Slice") || step.op.is("Transpose")));
        for turn in 0..4 {
            let batch = [[1, 70], [2, 3 + turn], [0, 4], [1, 1]].map(|[batch, len]| {
                let at = Vec::from_iter((0..batch * len).map(|_| random.i64(0..40)));
                let at = millrace_ir::Tensor::from_vec(vec![batch, len], at);
                [("x", spoilt(random, F32, &[batch, len, 20], turn / 3)), ("at", at)]
            });
            let requests = batch.each_ref().map(|inputs| request(&gpu.model, inputs, &[]).unwrap());
            for (answer, inputs) in gpu.run(&requests).into_iter().zip(&batch) {
                assert_close(&answer.unwrap(), &run(&oracle, inputs, &[]).unwrap(), 1e-4, more);
            }
        }
    }
}

#[test]
fn products_stay_apart_where_joining_would_add_a_copy_or_leave_the_gpu() {
    let on_gpu = |program, options| counts(&compile(&program, &options, &CudaTarget).unwrap());
    let other_angles = "rq = RotaryEmbedding q cos sin at num_heads=4; rk = RotaryEmbedding k sin cos at num_heads=2";
    for (outputs, more) in [
        ("y k", PLAIN),
        ("y", other_angles),
        ("y", "rq = RotaryEmbedding q cos sin at num_heads=4; rk = Identity k"),
        ("y", "rq = RMSNormalization q bq; rk = Identity k"),
        ("y", "rq = Relu q; rk = Identity k"),
    ] {
        assert_eq!(on_gpu(layer(outputs, more), Options::default()), [3, 0], "{outputs}: {more}");
    }
    assert_eq!(
        on_gpu(layer("y", PLAIN), Options { cpu_ops: ["Attention".into()].into(), ..Options::default() }),
        [3, 0]
    );
    assert_eq!(counts(&compile(&layer("y", PLAIN), &Options::default(), &CpuTarget).unwrap()), [3, 0]);
}

#[test]
fn a_step_of_generation_has_one_product_before_each_attention() {
    let Some(pool) = pool() else { return };
    let layer = PagedAttention { scale: 0.1, ..paged::layer([2, 3, 16, 16]) };
    let mut inputs = vec![input("x", F16, &[1, 0, 20]), input("angles", F16, &[1, 0, 8])];
    inputs.extend_from_slice(&step::inputs()[1..4]);
    let program = draw_program(inputs, |trace| {
        let (x, angles) = (trace.operand(0)?, trace.operand(1)?);
        let draw = |resident: usize| {
            let [q, k, v] = [(6, 0), (2, 1), (2, 2)].map(|(heads, part)| {
                let weights = noise(&[heads * 16, 20], 3 * resident as u64 + part);
                let product = x.with("MatMul", trace.constant(cast(weights.view(), F16)?).transposed(&[1, 0])?)?;
                let rotary = Op::new("RotaryEmbedding").with("num_heads", heads as i64);
                if part < 2 { trace.apply(rotary, [product, angles, angles]) } else { Ok(product) }
            });
            let operands = [q?, k?, v?, trace.operand(2)?, trace.operand(3)?, trace.operand(4)?];
            trace.apply(PagedAttention { resident, ..layer }.op(), operands)
        };
        Ok(vec![("first", draw(0)?), ("second", draw(1)?)])
    });
    let random = &mut Rng::with_seed(0);
    let decoding = Decoding::new(&pool, &program.unwrap(), random, &[140, 9]);
    assert_eq!(counts(decoding.gpu.model.plan()), [2, 4]);
    for chunks in [[(0, 0..138), (1, 0..1)], [(0, 138..139), (1, 1..8)], [(1, 8..9), (0, 139..140)]] {
        let tokens = chunks.iter().map(|it| it.1.len()).sum();
        let inputs =
            [("x", 20), ("angles", 8)].map(|(name, width)| (name, spoilt(random, F16, &[1, tokens, width], 0)));
        decoding.check(&chunks, &inputs, 5e-3, "");
    }
}

#[test]
fn weights_in_blocks_are_joined_too() {
    struct ReadsSlices;

    impl Target for ReadsSlices {
        fn name(&self) -> &str {
            "slices"
        }

        fn supports(&self, op: &Op, operands: &[Option<&Value>]) -> bool {
            op.is_fused("Sliced") || CpuTarget.supports(op, operands)
        }
    }

    let mut source = Source::new("x:FP32[b,n,32]", "y");
    for (y, columns) in [("q", 32), ("k", 16), ("v", 16)] {
        source = source.weights(&format!("{y}w"), &[columns, 2, 8]).weights(&format!("{y}s"), &[columns * 2]);
        source = source.ops(&format!(
            "{y}m = Mul {y}w 127; {y}a = Abs {y}m; {y}c = Cast {y}a to=UINT8;
             {y} = com.microsoft.MatMulNBits x {y}c {y}s K=32 N={columns} block_size=16"
        ));
    }
    let program = source.ops("y = Attention q k v q_num_heads=4 kv_num_heads=2 scale=0.01").import().unwrap();
    let plan = compile(&program, &Options::default(), &ReadsSlices).unwrap();
    assert_eq!(counts(&plan), [1, 1]);
    let model = Prepared::new(Arc::new(plan), &Plain).unwrap().load_in_memory(&program).unwrap();
    let inputs = [("x", noise(&[2, 5, 32], 0))];
    assert_close(&run(&model, &inputs, &[]).unwrap(), &run(&oracle(&program), &inputs, &[]).unwrap(), 1e-4, "");
}
