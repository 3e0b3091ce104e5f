//! What a release stored opens, whole, in every later one.
//!
//! `released/` holds, for each database, a dump of a store that commit 525c73d wrote, and what that server replied about
//! it. Those files never change.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::harness::programs::times;
use crate::harness::{Database, Form, Server, on_both_databases};
use crate::pipelines::chain;

on_both_databases!(the_first_release_s_store_opens_whole);

fn the_first_release_s_store_opens_whole(database: Database) {
    let (dump, record) = match &database {
        Database::Sqlite(folder) => {
            std::fs::write(folder.path().join("millrace.db"), "").unwrap();
            (include_str!("released/sqlite.sql"), include_str!("released/sqlite.json"))
        }
        Database::Postgres { .. } => (include_str!("released/postgres.sql"), include_str!("released/postgres.json")),
    };
    database.execute(dump);
    let record: Value = serde_json::from_str(record).unwrap();

    let mut server = database.serve_with(&["--admin-key", "any-admin-key-will-do"]);
    // Once as it is migrated, and once after that.
    for _ in 0..2 {
        check_descriptions_and_bytes(&server, &record["replies"]);
        check_answers(&server);
        check_keys(&server, &record["keys"]);
        server.restart();
    }
    // Deleted versions keep their numbers, and equal content and settings are still seen to be equal.
    assert_eq!([server.upload("scale", times(9)), server.upload("gone", times(9))], [4, 2]);
    let program = server.get("/v1/models/sharded/versions/1/program").body;
    let form = Form::default().part("program", program).part("settings", r#"{"ranks": 2}"#);
    assert_eq!(server.post_form("sharded", form).json(200)["version"], 1);

    server.post("/v1/keys", &[], r#"{"name": "new", "role": "monitor"}"#).json(201);
    server.upload("caller", chain(&["scale:2"]));
    assert_eq!(server.factor("caller"), 3.0);
    server.delete("/v1/models/scale").assert_refused(409, "conflict", &["caller"]);
}

/// A reply may gain fields.
fn has_all_of(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) if !then.is_empty() => {
            then.iter().all(|(name, then)| now.get(name).is_some_and(|now| has_all_of(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| has_all_of(now, then))
        }
        _ => now == then,
    }
}

fn check_descriptions_and_bytes(server: &Server, replies: &Value) {
    let digest = |path: String| {
        let hex: String = Sha256::digest(server.get(&path).body).iter().map(|byte| format!("{byte:02x}")).collect();
        format!("sha256:{hex}")
    };
    for (path, then) in replies.as_object().unwrap() {
        let now = server.get(path).json(200);
        assert!(has_all_of(&now, then), "{path} was {then}, and is {now}");
        let Some(files) = then["files"].as_array() else { continue };
        assert_eq!(digest(format!("{path}/program")), then["digest"]);
        for file in files {
            let name = file["name"].as_str().unwrap().replace('/', "%2F");
            assert_eq!(digest(format!("{path}/files/{name}")), file["digest"]);
        }
    }
}

fn check_answers(server: &Server) {
    // The traffic weights keep requests from the newest version.
    assert_eq!(["scale", "scale/versions/1", "scale/versions/2"].map(|model| server.factor(model)), [2.0, 2.0, 3.0]);
    assert_eq!(["scale/versions/3", "gone"].map(|model| server.infer_ones(model, &[1]).status), [404, 404]);

    let output = |model: &str, request: Value| server.infer(model, request).json(200)["outputs"][0]["data"].clone();
    // Its weights, [[1, 2], [30, 40]], are in one of its files, and its labels in the other.
    let inputs = json!([{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]);
    assert_eq!(output("dense", json!({"inputs": inputs})), json!([61.0, 82.0]));
    let best = json!([{"name": "y", "parameters": {"classification": 1}}]);
    assert_eq!(output("dense", json!({"inputs": inputs, "outputs": best})), json!(["82.000000:1:écureuil"]));

    let inputs = json!([{"name": "x", "datatype": "FP32", "shape": [1], "data": [5]}]);
    let step = |start: bool| {
        output("sum", json!({"inputs": inputs, "parameters": {"sequence_id": 1, "sequence_start": start}}))
    };
    assert_eq!([step(true), step(false)], [json!([5.0]), json!([10.0])]);
}

fn check_keys(server: &Server, keys: &Value) {
    let statuses = |name: &str| {
        let bearer = format!("Bearer {}", keys[name].as_str().unwrap());
        ["/v1/models/scale", "/v1/models/dense", "/v1/models/scale/versions/1/program", "/v1/keys"]
            .map(|path| server.call_as_stranger("GET", path, &[("authorization", &bearer)], "").status)
    };
    assert_eq!(statuses("app"), [200, 403, 403, 403]);
    assert_eq!(statuses("pipeline"), [200, 200, 200, 403]);
    assert_eq!(statuses("revoked"), [401; 4]);
    for key in server.get("/v1/keys").json(200)["keys"].as_array().unwrap() {
        assert_eq!((&key["expires_at"], &key["limits"]), (&json!(null), &json!({})));
    }
}
