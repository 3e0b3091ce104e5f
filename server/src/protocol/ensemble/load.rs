//! Loading an ensemble through the repository's routes: its members first, and then itself, pinned to them anew.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use millrace_engine::Engine;
use millrace_engine::catalog::Version;
use millrace_engine::deploy::pinned;
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::keys::Caller;
use millrace_store::Duplicates;

use super::{read_file, stored_config, upload};
use crate::protocol::config::Config;
use crate::protocol::repository::{make_ready, take_settings, weights_conflict};

/// Ensembles within ensembles.
const MAX_DEPTH: usize = 16;

/// A configuration, and the files that came with it.
type Sent<'a> = (&'a Config, &'a BTreeMap<String, Bytes>);

/// Loads a model. If it is an ensemble, or `sent` makes it one, its members are loaded and its pins follow them.
pub async fn load(engine: &Engine, caller: &Caller, model: &str, sent: Option<Sent<'_>>) -> Result<()> {
    Load { engine, caller, within: Vec::new(), done: BTreeSet::new() }.model(model, sent).await
}

struct Load<'a> {
    engine: &'a Engine,
    caller: &'a Caller,
    /// The ensembles that wait for their members, outermost first.
    within: Vec<String>,
    done: BTreeSet<String>,
}

impl Load<'_> {
    async fn model(&mut self, name: &str, sent: Option<Sent<'_>>) -> Result<()> {
        let base = self.engine.catalog.model(name).ok().map(|model| model.route().heaviest().clone());
        let stored = match &base {
            Some(base) if sent.is_none() => stored_config(self.engine, base).await?,
            _ => None,
        };
        if let Some(config) = sent.map(|(config, _)| config).or(stored.as_ref()) {
            self.within.push(name.into());
            self.members(config, sent.is_some()).await?;
            self.within.pop();
            // A key that may not use a member still loads the ensemble, but moves no pin.
            if config.steps.iter().all(|step| self.caller.may_use(&step.model_name)) {
                let stored = self.store(name, config, sent.map(|(_, files)| files), base).await;
                stored.map_err(|error| error.within(format_args!("ensemble {name:?}")))?;
            }
        }
        make_ready(self.engine, name).await
    }

    async fn members(&mut self, config: &Config, is_new: bool) -> Result<()> {
        for step in &config.steps {
            let member = &step.model_name;
            if is_new {
                self.caller.check_model(member)?;
            }
            if let Some(start) = self.within.iter().position(|outer| outer == member) {
                let cycle = self.within[start..].join(" calls ");
                return Err(Code::InvalidProgram.error(format!("the ensembles make a cycle: {cycle} calls {member}")));
            }
            if self.within.len() > MAX_DEPTH {
                return Err(Code::InvalidProgram.error(format!("ensembles are nested more than {MAX_DEPTH} deep")));
            }
            // One that is absent is refused with the ensemble's name.
            if self.caller.may_use(member) && self.engine.catalog.model(member).is_ok() && !self.done.contains(member) {
                Box::pin(self.model(member, None)).await?;
                self.done.insert(member.clone());
            }
        }
        Ok(())
    }

    /// Adds a version, unless `base` is the same. Only a configuration that was sent has `sent_files`.
    async fn store(
        &self,
        name: &str,
        config: &Config,
        sent_files: Option<&BTreeMap<String, Bytes>>,
        base: Option<Arc<Version>>,
    ) -> Result<()> {
        let mut files = BTreeMap::new();
        for (field, file) in config.files() {
            let stored = base.as_ref().filter(|base| base.content.files.contains_key(file));
            let bytes = match (sent_files.and_then(|files| files.get(file)), stored) {
                (Some(bytes), _) => bytes.clone(),
                (None, Some(base)) => read_file(self.engine, base, file).await?,
                _ => return Err(Error::invalid(format!("there is no file:{file}, which the config's {field} names"))),
            };
            files.insert(file.to_owned(), bytes);
        }
        let mut upload =
            upload(config, self.engine, files).await.map_err(|error| match error.downcast_ref::<Error>() {
                Some(own) => own.clone(),
                None => Code::InvalidProgram.error(format!("{error:#}")),
            })?;
        if let Some(base) = base {
            let configured = std::mem::replace(&mut upload.settings, base.settings.clone());
            match sent_files {
                Some(_) => take_settings(&mut upload.settings, configured),
                // They may be a member's, and an output that was hidden since has none.
                None => {
                    let shown = &base.signature.outputs;
                    upload.settings.labels = configured.labels;
                    upload.settings.labels.retain(|name, _| shown.iter().any(|output| output.name == *name));
                }
            }
            let is_same = upload.content.program == base.content.program
                && (sent_files.is_none()
                    || (upload.content.files == base.content.files && upload.settings == base.settings));
            let weights = self.engine.catalog.model(name)?.weights;
            match !weights.is_empty() && pinned(&weights).is_none() {
                _ if is_same => return Ok(()),
                true if sent_files.is_some() => return Err(weights_conflict(name)),
                // A new version would get no requests.
                true => return Ok(()),
                false => {}
            }
        }
        self.engine.deploy(self.caller, name.into(), upload, Duplicates::Newest).await.map(drop)
    }
}
