//! The hub's environment variables, read as `huggingface_hub` reads them. One that is empty counts as unset.

use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Url;

use crate::cli::client::http;
use crate::cli::secret_files;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_LONGEST_STALL: Duration = Duration::from_secs(60);

/// The first of these that is set.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| Some(std::env::var(name).ok()?.trim().to_owned())).find(|value| !value.is_empty())
}

fn is_true(names: &[&str]) -> bool {
    variable(names).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

/// With `~` and `$NAME` expanded, since a unit file or a Dockerfile leaves them as they are.
fn path(names: &[&str]) -> Option<PathBuf> {
    let home = || dirs::home_dir()?.into_os_string().into_string().ok();
    let text = variable(names)?;
    Some(shellexpand::full_with_context_no_errors(&text, home, |name| std::env::var(name).ok()).into_owned().into())
}

fn home() -> Option<PathBuf> {
    let caches = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(dirs::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache_folder() -> Option<PathBuf> {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")))
}

pub fn is_offline() -> bool {
    is_true(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub fn endpoint() -> Result<Url> {
    http::parse_url(variable(&["HF_ENDPOINT"]).as_deref().unwrap_or(DEFAULT_ENDPOINT), "https").context("HF_ENDPOINT")
}

pub fn longest_stall() -> Result<Duration> {
    let seconds = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).map(|text| text.parse::<u32>()).transpose();
    let seconds = seconds.context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds")?;
    Ok(seconds.filter(|&seconds| seconds > 0).map_or(DEFAULT_LONGEST_STALL, |it| Duration::from_secs(it.into())))
}

pub fn withholds_token() -> bool {
    is_true(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])
}

pub fn token() -> Result<Option<String>> {
    if withholds_token() {
        return Ok(None);
    }
    if let Some(token) = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        return Ok(Some(token.replace(['\r', '\n'], "")));
    }
    let named = path(&["HF_TOKEN_PATH"]);
    let Some(path) = named.clone().or_else(|| Some(home()?.join("token"))) else { return Ok(None) };
    let token = match File::open(&path) {
        // A service's user often has no home that it may enter.
        Err(error) if named.is_none() || error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened.map_err(Into::into).and_then(secret_files::read),
    };
    let token = token.with_context(|| format!("cannot read the token in {}", path.display()))?;
    Ok(Some(token).filter(|token| !token.is_empty()))
}
