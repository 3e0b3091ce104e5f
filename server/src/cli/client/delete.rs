//! `millrace delete`.

use std::io::{IsTerminal, stdin};

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use serde_json::json;

use super::{Remote, Target, typed};
use crate::api::Model;
use crate::cli::terminal::{line, list};

#[derive(Args)]
#[command(after_help = "Examples:
  millrace delete ranker:1
  millrace delete ranker --yes    # with all its versions")]
pub struct Arguments {
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    /// Do not ask first
    #[arg(long, short, env = "MILLRACE_YES", value_parser = BoolishValueParser::new())]
    yes: bool,

    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(mut self) -> Result<()> {
        let (client, name) = (self.remote.connect()?, self.model.name.clone());
        let (versions, what, route) = if self.model.version.is_some() {
            // `latest` must stay the version that the question names.
            let number: u64 = typed(&self.model.pin(&client).await?["version"])?;
            (vec![number], self.model.to_string(), self.model.stored(&[]))
        } else {
            let route = vec!["v1", "models", &name];
            let Model { versions, .. } = typed(&client.get(&route).await?)?;
            let what = format!("{name} with all its versions ({})", list(&versions, 8));
            (versions, what, route)
        };
        if !self.yes {
            confirm(&what)?;
        }
        client.send(client.http.delete(client.route(&route))).await?;
        self.remote.show(&json!({"name": name, "deleted": versions}), || Ok(line(format!("Deleted {what}"))))
    }
}

fn confirm(what: &str) -> Result<()> {
    ensure!(stdin().is_terminal(), "deleting {what} cannot be undone; add --yes to do it");
    eprint!("Delete {what}? This cannot be undone. [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was deleted");
    Ok(())
}
