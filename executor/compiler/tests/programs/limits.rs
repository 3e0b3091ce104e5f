//! Programs that are deep or ask for much.

use millrace_compiler::{Options, compile};
use millrace_cpu::CpuTarget;
use millrace_ir::{ErrorKind, Plan, heap};
use millrace_testing::{Source, explained, floats, run};

#[test]
fn a_long_chain_needs_no_deep_stack() {
    const NODES: usize = 20_000;
    let ops: String =
        (0..NODES).map(|index| format!("h{} = {} h{index};", index + 1, ["Neg", "Neg", "Sign"][index % 3])).collect();
    let source = Source::new("h0:FP32[n]", &format!("h{NODES}")).ops(&ops);
    let compile_and_run = move || run(&source.load(), &[("h0", floats(&[-3.0, 2.0]))], &[]);
    let answer = std::thread::Builder::new().stack_size(256 << 10).spawn(compile_and_run).unwrap().join().unwrap();
    assert_eq!(answer, Ok(vec![floats(&[-1.0, 1.0])]));
}

#[test]
fn a_vast_constant_is_left_to_the_request_and_its_memory_limit() {
    let model = Source::new("x:FP32[1]", "y").ops("zeros = ConstantOfShape [1048576,1048576]; y = Add x zeros").load();
    assert!(explained(&model).weights_bytes < 1024);
    assert_eq!(run(&model, &[("x", floats(&[1.0]))], &[]).unwrap_err().kind, ErrorKind::TooLarge);
}

#[test]
fn a_plan_holds_recipes_for_large_constants_and_notices_damage() {
    let source =
        Source::new("x:FP32[n,128]", "y").weights("w", &[128, 128]).ops("scaled = Mul w 2; y = MatMul x scaled");
    let mut bytes = source.load().plan().to_bytes();
    assert!(bytes.len() < 1024);
    assert_eq!(source.load().plan().to_bytes(), bytes);
    bytes[100] ^= 1;
    assert!(Plan::from_bytes(&bytes).is_err());
}

#[test]
#[cfg(debug_assertions)]
fn compiling_holds_no_copies_of_many_small_matrices() {
    const LAYERS: usize = 32;
    let layer = |source: Source, at: usize| {
        let ops = format!("scaled{at} = Mul w{at} 2; h{} = MatMul h{at} scaled{at}", at + 1);
        source.weights(&format!("w{at}"), &[256, 256]).ops(&ops)
    };
    let program = (0..LAYERS).fold(Source::new("h0:FP32[n,256]", &format!("h{LAYERS}")), layer).import().unwrap();
    let (plan, peak) = heap::measure_peak(|| compile(&program, &Options::default(), &CpuTarget));
    assert!(plan.is_ok() && peak < LAYERS * 256 * 256, "{peak}");
}

#[test]
fn large_values_that_are_sized_late_reuse_their_memory() {
    // Each is 8 MiB, so the twelve of them would be far over the limit.
    let chain: String = (0..12).map(|index| format!("v{} = Slice v{index} [1] [9999999] [1];", index + 1)).collect();
    let source = Source::new("x:FP32[2,1] size:INT64[2]", "y")
        .ops(&format!("e = Expand x size; v0 = Neg e; {chain} y = ReduceMax v12"));
    source.check(&[
        ("x", millrace_testing::noise(&[2, 1], 1)),
        ("size", millrace_ir::Tensor::vector(vec![2, 1i64 << 20])),
    ]);
}
