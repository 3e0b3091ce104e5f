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

fn sh_blocks(page: &str) -> Vec<String> {
    let text = fs::read_to_string(in_repository(page)).unwrap();
    text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

fn bash(script: &str, folder: &Path) -> Command {
    let mut shell = Command::new("bash");
    let prelude = r#"set -e; millrace() { "$BINARY" "$@"; }; curl() { command curl -s --fail-with-body "$@"; }"#;
    shell.arg("-c").arg(format!("{prelude}\n{script}")).current_dir(folder);
    shell.env_clear().envs(std::env::vars().filter(|(name, _)| !name.starts_with("MILLRACE_")));
    // `tests/run` has put MiniLM in Hugging Face's cache.
    shell.env("BINARY", BINARY).env("HF_HUB_OFFLINE", "1").env("MILLRACE_DURATION", "1s");
    shell
}

/// Gives all that a command which must succeed has printed.
fn output_of(shell: &mut Command) -> String {
    let output = shell.output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{:?} gave:\n{said}", shell.get_args().last().unwrap());
    said
}

/// Runs a page's `sh` blocks in order. A comment line quotes its block's output, with `...` for what it leaves out.
fn follow(page: &str, minilm: &str) {
    let folder = tempfile::tempdir().unwrap();
    symlink(in_repository("examples"), folder.path().join("examples")).unwrap();
    symlink(minilm, folder.path().join("model.onnx")).unwrap();
    let (mut server, mut quotes_checked) = (None, 0);
    for block in sh_blocks(page) {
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
        let mut shell = bash(&script.replace("localhost:8000", address), folder.path());
        let said = output_of(shell.env("MILLRACE_URL", format!("http://{address}")).env("MILLRACE_DATA_DIR", data_dir));
        assert!(quotes.iter().all(|quote| said.contains(quote)), "{block}gave:\n{said}");
        quotes_checked += quotes.len();
    }
    assert!(quotes_checked > 0, "{page} quotes no output");
}

#[test]
fn the_readme_and_the_guides_work_as_written() {
    let Some(minilm) = provided("TEST_MINILM") else { return };
    follow("README.md", &minilm);
    for page in ["getting-started", "models", "pipelines", "api", "cli"] {
        follow(&format!("docs/{page}.md"), &minilm);
    }
}

/// The page's first block makes the certificate, and the others use a server that has it.
#[test]
fn the_security_guide_works_as_written() {
    const KEY: &str = "the-admin-key-of-the-manual";
    let (blocks, folder) = (sh_blocks("docs/security.md"), tempfile::tempdir().unwrap());
    output_of(&mut bash(&blocks[0], folder.path()));
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name).display().to_string());
    let server = Server::start(&["--tls-cert", &cert, "--tls-key", &key, "--admin-key", KEY]);
    let script = blocks[1..].concat().replace("localhost:8000", &server.address);
    let said = output_of(bash(&script, folder.path()).env("MILLRACE_ADMIN_KEY", KEY));
    assert!(said.contains("requests_per_minute=600") && said.contains("monitor"), "{said}");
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
    let (listed, changelog) = (prose(&readme), in_repository("CHANGELOG.md"));
    let mut faults = Vec::new();
    for page in pages.iter().chain([&readme, &changelog]) {
        let name = page.file_name().unwrap().to_str().unwrap();
        if pages.contains(page) && !listed.contains(&format!("(docs/{name})")) {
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
