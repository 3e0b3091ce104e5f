//! The Fourier transform of any length in `n log n` steps.
//!
//! A length with only small factors takes Stockham's passes, which need no reordering. Any other becomes a
//! convolution with a chirp (Bluestein's method), which is done at a power of two.

use std::f64::consts::TAU;
use std::ops::{Add, Mul};

use millrace_ir::heap::{self, Collect};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Complex {
    pub re: f64,
    pub im: f64,
}

impl Complex {
    /// `step / steps` of a clockwise turn.
    fn root(step: usize, steps: usize) -> Self {
        let (im, re) = libm::sincos(-TAU * step as f64 / steps as f64);
        Self { re, im }
    }

    pub fn conjugate(self) -> Self {
        Self { re: self.re, im: -self.im }
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { re: self.re * factor, im: self.im * factor }
    }
}

impl Add for Complex {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self { re: self.re + other.re, im: self.im + other.im }
    }
}

impl Mul for Complex {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self { re: self.re * other.re - self.im * other.im, im: self.re * other.im + self.im * other.re }
    }
}

type Pass = fn(from: &[Complex], to: &mut [Complex], roots: &[Complex], stride: usize);

const PASSES: [(usize, Pass); 5] = [(4, pass::<4>), (2, pass::<2>), (3, pass::<3>), (5, pass::<5>), (7, pass::<7>)];

/// Splits each of `stride` interleaved transforms into `RADIX` shorter ones.
fn pass<const RADIX: usize>(from: &[Complex], to: &mut [Complex], roots: &[Complex], stride: usize) {
    let part = from.len() / RADIX;
    let small: [Complex; RADIX] = std::array::from_fn(|power| roots[power * part]);
    for (start, to) in (0..part).step_by(stride).zip(to.chunks_exact_mut(RADIX * stride)) {
        for lane in 0..stride {
            let terms: [Complex; RADIX] = std::array::from_fn(|term| from[start + lane + term * part]);
            to[lane] = terms[1..].iter().fold(terms[0], |sum, &term| sum + term);
            for out in 1..RADIX {
                let sum = (1..RADIX).fold(terms[0], |sum, term| sum + terms[term] * small[term * out % RADIX]);
                to[out * stride + lane] = sum * roots[start * out];
            }
        }
    }
}

struct Stockham {
    passes: Vec<(usize, Pass)>,
    roots: Vec<Complex>,
    spare: Vec<Complex>,
}

impl Stockham {
    fn new(len: usize) -> Option<Self> {
        let (mut passes, mut rest) = (Vec::new(), len);
        while rest > 1 {
            let pass = PASSES.into_iter().find(|(radix, _)| rest.is_multiple_of(*radix))?;
            passes.push(pass);
            rest /= pass.0;
        }
        let roots = (0..len).map(|step| Complex::root(step, len)).collect_reserved();
        Some(Self { passes, roots, spare: heap::filled(Complex::default(), len) })
    }

    fn transform(&mut self, line: &mut Vec<Complex>) {
        let mut stride = 1;
        for (radix, pass) in &self.passes {
            pass(line, &mut self.spare, &self.roots, stride);
            std::mem::swap(line, &mut self.spare);
            stride *= radix;
        }
    }
}

pub(super) struct Fft {
    inner: Stockham,
    /// Both are empty where `inner` has the length itself.
    chirp: Vec<Complex>,
    chirp_spectrum: Vec<Complex>,
}

impl Fft {
    /// The most `f64`s that a transform and its line take for each point.
    pub const NUMBERS_PER_POINT: usize = 36;

    pub fn new(len: usize) -> Self {
        if let Some(inner) = Stockham::new(len) {
            return Self { inner, chirp: Vec::new(), chirp_spectrum: Vec::new() };
        }
        let padded = (2 * len - 1).next_power_of_two();
        let mut inner = Stockham::new(padded).expect("a power of two has small factors");
        // The square is reduced first, or a large angle would lose its digits.
        let square = |at: usize| ((at as u128).pow(2) % (2 * len as u128)) as usize;
        let chirp: Vec<_> = (0..len).map(|at| Complex::root(square(at), 2 * len)).collect_reserved();
        let mut chirp_spectrum = heap::filled(Complex::default(), padded);
        for (at, point) in chirp.iter().enumerate() {
            let point = point.conjugate().scaled(1.0 / padded as f64);
            (chirp_spectrum[at], chirp_spectrum[(padded - at) % padded]) = (point, point);
        }
        inner.transform(&mut chirp_spectrum);
        Self { inner, chirp, chirp_spectrum }
    }

    /// The forward transform of a line of the length that this was made for.
    pub fn transform(&mut self, line: &mut Vec<Complex>) {
        if self.chirp.is_empty() {
            return self.inner.transform(line);
        }
        line.iter_mut().zip(&self.chirp).for_each(|(point, &chirp)| *point = *point * chirp);
        heap::resize(line, self.chirp_spectrum.len(), Complex::default());
        self.inner.transform(line);
        // Between two conjugations, the forward transform is the inverse.
        line.iter_mut().zip(&self.chirp_spectrum).for_each(|(point, &chirp)| *point = (*point * chirp).conjugate());
        self.inner.transform(line);
        line.truncate(self.chirp.len());
        line.iter_mut().zip(&self.chirp).for_each(|(point, &chirp)| *point = point.conjugate() * chirp);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_agrees_with_the_definition() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in (1..=50).chain([210, 257, 400]) {
            let mut fft = Fft::new(len);
            for _ in 0..2 {
                let signal: Vec<_> = (0..len).map(|_| Complex { re: rng.f64(), im: rng.f64() }).collect();
                let mut spectrum = signal.clone();
                fft.transform(&mut spectrum);
                assert_eq!(spectrum.len(), len);
                for (bin, found) in spectrum.iter().enumerate() {
                    let terms = signal.iter().enumerate().map(|(at, &x)| x * Complex::root(at * bin % len, len));
                    let error = terms.fold(found.scaled(-1.0), Complex::add);
                    assert!(error.re.hypot(error.im) < 1e-11, "bin {bin} of {len} is off by {error:?}");
                }
            }
        }
    }
}
