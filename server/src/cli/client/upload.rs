//! Sends a version to a server, and waits until that has compiled and stored it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use indicatif::ProgressBar;
use millrace_engine::error::Error;
use millrace_engine::loading::LocalBlobs;
use millrace_store::Blob;
use reqwest::StatusCode;
use reqwest::multipart::{Form, Part};
use serde_json::Value;

use super::models::describe;
use super::{Client, NOT_OURS, Refusal, Remote, typed};
use crate::api::{UploadState, UploadStatus};
use crate::cli::terminal;

const CHUNK_BYTES: usize = 256 << 10;
/// Well within a proxy's timeout.
const PREFER: &str = "respond-async, wait=10";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The upload goes on through an outage of a proxy or a replica, and through the key's limits.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Uploaded {
    pub version: Value,
    pub is_new: bool,
}

impl Uploaded {
    pub fn show(&self, remote: &Remote) -> Result<()> {
        let verb = if self.is_new { "Pushed" } else { "Nothing changed: the server has" };
        remote.show(&self.version, || Ok(format!("{verb} {}", describe(&typed(&self.version)?))))
    }
}

/// Uploads a version. The text parts go first, so that a fault in the settings is found before the files are sent.
pub(super) async fn send(
    client: &Client,
    model: &str,
    texts: Vec<(&'static str, String)>,
    (program, files): (Option<&Blob>, &BTreeMap<String, Blob>),
    bytes: &LocalBlobs,
) -> Result<Uploaded> {
    let mut form =
        texts.into_iter().fold(Form::new().percent_encode_noop(), |form, (name, text)| form.text(name, text));
    let total = program.into_iter().chain(files.values()).map(|blob| blob.size_bytes).reduce(|sum, size| sum + size);
    let bar = match total {
        Some(_) => terminal::progress(&format!("Uploading {model}"), total),
        None => terminal::notice(format_args!("Compiling {model}")),
    };
    let part = |blob: &Blob| counted(bytes[&blob.digest].clone(), bar.clone());
    if let Some(program) = program {
        form = form.part("program", part(program));
    }
    for (name, blob) in files {
        form = form.part("file", part(blob).file_name(name.clone()));
    }
    let url = client.route(&["v1", "models", model, "versions"]);
    let uploaded = async {
        let reply = client.send(client.http.post(url).header("prefer", PREFER).multipart(form)).await?;
        match reply.status {
            StatusCode::ACCEPTED => follow(client, model, reply.json()?).await,
            status => Ok(Uploaded { version: reply.json()?, is_new: status == StatusCode::CREATED }),
        }
    };
    let uploaded = uploaded.await;
    bar.finish_and_clear();
    uploaded
}

/// Waits until an upload that has had its 202 ends.
pub(super) async fn follow(client: &Client, model: &str, mut status: UploadStatus) -> Result<Uploaded> {
    while let UploadState::Running = status.state {
        tokio::time::sleep(POLL_INTERVAL).await;
        let route = ["v1", "models", model, "uploads", &status.id];
        let lost = || format!("the upload may yet be stored; `millrace follow {model} {}` asks again", status.id);
        status = typed(&get_patiently(client, &route).await.with_context(lost)?)?;
    }
    if let Some(Error { message, code, .. }) = status.failure {
        return Err(Refusal { error: message, code: code.name() }.into());
    }
    let number = status.version.context(NOT_OURS)?.to_string();
    let version = get_patiently(client, &["v1", "models", model, "versions", &number]).await?;
    Ok(Uploaded { version, is_new: matches!(status.state, UploadState::Stored) })
}

async fn get_patiently(client: &Client, route: &[&str]) -> Result<Value> {
    let began = Instant::now();
    let may_pass = |error: &anyhow::Error| {
        !error.is::<Refusal>() || ["overloaded", "unavailable"].iter().any(|code| Refusal::is(error, code))
    };
    loop {
        match client.get(route).await {
            Err(error) if may_pass(&error) && began.elapsed() < OUTAGE_PATIENCE => {}
            outcome => return outcome,
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// A part that moves the bar as it is sent.
fn counted(bytes: Bytes, bar: ProgressBar) -> Part {
    let len = bytes.len();
    let chunks = (0..len).step_by(CHUNK_BYTES).map(move |start| {
        let chunk = bytes.slice(start..len.min(start + CHUNK_BYTES));
        bar.inc(chunk.len() as u64);
        if Some(bar.position()) == bar.length() {
            bar.set_message("Compiling");
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Ok::<_, Infallible>(chunk)
    });
    Part::stream_with_length(reqwest::Body::wrap_stream(futures_util::stream::iter(chunks)), len as u64)
}
