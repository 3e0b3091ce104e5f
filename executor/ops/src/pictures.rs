//! Operators that take pictures' files: ONNX's `ImageDecoder`, and `millrace.PreprocessImage`, which makes a model's
//! `pixel_values` as its version's processor does.

use std::sync::Arc;

use bytes::Bytes;
use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Error, ErrorKind, Result, Shape, Tensor, Text, ensure, show_shape};
use millrace_media::{PREPROCESSOR_FILES, Picture, PixelFormat, Preprocessor};

use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Types};

pub(crate) const TABLE: &[Definition] = &[Definition::new("ImageDecoder", (1, 1), ImageDecoder::build)];

/// In the domain `millrace`.
pub(crate) const OWN_TABLE: &[Definition] = &[Definition::new("PreprocessImage", (1, 1), PreprocessImage::build)];

fn open(file: Bytes) -> Result<Picture> {
    heap::reserve(Picture::opening_bytes(&file));
    Picture::open(file)
}

struct ImageDecoder(PixelFormat);

impl ImageDecoder {
    fn build(attributes: &mut Attributes<'_>) -> Built {
        let formats = [("RGB", PixelFormat::Rgb), ("BGR", PixelFormat::Bgr), ("Grayscale", PixelFormat::Grey)];
        Ok(Box::new(Self(attributes.choice("pixel_format", &formats)?)))
    }
}

impl Operator for ImageDecoder {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(0, DType::U8)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let file = operands.shape(0)?;
        ensure!(file.len() == 1, "input 0 has shape {}, but must be the bytes of one file", show_shape(file));
        Ok(vec![vec![Dim::Unknown, Dim::Unknown, self.0.channels().into()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let picture = open(heap::copied(operands.get(0)?.data::<u8>()).into())?;
        let [height, width] = picture.stored_size();
        let shape = vec![height, width, self.0.channels()];
        results[0].set_shape(&shape)?;
        heap::reserve(picture.working_bytes());
        results[0].set(Tensor::from_vec(shape, picture.samples(self.0)?))
    }
}

struct PreprocessImage(Arc<Preprocessor>);

impl PreprocessImage {
    fn build(attributes: &mut Attributes<'_>) -> Built {
        let preprocessor = attributes.files()?.parsed(|files| {
            heap::reserve(Preprocessor::READING_BYTES * files.values().map(Text::len).sum::<usize>());
            let missing = || Error::invalid(format!("{} describes no image processor", PREPROCESSOR_FILES[0]));
            Preprocessor::read(files)?.ok_or_else(missing)
        })?;
        Ok(Box::new(Self(preprocessor)))
    }
}

impl Operator for PreprocessImage {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::Text).map(|_| vec![DType::F32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let files = operands.shape(0)?;
        ensure!(files.len() == 1, "input 0 has shape {}, but must be a list of files", show_shape(files));
        let (height, width) = self.0.fixed_size().unzip();
        let [height, width] = [height, width].map(|len| len.map_or(Dim::Unknown, Dim::from));
        Ok(vec![vec![files[0].clone(), self.0.channels().into(), height, width]])
    }

    /// Nothing is decoded until every header has been accepted.
    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (mut pace, mut size) = (Pace::new(operands), self.0.fixed_size());
        let blame = |index: usize| move |error: Error| error.within(format_args!("picture {index}"));
        let mut accept = |file: &Text| {
            pace.spend(file.len())?;
            let picture = open(file.clone())?;
            let own = self.0.size(&picture)?;
            let first = *size.get_or_insert(own);
            if own != first {
                let [own, first] = [own, first].map(|(height, width)| format!("{width} x {height}"));
                let message = format!("it is resized to {own}, but picture 0 to {first}; send them one at a time");
                return Err(Error::new(ErrorKind::InvalidRequest, message));
            }
            Ok(picture)
        };
        let files = operands.get(0)?.data::<Text>().iter().enumerate();
        let pictures = files.map(|(index, file)| accept(file).map_err(blame(index))).try_collect_reserved()?;

        let (height, width) = size.unwrap_or_default();
        results[0].set_shape(&[pictures.len(), self.0.channels(), height, width])?;
        let (values, len) = (results[0].data::<f32>()?, self.0.channels() * height * width);
        for (index, picture) in pictures.iter().enumerate() {
            let bytes = self.0.working_bytes(picture);
            pace.spend(bytes)?;
            heap::reserve(bytes);
            values[index * len..][..len].copy_from_slice(self.0.pixels(picture).map_err(blame(index))?.data());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{AttachedFiles, Op, Tensor};

    use crate::collective::DOMAIN;
    use crate::files::FILES;
    use crate::pointwise::tests::texts;
    use crate::testing::*;

    /// A red pixel and a blue one, side by side.
    const WIDE: &str = "P3 2 1 255 255 0 0 0 0 255 ";
    const GREY: &str = "P2 1 1 255 7 ";
    const VAST: &str = "P5 20000 20000 255 ";

    #[test]
    fn a_file_is_decoded_to_each_pixel_format() {
        let decode = |format: &str, file: &str| {
            case(Op::new("ImageDecoder").with("pixel_format", format), [Tensor::vector(file.as_bytes().to_vec())])
        };
        let pixels = |shape: [usize; 3], samples: &[u8]| [Tensor::from_vec(shape.into(), samples.into())];
        check([
            decode("RGB", WIDE).gives(pixels([1, 2, 3], &[255, 0, 0, 0, 0, 255])),
            decode("BGR", WIDE).gives(pixels([1, 2, 3], &[0, 0, 255, 255, 0, 0])),
            decode("Grayscale", WIDE).gives(pixels([1, 2, 1], &[76, 29])),
            decode("RGB", GREY).gives(pixels([1, 1, 3], &[7; 3])),
            decode("RGB", "").fails("the file is empty"),
            decode("RGB", &WIDE[..16]).fails("damaged or cut short"),
            decode("RGB", VAST).fails("the limit is 100 million"),
            decode("CMYK", WIDE).fails("must be one of RGB, BGR, Grayscale"),
        ]);
    }

    fn preprocess(config: &str) -> Op {
        let files = AttachedFiles::new([("preprocessor_config.json".into(), config.to_owned().into())].into());
        Op { domain: DOMAIN.to_owned(), ..Op::new("PreprocessImage") }.with(FILES, files)
    }

    fn vit(options: &str) -> Op {
        let plain = r#""image_processor_type": "ViTImageProcessor", "do_rescale": false, "do_normalize": false"#;
        preprocess(&format!("{{{plain}, {options}}}"))
    }

    #[test]
    fn files_become_one_batch_of_pixel_values() {
        let unresized = || vit(r#""do_resize": false"#);
        check([
            case(vit(r#""size": 1"#), [texts(&[WIDE, GREY])])
                .gives([floats(&[2, 3, 1, 1], &[128., 0., 128., 7., 7., 7.])]),
            case(unresized(), [texts(&[WIDE])]).gives([floats(&[1, 3, 1, 2], &[255., 0., 0., 0., 0., 255.])]),
            case(unresized(), [texts(&[])]).gives([floats(&[0, 3, 0, 0], &[])]),
            case(unresized(), [texts(&[WIDE, GREY])])
                .fails("picture 1: it is resized to 1 x 1, but picture 0 to 2 x 1"),
            case(vit(r#""size": 1"#), [texts(&[&WIDE[..16], VAST])]).fails("picture 1: the picture has 20000 x 20000"),
            case(vit(r#""do_pad": true"#), [texts(&[WIDE])]).fails("do_pad is not supported"),
            case(preprocess(r#"{"sampling_rate": 16000}"#), [texts(&[WIDE])]).fails("describes no image processor"),
        ]);
    }
}
