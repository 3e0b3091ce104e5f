//! The manual's commands work as they are written, and its links lead somewhere.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Server, provided};

const BINARY: &str = env!("CARGO_BIN_EXE_millrace");
/// The first would build this binary again, the second is running now, and `tests/docker/run` has the third.
const NOT_RUN: [&str; 3] = ["cargo install --locked --path .", "tests/run", "cd docker && docker compose"];

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Runs a page's `sh` blocks in order. A comment line quotes its block's output, with `...` for what it leaves out.
fn follow(page: &str, minilm: &str) {
    let (text, folder) = (fs::read_to_string(in_repository(page)).unwrap(), tempfile::tempdir().unwrap());
    symlink(in_repository("examples"), folder.path().join("examples")).unwrap();
    symlink(minilm, folder.path().join("model.onnx")).unwrap();
    let (mut server, mut quotes_checked) = (None, 0);
    for block in text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
        let (mut script, mut quotes) = (String::new(), Vec::new());
        for line in block.lines().filter(|line| !NOT_RUN.iter().any(|start| line.starts_with(start))) {
            if let Some(arguments) = line.strip_prefix("millrace serve") {
                server = Some(Server::start(&arguments.split_whitespace().collect::<Vec<_>>()));
            } else if let Some(quote) = line.strip_prefix("# ") {
                quotes.extend(quote.split("...").map(str::trim).filter(|part| !part.is_empty()));
            } else {
                script += &format!("{line}\n");
            }
        }
        let Some(Server { address, data_dir, .. }) = server.as_ref() else {
            assert_eq!(script, "", "{page} has commands before its server starts");
            continue;
        };
        let mut shell = Command::new("bash");
        let prelude = r#"set -e; millrace() { "$BINARY" "$@"; }; curl() { command curl -s --fail-with-body "$@"; }"#;
        shell.arg("-c").arg(format!("{prelude}\n{}", script.replace("localhost:8000", address))).current_dir(&folder);
        shell.env_clear().envs(std::env::vars().filter(|(name, _)| !name.starts_with("MILLRACE_")));
        shell.env("BINARY", BINARY).env("MILLRACE_URL", format!("http://{address}")).env("MILLRACE_DATA_DIR", data_dir);
        // `tests/run` has put MiniLM in Hugging Face's cache.
        let output = shell.env("HF_HUB_OFFLINE", "1").env("MILLRACE_DURATION", "1s").output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && quotes.iter().all(|quote| said.contains(quote)), "{block}gave:\n{said}");
        quotes_checked += quotes.len();
    }
    assert!(quotes_checked > 0, "{page} quotes no output");
}

#[test]
fn the_readme_and_getting_started_work_as_written() {
    let Some(minilm) = provided("TEST_MINILM") else { return };
    follow("README.md", &minilm);
    follow("docs/getting-started.md", &minilm);
    follow("docs/pipelines.md", &minilm);
}

/// A page without its code blocks.
fn prose(path: &Path) -> String {
    fs::read_to_string(path).unwrap().split("```").step_by(2).collect()
}

fn anchors(page: &Path) -> Vec<String> {
    let is_kept = |each: &char| each.is_alphanumeric() || " -_".contains(*each);
    let anchor =
        |title: &str| title.trim().to_lowercase().chars().filter(is_kept).collect::<String>().replace(' ', "-");
    prose(page).lines().filter_map(|line| line.strip_prefix('#')).map(|it| anchor(it.trim_start_matches('#'))).collect()
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let readme = in_repository("README.md");
    let files = fs::read_dir(in_repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages: Vec<_> = files.filter(|path| path.extension() == Some("md".as_ref())).collect();
    let listed = prose(&readme);
    let mut faults = Vec::new();
    for page in pages.iter().chain([&readme]) {
        let name = page.file_name().unwrap().to_str().unwrap();
        if *page != readme && !listed.contains(&format!("(docs/{name})")) {
            faults.push(format!("the README does not list {name}"));
        }
        let text = prose(page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).iter().any(|known| known == anchor)) {
                faults.push(format!("{name} links to {link}"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
