//! ONNX and JSON programs to a checked graph.
//!
//! Each format is read into the same [`written`] form. That is upgraded to the newest opset, then linked.
//! Last, sequences and optionals become tensors.

#![forbid(unsafe_code)]

mod containers;
mod json;
pub mod json_data;
mod limits;
mod link;
#[cfg(test)]
mod mutations;
mod onnx;
mod sniff;
mod support;
#[cfg(test)]
mod testing;
mod upgrade;
mod written;

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_ir::heap;
use millrace_ir::{Error, Program, Result};
use millrace_media::{decode_text, decoding_bytes};

pub use limits::{MAX_DEPTH, MAX_NODES};
pub use sniff::is_json;
pub use support::operators;
pub use upgrade::NEWEST_OPSET;

use crate::support::IsKnown;
use crate::written::Import;

/// Reads a program in either format. `files` holds its external data, by name.
///
/// Names, scopes, order and the operators' existence are checked. Attributes, types and shapes are for the compiler.
pub fn import(program: Bytes, files: &BTreeMap<String, Bytes>) -> Result<Program> {
    import_knowing(program, files, millrace_ops::is_known)
}

/// The files that hold a program's external data, sorted. Each is a relative path that stays inside its folder.
pub fn external_files(program: &Bytes) -> Result<Vec<String>> {
    if sniff::is_json(program) { Ok(Vec::new()) } else { onnx::external_files(program) }
}

/// Whether an ONNX file has an input of this name.
pub fn has_input(program: &Bytes, name: &str) -> Result<bool> {
    if sniff::is_json(program) { Ok(false) } else { onnx::has_input(program, name) }
}

fn import_knowing(program: Bytes, files: &BTreeMap<String, Bytes>, is_known: IsKnown) -> Result<Program> {
    if !sniff::is_json(&program) {
        return read(&program, None, files, is_known);
    }
    // All of a JSON program is read, and then read again.
    heap::with_pages(program.len(), || {
        heap::reserve(decoding_bytes(&program));
        let text = decode_text(&program).map_err(|error| Error::invalid(format!("the program is {error}")))?;
        read(&program, Some(&text), files, is_known)
    })
}

fn read(program: &Bytes, text: Option<&str>, files: &BTreeMap<String, Bytes>, is_known: IsKnown) -> Result<Program> {
    let upload_bytes = program.len() + files.values().map(Bytes::len).sum::<usize>();
    let mut import = Import::new(upload_bytes, text);
    let mut root = match text {
        Some(text) => json::read(text, &mut import, is_known)?,
        None => onnx::read(program, files, &mut import, is_known)?,
    };
    import.allowance.reserve_tables();
    upgrade::upgrade(&mut root, &mut import)?;
    import.allowance.reserve_tables();
    link::link(root, import)
}
