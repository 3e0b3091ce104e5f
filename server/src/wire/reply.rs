//! Writing an inference reply.

use bytes::Bytes;
use millrace_engine::error::{Error, Result};
use millrace_ir::Tensor;
use serde::Serialize;
use utoipa::ToSchema;

use super::json_data::{JsonData, most_string_bytes};
use super::{Datatype, binary};

#[derive(Serialize, ToSchema)]
#[schema(examples(json!({
    "model_name": "digits", "model_version": "1",
    "outputs": [{"name": "digit", "datatype": "INT64", "shape": [1], "data": [7]}],
})))]
pub struct InferResponse<'a> {
    model_name: &'a str,
    model_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    id: Option<&'a str>,
    outputs: Vec<ResponseOutput<'a>>,
}

#[derive(Serialize, ToSchema)]
struct ResponseOutput<'a> {
    name: &'a str,
    #[schema(value_type = Datatype)]
    datatype: &'a str,
    shape: &'a [usize],
    /// Only on a binary output.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    parameters: Option<BinaryParameters>,
    /// The elements, flat and in row-major order. Left out of a binary output.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<serde_json::Value>>, nullable = false)]
    data: Option<JsonData<'a>>,
}

#[derive(Serialize, ToSchema)]
struct BinaryParameters {
    binary_data_size: usize,
}

/// How the client wants its answer.
pub struct ReplyForm {
    pub(super) id: Option<String>,
    /// For each output that the request named.
    pub(super) binary: Vec<bool>,
    pub(super) binary_by_default: bool,
}

impl ReplyForm {
    fn is_binary(&self, output: usize) -> bool {
        self.binary.get(output).copied().unwrap_or(self.binary_by_default)
    }

    /// At most what [`Self::encode`] writes of the id and the elements. Binary numbers cost none: they are sent as they lie.
    pub fn bytes_to_write(&self, outputs: &[(String, Tensor)]) -> usize {
        let cost = |(index, (_, tensor)): (usize, &(String, Tensor))| match tensor.bytes() {
            _ if !self.is_binary(index) => JsonData(tensor).most_bytes(),
            None => tensor.size_bytes(),
            Some(_) => 0,
        };
        outputs.iter().enumerate().map(cost).sum::<usize>()
            + self.id.as_ref().map_or(0, |id| most_string_bytes(id.as_bytes()))
    }

    /// The JSON, and then each binary tensor.
    pub fn encode(&self, model: &str, version: u64, outputs: &[(String, Tensor)]) -> Result<Vec<Bytes>> {
        let mut parts = vec![Bytes::new()];
        let mut described = Vec::with_capacity(outputs.len());
        for (index, (name, tensor)) in outputs.iter().enumerate() {
            let raw = self.is_binary(index).then(|| binary::encode(tensor)).transpose()?;
            described.push(ResponseOutput {
                name,
                datatype: tensor.dtype().name(),
                shape: tensor.shape(),
                parameters: raw.as_ref().map(|raw| BinaryParameters { binary_data_size: raw.len() }),
                data: raw.is_none().then_some(JsonData(tensor)),
            });
            parts.extend(raw);
        }
        let id = self.id.as_deref();
        let response = InferResponse { model_name: model, model_version: version.to_string(), id, outputs: described };
        let mut json = Vec::with_capacity(256 + self.bytes_to_write(outputs));
        serde_json::to_writer(&mut json, &response).map_err(|error| Error::invalid(error.to_string()))?;
        parts[0] = json.into();
        Ok(parts)
    }
}
