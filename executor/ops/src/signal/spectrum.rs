//! `DFT` and `STFT`. The last axis of a signal holds a real part, and may hold an imaginary one.

use millrace_ir::{DType, Dim, Result, Shape, bail, ensure, show_shape};

use super::fft::{Complex, Fft};
use crate::number::Float;
use crate::pace::Pace;
use crate::pointwise::{Built, rows_if_configured};
use crate::shape::{check_shape, extents, positive_dim, ranked};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index, with_float};

fn check_parts(parts: &Dim, must_be_real: bool) -> Result<()> {
    let is_complex = parts.differs(&Dim::ONE);
    ensure!(!is_complex || !parts.differs(&2.into()), "the last axis has size {parts}, but must have 1 or 2");
    ensure!(!is_complex || !must_be_real, "a complex signal has no one-sided spectrum");
    Ok(())
}

fn bins(length: Dim, onesided: bool) -> Dim {
    if onesided { length.div_floor(&2.into()) + 1 } else { length }
}

fn read<T: Float>(signal: &[T], parts: usize, at: usize) -> Complex {
    Complex { re: signal[at * parts].as_f64(), im: if parts == 2 { signal[at * 2 + 1].as_f64() } else { 0.0 } }
}

fn write<T: Float>(to: &mut [T], parts: usize, at: usize, point: Complex) {
    to[at * parts..][..parts].iter_mut().zip([point.re, point.im]).for_each(|(to, part)| *to = T::from_f64(part));
}

/// Transforms line after line of one length.
struct Lines<'a> {
    fft: Fft,
    line: Vec<Complex>,
    length: usize,
    pace: Pace<'a>,
}

impl<'a> Lines<'a> {
    fn new(length: usize, operands: &Inputs<'a>, result: &Output<'_>) -> Result<Self> {
        result.admit(DType::F64, &[length, Fft::NUMBERS_PER_POINT])?;
        Ok(Self { fft: Fft::new(length), line: Vec::new(), length, pace: Pace::new(operands) })
    }

    fn spectrum(&mut self, point: impl Fn(usize) -> Complex) -> Result<&[Complex]> {
        self.pace.spend(32 * self.length)?;
        self.line.clear();
        self.line.extend((0..self.length).map(point));
        self.fft.transform(&mut self.line);
        Ok(&self.line)
    }
}

pub(super) struct Dft {
    inverse: bool,
    onesided: bool,
}

impl Dft {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let (inverse, onesided) = (attributes.flag("inverse", false)?, attributes.flag("onesided", false)?);
        Ok(Box::new(Self { inverse, onesided }))
    }

    /// Whether the operand is half of a real signal's spectrum.
    fn restores_real(&self) -> bool {
        self.inverse && self.onesided
    }

    fn axis(written: i64, rank: usize) -> Result<usize> {
        let axis = axis_index(written, rank)?;
        ensure!(axis + 1 < rank, "axis {written} holds the real and imaginary parts, so it cannot be transformed");
        Ok(axis)
    }

    fn known_axis(operands: &Facts<'_>) -> Inferred<Option<usize>> {
        let written = if operands.has(2) { operands.dim(2)?.known() } else { Some(-2) };
        Ok(written.map(|axis| Self::axis(axis, operands.rank(0))).transpose()?)
    }

    fn transform<T: Float>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (from, shape, signal) = (operands.get(0)?.shape, result.shape()?, operands.numbers::<T>(0)?);
        let last = from.len() - 1;
        let axis = Self::axis(operands.optional_scalar(2)?.unwrap_or(-2), from.len())?;
        let ((outer, given, inner), kept) = (extents(&from[..last], axis), shape[axis]);
        let length = operands.optional_scalar::<u64>(1)?.map_or(if self.inverse { kept } else { given }, |it| it as _);
        let mut lines = Lines::new(length, operands, result)?;
        result.compute(|to: &mut [T]| {
            for (outer, lane) in (0..outer).flat_map(|outer| (0..inner).map(move |lane| (outer, lane))) {
                let point = |at| match at < given {
                    true => read(&signal, from[last], (outer * given + at) * inner + lane),
                    false => Complex::default(),
                };
                // Between two conjugations, the forward transform is the inverse.
                let spectrum = lines.spectrum(|at| match self.inverse {
                    true if self.onesided && 2 * at > length => point(length - at),
                    true => point(at).conjugate(),
                    false => point(at),
                })?;
                for (at, &point) in spectrum[..kept].iter().enumerate() {
                    let point = if self.inverse { point.conjugate().scaled(1.0 / length as f64) } else { point };
                    write(to, shape[last], (outer * kept + at) * inner + lane, point);
                }
            }
            Ok(())
        })
    }
}

impl Operator for Dft {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional_index(1)?;
        operands.optional_index(2)?;
        Ok(vec![operands.float(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let signal = operands.shape(0)?;
        let [leading @ .., _, parts] = signal else { bail!("shape {} holds no signal", show_shape(signal)) };
        check_parts(parts, self.onesided && !self.inverse)?;
        let mut shape = vec![Dim::Unknown; leading.len() + 1];
        if let Some(axis) = Self::known_axis(operands)? {
            let length = match &signal[axis] {
                _ if operands.has(1) => operands.dim(1)?,
                size if self.restores_real() => (size - 1) * 2,
                size => size.clone(),
            };
            ensure!(!length.at_most(&Dim::ZERO), "the transform's length is {length}, but must be positive");
            shape.clone_from_slice(&signal[..=leading.len()]);
            shape[axis] = bins(length, self.onesided && !self.inverse);
        }
        shape.push(if self.restores_real() { Dim::ONE } else { 2.into() });
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.transform::<T>(operands, &mut results[0]))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, Self::known_axis(operands).ok().flatten().unwrap_or(0))
    }
}

pub(super) struct Stft {
    onesided: bool,
}

impl Stft {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self { onesided: attributes.flag("onesided", true)? }))
    }

    fn transform<T: Float>(operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (from, shape, signal) = (operands.get(0)?.shape, result.shape()?, operands.numbers::<T>(0)?);
        let (samples, parts, frames) = (from[1], from.get(2).copied().unwrap_or(1), shape[1]);
        let (step, window) = (operands.scalar::<u64>(1)? as usize, operands.optional_numbers::<f64>(2));
        let stated = operands.optional_scalar::<u64>(3)?.map(|length| length as usize);
        let length = stated.or(window.as_ref().map(|window| window.len())).unwrap_or(samples);
        let mut lines = Lines::new(length, operands, result)?;
        result.compute(|to: &mut [T]| {
            for (frame, to) in to.chunks_exact_mut(2 * shape[2]).enumerate() {
                let start = frame / frames * samples + frame % frames * step;
                let weight = |at: usize| window.as_ref().map_or(1.0, |window| window[at]);
                let spectrum = lines.spectrum(|at| read(&signal, parts, start + at).scaled(weight(at)))?;
                spectrum[..shape[2]].iter().enumerate().for_each(|(at, &point)| write(to, 2, at, point));
            }
            Ok(())
        })
    }
}

impl Operator for Stft {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.float(0)?;
        operands.index(1)?;
        operands.optional_exactly(2, dtype)?;
        operands.optional_index(3)?;
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        // PyTorch exports a real signal without its last axis.
        let [batch, samples, parts] = match operands.shape(0)? {
            [batch, samples] => [batch.clone(), samples.clone(), Dim::ONE],
            _ => ranked(operands, 0)?,
        };
        check_parts(&parts, self.onesided)?;
        let length = match (operands.has(2), operands.has(3)) {
            (_, true) => operands.dim(3)?,
            (true, false) => Dim::product(operands.shape(2)?),
            (false, false) => samples.clone(),
        };
        if operands.has(2) {
            check_shape(operands, 2, std::slice::from_ref(&length))?;
        }
        ensure!(!length.at_most(&Dim::ZERO), "the frame's length is {length}, but must be positive");
        let slack = &samples - &length;
        ensure!(!slack.at_most(&(-1).into()), "a frame of {length} does not fit a signal of {samples}");
        let frames = slack.div_floor(&positive_dim(operands, 1, "frame_step")?) + 1;
        Ok(vec![vec![batch, frames, bins(length, self.onesided), 2.into()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => Self::transform::<T>(operands, &mut results[0]))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, 1)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::*;

    fn number(value: i64) -> Option<Tensor> {
        Some(Tensor::scalar(value))
    }

    #[test]
    fn transforms_and_their_inverses() {
        let dft = |inverse: i64, onesided: i64| Op::new("DFT").with("inverse", inverse).with("onesided", onesided);
        let (ramp, spectrum) = (|| counting(&[4, 1]), [6., 0., -2., 2., -2., 0., -2., -2.]);
        let (whole, half) = (|| floats(&[4, 2], &spectrum), || floats(&[3, 2], &spectrum[..6]));
        let columns = floats(&[2, 2, 2], &[2., 0., 4., 0., -2., 0., -2., 0.]);
        check([
            case(dft(0, 0), [ramp()]).gives([whole()]),
            case(dft(0, 1), [ramp()]).gives([half()]),
            case(dft(1, 0), [whole()]).gives([floats(&[4, 2], &[0., 0., 1., 0., 2., 0., 3., 0.])]),
            case(dft(1, 1), [half()]).gives([ramp()]),
            case(dft(1, 1), [Some(floats(&[1, 2], &[3., 9.])), number(3)]).gives([floats(&[3, 1], &[1.; 3])]),
            case(dft(0, 0), [Some(ramp()), number(2)]).gives([floats(&[2, 2], &[1., 0., -1., 0.])]),
            case(dft(0, 1), [Some(counting(&[2, 1])), number(4)]).gives([floats(&[3, 2], &[1., 0., 0., -1., -1., 0.])]),
            case(dft(0, 0), [Some(counting(&[2, 2, 1])), None, number(0)]).gives([columns]),
            case(dft(0, 1), [whole()]).fails("no one-sided spectrum"),
            case(dft(0, 0), [counting(&[2, 3])]).fails("must have 1 or 2"),
            case(dft(0, 0), [Some(ramp()), None, number(-1)]).fails("cannot be transformed"),
            case(dft(0, 0), [Some(ramp()), number(0)]).fails("must be positive"),
            case(dft(0, 0), [Some(ramp()), number(1 << 40)]).fails("memory limit"),
        ]);
    }

    #[test]
    fn frames_are_windowed() {
        let stft = |shape: &[usize], step, window: Option<&[f32]>, length| {
            let window = window.map(|window| Tensor::vector(window.to_vec()));
            case(Op::new("STFT"), [Some(counting(shape)), number(step), window, length])
        };
        check([
            stft(&[1, 5, 1], 2, None, number(2)).gives([floats(&[1, 2, 2, 2], &[1., 0., -1., 0., 5., 0., -1., 0.])]),
            stft(&[2, 2], 9, Some(&[2., 1.]), None).gives([floats(&[2, 1, 2, 2], &[1., 0., -1., 0., 7., 0., 1., 0.])]),
            stft(&[1, 1, 1], 1, None, None).gives([floats(&[1, 1, 1, 2], &[0., 0.])]),
            stft(&[1, 5, 1], 0, None, None).fails("frame_step is 0"),
            stft(&[1, 5, 1], 1, None, number(6)).fails("does not fit"),
            stft(&[1, 5, 1], 1, Some(&[1.]), number(2)).fails("must have [2]"),
        ]);
    }
}
