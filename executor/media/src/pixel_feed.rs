//! A picture as the tensor that a model takes.

use half::f16;
use millrace_ir::{Axis, DType, Error, Result, Tensor, TensorSpec, bail, ensure};

use crate::{Files, PREPROCESSOR_FILES, Picture, Preprocessor};

/// A model's one input, and how its publisher makes that of a picture.
pub struct PixelFeed {
    pub input: String,
    dtype: DType,
    preprocessor: Preprocessor,
}

impl PixelFeed {
    pub fn of(inputs: &[TensorSpec], files: &Files) -> Result<Self> {
        let (file, preprocessor) = (PREPROCESSOR_FILES[0], Preprocessor::read(files)?.ok_or_else(Self::missing)?);
        let [TensorSpec { name, dtype, shape, .. }] = inputs else {
            let names = Vec::from_iter(inputs.iter().map(|input| &input.name));
            bail!("a picture makes one input, and the model has {names:?}");
        };
        ensure!(matches!(dtype, DType::F32 | DType::F16), "the input '{name}' must be FP32 or FP16 to take a picture");
        let (height, width) = preprocessor.fixed_size().unzip();
        let given = [Some(1), Some(preprocessor.channels()), height, width];
        let fits = |axes: &Vec<Axis>| {
            let fits =
                |(axis, given): (&Axis, _)| if let Axis::Fixed(size) = axis { given == Some(*size) } else { true };
            axes.len() == given.len() && axes.iter().zip(given).all(fits)
        };
        if let Some(axes) = shape.as_ref().filter(|axes| !fits(axes)) {
            let shown = |size: Option<usize>| size.map_or("any".into(), |size| size.to_string());
            let taken = axes.iter().map(|axis| shown(if let Axis::Fixed(size) = axis { Some(*size) } else { None }));
            let (given, taken) = (given.map(shown).join(", "), Vec::from_iter(taken).join(", "));
            bail!("{file} makes pictures of shape [{given}], but the input '{name}' takes [{taken}]");
        }
        Ok(Self { input: name.clone(), dtype: *dtype, preprocessor })
    }

    /// For a model whose files do not say how its pictures are prepared.
    pub fn missing() -> Error {
        Error::invalid(format!("nothing says how its pictures are prepared; upload {} with it", PREPROCESSOR_FILES[0]))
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
