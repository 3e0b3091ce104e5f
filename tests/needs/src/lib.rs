//! What tests need from outside Rust. Each thing is set up when the first test of a process asks for it.
//!
//! A variable may name one that is there already. Otherwise it is set up only under `tests/run`, so that a bare
//! `cargo test` installs nothing. `None` means that the test has been reported as skipped, and should return.

#![forbid(unsafe_code)]

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::{env, io, thread};

use tempfile::TempDir;

/// The URL of a Postgres server that tests share, each with a database of its own.
pub fn postgres() -> Option<String> {
    // It ends when its input closes, and so with this process, however that ends.
    static SERVER: LazyLock<(String, Child)> = LazyLock::new(|| {
        let mut command = Command::new(path("postgres"));
        let mut server = command.arg("serve").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(server.stdout.take().unwrap()).lines().next();
        (url.expect("tests/postgres failed").unwrap(), server)
    });
    named_or_set_up("TEST_POSTGRES_URL", || SERVER.0.clone())
}

/// A Python that has `tests/python/requirements.txt`.
pub fn python() -> Option<String> {
    static PYTHON: LazyLock<String> = LazyLock::new(|| printed(&mut Command::new(path("venv"))) + "/bin/python");
    named_or_set_up("TEST_PYTHON", || PYTHON.clone())
}

/// The path of MiniLM's ONNX file.
pub fn minilm() -> Option<String> {
    static MODEL: LazyLock<String> = LazyLock::new(|| printed(&mut script("fetch_minilm.py").unwrap()));
    named_or_set_up("TEST_MINILM", || MODEL.clone())
}

/// The command that is ffmpeg.
pub fn ffmpeg() -> Option<String> {
    static COMMAND: LazyLock<String> = LazyLock::new(|| {
        if Command::new("ffmpeg").arg("-version").output().is_err() {
            printed(Command::new(path("install")).arg("ffmpeg"));
        }
        "ffmpeg".into()
    });
    named_or_set_up("TEST_FFMPEG", || COMMAND.clone())
}

/// A folder with these cases of `tests/python/make_checkpoints.py`, or else with all of them.
pub fn checkpoints(cases: &[&str]) -> Option<TempDir> {
    made_by("make_checkpoints.py", cases)
}

/// A folder with the files of `tests/python/make_pictures.py`.
pub fn pictures() -> Option<TempDir> {
    made_by("make_pictures.py", &[])
}

fn made_by(script: &str, cases: &[&str]) -> Option<TempDir> {
    static PYTHON: LazyLock<String> = LazyLock::new(|| {
        printed(Command::new(path("venv")).arg("python/transformers-requirements.txt")) + "/bin/python"
    });
    let (python, folder) = (named_or_set_up("TEST_TRANSFORMERS", || PYTHON.clone())?, TempDir::new().unwrap());
    printed(Command::new(python).arg(path("python").join(script)).arg(folder.path()).args(cases));
    Some(folder)
}

/// The command that runs a file of `tests/python`.
pub fn script(name: &str) -> Option<Command> {
    let mut command = Command::new(python()?);
    command.arg(path("python").join(name));
    Some(command)
}

/// Says why this test cannot run. In CI, that fails it.
#[track_caller]
pub fn skip(why: &str) {
    assert!(!is_set("CI"), "CI allows no skip: {why}");
    // Not eprintln!, which the test runner would swallow.
    writeln!(io::stderr().lock(), "SKIPPED {}: {why}", thread::current().name().unwrap_or("a test")).unwrap();
}

fn named_or_set_up(variable: &str, set_up: impl FnOnce() -> String) -> Option<String> {
    let value = env::var(variable).ok().or_else(|| is_set("TEST_MAY_INSTALL").then(set_up));
    if value.is_none() {
        skip(&format!("no {variable}; use tests/run"));
    }
    value
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty())
}

fn path(in_tests: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(in_tests)
}

fn printed(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} failed");
    String::from_utf8(output.stdout).unwrap().trim().into()
}
