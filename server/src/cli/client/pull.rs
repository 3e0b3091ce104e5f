//! `millrace pull`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::ProgressBar;
use millrace_checkpoints::{CONFIG_FILE, is_config};
use millrace_engine::catalog::check_file_name;
use millrace_engine::host;
use millrace_store::Digester;

use super::models::chosen_settings;
use super::{Client, Remote, Target, typed};
use crate::api::VersionInfo;
use crate::cli::terminal::{self, line};

const SETTINGS_FILE: &str = "millrace-settings.json";

#[derive(Args)]
#[command(after_help = "Examples:
  millrace pull ranker          # its newest version, into ./ranker
  millrace pull ranker:2 old")]
pub struct Arguments {
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    /// A new folder for the program, its files and its settings [default: NAME]
    folder: Option<PathBuf>,

    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(mut self) -> Result<()> {
        let client = self.remote.connect()?;
        let folder = self.folder.take().unwrap_or_else(|| self.model.name.as_str().into());
        ensure!(folder.symlink_metadata().is_err(), "{} exists; name a new folder", folder.display());
        let version = self.model.pin(&client).await?;
        let program = self.save(&client, &typed(&version)?, &folder).await;
        let program = program.with_context(|| format!("cannot save {} in {}", self.model, folder.display()))?;
        let (program, settings) = (folder.join(program), folder.join(SETTINGS_FILE));
        let (program, settings, name) = (program.display(), settings.display(), &self.model.name);
        let again = format!("To store it again: millrace push {name}={program} --settings {settings}");
        self.remote.show(&version, || Ok(line(format!("Saved {} as {program}", self.model)) + &line(again)))
    }

    /// The folder appears whole or not at all. Gives the program's name in it.
    async fn save(&self, client: &Client, version: &VersionInfo, folder: &Path) -> Result<&'static str> {
        let beside = std::path::absolute(folder)?.parent().context("it has no parent")?.to_owned();
        fs::create_dir_all(&beside)?;
        let staging = tempfile::tempdir_in(beside)?;
        let (unnamed, saved) = (staging.path().join("program"), staging.path().join("saved"));
        let total = version.files.iter().fold(version.size_bytes, |sum, file| sum.saturating_add(file.size_bytes));
        let bar = terminal::progress(&format!("Downloading {}", self.model), Some(total));
        download(client, &self.model.stored(&["program"]), &version.digest, &unnamed, &bar).await?;
        fs::create_dir(&saved)?;
        for file in &version.files {
            check_file_name(&file.name)?;
            let path = saved.join(&file.name);
            fs::create_dir_all(path.parent().unwrap_or(&saved))?;
            download(client, &self.model.stored(&["files", &file.name]), &file.digest, &path, &bar).await?;
        }
        let program = host::map_file(&File::open(&unnamed)?)?;
        let files = version.files.iter().map(|file| (file.name.clone(), Default::default())).collect();
        let name = match millrace_formats::is_json(&program) {
            true if is_config(&program, &files) => CONFIG_FILE,
            true => "program.json",
            false => "model.onnx",
        };
        ensure!(!saved.join(name).exists(), "one of its files has the program's name, {name}");
        let settings = serde_json::json!(chosen_settings(version));
        writeln!(File::create_new(saved.join(SETTINGS_FILE))?, "{settings:#}")?;
        fs::rename(unnamed, saved.join(name))?;
        fs::rename(saved, folder)?;
        Ok(name)
    }
}

async fn download(client: &Client, route: &[&str], digest: &str, path: &Path, bar: &ProgressBar) -> Result<()> {
    let mut response = client.begin(client.http.get(client.route(route))).await?;
    let (mut file, mut digester) = (File::create_new(path)?, Digester::default());
    while let Some(chunk) = response.chunk().await.map_err(|error| client.lost(&error))? {
        digester.update(&chunk);
        file.write_all(&chunk)?;
        bar.inc(chunk.len() as u64);
    }
    ensure!(digester.finish().as_str() == digest, "a file does not have its digest, {digest}; try again");
    Ok(())
}
