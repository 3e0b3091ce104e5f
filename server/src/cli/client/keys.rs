//! `millrace keys`.

use std::num::NonZeroU32;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use millrace_engine::keys::{KeyLimits, Role, id_of, is_id};
use serde_json::{Value, json};

use super::{Client, Remote, typed};
use crate::api::KeyInfo;
use crate::cli::terminal::{line, list, table};

#[derive(Args)]
#[command(after_help = "Examples:
  millrace keys list
  millrace keys create search --models 'team-a-*' --expires 90d --requests-per-minute 600
  millrace keys create prometheus --role monitor
  millrace keys revoke 5f0c9e21d4b7a386")]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the keys, oldest first
    List(Remote),
    /// Make a key, and print it. It cannot be shown again
    Create(Create),
    /// Revoke a key
    Revoke {
        /// As `keys list` shows it
        id: String,

        #[command(flatten)]
        remote: Remote,
    },
    /// Show what the key that asks may do
    Whoami(Remote),
}

#[derive(Args)]
struct Create {
    /// A label for people and for metrics
    name: String,

    /// What it may do
    #[arg(long, env = "MILLRACE_ROLE", default_value = "infer", value_parser = roles())]
    role: Role,

    /// The models that it may use, in which * stands for any text; repeat it, or use commas
    #[arg(long, env = "MILLRACE_MODELS", value_name = "PATTERN", value_delimiter = ',', default_value = "*")]
    models: Vec<String>,

    /// When it stops working, as in 90d or 2030-01-31T00:00:00Z
    #[arg(long, env = "MILLRACE_EXPIRES", value_name = "TIME", value_parser = parse_expiry)]
    expires: Option<Timestamp>,

    /// Its limit on each server, for all routes together
    #[arg(long, env = "MILLRACE_REQUESTS_PER_MINUTE", value_name = "COUNT", value_parser = parse_limit)]
    requests_per_minute: Option<NonZeroU32>,

    /// Its limit on each server, for tokens read and generated
    #[arg(long, env = "MILLRACE_TOKENS_PER_MINUTE", value_name = "COUNT", value_parser = parse_limit)]
    tokens_per_minute: Option<NonZeroU32>,

    /// Its limit on each server, for requests in flight
    #[arg(long, env = "MILLRACE_CONCURRENT_REQUESTS", value_name = "COUNT", value_parser = parse_limit)]
    concurrent_requests: Option<NonZeroU32>,

    #[command(flatten)]
    remote: Remote,
}

fn roles() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new(Role::ALL.map(Role::name)).try_map(|name| serde_json::from_value::<Role>(name.into()))
}

fn parse_limit(text: &str) -> Result<NonZeroU32> {
    text.parse()
        .ok()
        .with_context(|| format!("write a whole number from 1 to {}, or leave it out for no limit", u32::MAX))
}

fn parse_expiry(text: &str) -> Result<Timestamp> {
    let from_now = || SystemTime::now().checked_add(humantime::parse_duration(text).ok()?)?.try_into().ok();
    text.parse().ok().or_else(from_now).context("write a duration or a time, as in 90d or 2030-01-31T00:00:00Z")
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        match self.action {
            Action::List(remote) => {
                let all = remote.connect()?.get(&["v1", "keys"]).await?;
                remote.show(&all, || {
                    Ok(match &typed::<Vec<KeyInfo>>(&all["keys"])?[..] {
                        [] => line("There are no keys. Make one with `millrace keys create NAME`."),
                        keys => table(["ID", "NAME", "ROLE", "MODELS", "EXPIRES", "LIMITS"], keys.iter().map(row)),
                    })
                })
            }
            Action::Create(create) => {
                let made = create.send(&create.remote.connect()?).await?;
                // Only the key, so that a shell can capture it.
                create.remote.show(&made, || Ok(line(typed::<&str>(&made["key"])?)))
            }
            Action::Revoke { id, remote } => {
                let client = remote.connect()?;
                // A whole key starts with its id, and its secret must not go into a path, which is logged.
                let id = id_of(&id).unwrap_or(&id);
                ensure!(is_id(id), "that is not a key's id; `millrace keys list` shows the ids");
                client.send(client.http.delete(client.route(&["v1", "keys", id]))).await?;
                remote.show(&json!({"revoked": id}), || Ok(line(format!("Revoked {id}"))))
            }
            Action::Whoami(remote) => {
                let rights = remote.connect()?.get(&["v1", "whoami"]).await?;
                remote.show(&rights, || {
                    let (role, models) = (typed(&rights["role"])?, typed::<Vec<String>>(&rights["models"])?);
                    let row = describe(role, &models, rights["expires_at"].as_str(), typed(&rights["limits"])?);
                    Ok(table(["ROLE", "MODELS", "EXPIRES", "LIMITS"], [row]))
                })
            }
        }
    }
}

impl Create {
    async fn send(&self, client: &Client) -> Result<Value> {
        let &Self { requests_per_minute, tokens_per_minute, concurrent_requests, .. } = self;
        let key = json!({
            "name": self.name, "role": self.role, "models": self.models,
            "expires_at": self.expires.map(|time| time.to_string()),
            "limits": KeyLimits { requests_per_minute, tokens_per_minute, concurrent_requests },
        });
        client.send(client.http.post(client.route(&["v1", "keys"])).json(&key)).await?.json()
    }
}

fn row(key: &KeyInfo) -> [String; 6] {
    let [role, models, expires, limits] = describe(key.role, &key.models, key.expires_at.as_deref(), key.limits);
    [key.id.clone(), key.name.clone(), role, models, expires, limits]
}

fn describe(role: Role, models: &[String], expires_at: Option<&str>, limits: KeyLimits) -> [String; 4] {
    let limits = list(limits.by_name().iter().filter_map(|(name, limit)| Some(format!("{name}={}", (*limit)?))), 3);
    let limits = if limits.is_empty() { "none".into() } else { limits };
    [role.name().into(), list(models, 4), expires_at.unwrap_or("never").into(), limits]
}
