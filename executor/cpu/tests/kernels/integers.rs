//! The kernels that read or write bytes. Their results are exact, whatever the instruction set.

use fastrand::Rng;
use millrace_ir::{DType, Formula, Op, Tensor};
use millrace_ops::build;
use millrace_ops::fused::{ChannelsLast, Ending, Pointwise, Quantization, QuantizedProduct, RoundTrip};

use crate::harness::{check, noise, pick, sprinkled};
use crate::windowed;

fn byte_type(rng: &mut Rng) -> DType {
    if rng.bool() { DType::U8 } else { DType::I8 }
}

/// Mostly extremes, unless they are `calm`: AVX2 multiplies small weights as bytes, with the few large ones taken out.
fn bytes(rng: &mut Rng, dtype: DType, shape: &[usize], calm: bool) -> Tensor {
    let byte = |_: usize| match calm && rng.u32(..800) > 0 {
        true => rng.i8(-36..=36) as u8 ^ if dtype == DType::U8 { 128 } else { 0 },
        false => [0, 127, 128, 255, 255, rng.u8(..)][rng.usize(..6)],
    };
    Tensor::from_bytes(dtype, shape.to_vec(), (0..shape.iter().product()).map(byte).collect()).unwrap()
}

fn quantization(rng: &mut Rng) -> Quantization {
    let dtype = byte_type(rng);
    let zero_point = rng.i32(0..256) - if dtype == DType::I8 { 128 } else { 0 };
    Quantization { scale: rng.choice([1.0, 0.5, 0.37]).unwrap(), zero_point, dtype }
}

/// Factors of these shapes, and their zero points.
fn factors(rng: &mut Rng, shapes: [&[usize]; 2], columns: usize) -> [Option<Tensor>; 4] {
    let (left, right, calm, zeros) = (byte_type(rng), byte_type(rng), rng.u32(..3) > 0, [pick(rng, [1, columns])]);
    let (x, weights) = (bytes(rng, left, shapes[0], false), bytes(rng, right, shapes[1], calm));
    let x_zero = rng.bool().then(|| bytes(rng, left, &[], false));
    [Some(x), Some(weights), x_zero, rng.bool().then(|| bytes(rng, right, &zeros, calm))]
}

/// Each step of the epilogue, or not.
fn finished(rng: &mut Rng, convolution: Option<Op>, factors: [Option<Tensor>; 4]) -> (Op, Vec<Option<Tensor>>) {
    let [x, weights, x_zero, weights_zero] = factors;
    let sums = QuantizedProduct { convolution, ending: Ending::Sums, ..QuantizedProduct::default() };
    let views = [&x, &weights].map(|it| it.as_ref().map(Tensor::view));
    let shape = build(&sums.op(), 2, 1).unwrap().sizes(&views).map(|mut shapes| shapes.remove(0).unwrap());
    let Some(shape) = shape.ok().filter(|_| rng.u32(..6) > 0) else {
        return (sums.op(), vec![x, weights, None, None, None, x_zero, weights_zero]);
    };
    let [rounding, residual, result] = [(); 3].map(|()| rng.bool().then(|| quantization(rng)));
    // GELU is not exact, so bytes after it could differ.
    let activations = [None, Some("Relu"), Some(if result.is_some() { "Abs" } else { "Gelu" })];
    let activation = rng.choice(activations).flatten().map(|name| Formula::unary(Op::new(name)));
    let ending = result.map_or(Ending::Floats, Ending::Bytes);
    let step = QuantizedProduct { rounding, residual, activation, ending, ..sums };
    let columns = shape[shape.len() - 1];
    let scales = (0..pick(rng, [1, columns])).map(|_| rng.choice([1.0 / 512.0, 1e-4, -3e-3]).unwrap());
    let scales = Tensor::vector(scales.collect::<Vec<f32>>());
    let offsets = match rng.u32(..3) {
        0 => None,
        1 => Some(noise(rng, &[columns])),
        _ => Some(Tensor::vector((0..columns).map(|_| rng.i32(-9999..9999)).collect())),
    };
    let residual = match residual {
        Some(residual) => Some(bytes(rng, residual.dtype, &shape, true)),
        None => rng.bool().then(|| noise(rng, &shape)),
    };
    let bias = rng.bool().then(|| noise(rng, &[columns]));
    (step.op(), vec![x, weights, bias, residual, Some(scales), x_zero, weights_zero, offsets])
}

#[test]
fn products() {
    check(160, |rng| {
        let mut sizes = [pick(rng, [1, 2, 9, 11, 16]), pick(rng, [1, 2, 16, 33]), pick(rng, [1, 16, 37, 64, 90])];
        sizes[rng.usize(..2)] *= pick(rng, [1, 1, 34]);
        let [rows, depth, columns] = sizes;
        let factors = factors(rng, [&[rows, depth], &[depth, columns]], columns);
        if rng.u32(..3) == 0 { (Op::new("MatMulInteger"), factors.into()) } else { finished(rng, None, factors) }
    });
}

#[test]
fn stacks_of_products() {
    check(40, |rng| {
        let [rows, depth, columns] = [pick(rng, [1, 9, 70]), pick(rng, [0, 1, 32, 45]), pick(rng, [1, 32, 70])];
        let mut operands = Vec::new();
        for shape in [vec![2, 3, rows, depth], vec![2, pick(rng, [1, 3, 3, 3]), depth, columns]] {
            let dtype = byte_type(rng);
            operands.extend([bytes(rng, dtype, &shape, false), Tensor::scalar(0.03f32), bytes(rng, dtype, &[], false)]);
        }
        let dtype = byte_type(rng);
        operands.extend([Tensor::scalar(1.7f32), bytes(rng, dtype, &[], true)]);
        (Op::new("QLinearMatMul"), operands.into_iter().map(Some).collect())
    });
}

#[test]
fn convolutions() {
    check(240, |rng| {
        let (op, kernel, image) = windowed(rng, "ConvInteger");
        let depthwise = [pick(rng, [2, 16, 21, 80]), 1, 1];
        let grouped = [pick(rng, [1, 1, 3, 8]), pick(rng, [1, 3, 4, 16, 19]), pick(rng, [1, 4, 5, 16, 20])];
        let wide = [pick(rng, [1, 2]), pick(rng, [3, 16]), 70];
        let [groups, channels, filters] = rng.choice([depthwise, grouped, grouped, wide]).unwrap();
        let shape = [&[rng.usize(1..3)], &image[..], &[groups * channels]].concat();
        let factors = factors(rng, [&shape, &[&[groups * filters, channels], &kernel[..]].concat()], groups * filters);
        finished(rng, Some(op.with("group", groups as i64)), factors)
    });
}

#[test]
fn conversions() {
    check(120, |rng| {
        let (shape, dtype) = ([pick(rng, [1, 7, 40]), pick(rng, [1, 33, 1500])], byte_type(rng));
        let parameters = [Tensor::scalar(rng.choice([0.013f32, 0.5]).unwrap()), bytes(rng, dtype, &[], false)];
        let odd = rng.choice([0.0, f32::NAN, -70.0]).unwrap();
        let floats = sprinkled(rng, &shape, &[odd, 0.25, -0.75]);
        let (op, operands) = match rng.u32(..4) {
            0 => (Op::new("DynamicQuantizeLinear"), vec![floats]),
            1 => (Op::new("QuantizeLinear"), [&[floats][..], &parameters[..rng.usize(1..3)]].concat()),
            2 => (Op::new("DequantizeLinear"), [&[bytes(rng, dtype, &shape, false)][..], &parameters].concat()),
            _ => {
                let formula = Formula::unary(RoundTrip { there: quantization(rng), scale_back: 0.3 }.op());
                (Pointwise { formula }.op(), vec![sprinkled(rng, &shape, &[odd, 0.5, 1.5, 300.0])])
            }
        };
        (op, operands.into_iter().map(Some).collect())
    });
}

#[test]
fn pooling() {
    check(100, |rng| {
        let ((op, _, image), dtype) = (windowed(rng, "MaxPool"), byte_type(rng));
        let shape = [&[rng.usize(1..3)], &image[..], &[pick(rng, [1, 16, 64, 149])]].concat();
        let calm = rng.bool();
        (ChannelsLast::wrap(&op.with("ceil_mode", rng.bool())), vec![Some(bytes(rng, dtype, &shape, calm))])
    });
}

#[test]
fn transposes() {
    check(80, |rng| {
        let shape = [rng.usize(1..4), pick(rng, [3, 3, 4]), pick(rng, [1, 5, 130]), pick(rng, [1, 7, 111])];
        let mut order = ChannelsLast::entering(4);
        if rng.bool() {
            rng.shuffle(&mut order);
        }
        let pixels = if rng.bool() { noise(rng, &shape) } else { bytes(rng, DType::I8, &shape, true) };
        (Op::new("Transpose").with("perm", order), vec![Some(pixels)])
    });
}
