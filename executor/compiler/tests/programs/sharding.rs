//! Programs that were written for one device give the same answers on several.

use fastrand::Rng;
use millrace_compiler::Options;
use millrace_ir::{Plan, Tensor};
use millrace_testing::group::Ranks;
use millrace_testing::{Source, difference, explained, noise, run};

use crate::transformers::{LAYERS, Transformer};

struct Outcome {
    ranks: Ranks,
    all_reduces: usize,
    exchanges: usize,
    /// The most that a rank holds of the weights.
    share: f64,
}

impl Outcome {
    fn plan(&self) -> &Plan {
        self.ranks.0[0].plan()
    }
}

/// Compares every rank with the program as written.
#[track_caller]
fn check(source: &Source, ranks: usize, inputs: &[(impl AsRef<str>, Tensor)], case: &str) -> Outcome {
    let inputs: Vec<_> = inputs.iter().map(|(name, tensor)| (name.as_ref(), tensor.clone())).collect();
    let expected = run(&source.oracle().unwrap(), &inputs, &[]).expect(case);
    let program = source.import().unwrap();
    let ranks = Ranks::load(&program, ranks as u32, &Options::default()).expect(case);
    let (answers, issued) = ranks.run(&inputs, &[]);
    for answer in answers {
        assert_eq!(difference(&answer.expect(case), &expected), None, "{case}");
    }
    let most = ranks.0.iter().map(|model| explained(model).weights_bytes).max().unwrap();
    let all_reduces = issued.iter().filter(|it| it.kind.name() == "AllReduce").count();
    let written: usize = program.literals.iter().filter_map(|literal| Some(literal.bytes()?.len())).sum();
    Outcome { ranks, all_reduces, exchanges: issued.len(), share: most as f64 / written as f64 }
}

fn check_transformer(model: Transformer, ranks: usize, rng: &mut Rng) -> Outcome {
    check(&model.source(), ranks, &model.inputs(rng), &format!("{model:?} on {ranks} ranks"))
}

#[test]
fn transformers_of_any_spelling_take_two_all_reduces_a_layer() {
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let ranks = rng.usize(2..4);
        let model = Transformer::random(&mut rng, ranks);
        let outcome = check_transformer(model, ranks, &mut rng);
        assert_eq!(outcome.all_reduces, 2 * LAYERS + 1, "{model:?}");
        assert!(outcome.share < 1.0 / ranks as f64 + 0.15, "{model:?} holds {} on {ranks} ranks", outcome.share);
        assert_eq!(outcome.plan().unsharded, [""; 0], "{model:?}");
    }
}

#[test]
fn a_block_that_does_not_divide_is_whole_and_the_plan_says_so() {
    let cases =
        [(4, 48, "'l0outp' (MatMul) is whole: its heads do not"), (2, 45, "'l0downp' (MatMul) is whole: its width")];
    for (ranks, hidden, words) in cases {
        let outcome = check_transformer(Transformer { hidden, ..Transformer::PLAIN }, ranks, &mut Rng::with_seed(0));
        assert_eq!((outcome.all_reduces, outcome.plan().unsharded.len()), (LAYERS + 1, LAYERS));
        assert!(outcome.plan().unsharded[0].contains(words), "{:?}", outcome.plan().unsharded);
    }
}

#[test]
fn fewer_heads_of_keys_than_ranks_still_split_the_queries() {
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let model = Transformer::random(&mut rng, 2);
        let (group, projection) = (rng.choice([2, 6]).unwrap(), Transformer::PLAIN.projection);
        let outcome = check_transformer(Transformer { heads: 6, group, projection, ..model }, 2, &mut rng);
        assert_eq!(outcome.all_reduces, 2 * LAYERS + 1, "{model:?}");
    }
}

#[test]
fn an_id_outside_the_vocabulary_is_refused_as_on_one_rank() {
    let source = Source::new("ids:INT64[n]", "y").weights("table", &[101, 8]).ops("y = Gather table ids");
    let outcome = check(&source, 3, &[("ids", Tensor::vector((-101..101i64).collect()))], "every id");
    assert_eq!(outcome.all_reduces, 1);
    for id in [101, -102, i64::MAX] {
        for answer in outcome.ranks.run(&[("ids", Tensor::vector(vec![id]))], &[]).0 {
            let message = answer.unwrap_err().message;
            assert!(message.contains("'y' (Gather)") && message.contains(&id.to_string()), "{message}");
        }
    }
}

#[test]
fn a_program_with_nothing_to_split_says_why_and_answers() {
    let source = Source::new("x:FP32[n,8,5,5]", "y").weights("filters", &[8, 8, 3, 3]).ops("y = Conv x filters");
    let outcome = check(&source, 2, &[("x", noise(&[1, 8, 5, 5], 0))], "a convolution");
    let notes = outcome.plan().unsharded.join("\n");
    assert!(
        notes.contains("runs the whole program") && notes.contains("2304 bytes of weights are whole: Conv"),
        "{notes}"
    );
}

fn mlp(source: Source, y: &str, x: &str) -> Source {
    source.ops(&format!("h = MatMul {x} up; a = Relu h; {y} = MatMul a down"))
}

fn with_mlp_weights(source: Source) -> Source {
    source.weights("up", &[16, 64]).weights("down", &[64, 16])
}

#[test]
fn blocks_inside_a_branch_are_split() {
    let source = with_mlp_weights(Source::new("x:FP32[n,16] flag:BOOL[]", "y"))
        .ops("y = If flag")
        .block("then_branch", mlp(Source::new("", "t"), "t", "x"))
        .block("else_branch", Source::new("", "e").ops("e = Neg x"));
    for flag in [false, true] {
        let outcome =
            check(&source, 2, &[("x", noise(&[3, 16], 0)), ("flag", Tensor::from_bools(vec![], [flag]))], "If");
        assert!(outcome.all_reduces == usize::from(flag) && outcome.share < 0.6);
    }
}

#[test]
fn products_of_other_types_are_split() {
    let typed = |to: &str, nodes: &str| {
        let casts = format!("a = Mul x 9; b = Mul up 9; c = Mul down 9; xt = Cast a to={to}; ut = Cast b to={to}");
        with_mlp_weights(Source::new("x:FP32[n,16]", "y"))
            .ops(&casts)
            .ops(&format!("dt = Cast c to={to}; {nodes}; y = Cast z to=1"))
    };
    let cases = [
        ("FP64", "h = MatMul xt ut; z = MatMul h dt", 1),
        ("FP64", "h = Gemm xt dt transB=1 alpha=0.5; z = Gemm h dt xt", 0),
        ("INT8", "l = Cast #3 to=INT8; m = ReduceMax ut [0] keepdims=0; z = MatMulInteger xt ut l m", 0),
    ];
    for (to, nodes, all_reduces) in cases {
        let outcome = check(&typed(to, nodes), 2, &[("x", noise(&[3, 16], 0))], nodes);
        assert!(outcome.all_reduces == all_reduces && outcome.plan().unsharded.is_empty(), "{nodes}");
    }
}

#[test]
fn attention_as_one_operator_is_split_by_heads() {
    let cases = [
        "o = Attention q k v q_num_heads=4 kv_num_heads=2 is_causal=1",
        "o,keys,values = Attention q k v _ past past q_num_heads=4 kv_num_heads=2 is_causal=1 left_window_size=2",
        "one = Slice x [0] [4] [2]; o = Attention q one one q_num_heads=4 kv_num_heads=1 is_causal=1",
        "o,keys,values = Attention q k v _ past past q_num_heads=4 kv_num_heads=2 softcap=5.0",
        "r = RotaryEmbedding q cos sin at num_heads=4; o = Attention r k v q_num_heads=4 kv_num_heads=2",
        "o = com.microsoft.MultiHeadAttention q q q num_heads=4",
        "o = com.microsoft.Attention x joined bias num_heads=4",
        "o,keys,values = com.microsoft.GroupQueryAttention q k v past past last total cos sin num_heads=4 \
         kv_num_heads=2 do_rotary=1",
    ];
    let inputs = [
        ("x", noise(&[1, 3, 16], 0)),
        ("past", noise(&[1, 2, 2, 4], 1)),
        ("at", Tensor::from_vec(vec![1, 3], vec![2i64, 3, 4])),
        ("last", Tensor::vector(vec![4i32])),
        ("total", Tensor::scalar(5i32)),
    ];
    for nodes in cases {
        let signature = "x:FP32[n,length,16] past:FP32[n,2,past,4] at:INT64[n,length] last:INT32[n] total:INT32[]";
        let source = Source::new(signature, if nodes.contains("keys") { "y keys values" } else { "y" });
        let source = source.weights("wq", &[16, 16]).weights("wk", &[16, 8]).weights("wv", &[16, 8]);
        let source = source.weights("joined", &[16, 48]).weights("bias", &[48]).weights("wo", &[16, 16]);
        let source = source.weights("cos", &[8, 2]).weights("sin", &[8, 2]);
        let source = source.ops("q = MatMul x wq; k = MatMul x wk; v = MatMul x wv").ops(nodes).ops("y = MatMul o wo");
        let outcome = check(&source, 2, &inputs, nodes);
        let gathers = if nodes.contains("keys") { 2 } else { 0 };
        assert_eq!((outcome.all_reduces, outcome.exchanges), (1, 1 + gathers), "{nodes}");
    }
}

#[test]
fn weights_of_four_bits_are_split_in_whole_blocks() {
    let product = |source: Source, y: &str, x: &str, depth: usize, columns: usize| {
        let source = source.weights(&format!("{y}w"), &[columns, depth / 16, 8]).weights(&format!("{y}b"), &[columns]);
        source.weights(&format!("{y}s"), &[columns * depth / 16]).ops(&format!(
            "{y}m = Mul {y}w 127; {y}a = Abs {y}m; {y}q = Cast {y}a to=UINT8; \
             {y} = com.microsoft.MatMulNBits {x} {y}q {y}s _ _ {y}b K={depth} N={columns} block_size=16"
        ))
    };
    let source =
        product(product(Source::new("x:FP32[n,32]", "y"), "h", "x", 32, 64).ops("a = Relu h"), "y", "a", 64, 32);
    for (ranks, exchanges) in [(2, 1), (8, 0)] {
        assert_eq!(check(&source, ranks, &[("x", noise(&[3, 32], 0))], "4 bits").exchanges, exchanges);
    }
}

#[test]
fn ranks_go_on_from_one_random_draw() {
    let source = with_mlp_weights(Source::new("x:FP32[n,16]", "y r")).ops("r = RandomNormalLike x");
    let ranks = Ranks::load(&mlp(source, "y", "r").import().unwrap(), 2, &Options::default()).unwrap();
    let results = ranks.run(&[("x", noise(&[3, 16], 0))], &[]).0.remove(1).unwrap();
    let plain = mlp(with_mlp_weights(Source::new("x:FP32[n,16]", "y")), "y", "x").load();
    assert_eq!(difference(&results[..1], &run(&plain, &[("x", results[1].clone())], &[]).unwrap()), None);
}

/// Each makes `$y`, shaped `[n, 3, 24]` like `$x`. Some have a rule for every cut, some for a few, and some for none.
const PIECES: &[&str] = &[
    "$y = Tanh $x",
    "$y = Mul $x row",
    "$y = Add $x h",
    "$y = Softmax $x",
    "$y = Softmax $x axis=1",
    "$y = Slice $x [-1] [-99] [2] [-1]",
    "$m = ReduceMax $x [1]; $y = Sub $x $m",
    "$a,$b = Split $x [8,16] axis=2; $y = Concat $b $a axis=2",
    "$c = Concat $x h axis=1; $y = Slice $c [2] [5] [1]",
    "$r = Reshape $x [0,0,6,4]; $s = Softmax $r; $y = Reshape $s [0,0,24]",
    "$r = Reshape $x [0,0,4,6]; $t = Transpose $r perm=[0,1,3,2]; $y = Reshape $t [0,3,-1]",
    "$r = Reshape $x [0,0,2,12]; $t = Transpose $r perm=[0,1,3,2]; $y = Reshape $t [-1,3,24]",
    "$r = Reshape $x [-1,4]; $s = Softmax $r; $y = Reshape $s [-1,3,24]",
    "$r = Reshape $x [-1,4]; $o = Reshape h [-1,4]; $e = Exp $o; $s = Mul $r $e; $y = Reshape $s [-1,3,24]",
    "$r = Reshape $x [0,8,9]; $s = Softmax $r; $y = Reshape $s [0,3,24]",
    "$r = Reshape $x [0,0,12,2]; $m = ReduceSum $r [3] keepdims=0; $y = Tile $m [1,1,2]",
    "$r = Reshape $x [0,0,12,2]; $m = ReduceMean $r [3]; $t = Tile $m [1,1,1,2]; $y = Reshape $t [0,0,24]",
    "$u = Unsqueeze $x [2]; $e = Expand $u [2,1]; $g = Gather $e [1] axis=2; $y = Squeeze $g [2]",
    "$f = Flatten $x; $e = Sin $f; $y = Reshape $e [-1,3,24]",
    "$t = Transpose $x perm=[0,2,1]; $n = LayerNormalization $t three epsilon=0.5; $y = Transpose $n perm=[0,2,1]",
    "$y = MatMul $x square",
];

#[test]
fn whatever_lies_between_two_products_keeps_its_answer() {
    let mut all_reduces = 0;
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let count = rng.usize(1..4);
        let piece =
            |at| rng.choice(PIECES).unwrap().replace("$x", &format!("v{at}y")).replace('$', &format!("v{}", at + 1));
        let pieces = (0..count).map(piece).collect::<Vec<_>>().join(";");
        let extra = if rng.bool() { format!("v{}y", rng.usize(..count)) } else { String::new() };
        let source = Source::new("x:FP32[n,3,8] h:FP32[n,3,24]", &format!("y {extra}"));
        let source = source.weights("up", &[8, 24]).weights("down", &[24, 8]).weights("square", &[24, 24]);
        let source = source.weights("row", &[24]).weights("three", &[3]).ops("v0y = MatMul x up").ops(&pieces);
        let inputs = [("x", noise(&[2, 3, 8], seed)), ("h", noise(&[2, 3, 24], seed))];
        let case = format!("seed {seed}: {pieces}");
        all_reduces +=
            check(&source.ops(&format!("y = MatMul v{count}y down")), rng.usize(2..5), &inputs, &case).all_reduces;
    }
    assert!(all_reduces > 40, "only {all_reduces} were split by rows");
}
