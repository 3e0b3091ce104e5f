//! The order in which models are stored: each after those that it calls, and otherwise as they were given.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use millrace_engine::host;

use super::{Found, map, read};
use crate::dependencies::dependency_order;

impl Found {
    async fn called_models(&self) -> Result<BTreeSet<String>> {
        match self {
            Self::File(file) => called_by(vec![file.program.clone()]).await,
            Self::Folder(model) => model.called_models().await,
        }
    }
}

/// The models that these programs call. One that cannot be read is for storing it to report.
pub(super) async fn called_by(programs: Vec<PathBuf>) -> Result<BTreeSet<String>> {
    let calls = |path: PathBuf| {
        map(&path).ok().filter(millrace_formats::may_call)?;
        let (content, bytes) = read(&path).ok()?;
        let files = content.files.iter().map(|(name, blob)| (name.clone(), bytes[&blob.digest].clone())).collect();
        Some(millrace_formats::calls(&bytes[&content.program.digest], &files))
    };
    let models = move || Ok(programs.into_iter().filter_map(calls).flatten().map(|call| call.model).collect());
    Ok(host::on_large_stack(models).await?)
}

/// The models' positions, in the order in which they can be stored.
pub async fn callees_first(models: &[&Found]) -> Result<Vec<usize>> {
    let positions: HashMap<&str, usize> = models.iter().map(|model| model.name()).zip(0..).collect();
    let mut callees = Vec::new();
    for model in models {
        let called = model.called_models().await?;
        callees.push(Vec::from_iter(called.iter().filter_map(|name| positions.get(name.as_str()).copied())));
    }
    dependency_order(&callees).map_err(|cycle| {
        let names = Vec::from_iter(cycle.into_iter().map(|index| models[index].name()));
        anyhow!("the models make a cycle: {}", names.join(" calls "))
    })
}
