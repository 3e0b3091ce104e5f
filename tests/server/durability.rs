//! Kills, replicas and outages.

use std::io::Read;

use serde_json::json;

use crate::harness::programs::{Dense, times};
use crate::harness::{Database, Form, Reply, Server, eventually, on_both_databases, together};

on_both_databases!(
    an_upload_heals_the_versions_whose_bytes_were_damaged,
    a_kill_loses_no_accepted_upload_and_shows_no_half_one,
    an_upload_that_breaks_off_stores_nothing
);

fn a_kill_loses_no_accepted_upload_and_shows_no_half_one(database: Database) {
    let mut server = database.serve();
    // Each table's first new row marks a later stage of the upload. The last kill comes after the reply.
    for (seed, stage) in [(1, Some("blobs")), (2, Some("blob_chunks")), (3, Some("versions")), (4, None)] {
        let (name, dense) = (format!("m{seed}"), Dense::new(2100, seed));
        let (path, program) = (format!("/v1/models/{name}/versions"), dense.onnx());
        let rows = || stage.map(|table| database.rows(table));
        let before = rows();
        let reply = std::thread::scope(|scope| {
            let upload = scope.spawn(|| server.try_call("POST", &path, &[], &program[..]));
            eventually("the upload gets that far", || rows() > before || upload.is_finished());
            server.signal(libc::SIGKILL);
            upload.join().unwrap()
        });
        let was_accepted = reply.is_ok_and(|reply| reply.status == 201);
        assert!(was_accepted || stage.is_some());

        server.restart();
        if was_accepted || server.get(&format!("/v1/models/{name}")).status == 200 {
            assert!(server.get(&format!("{path}/1/program")).body == program, "after a kill at {stage:?}");
        } else {
            assert_eq!(server.upload(&name, &program), 1);
        }
        dense.assert_served(&server, &name, 1);
    }
}

fn an_upload_that_breaks_off_stores_nothing(database: Database) {
    let server = database.serve();
    // What does arrive is a whole program, so only the missing length can show that it is cut short.
    let mut connection = server.begin_post("/v1/models/m/versions", "Content-Length: 99999", times(2).as_bytes());
    connection.shutdown(std::net::Shutdown::Write).unwrap();
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    assert!(!reply.contains("201"), "{reply}");
    assert_eq!(server.upload("m", times(3)), 1);
    assert_eq!(database.rows("blobs"), 1);
}

#[test]
fn replicas_start_together_and_follow_each_other() {
    let Some(database) = Database::postgres() else { return };
    let replicas = together(3, |_| database.serve());
    let [one, other, _] = &replicas[..] else { unreachable!() };
    one.upload("m", times(2));
    eventually("the upload spreads", || other.infer_ones("m", &[1]).status == 200);
    other.upload("m", times(3));
    eventually("the new version spreads", || replicas.iter().all(|replica| replica.factor("m") == 3.0));
    assert_eq!(replicas.iter().map(|replica| replica.plan_counts()[0]).sum::<f64>(), 2.0);

    let newcomer = database.serve();
    assert_eq!((newcomer.factor("m"), newcomer.plan_counts()), (3.0, [0.0, 1.0]));
    one.delete("/v1/models/m");
    eventually("the deletion spreads", || other.infer_ones("m", &[1]).status == 404);
}

#[test]
fn an_outage_stops_uploads_and_not_inference() {
    let Some(database) = Database::postgres() else { return };
    let server = database.serve();
    server.upload("m", times(2));
    database.set_reachable(false);
    server.post_program("m", times(3)).assert_refused(503, "unavailable", &["store"]);
    server.delete("/v1/models/m").assert_refused(503, "unavailable", &["store"]);
    assert_eq!(server.factor("m"), 2.0);
    assert_eq!(server.get("/v1/models/m").json(200)["versions"], json!([1]));
    assert_eq!(server.get("/v2/health/ready").status, 200);

    database.set_reachable(true);
    eventually("uploads work again", || server.post_program("m", times(3)).status == 201);
    assert_eq!(server.factor("m"), 3.0);
}

fn an_upload_heals_the_versions_whose_bytes_were_damaged(database: Database) {
    let mut server = database.serve();
    server.upload("old", times(2));
    database.execute("DELETE FROM plans; UPDATE blob_chunks SET data = substr(data, 2)");
    server.restart();
    server.infer_ones("old", &[1]).assert_refused(503, "unavailable", &["damaged"]);
    server.upload("new", times(2));
    assert_eq!(server.factor("old"), 2.0);
    assert_eq!(server.get("/v1/models/old/versions/1/program").text(), times(2));
}

#[test]
fn an_upload_that_the_store_refuses_half_way_leaves_nothing() {
    let database = Database::sqlite();
    let server = database.serve();
    database.execute(
        "CREATE TRIGGER full BEFORE INSERT ON blob_chunks WHEN NEW.start_byte > 10000000
         BEGIN SELECT RAISE(ROLLBACK, 'the disk is full'); END",
    );
    server.post_program("m", Dense::new(2100, 1).onnx()).assert_refused(503, "unavailable", &["full"]);
    eventually("it is collected", || database.rows("blobs") + database.rows("blob_chunks") == 0);
    eventually("its cached files are deleted", || server.weight_files().is_empty());
}

fn classify(server: &Server) -> Reply {
    let inputs = json!([{"name": "x", "datatype": "FP32", "shape": [2], "data": [0, 1]}]);
    server.infer("m", json!({"inputs": inputs, "outputs": [{"name": "y", "parameters": {"classification": 1}}]}))
}

#[test]
fn a_load_that_failed_is_tried_again_unasked_and_its_labels_outlive_the_database() {
    let Some(database) = Database::postgres() else { return };
    let labels = format!("{}\ndog\n", "cat".repeat(1 << 20));
    database.serve().post_form("m", Form::default().part("program", times(2)).file("labels.txt", &labels)).json(201);
    database.execute("ALTER TABLE plans RENAME TO hidden");
    let server = database.serve();
    eventually("it tries", || server.log().contains("could not load a model ahead"));
    database.execute("ALTER TABLE hidden RENAME TO plans");
    let is_charged = |bytes: usize| (labels.len()..2 * labels.len()).contains(&bytes);
    eventually("the labels are loaded", || is_charged(server.resident_bytes()));
    database.set_reachable(false);
    assert_eq!(classify(&server).json(200)["outputs"][0]["data"], json!(["2.000000:1:dog"]));
}

#[test]
fn stored_labels_that_are_not_text_stop_only_classification() {
    let database = Database::sqlite();
    let mut server = database.serve();
    server.post_form("m", Form::default().part("program", times(2)).file("names", b"caf\xe9\ndog")).json(201);
    // The first release took such a file under this name.
    database.execute("UPDATE version_files SET name = 'labels.txt'");
    server.restart();
    assert_eq!(server.factor("m"), 2.0);
    classify(&server).assert_refused(400, "invalid_request", &["labels.txt"]);
}
