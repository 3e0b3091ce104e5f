//! Each kernel against its operator's plain evaluation, on seeded awkward sizes, odd values and every instruction set
//! here. One thread and three must give the same bits.

mod attention;
mod edges;
mod encodings;
mod groups;
mod harness;
mod integers;
mod interrupts;
mod paged;
mod scratch;

use fastrand::Rng;
use millrace_ir::{Formula, Op, Tensor, Term};
use millrace_ops::build;
use millrace_ops::fused::{ChannelsLast, IntegerLinear, Pointwise, Product};

use crate::harness::{check, noise, pick, sprinkled};

/// Adds a bias, a residual and an activation, each or not.
fn with_epilogue(rng: &mut Rng, mut op: Op, input: Tensor, weights: Tensor) -> (Op, Vec<Option<Tensor>>) {
    let shape = build(&op, 2, 1).and_then(|operator| operator.sizes(&[Some(input.view()), Some(weights.view())]));
    let shape = shape.ok().and_then(|mut shapes| shapes.remove(0)).unwrap_or(vec![1]);
    if let Some(name) = rng.choice([None, Some("Relu"), Some("Gelu")]).flatten() {
        let formula = Formula::unary(Op::new(name));
        op = match IntegerLinear::of(&op) {
            Some(step) => IntegerLinear { activation: Some(formula), ..step }.op(),
            None => Product::of(&op).unwrap().activated(formula),
        };
    }
    let [bias, residual] = [&shape[shape.len() - 1..], &shape].map(|shape| rng.bool().then(|| noise(rng, shape)));
    (op, vec![Some(input), Some(weights), bias, residual])
}

#[test]
fn linear() {
    check(120, |rng| {
        let mut sizes =
            [pick(rng, [1, 2, 5, 6, 7, 13, 16]), pick(rng, [1, 3, 4, 17, 64]), pick(rng, [1, 7, 16, 33, 48])];
        // One size at a time crosses its block's edge.
        sizes[rng.usize(..3)] *= pick(rng, [1, 1, 23, 51]);
        let ([rows, depth, columns], transposed) = (sizes, rng.bool());
        let (input, weights) =
            (noise(rng, &[rows, depth]), noise(rng, &if transposed { [columns, depth] } else { [depth, columns] }));
        with_epilogue(rng, Op::fused("Linear").with("transposed", transposed), input, weights)
    });
}

#[test]
fn one_row() {
    check(60, |rng| {
        let (depth, columns) = (pick(rng, [1, 17, 900]), rng.usize(1..700));
        let (input, weights) = (noise(rng, &[1, depth]), noise(rng, &[depth, columns]));
        with_epilogue(rng, Op::fused("Linear"), input, weights)
    });
}

#[test]
fn concatenation() {
    check(80, |rng| {
        let (mut shape, axis) = ([pick(rng, [1, 3, 70]), pick(rng, [1, 5]), pick(rng, [1, 33, 300])], rng.usize(..3));
        let count = rng.usize(1..5);
        let part = |_| {
            shape[axis] = pick(rng, [0, 1, 7, 130]);
            Some(noise(rng, &shape))
        };
        (Op::new("Concat").with("axis", axis as i64 - 3), (0..count).map(part).collect())
    });
}

#[test]
fn matmul() {
    check(120, |rng| {
        let [rows, depth, columns] = [pick(rng, [1, 7, 70]), pick(rng, [0, 1, 9, 40]), pick(rng, [1, 16, 37, 130])];
        let operands = [[rows, depth], [depth, columns]].map(|matrix| {
            let batch = rng.choice([&[][..], &[1], &[3], &[2, 1]]).unwrap();
            let shape = if rng.u32(..8) == 0 { vec![depth] } else { [batch, &matrix].concat() };
            Some(noise(rng, &shape))
        });
        (Op::new("MatMul"), operands.into())
    });
}

/// An operator with a random window, the window's size, and the size of an image for it.
fn windowed(rng: &mut Rng, name: &str) -> (Op, Vec<usize>, Vec<usize>) {
    let axes = rng.usize(1..3);
    let mut list = |count, sizes: std::ops::Range<i64>| (0..count).map(|_| rng.i64(sizes.clone())).collect::<Vec<_>>();
    let (kernel, image) = (list(axes, 1..4), list(axes, 3..10));
    let op = Op::new(name)
        .with("kernel_shape", kernel.clone())
        .with("strides", list(axes, 1..4))
        .with("dilations", list(axes, 1..3));
    let op =
        if list(1, 0..4) == [0] { op.with("auto_pad", "SAME_LOWER") } else { op.with("pads", list(2 * axes, 0..3)) };
    let [kernel, image] = [kernel, image].map(|sizes| sizes.into_iter().map(|size| size as usize).collect());
    (op, kernel, image)
}

#[test]
fn convolution() {
    check(200, |rng| {
        let (op, kernel, image) = windowed(rng, "Conv");
        let narrow = pick(rng, [1, 1, 2, 4]);
        let depthwise = [pick(rng, [2, 3, 8, 16, 21]), narrow, narrow];
        let grouped = [pick(rng, [1, 1, 3]), pick(rng, [1, 3, 16, 19, 100]), pick(rng, [1, 5, 16, 20])];
        let [groups, channels, filters] = if rng.u32(..3) == 0 { depthwise } else { grouped };
        let shape = [&[rng.usize(1..3)], &image[..], &[groups * channels]].concat();
        let (input, weights) = (noise(rng, &shape), noise(rng, &[&[groups * filters, channels], &kernel[..]].concat()));
        with_epilogue(rng, ChannelsLast::wrap(&op.with("group", groups as i64)), input, weights)
    });
}

#[test]
fn winograd_convolution() {
    check(12, |rng| {
        let op = Op::new("Conv").with("pads", (0..4).map(|_| rng.i64(0..3)).collect::<Vec<_>>());
        let (channels, filters) = (pick(rng, [32, 48]), pick(rng, [32, 48]));
        let shape = [rng.usize(1..3), rng.usize(12..16), pick(rng, [12, 13, 35]), channels];
        let (input, weights) = (noise(rng, &shape), noise(rng, &[filters, channels, 3, 3]));
        with_epilogue(rng, ChannelsLast::wrap(&op), input, weights)
    });
}

#[test]
fn transposed_convolution() {
    check(150, |rng| {
        let axes = rng.usize(1..3);
        let mut list =
            |count, sizes: std::ops::Range<i64>| (0..count).map(|_| rng.i64(sizes.clone())).collect::<Vec<_>>();
        let (strides, taps, image) = (list(axes, 1..4), list(axes, 1..4), list(axes, 1..9));
        let extra: Vec<_> = strides.iter().map(|&stride| list(1, 0..stride)[0]).collect();
        let op = Op::new("ConvTranspose").with("strides", strides.clone()).with("output_padding", extra);
        let op = if list(1, 0..4) == [0] {
            op.with("auto_pad", "SAME_UPPER")
        } else {
            op.with("pads", list(2 * axes, 0..4))
        };
        let (channels, filters) = (pick(rng, [1, 3, 16, 40]), pick(rng, [1, 5, 16]));
        let kernel = strides.iter().zip(taps).map(|(stride, taps)| (stride * taps) as usize);
        let shape: Vec<_> =
            [rng.usize(1..3)].into_iter().chain(image.iter().map(|&size| size as usize)).chain([channels]).collect();
        let (input, weights) =
            (noise(rng, &shape), noise(rng, &[channels, filters].into_iter().chain(kernel).collect::<Vec<_>>()));
        with_epilogue(rng, ChannelsLast::wrap(&op), input, weights)
    });
}

#[test]
fn pooling() {
    check(300, |rng| {
        let name = rng.choice(["MaxPool", "AveragePool"]).unwrap();
        let (op, _, image) = windowed(rng, name);
        let op = match (rng.u32(..5), name) {
            (0, _) => Op::new(&format!("Global{name}")),
            (_, "MaxPool") => op.with("ceil_mode", rng.bool()),
            _ => op.with("ceil_mode", rng.bool()).with("count_include_pad", rng.bool()),
        };
        let shape = [&[rng.usize(1..3)], &image[..], &[pick(rng, [1, 8, 21, 300])]].concat();
        (ChannelsLast::wrap(&op), vec![Some(sprinkled(rng, &shape, &[f32::NAN, f32::NEG_INFINITY]))])
    });
}

#[test]
fn softmax() {
    check(60, |rng| {
        let shape = [pick(rng, [1, 3, 9]), pick(rng, [1, 2, 8, 33, 2500])];
        let odd = rng.choice([f32::NEG_INFINITY, f32::INFINITY, f32::NAN, 200.0]).unwrap();
        (Op::new("Softmax"), vec![Some(sprinkled(rng, &shape, &[odd]))])
    });
}

#[test]
fn normalization() {
    check(60, |rng| {
        let (shape, axis) = ([pick(rng, [1, 7]), 2, pick(rng, [1, 5, 32, 77, 2100])], rng.usize(1..3));
        let name = rng.choice(["LayerNormalization", "RMSNormalization"]).unwrap();
        let mut operands = vec![Some(noise(rng, &shape)), Some(noise(rng, &shape[axis..]))];
        operands.extend((name == "LayerNormalization" && rng.bool()).then(|| Some(noise(rng, &shape[axis..]))));
        (Op::new(name).with("axis", axis as i64).with("epsilon", 0.01), operands)
    });
}

#[test]
fn pointwise() {
    let unary =
        "Neg Abs Sqrt Reciprocal Floor Ceil Round Relu LeakyRelu Exp Sigmoid Tanh Erf Gelu Swish HardSigmoid HardSwish";
    let mut functions: Vec<_> = unary.split(' ').map(|name| (name, vec![0])).collect();
    functions.extend(["Add", "Sub", "Mul", "Div", "Min", "Max", "PRelu"].map(|name| (name, vec![0, 1])));
    functions.extend([("Pow", vec![0, 2]), ("Pow", vec![0, 3]), ("Clip", vec![0, 2, 3]), ("Clip", vec![0, 3, 2])]);
    check(300, |rng| {
        let (name, arguments) = rng.choice(&functions).unwrap().clone();
        let mut terms = vec![Term::Operand(0), Term::Operand(1), Term::Scalar(2.0), Term::Scalar(3.0)];
        terms.extend([Term::Apply(Op::new(name), arguments), Term::Apply(Op::new("Sub"), vec![4, 1])]);
        let shape = [pick(rng, [1, 3]), pick(rng, [1, 2, 11]), pick(rng, [1, 3, 16, 700])];
        let other = shape.map(|size| pick(rng, [1, size]));
        let other = &other[rng.usize(..3)..];
        let operands =
            vec![Some(sprinkled(rng, &shape, &[f32::NAN, 0.0, 2.5])), Some(sprinkled(rng, other, &[f32::NAN]))];
        (Pointwise { formula: Formula { terms } }.op(), operands)
    });
}
