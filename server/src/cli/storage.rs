//! The flags that say where a server keeps its data.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use millrace_store::Location;

#[derive(Args)]
pub struct Storage {
    /// Folder for the SQLite file and the local cache [default: millrace in the user's data folder]
    #[arg(long, env = "MILLRACE_DATA_DIR", value_name = "FOLDER")]
    data_dir: Option<PathBuf>,

    /// postgres://USER:PASSWORD@HOST/DATABASE, which replicas share [default: SQLite in the data folder]
    #[arg(long, env = "MILLRACE_DATABASE_URL", value_name = "URL", hide_env_values = true)]
    database_url: Option<String>,
}

impl Storage {
    /// It may not exist yet.
    pub fn folder(&self) -> Result<PathBuf> {
        let folder = self.data_dir.clone().or_else(|| Some(dirs::data_dir()?.join("millrace")));
        let folder = folder.context("this user has no data folder; name one with --data-dir")?;
        std::path::absolute(folder).context("--data-dir")
    }

    pub fn location(&self, folder: &Path) -> Result<Location> {
        match self.database_url.as_deref() {
            None | Some("") => Ok(Location::Sqlite(folder.join("millrace.db"))),
            Some(url) => Location::postgres(url).context("--database-url"),
        }
    }
}
