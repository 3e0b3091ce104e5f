//! Secrets that come from files.

use std::fs;

use crate::harness::{Server, millrace};

const KEY: &str = "the-admin-key-of-the-tests";

#[test]
fn a_key_is_read_from_a_file_as_an_editor_saves_it() {
    let (server, file) = (Server::start(&["--admin-key", KEY]), tempfile::NamedTempFile::new().unwrap());
    let lists_models = |text: Vec<u8>| {
        fs::write(&file, text).unwrap();
        let mut command = millrace();
        command.args(["models", "--url", &format!("http://{}", server.address)]).env("MILLRACE_KEY_FILE", file.path());
        command.output().unwrap().status.success()
    };
    let marked = format!("\u{feff}{KEY}\r\n");
    assert!(lists_models(marked.encode_utf16().flat_map(u16::to_le_bytes).collect()));
    assert!(lists_models(marked.into()));
    assert!(!lists_models(format!("not-{KEY}").into()));
}

#[test]
fn a_key_leaves_this_machine_in_the_clear_only_if_the_url_says_so() {
    // The proxy is on loopback and closed, so that nothing is sent anywhere if the refusal is missing.
    let mut command = millrace();
    command.args(["models", "--url", "models.invalid", "--key", KEY]).env("http_proxy", "http://127.0.0.1:1");
    let said = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(said.contains("start --url with https://"), "{said}");
}

#[test]
fn a_file_that_holds_no_secret_stops_the_server() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("empty", "\n"), ("two-lines", "hunter2\nhunter2"), ("sound", KEY)] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    fs::write(folder.path().join("latin"), b"hunter2-\xe9-hunter2-hunter2").unwrap();
    for (file, key, naming) in [
        ("latin", "", "not valid UTF-8"),
        ("absent", "", "cannot read MILLRACE_ADMIN_KEY_FILE absent"),
        ("empty", "", "one line"),
        ("two-lines", "", "one line"),
        ("/dev/zero", "", "one line"),
        ("sound", KEY, "keep one"),
    ] {
        let mut command = millrace();
        command.args(["serve", "--listen", "127.0.0.1:0", "--data-dir", "data"]).current_dir(&folder);
        let output = command.env("MILLRACE_ADMIN_KEY_FILE", file).env("MILLRACE_ADMIN_KEY", key).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && said.contains(naming) && !said.contains("hunter2"), "{said}");
    }
}
