//! `millrace nodes`.

use anyhow::Result;
use clap::Args;
use millrace_engine::cluster::Node;

use super::{Remote, typed};
use crate::cli::terminal::{list, table};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let all = self.remote.connect()?.get(&["v1", "nodes"]).await?;
        let row = |Node { id, sidecar, devices }| {
            [id, sidecar.unwrap_or_else(|| "none".into()), list(devices.iter().map(|device| &device.name), 8)]
        };
        self.remote.show(&all, || {
            Ok(table(["NODE", "SIDECAR", "DEVICES"], typed::<Vec<Node>>(&all["nodes"])?.into_iter().map(row)))
        })
    }
}
