//! Bounds the memory that a message will take before it is decoded, since two bytes of protobuf can become hundreds.

use bytes::Buf;
use millrace_engine::error::{Error, Result};
use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};

use crate::protocol::messages::InferTensor;

/// Inputs, their raw contents, outputs and parameters, together.
const MAX_FIELDS: usize = 1 << 18;
/// No entry of a list or a map is larger. Lists grow by doubling.
const ENTRY_BYTES: usize = 2 * size_of::<InferTensor>();
/// What a byte becomes at most among varints, which are the widest numbers.
const NUMBER_GROWTH: usize = 2 * size_of::<u64>();
const BYTES_PARAM: u32 = 4;

pub fn of_inference(message: &[u8]) -> Result<usize> {
    let contents = |tag, field: &[u8]| match tag {
        // Floats, and then BYTES, whose characters stay in the message.
        6 | 7 => Ok(2 * field.len()),
        8 => Ok(2 * size_of::<bytes::Bytes>()),
        _ => Ok(NUMBER_GROWTH * field.len()),
    };
    let input =
        |tag, field: &[u8]| if tag == 5 { sum(field, usize::MAX, contents) } else { Ok(NUMBER_GROWTH * field.len()) };
    sum(message, MAX_FIELDS, |tag, field| {
        let inside = match tag {
            5 => sum(field, MAX_FIELDS, input)?,
            6 => sum(field, MAX_FIELDS, |_, field| Ok(ENTRY_BYTES + 2 * field.len()))?,
            7 => 0,
            _ => field.len(),
        };
        Ok(ENTRY_BYTES + inside)
    })
}

/// Files stay in the message, and names and strings are copied.
pub fn of_load(message: &[u8]) -> Result<usize> {
    let parameter = |tag, field: &[u8]| Ok(if tag == BYTES_PARAM { 0 } else { field.len() });
    let entry = |tag, field: &[u8]| if tag == 2 { sum(field, MAX_FIELDS, parameter) } else { Ok(field.len()) };
    sum(message, MAX_FIELDS, |tag, field| {
        Ok(ENTRY_BYTES + if tag == 3 { sum(field, MAX_FIELDS, entry)? } else { field.len() })
    })
}

/// Adds up the cost of each field, given its number and its bytes.
fn sum(mut message: &[u8], most: usize, cost: impl Fn(u32, &[u8]) -> Result<usize>) -> Result<usize> {
    let malformed = |error: prost::DecodeError| Error::invalid(error.to_string());
    let (mut total, mut fields) = (0, 0);
    while message.has_remaining() {
        fields += 1;
        if fields > most {
            return Err(Error::invalid(format!("the message has more than {most} tensors and parameters")));
        }
        let (tag, kind) = decode_key(&mut message).map_err(malformed)?;
        let mut field = message;
        skip_field(kind, tag, &mut message, DecodeContext::default()).map_err(malformed)?;
        field = &field[..field.len() - message.len()];
        if kind == WireType::LengthDelimited {
            prost::decode_length_delimiter(&mut field).map_err(malformed)?;
        }
        total += cost(tag, field)?;
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use prost::Message;

    use super::*;
    use crate::protocol::messages::{InferTensorContents, ModelInferRequest};

    #[test]
    fn what_grows_is_counted_and_raw_contents_are_not() {
        const COUNT: usize = 10_000;
        let footprint = |request: ModelInferRequest| of_inference(&request.encode_to_vec()).unwrap();
        let of_inputs = |inputs| footprint(ModelInferRequest { inputs, ..Default::default() });
        let of_contents = |contents| of_inputs(vec![InferTensor { contents: Some(contents), ..Default::default() }]);

        assert!(of_inputs(vec![InferTensor::default(); COUNT]) >= COUNT * size_of::<InferTensor>());
        assert!(of_inputs(vec![InferTensor { shape: vec![0; COUNT], ..Default::default() }]) >= COUNT * 8);
        assert!(of_contents(InferTensorContents { int64_contents: vec![0; COUNT], ..Default::default() }) >= COUNT * 8);
        let texts = InferTensorContents { bytes_contents: vec![Bytes::new(); COUNT], ..Default::default() };
        assert!(of_contents(texts) >= COUNT * size_of::<Bytes>());
        let raw_input_contents = vec![vec![0; COUNT].into()];
        assert_eq!(footprint(ModelInferRequest { raw_input_contents, ..Default::default() }), ENTRY_BYTES);
        assert!(of_inference(&[0x2a, 0].repeat(MAX_FIELDS + 1)).unwrap_err().message.contains("more than"));
    }
}
