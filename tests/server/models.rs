//! Uploading, reading and deleting.

use millrace_store::Digest;
use serde_json::json;

use crate::harness::programs::{Dense, times};
use crate::harness::{Database, Form, Server, eventually, on_both_databases, together};

on_both_databases!(
    versions_rise_and_are_never_reused,
    models_are_listed_in_pages,
    racing_uploads_get_a_version_each,
    external_data_is_part_of_a_version,
    deleting_frees_the_store_and_the_cache_but_spares_a_twin,
);

fn versions_rise_and_are_never_reused(database: Database) {
    let server = database.serve();
    let first = server.post_program("scale", times(2)).json(201);
    assert_eq!(first["digest"], Digest::of(times(2).as_bytes()).as_str());
    assert_eq!(first["size_bytes"], times(2).len());
    assert_eq!(first["inputs"], json!([{"name": "x", "datatype": "FP32", "shape": ["n"]}]));
    assert_eq!(server.post_program("scale", times(2)).json(200), first);
    assert_eq!(server.get("/v1/models/scale/versions/latest").json(200), first);

    assert_eq!(server.upload("scale", times(3)), 2);
    let model = server.get("/v1/models/scale").json(200);
    let expected = json!({
        "name": "scale", "versions": [1, 2], "weights": {},
        "id": "scale", "object": "model", "created": model["created"].as_u64().unwrap(), "owned_by": "millrace",
    });
    assert_eq!(model, expected);
    assert_eq!([server.factor("scale"), server.factor("scale/versions/1")], [3.0, 2.0]);
    assert_eq!(server.get("/v1/models/scale/versions/1/program").text(), times(2));

    assert_eq!(server.delete("/v1/models/scale/versions/latest").status, 204);
    assert_eq!(server.factor("scale"), 2.0);
    server.delete("/v1/models/scale/versions/2").assert_refused(404, "not_found", &["scale", "2"]);
    assert_eq!(server.delete("/v1/models/scale").status, 204);
    server.delete("/v1/models/scale").assert_refused(404, "not_found", &["scale"]);
    server.infer_ones("scale", &[1]).assert_refused(404, "not_found", &["scale"]);
    assert_eq!(server.upload("scale", times(4)), 3);
}

fn models_are_listed_in_pages(database: Database) {
    let server = database.serve();
    for name in ["b", "a.1", "Z", "a-2", "gone"] {
        server.upload(name, times(2));
    }
    server.delete("/v1/models/gone");
    let page = |query: &str| {
        let page = server.get(&format!("/v1/models?{query}")).json(200);
        let names: Vec<_> = page["models"].as_array().unwrap().iter().map(|model| &model["name"]).collect();
        json!([names, page["next"]])
    };
    assert_eq!(page(""), json!([["Z", "a-2", "a.1", "b"], null]));
    assert_eq!(page("limit=2"), json!([["Z", "a-2"], "a-2"]));
    assert_eq!(page("limit=2&after=a-2"), json!([["a.1", "b"], null]));
}

fn racing_uploads_get_a_version_each(database: Database) {
    let server = database.serve();
    let mut versions = together(8, |factor| server.upload("race", times(factor)));
    for (factor, version) in versions.iter().enumerate() {
        assert_eq!(server.factor(&format!("race/versions/{version}")), factor as f64);
    }
    versions.sort();
    assert_eq!(versions, [1, 2, 3, 4, 5, 6, 7, 8]);

    let mut statuses = together(4, |_| server.post_program("same", times(2)).status);
    statuses.sort();
    assert_eq!(statuses, [200, 200, 200, 201]);
}

fn external_data_is_part_of_a_version(database: Database) {
    let (server, first, retrained) = (database.serve(), Dense::new(600, 1), Dense::new(600, 2));
    let program = first.onnx_beside("data/w é.bin");
    for dense in [&first, &retrained] {
        let form = Form::default().file("data/w é.bin", dense.weights()).part("program", &program);
        let file =
            json!({"name": "data/w é.bin", "digest": Digest::of(dense.weights()).as_str(), "size_bytes": 1_440_000});
        assert_eq!(server.post_form("outside", form).json(201)["files"], json!([file]));
        dense.assert_served(&server, "outside", 2);
    }
    assert!(server.get("/v1/models/outside/versions/1/files/data%2Fw%20%C3%A9.bin").body == first.weights());
    server.get("/v1/models/outside/versions/1/files/other").assert_refused(404, "not_found", &["other"]);

    let again = Form::default().part("from", "1").part("settings", r#"{"order": "memory"}"#);
    let version = server.post_form("outside", again.clone()).json(201);
    assert_eq!([&version["version"], &version["settings"]["order"]], [&json!(3), &json!("memory")]);
    assert_eq!(server.post_form("outside", again).json(200), version);
    first.assert_served(&server, "outside", 1);

    let more = Form::default().part("from", "1").file("notes.txt", "kept beside the weights");
    let files = server.post_form("outside", more).json(201)["files"].take();
    assert_eq!([&files[0]["name"], &files[1]["name"]], ["data/w é.bin", "notes.txt"]);
    first.assert_served(&server, "outside", 1);
}

fn deleting_frees_the_store_and_the_cache_but_spares_a_twin(database: Database) {
    let (mut server, dense) = (database.serve(), Dense::new(64, 1));
    server.upload("gone", dense.onnx());
    server.upload("kept", dense.onnx());
    server.upload("other", Dense::new(64, 2).onnx());
    assert_eq!((database.rows("blobs"), server.weight_files().len()), (2, 2));

    server.delete("/v1/models/gone");
    server.delete("/v1/models/other");
    eventually("the unused blob and plan are collected", || [database.rows("blobs"), database.rows("plans")] == [1, 1]);
    assert_eq!(server.weight_files().len(), 1);
    server.restart();
    dense.assert_served(&server, "kept", 1);
    assert!(server.get("/v1/models/kept/versions/1/program").body == dense.onnx());

    server.delete("/v1/models/kept");
    eventually("the weights are unmapped", || server.resident_bytes() == 0);
    assert_eq!(server.weight_files().len(), 0);
}

#[test]
fn a_program_is_known_by_its_content_and_may_arrive_in_chunks() {
    let (server, dense) = (Server::start(&[]), Dense::new(700, 1));
    let (program, mislabelled) = (dense.onnx(), [("content-type", "application/json")]);
    let chunked = ureq::SendBody::from_owned_reader(std::io::Cursor::new(program));
    server.try_call("POST", "/v1/models/dense/versions", &mislabelled, chunked).unwrap().json(201);
    dense.assert_served(&server, "dense", 3);
}
