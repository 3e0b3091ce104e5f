//! The commands that talk to a server.

pub mod bench;
pub mod chat;
pub mod delete;
mod events;
pub mod follow;
pub mod http;
pub mod infer;
pub mod keys;
pub mod load;
mod made_up;
mod media;
pub mod models;
pub mod nodes;
mod numpy;
pub mod plan;
mod profile;
pub mod pull;
pub mod push;
mod push_folder;
pub mod ready;
mod request;
pub mod traffic;
mod upload;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use clap::Args;
use clap::builder::BoolishValueParser;
use millrace_engine::catalog::{Which, check_model_name};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::http::cause;
use super::terminal;

const DEFAULT_URL: &str = "http://127.0.0.1:8000";
/// For what a server knows without computing.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// The flags of every client command.
#[derive(Args)]
#[command(next_help_heading = "Server and output")]
pub struct Remote {
    /// The server [default: http://127.0.0.1:8000]
    #[arg(long, env = "MILLRACE_URL", hide_env_values = true)]
    url: Option<String>,

    /// The server's admin key, or one that it has made. Prefer the variable, since other users can see flags
    #[arg(long, env = "MILLRACE_KEY", hide_env_values = true, allow_hyphen_values = true)]
    key: Option<String>,

    /// Trust only this authority for an https:// server: a PEM certificate [default: the system's]
    #[arg(long, env = "MILLRACE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// Print JSON
    #[arg(long, env = "MILLRACE_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

impl Remote {
    fn named_url(&self) -> Option<&str> {
        self.url.as_deref().filter(|url| !url.is_empty())
    }

    pub fn is_named(&self) -> bool {
        self.named_url().is_some()
    }

    pub fn connect(&self) -> Result<Client> {
        let text = self.named_url().unwrap_or(DEFAULT_URL);
        let url = http::parse_url(text, if self.tls_ca.is_some() { "https" } else { "http" }).context("--url")?;
        let mut headers = HeaderMap::new();
        if let Some(key) = self.key.as_deref().map(str::trim).filter(|key| !key.is_empty()) {
            ensure!(
                text.contains("://") || url.scheme() == "https" || http::is_local(&url),
                "start --url with https://, or with http:// to send the key in the clear"
            );
            let mut value = HeaderValue::try_from(format!("Bearer {key}")).context("--key")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut builder = http::builder(&url).default_headers(headers);
        if url.scheme() == "http" {
            // A small container may have no certificates to load.
            builder = builder.tls_certs_only([]);
        } else if let Some(path) = &self.tls_ca {
            builder = builder.tls_certs_only(http::trusted_roots("--tls-ca", path)?);
        }
        Ok(Client { http: builder.build().map_err(|error| anyhow!("cannot use TLS: {}", cause(&error)))?, url })
    }

    /// Prints one line of JSON, or else what is for people.
    pub fn show(&self, json: &impl fmt::Display, for_people: impl FnOnce() -> Result<String>) -> Result<()> {
        terminal::print(&if self.json { terminal::line(json) } else { for_people()? })
    }

    /// With --json, a server's refusal is printed too, so that a program can read its code.
    fn show_refusal(&self, error: &anyhow::Error) {
        if let Some(Refusal { error, code }) = error.downcast_ref::<Refusal>().filter(|_| self.json) {
            // The failure itself is reported in any case.
            let _ = terminal::print(&terminal::line(serde_json::json!({"error": error, "code": code})));
        }
    }
}

/// `NAME[:VERSION]`.
#[derive(Clone)]
struct Target {
    name: String,
    version: Option<String>,
}

impl Target {
    fn parse(text: &str) -> Result<Self> {
        let (name, version) = text.split_once(':').map_or((text, None), |(name, version)| (name, Some(version)));
        check_model_name(name)?;
        version.map(str::parse::<Which>).transpose()?;
        Ok(Self { name: name.into(), version: version.map(String::from) })
    }

    /// As OpenAI's routes take it.
    fn in_a_body(&self) -> String {
        self.version.as_ref().map_or_else(|| self.name.clone(), |version| format!("{}:{version}", self.name))
    }

    /// A route of the version, or of the newest.
    fn stored<'a>(&'a self, rest: &[&'a str]) -> Vec<&'a str> {
        [&["v1", "models", &self.name, "versions", self.version.as_deref().unwrap_or("latest")], rest].concat()
    }

    /// A route of the version, or of those that take the model's traffic.
    fn served<'a>(&'a self, rest: &[&'a str]) -> Vec<&'a str> {
        let version = self.version.iter().flat_map(|version| ["versions", version]);
        ["v2", "models", &self.name].into_iter().chain(version).chain(rest.iter().copied()).collect()
    }

    /// The version's description. From then on this names that version, whatever is pushed meanwhile.
    async fn pin(&mut self, client: &Client) -> Result<Value> {
        let version = client.get(&self.stored(&[])).await?;
        self.version = Some(version["version"].to_string());
        Ok(version)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} version {}", self.name, self.version.as_deref().unwrap_or("latest"))
    }
}

/// A server's error reply.
#[derive(Debug)]
struct Refusal {
    error: String,
    code: String,
}

impl Refusal {
    /// In Millrace's own form, or OpenAI's.
    fn of(json: &Value) -> Option<Self> {
        let (detail, message) = if json["error"].is_object() { (&json["error"], "message") } else { (json, "error") };
        Some(Self { error: detail[message].as_str()?.into(), code: detail["code"].as_str().unwrap_or_default().into() })
    }

    fn is(error: &anyhow::Error, code: &str) -> bool {
        error.downcast_ref::<Self>().is_some_and(|refusal| refusal.code == code)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = match &*self.code {
            "unauthenticated" => " (commands send --key, or MILLRACE_KEY)",
            "not_found" if self.error.contains("GET /v1/models") => " (as does `millrace models`)",
            _ => "",
        };
        write!(f, "{}{advice}", self.error)
    }
}

impl std::error::Error for Refusal {}

struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Reply {
    fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).context(NOT_OURS)
    }
}

const NOT_OURS: &str = "the reply is not one that Millrace gives; check --url";

fn typed<'a, T: Deserialize<'a>>(json: &'a Value) -> Result<T> {
    T::deserialize(json).context(NOT_OURS)
}

/// It displays as its server's URL, without any password.
pub struct Client {
    http: reqwest::Client,
    url: Url,
}

impl Client {
    fn route(&self, segments: &[&str]) -> Url {
        http::join(&self.url, segments.iter().copied())
    }

    /// `path` starts with a slash, and its segments hold none.
    fn path(&self, path: &str) -> Url {
        http::join(&self.url, path.split('/').skip(1))
    }

    pub async fn get(&self, segments: &[&str]) -> Result<Value> {
        self.get_url(self.route(segments)).await
    }

    async fn get_url(&self, url: Url) -> Result<Value> {
        self.send(self.http.get(url).timeout(LOOKUP_TIMEOUT)).await?.json()
    }

    /// A reply that is not a success is an error.
    async fn send(&self, request: RequestBuilder) -> Result<Reply> {
        let mut response = self.begin(request).await?;
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        Ok(Reply { status, headers, body: response.bytes().await.map_err(|error| self.lost(&error))? })
    }

    /// As [`Self::send`], but leaves the body of a success unread.
    async fn begin(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.lost(&error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(|error| self.lost(&error))?;
        match Refusal::of(&serde_json::from_slice(&body).unwrap_or_default()) {
            Some(refusal) => Err(refusal.into()),
            None => bail!("{self} answered {status}, and {NOT_OURS}"),
        }
    }

    fn lost(&self, error: &reqwest::Error) -> anyhow::Error {
        match error.is_connect() {
            true => {
                let advice = http::tls_advice(error).unwrap_or("start `millrace serve`, or name a server with --url");
                anyhow!("cannot reach {self}: {}; {advice}", cause(error))
            }
            false => anyhow!("the request to {self} failed: {}", cause(error)),
        }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.url.origin().ascii_serialization(), self.url.path().trim_end_matches('/'))
    }
}

fn model_name(text: &str) -> Result<String> {
    check_model_name(text)?;
    Ok(text.into())
}

/// `NAME:SIZE`.
fn parse_dim(text: &str) -> Result<(String, usize)> {
    let parsed =
        text.rsplit_once([':', '=']).and_then(|(name, size)| Some((name.into(), size.parse::<u32>().ok()? as usize)));
    parsed.context("write NAME:SIZE, as in batch:8")
}
