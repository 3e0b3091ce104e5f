//! Finds a checkpoint's tensors in its safetensors files, and copies none.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use millrace_ir::{DType, Error, Literal, Result, bail, ensure, heap};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::Files;
use crate::config::parse_file;

/// All of a checkpoint's weights, unless they are in shards.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// It lists the shards.
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// It describes a PEFT adapter.
pub const ADAPTER_FILE: &str = "adapter_config.json";

/// Room for tens of thousands of tensors in one file.
const MAX_HEADER_BYTES: u64 = 4 << 20;
/// The most heap that a byte of a header takes while it is parsed.
const PARSED_BYTES: usize = 80;
const PICKLE_ENDINGS: [&str; 5] = [".bin", ".pt", ".pth", ".ckpt", ".pkl"];
const PICKLE_ADVICE: &str = "a pickle, which is never loaded since it can run code; save the model as safetensors";

/// Whether a file of this name has some of a checkpoint's own weights.
pub fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") && !name.contains('/')
}

/// The files that an index names, sorted.
pub fn shard_names(index: &[u8]) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    Ok(parse_file::<Index>(INDEX_FILE, index)?.weight_map.into_values().collect())
}

struct Stored {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Bytes,
}

pub(crate) struct Weights {
    tensors: BTreeMap<String, Stored>,
    /// What the names of the body's tensors start with, if the checkpoint was saved with a head.
    prefix: &'static str,
}

impl Weights {
    pub fn read(files: &Files, prefix: &'static str) -> Result<Self> {
        let mut weights = Self { tensors: BTreeMap::new(), prefix };
        for name in file_names(files)? {
            let Some(file) = files.get(&name) else {
                bail!("{INDEX_FILE} names the file '{name:.200}', which must be uploaded with it");
            };
            weights.add(file).map_err(|error| error.within(&name))?;
        }
        Ok(weights)
    }

    /// Those of one file, such as a module has in its own folder.
    pub fn of_file(files: &Files, name: &str) -> Result<Self> {
        let file = files.get(name).ok_or_else(|| missing_module_weights(name))?;
        let mut weights = Self { tensors: BTreeMap::new(), prefix: "module" };
        weights.add(file).map_err(|error| error.within(name)).map(|()| weights)
    }

    fn add(&mut self, file: &Bytes) -> Result<()> {
        let header = header(file)?;
        let data = file.slice(size_of::<u64>() + header.len()..);
        heap::reserve(PARSED_BYTES * header.len());
        heap::has_read_mapped(header.len());
        // `SafeTensors::read_metadata` would add the header's length to the data's, which a file can make overflow.
        let header: Metadata = serde_json::from_slice(header)
            .map_err(|error| Error::invalid(format!("it is damaged: {:.200}", error.to_string())))?;
        let (said, len) = (header.data_len(), data.len());
        ensure!(said == len, "it is cut short or damaged: its tensors take {said} bytes, but it has {len} for them");
        // Sorted, so that an error is always about the same tensor.
        for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            ensure!(!self.tensors.contains_key(&name), "another file has the tensor '{name:.200}' too");
            let bytes = data.slice(info.data_offsets.0..info.data_offsets.1);
            self.tensors.insert(name, Stored { dtype: info.dtype, shape: info.shape.clone(), bytes });
        }
        Ok(())
    }

    fn find(&self, name: &str) -> Option<(&String, &Stored)> {
        // The first BERTs have TensorFlow's names.
        let old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
        let mut spellings = [name, &old].into_iter().flat_map(|it| [format!("{}.{it}", self.prefix), it.to_owned()]);
        spellings.find_map(|spelling| self.tensors.get_key_value(&spelling))
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// Some rows of a tensor that must have this shape.
    pub fn rows(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Literal> {
        let Some((name, stored)) = self.find(name) else {
            bail!("the checkpoint has no tensor '{name}', with or without '{}.' before it", self.prefix);
        };
        let dtype = match stored.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => {
                let message = format!("the tensor '{name}' is {other}, and weights must be F32, F16 or BF16");
                return Err(Error::unsupported(message));
            }
        };
        let shown = &stored.shape[..stored.shape.len().min(millrace_ir::MAX_RANK)];
        ensure!(stored.shape == shape, "the tensor '{name}' has shape {shown:?}, but config.json asks for {shape:?}");
        let row_bytes = stored.bytes.len() / shape[0];
        let bytes = stored.bytes.slice(rows.start * row_bytes..rows.end * row_bytes);
        Ok(Literal::Raw { dtype, shape: [&[rows.len()], &shape[1..]].concat(), bytes })
    }
}

/// Whether it is in FP32, and FP16 has each of its numbers exactly.
pub(crate) fn fits_fp16(literal: &Literal) -> bool {
    // Those have 10 of the 23 bits of a fraction, and are whole multiples of 2^-24, up to 65,504.
    let fits = |&bytes: &[u8; 4]| {
        let (number, unused) = (f32::from_le_bytes(bytes), u32::from_le_bytes(bytes) & 0x1FFF);
        let units = number * (1 << 24) as f32;
        unused == 0 && number.abs() <= 65_504.0 && units as i64 as f32 == units
    };
    let bytes = literal.bytes().filter(|_| literal.dtype() == DType::F32);
    bytes.is_some_and(|bytes| heap::mapped_parts(bytes).all(|part| part.as_chunks().0.iter().all(fits)))
}

/// Fails for an adapter's file, since the weights beside it are only the base model's.
pub fn refuse_adapter(name: &str) -> Result<()> {
    if name == ADAPTER_FILE || name.starts_with("adapter_model.") {
        let advice = "merge it into the weights with PEFT's merge_and_unload()";
        return Err(Error::unsupported(format!("{name} belongs to an adapter, which is not supported; {advice}")));
    }
    Ok(())
}

/// As `transformers` chooses. An upload may also bring shards without their index.
fn file_names(files: &Files) -> Result<BTreeSet<String>> {
    files.keys().try_for_each(|name| refuse_adapter(name))?;
    if files.contains_key(WEIGHTS_FILE) {
        return Ok([WEIGHTS_FILE.to_owned()].into());
    }
    if let Some(index) = files.get(INDEX_FILE) {
        return shard_names(index);
    }
    let names = BTreeSet::from_iter(files.keys().filter(|name| is_weights(name)).cloned());
    if names.is_empty() {
        match files.keys().find(|name| PICKLE_ENDINGS.iter().any(|ending| name.ends_with(ending))) {
            Some(pickle) => bail!("{pickle} is {PICKLE_ADVICE}"),
            None => bail!("config.json has no weights; upload {WEIGHTS_FILE}, or its shards, as files with it"),
        }
    }
    Ok(names)
}

/// Also tells what a file is if it is no safetensors file at all.
fn header(file: &[u8]) -> Result<&[u8]> {
    let Some((start, rest)) = file.split_first_chunk() else { bail!("it is cut short after {} bytes", file.len()) };
    match (u64::from_le_bytes(*start), start) {
        (len @ ..=MAX_HEADER_BYTES, _) => {
            ensure!(len as usize <= rest.len(), "it is cut short after {} bytes", file.len());
            Ok(&rest[..len as usize])
        }
        (_, b"version ") => bail!("it is a Git LFS pointer; run `git lfs pull` to get the file that it stands for"),
        (_, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..]) => bail!("it is {PICKLE_ADVICE}"),
        (len, _) => {
            bail!("it is no safetensors file, or its header of {len} bytes is over the limit of {MAX_HEADER_BYTES}")
        }
    }
}

pub(crate) fn missing_module_weights(name: &str) -> Error {
    Error::invalid(format!("there is no file '{name:.200}'; a pytorch_model.bin in its place is {PICKLE_ADVICE}"))
}
