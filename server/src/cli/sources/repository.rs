//! Triton's model repositories: `NAME/config.pbtxt` and `NAME/NUMBER/model.onnx`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::triton_config::{Config, DEFAULT_PROGRAM};
use super::{Source, Warn};
use crate::models::{check_model_name, parse_version_number};

const CONFIG: &str = "config.pbtxt";

/// `folder` is a repository, or one model's folder in one.
pub fn read(folder: &Path, name: Option<&str>, warn: Warn<'_>) -> Result<Vec<Source>> {
    let inner = subfolders(folder)?;
    let has_version = inner.iter().any(|it| number(it).is_some() && it.join(DEFAULT_PROGRAM).exists());
    let models = if has_version || folder.join(CONFIG).exists() { vec![folder.to_owned()] } else { inner };
    ensure!(name.is_none() || models.len() <= 1, "a repository's folders name its models; leave out NAME=");
    let mut sources = Vec::new();
    for model in &models {
        let warn = |warning: String| warn(format!("{}: {warning}", model.display()));
        sources.extend(read_model(model, name, &warn).with_context(|| model.display().to_string())?);
    }
    ensure!(
        !sources.is_empty(),
        "it has no model to serve; name an ONNX file, a JSON program, or a Triton repository with NAME/1/model.onnx"
    );
    Ok(sources)
}

fn read_model(folder: &Path, name: Option<&str>, warn: Warn<'_>) -> Result<Vec<Source>> {
    // A path such as `.` does not say what the folder is called.
    let whole = if folder.file_name().is_some() { folder.to_owned() } else { folder.canonicalize()? };
    let own_name = whole.file_name().unwrap_or_default().to_string_lossy();
    let path = folder.join(CONFIG);
    let config = if path.exists() {
        super::map(&path).and_then(|text| Config::parse(&text, &own_name))
    } else {
        Ok(Config::default())
    };
    let config = config.context(CONFIG)?;

    // Volumes bring folders such as lost+found, which need not be readable.
    let inner = subfolders(folder).or_else(|error| if path.exists() { Err(error) } else { Ok(Vec::new()) })?;
    let mut versions: Vec<_> = inner.iter().filter_map(|it| Some((number(it)?, program(it, &config)))).collect();
    versions.sort();
    if versions.iter().all(|(_, program)| program.is_none()) {
        warn(match &config.other_backend {
            Some(backend) => {
                format!("skipped, since the back end {backend:?} is not supported; export the model to ONNX")
            }
            None => format!("skipped, since it has no numbered folder with a {}", config.program),
        });
        return Ok(Vec::new());
    }
    let name = name.unwrap_or(&own_name);
    check_model_name(name)?;
    if let Some(backend) = &config.other_backend {
        warn(format!("the back end {backend:?} is not used: Millrace runs {} itself", config.program));
    }
    config.ignored.iter().for_each(|ignored| warn(format!("{CONFIG}: {ignored}")));
    for stray in inner.iter().filter(|it| number(it).is_none()) {
        warn(format!("{:?} is skipped, since it is not a version's number", stray.file_name().unwrap_or_default()));
    }

    let mut sources = Vec::new();
    for (number, program) in config.policy.choose(versions, warn) {
        let Some(program) = program else {
            warn(format!("version {number} is skipped, since it has no {}", config.program));
            continue;
        };
        sources.push(Source { name: name.into(), number: Some(number), program, settings: config.settings.clone() });
    }
    Ok(sources)
}

/// A model with external data may be a folder that has the program's name.
fn program(version: &Path, config: &Config) -> Option<PathBuf> {
    let path = version.join(&config.program);
    let is_onnx = config.other_backend.is_none() || config.program.ends_with(".onnx");
    Some(if path.is_dir() { path.join(DEFAULT_PROGRAM) } else { path }).filter(|path| is_onnx && path.exists())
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
