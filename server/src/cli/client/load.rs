//! `millrace load` and `millrace unload`.

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::{Remote, model_name};
use crate::cli::terminal::line;

#[derive(Args)]
pub struct Arguments {
    #[arg(value_name = "NAME", value_parser = model_name)]
    model: String,

    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(self, loads: bool) -> Result<()> {
        let (client, (action, done)) =
            (self.remote.connect()?, if loads { ("load", "Loaded") } else { ("unload", "Unloaded") });
        client.send(client.http.post(client.route(&["v2", "repository", "models", &self.model, action]))).await?;
        let reply = json!({"name": self.model, "loaded": loads});
        self.remote.show(&reply, || Ok(line(format!("{done} {} on {client}", self.model))))
    }
}
