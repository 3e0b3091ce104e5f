//! Vector maths. NaN goes through every function that does not quantise, and the tests hold each to its stated error.

use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use crate::simd::{Floats, Select, Simd, SimdBase, SimdFloat, Wide, splat};

/// Adding this rounds a small number to a whole one, and leaves that, plus the exponent's bias, in the low bits.
const ROUNDER: f32 = 12_582_912.0 + 127.0;
/// Minimax fits, lowest power first, of e^r for |r| ≤ ln(2)/2 and of 2^f for |f| ≤ 1/2. Relative error 1e-7.
const EXP: [f32; 6] = [1.0, 0.9999997, 0.49999145, 0.1666764, 0.041898414, 0.008290239];
const EXP2: [f32; 6] = [1.0, LN_2 - 1.8e-7, 0.24022242, 0.055507336, 0.009671518, 0.0013264742];
/// A weighted minimax fit of log2 Φ(−t), which falls steadily as far as `TAIL_END`.
const LOG2_TAIL: [f32; 7] = [-1.0, -1.1511196, -0.45905954, -0.052986376, 0.0077859843, -0.00067496754, 2.1928807e-5];
const TAIL_END: f32 = 12.0;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: Wide<S>, coefficients: [f32; N]) -> Wide<S> {
    polynomials(simd, [x], coefficients)[0]
}

/// Several in step, since one alone is a chain that leaves the multipliers waiting.
#[inline(always)]
fn polynomials<S: Simd, V: Floats<S>, const M: usize, const N: usize>(
    simd: S,
    xs: [V; M],
    coefficients: [f32; N],
) -> [V; M] {
    let mut sums = [V::splat(simd, coefficients[N - 1]); M];
    for power in (0..N - 1).rev() {
        for (sum, x) in sums.iter_mut().zip(xs) {
            *sum = sum.mul_add(x, V::splat(simd, coefficients[power]));
        }
    }
    sums
}

/// `x`, but no less than `bound`. Only a NaN in `x` is kept.
#[inline(always)]
pub fn at_least<S: Simd, V: Floats<S>>(x: V, bound: V) -> V {
    // On x86, the maximum of NaN and a number, or of two zeros, is the second operand.
    if cfg!(target_arch = "x86_64") { bound.max(x) } else { x.simd_lt(bound).select(bound, x) }
}

#[inline(always)]
pub fn at_most<S: Simd, V: Floats<S>>(x: V, bound: V) -> V {
    if cfg!(target_arch = "x86_64") { bound.min(x) } else { x.simd_gt(bound).select(bound, x) }
}

/// The greater of two, or NaN if either is. Of two zeros it is the second, as in plain evaluation.
#[inline(always)]
pub fn greatest<S: Simd, V: Floats<S>>(a: V, b: V) -> V {
    a.is_nan().select(a, at_least(b, a))
}

#[inline(always)]
pub fn least<S: Simd, V: Floats<S>>(a: V, b: V) -> V {
    a.is_nan().select(a, at_most(b, a))
}

/// Adding this rounds a small number to a whole one, even at a tie, and leaves that in the low bits.
pub const ROUNDING_SHIFT: f32 = (3 << 22) as f32;

/// [`nearest_within`], plus [`ROUNDING_SHIFT`].
#[inline(always)]
pub fn shifted_within<S: Simd>(simd: S, x: Wide<S>, [least, most]: [Wide<S>; 2]) -> Wide<S> {
    // On x86, the maximum of NaN and a number is the second operand.
    let x = if cfg!(target_arch = "x86_64") { x.max(least) } else { x.simd_gt(least).select(x, least) };
    x.min(most) + Wide::splat(simd, ROUNDING_SHIFT)
}

/// The nearest whole number between two small ones. As in quantising, NaN gives the least.
#[inline(always)]
pub fn nearest_within<S: Simd>(simd: S, x: Wide<S>, bounds: [Wide<S>; 2]) -> Wide<S> {
    shifted_within(simd, x, bounds) - Wide::splat(simd, ROUNDING_SHIFT)
}

/// 2^n, from `n + ROUNDER`.
#[inline(always)]
fn power_of_two<S: Simd>(rounded: Wide<S>) -> Wide<S> {
    Wide::from_bits(rounded.to_bits() << 23)
}

/// Splits e^x into 2^n and the rest, and gives `n + ROUNDER` with that rest.
#[inline(always)]
fn reduced_exp<S: Simd>(simd: S, x: Wide<S>) -> (Wide<S>, Wide<S>) {
    let rounded = x.mul_add(Wide::splat(simd, LOG2_E), Wide::splat(simd, ROUNDER));
    let n = rounded - Wide::splat(simd, ROUNDER);
    // ln 2 in two parts, the first short enough for its product with n to be exact.
    let rest = n.mul_add(Wide::splat(simd, 2.1219444e-4), n.mul_add(Wide::splat(simd, -355.0 / 512.0), x));
    (rounded, polynomial(simd, rest, EXP))
}

/// e^x for x ≤ 0, within 3e-7 relatively. Results that would be subnormal are 0.
#[inline(always)]
pub fn exp_of_negative<S: Simd>(simd: S, x: Wide<S>) -> Wide<S> {
    let (rounded, rest) = reduced_exp(simd, x);
    x.simd_lt(Wide::splat(simd, -87.3)).select(Wide::splat(simd, 0.0), rest * power_of_two(rounded))
}

/// [`exp_of_negative`] of several vectors in step, with fewer instructions. Within 1e-6 relatively down to −10, and
/// 5e-6 beyond, where the weights of a softmax no longer count.
#[inline(always)]
pub fn exps_of_negative<S: Simd, const N: usize>(simd: S, mut xs: [S::f32s; N]) -> [S::f32s; N] {
    let (log2_e, rounder) = (splat(simd, LOG2_E), splat(simd, ROUNDER));
    let mut rounded = xs;
    for (x, rounded) in xs.iter_mut().zip(&mut rounded) {
        // This rounds to 2^−127, whose bits are those of 0.
        let bounded = at_least(*x, splat(simd, -88.0));
        *rounded = bounded.mul_add(log2_e, rounder);
        *x = bounded.mul_add(log2_e, rounder - *rounded);
    }
    let mut sums = polynomials(simd, xs, EXP2);
    for (sum, rounded) in sums.iter_mut().zip(rounded) {
        *sum *= S::f32s::from_bits(rounded.to_bits() << 23);
    }
    sums
}

/// Within 3e-7 relatively, overflow and subnormals included.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: Wide<S>) -> Wide<S> {
    let (rounded, rest) = reduced_exp(simd, at_most(at_least(x, Wide::splat(simd, -105.0)), Wide::splat(simd, 89.0)));
    // 2^n itself may be out of range, but its halves are not.
    let half = (rounded - Wide::splat(simd, ROUNDER)).mul_add(Wide::splat(simd, 0.5), Wide::splat(simd, ROUNDER));
    rest * power_of_two(half) * power_of_two(rounded - half + Wide::splat(simd, ROUNDER))
}

/// Within 5e-7 relatively.
#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: Wide<S>) -> Wide<S> {
    let (one, decay) = (Wide::splat(simd, 1.0), exp_of_negative(simd, -x.abs()));
    x.simd_lt(Wide::splat(simd, 0.0)).select(decay, one) / (one + decay)
}

/// Within 6e-7 relatively.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: Wide<S>) -> Wide<S> {
    let (one, decay) = (Wide::splat(simd, 1.0), exp_of_negative(simd, x.abs() * Wide::splat(simd, -2.0)));
    let series = x * polynomial(simd, x * x, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0]);
    x.abs().simd_lt(Wide::splat(simd, 0.3)).select(series, ((one - decay) / (one + decay)).copysign(x))
}

/// Φ(−t) for 0 ≤ t ≤ `TAIL_END`.
#[inline(always)]
fn normal_tails<S: Simd, const N: usize>(simd: S, ts: [Wide<S>; N]) -> [Wide<S>; N] {
    let (mut exponents, mut powers) = (polynomials(simd, ts, LOG2_TAIL), ts);
    for (exponent, power) in exponents.iter_mut().zip(&mut powers) {
        let rounded = *exponent + Wide::splat(simd, ROUNDER);
        (*exponent, *power) = (*exponent - (rounded - Wide::splat(simd, ROUNDER)), power_of_two(rounded));
    }
    for (power, rest) in powers.iter_mut().zip(polynomials(simd, exponents, EXP2)) {
        *power *= rest;
    }
    powers
}

/// Within 1e-6 relatively.
#[inline(always)]
pub fn erf<S: Simd>(simd: S, x: Wide<S>) -> Wide<S> {
    let [tail] = normal_tails(simd, [at_most(x.abs() * Wide::splat(simd, SQRT_2), Wide::splat(simd, TAIL_END))]);
    let series = polynomial(simd, x * x, [1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0]);
    let far = tail.mul_add(Wide::splat(simd, -2.0), Wide::splat(simd, 1.0)).copysign(x);
    x.abs().simd_lt(Wide::splat(simd, 0.5)).select(x * Wide::splat(simd, FRAC_2_SQRT_PI) * series, far)
}

/// x Φ(x), as max(x, 0) − |x| Φ(−|x|). Within 1e-6 relatively or 3e-7 absolutely.
#[inline(always)]
pub fn gelus<S: Simd, const N: usize>(simd: S, mut xs: [Wide<S>; N]) -> [Wide<S>; N] {
    let mut ts = xs;
    for t in &mut ts {
        *t = t.abs().min(Wide::splat(simd, TAIL_END));
    }
    for ((x, t), tail) in xs.iter_mut().zip(ts).zip(normal_tails(simd, ts)) {
        // This spelling of max(x, 0) is NaN at −∞, as x Φ(x) is. A NaN meets only itself, so its bits are kept.
        let zero = Wide::splat(simd, 0.0);
        *x = (-t).mul_add(tail, at_most(*x, zero).mul_add(zero, at_least(*x, zero)));
    }
    xs
}

/// GELU's tanh form, as x σ(2u). Within 1e-6 relatively or 3e-7 absolutely.
#[inline(always)]
pub fn gelu_tanh<S: Simd>(simd: S, x: Wide<S>) -> Wide<S> {
    const SLOPE: f32 = SQRT_2 * FRAC_2_SQRT_PI;
    x * sigmoid(simd, x * polynomial(simd, x * x, [SLOPE, SLOPE * 0.044715]))
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use super::*;
    use crate::Isa;
    use crate::simd::{MAX_LANES, load_as, store, vectorized};

    #[inline(always)]
    fn apply<S: Simd>(simd: S, function: usize, values: &mut [f32]) {
        for at in (0..values.len()).step_by(MAX_LANES) {
            let x = load_as(simd, values, at, 0.0);
            let y = match function {
                0 => exp(simd, x),
                1 => sigmoid(simd, x),
                2 => tanh(simd, x),
                3 => erf(simd, x),
                4 => gelus(simd, [x])[0],
                _ => gelu_tanh(simd, x),
            };
            store(y, values, at);
        }
    }

    #[test]
    fn exponentials_in_step_keep_their_stated_error() {
        for isa in Isa::available() {
            let of =
                |x: f32| vectorized!(isa, simd => exps_of_negative::<_, 1>(simd, [splat(simd, x)])[0].as_slice()[0]);
            for x in (0..87_000).map(|step| step as f32 / -1000.0) {
                let error = (f64::from(of(x)) / f64::from(x).exp() - 1.0).abs();
                assert!(error <= if x >= -10.0 { 1e-6 } else { 5e-6 }, "{} at {x}: {error}", isa.name());
            }
            assert!(of(-88.0) == 0.0 && of(f32::NEG_INFINITY) == 0.0 && of(f32::NAN).is_nan());
        }
    }

    #[test]
    fn each_function_keeps_its_stated_error() {
        let bounds = [
            (Op::new("Exp"), 3e-7, 2e-45),
            (Op::new("Sigmoid"), 5e-7, 2e-38),
            (Op::new("Tanh"), 6e-7, 2e-45),
            (Op::new("Erf"), 1e-6, 2e-45),
            (Op::new("Gelu"), 1e-6, 3e-7),
            (Op::new("Gelu").with("approximate", "tanh"), 1e-6, 3e-7),
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        let mut inputs = vec![0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN];
        inputs.extend((0..90_000).map(|index| (rng.f32() - 0.5) * [2.0, 16.0, 240.0][index % 3]));
        inputs.extend((0..10_000).map(|_| f32::from_bits(rng.u32(..))));
        let wide = Tensor::vector(inputs.iter().map(|&x| f64::from(x)).collect());
        for (function, (op, relative, absolute)) in bounds.into_iter().enumerate() {
            let exact = millrace_ops::evaluate(&op, &[Some(wide.view())]).unwrap();
            for isa in Isa::available() {
                let mut values = inputs.clone();
                vectorized!(isa, simd => apply(simd, function, &mut values));
                for ((x, &got), &want) in inputs.iter().zip(&values).zip(exact.data::<f64>()) {
                    let near = (f64::from(got) - want).abs() <= (relative * want.abs()).max(absolute);
                    assert!(
                        near || got == want as f32 || (got.is_nan() && want.is_nan()),
                        "{} {}({x}) = {got}, not {want}",
                        isa.name(),
                        op.name
                    );
                }
            }
        }
    }
}
