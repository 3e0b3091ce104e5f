//! The ensembles of a repository. Each is pinned to its members' stored versions, so those are stored first.

use anyhow::{Context, Result, anyhow};
use millrace_engine::deploy::{Upload, pinned};
use millrace_engine::error::Code;

use super::{CONFIG, Destination, ModelFolder, configured_files};
use crate::cli::sources::{Warn, map};
use crate::protocol::config::Config;
use crate::protocol::ensemble::{self, Members, Unmet};

impl ModelFolder {
    pub fn is_ensemble(&self) -> bool {
        self.config.is_ensemble
    }

    /// An ensemble is skipped with a member that is, if the repository `has_others` to serve.
    pub async fn ensemble_upload(
        &self,
        members: &impl Members,
        has_others: bool,
        warn: Warn<'_>,
    ) -> Result<Option<Upload>> {
        let name = format!("ensemble {:?}", self.name);
        let files = configured_files(&self.path, &self.config).context(name.clone())?;
        let error = match ensemble::upload(&self.config, members, files).await {
            Ok(upload) => {
                self.config.check()?.iter().for_each(|ignored| warn(format!("{name}: {CONFIG}: {ignored}")));
                return Ok(Some(upload));
            }
            Err(error) => error,
        };
        match error.downcast_ref().and_then(|unmet| self.excuse(unmet)) {
            Some(excuse) if has_others => warn(format!("{name} is skipped, since {excuse}")),
            Some(excuse) => return Err(anyhow!(excuse).context(name)),
            None => return Err(error.context(name)),
        }
        Ok(None)
    }

    /// Why a member that the repository has cannot be called. None if the repository lacks it.
    fn excuse(&self, unmet: &Unmet) -> Option<String> {
        let Unmet { model, version, has_state } = unmet;
        let folder = self.path.with_file_name(model);
        let config = map(&folder.join(CONFIG)).and_then(|text| Config::from_text(&text));
        if let Some(backend) = config.ok().and_then(|config| config.other_backend).filter(|_| !has_state) {
            return Some(format!(
                "its member {model:?} has the back end {backend:?}, which is not supported; export that to ONNX, or \
                 store another model under its name"
            ));
        }
        let has_folder = folder.join(version.map(|number| number.to_string()).unwrap_or_default()).is_dir();
        (*has_state || has_folder).then(|| unmet.to_string())
    }

    /// Makes `upload` the newest version, and gives the numbers that have it. An ensemble's folders are empty, and it
    /// changes with its members, so once it has passed their numbers it takes the next that is free.
    pub async fn store_ensemble<To: Destination>(
        &self,
        to: &To,
        mut upload: Upload,
        warn: Warn<'_>,
    ) -> Result<Vec<u64>> {
        let (name, newest) = (format!("ensemble {:?}", self.name), to.model().await?.versions.last().copied());
        upload.settings = to.adjust(upload.settings)?;
        let mut numbers = Vec::new();
        for &number in self.chosen.iter().filter(|&&number| Some(number) > newest) {
            match to.add(number, upload.clone()).await {
                Ok(()) => numbers.push(number),
                Err(error) if To::code(&error) == Some(Code::Conflict) => {}
                Err(error) => return Err(error.context(name)),
            }
        }
        if numbers.is_empty() {
            let number = to.add_newest(upload).await.context(name.clone())?;
            if Some(number) > newest && !self.chosen.contains(&number) {
                warn(format!(
                    "{name} is now version {number}, since versions never change; a request that names an earlier one \
                     gets the steps and members that it had"
                ));
            }
            numbers.push(number);
        }
        let weights = to.model().await?.weights;
        if numbers.last().copied() > newest && !weights.is_empty() && pinned(&weights).is_none() {
            warn(format!("{name} keeps the traffic weights {weights:?}, which give its new version no requests"));
        }
        Ok(numbers)
    }
}
