//! `millrace push FOLDER`: a Triton repository's models, through the API.

use anyhow::Result;
use bytes::Bytes;
use millrace_engine::catalog::{Classes, Settings, Signature};
use millrace_engine::deploy::Upload;
use millrace_engine::error::Code;
use millrace_store::TrafficShares;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::upload::{Uploaded, send};
use super::{Client, Refusal, Remote, typed};
use crate::api::{Model, VersionInfo};
use crate::cli::sources::{Destination, ModelFolder, Stored, StoredModel};
use crate::cli::terminal::{line, warn};
use crate::protocol::ensemble::{Member, Members};

/// `settings` are the command line's, and go over the configuration's. `has_others` is whether the repository has more
/// than ensembles.
pub async fn push(
    model: &ModelFolder,
    has_others: bool,
    client: &Client,
    remote: &Remote,
    settings: &Map<String, Value>,
) -> Result<()> {
    let server = Server { name: &model.name, client, remote, settings };
    if !model.is_ensemble() {
        let left_out = model.store(&server, &warn).await?;
        model.route(&server, &left_out, model.names_its_versions(), &warn).await?;
    } else if let Some(upload) = model.ensemble_upload(client, has_others, &warn).await? {
        model.store_ensemble(&server, upload, &warn).await?;
    }
    Ok(())
}

impl Members for Client {
    async fn find(&self, model: &str, number: Option<u64>) -> Result<Option<Member>> {
        let all = stored_model(self, model).await?;
        let Some(number) = number.or(all.heaviest()).filter(|it| all.versions.contains(it)) else { return Ok(None) };
        let Stored { settings, signature, .. } = stored(&describe(self, model, number).await?)?;
        Ok(Some(Member { number, settings, signature }))
    }

    async fn file(&self, model: &str, number: u64, name: &str) -> Result<Bytes> {
        let url = self.route(&["v1", "models", model, "versions", &number.to_string(), "files", name]);
        Ok(self.send(self.http.get(url)).await?.body)
    }
}

async fn stored_model(client: &Client, name: &str) -> Result<StoredModel> {
    match client.get(&["v1", "models", name]).await {
        Err(error) if Refusal::is(&error, "not_found") => Ok(StoredModel::default()),
        outcome => typed::<Model>(&outcome?).map(|it| StoredModel { versions: it.versions, weights: it.weights }),
    }
}

async fn describe(client: &Client, name: &str, number: u64) -> Result<Value> {
    client.get(&["v1", "models", name, "versions", &number.to_string()]).await
}

fn stored(version: &Value) -> Result<Stored> {
    let VersionInfo { digest, files, mut settings, .. } = typed(version)?;
    // A later server may have more.
    let known = json!(Settings::default());
    settings.retain(|name, _| known.get(name).is_some());
    Ok(Stored {
        program: digest,
        files: files.into_iter().map(|file| (file.name, file.digest)).collect(),
        settings: typed(&Value::Object(settings))?,
        signature: typed::<Signature>(version)?,
    })
}

struct Server<'a> {
    name: &'a str,
    client: &'a Client,
    remote: &'a Remote,
    settings: &'a Map<String, Value>,
}

impl Server<'_> {
    /// Gives the version's number.
    async fn upload(&self, number: Option<u64>, Upload { content, bytes, settings, .. }: Upload) -> Result<u64> {
        let mut parts = vec![("settings", settings.to_stored())];
        parts.extend(number.map(|number| ("version", number.to_string())));
        let Uploaded { version, is_new } =
            send(self.client, self.name, parts, (Some(&content.program), &content.files), &bytes).await?;
        let number = typed(&version["version"])?;
        self.show(&version, number, is_new).map(|()| number)
    }

    fn show(&self, version: &Value, number: u64, is_new: bool) -> Result<()> {
        let verb = if is_new { "Pushed" } else { "Nothing changed: the server has" };
        self.remote.show(version, || Ok(line(format!("{verb} {} version {number}", self.name))))
    }
}

impl Destination for Server<'_> {
    async fn model(&self) -> Result<StoredModel> {
        stored_model(self.client, self.name).await
    }

    async fn version(&self, number: u64) -> Result<Stored> {
        stored(&describe(self.client, self.name, number).await?)
    }

    async fn add(&self, number: u64, upload: Upload) -> Result<()> {
        self.upload(Some(number), upload).await.map(drop)
    }

    async fn add_newest(&self, upload: Upload) -> Result<u64> {
        self.upload(None, upload).await
    }

    async fn set_traffic(&self, weights: TrafficShares) -> Result<()> {
        self.client.set_traffic(self.name, &weights).await.map(drop)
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
        self.show(&describe(self.client, self.name, number).await?, number, false)
    }
}
