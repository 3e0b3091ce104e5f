use std::io::Write;
use std::process::Stdio;

use millrace_cpu::Cpu;
use millrace_cuda::driver::Kernels;
use millrace_ir::{Axis, DType, Program, Result, Tensor, TensorSpec, step};
use millrace_ops::composite::draw_program;
use millrace_ops::fused::{PagedAttention, Span};
use millrace_ops::number::converted;
use millrace_runtime::Prepared;

use super::cases::{CASES, Case};
use super::trial::{Trial, compare};

#[test]
fn every_case_is_wholly_on_the_gpu_and_has_answers_that_can_be_told_apart() {
    let cpu = Cpu::new(1);
    for case in CASES {
        let trial = Trial::new(case, &cpu).unwrap();
        trial.plan_for_gpu().unwrap();
        assert_eq!(trial.expected.len(), case.batches.concat().len());
        for expected in trial.expected.iter().flatten() {
            let numbers = converted::<f64>(expected.view());
            assert!(numbers.iter().all(|it| it.is_finite()), "{}", case.title());
            assert!(numbers.iter().any(|it| it.abs() > 0.1), "{}", case.title());
        }
    }
}

/// A kernel that NVRTC refuses, or never finishes, would stop every start.
#[test]
fn nvrtc_compiles_the_checks() {
    if !cfg!(target_os = "linux") {
        return millrace_needs::skip("NVRTC needs Linux");
    }
    let cpu = Cpu::new(1);
    let kernels_of = |case| {
        let (plan, mut kernels) = (Trial::new(case, &cpu).unwrap().plan_for_gpu().unwrap(), Kernels::default());
        Prepared::with_device(plan.into(), &cpu, Some(&mut kernels)).unwrap();
        kernels
    };
    let (source, _) = Kernels::program(Vec::from_iter(CASES.iter().map(kernels_of)).iter());
    let Some(mut script) = millrace_needs::script("compile_kernels.py") else { return };
    let mut child = script.args(["sm_75", "sm_90"]).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let status = child.wait().unwrap();
    assert!(status.success(), "{status}");
}

#[test]
fn only_rounding_is_forgiven() {
    let agrees = |found: [f32; 2], dtype| {
        compare(&Tensor::vector(found.into()), &Tensor::vector(vec![10f32, 0.0]), dtype).is_ok()
    };
    assert!(agrees([10.0001, -0.0001], DType::F32) && agrees([10.1, 0.1], DType::BF16));
    for wrong in [[10.01, 0.0], [10.0, f32::NAN], [f32::INFINITY, 0.0], [0.0, 0.0]] {
        assert!(!agrees(wrong, DType::F32), "{wrong:?}");
    }
    assert!(compare(&Tensor::vector(vec![1000i64]), &Tensor::vector(vec![1001i64]), DType::BF16).is_err());
    assert!(compare(&Tensor::vector(vec![1f32]), &Tensor::vector(vec![1f32; 2]), DType::F32).is_err());
}

/// Gives the mean of `x` over a sequence so far, and `x`.
fn running_mean(dtype: DType) -> Result<Program> {
    let mut inputs = step::inputs()[..4].to_vec();
    let shape = Some(vec![Axis::Named(step::TOKENS.into()), Axis::Fixed(32)]);
    inputs[0] = TensorSpec { name: "x".into(), dtype, shape, default: None };
    draw_program(inputs, |trace| {
        let (depth, value_depth) = (32, 32);
        let mean = PagedAttention {
            resident: 0,
            heads: 1,
            key_heads: 1,
            depth,
            value_depth,
            scale: 0.0,
            reach: None,
            span: Span::ALL,
            has_half_cache: false,
        };
        let mean = trace.apply(mean.op(), [0, 0, 0, 1, 2, 3].map(|index| trace.optional(index)))?;
        Ok(vec![("mean", mean), ("copy", trace.operand(0)?)])
    })
}

#[test]
fn each_place_in_a_batch_keeps_its_cache() {
    static CASE: Case = Case::new("a cache", DType::F32, running_mean, &[&[20, 3], &[1, 1]]);
    let expected = Trial::new(&CASE, &Cpu::new(1)).unwrap().expected;
    for (place, tokens) in [(0, 21.0), (1, 4.0)] {
        let firsts = [place, place + 2].into_iter().flat_map(|at| expected[at][1].data::<f32>().iter().step_by(32));
        assert!((expected[place + 2][0].data::<f32>()[0] - firsts.sum::<f32>() / tokens).abs() < 1e-5);
    }
}
