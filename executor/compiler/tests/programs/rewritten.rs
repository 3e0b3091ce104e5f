//! What import rewrites, run from end to end: sequences, optionals, and old or composite operators.

use millrace_ir::{ErrorKind, Tensor};
use millrace_testing::{MEMORY_LIMIT, Source, difference, floats, noise, run};
use serde_json::json;

fn shaped(shape: &[usize], elements: &[f32]) -> Tensor {
    Tensor::from_vec(shape.to_vec(), elements.to_vec())
}

fn truth(holds: bool) -> Tensor {
    Tensor::from_bools(Vec::new(), [holds])
}

/// Both with and without optimisation.
#[track_caller]
fn assert_gives(source: &Source, inputs: &[(&str, Tensor)], expected: &[Tensor]) {
    for model in [source.load(), source.oracle().unwrap()] {
        assert_eq!(difference(&run(&model, inputs, &[]).unwrap(), expected), None);
    }
}

#[track_caller]
fn assert_fails(source: &Source, inputs: &[(&str, Tensor)], words: &str) {
    let message = run(&source.load(), inputs, &[]).unwrap_err().message;
    assert!(message.contains(words), "{message}");
}

/// Appends `x` times the turn's number, on every turn.
fn appending() -> Source {
    let body = Source::new("turn going list", "going longer")
        .ops("factor = Cast turn to=FP32; item = Mul x factor; longer = SequenceInsert list item");
    Source::new("turns:INT64[] x:FP32[n]", "count last all")
        .ops("none = SequenceEmpty; list = Loop turns _ none")
        .block("body", body)
        .ops("count = SequenceLength list; last = SequenceAt list #-1; all = ConcatFromSequence list axis=0 new_axis=1")
}

#[test]
fn a_loop_carries_a_sequence() {
    let inputs = |turns: i64| [("turns", Tensor::scalar(turns)), ("x", floats(&[1.0]))];
    let all = Tensor::from_vec(vec![600, 1], (0..600u16).map(f32::from).collect());
    assert_gives(&appending(), &inputs(600), &[Tensor::scalar(600i64), floats(&[599.0]), all]);
    assert_fails(&appending(), &inputs(0), "sequence");
}

#[test]
fn an_endless_sequence_meets_the_memory_limit() {
    let inputs = [("turns", Tensor::scalar(i64::MAX)), ("x", floats(&vec![0.0; MEMORY_LIMIT / 64]))];
    assert_eq!(run(&appending().load(), &inputs, &["count"]).unwrap_err().kind, ErrorKind::TooLarge);
}

#[test]
fn a_sequence_that_is_only_picked_from_is_never_made() {
    let source = Source::new("x:FP32[n,6]", "y").ops(
        "parts = SplitToSequence x #4 axis=1; a = SequenceAt parts #0; b = SequenceAt parts #-1;
         pair = SequenceConstruct b a; y = ConcatFromSequence pair axis=1",
    );
    let inputs = [("x", shaped(&[1, 6], &[0., 1., 2., 3., 4., 5.]))];
    assert_gives(&source, &inputs, &[shaped(&[1, 6], &[4., 5., 0., 1., 2., 3.])]);
    assert_eq!(source.check(&inputs), ["SplitPart", "SplitPart", "Concat"]);
}

#[test]
fn a_map_takes_sequences_tensors_and_captures() {
    let body = Source::new("item other shift", "sum size")
        .ops("first = SequenceAt right #0; sum = Sum item other shift first; size = Size item");
    let source = Source::new("x:FP32[n] y:FP32[m] sizes:INT64[k]", "sums counts")
        .ops("left = SplitToSequence x sizes; right = SplitToSequence y; a,b = SequenceMap left right 0.5")
        .block("body", body)
        .ops("sums = ConcatFromSequence a axis=0; counts = ConcatFromSequence b axis=0 new_axis=1");
    let inputs = |y| [("x", floats(&[1., 2., 3.])), ("y", floats(y)), ("sizes", Tensor::vector(vec![2i64, 1]))];
    assert_gives(&source, &inputs(&[10., 20.]), &[floats(&[21.5, 22.5, 33.5]), Tensor::vector(vec![2i64, 1])]);
    assert_fails(&source, &inputs(&[10.]), "the sequences have lengths 2 and 1");
}

#[test]
fn a_branch_may_give_nothing() {
    let source = Source::new("wanted:BOOL[] x:FP32[1]", "has y")
        .ops("maybe = If wanted")
        .block("then_branch", Source::new("", "some").ops("some = Optional x"))
        .block("else_branch", Source::new("", "none").ops("none = Optional type=FP32"))
        .ops("has = OptionalHasElement maybe; y = OptionalGetElement maybe");
    let inputs = |wanted| [("wanted", truth(wanted)), ("x", floats(&[3.0]))];
    assert_gives(&source, &inputs(true), &[truth(true), floats(&[3.0])]);
    assert_eq!(run(&source.load(), &inputs(false), &["has"]), Ok(vec![truth(false)]));
    assert_fails(&source, &inputs(false), "node 'y' (OptionalGetElement)");
}

#[test]
fn a_loop_fills_an_optional_sequence() {
    let body = Source::new("turn going maybe", "going longer")
        .ops("has = OptionalHasElement maybe; list = If has")
        .block("then_branch", Source::new("", "old").ops("old = OptionalGetElement maybe"))
        .block("else_branch", Source::new("", "new").ops("new = SequenceConstruct #7"))
        .ops("longer = SequenceInsert list turn #0");
    let source = Source::new("turns:INT64[]", "y")
        .ops("none = Optional type=sequence(INT64); list = Loop turns _ none")
        .block("body", body)
        .ops("y = ConcatFromSequence list axis=0 new_axis=1");
    assert_gives(&source, &[("turns", Tensor::scalar(2i64))], &[Tensor::vector(vec![1i64, 0, 7])]);
    assert_fails(&source, &[("turns", Tensor::scalar(0i64))], "the optional is empty");
}

#[test]
fn a_sequence_keeps_its_type_through_a_loop() {
    let body = Source::new("turn going list", "going other").ops("other = SequenceConstruct turn");
    let source = Source::new("", "n").ops("none = SequenceEmpty; list = Loop #1 _ none").block("body", body);
    let message = source.ops("n = SequenceLength list").oracle().err().unwrap().message;
    assert!(message.contains("is FP32, but the body carries it on as INT64"), "{message}");
}

#[test]
fn a_scan_of_opset_8_has_a_batch_and_lengths() {
    let scan = |lengths| {
        let mut source = Source::new("lengths:INT64[2] start:FP32[2] x:FP32[2,3]", "total trail")
            .ops(&format!("total,trail = Scan {lengths} start x num_scan_inputs=1 directions=[1]"))
            .block("body", Source::new("sum item", "next next").ops("next = Add sum item"));
        source.0["opset"] = json!(8);
        source
    };
    let inputs = |first: i64| {
        let x = shaped(&[2, 3], &[1., 2., 3., 4., 5., 6.]);
        [("lengths", Tensor::vector(vec![first, 0])), ("start", floats(&[0., 10.])), ("x", x)]
    };
    assert_gives(&scan("_"), &inputs(2), &[floats(&[6., 25.]), shaped(&[2, 3], &[3., 5., 6., 16., 21., 25.])]);
    assert_gives(&scan("lengths"), &inputs(2), &[floats(&[3., 10.]), shaped(&[2, 3], &[2., 3., 0., 0., 0., 0.])]);
    assert_fails(&scan("lengths"), &inputs(4), "cannot be negative");
}

#[test]
fn batch_normalization_of_opset_7_may_have_statistics_for_each_element() {
    let mut source = Source::new("x:FP32[1,1,2] p:FP32[1,2]", "y");
    source = source.ops("y = BatchNormalization x p p p p spatial=0 epsilon=0");
    source.0["opset"] = json!(7);
    let inputs = [("x", shaped(&[1, 1, 2], &[3., 7.])), ("p", shaped(&[1, 2], &[1., 4.]))];
    assert_gives(&source, &inputs, &[shaped(&[1, 1, 2], &[3., 10.])]);
}

#[test]
fn flex_attention_is_attention_with_its_modifiers() {
    let signature = || Source::new("q:FP32[b,2,3,4] k:FP32[b,1,5,4] v:FP32[b,1,5,2] bias:FP32[5]", "y");
    let mut flex = signature()
        .ops("y = FlexAttention q k v")
        .block("score_mod", Source::new("s", "t").ops("t = Add s bias"))
        .block("prob_mod", Source::new("s", "t").ops("t = Mul s s"));
    flex.0["ops"][0]["domain"] = json!("ai.onnx.preview");
    let plain = signature().ops(
        "kt = Transpose k perm=[0,1,3,2]; a = MatMul q kt; b = Mul a 0.5; c = Add b bias; p = Softmax c;
         pp = Mul p p; y = MatMul pp v",
    );
    let shapes: [(_, &[usize]); 4] = [("q", &[2, 2, 3, 4]), ("k", &[2, 1, 5, 4]), ("v", &[2, 1, 5, 2]), ("bias", &[5])];
    let inputs = shapes.map(|(name, shape)| (name, noise(shape, shape.iter().sum::<usize>() as u64)));
    assert_gives(&flex, &inputs, &run(&plain.oracle().unwrap(), &inputs, &[]).unwrap());
}
