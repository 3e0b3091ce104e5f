//! What `quantize` narrows, what it leaves exact, and how far answers move.

use std::sync::Arc;

use millrace_compiler::{Options, Quantize, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{DType, Literal, Op, Plan, Program, Target, Tensor, Value, heap};
use millrace_ops::fused::{IntegerLinear, IntegerLookup, Linear, cast};
use millrace_ops::number::converted;
use millrace_runtime::{Backend, Model, Plain, Prepared};
use millrace_testing::group::Ranks;
use millrace_testing::{Source, difference, explained, noise, request, run, run_batch};
use serde_json::json;

/// Each mode, and the most that it may move a product of even noise.
const MODES: [(Quantize, f64); 2] = [(Quantize::Int8, 0.02), (Quantize::Int4, 0.12)];

fn options(quantize: Quantize) -> Options {
    Options { quantize, ..Options::default() }
}

fn load(program: &Program, quantize: Quantize, backend: &dyn Backend) -> Model {
    let plan = compile(program, &options(quantize), &CpuTarget).unwrap();
    let plan = Arc::new(Plan::from_bytes(&plan.to_bytes()).unwrap());
    Prepared::new(plan, backend).unwrap().load_in_memory(program).unwrap()
}

/// Those of each step that has quantised weights.
pub fn bits(plan: &Plan) -> Vec<usize> {
    let groups = |op| IntegerLinear::of(op).map(|it| it.groups).or(IntegerLookup::of(op).map(|it| it.0));
    let steps = plan.root.steps.iter().flat_map(|step| step.blocks.iter().flat_map(|it| &it.steps).chain([step]));
    steps.filter_map(|step| Some(groups(&step.op)?.bits)).collect()
}

/// The length of the error, over that of the expected result.
fn error(actual: &[Tensor], expected: &[Tensor]) -> f64 {
    assert_eq!((actual[0].dtype(), actual[0].shape()), (expected[0].dtype(), expected[0].shape()));
    let [actual, expected] = [actual, expected].map(|results| converted::<f64>(results[0].view()));
    let squares: f64 = actual.iter().zip(expected.iter()).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|it| it * it).sum::<f64>()).sqrt()
}

/// Checks both modes against the exact answer. `int4` are the bits that each quantised step has in that mode.
#[track_caller]
fn check(source: &Source, inputs: &[(&str, Tensor)], int4: &[usize]) {
    let (program, ops) = (source.import().unwrap(), &source.0["ops"]);
    let expected = run(&source.oracle().unwrap(), inputs, &[]).unwrap();
    for (quantize, most) in MODES {
        let model = load(&program, quantize, &Cpu::new(1));
        let wanted = if quantize == Quantize::Int4 { int4.to_vec() } else { vec![8; int4.len()] };
        assert_eq!(bits(model.plan()), wanted, "{ops}");
        let error = error(&run(&model, inputs, &[]).unwrap(), &expected);
        assert!(error < if int4.is_empty() { 1e-5 } else { most }, "{quantize:?} is off by {error}: {ops}");
    }
}

fn layers() -> Source {
    let source =
        Source::new("x:FP32[n,80]", "y").weights("u", &[80, 128]).weights("b", &[128]).weights("v", &[80, 128]);
    source.ops("m = MatMul x u; s = Add m b; h = Relu s; p = Gemm h v transB=1; y = Add p x")
}

fn tied() -> Source {
    let source = Source::new("ids:INT64[n]", "y").weights("t", &[96, 64]).weights("w", &[64, 64]);
    source.ops("r = Gather t ids; h = MatMul r w; u = Transpose t; y = MatMul h u")
}

fn ids() -> [(&'static str, Tensor); 1] {
    [("ids", Tensor::vector(vec![15i64, 0, -2, 3]))]
}

#[test]
fn products_keep_their_epilogues_and_a_head_keeps_8_bits() {
    let (program, x) = (layers().import().unwrap(), [("x", noise(&[5, 80], 1))]);
    check(&layers(), &x, &[4, 8]);
    for (quantize, _) in MODES {
        let [tuned, plain] = [&Cpu::new(1) as &dyn Backend, &Plain].map(|backend| load(&program, quantize, backend));
        assert_eq!(explained(&tuned).steps.len(), 2);
        assert_eq!(difference(&run(&tuned, &x, &[]).unwrap(), &run(&plain, &x, &[]).unwrap()), None);
    }
}

#[test]
fn a_tied_table_keeps_8_bits_and_is_held_once() {
    check(&tied(), &ids(), &[8, 4, 8]);
    let model = load(&tied().import().unwrap(), Quantize::Int4, &Cpu::new(1));
    // A row is a scale, four multipliers and 64 levels.
    let bytes = 96 * (8 + 64) + 64 * (8 + 32);
    assert_eq!(explained(&model).weights_bytes as usize, bytes);
    assert_eq!(Prepared::new(model.plan().clone(), &Cpu::new(1)).unwrap().weights_len(), bytes);
    let stray = [("ids", Tensor::vector(vec![96i64]))];
    assert!(run(&model, &stray, &[]).unwrap_err().message.contains("index 96 is out of range"));
}

#[test]
fn values_and_the_last_layer_keep_8_bits_where_that_costs_little() {
    let wide = |layers: usize, key_heads: usize, shares_outputs: bool| {
        let mut source = Source::new("h0:FP32[1,n,64]", "y").weights("head", &[64, 64]);
        for at in 0..layers {
            for (name, columns) in [("Q", 64), ("K", 16 * key_heads), ("V", 16 * key_heads), ("U", 256)] {
                source = source.weights(&format!("{name}{at}"), &[64, columns]);
            }
            let (own, next) = (if shares_outputs { 0 } else { at }, at + 1);
            source = source.weights(&format!("D{at}"), &[256, 64]).ops(&format!(
                "q{at} = MatMul h{at} Q{at}; k{at} = MatMul h{at} K{at}; v{at} = MatMul h{at} V{at};
                 a{at} = Attention q{at} k{at} v{at} q_num_heads=4 kv_num_heads={key_heads};
                 u{at} = MatMul a{at} U{own}; r{at} = Relu u{at}; h{next} = MatMul r{at} D{at}"
            ));
        }
        let program = source.ops(&format!("y = MatMul h{layers} head")).import().unwrap();
        let bits = bits(&compile(&program, &options(Quantize::Int4), &CpuTarget).unwrap());
        Vec::from_iter((0..bits.len()).filter(|&product| bits[product] == 8))
    };
    assert_eq!(wide(2, 4, false), [10]);
    assert_eq!(wide(2, 1, false), [2, 7, 10]);
    assert_eq!(wide(20, 4, false), [98, 99, 100]);
    assert_eq!(wide(20, 4, true), [99, 100]);
}

#[test]
fn without_attention_only_the_head_keeps_8_bits() {
    let source = Source::new("x:FP32[n,64]", "y").weights("small", &[64, 64]).weights("head", &[64, 24 * 64]);
    check(&source.ops("h = MatMul x small; y = MatMul h head"), &[("x", noise(&[3, 64], 1))], &[4, 8]);
}

#[test]
fn any_float_type_is_quantised() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let with = |inputs: &str, ops| {
            let mut source = Source::new(inputs, "y");
            source.constant("t", dtype.name(), &[64, 64], json!(noise(&[64, 64], 1).data::<f32>()));
            source.constant("b", dtype.name(), &[64], json!(noise(&[64], 2).data::<f32>()));
            source.ops(ops)
        };
        let (typed, x) = (format!("x:{}[n,64]", dtype.name()), noise(&[3, 64], 3));
        let narrow = [("x", cast(x.view(), dtype).unwrap())];
        check(&with(&typed, "h = MatMul x t; y = Gemm h t b transB=1"), &narrow, &[4, 8]);
        check(&with("x:FP32[n,64]", "w = Cast t to=FP32; y = MatMul x w"), &[("x", x)], &[8]);
        check(&with("ids:INT64[n]", "y = Gather t ids"), &ids(), &[8]);
    }
}

#[test]
fn only_convolutions_that_are_linear_layers_are_quantised() {
    let cases: [(_, _, &[usize]); 4] =
        [(1, "", &[8]), (1, "strides=[2,2]", &[]), (1, "pads=[0,1,0,0]", &[]), (3, "", &[])];
    for (window, attributes, bits) in cases {
        let source = Source::new("x:FP32[n,64,4,4]", "y").weights("w", &[16, 64, window, window]).weights("b", &[16]);
        let source = source.ops(&format!("c = Conv x w b {attributes}; y = Relu c"));
        check(&source, &[("x", noise(&[2, 64, 4, 4], 1))], bits);
    }
}

#[test]
fn a_product_in_a_block_is_quantised() {
    let branch = |ops| Source::new("", "z").ops(ops);
    let source = Source::new("x:FP32[n,64] c:BOOL[]", "y").weights("w", &[64, 64]).ops("y = If c");
    let source = source.block("then_branch", branch("z = MatMul x w")).block("else_branch", branch("z = Neg x"));
    check(&source, &[("x", noise(&[3, 64], 1)), ("c", cast(Tensor::scalar(1u8).view(), DType::Bool).unwrap())], &[8]);
}

#[test]
fn small_matrices_quantised_ones_and_angles_stay_as_they_are() {
    let x = [("x", noise(&[3, 64], 1))];
    let source = || {
        let mut source = Source::new("x:FP32[n,64]", "y").weights("narrow", &[64, 8]).weights("shallow", &[8, 64]);
        source.constant("q", "UINT8", &[64, 1, 64], json!((0..64 * 64).map(|at| at % 251).collect::<Vec<_>>()));
        source.weights("s", &[64])
    };
    for ops in [
        "h = MatMul x narrow; y = MatMul h shallow",
        "y = com.microsoft.MatMulNBits x q s K=64 N=64 bits=8 block_size=64",
        "m = Squeeze q [1]; w = DequantizeLinear m 0.5; y = MatMul x w",
        "m = Squeeze q [1]; f = Cast m to=FP32; w = Mul f s; y = MatMul x w",
    ] {
        check(&source().ops(ops), &x, &[]);
    }
    let rotary = Source::new("x:FP32[1,1,n,128] ids:INT64[1,n]", "y").weights("c", &[32, 64]).weights("s", &[32, 64]);
    let inputs = [("x", noise(&[1, 1, 2, 128], 1)), ("ids", Tensor::from_vec(vec![1, 2], vec![3i64, 4]))];
    check(&rotary.ops("y = RotaryEmbedding x c s ids"), &inputs, &[]);
}

#[test]
fn weights_that_are_not_finite_stay_exact() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (odd, ops) in [
            (f32::NEG_INFINITY, "y = Gather t ids"),
            (f32::NAN, "u = Transpose t; y = Gather u ids"),
            (60_000.0, "a = Mul t t; b = Mul a a; c = Mul b b; d = Mul c c; y = Gather d ids"),
        ] {
            let mut source = Source::new("ids:INT64[n]", "y");
            source.constant("t", dtype.name(), &[65, 65], json!(vec![0.0; 65 * 65]));
            let (mut program, mut elements) = (source.ops(ops).import().unwrap(), vec![0.5; 65 * 65]);
            for (last, quantized) in [(0.5, 1), (odd, 0)] {
                elements[65 * 65 - 1] = last;
                let table = Tensor::from_vec(vec![65, 65], elements.clone());
                program.literals[0] = Literal::Tensor(cast(table.view(), dtype).unwrap());
                let plan = compile(&program, &options(Quantize::Int8), &CpuTarget).unwrap();
                assert_eq!(bits(&plan).len(), quantized, "{dtype}: {ops}");
            }
        }
    }
}

#[test]
fn a_target_with_no_quantised_products_keeps_its_weights() {
    struct OnlyFloats;

    impl Target for OnlyFloats {
        fn name(&self) -> &str {
            "floats"
        }

        fn supports(&self, op: &Op, _: &[Option<&Value>]) -> bool {
            Linear::of(op).is_some_and(|linear| linear.blocks.is_none())
        }
    }

    let plan = |quantize| compile(&tied().import().unwrap(), &options(quantize), &OnlyFloats).unwrap().to_bytes();
    assert!(plan(Quantize::Int4) == plan(Quantize::None));
}

#[test]
fn a_request_has_the_same_bits_in_any_batch() {
    for (quantize, _) in MODES {
        let [one_thread, threads] = [1, 3].map(|it| load(&layers().import().unwrap(), quantize, &Cpu::new(it)));
        let inputs = [1, 7, 900, 2].map(|rows| [("x", noise(&[rows, 80], rows as u64))]);
        let requests = inputs.each_ref().map(|inputs| request(&threads, inputs, &[]).unwrap());
        assert!(run_batch(&threads, &requests) == inputs.map(|inputs| run(&one_thread, &inputs, &[])));
    }
}

#[test]
fn ranks_quantise_their_shares() {
    for (source, inputs) in [(layers(), [("x", noise(&[5, 80], 1))]), (tied(), ids())] {
        let expected = run(&source.oracle().unwrap(), &inputs, &[]).unwrap();
        for (quantize, most) in MODES {
            let ranks = Ranks::load(&source.import().unwrap(), 2, &options(quantize)).unwrap();
            let answers: Vec<_> = ranks.run(&inputs, &[]).0.into_iter().map(Result::unwrap).collect();
            assert!(answers[0] == answers[1] && error(&answers[0], &expected) < most);
            assert!(ranks.0.iter().all(|model| bits(model.plan()).len() >= 2));
        }
    }
}

#[test]
fn packing_quantises_a_misaligned_matrix_where_it_lies() {
    // More than one strip, either way round.
    let (shape, x) = ([768, 768], [("x", noise(&[2, 768], 2))]);
    let shifted = Tensor::vector([&[0], noise(&shape, 1).view().bytes()].concat()).bytes().unwrap().slice(1..);
    for ops in ["y = MatMul x t", "y = Gemm x t transB=1"] {
        let mut program = Source::new("x:FP32[n,768]", "y").weights("t", &[1, 1]).ops(ops).import().unwrap();
        program.literals[0] = Literal::Raw { dtype: DType::F32, shape: shape.to_vec(), bytes: shifted.clone() };
        let plan = Arc::new(compile(&program, &options(Quantize::Int8), &CpuTarget).unwrap());
        let prepared = Prepared::new(plan, &Cpu::new(3)).unwrap();
        let len = prepared.weights_len();
        let (model, peak) = heap::measure_peak(|| prepared.load_in_memory(&program).unwrap());
        assert!(peak < len + len / 8, "{peak} bytes to pack {len}");
        let exact = load(&program, Quantize::None, &Cpu::new(1));
        assert!(error(&run(&model, &x, &[]).unwrap(), &run(&exact, &x, &[]).unwrap()) < MODES[0].1);
    }
}
