//! Steps that read only constants, at sizes above the compiler's real thresholds.

use millrace_ir::{ErrorKind, Tensor};
use millrace_testing::{Source, difference, explained, floats, noise, request, run, run_batch};

/// `table` is [600, 512], which is more than 1 MiB, and holds `(512 * row + column) / 2¹⁸`.
fn with_table(inputs: &str, outputs: &str) -> Source {
    Source::new(inputs, outputs).ops("all = Range 0 1.171875 3.814697265625e-6; table = Reshape all [600,512]")
}

/// Checks each request of a batch against plain evaluation, and gives the steps that are left for requests to run.
#[track_caller]
fn steps_in_a_batch(source: &Source, shapes: &[&[usize]]) -> Vec<String> {
    let (model, oracle) = (source.load(), source.oracle().unwrap());
    let inputs: Vec<_> = (0..).zip(shapes).map(|(seed, shape)| [("x", noise(shape, seed))]).collect();
    // The oracle folds nothing, so its batch is the one whose steps read only constants.
    for batched in [&model, &oracle] {
        let requests: Vec<_> = inputs.iter().map(|inputs| request(batched, inputs, &[]).unwrap()).collect();
        for (answer, inputs) in run_batch(batched, &requests).into_iter().zip(&inputs) {
            assert_eq!(difference(&answer.unwrap(), &run(&oracle, inputs, &[]).unwrap()), None);
        }
    }
    explained(&model).steps.into_iter().map(|step| step.op).collect()
}

#[test]
fn they_run_at_load_and_every_request_of_a_batch_gets_their_results() {
    let cases = [
        ("c = Softmax table; y = MatMul c x", "FP32[n,512,2]", &[1, 512, 2][..], "MatMul"),
        ("c = ReduceMax table [0] keepdims=0; y = Add x c", "FP32[n,512]", &[2, 512], "Add"),
        (
            "q = Slice table [0] [1] [1]; t = Transpose q; c = MatMul t table; y = Mul x c",
            "FP32[n,512]",
            &[1, 512],
            "Mul",
        ),
        ("n = Neg table; c = Gather n [5,599]; y = Sub x c", "FP32[2,512]", &[2, 512], "Sub"),
        ("c,i = TopK table [2]; y = MatMul x c", "FP32[n,600]", &[3, 600], "MatMul"),
        ("b = Less table 1e-5; i = NonZero b; c = Cast i to=FP32; y = Add x c", "FP32[n,1,3]", &[2, 1, 3], "Add"),
    ];
    for (ops, declared, shape, left) in cases {
        let source = with_table(&format!("x:{declared}"), "y").ops(ops);
        assert_eq!(steps_in_a_batch(&source, &[shape; 3]), [left], "{ops}");
    }
}

#[test]
fn the_largest_of_each_row_is_the_last() {
    let model = with_table("x:FP32[1]", "y").ops("c = ReduceMax table [1] keepdims=0; y = Add x c").load();
    let requests = [0.0, 1.0].map(|x| request(&model, &[("x", floats(&[x]))], &[]).unwrap());
    for (x, answer) in [0.0, 1.0].into_iter().zip(run_batch(&model, &requests)) {
        let expected = (0..600).map(|row| x + (512 * row + 511) as f32 / 262_144.0);
        assert_eq!(answer, Ok(vec![Tensor::vector(expected.collect())]));
    }
}

#[test]
fn rows_are_selected_from_a_product_of_constants() {
    for selection in ["Slice m [1] [3] [0]", "Gather m #3"] {
        let ops = format!("m = MatMul rows table; s = {selection}; y = Add x s");
        let source = with_table("x:FP32[2,512]", "y").weights("rows", &[8, 600]).ops(&ops);
        assert_eq!(steps_in_a_batch(&source, &[&[2, 512], &[2, 512]]), ["Add"]);
    }
}

#[test]
fn one_that_fails_fails_only_the_requests_that_need_it() {
    let model = with_table("x:FP32[1]", "y bad").ops("y = Neg x; bad = Gather table [0,600]").load();
    assert_eq!(run(&model, &[("x", floats(&[2.0]))], &["y"]), Ok(vec![floats(&[-2.0])]));
    assert_eq!(run(&model, &[], &["bad"]).unwrap_err().kind, ErrorKind::ExecutionFailed);
}

#[test]
fn one_that_would_take_too_long_is_left_to_the_request_and_its_deadline() {
    let source = Source::new("x:FP32[1]", "y").ops("c = ConstantOfShape [2500,2500]; m = MatMul c c; y = Add x m");
    let steps = explained(&source.load()).steps;
    assert!(steps[0].op == "MatMul" && !steps[0].merged);
}

#[test]
fn one_with_many_results_runs_once_for_all_of_them() {
    let parts: Vec<_> = (0..4096).map(|part| format!("p{part}")).collect();
    let split = format!("all = Range 0.0 4194304.0 1.0; {} = Split all num_outputs=4096", parts.join(","));
    let model = Source::new("x:FP32[1]", &format!("y {}", parts.join(" "))).ops(&split).ops("y = Neg x").load();
    assert_eq!(explained(&model).steps.len(), 1);
    let counting = |part: usize| Tensor::vector((1024 * part..1024 * (part + 1)).map(|it| it as f32).collect());
    assert_eq!(run(&model, &[], &["p0", "p1", "p4095"]), Ok([0, 1, 4095].map(counting).into()));
}

#[test]
fn a_sum_of_too_many_broadcast_operands_is_left_to_the_request() {
    let ops = format!("c = ConstantOfShape [8000000]; one = Neg -1.0; s = Sum c{}; y = Add x s", " one".repeat(5000));
    assert_eq!(explained(&Source::new("x:FP32[1]", "y").ops(&ops).load()).steps[0].op, "Sum");
}

#[test]
fn thousands_of_tiny_ones_do_not_use_up_the_arithmetic() {
    let chain: String = (0..6000).map(|link| format!("m{} = Max m{link} 1.0;", link + 1)).collect();
    let model = Source::new("x:FP32[1]", "m6000 y").ops(&format!("m0 = Neg -2.0; {chain} y = Neg x")).load();
    assert_eq!(model.plan().root.steps.len(), 1);
    assert_eq!(run(&model, &[], &["m6000"]), Ok(vec![Tensor::scalar(2f32)]));
}
