//! The executor's rules, as docs/architecture.md states them.

use millrace_ir::{ErrorKind, Tensor};
use millrace_testing::{Counting, Source, difference, floats, noise, run};

// E8
#[test]
fn fetching_the_kth_result_of_a_chain_runs_k_operators() {
    let backend = Counting::default();
    let source = Source::new("x:FP32[n]", "a b c d").ops("a = Neg x; b = Exp a; c = Tanh b; d = Sqrt c");
    let model = source.try_load(&backend).unwrap();
    for (count, output) in (1..).zip(["a", "b", "c", "d"]) {
        run(&model, &[("x", floats(&[1.0]))], &[output]).unwrap();
        assert_eq!(backend.take_launches(), count);
    }
}

// E8
#[test]
fn one_head_of_a_fork_runs_without_the_other() {
    let backend = Counting::default();
    let source = Source::new("x:FP32[n,4]", "left right").weights("scale", &[4]);
    let model =
        source.ops("y,mean = LayerNormalization x scale; left = Exp y; right = Neg mean").try_load(&backend).unwrap();
    for (outputs, count) in [(&["left"][..], 2), (&["right"], 2), (&["right", "left"], 3)] {
        run(&model, &[("x", noise(&[2, 4], 0))], outputs).unwrap();
        assert_eq!(backend.take_launches(), count);
    }
}

// E8, E13
#[test]
fn a_pruned_node_cannot_fail_and_a_failing_one_is_named() {
    let model = Source::new("x:FP32[3] at:INT64[1]", "all pick").ops("all = Neg x; pick = Gather x at").load();
    let inputs = |at: i64| [("x", floats(&[1.0, 2.0, 3.0])), ("at", Tensor::vector(vec![at]))];
    assert_eq!(run(&model, &inputs(7), &["all"]), Ok(vec![floats(&[-1.0, -2.0, -3.0])]));
    let error = run(&model, &inputs(7), &["pick"]).unwrap_err();
    assert_eq!(error.kind, ErrorKind::ExecutionFailed);
    assert!(error.message.starts_with("node 'pick' (Gather)") && error.message.contains('7'), "{error}");
    assert_eq!(run(&model, &inputs(1), &["pick"]), Ok(vec![floats(&[2.0])]));
}

// E1, E4, E5, E12
#[test]
fn concurrent_runs_share_weights_and_nothing_else() {
    let backend = Counting::default();
    let source = Source::new("x:FP32[n,24]", "y").weights("w", &[24, 24]).ops("y = MatMul x w");
    let (model, oracle) = (&source.try_load(&backend).unwrap(), &source.oracle().unwrap());
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                for seed in (thread..100).step_by(8) {
                    let inputs = [("x", noise(&[1 + seed % 5, 24], seed as u64))];
                    assert_eq!(
                        difference(&run(model, &inputs, &[]).unwrap(), &run(oracle, &inputs, &[]).unwrap()),
                        None
                    );
                }
            });
        }
    });
    assert_eq!((backend.prepared(), backend.take_launches()), (1, 100));
}

#[test]
fn feeds_are_checked_before_anything_runs() {
    let model = Source::new("a:FP32[n,2] b:FP32[n,2]", "y").ops("y = Add a b").load();
    let good = || ("a", noise(&[3, 2], 0));
    let cases = [
        (vec![good()], "input 'b' (FP32 [n, 2]) is missing"),
        (vec![good(), good()], "given twice"),
        (vec![good(), ("c", noise(&[3, 2], 0))], "no input 'c'"),
        (vec![good(), ("b", noise(&[3], 0))], "has shape [3], but the model takes [n, 2]"),
        (vec![good(), ("b", noise(&[1, 2], 0))], "'n' is 3 in input 'a'"),
        (vec![good(), ("b", Tensor::from_vec(vec![3, 2], vec![0i32; 6]))], "is INT32, but the model takes FP32"),
    ];
    for (inputs, words) in cases {
        let error = run(&model, &inputs, &[]).unwrap_err();
        assert!(error.kind == ErrorKind::InvalidRequest && error.message.contains(words), "{error}");
    }
}

#[test]
fn a_size_comes_from_whichever_input_was_sent() {
    let model = Source::new("a:FP32[n] b:FP32[n]", "first second").ops("first = Shape a; second = Shape b").load();
    for (input, output) in [("a", "first"), ("b", "second")] {
        assert_eq!(run(&model, &[(input, noise(&[5], 0))], &[output]), Ok(vec![Tensor::vector(vec![5i64])]));
    }
    assert!(run(&model, &[("a", noise(&[5], 0))], &["second"]).unwrap_err().message.contains("'b'"));
}

#[test]
fn malformed_graphs_are_refused_at_upload() {
    let cases = [
        ("z = Add x y; y = Relu z", "cycle"),
        ("y = Add x ghost", "ghost"),
        ("y = Relu x; y = Neg x", "'y'"),
        ("y = Relu x alpha=1", "node 'y' (Relu): Relu has no attribute 'alpha'"),
        ("y = Add x #1", "node 'y' (Add)"),
        ("y = Reshape x [3]", "node 'y' (Reshape)"),
    ];
    for (ops, words) in cases {
        let error = Source::new("x:FP32[2]", "y").ops(ops).oracle().err().expect(ops);
        assert!(error.kind == ErrorKind::InvalidProgram && error.message.contains(words), "{error}");
    }
}

#[test]
fn shapes_may_depend_on_data() {
    let ops = "keep = Greater x 0; at = NonZero keep; flat = Reshape at [-1]; kept = Gather x flat; y = Sqrt kept;
        size = Shape y; twice = Mul size [2]; zeros = ConstantOfShape twice";
    let model = Source::new("x:FP32[n]", "y zeros").ops(ops).load();
    assert_eq!(run(&model, &[("x", floats(&[4.0, -1.0, 9.0]))], &[]), Ok(vec![floats(&[2.0, 3.0]), floats(&[0.0; 4])]));
    assert_eq!(run(&model, &[("x", floats(&[-4.0, -1.0, 0.0]))], &[]), Ok(vec![floats(&[]), floats(&[])]));
}

#[test]
fn a_computed_zero_in_a_reshape_is_never_misread() {
    // Without `allowzero`, a 0 copies the operand's size, so this result is [4, 6] when `like` is empty.
    let ops = "size = Shape like; target = Concat size [-1] axis=0; y = Reshape x target; shape = Shape y";
    let model = Source::new("x:FP32[4,6] like:FP32[n]", "shape").ops(ops).load();
    let shape_for = |size| run(&model, &[("x", noise(&[4, 6], 0)), ("like", noise(&[size], 0))], &[]);
    assert_eq!(shape_for(2), Ok(vec![Tensor::vector(vec![2i64, 12])]));
    assert_eq!(shape_for(0), Ok(vec![Tensor::vector(vec![4i64, 6])]));
}
