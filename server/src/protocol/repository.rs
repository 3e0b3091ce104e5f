//! Triton's model repository, on top of the store: listing, loading and unloading.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use millrace_engine::Engine;
use millrace_engine::catalog::{
    Settings, Version, Which, check_file_count, check_file_name, check_model_name, is_shown,
};
use millrace_engine::deploy::{Spool, Upload, pin, pinned};
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::keys::Caller;
use millrace_engine::loading::{Loaded, LocalBlobs};
use millrace_engine::memory::InputCharge;
use millrace_ir::DeclaredOutput;
use millrace_store::{Blob, Content, Duplicates, TrafficShares};

use super::config::{Config, DEFAULT_PROGRAM, MAX_CONFIG_BYTES, Policy};
use super::ensemble;
use super::messages::IndexEntry;

const SPOOLED_BYTES: usize = 1 << 20;

pub enum Expected {
    Text,
    File,
}

/// What the parameters of a load send in place of a repository's folder.
#[derive(Default)]
pub struct Override {
    config: Config,
    /// By their paths in the model's folder.
    files: BTreeMap<String, Bytes>,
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
        self.config = Config::from_json(json).map_err(invalid)?;
        self.config.check().map_err(invalid)?;
        Ok(())
    }

    /// The program, and the files that go with it by the names that it would use for them.
    fn sort_files(&mut self) -> Result<(Bytes, BTreeMap<String, Bytes>)> {
        let is_number = |folder: &str| folder.bytes().all(|byte| byte.is_ascii_digit());
        let mut folders = self.files.keys().filter_map(|path| Some(path.split_once('/')?.0)).filter(|f| is_number(f));
        let version = folders.next().unwrap_or("1").to_owned();
        if let Some(other) = folders.find(|&folder| folder != version) {
            return Err(Error::invalid(format!("the files are of versions {version} and {other}; load one at a time")));
        }
        if let Some(Policy::Specific(numbers)) = &self.config.policy
            && !version.parse().is_ok_and(|number| numbers.contains(&number))
        {
            return Err(Error::invalid(format!("the files are of version {version}, which version_policy leaves out")));
        }
        let named = format!("{version}/{}", self.config.program());
        // Triton keeps a program with external data in a folder of the program's name.
        let places = [format!("{named}/{DEFAULT_PROGRAM}"), format!("{version}/model.json"), named];
        let Some((path, program)) = places.iter().rev().find_map(|path| self.files.remove_entry(path)) else {
            return Err(Error::invalid(format!("there is no file:{}; only ONNX and JSON programs run", places[2])));
        };
        let beside = &path[..=path.rfind('/').expect("it is in the version's folder")];
        if let Some((field, name)) = self.config.files().find(|(_, name)| !self.files.contains_key(*name)) {
            return Err(Error::invalid(format!("there is no file:{name}, which the config's {field} names")));
        }
        let mut files = BTreeMap::new();
        for (path, bytes) in &self.files {
            let own = path.strip_prefix(beside).unwrap_or(path);
            let configured = self.config.files().any(|(_, name)| name == path).then_some(path.as_str());
            for name in configured.into_iter().chain([own]) {
                if files.insert(name.to_owned(), bytes.clone()).is_some_and(|other| other != bytes) {
                    return Err(Error::invalid(format!("two files would both be stored as {name:?}; rename one")));
                }
            }
        }
        self.files.clear();
        Ok((program, files))
    }
}

fn invalid(error: anyhow::Error) -> Error {
    Error::invalid(format!("{error:#}"))
}

pub async fn repository_index(engine: &Engine, caller: &Caller, only_ready: bool) -> Vec<IndexEntry> {
    engine.feed.catch_up().await;
    let entry = |version: Arc<Version>| {
        let (state, reason) =
            match engine.catalog.check_served(&version).and_then(|()| engine.readiness.check_version(&version)) {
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
    engine.catalog.all_versions(|model| caller.may_use(model)).into_iter().filter_map(entry).collect()
}

/// Adds a version if there are files or the config changes anything, and returns once the model is ready.
/// `input_charge` is the memory of the files.
pub async fn load_model(
    engine: &Engine,
    caller: &Caller,
    model: &str,
    mut sent: Override,
    input_charge: InputCharge,
) -> Result<()> {
    check_model_name(model)?;
    for ignored in sent.config.check().map_err(invalid)? {
        tracing::warn!(model, "a load's config: {ignored}");
    }
    if sent.config.is_ensemble {
        engine.feed.catch_up().await;
        return ensemble::load(engine, caller, model, Some((&sent.config, &sent.files))).await;
    }
    if !sent.files.is_empty() {
        let mut upload = spool_files(engine, &mut sent).await?;
        // Compiling may need the room.
        drop(input_charge);
        let _loaded = configure(engine, caller, model, &mut upload, &sent.config).await?;
        return engine.deploy(caller, model.into(), upload, Duplicates::Newest).await.map(drop);
    }
    drop(input_charge);
    engine.feed.catch_up().await;
    if sent.config.is_set {
        reconfigure(engine, caller, model, &sent.config).await?;
        return make_ready(engine, model).await;
    }
    ensemble::load(engine, caller, model, None).await
}

pub(super) async fn make_ready(engine: &Engine, model: &str) -> Result<()> {
    for version in engine.catalog.model(model)?.route().versions() {
        engine.cluster.make_resident(version).await?;
    }
    engine.catalog.resume(model);
    tracing::info!(model, "loaded on request");
    Ok(())
}

/// Requests that were accepted are still answered. `with_dependents` also unloads the models that it calls, if the caller
/// may use them and no loaded version calls them.
pub async fn unload_model(engine: &Engine, caller: &Caller, model: &str, with_dependents: bool) -> Result<()> {
    engine.feed.catch_up().await;
    let called_by = |versions: &[Arc<Version>]| -> BTreeSet<String> {
        versions.iter().flat_map(|version| version.calls()).map(|pin| pin.model).collect()
    };
    let (mut waiting, mut seen) = (vec![model.to_owned()], BTreeSet::from([model.to_owned()]));
    while let Some(model) = waiting.pop() {
        let versions = engine.catalog.versions(&model)?;
        let callees = called_by(&versions);
        // Unmapping large weights takes time.
        tokio::task::spawn_blocking(move || versions.iter().for_each(|version| version.unload())).await?;
        tracing::info!(model, "unloaded");
        if with_dependents && !callees.is_empty() {
            let mut loaded = engine.catalog.all_versions(|_| true);
            loaded.retain(|version| !version.is_unloaded());
            let needed = called_by(&loaded);
            let unneeded = callees.difference(&needed).filter(|&it| caller.may_use(it) && seen.insert(it.clone()));
            waiting.extend(unneeded.cloned());
        }
    }
    Ok(())
}

/// Gives an upload the configuration's settings. The plan is to be held until it is deployed, to spare compiling.
async fn configure(
    engine: &Engine,
    caller: &Caller,
    model: &str,
    upload: &mut Upload,
    config: &Config,
) -> Result<Arc<Loaded>> {
    let mut recipe = engine.deployer.recipe(caller, model, upload).await?;
    recipe.options.state.clear();
    let loaded = engine.loader.load(recipe, upload.bytes.clone()).await?;
    let inputs = Vec::from_iter(loaded.plan.inputs.iter().filter(|input| is_shown(&input.name)).cloned());
    let outputs = loaded.plan.outputs.iter().filter(|output| is_shown(&output.name)).cloned();
    let outputs: Vec<_> =
        outputs.map(|it| DeclaredOutput { name: it.name, dtype: Some(it.dtype), shape: it.shape }).collect();
    let settings = config.settings(&inputs, &outputs);
    let settings = settings.map_err(|error| invalid(error).within("parameter \"config\""))?;
    take_settings(&mut upload.settings, settings);
    Ok(loaded)
}

/// Replaces those for which Triton has a word.
pub(super) fn take_settings(settings: &mut Settings, configured: Settings) {
    let Settings { max_queue, state, max_sequence_idle_microseconds, outputs, labels, classes, batch_axis, .. } =
        configured;
    *settings = Settings {
        max_queue,
        state,
        max_sequence_idle_microseconds,
        outputs,
        reshape_inputs: configured.reshape_inputs,
        reshape_outputs: configured.reshape_outputs,
        labels,
        classes,
        batch_axis,
        ..std::mem::take(settings)
    };
}

pub(super) fn weights_conflict(model: &str) -> Error {
    Code::Conflict.error(format!(
        "the traffic weights of model {model:?} would keep requests from this config; first clear them with PUT \
         /v1/models/{model}/traffic"
    ))
}

/// Versions never change, so a stored program takes a new configuration as a new version.
async fn reconfigure(engine: &Engine, caller: &Caller, name: &str, config: &Config) -> Result<()> {
    let model = engine.catalog.model(name)?;
    let base = match &config.policy {
        None => model.route().heaviest().clone(),
        Some(policy) => {
            let served = model.versions.iter().filter(|version| model.serves(version));
            let chosen = policy.choose(&Vec::from_iter(served.map(|version| version.number))).pop();
            let none = || Error::invalid(format!("version_policy names no version that model {name:?} serves"));
            engine.catalog.get(name, Which::Number(chosen.ok_or_else(none)?))?
        }
    };
    let (content, settings) = (base.content.clone(), base.settings.clone());
    let mut upload = Upload { content, bytes: LocalBlobs::new(), settings, pins: Some(base.calls()) };
    let _loaded = configure(engine, caller, name, &mut upload, config).await?;
    let is_new = !upload.settings.amount_to(&base.settings, &base.signature);
    let is_users = !model.weights.is_empty() && pinned(&model.weights).is_none();
    if is_users {
        let is_chosen = |number| match &config.policy {
            Some(Policy::Specific(numbers)) => numbers.contains(&number),
            Some(Policy::Latest(count)) => model.versions.iter().rev().take(*count).any(|it| it.number == number),
            _ => true,
        };
        if is_new || !model.route().versions().all(|version| is_chosen(version.number)) {
            return Err(weights_conflict(name));
        }
    }
    if is_new {
        return engine.deploy(caller, name.into(), upload, Duplicates::Newest).await.map(drop);
    }
    let is_newest = model.versions.last().is_some_and(|newest| newest.number == base.number);
    let wanted = if is_newest { TrafficShares::new() } else { pin(base.number) };
    if !is_users && model.weights != wanted {
        engine.deployer.set_traffic(name.into(), wanted).await?;
    }
    Ok(())
}

async fn spool_files(engine: &Engine, sent: &mut Override) -> Result<Upload> {
    let (program, files) = sent.sort_files()?;
    let mut bytes = LocalBlobs::new();
    let mut content = Content { program: spool(engine, program, &mut bytes).await?, files: BTreeMap::new() };
    for (name, file) in files {
        content.files.insert(name, spool(engine, file, &mut bytes).await?);
    }
    Ok(Upload { content, bytes, settings: Settings::default(), pins: None })
}

async fn spool(engine: &Engine, file: Bytes, into: &mut LocalBlobs) -> Result<Blob> {
    let mut spool = Spool::new(engine.loader.scratch_folder())?;
    for start in (0..file.len()).step_by(SPOOLED_BYTES) {
        spool = spool.append(&file[start..file.len().min(start + SPOOLED_BYTES)]).await?;
    }
    let (blob, mapped) = spool.finish().await?;
    into.insert(blob.digest.clone(), mapped);
    Ok(blob)
}
