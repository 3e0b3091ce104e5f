//! ONNX and JSON programs to a checked graph.
//!
//! Each format is read into the same [`written`] form. That is upgraded to the newest opset, then linked.
//! Last, sequences and optionals become tensors.

#![forbid(unsafe_code)]

mod attach;
mod calls;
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

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use millrace_ir::heap;
use millrace_ir::{Error, Program, Result};
use millrace_media::{decode_text, decoding_bytes};

pub use calls::{Call, Callee, Reshapes, calls, may_call, splice};
pub use sniff::is_json;
pub use support::operators;

use crate::attach::Wanted;
use crate::support::IsKnown;
use crate::written::Import;

/// Reads a program in either format. `files` holds its external data and what its operators read, by name.
///
/// Names, scopes, order and the operators' existence are checked. Attributes, types and shapes are for the compiler.
pub fn import(program: Bytes, files: &BTreeMap<String, Bytes>) -> Result<Program> {
    import_knowing(program, files, millrace_ops::is_known)
}

/// The files that hold a program's external data, sorted. Each is a relative path that stays inside its folder.
pub fn external_files(program: &Bytes) -> Result<Vec<String>> {
    if sniff::is_json(program) { Ok(Vec::new()) } else { onnx::external_files(program) }
}

/// The inputs of an ONNX file that have no default, each with its number of axes. A JSON program gives none.
pub fn onnx_inputs(program: &Bytes) -> Result<Vec<(String, Option<usize>)>> {
    if sniff::is_json(program) { Ok(Vec::new()) } else { onnx::inputs(program) }
}

/// The files that a program's operators read, sorted, of those that a folder `has`. Each is a relative path that stays
/// inside it. What is missing or malformed is left for [`import`] to refuse.
pub fn operator_files(program: &Bytes, has: &dyn Fn(&str) -> bool) -> Vec<String> {
    let ops = match sniff::is_json(program) {
        true => decode_text(program).and_then(|text| json::own_operators(&text)),
        false => onnx::own_operators(program),
    };
    let names = |op| Wanted::of(&op).ok()??.names(has).ok();
    let paths = ops.into_iter().flatten().filter_map(names).flatten().map(|(_, path)| path);
    paths.collect::<BTreeSet<_>>().into_iter().collect()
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
    attach::attach(&mut root, files, &mut import)?;
    import.allowance.reserve_tables();
    link::link(root, import)
}
