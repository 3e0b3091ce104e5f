//! A tensor's `data` array, read straight into its own type and written straight from it.

use std::str::FromStr;

use half::{bf16, f16};
use millrace_engine::error::{Error, Result};
use millrace_ir::{DType, Element, Tensor, Text};
use serde::ser::Error as _;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::Admit;

/// `count` is the number of elements in `shape`. The array may be flat or nested in any way.
pub fn decode(dtype: DType, shape: Vec<usize>, count: usize, data: &RawValue) -> Result<Tensor> {
    let array = Array { json: data.get(), dtype, shape, count };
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
        DType::F16 => array.tensor(|leaf| float(leaf, f16::from_f64, f16::is_finite, f16::from_f32)),
        DType::BF16 => array.tensor(|leaf| float(leaf, bf16::from_f64, bf16::is_finite, bf16::from_f32)),
        DType::F32 => array.tensor(|leaf| float(leaf, |exact: f32| exact, f32::is_finite, f32::from)),
        DType::F64 => array.tensor(|leaf| float(leaf, |exact: f64| exact, f64::is_finite, f64::from)),
        DType::Text => array.tensor(|leaf| serde_json::from_str::<String>(leaf).ok().map(Text::from)),
    }
}

struct Array<'a> {
    json: &'a str,
    dtype: DType,
    shape: Vec<usize>,
    count: usize,
}

impl Array<'_> {
    fn tensor<T: Element>(self, parse: impl Fn(&str) -> Option<T>) -> Result<Tensor> {
        let elements = self.elements(parse)?;
        Ok(Tensor::from_vec(self.shape, elements))
    }

    fn elements<T>(&self, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let Self { json, dtype, shape, count } = self;
        // The shape is only a claim. Each element takes two characters at least, which bounds what can be there.
        let mut elements = Vec::with_capacity(json.len().div_ceil(2).min(*count));
        let mut leaves = Leaves(json);
        for leaf in leaves.by_ref().take(*count) {
            elements.push(parse(leaf).ok_or_else(|| {
                let shown = &leaf[..leaf.floor_char_boundary(40)];
                Error::invalid(format!("element {} of data is {shown}, which {dtype} cannot hold", elements.len()))
            })?);
        }
        match elements.len() + leaves.count() {
            given if given == *count => Ok(elements),
            given => Err(Error::invalid(format!("shape {shape:?} holds {count} elements, but data has {given}"))),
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
fn string_len(json: &[u8]) -> usize {
    let mut at = 1;
    while at < json.len() && json[at] != b'"' {
        at += if json[at] == b'\\' { 2 } else { 1 };
    }
    json.len().min(at + 1)
}

/// At most what the strings in some JSON take once they are read, with the entries that they name.
pub fn bytes_of_strings(mut json: &str) -> usize {
    /// A handle and its allocation. An input has five strings at least, counting keys, so they cover its entry too.
    const BYTES_PER_STRING: usize = 64;
    let mut total = 0;
    while let Some(start) = json.find('"') {
        let len = string_len(&json.as_bytes()[start..]);
        total += len + BYTES_PER_STRING;
        json = json.get(start + len..).unwrap_or_default();
    }
    total
}

/// Python's encoder writes `NaN` and `Infinity` bare, which JSON forbids. None if there are none to quote.
pub fn quote_non_finite(json: &[u8], admit: &mut Admit<'_>) -> Result<Option<Vec<u8>>> {
    let pieces = || {
        let mut rest = json;
        std::iter::from_fn(move || {
            let is_string = *rest.first()? == b'"';
            let word = [&b"NaN"[..], b"Infinity", b"-Infinity"].into_iter().find(|word| rest.starts_with(word));
            let len = word.map_or_else(|| if is_string { string_len(rest) } else { 1 }, <[u8]>::len);
            Some((rest.split_off(..len)?, word.map(|_| b'"')))
        })
    };
    let quotes = 2 * pieces().filter(|(_, quote)| quote.is_some()).count();
    if quotes == 0 {
        return Ok(None);
    }
    admit(json.len() + quotes)?;
    let mut quoted = Vec::with_capacity(json.len() + quotes);
    for (piece, quote) in pieces() {
        quoted.extend(quote);
        quoted.extend_from_slice(piece);
        quoted.extend(quote);
    }
    Ok(Some(quoted))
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

/// Serialises a tensor's elements as a flat array.
pub struct JsonData<'a>(pub &'a Tensor);

impl JsonData<'_> {
    /// The most that the elements and their commas can take.
    pub fn most_bytes(&self) -> usize {
        let each = match self.0.dtype() {
            DType::U8 | DType::I8 => 5,
            DType::Bool | DType::U16 | DType::I16 => 7,
            DType::U32 | DType::I32 => 12,
            DType::F16 | DType::BF16 | DType::F32 => 17,
            DType::U64 | DType::I64 => 21,
            DType::F64 => 25,
            DType::Text => return self.0.data::<Text>().iter().map(|text| most_string_bytes(text) + 1).sum(),
        };
        self.0.view().len() * each
    }
}

pub fn most_string_bytes(text: &[u8]) -> usize {
    let escaped = text.iter().filter(|&&byte| byte < b' ' || byte == b'"' || byte == b'\\').count();
    2 + text.len() + 5 * escaped
}

impl Serialize for JsonData<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let tensor = self.0;
        match tensor.dtype() {
            DType::Bool => out.collect_seq(tensor.data::<u8>().iter().map(|&flag| flag != 0)),
            DType::U8 => out.collect_seq(tensor.data::<u8>()),
            DType::U16 => out.collect_seq(tensor.data::<u16>()),
            DType::U32 => out.collect_seq(tensor.data::<u32>()),
            DType::U64 => out.collect_seq(tensor.data::<u64>()),
            DType::I8 => out.collect_seq(tensor.data::<i8>()),
            DType::I16 => out.collect_seq(tensor.data::<i16>()),
            DType::I32 => out.collect_seq(tensor.data::<i32>()),
            DType::I64 => out.collect_seq(tensor.data::<i64>()),
            DType::F16 => out.collect_seq(tensor.data::<f16>().iter().map(|number| Single(number.to_f32()))),
            DType::BF16 => out.collect_seq(tensor.data::<bf16>().iter().map(|number| Single(number.to_f32()))),
            DType::F32 => out.collect_seq(tensor.data::<f32>().iter().copied().map(Single)),
            DType::F64 => out.collect_seq(tensor.data::<f64>().iter().copied().map(Double)),
            DType::Text => out.collect_seq(tensor.data::<Text>().iter().map(Utf8)),
        }
    }
}

struct Single(f32);

impl Serialize for Single {
    #[inline]
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        /// The shortest digits of this one magnitude, read as a double and then narrowed, give its neighbour.
        const ROUNDS_TWICE: u32 = 0x15ae_43fd;
        if self.0.is_finite() && self.0.abs().to_bits() != ROUNDS_TWICE {
            out.serialize_f32(self.0)
        } else {
            Double(self.0.into()).serialize(out)
        }
    }
}

struct Double(f64);

impl Serialize for Double {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            f64::INFINITY => out.serialize_str("Infinity"),
            f64::NEG_INFINITY => out.serialize_str("-Infinity"),
            number if number.is_nan() => out.serialize_str("NaN"),
            number => out.serialize_f64(number),
        }
    }
}

struct Utf8<'a>(&'a Text);

impl Serialize for Utf8<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let not_text = |_| S::Error::custom("a BYTES output is not UTF-8, so JSON cannot hold it; ask for binary_data");
        out.serialize_str(str::from_utf8(self.0).map_err(not_text)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(dtype: DType, count: usize, json: &str) -> Result<Tensor> {
        decode(dtype, vec![count], count, serde_json::from_str(json).unwrap())
    }

    #[test]
    fn data_is_read_in_every_spelling_and_written_flat() {
        for (dtype, count, given, written) in [
            (DType::Bool, 3, "[true, 0,\n\t1]", "[true,false,true]"),
            (DType::U64, 2, "[18446744073709551615, -0]", "[18446744073709551615,0]"),
            (DType::I64, 3, "[[-9223372036854775808], [[3.0, 1e3]]]", "[-9223372036854775808,3,1000]"),
            (DType::F16, 2, r#"[0.5, "-Infinity"]"#, r#"[0.5,"-Infinity"]"#),
            (DType::F32, 4, r#"[-0.0, 1e-60, null, "Infinity"]"#, r#"[-0.0,0.0,"NaN","Infinity"]"#),
            (DType::F64, 1, "2.5", "[2.5]"),
            (DType::Text, 3, r#"["a\\", "], \"", "\u00e9"]"#, r#"["a\\","], \"","é"]"#),
            (DType::I8, 0, "[[], []]", "[]"),
        ] {
            assert_eq!(serde_json::to_string(&JsonData(&read(dtype, count, given).unwrap())).unwrap(), written);
        }
    }

    #[test]
    fn what_the_type_cannot_hold_is_refused() {
        for (dtype, element) in [
            (DType::Bool, "2"),
            (DType::U8, "256"),
            (DType::U32, "-1"),
            (DType::I32, "1.5"),
            (DType::I64, "9223372036854775808"),
            (DType::I64, "9007199254740993.0"),
            (DType::I64, "null"),
            (DType::F16, "70000"),
            (DType::F32, "1e39"),
            (DType::F32, "\"1\""),
            (DType::F32, "{}"),
            (DType::Text, "1"),
        ] {
            let message = read(dtype, 1, &format!("[{element}]")).unwrap_err().message;
            assert!(message.contains(element) && message.contains(dtype.name()), "{message}");
        }
    }

    #[test]
    fn singles_survive_a_client_that_reads_doubles() {
        let mut random = fastrand::Rng::with_seed(1);
        let bits = (0..20_000).map(|_| random.u32(..)).chain([0x15ae_43fd, 0x95ae_43fd, 1, 0x7f7f_ffff]);
        let tensor = Tensor::vector(bits.map(f32::from_bits).filter(|number| number.is_finite()).collect());
        let json = serde_json::to_string(&JsonData(&tensor)).unwrap();
        assert_eq!(read(DType::F32, tensor.shape()[0], &json).unwrap(), tensor);
        let doubles: Vec<f64> = serde_json::from_str(&json).unwrap();
        assert_eq!(Tensor::vector(doubles.into_iter().map(|number| number as f32).collect()), tensor);
    }

    #[test]
    fn bare_words_are_quoted_only_outside_strings() {
        let (json, mut admitted) = (br#"{"NaN \" NaN": [NaN,-Infinity, Infinity]}"#, 0);
        let mut admit = |bytes| {
            admitted += bytes;
            Ok(())
        };
        let quoted = quote_non_finite(json, &mut admit).unwrap().unwrap();
        assert_eq!(quoted, br#"{"NaN \" NaN": ["NaN","-Infinity", "Infinity"]}"#);
        assert_eq!(quote_non_finite(br#"["NaN\"#, &mut admit), Ok(None));
        assert_eq!(admitted, quoted.len());
    }

    #[test]
    fn no_data_is_longer_than_was_counted() {
        let mut random = fastrand::Rng::with_seed(1);
        for dtype in DType::all().filter(|&dtype| dtype != DType::Bool) {
            for _ in 0..2000 {
                let bytes: Vec<u8> = (0..dtype.size()).map(|_| random.u8(..)).collect();
                let tensor = match dtype {
                    DType::Text => Tensor::from_texts(vec![], vec![bytes.iter().map(|byte| byte % 128).collect()]),
                    _ => Tensor::from_bytes(dtype, vec![], bytes.into()),
                };
                let data = JsonData(tensor.as_ref().unwrap());
                let json = serde_json::to_string(&data).unwrap();
                assert!(json.len() - 1 <= data.most_bytes(), "{dtype} {json}");
            }
        }
    }
}
