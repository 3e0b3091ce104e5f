//! FP16 and BF16 programs are computed in FP32, except where that could be told from more than a rounding error.

use std::sync::Arc;

use fastrand::Rng;
use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{DType, StepKind, Tensor};
use millrace_ops::fused::{ChannelsLast, Linear, cast};
use millrace_ops::number::converted;
use millrace_runtime::{Model, Prepared};
use millrace_testing::{Source, difference, floats, noise, run};
use serde_json::json;

use crate::encodings::packed_bytes;

const HALVES: [DType; 2] = [DType::F16, DType::BF16];

/// `HALF` stands for the type. `~3` is a number of it, and `<2,3>` is seeded weights of it.
fn program(dtype: DType, inputs: &str, outputs: &str, ops: &str) -> Source {
    let mut source = Source::new(&inputs.replace("HALF", dtype.name()), outputs);
    let mut words = Vec::new();
    for (index, word) in ops.replace(';', " ; ").replace("HALF", dtype.name()).split_whitespace().enumerate() {
        let name = format!("c{index}");
        if let Some(number) = word.strip_prefix('~') {
            source.constant(&name, dtype.name(), &[], json!([number.parse::<f32>().unwrap()]));
        } else if let Some(sizes) = word.strip_prefix('<') {
            let shape: Vec<usize> = sizes.trim_end_matches('>').split(',').map(|it| it.parse().unwrap()).collect();
            let weights: Vec<_> = noise(&shape, index as u64).data::<f32>().iter().map(|it| it / 4.0).collect();
            source.constant(&name, dtype.name(), &shape, json!(weights));
        } else {
            words.push(word.to_owned());
            continue;
        }
        words.push(name);
    }
    source.ops(&words.join(" "))
}

fn typed(tensor: &Tensor, dtype: DType) -> Tensor {
    cast(tensor.view(), dtype).unwrap()
}

/// Three times 683 is 2049, which FP16 rounds to 2048.
fn awkward() -> [(&'static str, Tensor); 1] {
    [("x", typed(&floats(&[683.0, 1.0, 30000.0, -0.3]), DType::F16))]
}

fn in_fp32(results: &[Tensor]) -> Vec<Tensor> {
    results.iter().map(|result| typed(result, DType::F32)).collect()
}

#[track_caller]
fn assert_as_written(source: &Source, inputs: &[(&str, Tensor)]) {
    let [actual, expected] = [source.load(), source.oracle().unwrap()].map(|it| run(&it, inputs, &[]).unwrap());
    for (actual, expected) in actual.iter().zip(&expected) {
        let [got, wanted] = [actual, expected].map(|it| converted::<f64>(it.view()));
        let same = got.iter().zip(wanted.iter()).all(|(a, b)| a == b || (a.is_nan() && b.is_nan()));
        let alike = (actual.dtype(), actual.shape()) == (expected.dtype(), expected.shape());
        assert!(same && alike, "{got:?} is not {wanted:?} in {}", source.0["ops"]);
    }
}

#[test]
fn unobserved_values_keep_their_precision() {
    let source = program(DType::F16, "x:HALF[n]", "y", "s = Mul x ~3; y = Sub s ~2048");
    assert_eq!(converted::<f32>(run(&source.load(), &awkward(), &[]).unwrap()[0].view())[0], 1.0);
}

#[test]
fn observed_values_are_rounded_for_every_reader() {
    let endings = [
        "f = Floor s; y = Sub s f",
        "f = Ceil s; y = Sub f s",
        "d = Sub s ~2048; y = Sign d",
        "d = Sub s ~2047; y = Round d",
        "y = Mod s ~2 fmod=1",
        "y = Greater s ~2048",
        "d = Sub s ~2048; y = Cast d to=BOOL",
        "d = Sub s ~2048; c = Min d ~9; y = Cast c to=INT32",
        "d = Sub s ~2048; c = Min d ~0.5; y = ArgMax c",
        "d = Sub s ~2047; c = Min d ~1.5; y,i = TopK c [2]",
        "d = Div s ~4; y = IsInf d",
        "d = Sub s s; y = IsNaN d",
        "d = Sub s ~2048; y = ThresholdedRelu d alpha=0.5",
        "d = Sub s ~2048; w = Cast d to=FP32; m = Mul w 2; y = Floor m",
        "d = Sub s ~2048; e = Div d ~2; y = Pow ~-1 e",
        // Twins, however they are spelled.
        "t = Mul x ~3; f = Floor t; y = Sub s f",
        "d = Add x x; t = Add d x; f = Floor t; y = Sub s f",
        // Constants that are folded.
        "c = Mul ~683 ~3; y = Sub x c",
        // The program's own casts.
        "y = Cast s to=FP32",
        "y = CastLike s 1",
        "w = Cast s to=FP32; d = Sub s ~2048; e = Cast d to=FP32; y = Add w e",
        "w = Cast x to=FP32; m = Mul w 3; h = Cast m to=HALF; y = Cast h to=FP32",
        "w = Cast x to=FP32; m = Mul w 3; h = CastLike m s; y = Sub h ~2048",
        "b = Cast x to=BF16; y = Cast b to=HALF",
    ];
    for ending in endings {
        assert_as_written(&program(DType::F16, "x:HALF[n]", "y", &format!("s = Mul x ~3; {ending}")), &awkward());
    }
}

#[test]
fn an_output_is_the_number_that_others_read() {
    let outputs = ["o = Identity s", "o = Mul ~3 x", "o = Unsqueeze s [0]", "p,o = Split s num_outputs=2"];
    for output in outputs {
        let ops = format!("s = Mul x ~3; y = Sub s ~2048; {output}");
        assert_as_written(&program(DType::F16, "x:HALF[n]", "y o", &ops), &awkward());
    }
}

#[test]
fn masks_that_overflow_are_seen_to() {
    let mask = "m = Mul x ~-65504; h = Mul m ~0.001";
    for ending in ["y = IsInf h", "e = Equal h h; l = Less h ~-65504; y = And e l", "y = Cast m to=FP32"] {
        assert_as_written(&program(DType::F16, "x:HALF[n]", "y", &format!("{mask}; {ending}")), &awkward());
    }
}

#[test]
fn blocks_observe_and_are_observed() {
    let block = |inputs: &str, outputs: &str, ops: &str| program(DType::F16, inputs, outputs, ops);
    let cases = [
        ("s = Mul x ~3; y = Sub s ~2048", "p = Sign y", "o = Identity r"),
        ("y = Neg x", "s = Mul x ~3; p = Sub s ~2048", "o = Sign r"),
        ("t = Mul x ~3; y = Floor t", "s = Mul x ~3; p = Sub s y", "o = Identity r"),
    ];
    for (before, inside, after) in cases {
        let source = block("x:HALF[n] c:BOOL[]", "o", &format!("{before}; r = If c"));
        let source = source.block("then_branch", block("", "p", inside)).block("else_branch", block("", "y", ""));
        assert_as_written(&source.ops(after), &[awkward()[0].clone(), ("c", Tensor::from_bools(vec![], [true]))]);
    }
    // The next turn observes what this one carries.
    let body = block("turn go h", "go next f", "f = Sign h; s = Mul h ~3; next = Sub s ~2048");
    assert_as_written(&block("x:HALF[n]", "y z", "y,z = Loop #2 true x").block("body", body), &awkward());
}

#[test]
fn state_is_observed_by_the_next_request() {
    let source = program(DType::F16, "x:HALF[n] h:HALF[n]", "next y", "s = Mul x ~3; next = Sub s ~2048; y = Sign h");
    let options = Options { state: vec![("h".into(), "next".into())], ..Options::default() };
    let program = source.import().unwrap();
    let plan = Arc::new(compile(&program, &options, &CpuTarget).unwrap());
    let model = Prepared::new(plan, &Cpu::new(1)).unwrap().load_in_memory(&program).unwrap();
    let inputs = [awkward()[0].clone(), ("h", awkward()[0].1.clone())];
    assert_eq!(run(&model, &inputs, &[]), run(&source.oracle().unwrap(), &inputs, &[]));
}

/// The steps that compute with 16-bit values other than weights.
fn steps_on_halves(model: &Model) -> Vec<&str> {
    let root = &model.plan().root;
    let varies = |id| root.value(id).constant.is_none() && HALVES.contains(&root.fact(id).dtype);
    let steps = root.steps.iter().filter(|step| step.kind == StepKind::Compute);
    let on_halves = steps.filter(|step| step.operands().chain(step.outputs.iter().copied()).any(varies));
    on_halves.map(|step| step.op.name.as_str()).collect()
}

fn step_names(model: &Model) -> Vec<&str> {
    let steps = model.plan().root.steps.iter().filter(|step| step.kind == StepKind::Compute);
    steps.map(|step| step.op.name.as_str()).collect()
}

#[track_caller]
fn assert_near_oracle(source: &Source, dtype: DType, inputs: &[(&str, Tensor)]) {
    let [actual, expected] = [source.load(), source.oracle().unwrap()].map(|it| run(&it, inputs, &[]).unwrap());
    let [actual, expected] = [&actual[0], &expected[0]].map(|it| converted::<f32>(it.view()));
    let step = if dtype == DType::F16 { 1e-3 } else { 8e-3 };
    let bound = 8.0 * step * expected.iter().fold(0.0, |most, it| it.abs().max(most));
    assert!(actual.iter().zip(expected.iter()).all(|(a, b)| (a - b).abs() <= bound), "{actual:?} is not {expected:?}");
}

#[test]
fn a_transformer_gets_every_fusion_and_keeps_its_weights_narrow() {
    let heads = |name: &str, perm: &str| {
        format!(
            "{name}0 = MatMul e <32,32>; {name}1 = Add {name}0 <32>; {name}2 = Reshape {name}1 [0,0,2,16];
             {name} = Transpose {name}2 perm={perm};"
        )
    };
    let ops = format!(
        "e = Gather <64,32> ids; seen = Cast mask to=HALF; hidden = Sub ~1 seen; addend = Mul hidden ~-65504; {} {} {}
         s = MatMul q k; scaled = Div s ~4; masked = Add scaled addend; p = Softmax masked; a = MatMul p v;
         t = Transpose a perm=[0,2,1,3]; joined = Reshape t [0,0,32]; o = MatMul joined <32,32>; r = Add o e;
         mean = ReduceMean r [-1]; d = Sub r mean; square = Pow d ~2; variance = ReduceMean square [-1];
         padded = Add variance ~0.0001; deviation = Sqrt padded; unit = Div d deviation; g = Mul unit <32>;
         n = Add g <32>; up = MatMul n <32,64>; u = Div up ~1.4142135; erf = Erf u; gate = Add erf ~1;
         gated = Mul up gate; h = Mul gated ~0.5; down = MatMul h <64,32>; last = Add down n; y = Cast last to=FP32",
        heads("q", "[0,2,1,3]"),
        heads("k", "[0,2,3,1]"),
        heads("v", "[0,2,1,3]"),
    );
    let [ids, mask] = [(vec![1, 4], vec![5i64, 63, 0, 9]), (vec![1, 1, 1, 4], vec![1, 1, 1, 0])];
    let inputs = [("ids", Tensor::from_vec(ids.0, ids.1)), ("mask", Tensor::from_vec(mask.0, mask.1))];
    for dtype in HALVES {
        let source = program(dtype, "ids:INT64[b,n] mask:INT64[b,1,1,n]", "y", &ops);
        assert_near_oracle(&source, dtype, &inputs);
        let model = source.load();
        assert_eq!(steps_on_halves(&model), ["Cast"; 4]);
        let mut names = step_names(&model);
        names.retain(|&name| name != "Cast" && name != "Linear");
        names.sort_unstable();
        assert_eq!(names, ["Attention", "LayerNormalization", "Lookup", "Pointwise"]);
        let activations = model.plan().root.steps.iter().filter_map(|step| Linear::of(&step.op)?.activation);
        assert_eq!(activations.map(|formula| formula.terms.len()).collect::<Vec<_>>(), [2], "one GELU");
        assert_eq!(packed_bytes(&source), 2 * (4 * 32 * 32 + 3 * 64 * 32));
    }
}

#[test]
fn an_exporter_s_guard_on_softmax_rounds_nothing_before_it() {
    let ops = "s = MatMul x <4,4>; t = Mul s ~3; p = Softmax t; bad = IsNaN p; y = Where bad ~0 p";
    let source = program(DType::F16, "x:HALF[n,4]", "y", ops);
    assert_near_oracle(&source, DType::F16, &[("x", typed(&noise(&[3, 4], 1), DType::F16))]);
    let model = source.load();
    assert!(steps_on_halves(&model).iter().filter(|step| **step == "Cast").count() <= 2, "{:?}", step_names(&model));
}

#[test]
fn a_convolutional_network_runs_channels_last() {
    let ops = "c = Conv x <8,3,3,3> pads=[1,1,1,1]; v = Exp <8>; n = BatchNormalization c <8> <8> <8> v; r = Relu n;
        p = MaxPool r kernel_shape=[2,2] strides=[2,2]; d = Conv p <8,8,3,3> <8> pads=[1,1,1,1]; s = Add d p;
        t = Relu s; g = GlobalAveragePool t; f = Flatten g; y = Gemm f <5,8> <5> transB=1; best = ArgMax y axis=1";
    for dtype in HALVES {
        let (source, inputs) =
            (program(dtype, "x:HALF[b,3,8,8]", "y", ops), [("x", typed(&noise(&[2, 3, 8, 8], 1), dtype))]);
        let unranked = program(dtype, "x:HALF[b,3,8,8]", "y", ops.rsplit_once(';').unwrap().0);
        assert_near_oracle(&unranked, dtype, &inputs);
        let mut expected = vec!["Cast", "Transpose"];
        expected.extend(["ChannelsLast"; 4].into_iter().chain(["Linear", "Cast"]));
        assert_eq!(step_names(&unranked.load()), expected);

        // An observer makes each operator round, and they still run on the tuned kernels.
        assert_near_oracle(&source, dtype, &inputs);
        let model = source.load();
        assert!(steps_on_halves(&model).iter().all(|&name| name == "Cast"), "{:?}", step_names(&model));
        assert_eq!(model.plan().root.steps.iter().filter_map(|step| ChannelsLast::of(&step.op)).count(), 4);
    }
}

/// Nodes `v1`, `v2` and so on, each of which reads earlier ones. Only correctly rounded operators are drawn.
fn random_nodes(rng: &mut Rng, count: usize, forms: &[&str]) -> String {
    let node = |at: usize| {
        let form = rng.choice(forms).unwrap().replace("$y", &format!("v{at}")).replace("$t", &format!("t{at}"));
        let form = form.replace("$a", &format!("v{}", rng.usize(at.saturating_sub(2)..at)));
        form.replace("$b", &format!("v{}", rng.usize(..at))) + ";"
    };
    (1..=count).map(node).collect()
}

const SMOOTH: &[&str] = &[
    "$y = Add $a $b",
    "$y = Sub $a $b",
    "$y = Mul $a ~3",
    "$y = Div $a ~3",
    "$y = Max $a $b",
    "$y = Relu $a",
    "$y = Transpose $a",
    "$t = Concat $a $b axis=0; $y = Slice $t [2] [6] [0]",
    "$t = ReduceMax $a [1]; $y = Sub $b $t",
];

#[test]
fn random_programs_are_observed_as_they_were_written() {
    let observers = [
        "$t = Floor $a; $y = Sub $a $t",
        "$t = Greater $a $b; $y = Where $t $b $a",
        "$t = Cast $a to=FP32; $y = Cast $t to=HALF",
        "$y = Mod $a ~7 fmod=1",
    ];
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let (dtype, count) = (HALVES[rng.usize(..2)], rng.usize(2..12));
        let ops = random_nodes(rng, count, &[SMOOTH, &observers].concat());
        let ops = format!("{ops} f = Round v{count}; y = Sub v{} f", rng.usize(..=count));
        let x: Vec<_> = noise(&[4, 4], seed).data::<f32>().iter().map(|it| it * 3000.0).collect();
        let x = typed(&Tensor::from_vec(vec![4, 4], x), dtype);
        assert_as_written(&program(dtype, "v0:HALF[4,4]", "y f", &ops), &[("v0", x)]);
    }
}

#[test]
fn random_smooth_programs_round_once() {
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let (dtype, count) = (HALVES[rng.usize(..2)], rng.usize(2..12));
        let (ops, x) =
            (random_nodes(rng, count, SMOOTH) + &format!("y = Neg v{count}"), typed(&noise(&[4, 4], seed), dtype));
        let oracle = program(DType::F32, "v0:HALF[4,4]", "y", &ops).oracle().unwrap();
        let expected = typed(&run(&oracle, &[("v0", typed(&x, DType::F32))], &[]).unwrap()[0], dtype);
        let actual = run(&program(dtype, "v0:HALF[4,4]", "y", &ops).load(), &[("v0", x)], &[]).unwrap();
        assert_eq!(difference(&in_fp32(&actual), &in_fp32(&[expected])), None, "{ops}");
    }
}
