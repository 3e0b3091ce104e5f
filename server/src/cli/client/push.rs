//! `millrace push`.

use std::path::Path;

use anyhow::{Context, Result};
use clap::Args;
use millrace_engine::deploy::Upload;
use millrace_store::{Blob, Content};
use serde_json::{Map, Value, json};

use super::request::read_file;
use super::upload::{Uploaded, send};
use super::{Client, Refusal, Remote, Target, push_folder, typed};
use crate::api::VersionInfo;
use crate::cli::sources::{Found, ModelPath, Source, callees_first, checkpoint_lacks};
use crate::cli::terminal::warn;
use crate::protocol::ensemble::Members;
use crate::wire::decode_text;

/// They say what clients see of a program. Tuning it must not show an output that was hidden, or change its pooling.
const KEPT_SETTINGS: &[&str] = &[
    "batch_axis",
    "chat_template",
    "classes",
    "labels",
    "max_input_tokens",
    "normalize",
    "outputs",
    "pooling",
    "reshape_inputs",
    "reshape_outputs",
    "task",
    "truncate",
];

#[derive(Args)]
#[command(after_help = "Examples:
  millrace push model.onnx                  # as \"model\", with any external data beside it
  millrace push embed=hf://sentence-transformers/all-MiniLM-L6-v2 --set quantize=int8
  millrace push ./model_repository          # Triton's; its folders keep their numbers
  millrace push embed=model.onnx --set max_batch_requests=8 --set order=memory
  millrace push decoder=model.onnx --settings settings.json")]
pub struct Arguments {
    /// An ONNX file, a JSON program, a checkpoint's folder, a Triton model repository or
    /// hf://OWNER/REPO[@REVISION][/FILE]. NAME defaults to the file's stem, the folder's name or REPO
    #[arg(value_name = "[NAME=]PATH", value_parser = ModelPath::parse)]
    model: ModelPath,

    /// The version's settings: a JSON object, or a file that holds one
    #[arg(long, env = "MILLRACE_SETTINGS", value_name = "JSON|FILE")]
    settings: Option<String>,

    /// One setting, over those of --settings. VALUE is JSON or a bare word; repeat it for more
    #[arg(long, env = "MILLRACE_SET", value_name = "SETTING=VALUE", value_parser = parse_setting)]
    set: Vec<(String, Value)>,

    #[command(flatten)]
    remote: Remote,
}

fn parse_setting(text: &str) -> Result<(String, Value)> {
    let (name, value) = text.split_once('=').context("write SETTING=VALUE, as in order=memory")?;
    Ok((name.into(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let outcome = self.push_all().await.inspect_err(|error| self.remote.show_refusal(error));
        outcome.with_context(|| format!("cannot push {}", self.model))
    }

    async fn push_all(&self) -> Result<()> {
        let (client, settings) = (self.remote.connect()?, self.settings()?);
        // An absent server or a wrong key shows before anything is downloaded.
        client.get(&["v2"]).await?;
        let all = self.model.sources(None, &warn).await?;
        let has_others = all.iter().any(Found::stands_alone);
        for index in callees_first(&Vec::from_iter(&all)).await? {
            match &all[index] {
                Found::Folder(model) => push_folder::push(model, has_others, &client, &self.remote, &settings).await?,
                Found::File(source) => push(&client, source, &settings).await?.show(&self.remote)?,
            }
        }
        Ok(())
    }

    fn settings(&self) -> Result<Map<String, Value>> {
        let mut settings: Map<String, Value> = match self.settings.as_deref().map(str::trim) {
            None | Some("") => Map::new(),
            Some(json) if json.starts_with('{') => serde_json::from_str(json).context("--settings")?,
            Some(path) => read_file(Path::new(path))
                .and_then(|file| Ok(serde_json::from_str(&decode_text(&file)?)?))
                .with_context(|| format!("--settings {path}"))?,
        };
        settings.extend(self.set.iter().cloned());
        Ok(settings)
    }
}

/// Bytes that the server has are not sent again.
async fn push(client: &Client, source: &Source, settings: &Map<String, Value>) -> Result<Uploaded> {
    let (Upload { content, mut bytes, .. }, bare) = source.read(&warn).await?;
    let mut rival = Target { name: source.name.clone(), version: None };
    let newest = match rival.pin(client).await {
        Err(error) if Refusal::is(&error, "not_found") => None,
        outcome => Some(typed::<VersionInfo>(&outcome?)?),
    };
    // A version that lacks only the tokeniser is given that, and keeps its other files.
    let lacks_only_tokenizer = |version: &VersionInfo| {
        bare.as_ref().is_some_and(|bare| holds(version, bare))
            && !version.files.iter().any(|file| checkpoint_lacks(&content, &file.name))
    };
    let stored = newest.filter(|version| holds(version, &content) || lacks_only_tokenizer(version));
    let mut kept = stored.as_ref().map(|version| version.settings.clone()).unwrap_or_default();
    kept.retain(|name, _| KEPT_SETTINGS.contains(&name.as_str()));
    kept.extend(settings.clone());
    let mut texts = vec![("settings", json!(kept).to_string())];
    let (mut program, mut files) = (Some(&content.program), content.files.clone());
    match &stored {
        Some(version) if version.calls.is_empty() => {
            texts.push(("from", version.version.to_string()));
            program = None;
            files.retain(|name, blob| !has_file(version, name, blob));
        }
        // `from` would keep the pins, so a pipeline is sent whole, with the files that only the server has.
        Some(version) => {
            for name in version.files.iter().map(|file| &file.name).filter(|it| !content.files.contains_key(*it)) {
                let file = client.file(&source.name, version.version, name).await?;
                let blob = Blob::of(&file);
                bytes.insert(blob.digest.clone(), file);
                files.insert(name.clone(), blob);
            }
        }
        None => {}
    }
    send(client, &source.name, texts, (program, &files), &bytes).await
}

/// The version may have more files, such as labels, which a change of settings must not lose.
fn holds(version: &VersionInfo, content: &Content) -> bool {
    version.digest == content.program.digest.as_str()
        && content.files.iter().all(|(name, blob)| has_file(version, name, blob))
        && !version.files.iter().any(|file| checkpoint_lacks(content, &file.name))
}

fn has_file(version: &VersionInfo, name: &str, blob: &Blob) -> bool {
    version.files.iter().any(|file| file.name == name && file.digest == blob.digest.as_str())
}
