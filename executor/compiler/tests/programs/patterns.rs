//! Each pattern is found in its spellings and never in a near miss. Every case is also checked against the oracle.

use millrace_ir::Tensor;
use millrace_testing::{Source, explained, noise};

/// The steps for nodes on `x`, with vectors `g` and `b` and a matrix `w` at hand.
fn steps(outputs: &str, ops: &str) -> Vec<String> {
    let source = Source::new("x:FP32[n,6,6]", outputs).weights("g", &[6]).weights("b", &[6]).weights("w", &[6, 6]);
    source.ops(ops).check(&[("x", noise(&[2, 6, 6], 1))])
}

/// `ops` must become `step` alone, and must not hold it after any one of the `misses` is made.
#[track_caller]
fn found_only_in(step: &str, ops: &str, misses: &[(&str, &str)]) {
    assert_eq!(steps("y", ops), [step], "{ops}");
    for (right, wrong) in misses {
        assert!(ops.contains(right));
        let source =
            Source::new("x:FP32[n,6,6]", "y").weights("g", &[6]).weights("b", &[6]).ops(&ops.replacen(right, wrong, 1));
        source.check(&[("x", noise(&[2, 6, 6], 1))]);
        assert!(!format!("{:?}", source.load().plan().root.steps).contains(&format!("name: \"{step}\"")), "{wrong}");
    }
}

#[test]
fn layer_normalisation() {
    let start = "m = ReduceMean x [-1]; d = Sub x m; p = Pow d 2; v = ReduceMean p [2]; e = Add 1e-5 v; s = Sqrt e";
    let misses =
        [("x [-1]", "x [1]"), ("p [2]", "p [1]"), ("Pow d 2", "Pow d 4"), ("Sub x m", "Sub m x"), ("Sqrt", "Abs")];
    found_only_in("LayerNormalization", &format!("{start}; q = Div d s; h = Mul g q; y = Add h b"), &misses);
    found_only_in("LayerNormalization", &format!("{start}; r = Reciprocal s; y = Mul r d"), &[("Mul r d", "Mul r x")]);
    let two_axes = start.replace("[-1]", "[-1,-2]").replace("[2]", "[1,2]");
    found_only_in("LayerNormalization", &format!("{two_axes}; y = Div d s"), &[("[1,2]", "[0,2]")]);
    assert_eq!(steps("y", &format!("{start}; q = Div d s; h = Add q b; y = Mul h g")), ["LayerNormalization", "Mul"]);
    assert!(steps("y s", &format!("{start}; y = Div d s")).len() > 1);
}

#[test]
fn rms_normalisation() {
    let ops = "p = Mul x x; v = ReduceMean p [-1]; e = Add v 1e-6; r = Pow e -0.5; q = Mul x r; y = Mul q g";
    found_only_in("RMSNormalization", ops, &[("-0.5", "0.5"), ("Mul x x", "Abs x")]);
}

#[test]
fn gelu_and_silu() {
    let named = |step: &str, ops: &str, misses: &[(&str, &str)]| {
        let holds = |ops: &str| {
            assert_eq!(steps("y", ops).len(), 1);
            format!("{:?}", Source::new("x:FP32[n]", "y").ops(ops).load().plan().root.steps)
                .contains(&format!("name: \"{step}\""))
        };
        assert!(holds(ops), "{ops}");
        misses.iter().for_each(|(right, wrong)| assert!(!holds(&ops.replacen(right, wrong, 1)), "{wrong}"));
    };
    named(
        "Gelu",
        "u = Div x 1.4142135; e = Erf u; s = Add e 1; p = Mul x s; y = Mul p 0.5",
        &[("1.4142135", "1.414"), ("e 1", "e 2")],
    );
    named(
        "Gelu",
        "h = Mul x 0.5; u = Mul 0.70710678 x; e = Erf u; s = Add 1 e; y = Mul s h",
        &[("Erf", "Tanh"), ("0.5", "0.4")],
    );
    let tanh = "h = Mul x 0.5; c = Pow x 3; k = Mul c 0.044715; a = Add x k; u = Mul a 0.7978846; t = Tanh u; s = Add t 1; y = Mul h s";
    named("Gelu", tanh, &[("x 3", "x 2"), ("0.044715", "0.0447")]);
    named("Swish", "u = Mul x 1.702; s = Sigmoid u; y = Mul s x", &[("Mul x 1.702", "Add x 1.702")]);
}

#[test]
fn attention() {
    let ops = "a = Transpose q perm=[0,2,1,3]; b = Transpose k perm=[0,2,3,1]; c = Transpose v perm=[0,2,1,3];
        scaled = Mul a 0.5; scores = MatMul scaled b; s = Div scores 3; masked = Add mask s; p = Softmax masked axis=-1;
        bad = IsNaN p; weights = Where bad 0 p; o = MatMul weights c; y = Transpose o perm=[0,2,1,3]";
    let signature = "q:FP32[n,s,2,4] k:FP32[n,t,2,4] v:FP32[n,t,2,4] mask:FP32[n,1,1,t]";
    let mask = Tensor::from_vec(vec![2, 1, 1, 3], [[0.0, f32::NEG_INFINITY, 0.0], [f32::NEG_INFINITY; 3]].concat());
    let inputs = [
        ("q", noise(&[2, 5, 2, 4], 0)),
        ("k", noise(&[2, 3, 2, 4], 1)),
        ("v", noise(&[2, 3, 2, 4], 2)),
        ("mask", mask),
    ];
    let steps = |outputs, ops: &str| Source::new(signature, outputs).ops(ops).check(&inputs);
    assert_eq!(steps("y", ops), ["Attention"]);
    assert_eq!(steps("y", &ops.replace("weights c", "p c")), ["Attention"]);
    assert_eq!(steps("y c", ops), ["Transpose", "Attention"]);
    let exported = "turned = Transpose k perm=[0,2,1,3]; size = Shape turned; last = Slice size [2] [4]; flat_size = Concat [-1] last axis=0;
        flat = Reshape turned flat_size; swapped = Transpose flat perm=[0,2,1]; back = Gather size [0,1,3,2]; b = Reshape swapped back";
    assert_eq!(steps("y", &ops.replace("b = Transpose k perm=[0,2,3,1]", exported)), ["Attention"]);
    for (right, wrong) in
        [("axis=-1", "axis=2"), ("bad 0 p", "bad 1 p"), ("Div scores 3", "Div 3 scores"), ("Add mask", "Sub mask")]
    {
        assert!(!steps("y", &ops.replace(right, wrong)).contains(&"Attention".to_owned()), "{wrong}");
    }
    assert!(!steps("y p", ops).contains(&"Attention".to_owned()));
}

#[test]
fn a_product_absorbs_what_follows_unless_that_is_read_too() {
    let ops = "m = MatMul x w; t = Add b m; r = Add t x; h = Mul r 2; y = Tanh h";
    assert_eq!(steps("y", ops), ["MatMul"]);
    assert_eq!(steps("m y", ops), ["MatMul", "Add"]);
    assert_eq!(steps("y", "m = MatMul x w; h = Relu m; y = Add h b"), ["MatMul", "Relu"]);
    assert_eq!(steps("y", "flat = Flatten x axis=2; y = Gemm flat w b transB=1 beta=2"), ["Gemm"]);
}

#[test]
fn channels_stay_last_through_a_network() {
    let source = Source::new("x:FP32[n,3,h,w]", "y").weights("first", &[8, 3, 3, 3]).weights("each", &[8, 1, 3, 3]);
    let source = ["scale", "bias", "mean", "root"].iter().fold(source, |source, name| source.weights(name, &[8]));
    let ops = "variance = Abs root; c = Conv x first pads=[1,1,1,1]; n = BatchNormalization c scale bias mean variance; r = Relu n;
        d = Conv r each group=8 pads=[1,1,1,1]; s = Sum d r; both = Concat s r axis=1;
        p = MaxPool both kernel_shape=[2,2] strides=[2,2]; y = ReduceMean p [2,3] keepdims=0";
    let steps = source.ops(ops).check(&[("x", noise(&[2, 3, 7, 6], 0))]);
    assert_eq!(steps, ["Transpose", "Conv", "Conv", "Concat", "MaxPool", "ReduceMean"]);
}

#[test]
fn constant_dead_and_repeated_work_is_gone() {
    let ops = "folded = Transpose w; dead = Exp x; once = MatMul x folded; twice = MatMul x folded; a = Sigmoid once; y = Mul a twice";
    let source = Source::new("x:FP32[n,20]", "y").weights("w", &[20, 20]).ops(ops);
    assert_eq!(source.check(&[("x", noise(&[3, 20], 0))]), ["MatMul"]);
    assert_eq!(explained(&source.load()).steps[0].nodes, ["once", "twice", "a", "y"]);
    assert_eq!(steps("y", "a = RandomUniformLike x seed=1; b2 = RandomUniformLike x seed=1; y = Sub a b2").len(), 3);
}

#[test]
fn a_bound_that_is_cast_like_the_input_is_a_constant() {
    assert_eq!(steps("y", "m = MatMul x w; high = CastLike #1 m; y = Clip m _ high"), ["MatMul"]);
}

#[test]
fn rows_that_nobody_reads_are_not_computed() {
    let layer = "h = MatMul x w; r = Add h x; n = LayerNormalization r g; m = MatMul n w; s = Add m r";
    let early = ["Gather", "MatMul", "LayerNormalization", "MatMul"];
    assert_eq!(steps("y", &format!("{layer}; y = Gather s #-1 axis=-2")), early);
    assert_eq!(steps("y", &format!("{layer}; y = Slice s [1] [5] [1] [2]"))[0], "Slice");
    for (outputs, last) in [("y", "y = Gather s #0 axis=2"), ("y s", "y = Gather s #0 axis=1")] {
        assert_eq!(steps(outputs, &format!("{layer}; {last}")).last().unwrap(), "Gather");
    }
    // Another reader keeps `r` whole, so the selection stops there.
    assert_eq!(steps("y r", &format!("{layer}; y = Gather s #2 axis=1"))[..2], ["MatMul", "Gather"]);
}

#[test]
fn a_dynamically_quantised_layer_is_one_product() {
    let ops = "v,vs,vz = DynamicQuantizeLinear w; q,s,z = DynamicQuantizeLinear x; p = MatMulInteger q v z vz;
               f = Cast p to=1; k = Mul s g; h = Mul f k; a = Add b h; r = Add a x; y = Relu r";
    let found = steps("y", ops);
    assert!(found.len() == 3 || !cfg!(target_arch = "x86_64"), "{found:?}");
    assert!(steps("y", &ops.replace("Mul s g", "Mul s w")).len() > 3);
}

#[test]
fn slices_and_padding_keep_channels_last() {
    let ops = "a = Conv x k; s = Slice a [1] [5] [-2]; p = Pad s [0,1,2,0,1,0]; y = Conv p k";
    let found =
        Source::new("x:FP32[n,6,9]", "y").weights("k", &[6, 6, 3]).ops(ops).check(&[("x", noise(&[2, 6, 9], 1))]);
    assert_eq!(found, ["Transpose", "Conv", "Slice", "Pad", "Conv", "Transpose"]);
}

#[test]
fn a_program_that_puts_channels_last_itself_is_not_transposed_back() {
    let ops = "a = Conv x k; t = Transpose a perm=[0,2,3,1]; m = MatMul t w; b = Transpose m perm=[0,3,1,2];
        g = Mul b s; r = Add g a; y = Conv r k";
    let source = Source::new("x:FP32[n,6,h,w]", "y").weights("k", &[6, 6, 1, 1]).weights("w", &[6, 6]);
    let found = source.weights("s", &[6, 1, 1]).ops(ops).check(&[("x", noise(&[2, 6, 3, 5], 1))]);
    assert_eq!(found.iter().filter(|step| *step == "Transpose").count(), 2, "{found:?}");
}

#[test]
fn a_clip_whose_bound_has_unknown_sizes_keeps_its_layout() {
    let source = Source::new("x:FP32[n,3,1,w] low:FP32[a,b,c,d]", "y").weights("k", &[4, 3, 1, 1]);
    let inputs = [("x", noise(&[2, 3, 1, 5], 1)), ("low", noise(&[1, 1, 1, 1], 2))];
    assert_eq!(source.ops("a = Conv x k; y = Clip a low").check(&inputs), ["Transpose", "Conv", "Transpose", "Clip"]);
}

#[test]
fn patches_become_tokens_without_being_moved() {
    let steps = |flat: &str| {
        let ops = format!("a = Conv x k strides=[2,2]; f = Reshape a {flat}; y = Transpose f perm=[0,2,1]");
        Source::new("x:FP32[n,3,4,6]", "y")
            .weights("k", &[4, 3, 2, 2])
            .ops(&ops)
            .check(&[("x", noise(&[2, 3, 4, 6], 1))])
    };
    assert_eq!(steps("[0,4,6]"), ["Transpose", "Conv"]);
    assert_eq!(steps("[0,8,3]").len(), 4);
}
