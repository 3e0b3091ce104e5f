//! The float types of a GPU's steps. The GPU is a mock that evaluates them plainly.

use std::collections::BTreeSet;

use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{
    Attribute, Block, DType, Device, Literal, Op, Plan, Source as Recipe, Step, StepKind, Target, Tensor, Term, Value,
    heap,
};
use millrace_ops::Role;
use millrace_ops::fused::{ChannelsLast, Linear, cast};
use millrace_ops::number::converted;
use millrace_runtime::{DeviceBackend, DeviceKernel, Plain, Prepared};
use millrace_testing::mock_device::MockDevice;
use millrace_testing::{Source, noise, request, run};
use serde_json::json;

const HALVES: [DType; 2] = [DType::F16, DType::BF16];

/// Has kernels for all but `TopK`, for FP32 products with 16-bit weights too, and for `Softsign` only in FP32.
pub struct Gpu;

impl Target for Gpu {
    fn name(&self) -> &str {
        "mock"
    }

    fn supports(&self, op: &Op, operands: &[Option<&Value>]) -> bool {
        let formulas =
            op.attributes.values().filter_map(|it| if let Attribute::Formula(it) = it { Some(it) } else { None });
        let takes = |term: &Term| match term {
            Term::Apply(op, _) if op.is("Softsign") => operands[0].is_some_and(|it| it.fact.dtype == DType::F32),
            Term::Apply(op, terms) => {
                millrace_ops::build(op, terms.len(), 1).is_ok_and(|it| it.role() == Role::Pointwise)
            }
            _ => true,
        };
        !op.is("TopK") && formulas.flat_map(|formula| &formula.terms).all(takes)
    }

    fn device(&self) -> Device {
        Device::Cuda
    }

    fn host_operands(&self, op: &Op) -> &[usize] {
        if op.writes_resident() { &[3, 4, 5] } else { &[] }
    }
}

impl DeviceBackend for Gpu {
    fn prepare(&mut self, _: &Op, _: &[Option<&Value>]) -> millrace_ir::Result<DeviceKernel> {
        Ok(DeviceKernel { id: 0, packing: None, pads_rows: false })
    }
}

fn in_type(half: DType) -> Options {
    Options { half: Some(half), ..Options::default() }
}

fn planned(source: &Source, options: &Options) -> Plan {
    compile(&source.import().unwrap(), options, &Gpu).unwrap()
}

/// Each computing step's operator, with `:16` if its result has 16 bits and `@cpu` if it runs there.
pub fn steps(block: &Block) -> String {
    let describe = |step: &Step| {
        let name = ChannelsLast::of(&step.op).map_or(step.op.name.clone(), |it| it.inner.name);
        let bits = if HALVES.contains(&block.fact(step.outputs[0]).dtype) { ":16" } else { "" };
        format!("{name}{bits}{}", if block.device(step) == Device::Cpu { "@cpu" } else { "" })
    };
    let mut computing = Vec::from_iter(block.steps.iter().filter(|step| step.kind == StepKind::Compute).map(describe));
    computing.sort();
    computing.join(" ")
}

/// Checks the steps, in any order, and that the answers are within rounding of the program's as it was written.
#[track_caller]
fn check(source: &Source, options: &Options, inputs: &[(&str, Tensor)], expected: &str) -> Plan {
    let (plan, mut sorted) = (planned(source, options), Vec::from_iter(expected.split_whitespace()));
    sorted.sort_unstable();
    assert_eq!(steps(&plan.root), sorted.join(" "), "{}", source.0["ops"]);
    assert_answers(source, &plan, inputs, if options.half == Some(DType::F16) { 4e-3 } else { 3e-2 });
    plan
}

#[track_caller]
fn assert_answers(source: &Source, plan: &Plan, inputs: &[(&str, Tensor)], tolerance: f64) {
    let device = MockDevice::load_plan(plan.clone(), &source.import().unwrap(), &Cpu::new(1));
    let actual = device.run(&[request(&device.model, inputs, &[]).unwrap()]).remove(0).unwrap();
    for (actual, expected) in actual.iter().zip(run(&source.oracle().unwrap(), inputs, &[]).unwrap()) {
        assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()));
        let (actual, expected) = (converted::<f64>(actual.view()), converted::<f64>(expected.view()));
        let scale = expected.iter().filter(|it| it.is_finite()).fold(0.0, |most, it| it.abs().max(most));
        for (a, b) in actual.iter().zip(expected.iter()) {
            let is_close = a == b || (a - b).abs() <= tolerance * scale || (a.is_nan() && b.is_nan());
            assert!(is_close, "{a} is not {b} in {}", source.0["ops"]);
        }
    }
}

/// With two matrices, `w` and `v`, and a vector `k`.
fn layers(inputs: &str, outputs: &str, ops: &str) -> Source {
    let source = Source::new(&format!("x:FP32[n,16] {inputs}"), outputs);
    source.weights("w", &[16, 16]).weights("v", &[16, 16]).weights("k", &[16]).ops(ops)
}

fn x() -> (&'static str, Tensor) {
    ("x", noise(&[3, 16], 1))
}

fn with_constant(mut source: Source, name: &str, dtype: DType, shape: &[usize], scale: f32) -> Source {
    let rounded = cast(noise(shape, name.len() as u64).view(), dtype).unwrap();
    let numbers = Vec::from_iter(converted::<f32>(rounded.view()).iter().map(|number| number * scale));
    source.constant(name, dtype.name(), shape, json!(numbers));
    source
}

/// Tokens, a table that is also the head, rotary attention with a mask, and a gated layer.
fn decoder(stored: DType) -> Source {
    let source = Source::new("ids:INT64[1,n] at:INT64[1,n] mask:FP32[1,1,1,n]", "logits");
    let source = ["q", "kk", "vvv", "gate", "upper", "downer"].into_iter().fold(source, |source, name| {
        with_constant(source, name, stored, &[32, 32], 0.25).ops(&format!("{name}32 = Cast {name} to=FP32"))
    });
    with_constant(source, "table", stored, &[40, 32], 1.0).weights("norm", &[32]).weights("speeds", &[1, 8]).ops(
        "wide = Cast table to=FP32; x = Gather wide ids; n = RMSNormalization x norm;
         place = Cast at to=FP32; column = Unsqueeze place [2]; angles = MatMul column speeds;
         cos = Cos angles; sin = Sin angles; qs = MatMul n q32; ks = MatMul n kk32; vs = MatMul n vvv32;
         qr = RotaryEmbedding qs cos sin num_heads=2; kr = RotaryEmbedding ks cos sin num_heads=2;
         mixed = Attention qr kr vs mask q_num_heads=2 kv_num_heads=2; h = Add mixed x;
         g = MatMul h gate32; u = MatMul h upper32; s = Sigmoid g; silu = Mul g s; gated = Mul silu u;
         d = MatMul gated downer32; y = Add d h; head = Transpose wide; logits = MatMul y head",
    )
}

fn tokens() -> [(&'static str, Tensor); 3] {
    let row = |numbers: [i64; 4]| Tensor::from_vec(vec![1, 4], numbers.to_vec());
    let mask = Tensor::from_vec(vec![1, 1, 1, 4], vec![0.0, 0.0, f32::MIN, 0.0]);
    [("ids", row([3, 39, 0, 7])), ("at", row([70_001, 70_002, 70_003, 70_004])), ("mask", mask)]
}

#[test]
fn a_decoder_has_no_cast_between_its_layers_and_holds_its_table_once() {
    for stored in [DType::F32, DType::F16, DType::BF16] {
        for half in HALVES {
            let plan = planned(&decoder(stored), &in_type(half));
            assert_answers(&decoder(stored), &plan, &tokens(), if half == DType::F16 { 4e-3 } else { 3e-2 });
            let found = steps(&plan.root);
            let in_fp32 = Vec::from_iter(found.split(' ').filter(|step| !step.ends_with(":16")));
            // Positions and logits are cast to FP32, and cosines and sines from it.
            assert_eq!(in_fp32, ["Cast", "Cast", "Linear", "Pointwise", "Pointwise"], "{found}");
            assert_eq!((found.matches("Cast:16").count(), plan.root.regions.len()), (2, 1), "{found}");

            let read = BTreeSet::from_iter(plan.root.values.iter().filter_map(|value| value.constant));
            let tables = read.iter().map(|id| &plan.constants[id.index()]).filter(|it| it.shape == [40, 32]);
            let [table] = Vec::from_iter(tables)[..] else { panic!("the table is not held once") };
            assert_eq!((table.dtype, matches!(table.source, Recipe::Literal { .. })), (half, stored == half));
            // No recipe passes through FP32.
            let mut matrices = plan.constants.iter().filter(|it| it.shape.ends_with(&[32]) && it.shape.len() == 2);
            assert!(matrices.all(|it| [stored, half].contains(&it.dtype)));
        }
    }
}

#[test]
fn a_large_matrix_is_cast_a_strip_at_a_time() {
    let mut program = Source::new("x:FP32[1,1000]", "y").weights("w", &[1, 1]).ops("y = MatMul x w").import().unwrap();
    let matrix = noise(&[1000, 1100], 3);
    program.literals[0] = Literal::Tensor(matrix.clone());
    let plan = compile(&program, &in_type(DType::BF16), &Gpu).unwrap();
    let prepared = Prepared::with_device(plan.into(), &Plain, Some(&mut Gpu)).unwrap();
    let (model, peak) = heap::measure_peak(|| prepared.load_in_memory(&program).unwrap());
    assert_eq!(model.device_weights(), cast(matrix.view(), DType::BF16).unwrap().view().bytes());
    // The weights themselves take 2.2 MB.
    assert!(peak < 2_500_000, "{peak}");
}

#[test]
fn the_cpu_ignores_the_option() {
    let program = decoder(DType::F32).import().unwrap();
    let plan = |options| compile(&program, &options, &CpuTarget).unwrap();
    assert_eq!(plan(in_type(DType::F16)), plan(Options::default()));
}

#[test]
fn convolutions_and_pools_follow_one_another() {
    let source = Source::new("x:FP32[1,4,6,6]", "y").weights("w", &[8, 4, 3, 3]).weights("each", &[8, 1, 1, 1]);
    let source = source.weights("head", &[8, 3]).ops(
        "c = Conv x w; r = Relu c; p = MaxPool r kernel_shape=[2,2]; d = Conv p each group=8;
         g = GlobalAveragePool d; f = Flatten g; l = MatMul f head; y = Softmax l",
    );
    let expected = "Transpose Cast:16 Conv:16 MaxPool:16 Conv:16 GlobalAveragePool:16 Linear:16 Cast Softmax";
    check(&source, &in_type(DType::F16), &[("x", noise(&[1, 4, 6, 6], 0))], expected);
}

#[test]
fn what_sixteen_bits_would_wreck_stays_in_fp32() {
    let cases = [
        // An observer, and one that only ranks.
        ("h = MatMul x w; s = MatMul h v; y = Less s 99.0", "Cast:16 Linear:16 Cast Linear Less"),
        ("h = MatMul x w; y = ArgMax h axis=1", "Cast:16 Linear:16 Cast ArgMax"),
        // Sums, squares and powers.
        (
            "h = MatMul x w; b = Mul h 900.0; q = Mul b b; m = ReduceMean q [1]; r = Sqrt m; n = Div h r; y = MatMul n v",
            "Cast:16 Linear:16 Cast Pointwise ReduceMean Pointwise Pointwise Cast:16 Linear:16 Cast",
        ),
        (
            "h = MatMul x w; l = ReduceL2 h [1]; n = Div h l; y = MatMul n v",
            "Cast:16 Linear:16 Cast ReduceL2 Pointwise Cast:16 Linear:16 Cast",
        ),
        ("h = MatMul x w; b = Mul h 9.0; y = Exp b", "Linear"),
        // Constants that do not fit, until a norm brings the numbers back.
        (
            "big = Mul w 1e6; h = MatMul x big; n = RMSNormalization h k; y = MatMul n v",
            "Linear RMSNormalization Cast:16 Linear:16 Cast",
        ),
        ("small = Mul w 1e-7; h = MatMul x small; y = MatMul h v", "Linear Linear"),
        ("small = Mul k 1e-9; h = MatMul x w; y = Add h small", "Cast:16 Linear:16 Cast"),
        // A step that the GPU has only in FP32.
        ("h = MatMul x w; s = Softsign h; y = MatMul s v", "Linear Cast:16 Linear:16 Cast"),
    ];
    for (ops, expected) in cases {
        check(&layers("", "y", ops), &in_type(DType::F16), &[x()], expected);
    }
}

#[test]
fn scores_meet_their_mask_in_fp32() {
    let source = layers("mask:FP32[n,1]", "y", "s = MatMul x w; m = Add s mask; p = Softmax m; y = MatMul p v");
    let mask = ("mask", Tensor::from_vec(vec![3, 1], vec![0.0, f32::MIN, 0.0]));
    for half in HALVES {
        let expected = "Cast:16 Linear:16 Cast Pointwise Softmax Cast:16 Linear:16 Cast";
        check(&source, &in_type(half), &[x(), mask.clone()], expected);
    }
}

#[test]
fn state_is_not_rounded_on_its_way_round() {
    let source = layers("s:FP32[n,16]", "t y", "h = MatMul x w; u = MatMul h v; t = Add u s; y = MatMul t w");
    let (options, inputs) = (in_type(DType::BF16), [x(), ("s", noise(&[3, 16], 2))]);
    check(&source, &options, &inputs, "Cast:16 Cast:16 Linear:16 Linear:16 Linear:16 Cast Cast");
    let options = Options { state: vec![("s".into(), "t".into())], ..options };
    check(&source, &options, &inputs, "Cast:16 Linear:16 Cast Linear Cast:16 Linear:16 Cast");
}

#[test]
fn a_loop_narrows_its_body_but_not_what_it_carries() {
    let body = Source::new("turn goes total", "goes next");
    let body = body.ops("h = MatMul x large; t = Tanh h; u = MatMul t back; half = Mul total 0.5; next = Sub half u");
    let source = Source::new("x:FP32[3,16]", "y")
        .weights("part", &[16, 16])
        .ops("large = Tile part [1,1024]; flipped = Transpose large; back = Mul flipped 0.001; y = Loop #2 true x");
    let source = source.block("body", body);
    let plan = planned(&source, &in_type(DType::F16));
    let body = &plan.root.steps.iter().find(|step| step.op.is("Loop")).unwrap().blocks[0];
    assert_eq!(steps(body), "Cast Cast:16 Linear:16 Linear:16 Pointwise");
    assert_answers(&source, &plan, &[x()], 4e-3);
}

#[test]
fn steps_on_the_cpu_are_in_fp32() {
    let options = Options { cpu_ops: ["Gemm".to_owned()].into(), ..in_type(DType::F16) };
    let source = layers("", "y", "h = Gemm x w; t = MatMul h v; y,at = TopK t [2]");
    // This product is too small to be worth its copies.
    check(&source, &options, &[x()], "Linear@cpu Linear@cpu TopK@cpu");

    for half in HALVES {
        let source = with_constant(Source::new(&format!("x:{half}[n,16]"), "y"), "w", half, &[16, 16], 1.0);
        let plan = check(
            &source.ops("y = Gemm x w"),
            &Options { half: None, ..options.clone() },
            &[("x", cast(x().1.view(), half).unwrap())],
            "Cast@cpu Linear@cpu Cast:16@cpu",
        );
        let product = plan.root.steps.iter().find(|step| Linear::of(&step.op).is_some()).unwrap();
        assert_eq!(plan.root.fact(product.inputs[1].unwrap()).dtype, half);
    }
}

#[test]
fn programs_in_either_type_are_fused_without_their_casts_to_fp32() {
    for half in HALVES {
        let source = Source::new(&format!("x:{half}[1,2,5,8]"), "y");
        let source =
            with_constant(with_constant(source, "k", half, &[8], 1.0), "ww", half, &[8, 8], 1.0).ops(&format!(
            "wide = Cast x to=FP32; q = Pow wide 2.0; m = ReduceMean q [-1]; e = Add m 1e-6; r = Sqrt e; i = Div 1.0 r;
             unit = Mul wide i; narrow = Cast unit to={half}; n = Mul k narrow;
             keys = Transpose n perm=[0,1,3,2]; s = MatMul n keys; s32 = Cast s to=FP32; p32 = Softmax s32;
             p = Cast p32 to={half}; a = MatMul p n; b = Attention a n n;
             flat = Reshape b [10,8]; g = Gemm flat ww k; back = Reshape g [1,2,5,8]; sum = Add back x; y = Gelu sum"
        ));
        let inputs = [("x", cast(noise(&[1, 2, 5, 8], 0).view(), half).unwrap())];
        check(&source, &Options::default(), &inputs, "RMSNormalization:16 Attention:16 Attention:16 Linear:16");
    }
}

#[test]
fn every_rank_exchanges_sixteen_bits() {
    let source = Source::new("x:FP32[n,64]", "y").weights("w", &[64, 256]).weights("v", &[256, 64]);
    let source = source.ops("h = MatMul x w; r = Relu h; s = MatMul r v; y = Add s x");
    for rank in 0..2 {
        let plan = planned(&source, &Options { rank, ranks: 2, ..in_type(DType::F16) });
        let exchanges = Vec::from_iter(plan.root.steps.iter().filter(|step| step.op.is_joint()));
        assert!(!exchanges.is_empty() && exchanges.iter().all(|it| plan.root.fact(it.outputs[0]).dtype == DType::F16));
    }
}

#[test]
fn random_networks_agree_with_their_programs() {
    let kinds = [
        "MatMul @ w",
        "MatMul @ v",
        "Add @ %",
        "Mul @ k",
        "Tanh @",
        "Gelu @",
        "Softsign @",
        "Softmax @",
        "Sin @",
        "LayerNormalization @ k k epsilon=0.1",
        "Gather @ [2,0,1]",
        "Max @ %",
        "Reshape @ [3,16]",
        "CumSum @ #0",
    ];
    let mut narrowed = 0;
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut ops = "t0 = Identity x;".to_owned();
        for node in 1..=8 {
            let kind = kinds[random.usize(..kinds.len() + 5) % kinds.len()];
            let operands =
                kind.replace('@', &format!("t{}", node - 1)).replace('%', &format!("t{}", random.usize(..node)));
            ops += &format!("t{node} = {operands};");
        }
        let source = with_constant(
            Source::new("x:FP32[3,16]", &format!("t8 t{}", random.usize(1..8))),
            "w",
            DType::F32,
            &[16, 16],
            0.3,
        );
        let source = with_constant(source, "v", DType::F32, &[16, 16], -0.2).weights("k", &[16]).ops(&ops);
        let half = HALVES[seed as usize % 2];
        let plan = planned(&source, &in_type(half));
        narrowed += usize::from(steps(&plan.root).contains("Linear:16"));
        assert!(!steps(&plan.root).contains("@cpu"));
        assert_answers(&source, &plan, &[x()], if half == DType::F16 { 1e-2 } else { 8e-2 });
    }
    assert!(narrowed > 100, "{narrowed}");
}
