//! The operators that read files of their version, and which files those are.

use millrace_ir::Op;

use crate::collective::DOMAIN;

/// The attribute in which the importer gives a node its files.
pub const FILES: &str = "$files";
/// The attribute that names the folder of the version in which they lie. By default they are at its top.
pub const FOLDER: &str = "folder";

/// Chooses among the files of a folder, by whether it has each name. An error is the name of a file that it lacks.
pub type Pick = fn(has: &dyn Fn(&str) -> bool) -> Result<Vec<&'static str>, &'static str>;

const READERS: &[(&str, Pick)] = &[
    ("PreprocessImage", millrace_media::Preprocessor::pick_files),
    ("Tokenize", millrace_media::pick_tokenizer_files),
];

/// How an operator chooses its files, if it reads any.
pub fn reader(op: &Op) -> Option<Pick> {
    READERS.iter().find(|(name, _)| op.domain == DOMAIN && op.name == *name).map(|(_, pick)| *pick)
}
