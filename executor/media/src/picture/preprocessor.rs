//! A picture to a model's `pixel_values`, as transformers' image processors make them with Pillow.

use std::ops::Range;

use image::metadata::Orientation;
use millrace_ir::{Error, ErrorKind, Result, Tensor, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::resize::{Axis, FILTERS, Filter, Resize};
use super::{MAX_PIXELS, Picture, PixelFormat, classes};
use crate::Files;
use crate::tokenizer_files::parse;

/// The first is a processor's own file. The second holds it as a section, which wins.
pub const PREPROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
const MODEL_FILE: &str = "config.json";
/// Only a processor of pictures has any of these.
const PICTURE_OPTIONS: [&str; 4] = ["do_resize", "size", "image_mean", "crop_size"];
const REFUSED_OPTIONS: [&str; 2] = ["do_pad", "use_square_size"];
const MAX_EDGE: usize = 10_000;

type Object = Map<String, Value>;

/// Sizes are heights and then widths.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Size {
    Exact([usize; 2]),
    Shortest(usize),
    /// The shorter edge, unless the longer would then pass the second number.
    Between(usize, usize),
    Within([usize; 2]),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Preprocessor {
    size: Option<Size>,
    filter: Filter,
    /// Centre crops, one after another. They pad with black.
    crops: Vec<[usize; 2]>,
    format: PixelFormat,
    /// For each channel of the result, the value of each 8-bit level.
    levels: Vec<[f32; 256]>,
}

/// Where one picture's pixels go.
struct Layout {
    resize: Resize,
    size: [usize; 2],
    /// Of the resized pixels in the result.
    corner: [usize; 2],
}

struct Options(Object);

impl Options {
    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        T::deserialize(value).map_err(|_| self.wrong(name))
    }

    fn wrong(&self, name: &str) -> Error {
        Error::invalid(format!("{name} cannot be {:.100}", self.0.get(name).unwrap_or(&Value::Null).to_string()))
    }

    fn is_on(&self, name: &str) -> Result<bool> {
        Ok(self.get::<Option<bool>>(name)? == Some(true))
    }

    fn size(&self, name: &str, is_square: bool) -> Result<Size> {
        let edge = |value: &Value| {
            let edge = value.as_f64().filter(|edge| edge.fract() == 0.0 && (1.0..=MAX_EDGE as f64).contains(edge));
            let wrong = || Error::invalid(format!("{}: an edge has 1 to {MAX_EDGE} pixels", self.wrong(name)));
            edge.map(|edge| edge as usize).ok_or_else(wrong)
        };
        Ok(match &self.0[name] {
            Value::Array(edges) if edges.len() == 2 => Size::Exact([edge(&edges[0])?, edge(&edges[1])?]),
            Value::Object(edges) => {
                let mut edges: Vec<_> = edges.iter().filter(|it| !it.1.is_null()).map(|it| (&**it.0, it.1)).collect();
                edges.sort_by_key(|it| it.0);
                match edges[..] {
                    [("height", height), ("width", width)] => Size::Exact([edge(height)?, edge(width)?]),
                    [("shortest_edge", short)] => Size::Shortest(edge(short)?),
                    [("longest_edge", long), ("shortest_edge", short)] => Size::Between(edge(short)?, edge(long)?),
                    [("max_height", height), ("max_width", width)] => Size::Within([edge(height)?, edge(width)?]),
                    _ => return Err(Error::unsupported(self.wrong(name).message)),
                }
            }
            bare if is_square => Size::Exact([edge(bare)?; 2]),
            bare => Size::Shortest(edge(bare)?),
        })
    }

    /// The size to resize to, and a crop that the class makes as part of that.
    fn resizing(&self, class: &str) -> Result<(Size, Option<[usize; 2]>)> {
        let size = self.size("size", self.is_on("default_to_square")?)?;
        let share: Option<f64> = self.get("crop_pct")?;
        let widened = |edge: usize| {
            let edge = share.map(|share| (edge as f64 / share) as usize);
            edge.filter(|edge| (1..=MAX_EDGE).contains(edge)).ok_or_else(|| self.wrong("crop_pct"))
        };
        Ok(match (class, size) {
            ("ConvNext", Size::Shortest(edge @ ..384)) => (Size::Shortest(widened(edge)?), Some([edge; 2])),
            ("ConvNext", Size::Shortest(edge)) => (Size::Exact([edge; 2]), None),
            ("Levit", Size::Shortest(edge)) => (Size::Shortest((256.0 / 224.0 * edge as f64) as usize), None),
            ("Levit", Size::Exact(_)) => (size, None),
            ("PoolFormer", _) if share.is_none() => (size, None),
            ("PoolFormer", Size::Exact([height, width])) if height != width => {
                (Size::Exact([widened(height)?, widened(width)?]), None)
            }
            ("PoolFormer", Size::Shortest(edge) | Size::Exact([edge, _])) => (Size::Shortest(widened(edge)?), None),
            ("ConvNext" | "Levit" | "PoolFormer", _) => {
                return Err(Error::unsupported(format!("{} for {class}ImageProcessor", self.wrong("size"))));
            }
            _ => (size, None),
        })
    }

    /// A number for each channel. Equal ones serve any number of channels.
    fn per_channel(&self, name: &str, channels: usize) -> Result<Vec<f32>> {
        match self.get::<f64>(name).map(|one| vec![one]).or_else(|_| self.get(name))? {
            each if each.len() == channels => Ok(each.into_iter().map(|it| it as f32).collect()),
            each if !each.is_empty() && each.iter().all(|it| *it == each[0]) => Ok(vec![each[0] as f32; channels]),
            _ => Err(Error::invalid(format!("{}, as the model has {channels} channels", self.wrong(name)))),
        }
    }

    /// Rescaling is in FP64 and the rest in FP32, as in transformers.
    fn levels(&self, channels: usize) -> Result<Vec<[f32; 256]>> {
        let (mut factor, mut offset) = (1.0, 0.0);
        if self.is_on("do_rescale")? {
            (factor, offset) = (self.get("rescale_factor")?, f32::from(self.is_on("rescale_offset")?));
        }
        let mut levels = vec![std::array::from_fn(|level| (level as f64 * factor) as f32 - offset); channels];
        let mut normalize = |means: Vec<f32>| -> Result<()> {
            for ((levels, mean), std) in levels.iter_mut().zip(means).zip(self.per_channel("image_std", channels)?) {
                *levels = levels.map(|level| (level - mean) / std);
            }
            Ok(())
        };
        if self.is_on("do_normalize")? {
            normalize(self.per_channel("image_mean", channels)?)?;
        }
        if self.is_on("include_top")? {
            normalize(vec![0.0; channels])?;
        }
        let is_finite = levels.as_flattened().iter().all(|level| level.is_finite());
        ensure!(is_finite, "rescale_factor, image_mean and image_std give values that are not finite");
        Ok(levels)
    }
}

impl Size {
    fn of(self, [height, width]: [usize; 2]) -> [usize; 2] {
        let (short, long) = (height.min(width) as f64, height.max(width) as f64);
        let with_edges =
            |short: usize, long: f64| if width <= height { [long as usize, short] } else { [short, long as usize] };
        match self {
            Self::Exact(size) => size,
            Self::Between(edge, most) if long / short * edge as f64 > most as f64 => {
                let edge = most as f64 * short / long;
                let rounded = edge.round_ties_even();
                with_edges(rounded as usize, if rounded == short { long } else { edge * long / short })
            }
            Self::Shortest(edge) | Self::Between(edge, _) => with_edges(edge, edge as f64 * long / short),
            Self::Within(most) => {
                let scale = (most[0] as f64 / height as f64).min(most[1] as f64 / width as f64);
                [height, width].map(|len| (len as f64 * scale) as usize)
            }
        }
    }
}

/// What is left of an axis of `len` after centre crops, and where it starts in the last of them.
fn cropped(len: usize, crops: impl Iterator<Item = usize>) -> (Range<usize>, usize) {
    let (mut kept, mut start, mut last) = (0..len as isize, 0, len as isize);
    for crop in crops.map(|crop| crop as isize) {
        start += (last - crop).div_euclid(2);
        (kept, last) = (kept.start.max(start)..kept.end.min(start + crop), crop);
    }
    (kept.start as usize..kept.end as usize, (kept.start - start) as usize)
}

/// What `config.json` says of the pictures that its model takes.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    model_type: Value,
    image_processor_type: Value,
    num_channels: Value,
}

impl Preprocessor {
    /// The most heap that [`Self::read`] takes for each byte of the files.
    pub const READING_BYTES: usize = 128;

    /// Those of a folder's files that [`Self::read`] reads. An error is the name of one that the folder lacks.
    pub fn pick_files(has: &dyn Fn(&str) -> bool) -> Result<Vec<&'static str>, &'static str> {
        if !PREPROCESSOR_FILES.into_iter().any(has) {
            return Err(PREPROCESSOR_FILES[0]);
        }
        Ok(PREPROCESSOR_FILES.into_iter().chain([MODEL_FILE]).filter(|name| has(name)).collect())
    }

    /// `None` if the files describe no processor of pictures. `config.json` is read too, if it is among them.
    pub fn read(files: &Files) -> Result<Option<Self>> {
        let [own, shared] = PREPROCESSOR_FILES;
        let section = parse::<Object>(files, shared)?.and_then(|mut all| all.remove("image_processor"));
        let (name, given) = match section {
            Some(Value::Object(section)) => (shared, section),
            _ => (own, parse(files, own)?.unwrap_or_default()),
        };
        let named =
            ["image_processor_type", "feature_extractor_type"].map(|key| given.get(key).and_then(Value::as_str));
        let is_for_pictures = named[0].is_some()
            || named[1].and_then(classes::named).is_some()
            || PICTURE_OPTIONS.iter().any(|&option| given.contains_key(option));
        if !is_for_pictures && (named[1].is_some() || !files.contains_key(own)) {
            return Ok(None);
        }
        let model: Model = parse(files, MODEL_FILE)?.unwrap_or_default();
        let named = named[0].or(named[1]).or(model.image_processor_type.as_str());
        let class = match named {
            Some(named) => classes::named(named),
            None => model.model_type.as_str().and_then(classes::of_model),
        };
        match class {
            Some(class) => Self::new(class, &given, &model).map(Some).map_err(|error| error.within(name)),
            None if !is_for_pictures => Ok(None),
            None => {
                let fault = named.map_or("names no image_processor_type".into(), |it| format!("names {it:.100}"));
                let known = classes::names();
                Err(Error::unsupported(format!(
                    "{name} {fault}, and the image processors that are supported are {known}"
                )))
            }
        }
    }

    fn new(class: &str, given: &Object, model: &Model) -> Result<Self> {
        let is_set = |name: &&str| given.get(*name).is_some_and(|value| !value.is_null() && *value != false);
        if let Some(name) = REFUSED_OPTIONS.into_iter().find(is_set) {
            return Err(Error::unsupported(format!("{name} is not supported")));
        }
        let options = Options(classes::options(class, given));
        let format = match (&model.num_channels, options.is_on("do_flip_channel_order")?) {
            (channels, _) if *channels == 1 => PixelFormat::Grey,
            (channels, _) if !channels.is_null() && *channels != 3 => {
                return Err(Error::unsupported(format!(
                    "a picture has 1 or 3 channels, but num_channels is {channels}"
                )));
            }
            (_, true) => PixelFormat::Bgr,
            (_, false) => PixelFormat::Rgb,
        };
        let resizing = options.is_on("do_resize")?.then(|| options.resizing(class)).transpose()?;
        let mut crops = Vec::from_iter(resizing.and_then(|it| it.1));
        if options.is_on("do_center_crop")? {
            let Size::Exact(crop) = options.size("crop_size", true)? else { return Err(options.wrong("crop_size")) };
            crops.push(crop);
        }
        let filter = options.get::<Option<usize>>("resample")?.map_or(Some(&Filter::Bilinear), |it| FILTERS.get(it));
        let filter = *filter.ok_or_else(|| options.wrong("resample"))?;
        Ok(Self { size: resizing.map(|it| it.0), filter, crops, format, levels: options.levels(format.channels())? })
    }

    pub fn channels(&self) -> usize {
        self.format.channels()
    }

    /// The height and width of the result, if every picture gives the same.
    pub fn fixed_size(&self) -> Option<(usize, usize)> {
        match (self.crops.last(), self.size) {
            (Some(&size), _) | (None, Some(Size::Exact(size))) => Some(size.into()),
            _ => None,
        }
    }

    /// The height and width of a picture's result.
    pub fn size(&self, picture: &Picture) -> Result<(usize, usize)> {
        Ok(self.layout(picture)?.size.into())
    }

    fn layout(&self, picture: &Picture) -> Result<Layout> {
        let from = picture.upright_size();
        let to = self.size.map_or(from, |size| size.of(from));
        let size = self.crops.last().copied().unwrap_or(to);
        let change =
            || format!("the picture's {} x {} pixels would be resized to {} x {}", from[1], from[0], to[1], to[0]);
        if size[0].saturating_mul(size[1]) > MAX_PIXELS {
            return Err(Error::too_large(format!("{}, and the limit is {} million", change(), MAX_PIXELS / 1_000_000)));
        }
        let kept = [0, 1].map(|axis| cropped(to[axis], self.crops.iter().map(|crop| crop[axis])));
        if kept.iter().any(|(window, _)| window.is_empty()) {
            return Err(Error::new(ErrorKind::InvalidRequest, format!("{}, which leaves none", change())));
        }
        let resize = Resize([0, 1].map(|axis| Axis::new(from[axis], to[axis], kept[axis].0.clone(), self.filter)));
        Ok(Layout { resize, size, corner: kept.map(|it| it.1) })
    }

    /// The most heap that [`Self::pixels`] takes, with its result.
    pub fn working_bytes(&self, picture: &Picture) -> usize {
        self.layout(picture).map_or(0, |Layout { resize, size, .. }| {
            let result = self.channels() * size[0] * size[1] * size_of::<f32>();
            picture.decoding_bytes().max(picture.raster_bytes() + resize.working_bytes()) + result
        })
    }

    /// FP32 `[1, channels, height, width]`, of the picture turned upright.
    pub fn pixels(&self, picture: &Picture) -> Result<Tensor> {
        let Layout { resize, size: [height, width], corner: [top, left] } = self.layout(picture)?;
        let (resized, is_transposed) = {
            let mut raster = picture.decode()?;
            if self.format == PixelFormat::Grey {
                raster.make_grey();
            }
            resize.apply(raster.grid(picture.header.orientation))
        };
        let grid = resized.grid(Orientation::NoTransforms);
        let grid = if is_transposed { grid.transposed() } else { grid };
        let [rows, columns] = resize.0.map(|axis| axis.window.len());
        let mut values = Vec::with_capacity(self.channels() * height * width);
        for (channel, levels) in self.levels.iter().enumerate() {
            let (source, start) = (self.format.source(channel, grid.channels), values.len());
            values.resize(start + height * width, levels[0]);
            for (y, row) in values[start..].chunks_exact_mut(width).skip(top).take(rows).enumerate() {
                for (x, value) in row[left..left + columns].iter_mut().enumerate() {
                    *value = levels[usize::from(grid.pixel(y, x)[source])];
                }
            }
        }
        Ok(Tensor::from_vec(vec![1, self.channels(), height, width], values))
    }
}
