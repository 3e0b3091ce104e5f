//! `If`, `Loop` and `Scan`.

use std::time::{Duration, Instant};

use millrace_ir::{ErrorKind, Tensor};
use millrace_runtime::Control;
use millrace_testing::{Counting, Source, explained, floats, noise, request, run, run_batch};

/// Adds `step` on even turns, and on odd ones the element of `table` at `at`. Only the inner branches read those.
fn nest() -> Source {
    let odd = Source::new("", "picked").ops("picked = Gather table at");
    let even = Source::new("", "step");
    let body = Source::new("turn going sum", "going next next")
        .ops("rest = Mod turn #2; odd = Cast rest to=BOOL; more = If odd");
    let body = body.block("then_branch", odd).block("else_branch", even).ops("next = Add sum more");
    let root = Source::new("turns:INT64[] at:INT64[1] x:FP32[1] table:FP32[2]", "total trail");
    root.ops("step = Neg x; total,trail = Loop turns true x").block("body", body)
}

fn nest_inputs(turns: i64, at: i64) -> [(&'static str, Tensor); 4] {
    [
        ("turns", Tensor::scalar(turns)),
        ("at", Tensor::vector(vec![at])),
        ("x", floats(&[1.0])),
        ("table", floats(&[10.0, 20.0])),
    ]
}

// E3, E8, E10
#[test]
fn an_inner_branch_reads_root_values_and_runs_only_when_taken() {
    let model = nest().load();
    let trail = Tensor::from_vec(vec![3, 1], vec![0f32, 20.0, 19.0]);
    assert_eq!(run(&model, &nest_inputs(3, 1), &[]), Ok(vec![floats(&[19.0]), trail]));
    assert_eq!(run(&model, &nest_inputs(1, 99), &["total"]), Ok(vec![floats(&[0.0])]));
    assert_eq!(run(&model, &nest_inputs(0, 99), &["total"]), Ok(vec![floats(&[1.0])]));
}

// E13
#[test]
fn an_error_names_the_blocks_around_its_node() {
    let message = run(&nest().load(), &nest_inputs(2, 99), &[]).unwrap_err().message;
    assert!(
        message.starts_with("node 'total' (Loop): turn 1: node 'more' (If): then_branch: node 'picked' (Gather)"),
        "{message}"
    );
}

// E13
#[test]
fn an_endless_loop_meets_its_deadline_or_the_memory_limit() {
    let idle = Source::new("turn going sum", "going sum");
    let model = Source::new("x:FP32[1]", "y").ops("y = Loop _ _ x").block("body", idle).load();
    let mut endless = request(&model, &[("x", floats(&[1.0]))], &[]).unwrap();
    endless.control = Control::new(Some(Instant::now() + Duration::from_millis(20)));
    assert_eq!(run_batch(&model, &[endless]).remove(0).unwrap_err().kind, ErrorKind::DeadlineExceeded);

    let hoarding = Source::new("turn going sum", "going sum sum");
    let model = Source::new("x:FP32[n]", "all").ops("y,all = Loop _ _ x").block("body", hoarding).load();
    assert_eq!(run(&model, &[("x", noise(&[1 << 16], 0))], &[]).unwrap_err().kind, ErrorKind::TooLarge);
}

#[test]
fn a_loop_stops_on_its_condition_and_may_grow_what_it_carries() {
    let body = Source::new("turn going seen", "again more")
        .ops("more = Concat seen x axis=0; size = Size more; again = Less size #5");
    let model = Source::new("x:FP32[n]", "y").ops("y = Loop _ true x").block("body", body).load();
    assert_eq!(run(&model, &[("x", floats(&[1.0, 2.0]))], &[]), Ok(vec![floats(&[1.0, 2.0, 1.0, 2.0, 1.0, 2.0])]));
}

#[test]
fn a_carried_value_has_a_rank_after_its_loop_only_if_no_turn_can_change_it() {
    // `late` takes the rank that `deep` had a turn before, so it changes only from the second turn on.
    let body = Source::new("turn going deep late same", "going deeper deep again")
        .ops("deeper = Unsqueeze deep [0]; again = Concat same same axis=0");
    let source =
        Source::new("x:FP32[n] turns:INT64[]", "a b c").ops("a,b,c = Loop turns true x x x").block("body", body);
    for turns in 0..3i64 {
        source.check(&[("x", floats(&[1.0, 2.0])), ("turns", Tensor::scalar(turns))]);
    }
    let model = source.load();
    let root = &model.plan().root;
    assert_eq!(Vec::from_iter(root.outputs.iter().map(|&it| root.fact(it).rank())), [None, None, Some(1)]);
}

#[test]
fn weights_that_a_body_reads_are_packed_and_fused_there() {
    let body = Source::new("turn going h", "going next").ops("m = MatMul h turned; next = Tanh m");
    let source = Source::new("x:FP32[n,20]", "y")
        .weights("w", &[20, 20])
        .ops("turned = Transpose w; y = Loop #5 true x")
        .block("body", body);
    let (inputs, backend) = ([("x", noise(&[3, 20], 0))], Counting::default());
    assert_eq!(source.check(&inputs), ["Loop"]);
    run(&source.try_load(&backend).unwrap(), &inputs, &[]).unwrap();
    assert_eq!(backend.take_launches(), 5);
}

#[test]
fn a_scan_follows_its_axes_and_directions() {
    let body = Source::new("sum column", "next next").ops("next = Add sum column");
    let ops = "total,sums = Scan start x num_scan_inputs=1 scan_input_axes=[-1] scan_input_directions=[1] scan_output_axes=[1] scan_output_directions=[1]";
    let model = Source::new("start:FP32[2] x:FP32[2,t]", "total sums").ops(ops).block("body", body).load();
    let matrix = |columns, elements: &[f32]| Tensor::from_vec(vec![2, columns], elements.to_vec());
    let scan = |x| run(&model, &[("start", floats(&[0.0, 100.0])), ("x", x)], &[]).unwrap();
    assert_eq!(
        scan(matrix(3, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])),
        [floats(&[6.0, 115.0]), matrix(3, &[6.0, 5.0, 3.0, 115.0, 111.0, 106.0])]
    );
    assert_eq!(scan(matrix(0, &[])), [floats(&[0.0, 100.0]), matrix(0, &[])]);
}

#[test]
fn a_branch_that_cannot_fit_fails_only_when_taken() {
    let branches = |source: Source| {
        let misfit = Source::new("", "bad").ops("bad = Squeeze x [1]");
        source.block("then_branch", misfit).block("else_branch", Source::new("", "good").ops("good = Neg x"))
    };
    let x = ("x", noise(&[2, 3], 0));
    let model = branches(Source::new("x:FP32[n,3] flag:BOOL[]", "y").ops("y = If flag")).load();
    assert!(run(&model, &[x.clone(), ("flag", Tensor::from_bools(vec![], [false]))], &[]).is_ok());
    let error = run(&model, &[x.clone(), ("flag", Tensor::from_bools(vec![], [true]))], &[]).unwrap_err();
    assert!(error.kind == ErrorKind::ExecutionFailed && error.message.contains("'bad'"), "{error}");

    let decided =
        branches(Source::new("x:FP32[n,3]", "y").ops("width = Shape x start=1; flag = Equal width [1]; y = If flag"));
    assert_eq!(decided.check(&[x]), ["Neg"]);
    assert_eq!(explained(&decided.load()).steps[0].nodes, ["good"]);
}

#[test]
fn blocks_that_disagree_with_their_owner_are_refused() {
    let cast = || Source::new("", "whole").ops("whole = Cast x to=INT64");
    let root = || Source::new("x:FP32[2] flag:BOOL[]", "y");
    let cases = [
        (
            root().ops("y = If flag").block("then_branch", cast()).block("else_branch", Source::new("", "x")),
            "else_branch gives",
        ),
        (root().ops("y = If x").block("then_branch", cast()).block("else_branch", cast()), "must be BOOL"),
        (
            root().ops("y = Loop #1 flag x").block("body", Source::new("turn going h", "going turn")),
            "carries it on as INT64",
        ),
        (root().ops("y = Loop #1 flag x").block("body", Source::new("turn going h", "h h")), "the condition"),
    ];
    for (source, words) in cases {
        let error = source.oracle().err().expect(words);
        assert!(error.kind == ErrorKind::InvalidProgram && error.message.contains(words), "{error}");
    }
}
