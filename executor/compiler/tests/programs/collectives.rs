//! Programs that spell out their collectives.

use millrace_compiler::Options;
use millrace_ir::{DType, Order, Tensor};
use millrace_testing::group::Ranks;
use millrace_testing::{Source, floats, request, run};

/// `mine` is `x` times one more than the rank.
fn source(inputs: &str, outputs: &str) -> Source {
    Source::new(inputs, outputs)
        .ops("rank = millrace.Rank; r = Cast rank to=1; factor = Add r 1; mine = Mul x factor; first = Equal rank #0")
}

fn load(source: &Source, ranks: u32) -> Ranks {
    Ranks::load(&source.import().unwrap(), ranks, &Options::default()).unwrap()
}

/// Each rank's first output.
fn answers(source: &Source, ranks: u32, x: Tensor) -> Vec<Tensor> {
    load(source, ranks).run(&[("x", x)], &[]).0.into_iter().map(|answer| answer.unwrap().remove(0)).collect()
}

#[test]
fn each_collective_on_two_ranks() {
    let x = Tensor::from_vec(vec![2, 2], vec![1f32, 2., 3., 4.]);
    type ByRank<'a> = [&'a [u8]; 2];
    let cases: [(&str, [usize; 2], ByRank<'_>); 15] = [
        ("millrace.AllReduce mine", [2, 2], [&[3, 6, 9, 12]; 2]),
        ("millrace.AllReduce mine reduction=min", [2, 2], [&[1, 2, 3, 4]; 2]),
        ("millrace.AllReduce mine reduction=max", [2, 2], [&[2, 4, 6, 8]; 2]),
        ("millrace.AllReduce mine reduction=prod", [2, 2], [&[2, 8, 18, 32]; 2]),
        ("millrace.AllGather mine", [4, 2], [&[1, 2, 3, 4, 2, 4, 6, 8]; 2]),
        ("millrace.AllGather mine axis=-1", [2, 4], [&[1, 2, 2, 4, 3, 4, 6, 8]; 2]),
        ("millrace.ReduceScatter mine", [1, 2], [&[3, 6], &[9, 12]]),
        ("millrace.ReduceScatter mine axis=1", [2, 1], [&[3, 9], &[6, 12]]),
        ("millrace.ReduceScatter x axis=1 reduction=mean", [2, 1], [&[1, 3], &[2, 4]]),
        ("millrace.AllToAll mine", [2, 2], [&[1, 2, 2, 4], &[3, 4, 6, 8]]),
        ("millrace.AllToAll mine axis=1", [2, 2], [&[1, 2, 3, 6], &[2, 4, 4, 8]]),
        ("millrace.Broadcast mine root=1", [2, 2], [&[2, 4, 6, 8]; 2]),
        ("com.microsoft.AllReduce mine", [2, 2], [&[3, 6, 9, 12]; 2]),
        ("com.microsoft.AllGather mine group_size=2", [4, 2], [&[1, 2, 3, 4, 2, 4, 6, 8]; 2]),
        ("com.microsoft.AllToAll mine", [2, 2], [&[1, 2, 2, 4], &[3, 4, 6, 8]]),
    ];
    for (node, shape, expected) in cases {
        let source = source("x:FP32[n,m]", "y").ops(&format!("y = {node}"));
        let expected = expected.map(|it| Tensor::from_vec(shape.to_vec(), it.iter().map(|&n| f32::from(n)).collect()));
        assert_eq!(answers(&source, 2, x.clone()), expected, "{node}");
        assert_eq!(run(&source.load(), &[("x", x.clone())], &[]).unwrap()[0], x, "{node} on one rank");
    }
}

#[test]
fn a_mean_is_right_in_every_type_even_if_the_sum_overflows_it() {
    for to in DType::all().filter(|dtype| dtype.is_number()).map(DType::onnx_code) {
        let nodes = format!("a = Cast mine to={to}; b = millrace.AllReduce a reduction=mean; y = Cast b to=1");
        let source = source("x:FP32[n]", "y").ops(&nodes);
        assert_eq!(answers(&source, 4, floats(&[30., 2.])), vec![floats(&[75., 5.]); 4], "type {to}");
    }
}

#[test]
fn a_collective_is_neither_folded_nor_merged() {
    let source = source("x:FP32[n]", "y").ops("a = millrace.AllReduce r; b = millrace.AllReduce r; y = Add a b");
    let (answers, issued) = load(&source, 3).run(&[], &[]);
    assert_eq!(answers, vec![Ok(vec![Tensor::scalar(6f32)]); 3]);
    assert_eq!(issued.iter().map(|it| it.instance).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn ranks_prune_alike_when_only_one_uses_a_result() {
    let source = source("x:FP32[n] w:FP32[m]", "y z plain")
        .ops("unused = millrace.AllGather x; z = millrace.AllReduce w; plain = Neg x")
        .ops("sum = millrace.AllReduce mine; y = If first")
        .block("then_branch", Source::new("", "a").ops("a = Neg sum"))
        .block("else_branch", Source::new("", "b").ops("b = Neg x"));
    let (ranks, x) = (load(&source, 2), [("x", floats(&[1.]))]);
    let (answers, issued) = ranks.run(&x, &["y"]);
    assert_eq!(answers, [Ok(vec![floats(&[-3.])]), Ok(vec![floats(&[-1.])])]);
    assert_eq!((issued.len(), ranks.run(&x, &["plain"]).1.len()), (1, 0));
}

#[test]
fn no_order_moves_one_collective_past_another() {
    let source = source("x:FP32[n]", "y")
        .ops("wide = Tile mine [64]; a = millrace.AllGather wide; b = millrace.AllReduce mine")
        .ops("c = ReduceMax a; y = Add b c");
    for order in [Order::Auto, Order::Program, Order::Priority, Order::Memory] {
        let options = Options { order, priorities: [("b".into(), -1)].into(), ..Options::default() };
        let ranks = Ranks::load(&source.import().unwrap(), 2, &options).unwrap();
        let (answers, issued) = ranks.run(&[("x", floats(&[1.]))], &[]);
        assert_eq!(answers, vec![Ok(vec![floats(&[5.])]); 2]);
        assert!(issued.is_sorted_by_key(|it| it.instance), "{order:?}");
    }
}

#[test]
fn ranks_meet_in_loops_and_across_branches() {
    let body = Source::new("turn go v", "go next").ops("next = millrace.AllReduce v");
    let source = source("x:FP32[n]", "y")
        .ops("shared = If first")
        .block("then_branch", Source::new("", "a").ops("a = millrace.Broadcast mine root=1"))
        .block("else_branch", Source::new("", "b").ops("minus = Neg mine; b = millrace.Broadcast minus root=1"))
        .ops("y = Loop #3 true shared")
        .block("body", body);
    assert_eq!(answers(&source, 2, floats(&[1.])), vec![floats(&[-16.]); 2]);
}

#[test]
fn a_rank_that_refuses_its_request_leaves_no_other_waiting() {
    let (ranks, x) = (load(&source("x:FP32[n]", "y").ops("y = millrace.AllReduce mine"), 2), [("x", floats(&[1.]))]);
    let (answers, _) = ranks.run_each(|rank, model| request(model, if rank == 0 { &x } else { &[] }, &[]));
    let [left, refused] = [0, 1].map(|rank| &answers[rank].as_ref().unwrap_err().message);
    assert!(left.contains("a rank has left") && refused.contains("is missing"), "{answers:?}");
}

#[test]
fn a_fault_on_one_rank_fails_the_request_and_not_the_upload() {
    let cases = [
        ("end = Unsqueeze rank [0]; part = Slice x [0] end", "disagree"),
        ("far = Mul rank #3; part = Gather x far", "'part'"),
        ("far = Mul rank #3; part = Gather [1,2,3,4] far", "'part'"),
        ("size = Add rank [6]; part = Reshape x size", "'part'"),
    ];
    for (nodes, words) in cases {
        let ranks = load(&source("x:FP32[6]", "y").ops(nodes).ops("y = millrace.AllReduce part"), 3);
        let errors: Vec<_> = ranks.run(&[("x", floats(&[0.; 6]))], &[]).0.into_iter().map(Result::unwrap_err).collect();
        assert!(errors[2].message.contains(words), "{nodes}: {errors:?}");
    }
    let wrong_everywhere = source("x:FP32[6]", "y").ops("part = Reshape mine [7]; y = millrace.AllReduce part");
    assert!(Ranks::load(&wrong_everywhere.import().unwrap(), 3, &Options::default()).is_err());
}
