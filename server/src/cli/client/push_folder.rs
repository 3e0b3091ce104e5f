//! `millrace push FOLDER`: a Triton repository's models, through the API.

use anyhow::Result;
use millrace_engine::catalog::{Classes, Settings, Signature};
use millrace_engine::deploy::Upload;
use millrace_engine::error::Code;
use millrace_store::TrafficShares;
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::push::send;
use super::{Client, Refusal, Remote, typed};
use crate::api::{Model, VersionInfo};
use crate::cli::sources::{Destination, ModelFolder, Stored, StoredModel};
use crate::cli::terminal::{line, warn};

/// `settings` are the command line's, and go over the configuration's.
pub async fn push(model: &ModelFolder, client: &Client, remote: &Remote, settings: &Map<String, Value>) -> Result<()> {
    let server = Server { name: &model.name, client, remote, settings };
    let left_out = model.store(&server, &warn).await?;
    model.route(&server, &left_out, model.names_its_versions(), &warn).await
}

struct Server<'a> {
    name: &'a str,
    client: &'a Client,
    remote: &'a Remote,
    settings: &'a Map<String, Value>,
}

impl Server<'_> {
    async fn describe(&self, number: u64) -> Result<Value> {
        self.client.get(&["v1", "models", self.name, "versions", &number.to_string()]).await
    }

    fn show(&self, version: &Value, number: u64, is_new: bool) -> Result<()> {
        let verb = if is_new { "Pushed" } else { "Nothing changed: the server has" };
        self.remote.show(version, || Ok(line(format!("{verb} {} version {number}", self.name))))
    }
}

impl Destination for Server<'_> {
    async fn model(&self) -> Result<StoredModel> {
        match self.client.get(&["v1", "models", self.name]).await {
            Err(error) if Refusal::is(&error, "not_found") => Ok(StoredModel::default()),
            outcome => typed::<Model>(&outcome?).map(|it| StoredModel { versions: it.versions, weights: it.weights }),
        }
    }

    async fn version(&self, number: u64) -> Result<Stored> {
        let json = self.describe(number).await?;
        let VersionInfo { digest, files, mut settings, .. } = typed(&json)?;
        // A later server may have more.
        let known = json!(Settings::default());
        settings.retain(|name, _| known.get(name).is_some());
        Ok(Stored {
            program: digest,
            files: files.into_iter().map(|file| (file.name, file.digest)).collect(),
            settings: typed(&Value::Object(settings))?,
            signature: typed::<Signature>(&json)?,
        })
    }

    async fn add(&self, number: u64, Upload { content, bytes, settings }: Upload) -> Result<()> {
        let parts = vec![("settings", settings.to_stored()), ("version", number.to_string())];
        let reply = send(self.client, self.name, parts, (Some(&content.program), &content.files), &bytes).await?;
        self.show(&reply.json()?, number, reply.status == StatusCode::CREATED)
    }

    async fn set_traffic(&self, weights: TrafficShares) -> Result<()> {
        let url = self.client.route(&["v1", "models", self.name, "traffic"]);
        self.client.send(self.client.http.put(url).json(&json!({"weights": weights}))).await.map(drop)
    }

    fn code(error: &anyhow::Error) -> Option<Code> {
        Code::deserialize(&json!(error.downcast_ref::<Refusal>()?.code)).ok()
    }

    /// The API does not say where a version came from, but a Triton configuration leaves this setting.
    async fn had_folder(&self, number: u64) -> Result<bool> {
        Ok(self.version(number).await?.settings.classes == Classes::AllAxes)
    }

    fn may_lack(&self, _: u64, _: bool) -> bool {
        false
    }

    fn adjust(&self, settings: Settings) -> Result<Settings> {
        let mut all: Map<String, Value> = typed(&json!(settings))?;
        all.extend(self.settings.clone());
        Ok(Settings::parse(json!(all).to_string().as_bytes())?)
    }

    async fn has_already(&self, number: u64) -> Result<()> {
        self.show(&self.describe(number).await?, number, false)
    }
}
