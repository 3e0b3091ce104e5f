//! Judging and steering a rollout: metrics by version, the commands, and uploads that are answered early.

use serde_json::{Value, json};

use crate::harness::programs::{Dense, spinner, times};
use crate::harness::{Database, Form, Server, Shell, eventually, on_both_databases};
use crate::keys::{Key, LOCKED};

on_both_databases!(an_upload_that_is_answered_early_reports_how_it_ended);

const ASYNC: (&str, &str) = ("prefer", "respond-async");

fn with_three_versions() -> (Server, Shell) {
    let server = Server::start(&[]);
    (1..=3).for_each(|factor| _ = server.upload("m", times(factor)));
    let shell = Shell::of(&server);
    (server, shell)
}

#[test]
fn each_version_has_its_own_latency_until_it_is_deleted() {
    let (server, _) = with_three_versions();
    ["m/versions/1", "m", "m"].into_iter().for_each(|model| _ = server.factor(model));
    assert_eq!(server.infer("m", json!({"inputs": []})).status, 400);
    let count = |version| server.metric(&format!(r#"version_duration_seconds_count{{model="m",version="{version}"}}"#));
    assert_eq!([1, 2, 3].map(count), [Some(1.0), None, Some(2.0)]);
    assert_eq!(server.delete("/v1/models/m/versions/1").status, 204);
    eventually("its series go", || count(1).is_none());
}

#[test]
fn a_request_whose_client_gives_up_counts_against_its_version() {
    let server = Server::start(&[]);
    server.upload("m", spinner());
    let body = json!({"inputs": [{"name": "turns", "datatype": "INT64", "shape": [], "data": [i64::MAX]}]}).to_string();
    let client = server.begin_post("/v2/models/m/infer", &format!("Content-Length: {}", body.len()), body.as_bytes());
    eventually("it runs", || server.metric(r#"batch_size_count{model="m"}"#) == Some(1.0));
    drop(client);
    eventually("it counts", || server.metric(r#"requests_total{model="m",version="1",status="499"}"#) == Some(1.0));
}

#[test]
fn traffic_is_shown_shared_and_rolled_back() {
    let (server, shell) = with_three_versions();
    assert_eq!(shell.rows("traffic m")[1..4], ["3 100.0%", "2 0.0%", "1 0.0%"]);
    assert_eq!(shell.rows("traffic m 2=3 3=1")[1..4], ["3 25.0%", "2 75.0%", "1 0.0%"]);
    for (command, factor) in
        [("rollback m", 2.0), ("rollback m", 1.0), ("traffic m --newest", 3.0), ("rollback m:1", 1.0)]
    {
        shell.succeeds(command);
        assert_eq!([(); 20].map(|()| server.factor("m")), [factor; 20], "{command}");
    }
    shell.fails("rollback m", "no version before 1");
    shell.fails("traffic m 1=1 1=2", "twice");
    shell.fails("traffic m 9", "9");
    shell.fails("traffic m 2=10", "all the traffic");
    assert_eq!(shell.json("traffic m")["weights"], json!({"1": 100}));
}

#[test]
fn deleting_needs_a_yes_and_unloading_is_undone_by_loading() {
    let (server, shell) = with_three_versions();
    shell.succeeds("unload m");
    assert_eq!(server.infer_ones("m", &[1]).status, 503);
    shell.succeeds("load m");
    shell.fails("delete m", "--yes");
    assert_eq!(server.factor("m"), 3.0);
    assert_eq!(shell.rows("delete m:latest --yes"), ["Deleted m version 3"]);
    assert_eq!(shell.json("delete m -y")["deleted"], json!([1, 2]));
    shell.fails("delete m -y", "no model");
    assert!(shell.rows("nodes")[1].contains(" none "));
}

#[test]
fn what_is_pulled_can_be_pushed_and_changes_nothing() {
    let ((server, shell), dense) = (with_three_versions(), Dense::new(64, 0));
    let form = Form::default().part("program", dense.onnx_beside("data/w.bin")).file("data/w.bin", dense.weights());
    server.post_form("dense", form.part("settings", r#"{"max_queue": 7}"#)).json(201);
    let said = shell.rows("pull dense");
    assert_eq!(said[0], "Saved dense version 1 as dense/model.onnx");
    assert!(shell.succeeds(said[1].split_once(": millrace ").unwrap().1).out.starts_with("Nothing changed"));
    shell.fails("pull m dense", "exists");
    shell.succeeds("pull m:2");
    assert_eq!(std::fs::read_to_string(shell.folder.path().join("m/program.json")).unwrap(), times(2));
}

fn an_upload_that_is_answered_early_reports_how_it_ended(database: Database) {
    let mut server = database.serve();
    let begin = |server: &Server, program: &[u8]| {
        let reply = server.post("/v1/models/m/versions", &[ASYNC], program);
        assert_eq!(reply.json(202)["state"], "running");
        reply.header("location").unwrap().to_owned()
    };
    let follow = |server: &Server, path: &str| -> Value {
        eventually("the upload ends", || server.get(path).json(200)["state"] != "running");
        server.get(path).json(200)
    };
    for state in ["stored", "unchanged"] {
        let ended = follow(&server, &begin(&server, times(2).as_bytes()));
        assert_eq!((&ended["state"], &ended["version"], server.factor("m")), (&json!(state), &json!(1), 2.0));
    }
    let refused = begin(&server, b"{}");
    assert_eq!(follow(&server, &refused)["failure"], server.post_program("m", "{}").json(400));
    server.post("/v1/models/m/versions", &[("prefer", "wait=100, Respond-Async")], times(3)).json(201);
    for path in [refused.replace("/m/", "/other/"), "/v1/models/m/uploads/%00".into()] {
        server.get(&path).assert_refused(404, "not_found", &["upload"]);
    }

    // A stop waits for it, and the next process knows of it.
    let large = begin(&server, &Dense::new(2048, 0).onnx());
    server.signal(libc::SIGTERM);
    assert!(server.wait().success());
    server.restart();
    assert_eq!(server.get(&large).json(200)["version"], 3);

    database.execute("UPDATE uploads SET outcome = NULL, renewed_at = renewed_at - 600000");
    let lost = server.get(&large).json(200);
    assert!(lost["failure"]["error"].as_str().unwrap().contains("has stopped"), "{lost}");
}

/// Nothing can be stored during `work`, until there are so many uploads in the background.
fn with_blobs_locked(database: &Database, uploads: usize, work: impl FnOnce()) {
    let wait = format!(
        "FOR turn IN 1..2400 LOOP
         EXIT WHEN (SELECT count(*) FROM uploads) >= {uploads}; PERFORM pg_sleep(0.05); END LOOP"
    );
    database.with_locked("blob_chunks", &wait, work);
}

#[test]
fn a_key_has_no_more_uploads_in_the_background_than_concurrent_requests() {
    let Some(database) = Database::postgres() else { return };
    let server = database.serve_with(LOCKED);
    let key = Key::with(&server, json!({"name": "ci", "role": "deploy", "limits": {"concurrent_requests": 1}}));
    let bearer = format!("Bearer {}", key.text);
    let upload = |program: &str| {
        server.call_as_stranger("POST", "/v1/models/m/versions", &[ASYNC, ("authorization", &bearer)], program)
    };
    with_blobs_locked(&database, 2, || {
        let first = upload(&times(2));
        assert_eq!(key.call(&server, "GET", first.header("location").unwrap(), "").json(200)["state"], "running");
        // With a place in the background, its refusal would come after a 202.
        upload("{}").json(400);
        server.post("/v1/models/other/versions", &[ASYNC], times(3)).json(202);
    });
    eventually("its place is free", || upload("{}").status == 202);
}

#[test]
fn follow_says_how_an_upload_ended() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let follow = |program: &str| {
        format!(
            "follow m {}",
            server.post("/v1/models/m/versions", &[ASYNC], program).json(202)["id"].as_str().unwrap()
        )
    };
    assert!(shell.succeeds(&follow(&times(2))).out.starts_with("Pushed m version 1"));
    assert_eq!(shell.json(&follow(&times(2)))["version"], 1);
    shell.fails(&follow("{}"), server.post_program("m", "{}").json(400)["error"].as_str().unwrap());
    shell.fails("follow m 00", "no such upload");
}

#[test]
fn push_follows_an_upload_that_takes_long() {
    let Some(database) = Database::postgres() else { return };
    let server = database.serve();
    let shell = Shell::of(&server);
    shell.write("m.json", times(2));
    with_blobs_locked(&database, 1, || assert!(shell.succeeds("push m.json").out.starts_with("Pushed m version 1")));
    assert_eq!(database.rows("uploads"), 1);
}
