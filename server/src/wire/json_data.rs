//! A tensor's `data` array in requests and replies, and the memory that JSON takes.

use half::{bf16, f16};
use millrace_engine::error::{Error, Result};
use millrace_formats::json_data::{Misfit, read_data, string_len};
use millrace_ir::{DType, Tensor, Text};
use serde::ser::Error as _;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::Admit;

/// `count` is the number of elements in `shape`. The array may be flat or nested in any way.
pub fn decode(dtype: DType, shape: Vec<usize>, count: usize, data: &RawValue) -> Result<Tensor> {
    read_data(dtype, shape, count, data.get()).map_err(|misfit| {
        Error::invalid(match misfit {
            Misfit::Element { index, text } => {
                format!(
                    "element {index} of data is {}, which {dtype} cannot hold",
                    &text[..text.floor_char_boundary(40)]
                )
            }
            Misfit::Count { shape, given } => format!("shape {shape:?} holds {count} elements, but data has {given}"),
        })
    })
}

/// At most what parsing some JSON takes, apart from the lists of tensors' elements.
pub fn bytes_to_parse(mut json: &str) -> usize {
    /// A handle and its allocation. An input has five strings at least, counting keys, so they cover its entry too.
    const BYTES_PER_STRING: usize = 64;
    /// An error may quote any string but an element or the id. That takes up to six bytes for one, in several messages.
    const QUOTED_COPIES: usize = 32;
    let (mut total, mut is_in_data) = (0, false);
    loop {
        let (between, rest) = json.split_at(json.find('"').unwrap_or(json.len()));
        // The parser keeps a byte for each level of nesting, in a list that doubles.
        total += 2 * between.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count();
        if rest.is_empty() {
            return total;
        }
        let string;
        (string, json) = rest.split_at(string_len(rest.as_bytes()));
        let is_key = json.trim_ascii_start().starts_with(':');
        is_in_data =
            if is_key { matches!(string, "\"data\"" | "\"id\"") } else { is_in_data && !between.contains('}') };
        let copies = match is_in_data {
            // One with an escape goes through the parser's buffer.
            true => 1 + 2 * usize::from(string.contains('\\')),
            false => QUOTED_COPIES,
        };
        total += copies * string.len() + BYTES_PER_STRING;
    }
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
