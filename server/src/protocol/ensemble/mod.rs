//! Triton's ensembles. Each is stored as a JSON program that calls its members, with its configuration as a file.

mod load;
mod program;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use bytes::Bytes;
use millrace_engine::Engine;
use millrace_engine::catalog::{Files, Route, Settings, Signature, Version, Which};
use millrace_engine::deploy::Upload;
use millrace_engine::error::Code;
use millrace_engine::loading::LocalBlobs;
use millrace_store::{Blob, Content};

pub(super) use self::load::load;
use super::config::Config;
use super::describe::ensemble_config;
use super::messages::EnsembleStep;

/// The version's file that says which steps follow their models.
const CONFIG_FILE: &str = "triton-ensemble.json";
/// Labels are the largest that an ensemble has.
const MAX_FILE_BYTES: u64 = 8 << 20;

/// A version that a step calls.
pub struct Member {
    pub number: u64,
    pub settings: Settings,
    pub signature: Signature,
}

/// By a step's `model_name` and `model_version`.
type Found<'a> = BTreeMap<(&'a str, i64), Member>;

/// The models in this server's store, or behind another's API.
pub trait Members {
    /// With no number, the version that takes most of the model's traffic.
    async fn find(&self, model: &str, number: Option<u64>) -> Result<Option<Member>>;

    async fn file(&self, model: &str, number: u64, name: &str) -> Result<Bytes>;
}

impl Members for Engine {
    async fn find(&self, model: &str, number: Option<u64>) -> Result<Option<Member>> {
        let Ok(model) = self.catalog.model(model) else { return Ok(None) };
        // Not the model's live route, which waits for this server's loads.
        let number = number.or_else(|| Some(Route::new(&model.versions, &model.weights)?.heaviest().number));
        let version = model.versions.iter().find(|it| Some(it.number) == number && model.serves(it));
        Ok(version.map(|it| Member {
            number: it.number,
            settings: it.settings.clone(),
            signature: it.signature.clone(),
        }))
    }

    async fn file(&self, model: &str, number: u64, name: &str) -> Result<Bytes> {
        let version = self.catalog.get(model, Which::Number(number))?;
        Ok(read_file(self, &version, name).await?)
    }
}

/// A step whose member cannot be called.
#[derive(Debug)]
pub struct Unmet {
    pub model: String,
    pub version: Option<u64>,
    /// If not, it is absent.
    pub has_state: bool,
}

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = self.version.map(|number| format!(" version {number}")).unwrap_or_default();
        let fault = if self.has_state { "has state, which a pipeline cannot keep" } else { "is not served" };
        write!(f, "its member {:?}{version} {fault}", self.model)
    }
}

impl std::error::Error for Unmet {}

/// Pins each step to a version of its member. `files` are those that the configuration names.
pub async fn upload(config: &Config, members: &impl Members, mut files: BTreeMap<String, Bytes>) -> Result<Upload> {
    let found = find_all(&config.steps, members).await?;
    config.check()?;
    let (program, mut settings) = program::draw(config, &found)?;
    // As in Triton, an output with no labels of its own has those of the member that writes it.
    for EnsembleStep { model_name, model_version, output_map, .. } in &config.steps {
        let member = &found[&(model_name.as_str(), *model_version)];
        for (own, tensor) in output_map {
            let lacks_labels = config.outputs.iter().any(|it| it.name == *tensor && it.label_file.is_none());
            let Some(file) = member.settings.labels.get(own).filter(|_| lacks_labels) else { continue };
            let name = format!("{model_name}/{}/{file}", member.number);
            let labels = members.file(model_name, member.number, file).await;
            files.insert(name.clone(), labels.with_context(|| format!("the labels of its member {model_name:?}"))?);
            settings.labels.insert(tensor.clone(), name);
        }
    }
    files.insert(CONFIG_FILE.into(), serde_json::to_vec(&ensemble_config(config))?.into());

    let mut bytes = LocalBlobs::new();
    let mut keep = |file: Bytes| {
        let blob = Blob::of(&file);
        bytes.insert(blob.digest.clone(), file);
        blob
    };
    let program = keep(serde_json::to_vec_pretty(&program)?.into());
    let files = files.into_iter().map(|(name, file)| (name, keep(file))).collect();
    Ok(Upload { content: Content { program, files }, bytes, settings, pins: None })
}

async fn find_all<'a>(steps: &'a [EnsembleStep], members: &impl Members) -> Result<Found<'a>> {
    let mut found = Found::new();
    for step in steps {
        let key = (step.model_name.as_str(), step.model_version);
        if found.contains_key(&key) {
            continue;
        }
        match members.find(&step.model_name, step.version()).await? {
            Some(member) if member.settings.state.is_empty() => found.insert(key, member),
            other => {
                let (model, version) = (step.model_name.clone(), step.version());
                return Err(Unmet { model, version, has_state: other.is_some() }.into());
            }
        };
    }
    Ok(found)
}

pub(super) fn is_ensemble(version: &Version) -> bool {
    version.content.files.contains_key(CONFIG_FILE)
}

/// The configuration that a version was made from, if it is an ensemble.
pub(super) async fn stored_config(
    engine: &Engine,
    version: &Version,
) -> millrace_engine::error::Result<Option<Config>> {
    if !is_ensemble(version) {
        return Ok(None);
    }
    // An upload may have any file under that name.
    let json = read_file(engine, version, CONFIG_FILE).await?;
    Ok(tokio::task::spawn_blocking(move || Config::from_json(&json).ok().filter(|it| it.is_ensemble)).await?)
}

async fn read_file(engine: &Engine, version: &Version, name: &str) -> millrace_engine::error::Result<Bytes> {
    let files = Files { store: &engine.store, content: &version.content, at_hand: &LocalBlobs::new() };
    let blob = files.blob(name)?;
    if blob.size_bytes > MAX_FILE_BYTES {
        return Err(Code::TooLarge.error(format!("the file {name:?} of {version} is over 8 MiB")));
    }
    files.read(blob).await
}
