//! Which files belong to a Hugging Face checkpoint, in a folder or on the hub.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use millrace_checkpoints::{
    ADAPTER_FILE, CONFIG_FILE, DESCRIPTIONS, Files, INDEX_FILE, MODULES_FILE, WEIGHTS_FILE, is_config, is_described,
    module_folders, refuse_adapter, shard_names,
};
use millrace_engine::catalog::check_file_name;
use millrace_media::{TOKENIZER_FILE, VOCABULARY_FILES};
use millrace_store::Content;

use super::{map, repository, resolve_within};

pub const NO_WEIGHTS: &str = "it has no model.safetensors, and a pickle such as pytorch_model.bin is never loaded";

/// The files to look for. What one holds, or that it is absent, decides which follow, so no listing is needed.
pub struct Search {
    pending: VecDeque<String>,
    asked: BTreeSet<String>,
    shards: BTreeSet<String>,
    seeks_weights: bool,
    /// If it ends without any, there is no checkpoint.
    pub has_weights: bool,
}

impl Search {
    pub fn new() -> Self {
        Self {
            pending: [CONFIG_FILE.into()].into(),
            asked: BTreeSet::new(),
            shards: BTreeSet::new(),
            seeks_weights: true,
            has_weights: false,
        }
    }

    /// For a model whose weights are in its ONNX file.
    pub fn for_descriptions() -> Self {
        let pending = [CONFIG_FILE.into()].into_iter().chain(descriptions()).collect();
        Self { pending, seeks_weights: false, ..Self::new() }
    }

    pub fn next_name(&mut self) -> Option<String> {
        std::iter::from_fn(|| self.pending.pop_front()).find(|name| self.asked.insert(name.clone()))
    }

    pub fn note(&mut self, name: &str, file: Option<&[u8]>) -> Result<()> {
        if file.is_some() {
            refuse_adapter(name)?;
        }
        let more: Vec<String> = match (name, file) {
            (_, None) if self.shards.contains(name) => bail!("{INDEX_FILE} names {name}, which is not there"),
            (CONFIG_FILE, Some(_)) if self.seeks_weights => vec![ADAPTER_FILE.into(), WEIGHTS_FILE.into()],
            (WEIGHTS_FILE, None) => vec![INDEX_FILE.into()],
            (WEIGHTS_FILE | INDEX_FILE, Some(file)) => {
                self.has_weights = true;
                if name == INDEX_FILE {
                    self.shards = shard_names(file)?;
                }
                self.shards.iter().cloned().chain(descriptions()).collect()
            }
            (TOKENIZER_FILE, None) => VOCABULARY_FILES.map(String::from).into(),
            // The server says what is wrong with one that cannot be read.
            (MODULES_FILE, Some(file)) => {
                let files = |folder| [CONFIG_FILE, WEIGHTS_FILE].map(|file| format!("{folder}/{file}"));
                module_folders(file).unwrap_or_default().into_iter().flat_map(files).collect()
            }
            _ => Vec::new(),
        };
        more.iter().try_for_each(|name| check_file_name(name)).with_context(|| name.to_owned())?;
        self.pending.extend(more);
        Ok(())
    }
}

fn descriptions() -> impl Iterator<Item = String> {
    [TOKENIZER_FILE].into_iter().chain(DESCRIPTIONS).map(String::from)
}

/// A Triton model's folder may hold a checkpoint's files too, and stays a Triton model's.
pub fn is_folder(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has(CONFIG_FILE) && (has(WEIGHTS_FILE) || has(INDEX_FILE)) && !repository::is_triton(folder)
}

/// Whether `content` is a checkpoint or a model with descriptions, and lacks a file that it would have brought. A version
/// that still has that file may answer otherwise.
pub fn checkpoint_lacks(content: &Content, name: &str) -> bool {
    let has = |name: &str| content.files.contains_key(name);
    let last_part = name.rsplit('/').next().unwrap_or(name);
    let is_sought = [CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE].contains(&last_part)
        || descriptions().any(|description| description == name)
        || (VOCABULARY_FILES.contains(&name) && !has(TOKENIZER_FILE));
    (has(WEIGHTS_FILE) || has(INDEX_FILE) || is_described(has)) && is_sought && !has(name)
}

/// The files beside a program, mapped, if that is a checkpoint's configuration.
pub fn files_beside(path: &Path, program: &[u8]) -> Result<Option<Files>> {
    let folder = path.parent().unwrap_or(path);
    // Beside weights, even a damaged configuration is known for what it is.
    let hint = Files::from_iter(is_folder(folder).then(|| (WEIGHTS_FILE.to_owned(), Bytes::new())));
    if !is_config(program, &hint) {
        return Ok(None);
    }
    millrace_checkpoints::check_family(program)?;
    let (mut search, mut files) = (Search::new(), Files::new());
    while let Some(name) = search.next_name() {
        if name == CONFIG_FILE {
            search.note(&name, Some(program))?;
            continue;
        }
        let file = read_within(folder, &name)?;
        search.note(&name, file.as_deref())?;
        files.extend(file.map(|file| (name, file)));
    }
    ensure!(search.has_weights, NO_WEIGHTS);
    Ok(Some(files))
}

/// Maps a file, if there is one. A link that leads nowhere must not pass for a file that the model lacks.
pub fn read_within(folder: &Path, name: &str) -> Result<Option<Bytes>> {
    let is_there = folder.join(name).symlink_metadata().is_ok();
    let file = is_there.then(|| resolve_within(folder, name).and_then(|real| map(&real))).transpose();
    file.with_context(|| folder.join(name).display().to_string())
}
