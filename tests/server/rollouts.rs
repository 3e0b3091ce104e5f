//! Traffic weights, and versions that change under traffic.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::harness::programs::{Dense, echo, times};
use crate::harness::{Database, Server, eventually, on_both_databases, together};

on_both_databases!(weights_share_the_traffic_and_guard_their_versions);

fn weights_share_the_traffic_and_guard_their_versions(database: Database) {
    let mut server = database.serve();
    for factor in 1..=3 {
        server.upload("m", times(factor));
    }
    let weights = json!({"1": 3, "2": 1, "3": 0});
    assert_eq!(server.put_traffic("m", weights.clone()).json(200)["weights"], weights);
    server.upload("m", times(4));
    server.restart();
    assert_eq!(server.get("/v1/models/m").json(200)["weights"], weights);
    let answers: Vec<f64> = (0..400).map(|_| server.factor("m")).collect();
    let [first, second] = [1.0, 2.0].map(|factor| answers.iter().filter(|&&answer| answer == factor).count());
    // Six standard deviations either way.
    assert!(first + second == 400 && (48..=152).contains(&second), "{first} and {second}");
    assert_eq!(server.factor("m/versions/latest"), 4.0);

    server.delete("/v1/models/m/versions/3").assert_refused(409, "conflict", &["traffic"]);
    server.put_traffic("m", json!({})).json(200);
    assert_eq!(server.factor("m"), 4.0);
    assert_eq!(server.delete("/v1/models/m/versions/3").status, 204);

    server.put_traffic("m", json!({"1": 1})).json(200);
    assert_eq!(server.delete("/v1/models/m").status, 204);
    server.upload("m", times(5));
    assert_eq!(server.factor("m"), 5.0);
}

#[test]
fn an_evicted_version_is_loaded_again_before_traffic_returns_to_it() {
    let (server, first) = (Server::start(&["--memory-limit", "16MiB"]), Dense::new(1024, 1));
    server.upload("m", first.onnx());
    for seed in 2..6 {
        server.upload("m", Dense::new(1024, seed).onnx());
    }
    // Each version's weights take 4 MiB, so this counts the loads so far.
    let loads = || {
        let resident = server.metric(r#"resident_bytes{device="cpu"}"#).unwrap() / f64::from(4 << 20);
        resident.round() + server.metric("evictions_total").unwrap()
    };
    eventually("the uploads' memory is returned", || loads() == 5.0);
    server.put_traffic("m", json!({"1": 1})).json(200);
    assert_eq!(loads(), 6.0);
    first.assert_served(&server, "m", 1);
}

#[test]
fn bad_weights_are_refused_and_change_nothing() {
    let server = Server::start(&[]);
    server.upload("m", times(2));
    for (weights, naming) in [
        (json!({"1": 1, "9": 1}), "9"),
        (json!({"18446744073709551615": 1}), "18446744073709551615"),
        (json!({"latest": 1}), "latest"),
        (json!({"01": 1}), "01"),
        (json!({"1": 0}), "above 0"),
        (json!({"1": -1}), "weights.1"),
        (json!({"1": 0.5}), "weights.1"),
        (json!([1]), "weights"),
    ] {
        server.put_traffic("m", weights).assert_refused(400, "invalid_request", &[naming]);
    }
    server.put_traffic("absent", json!({})).assert_refused(404, "not_found", &["absent"]);
    assert_eq!(server.get("/v1/models/m").json(200)["weights"], json!({}));
}

#[test]
fn no_request_fails_on_any_replica_while_versions_come_and_go() {
    let Some(database) = Database::postgres() else { return };
    let (replicas, is_done) = ([database.serve(), database.serve()], AtomicBool::new(false));
    replicas[0].upload("m", times(1));
    eventually("the upload spreads", || replicas[1].infer_ones("m", &[1]).status == 200);
    std::thread::scope(|scope| {
        let rolling = scope.spawn(|| {
            for version in 2..12 {
                let replica = &replicas[version % 2];
                replica.upload("m", times(version));
                assert_eq!(replica.delete(&format!("/v1/models/m/versions/{}", version - 1)).status, 204);
            }
        });
        together(4, |client| {
            while !is_done.fetch_or(rolling.is_finished(), Ordering::Relaxed) {
                let reply = replicas[client % 2].infer_ones("m", &[1]).json(200);
                let version: f64 = reply["model_version"].as_str().unwrap().parse().unwrap();
                assert_eq!(reply["outputs"][0]["data"][0], version);
            }
        });
    });
    eventually("the last version is live", || replicas.iter().all(|replica| replica.factor("m") == 11.0));
}

#[test]
fn a_replica_serves_the_old_version_until_it_has_loaded_the_new_one() {
    let Some(database) = Database::postgres() else { return };
    let (server, replica) = (database.serve(), database.serve());
    replica.upload("m", times(1));

    // The replica hears of the upload at a time when it can load nothing.
    replica.signal(libc::SIGSTOP);
    server.upload("m", times(2));
    database.execute("ALTER TABLE plans RENAME TO hidden");
    replica.signal(libc::SIGCONT);
    eventually("it tries", || replica.log().contains("traffic cannot move yet"));
    assert_eq!(replica.get("/v1/models/m").json(200)["versions"], json!([1, 2]));
    assert_eq!([replica.factor("m"), replica.factor("m/versions/latest")], [1.0, 1.0]);

    server.delete("/v1/models/m/versions/1");
    eventually("the deleted version stops", || replica.infer_ones("m", &[1]).status == 503);

    database.execute("ALTER TABLE hidden RENAME TO plans");
    eventually("the new version is live", || replica.infer_ones("m", &[1]).status == 200);
    assert_eq!(replica.factor("m"), 2.0);
}

#[test]
fn a_replica_that_cannot_run_a_new_version_keeps_the_old_one_until_that_is_deleted() {
    let Some(database) = Database::postgres() else { return };
    let (server, small) = (database.serve(), database.serve_with(&["--memory-limit", "2MiB"]));
    small.upload("m", times(1));
    server.upload("m", Dense::new(1024, 1).onnx());
    eventually("it tries", || small.log().contains("traffic cannot move yet"));
    assert_eq!(small.factor("m"), 1.0);
    small.get("/v2/models/m/versions/2/ready").assert_refused(503, "unavailable", &["--memory-limit"]);

    server.delete("/v1/models/m/versions/1");
    eventually("the deleted version stops", || small.get("/v2/models/m/ready").status == 503);
}

#[test]
fn a_deleted_version_stops_answering_though_no_other_can() {
    let server = Server::start(&[]);
    server.upload("m", times(2));
    server.upload_with("m", times(3), json!({"ranks": 2}));
    assert_eq!(server.factor("m"), 2.0);
    assert_eq!(server.delete("/v1/models/m/versions/1").status, 204);
    for model in ["m", "m/versions/latest"] {
        server.infer_ones(model, &[1]).assert_refused(503, "unavailable", &["version 2"]);
    }
}

#[test]
fn only_versions_that_take_the_same_inputs_share_traffic() {
    let server = Server::start(&[]);
    server.upload("m", times(2));
    for (program, naming) in [
        (echo("INT64"), "INT64"),
        (times(2).replace(r#""x""#, r#""z""#), "absent"),
        (times(2).replace(r#"["n"]"#, "[3]"), "[3]"),
        (times(2).replace(r#"["n"]"#, r#"["n",2]"#), "[-1, 2]"),
    ] {
        let other = server.upload("m", program).to_string();
        server.put_traffic("m", json!({"1": 1, &other: 1})).assert_refused(409, "conflict", &["inputs", naming]);
    }
    assert_eq!(server.get("/v1/models/m").json(200)["weights"], json!({}));
    server.upload("m", times(3).replace(r#"["n"]"#, r#"["batch"]"#));
    server.put_traffic("m", json!({"1": 1, "2": 0, "6": 1})).json(200);
}

#[test]
fn a_replica_follows_a_restore_that_fills_the_tables_one_by_one() {
    let Some(database) = Database::postgres() else { return };
    let replica = database.serve();
    replica.upload("m", times(2));
    database.execute("CREATE TABLE backup AS SELECT * FROM versions");
    replica.upload("m", times(3));
    database.execute(
        "DELETE FROM versions; UPDATE catalog SET revision = 1; UPDATE models SET revision = 1, last_version = 1;
         UPDATE blobs SET leased_until = 9000000000000",
    );
    eventually("it reads the tables half filled", || replica.get("/v1/models/m").status == 404);
    database.execute("INSERT INTO versions SELECT * FROM backup");
    eventually("it reads them again", || replica.get("/v1/models/m").status == 200);
    assert_eq!(replica.factor("m"), 2.0);
}

#[test]
fn a_request_whose_version_is_deleted_before_it_loads_goes_to_the_next() {
    let database = Database::sqlite();
    let mut server = database.serve();
    server.upload("m", times(2));
    server.upload("m", times(3));
    // It cannot load the newest ahead of the request.
    database.execute("DELETE FROM plans; DELETE FROM blob_chunks WHERE blob_id = (SELECT MAX(id) FROM blobs)");
    server.restart();

    let body = json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}).to_string();
    let headers = format!("Content-Length: {}\r\nExpect: 100-continue\r\nConnection: close", body.len());
    let mut connection = server.begin_post("/v2/models/m/infer", &headers, b"");
    // The server asks for the body once it has drawn the version.
    connection.read_exact(&mut [0; 12]).unwrap();
    assert_eq!(server.delete("/v1/models/m/versions/2").status, 204);
    connection.write_all(body.as_bytes()).unwrap();
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("200 OK") && reply.contains(r#""model_version":"1""#), "{reply}");
}

#[test]
fn a_rollback_passes_over_a_version_that_cannot_run() {
    let server = Server::start(&[]);
    server.upload("m", times(2));
    server.upload_with("m", times(3), json!({"ranks": 2}));
    server.upload("m", times(4));
    assert_eq!(server.delete("/v1/models/m/versions/3").status, 204);
    assert_eq!(server.factor("m"), 2.0);
}

#[test]
fn a_rollback_takes_the_newest_that_can_run_and_not_one_that_happens_to_be_loaded() {
    let database = Database::sqlite();
    let mut server = database.serve();
    (2..5).for_each(|factor| _ = server.upload("m", times(factor)));
    server.restart();
    assert_eq!((server.factor("m/versions/1"), server.factor("m")), (2.0, 4.0));
    server.upload_with("m", times(5), json!({"ranks": 2}));
    assert_eq!(server.delete("/v1/models/m/versions/3").status, 204);
    assert_eq!(server.factor("m"), 3.0);
}

#[test]
fn a_rollback_passes_over_a_version_whose_plan_is_loaded_but_whose_ranks_cannot_run() {
    let database = Database::sqlite();
    let mut server = database.serve();
    server.upload("m", times(2));
    (3..5).for_each(|factor| _ = server.upload_with("m", times(factor), json!({"ranks": 2})));
    server.upload("m", times(5));
    server.restart();
    let request = json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]});
    assert_eq!(
        (server.post("/v2/models/m/versions/2/infer", &[], request.to_string()).status, server.factor("m")),
        (503, 5.0)
    );
    assert_eq!(server.delete("/v1/models/m/versions/4").status, 204);
    assert_eq!(server.factor("m"), 2.0);
}

#[test]
fn a_rollback_passes_over_a_version_that_turns_out_not_to_run() {
    let database = Database::sqlite();
    let mut server = database.serve();
    server.upload("m", times(2));
    server.upload_with("m", times(3), json!({"ranks": 2}));
    server.upload("m", times(4));
    // It forgets that the second cannot run.
    server.restart();
    assert_eq!(server.factor("m"), 4.0);
    assert_eq!(server.delete("/v1/models/m/versions/3").status, 204);
    assert_eq!(server.factor("m"), 2.0);
}
