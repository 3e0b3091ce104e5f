//! Triton's model repositories: `NAME/config.pbtxt` and `NAME/NUMBER/model.onnx`.

mod ensemble;
mod serve;
mod sync;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use millrace_engine::catalog::{check_model_name, parse_version_number};
use millrace_engine::deploy::Upload;
use millrace_engine::host;
use millrace_store::Blob;

pub use self::serve::{remembered, serve};
pub use self::sync::{Destination, Stored, StoredModel};
use super::{Warn, map, resolve_within};
use crate::protocol::config::{Config, DEFAULT_PROGRAM, INITIAL_STATE_FOLDER, Policy};

const CONFIG: &str = "config.pbtxt";
/// The folders beside the versions that Triton has a use for.
const NOT_VERSIONS: [&str; 3] = [INITIAL_STATE_FOLDER, "warmup", "configs"];

/// One model of a repository.
pub struct ModelFolder {
    pub name: String,
    path: PathBuf,
    config: Arc<Config>,
    /// Of its version folders, rising.
    numbers: Vec<u64>,
    /// Those that the policy chooses.
    chosen: Vec<u64>,
}

/// `folder` is a repository, or one model's folder in one.
pub fn read(folder: &Path, name: Option<&str>, warn: Warn<'_>) -> Result<Vec<ModelFolder>> {
    let inner = subfolders(folder)?;
    let folders = if is_model(folder) { vec![folder.to_owned()] } else { inner };
    ensure!(name.is_none() || folders.len() <= 1, "a repository's folders name its models; leave out NAME=");
    let mut models = Vec::new();
    for model in &folders {
        let warn = |warning: String| warn(format!("{}: {warning}", model.display()));
        let read = ModelFolder::read(model, name, &warn);
        // The caller names `folder`.
        models.extend(if model == folder { read } else { read.with_context(|| model.display().to_string()) }?);
    }
    ensure!(
        models.iter().any(ModelFolder::has_versions),
        "it has no model to serve; name an ONNX file, a JSON program, a checkpoint's folder, or a Triton repository with NAME/1/model.onnx"
    );
    Ok(models)
}

/// Whether a folder is a repository, or one model's folder in one.
pub fn is_triton(folder: &Path) -> bool {
    is_model(folder) || subfolders(folder).is_ok_and(|inner| inner.iter().any(|it| is_model(it)))
}

fn is_model(folder: &Path) -> bool {
    let is_version = |it: &PathBuf| number(it).is_some() && it.join(DEFAULT_PROGRAM).exists();
    folder.join(CONFIG).exists() || subfolders(folder).is_ok_and(|inner| inner.iter().any(is_version))
}

impl ModelFolder {
    fn read(folder: &Path, name: Option<&str>, warn: Warn<'_>) -> Result<Option<Self>> {
        // A path such as `.` does not say what the folder is called.
        let whole = if folder.file_name().is_some() { folder.to_owned() } else { folder.canonicalize()? };
        let own_name = whole.file_name().unwrap_or_default().to_string_lossy();
        let path = folder.join(CONFIG);
        // A link that leads nowhere must not pass for a model with no configuration.
        let has_config = path.symlink_metadata().is_ok();
        let config = if has_config { map(&path).and_then(|it| Config::from_text(&it)) } else { Ok(Config::default()) };
        let config = Arc::new(config.context(CONFIG)?);

        // Volumes bring folders such as lost+found, which need not be readable.
        let inner = subfolders(folder).or_else(|error| if has_config { Err(error) } else { Ok(Vec::new()) })?;
        let mut numbers: Vec<u64> = inner.iter().filter_map(|it| number(it)).collect();
        numbers.sort_unstable();
        // An ensemble's folders are empty, and git keeps no empty folder.
        if config.is_ensemble && numbers.is_empty() {
            numbers = match &config.policy {
                Some(Policy::Specific(named)) => named.iter().copied().collect(),
                _ => vec![1],
            };
        }
        let name = name.unwrap_or(&own_name).into();
        let mut model = Self { name, path: folder.into(), config: config.clone(), numbers, chosen: Vec::new() };
        let is_onnx = config.other_backend.is_none() || config.program().ends_with(".onnx");
        if !is_onnx || !(config.is_ensemble || model.numbers.iter().any(|&number| model.program(number).exists())) {
            warn(match &config.other_backend {
                Some(backend) => {
                    format!("skipped, since the back end {backend:?} is not supported; export the model to ONNX")
                }
                None => format!("skipped, since it has no numbered folder with a {}", config.program()),
            });
            // It may have had versions, which are then no longer to answer.
            model.numbers.clear();
            return Ok((config.other_backend.is_none() && check_model_name(&model.name).is_ok()).then_some(model));
        }

        check_model_name(&model.name)?;
        // An ensemble is checked once it is known not to be skipped.
        if !config.is_ensemble {
            config.check().context(CONFIG)?.iter().for_each(|ignored| warn(format!("{CONFIG}: {ignored}")));
        }
        if !config.name.is_empty() && config.name != own_name {
            warn(format!("{CONFIG}: name is ignored: the folder names the model"));
        }
        let strays =
            inner.iter().filter(|it| number(it).is_none() && !NOT_VERSIONS.iter().any(|own| it.ends_with(own)));
        for stray in strays {
            warn(format!("{:?} is skipped, since it is not a version's number", stray.file_name().unwrap_or_default()));
        }
        model.chosen = config.policy.as_ref().unwrap_or(&Policy::All).choose(&model.numbers);
        ensure!(model.has_versions(), "{CONFIG}: version_policy names no version that has a folder");
        if let Some(Policy::Specific(named)) = &config.policy {
            for lost in named.iter().filter(|number| !model.numbers.contains(number)) {
                warn(format!("version_policy names version {lost}, which has no folder"));
            }
        }
        Ok(Some(model))
    }

    fn empty(name: String, repository: &Path) -> Self {
        Self { path: repository.join(&name), name, config: Arc::default(), numbers: Vec::new(), chosen: Vec::new() }
    }

    pub fn has_versions(&self) -> bool {
        !self.chosen.is_empty()
    }

    pub async fn called_models(&self) -> Result<BTreeSet<String>> {
        if self.is_ensemble() {
            return Ok(self.config.steps.iter().map(|step| step.model_name.clone()).collect());
        }
        super::order::called_by(self.chosen.iter().map(|&number| self.program(number)).collect()).await
    }

    /// A model with external data may be a folder that has the program's name.
    fn program(&self, number: u64) -> PathBuf {
        let path = self.path.join(number.to_string()).join(self.config.program());
        if path.is_dir() { path.join(DEFAULT_PROGRAM) } else { path }
    }

    /// A version's program and files, and the settings that the configuration gives it.
    async fn upload(&self, number: u64) -> Result<Upload> {
        ensure!(self.program(number).exists(), "it has no {}", self.config.program());
        let (program, folder, config) = (self.program(number), self.path.clone(), self.config.clone());
        host::on_large_stack(move || Ok(read_version(&program, &folder, &config))).await?
    }
}

/// It needs a large stack.
fn read_version(program: &Path, model_folder: &Path, config: &Config) -> Result<Upload> {
    let (mut content, mut bytes) = super::read(program)?;
    let files = content.files.iter().map(|(name, blob)| (name.clone(), bytes[&blob.digest].clone())).collect();
    let program = millrace_formats::import(bytes[&content.program.digest].clone(), &files)?;
    let settings = config.settings(&program.inputs, &program.outputs).context(CONFIG)?;
    let configured = configured_files(model_folder, config)?;
    for (field, name) in config.files() {
        let file = configured[name].clone();
        let blob = Blob::of(&file);
        if content.files.insert(name.into(), blob.clone()).is_some_and(|other| other != blob) {
            bail!("{CONFIG}: {field} {name:?} has the name of the program's external data; rename it");
        }
        bytes.insert(blob.digest, file);
    }
    Ok(Upload { content, bytes, settings, pins: None })
}

fn configured_files(model_folder: &Path, config: &Config) -> Result<BTreeMap<String, Bytes>> {
    let read = |(field, name): (_, &str)| {
        let file = resolve_within(model_folder, name).and_then(|real| map(&real));
        Ok((name.into(), file.with_context(|| format!("{CONFIG}: {field} {name:?}"))?))
    };
    config.files().map(read).collect()
}

fn number(folder: &Path) -> Option<u64> {
    parse_version_number(folder.file_name()?.to_str()?).ok()
}

/// Sorted, and without those that are hidden.
fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        if entry.path().is_dir() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
            found.push(entry.path());
        }
    }
    found.sort();
    Ok(found)
}
