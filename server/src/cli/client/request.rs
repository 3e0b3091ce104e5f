//! The body of an inference request, from a file or from tensors.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use millrace_engine::catalog::TensorInfo;
use millrace_engine::host;
use millrace_formats::is_json;
use millrace_ir::{DType, Tensor, Text};
use millrace_ops::fused::cast;
use reqwest::Url;
use serde_json::json;

use super::{Client, Reply, numpy};
use crate::cli::terminal::{list, size};
use crate::wire::{binary, decode_text};

pub const JSON_LENGTH: &str = "inference-header-content-length";

/// The most that is read from a file or unpacked from it, given that a request is copied as it is made.
pub fn largest_input() -> u64 {
    (host::memory_bytes() / 8).min(4 << 30)
}

/// `-` is standard input.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    let open =
        || File::open(path).map_err(|error| anyhow!("{error}; a file is expected here, or - for standard input"));
    let file: Box<dyn Read> = if path == "-" { Box::new(std::io::stdin()) } else { Box::new(open()?) };
    let (mut bytes, limit) = (Vec::new(), largest_input());
    file.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is larger than {}", size(limit));
    Ok(bytes)
}

/// A file of the command line, which may have named the input that it is for.
pub struct InputFile {
    input: Option<String>,
    path: PathBuf,
    contents: Contents,
}

enum Contents {
    Arrays(Vec<(String, Tensor)>),
    Plain(Bytes),
}

impl Contents {
    /// The file, unless it holds tensors as NumPy or JSON does.
    fn other(&self) -> Option<&Bytes> {
        match self {
            Self::Plain(file) if file.is_empty() || !is_json(file) => Some(file),
            _ => None,
        }
    }
}

impl InputFile {
    /// Each is `[INPUT=]FILE`, or the name of a file that has an equals sign.
    pub fn read_all(arguments: &[PathBuf]) -> Result<Vec<Self>> {
        let read = |argument: &PathBuf| {
            let named = argument.to_str().and_then(|text| text.split_once('=')).filter(|_| !argument.exists());
            let (input, path) =
                named.map_or((None, argument.clone()), |(input, path)| (Some(input.into()), path.into()));
            let contents = read_file(&path)
                .map(Bytes::from)
                .and_then(|file| Ok(numpy::read(&file)?.map_or(Contents::Plain(file), Contents::Arrays)));
            Ok(Self { contents: contents.with_context(|| format!("cannot read {}", path.display()))?, input, path })
        };
        arguments.iter().map(read).collect()
    }

    /// What may be a picture or a sound for a model's task: one file, which names no input and holds no tensors.
    pub fn lone(files: &[Self]) -> Option<Bytes> {
        let [Self { input: None, contents, .. }] = files else { return None };
        contents.other().cloned()
    }
}

pub struct RequestBody {
    bytes: Bytes,
    /// Binary tensors follow this much JSON.
    json_len: Option<usize>,
}

impl RequestBody {
    /// A JSON request, or a tensor for each array and each other file.
    pub fn read(files: Vec<InputFile>, inputs: &[TensorInfo], binary_outputs: bool) -> Result<Self> {
        let (mut tensors, is_alone) = (Vec::new(), files.len() == 1);
        for InputFile { input, path, contents } in files {
            let unreadable = || format!("cannot read {}", path.display());
            let named = input.map(|name| named_input(&name, inputs)).transpose()?;
            match (named.or_else(|| contents.other().and(taker_of_files(inputs))), contents) {
                (None, Contents::Arrays(arrays)) => {
                    for array in arrays {
                        tensors.push(fit(array, inputs).with_context(unreadable)?);
                    }
                }
                (Some(input), Contents::Arrays(mut arrays)) => {
                    ensure!(
                        arrays.len() == 1,
                        "{} has {} arrays, and an input takes one",
                        path.display(),
                        arrays.len()
                    );
                    tensors.push(fit((input.name.clone(), arrays.remove(0).1), inputs).with_context(unreadable)?);
                }
                (Some(input), Contents::Plain(file)) => tensors.push((input.name.clone(), file_tensor(file, input)?)),
                (None, Contents::Plain(file)) => {
                    ensure!(is_alone, "say which input {0} is for, as in NAME={0}", path.display());
                    let text = decode_text(&file)
                        .map_err(|error| anyhow!("the model takes tensors, as JSON, an .npz or an .npy, and {error}"));
                    return Ok(Self { bytes: text.with_context(unreadable)?.into_owned().into(), json_len: None });
                }
            }
        }
        Self::of(&tensors, binary_outputs)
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

fn named_input<'a>(name: &str, inputs: &'a [TensorInfo]) -> Result<&'a TensorInfo> {
    let missing = || format!("the model has no input {name:?}, only {}", list(inputs.iter().map(|it| &it.name), 16));
    inputs.iter().find(|input| input.name == name).with_context(missing)
}

/// The only input that could hold a file.
fn taker_of_files(inputs: &[TensorInfo]) -> Option<&TensorInfo> {
    let mut takers = inputs.iter().filter(|input| file_tensor(Bytes::new(), input).is_ok());
    takers.next().filter(|_| takers.next().is_none())
}

/// A file is one element of BYTES, or one row of UINT8.
fn file_tensor(file: Bytes, input: &TensorInfo) -> Result<Tensor> {
    let mut shape = vec![1; input.shape.as_ref().map_or(1, Vec::len)];
    match (DType::from_name(&input.datatype), &mut shape[..]) {
        (Some(DType::Text), _) => Ok(Tensor::from_texts(shape, vec![Text::from(file)])?),
        (Some(DType::U8), [length] | [_, length]) => {
            *length = file.len();
            Ok(Tensor::from_vec(shape, Vec::from(file)))
        }
        _ => {
            bail!("input {:?} takes an .npy; only BYTES, or UINT8 with one or two axes, takes other files", input.name)
        }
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
