//! A picture as the tensor that a model takes.

use bytes::Bytes;
use half::f16;
use millrace_ir::{Axis, DType, Error, ErrorKind, Result, Tensor, TensorSpec, bail, ensure};

use crate::{Files, PREPROCESSOR_FILES, Picture, Preprocessor};

/// A model's one input, and how its publisher makes that of a picture.
pub struct PixelFeed {
    pub input: String,
    dtype: DType,
    /// The input's sizes, where they are fixed.
    sizes: Vec<Option<usize>>,
    preprocessor: Preprocessor,
}

impl PixelFeed {
    pub fn of(inputs: &[TensorSpec], files: &Files) -> Result<Self> {
        let preprocessor = Preprocessor::read(files)?.ok_or_else(Self::missing)?;
        let [TensorSpec { name, dtype, shape, .. }] = inputs else {
            let names = Vec::from_iter(inputs.iter().map(|input| &input.name));
            bail!("a picture makes one input, and the model has {names:?}");
        };
        ensure!(matches!(dtype, DType::F32 | DType::F16), "the input '{name}' must be FP32 or FP16 to take a picture");
        let size = |axis: &Axis| if let Axis::Fixed(size) = axis { Some(*size) } else { None };
        let sizes = shape.as_ref().map_or(vec![None; 4], |axes| axes.iter().map(size).collect());
        let feed = Self { input: name.clone(), dtype: *dtype, sizes, preprocessor };
        feed.misfit(feed.preprocessor.fixed_size()).map_or(Ok(feed), |fault| Err(Error::invalid(fault)))
    }

    /// For a model whose files do not say how its pictures are prepared.
    pub fn missing() -> Error {
        Error::invalid(format!("nothing says how its pictures are prepared; upload {} with it", PREPROCESSOR_FILES[0]))
    }

    /// Reads only the file's header, which shows whether the model can take the picture.
    pub fn open(&self, file: Bytes) -> Result<Picture> {
        let picture = Picture::open(file)?;
        let misfit = self.misfit(Some(self.preprocessor.size(&picture)?));
        misfit.map_or(Ok(picture), |fault| Err(Error::new(ErrorKind::InvalidRequest, fault)))
    }

    /// Why the input cannot take pixels of this height and width, if it cannot.
    fn misfit(&self, size: Option<(usize, usize)>) -> Option<String> {
        let (height, width) = size.unzip();
        let made = [Some(1), Some(self.preprocessor.channels()), height, width];
        let agree = |(made, taken): (&Option<usize>, &Option<usize>)| made.zip(*taken).is_none_or(|(a, b)| a == b);
        if self.sizes.len() == made.len() && made.iter().zip(&self.sizes).all(agree) {
            return None;
        }
        let shown = |size: &Option<usize>| size.map_or("any".into(), |size| size.to_string());
        let [made, taken] = [&made[..], &self.sizes].map(|sizes| Vec::from_iter(sizes.iter().map(shown)).join(", "));
        Some(format!("the preprocessor makes pixels of shape [{made}], but the input '{}' takes [{taken}]", self.input))
    }

    /// The most memory that [`Self::pixels`] takes.
    pub fn working_bytes(&self, picture: &Picture) -> usize {
        let bytes = self.preprocessor.working_bytes(picture);
        if self.dtype == DType::F16 { bytes.saturating_add(bytes / 2) } else { bytes }
    }

    pub fn pixels(&self, picture: &Picture) -> Result<Tensor> {
        let pixels = self.preprocessor.pixels(picture)?;
        let narrowed = || pixels.data::<f32>().iter().copied().map(f16::from_f32).collect();
        Ok(if self.dtype == DType::F16 { Tensor::from_vec(pixels.shape().into(), narrowed()) } else { pixels })
    }
}
