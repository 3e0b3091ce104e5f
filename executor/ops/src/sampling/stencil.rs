//! Interpolation at fractional places. Each place's pixels and weights are found once, and serve every channel.

use millrace_ir::{Error, Result};

use crate::number::Float;

/// How many places are worth holding at a time.
pub(crate) const PLACES: usize = 256;

/// A place has a pixel for each combination of its axes' pixels, so their number is exponential in this.
const MAX_AXES: usize = 5;

pub(crate) fn check_axes(axes: usize) -> Result<()> {
    match axes {
        ..=MAX_AXES => Ok(()),
        _ => Err(Error::unsupported(format!("sampling takes up to {MAX_AXES} spatial axes, but there are {axes}"))),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

/// What lies outside the image.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outside {
    Zeros,
    Border,
    /// Mirrored about the outer edges of the first and last pixels.
    EdgeReflection,
    /// Mirrored about their centres.
    CentreReflection,
}

impl Outside {
    fn pixel(self, at: i64, size: usize) -> Option<usize> {
        let size = size as i64;
        let mirrored = |period: i64, turn: i64| at.rem_euclid(period).min(turn - at.rem_euclid(period));
        let inside = match self {
            _ if (0..size).contains(&at) => at,
            _ if size == 0 => return None,
            Self::Zeros => return None,
            Self::Border => at.clamp(0, size - 1),
            Self::EdgeReflection => mirrored(2 * size, 2 * size - 1),
            Self::CentreReflection => mirrored((2 * size - 2).max(1), 2 * size - 2),
        };
        Some(inside as usize)
    }
}

/// Keys' cubic with a slope of -3/4, at a distance of up to 2.
fn cubic(distance: f64) -> f64 {
    match distance <= 1.0 {
        true => (1.25 * distance - 2.25) * distance * distance + 1.0,
        false => -0.75 * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
    }
}

pub(crate) struct Stencils<T> {
    interpolation: Interpolation,
    outside: Outside,
    /// The offset and weight of each pixel, place after place.
    taps: Vec<(usize, T)>,
    counts: Vec<usize>,
}

impl<T: Float> Stencils<T> {
    pub fn new(interpolation: Interpolation, outside: Outside) -> Self {
        Self { interpolation, outside, taps: Vec::new(), counts: Vec::new() }
    }

    pub fn clear(&mut self) {
        self.taps.clear();
        self.counts.clear();
    }

    /// Multiplications that [`Self::sample`] does.
    pub fn work(&self) -> usize {
        self.taps.len() + self.counts.len()
    }

    /// Adds a place in an image of these sizes. `position` gives each axis, with pixel centres on whole numbers.
    pub fn add(&mut self, sizes: &[usize], scale: T, position: impl Fn(usize) -> T) {
        const FAR: f64 = 1e15;
        let start = self.taps.len();
        self.taps.push((0, scale));
        for (axis, &size) in sizes.iter().enumerate() {
            let position = position(axis).as_f64().clamp(-FAR, FAR);
            let (below, past) = (position.floor() as i64, position - position.floor());
            let (first, weights): (_, &[f64]) = match self.interpolation {
                Interpolation::Nearest => (position.round_ties_even() as i64, &[1.0]),
                Interpolation::Linear => (below, &[1.0 - past, past]),
                Interpolation::Cubic => (below - 1, &[1.0 + past, past, 1.0 - past, 2.0 - past].map(cubic)),
            };
            let end = self.taps.len();
            for (at, &weight) in (first..).zip(weights) {
                let Some(pixel) = self.outside.pixel(at, size) else { continue };
                for tap in start..end {
                    let (offset, so_far) = self.taps[tap];
                    self.taps.push((offset * size + pixel, so_far * T::from_f64(weight)));
                }
            }
            self.taps.drain(start..end);
        }
        self.counts.push(self.taps.len() - start);
    }

    /// The offset of each place's first pixel, if it has any.
    pub fn first_pixels(&self) -> impl Iterator<Item = Option<usize>> {
        self.places().map(|taps| taps.first().map(|tap| tap.0))
    }

    /// Writes one channel's value at each place.
    pub fn sample(&self, plane: &[T], to: &mut [T]) {
        for (to, taps) in to.iter_mut().zip(self.places()) {
            *to = taps.iter().fold(T::ZERO, |sum, &(offset, weight)| sum + plane[offset] * weight);
        }
    }

    fn places(&self) -> impl Iterator<Item = &[(usize, T)]> {
        self.counts.iter().scan(&self.taps[..], |rest, &count| rest.split_off(..count))
    }
}
