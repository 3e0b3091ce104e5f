//! The tokeniser or preprocessor, and the descriptions, that lie beside an ONNX file, or at the root of its repository.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bytes::Bytes;
use millrace_checkpoints::{CONFIG_FILE, Files, is_config, is_described};

use super::checkpoint::{Search, read_within};

/// Where an ONNX file's descriptions may lie, with the nearest first. It is `None` while that cannot be known.
pub type Folders = Option<Vec<PathBuf>>;

/// Only such a model brings files that it does not name, since any folder may have a `config.json`.
///
/// It needs a large stack.
pub fn takes_tokens_or_pixels(program: &Bytes) -> bool {
    let inputs = millrace_formats::onnx_inputs(program).unwrap_or_default();
    matches!(inputs[..], [(_, Some(4))]) || inputs.iter().any(|(name, _)| name == "input_ids" || name == "pixel_values")
}

/// Repositories keep their ONNX files in a folder of that name.
pub fn folders_of(program: &Path) -> Vec<PathBuf> {
    let folder = program.parent().unwrap_or(program).join(".");
    let real = folder.canonicalize().ok().filter(|real| real.ends_with("onnx"));
    [folder].into_iter().chain(real.and_then(|real| Some(real.parent()?.into()))).collect()
}

/// Each file from the first folder that has it, mapped. There are none unless a tokeniser or preprocessor is among them.
pub fn read(folders: &[PathBuf]) -> Result<Files> {
    if !is_described(|name| folders.iter().any(|folder| folder.join(name).exists())) {
        return Ok(Files::new());
    }
    let (mut search, mut files) = (Search::for_descriptions(), Files::new());
    while let Some(name) = search.next_name() {
        let file = folders.iter().find_map(|folder| read_within(folder, &name).transpose()).transpose()?;
        let file = file.filter(|file| name != CONFIG_FILE || is_config(file, &Files::new()));
        search.note(&name, file.as_deref())?;
        files.extend(file.map(|file| (name, file)));
    }
    Ok(files)
}
