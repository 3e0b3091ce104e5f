//! Request ids and the log.

use serde_json::{Value, json};

use crate::harness::programs::times;
use crate::harness::{Server, millrace};

#[test]
fn a_request_keeps_a_sane_id_and_otherwise_gets_a_new_one() {
    let server = Server::start(&[]);
    let id_for = |given: &str| {
        let reply = server.call_as_stranger("GET", "/nothing", &[("x-request-id", given)], "");
        reply.header("x-request-id").unwrap().to_owned()
    };
    assert_eq!(id_for("Root=1-abc/2"), "Root=1-abc/2");
    for given in ["", "two words", "\"quoted\"", &"a".repeat(129)] {
        let id = id_for(given);
        assert!(id.len() == 32 && id != id_for(given) && server.log().contains(&id), "{id}");
    }
    assert!(server.get("/v2").header("x-request-id").is_some());
}

#[test]
fn a_json_log_has_one_object_a_line() {
    let server = Server::start(&["--log-format", "json", "--admin-key", "the-admin-key-of-the-tests"]);
    server.upload("m", times(2));
    server.post("/v2/models/a%0Ab/infer", &[("x-request-id", "mine")], "{}");

    let log = server.log();
    let is_greeting = |line: &&str| line.starts_with("Millrace is listening") || line.starts_with("Try: ");
    let lines: Vec<Value> =
        log.lines().filter(|line| !is_greeting(line)).map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["status"] == 201 && line["key"] == "admin"), "{log}");
    let mine = lines.iter().find(|line| line["request_id"] == "mine").unwrap();
    assert_eq!([&mine["level"], &mine["method"], &mine["status"]], [&json!("INFO"), &json!("POST"), &json!(404)]);
    assert!(mine["error"].as_str().unwrap().contains("no model"));
}

/// It would start a line of its own, clear the screen in two ways, and reverse what follows.
const STEERING: &str = "a\nForged\u{1b}[2J\u{9b}2J\u{202e}b";

#[track_caller]
fn assert_stays_text(output: &str) {
    assert!(output.contains("Forged") && !output.contains("\nForged"), "{output:?}");
    assert!(!output.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{output:?}");
}

#[test]
fn names_stay_text_in_the_log() {
    for format in ["text", "json"] {
        let folder = tempfile::tempdir().unwrap();
        let server = Server::start_in(Some(&folder.path().join(STEERING)), &["--log-format", format]);
        let program = json!({"ops": [{"op": STEERING, "outputs": ["y"]}], "outputs": ["y"]});
        assert_eq!(server.post_program("m", program.to_string()).status, 400);
        assert_stays_text(&server.log());
    }
}

#[test]
fn arguments_stay_text_in_a_usage_error() {
    let [file, flag, version] = [format!("{STEERING}.onnx"), format!("--{STEERING}"), format!("m:{STEERING}")];
    let cases: [&[&str]; 7] = [
        &[STEERING],
        &["push", &file],
        &["push", "m.onnx", &file],
        &["push", &flag],
        &["models", &version],
        &["plan", "m", "--order", STEERING],
        &["serve", "--memory-limit", &format!("1{STEERING}")],
    ];
    for arguments in cases {
        let output = millrace().args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert_stays_text(&String::from_utf8(output.stderr).unwrap());
    }
}
