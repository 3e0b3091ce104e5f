//! `millrace doctor`. It changes nothing, so it is safe beside a running server.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use millrace_cpu::Isa;
use millrace_engine::devices::{Verdict, open_gpus};
use millrace_engine::host;
use millrace_store::{Location, Store};
use serde::Serialize;
use serde_json::json;

use super::client::Remote;
use super::storage::Storage;
use super::terminal::{size, table};

#[derive(Args)]
#[command(after_help = "Examples:
  millrace doctor
  millrace doctor --database-url postgres://millrace@db/millrace --url https://models.example

A GPU that answers wrongly is a failure, but having none is not. Nor is having no server, unless --url names one.")]
pub struct Arguments {
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Millrace works without it.
    Absent,
    Failed,
}

#[derive(Serialize)]
struct Check {
    name: String,
    status: Status,
    detail: String,
}

impl Check {
    fn new(name: impl Into<String>, outcome: Result<String>, otherwise: Status) -> Self {
        let name = name.into();
        match outcome {
            Ok(detail) => Self { name, status: Status::Ok, detail },
            Err(error) => Self { name, status: otherwise, detail: format!("{error:#}") },
        }
    }

    fn row(&self) -> [String; 3] {
        [self.name.clone(), json!(self.status).as_str().unwrap_or_default().into(), self.detail.clone()]
    }
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let without_server = if self.remote.is_named() { Status::Failed } else { Status::Absent };
        let mut checks = vec![Check::new("cpu", Ok(cpu()), Status::Failed)];
        checks.extend(cuda());
        checks.extend([
            Check::new("data folder", self.storage.folder().and_then(|folder| data_folder(&folder)), Status::Failed),
            Check::new("store", self.store().await, Status::Failed),
            Check::new("server", self.server().await, without_server),
        ]);
        let for_people = || Ok(table(["CHECK", "STATUS", "DETAIL"], checks.iter().map(Check::row)));
        self.remote.show(&json!({"checks": checks}), for_people)?;
        let mut failed: Vec<_> = checks.iter().filter(|it| it.status == Status::Failed).map(|it| &*it.name).collect();
        failed.dedup();
        ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
        Ok(())
    }

    async fn store(&self) -> Result<String> {
        let location = self.storage.location(&self.storage.folder()?)?;
        if matches!(&location, Location::Sqlite(path) if !path.exists()) {
            return Ok(format!("{location}, which `millrace serve` will create"));
        }
        let is_current = Store::check(&location).await.with_context(|| format!("cannot open {location}"))?;
        Ok(format!("{location}{}", if is_current { "" } else { ", whose schema `millrace serve` will migrate" }))
    }

    async fn server(&self) -> Result<String> {
        let client = self.remote.connect()?;
        client.get(&["v2", "health", "ready"]).await?;
        // This one needs the key.
        let metadata = client.get(&["v2"]).await?;
        Ok(format!("version {} is ready at {client}", metadata["version"].as_str().unwrap_or("unknown")))
    }
}

fn cpu() -> String {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (architecture, memory) = (std::env::consts::ARCH, size(host::memory_bytes()));
    format!("{architecture} with {} kernels; {cores} cores and {memory} of memory are allowed", Isa::best().name())
}

/// The GPUs that would be used, and then each check of each GPU.
fn cuda() -> Vec<Check> {
    let advice = "models run on the CPU. A GPU needs NVIDIA's driver for CUDA 12 or 13, and \
                  `pip install nvidia-cuda-nvrtc nvidia-cublas nvidia-cudnn-cu13`";
    let (pool, verdicts) = open_gpus(None, None);
    let pool = pool.map(|pool| pool.to_string());
    if verdicts.is_empty() {
        return vec![Check::new("cuda", pool.map_err(|reason| anyhow!("{reason}; {advice}")), Status::Absent)];
    }
    let row = |Verdict { gpu, check, outcome }| {
        let outcome = outcome.map(|()| format!("{check} agrees with the CPU"));
        Check::new(gpu, outcome.map_err(|cause| anyhow!("{check}: {cause}")), Status::Failed)
    };
    let summary = Check::new("cuda", pool.map_err(|reason| anyhow!(reason)), Status::Failed);
    [summary].into_iter().chain(verdicts.into_iter().map(row)).collect()
}

fn data_folder(folder: &Path) -> Result<String> {
    let nearest = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
    let failure = || format!("cannot write in {}; choose another folder with --data-dir", nearest.display());
    tempfile::tempfile_in(nearest).with_context(failure)?;
    Ok(format!("{} {}", folder.display(), if nearest == folder { "is writable" } else { "can be created" }))
}
