//! `millrace ready`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::Value;

use super::{NOT_OURS, Remote, Target};
use crate::cli::positive_duration;

#[derive(Args)]
#[command(after_help = "Examples:
  millrace ready          # a container's health check; it needs no key
  millrace ready embed")]
pub struct Arguments {
    /// A model to ask about, in place of the server
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Option<Target>,

    /// How long to wait for the answer
    #[arg(long, env = "MILLRACE_TIMEOUT", value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    timeout: Duration,

    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let client = self.remote.connect()?;
        let route = self.model.as_ref().map_or(vec!["v2", "health", "ready"], |model| model.served(&["ready"]));
        let reply: Value = client.send(client.http.get(client.route(&route)).timeout(self.timeout)).await?.json()?;
        ensure!(reply["ready"] == true, NOT_OURS);
        self.remote.show(&reply, || Ok("ready\n".into()))
    }
}
