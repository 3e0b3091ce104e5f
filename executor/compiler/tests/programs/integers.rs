//! Quantised layers become products of bytes, and keep their answers.
//!
//! Scales are powers of two wherever the program computes in floats, which are then as exact as integers.

use millrace_testing::{Source, noise};
use serde_json::json;

/// Adds bytes of noise.
fn bytes(mut source: Source, name: &str, datatype: &str, shape: &[usize]) -> Source {
    let mut rng = fastrand::Rng::with_seed(name.bytes().map(u64::from).sum());
    let least = if datatype == "INT8" { -128 } else { 0 };
    let data: Vec<_> = (0..shape.iter().product()).map(|_: usize| least + rng.i32(0..256)).collect();
    source.constant(name, datatype, shape, json!(data));
    source
}

/// `z` is the activations' zero point, and `ws` and `wz` the parameters of weights with 8 columns.
fn parameters(input: &str, datatype: &str) -> Source {
    let mut source = Source::new(input, "y");
    source.constant("z", datatype, &[], json!([if datatype == "INT8" { -20 } else { 100 }]));
    source.constant("ws", "FP32", &[8], json!([1.0 / 256.0, 1.0 / 512.0].repeat(4)));
    source.constant("wz", "INT8", &[8], json!([0, 1, -3, 0, 0, 9, 0, 0]));
    source.constant("b", "INT32", &[8], json!([0, 100, -300, 7, 0, 900, 1, -1]));
    source
}

/// Each `a = ... ~` is quantised and dequantised again.
fn qdq(text: &str) -> String {
    let line = |line: &str| match line.trim().strip_suffix('~').and_then(|line| line.split_once(" = ")) {
        Some((a, node)) => {
            format!("{a}f = {node}; {a}q = QuantizeLinear {a}f 0.0625 z; {a} = DequantizeLinear {a}q 0.0625 z")
        }
        None => line.to_owned(),
    };
    text.split(';').map(line).collect::<Vec<_>>().join(";")
}

fn convolutional(datatype: &str) -> Source {
    let shapes = [("u", [8, 3, 3, 3]), ("v", [8, 1, 3, 3]), ("w", [8, 8, 1, 1])];
    let source = parameters("x:FP32[n,3,h,w]", datatype);
    shapes.iter().fold(bytes(source, "m", "INT8", &[8, 8]), |source, (name, shape)| bytes(source, name, "INT8", shape))
}

const CONV: &str = "QuantizedConv";

#[test]
fn a_qdq_network_passes_bytes_from_layer_to_layer() {
    for datatype in ["UINT8", "INT8"] {
        let source = convolutional(datatype).ops(&qdq(
            "ud = DequantizeLinear u ws wz axis=0; vd = DequantizeLinear v ws axis=0; wd = DequantizeLinear w 0.0078125;
             bd = DequantizeLinear b 0.000244140625; a = Identity x ~; c = Conv a ud bd pads=[1,1,1,1] ~;
             p = MaxPool c kernel_shape=[2,2] ~; d = Conv p vd group=8 pads=[1,1,1,1]; e = Clip d 0 6 ~;
             f = Conv e wd bd ~; g = Conv p wd ~; s = Add f g; y = Relu s ~",
        ));
        let steps = source.check(&[("x", noise(&[2, 3, 9, 7], 1))]);
        assert_eq!(steps[..4], ["QuantizeLinear", "Transpose", CONV, "MaxPool"]);
        assert_eq!(steps[4..], [CONV, CONV, CONV, "Transpose"]);
    }
}

#[test]
fn a_network_of_quantised_operators_is_fused_alike() {
    let source = convolutional("UINT8").ops(
        "a = QuantizeLinear x 0.01 z; c = QLinearConv a 0.01 z u ws wz 0.03 z b; p = MaxPool c kernel_shape=[2,2];
         d = QLinearConv p 0.03 z v ws wz 0.02 z group=8 pads=[1,1,1,1];
         s = com.microsoft.QLinearAdd p 0.03 z d 0.02 z 0.04 z; g = MaxPool s kernel_shape=[6,4]; f = Flatten g;
         h = QLinearMatMul f 0.04 z m ws wz 0.05 z; y = com.microsoft.QGemm h 0.05 z m ws wz b transB=1",
    );
    let steps = source.check(&[("x", noise(&[2, 3, 9, 7], 1))]);
    assert_eq!(steps[..6], ["QuantizeLinear", "Transpose", CONV, "MaxPool", CONV, "MaxPool"]);
    assert_eq!(steps[steps.len() - 2..], ["QuantizedLinear"; 2]);
}

#[test]
fn dynamically_quantised_convolutions_keep_their_channels_last() {
    let layer = |x: &str, weights: &str, y: &str| {
        format!(
            "{y}q,{y}s,{y}z = DynamicQuantizeLinear {x}; {y}i = ConvInteger {y}q {weights} {y}z; {y}f = Cast {y}i to=FP32;
             {y}t = Mul {y}s 0.004; {y}m = Mul {y}f {y}t; {y}b = Add {y}m bias; {y} = Relu {y}b;"
        )
    };
    let source =
        convolutional("UINT8").weights("bias", &[8, 1, 1]).ops(&(layer("x", "u", "c") + &layer("c", "w", "y")));
    let steps = source.check(&[("x", noise(&[1, 3, 6, 7], 1))]);
    let count = |name: &str| steps.iter().filter(|step| *step == name).count();
    assert_eq!([CONV, "Transpose", "Cast", "Relu"].map(count), [2, 2, 0, 0]);
}

#[test]
fn a_qdq_layer_keeps_the_rounding_before_its_bias() {
    let source = bytes(parameters("x:FP32[n,t,8]", "INT8"), "m", "INT8", &[8, 8]).weights("bias", &[8]);
    let source = source.ops(&qdq("md = DequantizeLinear m ws wz; a = Identity x ~; p = MatMul a md ~;
        h = Add p bias; r = Abs h ~; o = MatMul r md ~; y = Add a o"));
    assert_eq!(source.check(&[("x", noise(&[2, 5, 8], 1))]), ["QuantizeLinear", "QuantizedLinear", "QuantizedLinear"]);
}

#[test]
fn what_integers_cannot_sum_stays_in_floats() {
    let stays = |depth: usize, weights: &str| {
        let mut source = parameters(&format!("x:FP32[n,{depth}]"), "UINT8");
        source.constant("m", "UINT8", &[depth, 8], json!(vec![255; depth * 8]));
        let source = source.ops(&qdq(&format!("md = DequantizeLinear m {weights}; a = Identity x ~; y = MatMul a md")));
        assert_eq!(source.check(&[("x", noise(&[2, depth], 1))]).last().unwrap(), "MatMul");
    };
    // Scales that change along the sum, and a sum that could pass 32 bits.
    stays(8, "ws axis=0");
    stays(33_026, "0.5");
}
