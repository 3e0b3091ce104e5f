//! Values that one kernel or another finds hard.

use fastrand::Rng;
use millrace_ir::{Formula, Op, Tensor, Term};
use millrace_ops::fused::{ChannelsLast, Pointwise};

use crate::harness::{compare, noise, oracle, tuned};

fn mapped(tensor: &Tensor, change: impl Fn(usize, f32) -> f32) -> Tensor {
    let elements = tensor.data::<f32>().iter().enumerate().map(|(at, &x)| change(at, x));
    Tensor::from_vec(tensor.shape().to_vec(), elements.collect())
}

/// Holds each element to its own size, or to `floor` if that is more.
fn agrees(what: &str, op: &Op, operands: &[&Tensor], floor: f64) {
    let operands: Vec<_> = operands.iter().map(|&operand| Some(operand.clone())).collect();
    compare(what, op, &operands, &oracle(op, &operands).unwrap(), |want| 3e-5 * want.abs().max(floor));
}

#[test]
fn a_row_of_equal_numbers_is_normalised_to_its_bias() {
    for (len, value) in [(768, 7.3), (8, 2f32.powi(127)), (2100, f32::MIN), (77, 1e-3), (33, 1e-30), (5, 1e-41)] {
        let [scale, bias] = [1, 2].map(|seed| noise(&mut Rng::with_seed(seed), &[len]));
        let operands = [Tensor::vector(vec![value; len]), scale, bias.clone()].map(Some);
        for (set, result) in tuned(&Op::new("LayerNormalization").with("epsilon", 1e-12), &operands, &bias) {
            assert!(result == bias, "{len} of {value:e} on {set}");
        }
    }
}

#[test]
fn rows_of_any_offset_and_size_are_normalised() {
    let rng = &mut Rng::with_seed(0);
    let offsets = [3.0, 9.0, 30.0, 1e3, 1e5, -1e7].map(|offset| (offset, 1.0));
    let sizes = [1e-41, 1e-25, 1e-17, 1e18, 1e25, 1.7e38].map(|size| (0.0, size));
    for (offset, size) in offsets.into_iter().chain(sizes).chain([(3e38, 1e37)]) {
        for (name, epsilon) in [("LayerNormalization", 1e-5), ("LayerNormalization", 0.0), ("RMSNormalization", 0.0)] {
            for len in [2, 19, 4100] {
                let (x, scale) = (mapped(&noise(rng, &[2, len]), |_, x| offset + size * x), noise(rng, &[len]));
                agrees(&format!("{offset:e} ± {size:e}"), &Op::new(name).with("epsilon", epsilon), &[&x, &scale], 1.0);
            }
        }
    }
}

const SIDE: usize = 13;
const CHANNELS: usize = 32;

/// A convolution that Winograd's method takes, with results near 1, and an image for it.
fn wide_convolution(rng: &mut Rng) -> (Op, Tensor, Tensor) {
    let op = ChannelsLast::wrap(&Op::new("Conv").with("pads", vec![1i64; 4]));
    let weights = mapped(&noise(rng, &[CHANNELS, CHANNELS, 3, 3]), |_, weight| weight / 22.0);
    (op, noise(rng, &[1, SIDE, SIDE, CHANNELS]), weights)
}

#[test]
fn an_odd_number_reaches_only_the_windows_that_hold_it() {
    let rng = &mut Rng::with_seed(0);
    let (op, x, weights) = wide_convolution(rng);
    let clean = oracle(&op, &[Some(x.clone()), Some(weights.clone())]).unwrap();
    let outliers = (4..40).map(|power| 1.5f32.powi(power));
    for odd in outliers.chain([1e9, 1e20, f32::MAX, f32::INFINITY, f32::NAN]) {
        for size in [1.0, 2f32.powi(-80)] {
            let place = rng.usize(..SIDE * SIDE * CHANNELS);
            let spoilt = mapped(&x, |at, x| size * if at == place { odd } else { x });
            let near = |at: usize, unit: usize| (at / unit % SIDE).abs_diff(place / unit % SIDE) <= 1;
            for (set, result) in tuned(&op, &[Some(spoilt), Some(weights.clone())], &clean) {
                for (at, (got, want)) in result.data::<f32>().iter().zip(clean.data::<f32>()).enumerate() {
                    let holds_it = near(at, CHANNELS) && near(at, SIDE * CHANNELS);
                    assert!(holds_it || (got / size - want).abs() < 1e-4, "{odd:e} made {got} of {want} on {set}");
                }
            }
        }
    }
}

#[test]
fn uneven_channels_and_weights_spoil_no_window() {
    let (op, x, weights) = wide_convolution(&mut Rng::with_seed(1));
    let place = (5 * SIDE + 5) * CHANNELS + 1;
    let loud = mapped(&x, |at, x| if at % CHANNELS == 0 || at == place { 1e6 * x } else { x });
    let deaf = mapped(&weights, |at, weight| if at / 9 % CHANNELS == 0 { 1e-6 * weight } else { weight });
    agrees("an outlier beside a channel of another scale", &op, &[&loud, &deaf], 1.0);
    agrees(
        "a blank half",
        &op,
        &[
            &mapped(&x, |at, x| if at < 6 * SIDE * CHANNELS { 0.0 } else { 1e3 + x }),
            &mapped(&weights, |_, it| it.abs()),
        ],
        1e-30,
    );
    for odd in [1e7, 1e36, f32::INFINITY, f32::NAN] {
        agrees(
            &format!("a weight of {odd:e}"),
            &op,
            &[&x, &mapped(&weights, |at, it| if at == 9 { odd } else { it })],
            1.0,
        );
    }
}

#[test]
fn an_odd_image_changes_no_bit_of_its_batch() {
    let (op, x, weights) = wide_convolution(&mut Rng::with_seed(2));
    let odd = mapped(&x, |at, x| if at == 999 { 1e9 } else { x });
    let both = Tensor::from_vec(vec![2, SIDE, SIDE, CHANNELS], [odd.data::<f32>(), x.data()].concat());
    let [first, second, both] = [odd, x, both].map(|x| tuned(&op, &[Some(x.clone()), Some(weights.clone())], &x));
    for (((set, first), (_, second)), (_, both)) in first.iter().zip(&second).zip(&both) {
        assert!([first.data::<f32>(), second.data()].concat() == both.data::<f32>(), "{set}");
    }
}

#[test]
fn weights_that_are_not_finite_meet_padding_as_in_plain_evaluation() {
    let rng = &mut Rng::with_seed(0);
    let padded = |name| Op::new(name).with("pads", vec![1i64; 4]);
    let forms = [
        (padded("Conv").with("group", 16), [16, 1, 3, 3]),
        (padded("Conv"), [1, 16, 3, 3]),
        (padded("ConvTranspose"), [16, 2, 3, 3]),
    ];
    for (op, shape) in forms {
        let weights = mapped(&noise(rng, &shape), |at, weight| if at == 0 { f32::INFINITY } else { weight });
        agrees("an infinite weight", &ChannelsLast::wrap(&op), &[&noise(rng, &[1, 4, 4, 16]), &weights], 10.0);
    }
}

#[test]
fn attention_averages_the_largest_values_and_masked_rows() {
    let rng = &mut Rng::with_seed(0);
    for (queries, guard) in [2, 20].into_iter().flat_map(|queries| [0, 1, 2].map(|guard| (queries, guard))) {
        let op = Op::fused("Attention").with("scale", 0.1).with("nan_to_zero", guard == 1);
        let op = op.with("masked_to_zero", guard == 2);
        let [q, k, v] = [queries, 250, 250].map(|length| noise(rng, &[1, 1, length, 8]));
        agrees("the largest values", &op, &[&q, &k, &mapped(&v, |_, value| 2e38 + 1e37 * value)], 1.0);
        for low in [f32::NEG_INFINITY, f32::MIN] {
            let mask = mapped(&noise(rng, &[queries, 250]), |at, shift| if at < 490 { low } else { shift });
            agrees("NaN queries", &op, &[&mapped(&q, |at, it| if at < 9 { f32::NAN } else { it }), &k, &v, &mask], 1.0);
            agrees("a masked row", &op, &[&q, &k, &v, &mask], 1.0);
            agrees(
                "a masked NaN",
                &op,
                &[&q, &k, &mapped(&v, |at, it| if at == 3 { f32::NAN } else { it }), &mask],
                1.0,
            );
        }
    }
}

const EXTREMES: [f32; 20] = {
    let (infinity, tiny) = (f32::INFINITY, f32::MIN_POSITIVE);
    [
        f32::NAN,
        infinity,
        -infinity,
        f32::MAX,
        f32::MIN,
        tiny,
        -tiny,
        1e-44,
        -1e-44,
        0.0,
        -0.0,
        0.5,
        -0.5,
        1.0,
        -2.5,
        88.5,
        -100.0,
        8_388_609.0,
        -3e9,
        2e19,
    ]
};

/// Every pair of extremes, as rows.
fn pairs() -> Tensor {
    let elements = EXTREMES.iter().flat_map(|&a| EXTREMES.iter().flat_map(move |&b| [a, b]));
    Tensor::from_vec(vec![EXTREMES.len().pow(2), 2], elements.collect())
}

#[test]
fn formulas_take_every_pair_of_extremes() {
    let [a, b] =
        [vec![EXTREMES.len(), 1], vec![EXTREMES.len()]].map(|shape| Tensor::from_vec(shape, EXTREMES.to_vec()));
    let formula = |op: Op, arguments: &[usize]| {
        let mut terms = vec![Term::Operand(0), Term::Operand(1), Term::Scalar(2.0), Term::Scalar(3.0)];
        terms.push(Term::Apply(op, arguments.to_vec()));
        Pointwise { formula: Formula { terms } }.op()
    };
    let grid =
        Tensor::from_vec(vec![EXTREMES.len(); 2], a.data::<f32>().iter().flat_map(|&x| [x; EXTREMES.len()]).collect());

    let unary = "Neg Abs Sqrt Reciprocal Floor Ceil Round Relu LeakyRelu".split(' ').map(|name| (name, &[0][..]));
    let binary = "Add Sub Mul Div Min Max PRelu".split(' ').map(|name| (name, &[0, 1][..]));
    for (name, arguments) in unary.chain(binary).chain([("Clip", &[0, 2, 3][..])]) {
        let (op, operands) = (formula(Op::new(name), arguments), [Some(grid.clone()), Some(b.clone())]);
        let expected = oracle(&op, &operands).unwrap();
        for (set, result) in tuned(&op, &operands, &expected) {
            for (at, (got, want)) in result.data::<f32>().iter().zip(expected.data::<f32>()).enumerate() {
                let same = got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan());
                assert!(same, "{name} of {:?} is {got}, not {want}, on {set}", &pairs().data::<f32>()[2 * at..][..2]);
            }
        }
    }
    let rounded = "Exp Sigmoid Tanh Erf Gelu Swish HardSigmoid HardSwish".split(' ').map(Op::new);
    for op in rounded.chain([Op::new("Gelu").with("approximate", "tanh")]) {
        let floor = if op.is("Gelu") { 1e-2 } else { 1e-30 };
        agrees("extremes", &formula(op, &[0]), &[&grid, &b], floor);
    }
    for power in [2, 3] {
        agrees("extremes", &formula(Op::new("Pow"), &[0, power]), &[&grid, &b], 1e-30);
    }
}

#[test]
fn rows_and_windows_take_every_pair_of_extremes() {
    let (rows, ones) = (pairs(), Tensor::vector(vec![1f32; 2]));
    agrees("extremes", &Op::new("Softmax"), &[&rows], 1e-30);
    for name in ["LayerNormalization", "RMSNormalization"] {
        agrees("extremes", &Op::new(name), &[&rows, &ones], 1e-30);
    }
    let images = rows.clone().reshaped(vec![EXTREMES.len().pow(2), 2, 1]).unwrap();
    for name in ["MaxPool", "AveragePool"] {
        let window = Op::new(name).with("kernel_shape", vec![2i64]).with("pads", vec![1i64, 0]);
        for op in [window, Op::new(&format!("Global{name}"))] {
            agrees("extremes", &ChannelsLast::wrap(&op), &[&images], 1e-30);
        }
    }
    for pair in rows.data::<f32>().chunks(2) {
        agrees(&format!("{pair:?}"), &Op::new("DynamicQuantizeLinear"), &[&Tensor::vector(pair.to_vec())], 0.0);
    }
}
