//! Runs the client commands in a scratch folder.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use super::{Server, millrace};

pub struct Shell {
    pub folder: TempDir,
    pub variables: Vec<(&'static str, String)>,
}

pub struct Outcome {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Shell {
    pub fn of(server: &Server) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: vec![("MILLRACE_URL", server.address.clone())] }
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Gives a command this shell's folder and variables, and none of the developer's settings for the hub.
    pub fn prepare(&self, command: &mut Command) {
        let is_of_hub = |name: &str| ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|start| name.starts_with(start));
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_of_hub(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        command.current_dir(&self.folder).env("HF_HOME", "hf").envs(self.variables.iter().cloned());
    }

    /// The arguments are separated by spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = millrace();
        self.prepare(command.args(line.split(' ')));
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let steers = |each: char| each.is_control() && each != '\n';
        assert!(!out.contains(steers) && !err.contains(steers), "{out:?} {err:?}");
        Outcome { status: status.code(), out, err }
    }

    #[track_caller]
    pub fn succeeds(&self, line: &str) -> Outcome {
        let outcome = self.run(line);
        assert_eq!(outcome.status, Some(0), "{line}: {}", outcome.err);
        outcome
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{line} --json")).out).unwrap()
    }

    /// The output's lines, with single spaces between their words.
    #[track_caller]
    pub fn rows(&self, line: &str) -> Vec<String> {
        self.succeeds(line).out.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }

    /// With status 1 and one line.
    #[track_caller]
    pub fn fails(&self, line: &str, naming: &str) -> String {
        let Outcome { status, err, .. } = self.run(line);
        assert!(status == Some(1) && err.lines().count() == 1 && err.contains(naming), "{line}: {status:?} {err}");
        err
    }
}
