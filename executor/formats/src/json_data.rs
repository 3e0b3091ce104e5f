//! Reads a tensor's `data` array straight into its own type, for programs and for requests.
//!
//! Elements are parsed from their digits. A serde visitor gets a double, so FP32 would be rounded twice, and one that
//! asks for each element's digits takes 1.5 to 2 times as long as this.

use std::str::FromStr;

use half::{bf16, f16};
use millrace_ir::{DType, Element, Tensor, Text, heap};
use millrace_ops::number::rounded_once;

/// Why some data is not a tensor of its type and shape.
pub enum Misfit<'a> {
    Element { index: usize, text: &'a str },
    Count { shape: Vec<usize>, given: usize },
}

/// `count` is the number of elements in `shape`. `json` must be valid, and may be flat or nested in any way.
pub fn read_data(dtype: DType, shape: Vec<usize>, count: usize, json: &str) -> Result<Tensor, Misfit<'_>> {
    let array = Array { json, shape, count };
    match dtype {
        DType::Bool => {
            let flags = array.elements(flag)?;
            Ok(Tensor::from_bools(array.shape, flags))
        }
        DType::U8 => array.tensor(integer::<u8>),
        DType::U16 => array.tensor(integer::<u16>),
        DType::U32 => array.tensor(integer::<u32>),
        DType::U64 => array.tensor(integer::<u64>),
        DType::I8 => array.tensor(integer::<i8>),
        DType::I16 => array.tensor(integer::<i16>),
        DType::I32 => array.tensor(integer::<i32>),
        DType::I64 => array.tensor(integer::<i64>),
        DType::F16 => array.tensor(|leaf| float(leaf, rounded_once(f16::from_f32), f16::is_finite, f16::from_f32)),
        DType::BF16 => array.tensor(|leaf| float(leaf, rounded_once(bf16::from_f32), bf16::is_finite, bf16::from_f32)),
        DType::F32 => array.tensor(|leaf| float(leaf, |exact: f32| exact, f32::is_finite, f32::from)),
        DType::F64 => array.tensor(|leaf| float(leaf, |exact: f64| exact, f64::is_finite, f64::from)),
        DType::Text => {
            let texts = array.elements(text)?;
            Ok(Tensor::from_texts(array.shape, texts).expect("they were counted"))
        }
    }
}

struct Array<'a> {
    json: &'a str,
    shape: Vec<usize>,
    count: usize,
}

impl<'a> Array<'a> {
    fn tensor<T: Element>(self, parse: impl Fn(&str) -> Option<T>) -> Result<Tensor, Misfit<'a>> {
        let elements = self.elements(parse)?;
        Ok(Tensor::from_vec(self.shape, elements))
    }

    fn elements<T>(&self, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>, Misfit<'a>> {
        let &Self { json, ref shape, count } = self;
        // The shape is only a claim. Each element takes two characters at least, which bounds what can be there.
        let mut elements = heap::with_capacity(json.len().div_ceil(2).min(count));
        let mut leaves = Leaves(json);
        for leaf in leaves.by_ref().take(count) {
            elements.push(parse(leaf).ok_or(Misfit::Element { index: elements.len(), text: leaf })?);
        }
        match elements.len() + leaves.count() {
            given if given == count => Ok(elements),
            given => Err(Misfit::Count { shape: shape.clone(), given }),
        }
    }
}

/// What stands between the brackets and commas of JSON that is known to be valid. It needs no stack for nesting.
struct Leaves<'a>(&'a str);

impl<'a> Iterator for Leaves<'a> {
    type Item = &'a str;

    #[inline]
    fn next(&mut self) -> Option<&'a str> {
        let is_separator = |byte: u8| byte <= b' ' || matches!(byte, b',' | b'[' | b']');
        let rest = &self.0[self.0.bytes().position(|byte| !is_separator(byte))?..];
        let len = match rest.as_bytes()[0] {
            b'"' => string_len(rest.as_bytes()),
            _ => rest.bytes().position(is_separator).unwrap_or(rest.len()),
        };
        let leaf;
        (leaf, self.0) = rest.split_at(len);
        Some(leaf)
    }
}

/// The length, with both quotes, of the string that `json` starts with.
pub fn string_len(json: &[u8]) -> usize {
    let mut at = 1;
    while at < json.len() && json[at] != b'"' {
        at += if json[at] == b'\\' { 2 } else { 1 };
    }
    json.len().min(at + 1)
}

fn text(leaf: &str) -> Option<Text> {
    heap::reserve(leaf.len());
    serde_json::from_str::<String>(leaf).ok().map(Text::from)
}

fn flag(leaf: &str) -> Option<bool> {
    match leaf {
        "true" | "1" => Some(true),
        "false" | "0" => Some(false),
        _ => None,
    }
}

/// Also takes `3.0` and `1e3`, which encoders with one type of number write, as far as a double is exact.
fn integer<T: FromStr + TryFrom<i64>>(leaf: &str) -> Option<T> {
    leaf.parse().ok().or_else(|| {
        let number: f64 = leaf.parse().ok()?;
        (number.fract() == 0.0 && number.abs() < (1u64 << 53) as f64).then(|| T::try_from(number as i64).ok())?
    })
}

/// Parses as `Wide` and narrows. A finite number too large for the type is refused, not turned into infinity.
#[inline]
fn float<Wide: FromStr, T: Copy>(
    leaf: &str,
    narrow: impl Fn(Wide) -> T,
    is_finite: impl Fn(T) -> bool,
    from_f32: impl Fn(f32) -> T,
) -> Option<T> {
    match leaf.parse() {
        Ok(number) => Some(narrow(number)).filter(|&number| is_finite(number)),
        Err(_) => match leaf {
            "null" | "\"NaN\"" => Some(from_f32(f32::NAN)),
            "\"Infinity\"" => Some(from_f32(f32::INFINITY)),
            "\"-Infinity\"" => Some(from_f32(f32::NEG_INFINITY)),
            _ => None,
        },
    }
}
