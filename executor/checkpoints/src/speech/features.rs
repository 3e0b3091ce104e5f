//! Log-mel features as nodes, which give what `WhisperFeatureExtractor` does.

use std::f64::consts::{LOG10_E, TAU};

use millrace_ir::{Op, Result, Tensor, heap};
use millrace_media::PREPROCESSOR_FILES;
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use crate::Files;
use crate::config::Config;

const MAX_FRAME_SAMPLES: usize = 4096;
/// The encoder's second convolution halves the frames.
pub(crate) const FRAMES_A_POSITION: usize = 2;
const TOP_HERTZ: f64 = 8000.0;
const LEAST_POWER: f64 = 1e-10;
/// Features reach so many powers of ten below a window's loudest.
const DECADES: f64 = 8.0;

/// How a window of samples becomes frames of features.
#[derive(Clone, Copy)]
pub(crate) struct Features {
    pub sample_rate: usize,
    pub hop: usize,
    frame_samples: usize,
    bands: usize,
    frames: usize,
}

impl Features {
    /// The network decides the sizes of the features, and the preprocessor must agree.
    pub fn read(config: &Config, files: &Files) -> Result<Self> {
        // `transformers` 5 saves it within the processor's file.
        let [alone, whole] = PREPROCESSOR_FILES.map(|name| Config::of_file(files, name));
        let own = alone?.updated(whole?.section("feature_extractor")?);
        own.refuse_unless("feature_extractor_type", &["\"WhisperFeatureExtractor\""])?;
        own.refuse_unless("dither", &["0", "0.0"])?;
        own.refuse_unless("do_normalize", &["false"])?;
        own.refuse_unless("padding_side", &["\"right\""])?;
        own.refuse_unless("padding_value", &["0", "0.0"])?;
        let (bands, frames) = Self::shape(config)?;
        let (sample_rate, hop) = (own.size("sampling_rate", 16_000)?, own.size("hop_length", 160)?);
        let frame_samples = own.size("n_fft", 400)?;
        if own.size("feature_size", bands)? != bands {
            return Err(own.invalid("feature_size", &format!("the model's num_mel_bins, {bands}")));
        }
        if frame_samples % 2 == 1 || !(hop..=MAX_FRAME_SAMPLES.min(frames * hop / 2)).contains(&frame_samples) {
            let advice = format!("; it must be even, and from hop_length to {MAX_FRAME_SAMPLES} or half a window");
            return Err(own.unsupported("n_fft", &advice));
        }
        if own.optional_size("chunk_length")?.is_some_and(|seconds| seconds * sample_rate != frames * hop) {
            return Err(
                own.invalid("chunk_length", &format!("the seconds of the model's {frames} frames of {hop} samples"))
            );
        }
        Ok(Self { sample_rate, hop, frame_samples, bands, frames })
    }

    /// The bands and the frames that a network takes.
    pub fn shape(config: &Config) -> Result<(usize, usize)> {
        Ok((config.size("num_mel_bins", 80)?, FRAMES_A_POSITION * config.size("max_source_positions", 1500)?))
    }

    /// How many vectors the encoder makes of a window.
    pub fn positions(self) -> usize {
        self.frames / FRAMES_A_POSITION
    }

    pub fn window_samples(self) -> usize {
        self.frames * self.hop
    }

    /// From `[window_samples]` to `[1, bands, frames]`.
    ///
    /// The Fourier transform is a convolution over rows of one hop each, so it runs on the kernels for products. The
    /// setting `quantize` leaves alone both that and a product whose constant is on the left.
    pub fn draw(self, samples: Wire<'_>) -> Inferred<Wire<'_>> {
        let (Self { hop, frame_samples, frames, .. }, trace) = (self, samples.trace);
        trace.enter("features");
        let (taps, before) = (frame_samples.div_ceil(hop).max(2), frame_samples / 2);
        let pads = trace.list(&[before as i64, ((taps - 1) * hop - before) as i64]);
        let padded = trace.apply(Op::new("Pad").with("mode", "reflect"), [samples, pads])?;
        let rows = padded.reshaped(&[1, frames + taps - 1, hop].map(Into::into))?.transposed(&[0, 2, 1])?;
        let [real, imaginary] = [libm::cos, libm::sin].map(|wave| {
            let part = rows.with("Conv", trace.constant(self.fourier_filters(taps, wave)))?;
            part.with("Mul", part)
        });
        let power = trace.constant(self.mel_filters()).with("MatMul", real?.with("Add", imaginary?)?)?;
        // A comparison, unlike `Max`, keeps the product in FP32 on a GPU. In 16 bits a quiet sound has no power.
        let power = power.with_number("Less", LEAST_POWER)?.select(power.number(LEAST_POWER)?, power)?;
        let level = power.then(Op::new("Log"))?.with_number("Mul", LOG10_E)?;
        let floor = level.reduced("ReduceMax", 0)?.with_number("Sub", DECADES)?;
        level.with("Max", floor)?.with_number("Add", 4)?.with_number("Div", 4)
    }

    fn bins(self) -> usize {
        self.frame_samples / 2 + 1
    }

    /// `[bins, hop, taps]`: a wave of each bin's frequency under a periodic Hann window.
    fn fourier_filters(self, taps: usize, wave: fn(f64) -> f64) -> Tensor {
        let Self { hop, frame_samples, .. } = self;
        let angles = (0..frame_samples).map(|at| TAU * at as f64 / frame_samples as f64);
        let (window, waves): (Vec<_>, Vec<_>) = angles.map(|it| (0.5 - 0.5 * libm::cos(it), wave(it))).unzip();
        let mut filters = heap::filled(0f32, self.bins() * hop * taps);
        for (bin, filter) in filters.chunks_mut(hop * taps).enumerate() {
            for (at, weight) in window.iter().enumerate() {
                filter[at % hop * taps + at / hop] = (weight * waves[bin * at % frame_samples]) as f32;
            }
        }
        Tensor::from_vec(vec![self.bins(), hop, taps], filters)
    }

    /// `[bands, bins]`: triangles of equal area, evenly spaced on Slaney's scale.
    fn mel_filters(self) -> Tensor {
        // The scale is linear up to 15 mels at 1 kHz, and then has 27 to each factor of 6.4.
        let step = libm::log(6.4) / 27.0;
        let top = 15.0 + libm::log(TOP_HERTZ / 1000.0) / step;
        let edge = |index: usize| match top * index as f64 / (self.bands + 1) as f64 {
            mels @ ..15.0 => mels * 1000.0 / 15.0,
            mels => 1000.0 * libm::exp(step * (mels - 15.0)),
        };
        let mut filters = heap::filled(0f32, self.bands * self.bins());
        for (band, filter) in filters.chunks_mut(self.bins()).enumerate() {
            let [low, middle, high] = [band, band + 1, band + 2].map(edge);
            for (bin, weight) in filter.iter_mut().enumerate() {
                let hertz = (bin * (self.sample_rate / 2)) as f64 / (self.bins() - 1) as f64;
                let height = ((hertz - low) / (middle - low)).min((high - hertz) / (high - middle)).max(0.0);
                *weight = (height * 2.0 / (high - low)) as f32;
            }
        }
        Tensor::from_vec(vec![self.bands, self.bins()], filters)
    }
}
