//! `millrace follow`.

use anyhow::Result;
use clap::Args;

use super::{Remote, model_name, typed, upload};
use crate::cli::terminal;

#[derive(Args)]
#[command(after_help = "Examples:
  millrace follow embed 9c1f0e6b27d84a53b0c2e7f4a1d6583e")]
pub struct Arguments {
    #[arg(value_name = "NAME", value_parser = model_name)]
    model: String,

    /// From the upload's 202, or from a push that lost its server
    id: String,

    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let client = self.remote.connect()?;
        let notice = terminal::notice(format_args!("Compiling {}", self.model));
        let uploaded = async {
            let status = client.get(&["v1", "models", &self.model, "uploads", &self.id]).await?;
            upload::follow(&client, &self.model, typed(&status)?).await
        };
        let uploaded = uploaded.await;
        notice.finish_and_clear();
        uploaded.inspect_err(|error| self.remote.show_refusal(error))?.show(&self.remote)
    }
}
