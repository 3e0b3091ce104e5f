//! Which files belong to a Hugging Face checkpoint, in a folder or on the hub.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use millrace_checkpoints::{ADAPTER_FILE, Files, INDEX_FILE, WEIGHTS_FILE, is_config, refuse_adapter, shard_names};
use millrace_engine::catalog::check_file_name;
use millrace_store::Content;
use serde::Deserialize;

use super::{map, repository, resolve_within};

pub const CONFIG_FILE: &str = "config.json";
pub const NO_WEIGHTS: &str = "it has no model.safetensors, and a pickle such as pytorch_model.bin is never loaded";

const MODULES_FILE: &str = "modules.json";
const TOKENIZER_FILE: &str = "tokenizer.json";
const DESCRIPTIONS: [&str; 8] = [
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    MODULES_FILE,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];
/// What older checkpoints have in place of [`TOKENIZER_FILE`].
const VOCABULARIES: [&str; 4] = ["vocab.txt", "vocab.json", "merges.txt", "added_tokens.json"];
const MAX_MODULES: usize = 64;

/// The files to look for. What one holds, or that it is absent, decides which follow, so no listing is needed.
pub struct Search {
    pending: VecDeque<String>,
    asked: BTreeSet<String>,
    shards: BTreeSet<String>,
    /// If it ends without any, there is no checkpoint.
    pub has_weights: bool,
}

impl Search {
    pub fn new() -> Self {
        Self {
            pending: [CONFIG_FILE.into()].into(),
            asked: BTreeSet::new(),
            shards: BTreeSet::new(),
            has_weights: false,
        }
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
            (CONFIG_FILE, Some(_)) => vec![ADAPTER_FILE.into(), WEIGHTS_FILE.into()],
            (WEIGHTS_FILE, None) => vec![INDEX_FILE.into()],
            (WEIGHTS_FILE | INDEX_FILE, Some(file)) => {
                self.has_weights = true;
                if name == INDEX_FILE {
                    self.shards = shard_names(file)?;
                }
                self.shards.iter().cloned().chain(DESCRIPTIONS.map(String::from)).collect()
            }
            (TOKENIZER_FILE, None) => VOCABULARIES.map(String::from).into(),
            (MODULES_FILE, Some(file)) => module_files(file).context(MODULES_FILE)?,
            _ => Vec::new(),
        };
        more.iter().try_for_each(|name| check_file_name(name)).with_context(|| name.to_owned())?;
        self.pending.extend(more);
        Ok(())
    }
}

/// Those of sentence-transformers' modules that have folders, such as pooling and dense layers.
fn module_files(modules: &[u8]) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
    }

    let modules: Vec<Module> = serde_json::from_str(&millrace_formats::decode_text(modules)?)?;
    ensure!(modules.len() <= MAX_MODULES, "it has {} modules, and the limit is {MAX_MODULES}", modules.len());
    let folders = modules.iter().map(|module| &module.path).filter(|path| !path.is_empty());
    Ok(folders.flat_map(|folder| [CONFIG_FILE, WEIGHTS_FILE].map(|file| format!("{folder}/{file}"))).collect())
}

/// A Triton model's folder may hold a checkpoint's files too, and stays a Triton model's.
pub fn is_folder(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has(CONFIG_FILE) && (has(WEIGHTS_FILE) || has(INDEX_FILE)) && !repository::is_triton(folder)
}

/// Whether `content` is a checkpoint that would have brought a file of this name, and has none. A version that still
/// has that file may answer otherwise.
pub fn checkpoint_lacks(content: &Content, name: &str) -> bool {
    let has = |name: &str| content.files.contains_key(name);
    let last_part = name.rsplit('/').next().unwrap_or(name);
    let is_sought = [CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE].contains(&last_part)
        || DESCRIPTIONS.contains(&name)
        || (VOCABULARIES.contains(&name) && !has(TOKENIZER_FILE));
    (has(WEIGHTS_FILE) || has(INDEX_FILE)) && is_sought && !has(name)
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
        // A link that leads nowhere must not pass for a file that the checkpoint lacks.
        let is_there = folder.join(&name).symlink_metadata().is_ok();
        let file = is_there.then(|| resolve_within(folder, &name).and_then(|real| map(&real))).transpose();
        let file = file.with_context(|| folder.join(&name).display().to_string())?;
        search.note(&name, file.as_deref())?;
        files.extend(file.map(|file| (name, file)));
    }
    ensure!(search.has_weights, NO_WEIGHTS);
    Ok(Some(files))
}
