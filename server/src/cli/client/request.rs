//! The body of an inference request, from a file or from tensors.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use millrace_engine::catalog::TensorInfo;
use millrace_engine::host;
use millrace_ir::{DType, Tensor};
use millrace_ops::fused::cast;
use reqwest::Url;
use serde_json::json;

use super::{Client, Reply, numpy};
use crate::cli::terminal::size;
use crate::wire::{binary, decode_text};

pub const JSON_LENGTH: &str = "inference-header-content-length";

/// The most that is read from a file or unpacked from it, given that a request is copied as it is made.
pub fn largest_input() -> u64 {
    (host::memory_bytes() / 8).min(4 << 30)
}

/// `-` is standard input.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    let file: Box<dyn Read> = if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let (mut bytes, limit) = (Vec::new(), largest_input());
    file.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is larger than {}", size(limit));
    Ok(bytes)
}

pub struct RequestBody {
    bytes: Bytes,
    /// Binary tensors follow this much JSON.
    json_len: Option<usize>,
}

impl RequestBody {
    /// A JSON request, or NumPy's arrays for these inputs, told apart by content.
    pub fn read(path: &Path, inputs: &[TensorInfo], binary_outputs: bool) -> Result<Self> {
        let read = || {
            let file = Bytes::from(read_file(path)?);
            if let Some(arrays) = numpy::read(&file)? {
                let tensors: Result<Vec<_>> = arrays.into_iter().map(|array| fit(array, inputs)).collect();
                return Self::of(&tensors?, binary_outputs);
            }
            let text =
                decode_text(&file).map_err(|error| anyhow::anyhow!("it is not an .npz or an .npy, and {error}"))?;
            Ok(Self { bytes: text.into_owned().into(), json_len: None })
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn of(tensors: &[(String, Tensor)], binary_outputs: bool) -> Result<Self> {
        let (mut inputs, mut parts) = (Vec::new(), vec![Bytes::new()]);
        for (name, tensor) in tensors {
            let (raw, datatype) = (binary::encode(tensor)?, tensor.dtype().name());
            let parameters = json!({"binary_data_size": raw.len()});
            inputs.push(json!({"name": name, "datatype": datatype, "shape": tensor.shape(), "parameters": parameters}));
            parts.push(raw);
        }
        parts[0] = json!({"inputs": inputs, "parameters": {"binary_data_output": binary_outputs}}).to_string().into();
        Ok(Self { json_len: Some(parts[0].len()), bytes: parts.concat().into() })
    }

    pub async fn post(&self, client: &Client, url: &Url) -> Result<Reply> {
        let request = client.http.post(url.clone()).body(self.bytes.clone());
        client.send(self.json_len.iter().fold(request, |request, &len| request.header(JSON_LENGTH, len))).await
    }
}

/// Gives an array that was saved with no name that of its input, and the input's type if no value would change.
///
/// Floats may also round, as those in JSON do, since NumPy makes doubles unless it is told otherwise.
fn fit((name, tensor): (String, Tensor), inputs: &[TensorInfo]) -> Result<(String, Tensor)> {
    let by_position = || inputs.get(name.strip_prefix("arr_")?.parse::<usize>().ok()?);
    // What does not fit is sent as it is, and the server says why.
    let Some(input) = inputs.iter().find(|input| input.name == name).or_else(by_position) else {
        return Ok((name, tensor));
    };
    let (from, to) = (tensor.dtype(), DType::from_name(&input.datatype).unwrap_or(tensor.dtype()));
    if from == to || from == DType::Text || to == DType::Text {
        return Ok((input.name.clone(), tensor));
    }
    let converted = cast(tensor.view(), to)?;
    let (before, after) = (cast(tensor.view(), DType::F64)?, cast(converted.view(), DType::F64)?);
    let is_kept = |(before, after): (&f64, &f64)| match from.is_float() && to.is_float() {
        true => before.is_finite() == after.is_finite(),
        false => before == after,
    };
    // A double rounds the largest integers, so those must also come back as they were.
    let is_faithful = before.data::<f64>().iter().zip(after.data()).all(is_kept)
        && (from.is_float() || cast(converted.view(), from)? == tensor);
    ensure!(is_faithful, "array {name:?} is {from}, and has values that the model's {to} cannot hold");
    Ok((input.name.clone(), converted))
}
