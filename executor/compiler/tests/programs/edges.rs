//! Loops of no turns, sizes that come out as 0 or 1, and queries with no key.

use millrace_ir::{ErrorKind, Tensor};
use millrace_testing::{Source, difference, noise, run};

/// The shape of `y`, which optimising must not change.
#[track_caller]
fn shape_of_y(source: &Source, inputs: &[(&str, Tensor)]) -> Vec<usize> {
    source.check(inputs);
    run(&source.load(), inputs, &["y"]).unwrap()[0].shape().to_vec()
}

/// A loop that carries `x` as `h`, and stacks `row`.
fn looping(body: Source) -> Source {
    Source::new("turns:INT64[] x:FP32[a,b]", "y")
        .weights("w", &[3, 5])
        .ops("last,y = Loop turns true x")
        .block("body", body)
}

fn turn(ops: &str) -> Source {
    Source::new("turn going h", "going h row").ops(ops)
}

fn loop_inputs(turns: i64) -> [(&'static str, Tensor); 2] {
    [("turns", Tensor::scalar(turns)), ("x", noise(&[2, 3], 0))]
}

#[test]
fn a_loop_of_no_turns_stacks_rows_of_the_shape_that_a_turn_gives() {
    let inner = || Source::new("step on g", "on next next").ops("next = Neg g");
    let branch = |ops| Source::new("", "picked").ops(ops);
    let bodies = [
        turn("row = Neg h"),
        turn("row = Concat h x axis=1"),
        turn("m = MatMul h w; row = Relu m"),
        turn("row = Gather x turn"),
        turn("row = Reshape h [-1]"),
        turn("sizes = Shape h; twice = Mul sizes [2]; row = ConstantOfShape twice"),
        turn("row,trail = Loop turn true h").block("body", inner()),
        turn("end,row = Loop #4 true h").block("body", inner()),
        turn("row = Scan h num_scan_inputs=1 scan_output_axes=[1]").block("body", Source::new("line", "line")),
        turn("size = Size h; few = Less size #4; row = If few")
            .block("then_branch", branch("picked = Neg h"))
            .block("else_branch", branch("picked = Reshape h [-1]")),
    ];
    for source in bodies.map(looping) {
        let mut expected = shape_of_y(&source, &loop_inputs(1));
        expected[0] = 0;
        for turns in [0, -1] {
            assert_eq!(shape_of_y(&source, &loop_inputs(turns)), expected, "{}", source.0["ops"]);
        }
    }
}

#[test]
fn a_size_that_only_a_turn_could_tell_is_0() {
    let body = turn("counted = Range #0 turn #1; row = Unsqueeze counted [0]");
    assert_eq!(shape_of_y(&looping(body), &loop_inputs(0)), [0, 1, 0]);
}

#[test]
fn a_scan_of_no_turns_follows_its_axes() {
    let body = Source::new("sum row", "next both").ops("next = Add sum row; both = Concat next row axis=0");
    let source = Source::new("h:FP32[k] x:FP32[k,t]", "y width")
        .ops("last,y = Scan h x num_scan_inputs=1 scan_input_axes=[1] scan_output_axes=[-1]")
        .block("body", body)
        .ops("width = Shape y");
    assert_eq!(shape_of_y(&source, &[("h", noise(&[3], 0)), ("x", noise(&[3, 0], 0))]), [6, 0]);
}

#[test]
fn a_map_over_no_elements_gives_none() {
    let source = Source::new("x:FP32[n,3]", "count")
        .ops("rows = SplitToSequence x; mapped = SequenceMap rows")
        .block("body", Source::new("row", "negated").ops("negated = Neg row"))
        .ops("count = SequenceLength mapped");
    assert_eq!(run(&source.load(), &[("x", noise(&[0, 3], 0))], &[]), Ok(vec![Tensor::scalar(0i64)]));
}

#[test]
fn fused_attention_zeroes_a_query_with_no_key_and_keeps_other_nan() {
    let q = Tensor::from_vec(vec![1, 1, 4, 1], vec![f32::NAN, 0.0, 0.0, f32::NAN]);
    let inputs = [("q", q), ("k", Tensor::from_vec(vec![1, 1, 2, 1], vec![2f32, 4.0]))];
    for sizes in ["q:FP32[1,1,4,1] k:FP32[1,1,2,1]", "q:FP32[n,1,s,1] k:FP32[n,1,t,1]"] {
        let source = Source::new(sizes, "y").ops("y = Attention q k k left_window_size=0");
        let steps = source.check(&inputs);
        assert!(!steps.iter().any(|step| step == "Softmax" || step == "ReduceMax"), "{steps:?}");
        let expected = Tensor::from_vec(vec![1, 1, 4, 1], vec![f32::NAN, 4.0, 0.0, 0.0]);
        assert_eq!(difference(&run(&source.load(), &inputs, &[]).unwrap(), &[expected]), None);
    }
}

const SIZES: &str = "a = Shape x end=1; b = Shape x start=1 end=2; c = Shape x start=2; \
                     ab = Mul a b; bc = Mul b c; less = Sub b [1]; half = Div b [2]; twice = Mul a [2]";

/// Checks `y` and its shape against the oracle wherever that succeeds, with each size of `x` from 0 to 2.
fn check_small_sizes(ops: &str) {
    let source = Source::new("x:FP32[a,b,c]", "y sizes").ops(SIZES).ops(ops).ops("sizes = Shape y");
    let (model, oracle) = (source.load(), source.oracle().unwrap());
    let mut compared = 0;
    for code in 0..27 {
        let inputs = [("x", noise(&[code / 9, code / 3 % 3, code % 3], 0))];
        let Ok(expected) = run(&oracle, &inputs, &[]) else { continue };
        let fault = run(&model, &inputs, &[]).map(|actual| difference(&actual, &expected));
        assert_eq!(fault, Ok(None), "{ops} on {:?}", inputs[0].1.shape());
        compared += 1;
    }
    assert!(compared > 0, "{ops} runs on no size");
}

#[test]
fn a_computed_0_copies_its_axis_unless_zeros_are_allowed() {
    let source = Source::new("x:FP32[a,b]", "y")
        .ops("b = Shape x start=1; to = Concat b b axis=0; r = Reshape x to; y = Shape r");
    assert_eq!(run(&source.load(), &[("x", noise(&[2, 0], 0))], &[]), Ok(vec![Tensor::vector(vec![2i64, 0])]));

    check_small_sizes("to = Concat b b c axis=0; r = Reshape x to; t = Transpose r perm=[0,2,1]; y = MatMul t r");

    let sizes = ["a", "b", "c", "ab", "bc", "less", "half", "twice", "[0]", "[-1]"];
    for (index, first) in sizes.iter().enumerate() {
        for second in sizes.iter().filter(|&size| size != first || index < 9) {
            for rest in ["", "c", "[-1]"].iter().filter(|&rest| *rest != "[-1]" || ![first, second].contains(&rest)) {
                check_small_sizes(&format!("to = Concat {first} {second} {rest} axis=0; y = Reshape x to"));
            }
        }
        check_small_sizes(&format!("to = Concat {first} b c axis=0; y = Reshape x to allowzero=1"));
    }
}

#[test]
fn other_computed_sizes_hold_at_0_and_1() {
    for size in ["a", "b", "ab", "less", "half"] {
        let programs = [
            "y = Slice x [0] $ [1]",
            "y = Slice x $ [99] [1]",
            "back = Neg $; y = Slice x back [99] [2]",
            "back = Neg $; y = Slice x [0] back [2]",
            "y = Slice x $ [-99] [2] [-1]",
            "y = Slice x [-1] $ [2] [-2]",
            "y = Expand x $",
            "to = Concat $ [1,1] axis=0; y = Expand x to",
            "to = Concat [1] $ [1] axis=0; y = Tile x to",
            "to = Concat [0,0] $ [0,0,0] axis=0; y = Pad x to",
            "end = Squeeze $ [0]; y = Range #1 end #2",
            "end = Squeeze $ [0]; y = Range end #0 #-1",
            "z = ConstantOfShape $; y = Add x z",
            "part = Slice x [0] $ [2]; y = Add x part",
            "part = Slice x [0] $ [2]; y = Squeeze part",
            "rest = Sub c $; parts = Concat $ rest axis=0; first,y = Split x parts axis=2",
            "y,at = TopK x $",
        ];
        programs.iter().for_each(|ops| check_small_sizes(&ops.replace('$', size)));
    }
}

#[test]
fn axes_that_are_regrouped_for_a_product_keep_their_sizes_or_refuse_the_request() {
    let source = Source::new("x:FP32[n,length,4]", "y sizes").weights("w", &[4, 4]).ops(
        "outer = Shape x end=2; rows = Reshape x [-1,4]; h = MatMul rows w; to = Concat outer [-1] axis=0; \
         parted = Reshape h to; t = Transpose parted perm=[0,2,1]; y = MatMul parted t; sizes = Shape parted",
    );
    for shape in [[2, 3, 4], [1, 1, 4]] {
        source.check(&[("x", noise(&shape, 0))]);
    }
    let model = source.load();
    assert_eq!(format!("{:?}", model.plan().outputs[0].shape).matches("length").count(), 2);
    let error = run(&model, &[("x", noise(&[2, 0, 4], 0))], &[]).unwrap_err();
    assert!(error.kind == ErrorKind::ExecutionFailed && error.message.contains("would copy 4"), "{error}");
}
