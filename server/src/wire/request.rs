//! Reading an inference request. Unknown keys and parameters are ignored, since clients add their own.

use std::time::Duration;

use bytes::Bytes;
use millrace_engine::catalog::{Dimension, Signature};
use millrace_engine::error::{Error, Result};
use millrace_engine::inference::Inference;
use millrace_engine::sequences::{SequenceId, SequenceStep};
use millrace_engine::tensors::dtype_named;
use millrace_ir::{DType, MAX_RANK, Tensor, element_count};
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::bounded::AtMost;
use super::{Admit, Datatype, Layout, ReplyForm, admit_text, binary, decode_text, json_data};
use crate::protocol::DecodedRequest;

const MAX_TENSORS: usize = 1 << 16;
/// The names and text in JSON of up to this size are too small to be worth counting.
const UNSCANNED_BYTES: usize = 4 << 10;
const BINARY_HINT: &str = "binary tensors need the Inference-Header-Content-Length header";

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with \"inputs\"")]
#[schema(examples(json!({"inputs": [
    {"name": "pixels", "datatype": "FP32", "shape": [1, 5, 3], "data": [1, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1, 0]},
]})))]
pub struct InferRequest<'a> {
    /// Echoed in the reply.
    #[schema(nullable = false)]
    id: Option<String>,
    #[schema(nullable = false)]
    parameters: Option<RequestParameters>,
    #[serde(borrow)]
    #[schema(value_type = Vec<RequestInput>)]
    inputs: AtMost<RequestInput<'a>, MAX_TENSORS>,
    /// Only what these need is run. Leave it out for all outputs.
    #[schema(value_type = Option<Vec<RequestOutput>>, nullable = false)]
    outputs: Option<AtMost<RequestOutput, MAX_TENSORS>>,
}

#[derive(Default, Deserialize, ToSchema)]
pub struct RequestParameters {
    /// Microseconds of queue and run time; 0 means the server's default.
    #[schema(nullable = false)]
    pub timeout: Option<u64>,
    /// Send outputs as binary, unless they say otherwise.
    #[schema(nullable = false)]
    pub binary_data_output: Option<bool>,
    /// Among a model's requests, 1 goes first, and 0 or none goes last.
    #[schema(nullable = false)]
    pub priority: Option<u64>,
    /// Names the sequence whose state this request uses. 0 and "" mean none.
    #[schema(nullable = false)]
    pub sequence_id: Option<SequenceId>,
    /// Begin the sequence, with its state at zero.
    #[schema(nullable = false)]
    pub sequence_start: Option<bool>,
    /// Drop the sequence's state after this request.
    #[schema(nullable = false)]
    pub sequence_end: Option<bool>,
}

impl RequestParameters {
    /// With no inputs or outputs yet.
    pub fn into_inference(self) -> Result<Inference> {
        let timeout = self.timeout.filter(|&micros| micros > 0).map(Duration::from_micros);
        let [starts, ends] = [self.sequence_start, self.sequence_end].map(Option::unwrap_or_default);
        let sequence = self.sequence_id.map_or(Ok(None), |id| SequenceStep::new(id, starts, ends))?;
        Ok(Inference { timeout, priority: self.priority.unwrap_or(0), sequence, ..Inference::default() })
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with \"name\", \"datatype\", \"shape\" and \"data\"")]
struct RequestInput<'a> {
    name: String,
    #[schema(value_type = Datatype)]
    datatype: String,
    #[schema(value_type = Vec<i64>)]
    shape: AtMost<i64, MAX_RANK>,
    #[schema(nullable = false)]
    parameters: Option<InputParameters>,
    /// The elements in row-major order, flat or nested.
    #[serde(borrow)]
    #[schema(value_type = Option<Vec<serde_json::Value>>, nullable = false)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize, ToSchema)]
struct InputParameters {
    /// In place of `data`: how many of the bytes after the JSON are this tensor's.
    #[schema(nullable = false)]
    binary_data_size: Option<usize>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with \"name\"")]
struct RequestOutput {
    name: String,
    #[schema(nullable = false)]
    parameters: Option<OutputParameters>,
}

#[derive(Default, Deserialize, ToSchema)]
struct OutputParameters {
    /// Send this output as binary.
    #[schema(nullable = false)]
    binary_data: Option<bool>,
    /// In place of the output, send its highest classes: so many, each as `VALUE:INDEX`.
    #[schema(nullable = false)]
    classification: Option<u64>,
}

/// `json_len` is the Inference-Header-Content-Length header.
pub fn decode(
    body: Bytes,
    json_len: Option<usize>,
    signature: &Signature,
    admit: &mut Admit<'_>,
) -> Result<(DecodedRequest, ReplyForm)> {
    if json_len == Some(0) {
        let inference =
            DecodedRequest::new(Inference { inputs: vec![raw_input(body, signature, admit)?], ..Inference::default() });
        return Ok((inference, ReplyForm { id: None, binary: Vec::new(), binary_by_default: true }));
    }
    let json_len = json_len.unwrap_or(body.len());
    if json_len > body.len() {
        return Err(Error::invalid(format!(
            "Inference-Header-Content-Length is {json_len}, but the body has only {} bytes",
            body.len()
        )));
    }
    let (json, tensors) = (&body[..json_len], body.slice(json_len..));
    admit_text(json, admit)?;
    let json = decode_text(json).map_err(|error| invalid_json(&format_args!("{error}; {BINARY_HINT}")))?;
    if json.len() > UNSCANNED_BYTES {
        admit(json_data::bytes_to_parse(&json))?;
    }
    match serde_json::from_str(&json) {
        Ok(request) => convert(request, tensors, admit),
        // Only a request that has failed pays for mending bare words, and for tracking where its fault lies.
        Err(_) => {
            let quoted = json_data::quote_non_finite(json.as_bytes(), admit)?;
            convert(parse_with_path(quoted.as_deref().unwrap_or(json.as_bytes()))?, tensors, admit)
        }
    }
}

fn invalid_json(why: &dyn std::fmt::Display) -> Error {
    Error::invalid(format!("the request's JSON is invalid: {why}"))
}

fn parse_with_path(json: &[u8]) -> Result<InferRequest<'_>> {
    let mut parser = serde_json::Deserializer::from_slice(json);
    let form = r#"send {"inputs": [{"name": ..., "datatype": ..., "shape": [...], "data": [...]}]}"#;
    let request = serde_path_to_error::deserialize(&mut parser).map_err(|error| match error.path().iter().nth(1) {
        Some(_) => invalid_json(&error),
        None => invalid_json(&format_args!("{error}; {form}")),
    })?;
    parser.end().map_err(|error| invalid_json(&format_args!("{error}; {BINARY_HINT}")))?;
    Ok(request)
}

fn convert(
    request: InferRequest<'_>,
    mut tensors: Bytes,
    admit: &mut Admit<'_>,
) -> Result<(DecodedRequest, ReplyForm)> {
    let mut inputs = Vec::with_capacity(request.inputs.0.len());
    for input in request.inputs.0 {
        let tensor = input.tensor(&mut tensors, admit);
        let tensor = tensor.map_err(|error| error.within(format_args!("input {:?}", input.name)))?;
        inputs.push((input.name, tensor));
    }
    if !tensors.is_empty() {
        let surplus = tensors.len();
        return Err(Error::invalid(format!("the body has {surplus} bytes that no input's binary_data_size claims")));
    }

    let parameters = request.parameters.unwrap_or_default();
    let binary_by_default = parameters.binary_data_output.unwrap_or(false);
    let (mut inference, mut binary) =
        (DecodedRequest::new(Inference { inputs, ..parameters.into_inference()? }), Vec::new());
    for RequestOutput { name, parameters } in request.outputs.into_iter().flat_map(|outputs| outputs.0) {
        let parameters = parameters.unwrap_or_default();
        binary.push(parameters.binary_data.unwrap_or(binary_by_default));
        inference.ask_for(name, parameters.classification);
    }
    Ok((inference, ReplyForm { id: request.id, binary, binary_by_default }))
}

impl RequestInput<'_> {
    /// Takes its bytes off the front of `tensors` if it is binary.
    fn tensor(&self, tensors: &mut Bytes, admit: &mut Admit<'_>) -> Result<Tensor> {
        let layout = Layout::new(&self.datatype, &self.shape.0)?;
        match (self.data, self.parameters.as_ref().and_then(|parameters| parameters.binary_data_size)) {
            (Some(data), None) => {
                // A shape that outruns its data is refused later.
                admit(layout.count.min(data.get().len()) * layout.dtype.size())?;
                json_data::decode(layout.dtype, layout.shape, layout.count, data)
            }
            (None, Some(size)) if size <= tensors.len() => binary::decode(layout, tensors.split_to(size), admit),
            (None, Some(size)) => Err(Error::invalid(format!(
                "binary_data_size is {size}, but the body has only {} bytes left for it",
                tensors.len()
            ))),
            (Some(_), Some(_)) => Err(Error::invalid("it has both data and binary_data_size; send one")),
            (None, None) => Err(Error::invalid("it has neither data nor binary_data_size")),
        }
    }
}

/// A body with no JSON is the model's only input, and its length gives the one size that may vary.
fn raw_input(body: Bytes, signature: &Signature, admit: &mut Admit<'_>) -> Result<(String, Tensor)> {
    let invalid = |why: &str| Error::invalid(format!("a raw request (Inference-Header-Content-Length: 0) {why}"));
    let [input] = &signature.inputs[..] else { return Err(invalid("needs a model with exactly one input")) };
    let axes = input.shape.as_deref().unwrap_or(&[Dimension::Size(-1)]);
    let mut shape: Vec<usize> = axes.iter().map(|axis| axis.fixed_size().unwrap_or(1)).collect();
    let mut free = (0..axes.len()).filter(|&axis| axes[axis].fixed_size().is_none());

    let tensor = match dtype_named(&input.datatype)? {
        DType::Text => Tensor::from_texts(shape, vec![body]),
        dtype => {
            match (free.next(), free.next()) {
                (Some(_), Some(_)) => return Err(invalid("needs an input with at most one size that varies")),
                (Some(axis), None) => shape[axis] = body.len() / (element_count(&shape)? * dtype.size()).max(1),
                (None, _) => {}
            }
            admit(binary::copied_bytes(dtype, &body))?;
            Tensor::from_bytes(dtype, shape, body)
        }
    };
    let misfit = |error| invalid(&format!("does not fit input {:?}: {error}", input.name));
    Ok((input.name.clone(), tensor.map_err(misfit)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use millrace_engine::error::Code;

    #[test]
    #[cfg(debug_assertions)]
    fn decoding_holds_no_more_than_it_admits() {
        const COUNT: usize = 100_000;
        let request = |name: &str, datatype: &str, count: usize, rest: &str| {
            format!(r#"{{"inputs": [{{"name": "{name}", "datatype": "{datatype}", "shape": [{count}], {rest}}}]}}"#)
        };
        let binary = |size: usize| format!(r#""parameters": {{"binary_data_size": {size}}}"#);
        let unprintable = "\x7f".repeat(COUNT);
        let cases = [
            (request("x", "BYTES", COUNT, &binary(4 * COUNT)), vec![0; 4 * COUNT]),
            (request("x", "BOOL", COUNT, &binary(COUNT)), vec![255; COUNT]),
            (request("x", "BYTES", COUNT, &format!(r#""data": {:?}"#, vec!["a"; COUNT])), vec![]),
            (request("x", "BYTES", 1, &format!(r#""data": ["\n{}"]"#, "a".repeat(COUNT))), vec![]),
            (request("x", "FP32", 1, &format!(r#""data": {}"#, "[".repeat(COUNT))), vec![]),
            (request(&unprintable, "FP32", 2, r#""data": [1]"#), vec![]),
            (request("x", &unprintable, 1, r#""data": [1]"#), vec![]),
            (format!(r#"{{"inputs": "{unprintable}"}}"#), vec![]),
        ];
        let signature = Signature::default();
        for (index, (json, tensors)) in cases.into_iter().enumerate() {
            let (body, mut admitted) = (Bytes::from([json.as_bytes(), &tensors].concat()), 0);
            let mut admit = |bytes| {
                admitted += bytes;
                Ok(())
            };
            let read = || drop(decode(body.clone(), Some(json.len()), &signature, &mut admit));
            let ((), peak) = millrace_ir::heap::measure_peak(read);
            assert!(peak <= admitted + UNSCANNED_BYTES, "case {index} held {peak} bytes, and admitted {admitted}");
        }
    }

    #[test]
    fn a_mutated_request_is_read_or_refused_as_the_client_s_fault() {
        let json = r#"{"id": "é", "parameters": {"timeout": 5}, "outputs": [{"name": "y"}], "inputs": [
            {"name": "a", "datatype": "FP16", "shape": [2, 2], "data": [[1, NaN], [-2e3, "Infinity"]]},
            {"name": "b", "datatype": "BYTES", "shape": [2], "data": ["\"é", "\\"]},
            {"name": "c", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}},
            {"name": "d", "datatype": "INT16", "shape": [1], "parameters": {"binary_data_size": 2}}]}"#;
        let sound = [json.as_bytes(), b"\x02\0\0\0hi\x01\0"].concat();
        let signature = Signature::default();
        let read = |body: Vec<u8>| decode(body.into(), Some(json.len()), &signature, &mut |_| Ok(()));
        assert_eq!(read(sound.clone()).unwrap().0.inference.inputs[3].1, Tensor::vector(vec![1i16]));

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut body = sound.clone();
            for _ in 0..random.usize(1..4) {
                body[random.usize(..sound.len())] = *random.choice(b"\"\\[]{},:-.0 19eN\xff").unwrap();
            }
            if let Err(error) = read(body) {
                assert_eq!(error.code, Code::InvalidRequest, "{error}");
            }
        }
    }
}
