//! Triton's model repository, on top of the store: listing, loading and unloading.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use millrace_store::{Blob, Content, Duplicates};
use serde::Deserialize;

use super::messages::IndexEntry;
use crate::cache::LocalBlobs;
use crate::error::{Code, Error, Result};
use crate::keys::Caller;
use crate::memory::Intake;
use crate::models::{Settings, Spool, StatePair, Upload, Version, check_file_count, check_file_name, check_model_name};
use crate::service::Service;

const MAX_CONFIG_BYTES: usize = 1 << 20;
const SPOOLED_BYTES: usize = 1 << 20;

pub enum Expected {
    Text,
    File,
}

/// What the parameters of a load send in place of a repository's folder.
#[derive(Default)]
pub struct Override {
    config: Option<Config>,
    /// By their paths in the model's folder.
    files: BTreeMap<String, Bytes>,
}

/// The parts of a ModelConfig that change what a model means. Protobuf's JSON has two spellings of each key.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct Config {
    #[serde(alias = "defaultModelFilename")]
    default_model_filename: String,
    #[serde(alias = "sequenceBatching")]
    sequence_batching: SequenceBatching,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SequenceBatching {
    state: Vec<State>,
}

#[derive(Deserialize)]
struct State {
    #[serde(alias = "inputName")]
    input_name: String,
    #[serde(alias = "outputName")]
    output_name: String,
}

impl Override {
    /// Takes one parameter, and ignores it if it is unknown. Each transport has its own way to read the value.
    pub fn add(&mut self, key: &str, read: impl FnOnce(Expected) -> Result<Bytes>) -> Result<()> {
        let added = match key.strip_prefix("file:") {
            Some(path) => read(Expected::File).and_then(|bytes| self.add_file(path, bytes)),
            None if key == "config" => read(Expected::Text).and_then(|json| self.set_config(&json)),
            None => Ok(()),
        };
        added.map_err(|error| error.within(format_args!("parameter {key:?}")))
    }

    fn add_file(&mut self, path: &str, bytes: Bytes) -> Result<()> {
        check_file_name(path)?;
        check_file_count(self.files.len())?;
        self.files.insert(path.into(), bytes);
        Ok(())
    }

    fn set_config(&mut self, json: &[u8]) -> Result<()> {
        if json.len() > MAX_CONFIG_BYTES {
            return Err(Code::TooLarge.error("it is larger than 1 MiB"));
        }
        self.config = Some(serde_json::from_slice(json).map_err(|error| Error::invalid(error.to_string()))?);
        Ok(())
    }

    /// The program, and the files that go with it by the names that it would use for them.
    fn sort_files(&mut self, program_name: &str) -> Result<(Bytes, BTreeMap<String, Bytes>)> {
        let is_number = |folder: &str| folder.bytes().all(|byte| byte.is_ascii_digit());
        let mut folders = self.files.keys().filter_map(|path| Some(path.split_once('/')?.0)).filter(|f| is_number(f));
        let version = folders.next().unwrap_or("1").to_owned();
        if let Some(other) = folders.find(|&folder| folder != version) {
            return Err(Error::invalid(format!("the files are of versions {version} and {other}; load one at a time")));
        }
        let named = format!("{version}/{}", if program_name.is_empty() { "model.onnx" } else { program_name });
        // Triton keeps a program with external data in a folder of the program's name.
        let places = [format!("{named}/model.onnx"), format!("{version}/model.json"), named];
        let Some((path, program)) = places.iter().rev().find_map(|path| self.files.remove_entry(path)) else {
            return Err(Error::invalid(format!("there is no file:{}; only ONNX and JSON programs run", places[2])));
        };
        let beside = &path[..=path.rfind('/').expect("it is in the version's folder")];
        let rename = |(path, bytes): (String, Bytes)| (path.strip_prefix(beside).unwrap_or(&path).to_owned(), bytes);
        Ok((program, std::mem::take(&mut self.files).into_iter().map(rename).collect()))
    }
}

impl Service {
    pub async fn repository_index(&self, caller: &Caller, only_ready: bool) -> Vec<IndexEntry> {
        self.catalog.catch_up().await;
        let entry = |version: Arc<Version>| {
            let (state, reason) = match self.check_ready(&version) {
                Ok(()) => ("READY", String::new()),
                Err(_) if only_ready => return None,
                Err(error) => ("UNAVAILABLE", error.message),
            };
            Some(IndexEntry {
                name: version.model.clone(),
                version: version.number.to_string(),
                state: state.into(),
                reason,
            })
        };
        self.catalog.all_versions(|model| caller.may_use(model)).into_iter().filter_map(entry).collect()
    }

    /// Adds a version if there are files, and returns once the model is ready. `intake` is the memory of the files.
    pub async fn load_model(self: &Arc<Self>, model: &str, sent: Override, intake: Intake) -> Result<()> {
        check_model_name(model)?;
        if sent.config.is_some() {
            tracing::warn!(
                model,
                "a load's config is ignored, except for the program's name and state among its files"
            );
        }
        if !sent.files.is_empty() {
            let upload = self.spool_files(sent).await?;
            // Compiling may need the room.
            drop(intake);
            return self.deploy(model.into(), upload, Duplicates::Newest).await.map(drop);
        }
        drop(intake);
        self.catalog.catch_up().await;
        for version in self.catalog.model(model)?.route().versions() {
            self.make_resident(version).await?;
        }
        self.catalog.resume(model);
        tracing::info!(model, "loaded on request");
        Ok(())
    }

    /// Requests that were accepted are still answered.
    pub async fn unload_model(&self, model: &str) -> Result<()> {
        self.catalog.catch_up().await;
        let versions = self.catalog.versions(model)?;
        // Unmapping large weights takes time.
        tokio::task::spawn_blocking(move || versions.iter().for_each(|version| version.unload())).await?;
        tracing::info!(model, "unloaded");
        Ok(())
    }

    async fn spool_files(&self, mut sent: Override) -> Result<Upload> {
        let config = sent.config.take().unwrap_or_default();
        let (program, files) = sent.sort_files(&config.default_model_filename)?;
        let mut bytes = LocalBlobs::new();
        let mut content = Content { program: self.spool(program, &mut bytes).await?, files: BTreeMap::new() };
        for (name, file) in files {
            content.files.insert(name, self.spool(file, &mut bytes).await?);
        }
        let pair = |state: State| StatePair { input: state.input_name, output: state.output_name };
        let state = config.sequence_batching.state.into_iter().map(pair).collect();
        Ok(Upload { content, bytes, settings: Settings { state, ..Settings::default() } })
    }

    async fn spool(&self, file: Bytes, into: &mut LocalBlobs) -> Result<Blob> {
        let mut spool = Spool::new(self.loader.scratch_folder())?;
        for start in (0..file.len()).step_by(SPOOLED_BYTES) {
            spool = spool.append(&file[start..file.len().min(start + SPOOLED_BYTES)]).await?;
        }
        let (blob, mapped) = spool.finish().await?;
        into.insert(blob.digest.clone(), mapped);
        Ok(blob)
    }
}
