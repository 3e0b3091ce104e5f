//! Plans and packed weights are made once, reused, and never trusted when damaged.

use std::fs;

use serde_json::json;

use crate::harness::programs::Dense;
use crate::harness::{Database, Form, Server, eventually, on_both_databases, together};

on_both_databases!(
    one_plan_serves_every_shape_and_a_restart_never_reads_the_program,
    a_damaged_or_stale_plan_is_compiled_again_and_replaced,
    a_damaged_weights_file_is_packed_again,
    packed_weights_go_with_their_last_version_though_it_is_not_loaded,
);

fn one_plan_serves_every_shape_and_a_restart_never_reads_the_program(database: Database) {
    let (mut server, dense) = (database.serve(), Dense::new(64, 1));
    assert_eq!(server.plan_counts(), [0.0, 0.0]);
    together(4, |twin| server.upload(&format!("m{twin}"), dense.onnx()));
    together(12, |rows| dense.assert_served(&server, "m0", rows));
    assert_eq!(server.plan_counts(), [1.0, 0.0]);

    server.kill();
    database.execute("DELETE FROM blob_chunks");
    server.restart();
    together(12, |index| dense.assert_served(&server, &format!("m{}", index % 4), 7));
    assert_eq!(server.plan_counts(), [0.0, 1.0]);
}

fn a_damaged_or_stale_plan_is_compiled_again_and_replaced(database: Database) {
    let (mut server, dense) = (database.serve(), Dense::new(64, 1));
    server.upload("m", dense.onnx());
    for damage in [
        "UPDATE plans SET data = substr(data, 1, length(data) - 1)",
        "UPDATE plans SET cache_key = 'the key of another build', compiler_build = 'another'",
    ] {
        server.kill();
        database.execute(damage);
        for counts in [[1.0, 0.0], [0.0, 1.0]] {
            server.restart();
            together(4, |_| dense.assert_served(&server, "m", 2));
            assert_eq!(server.plan_counts(), counts, "{damage}");
        }
    }
}

fn a_damaged_weights_file_is_packed_again(database: Database) {
    let (mut server, dense) = (database.serve(), Dense::new(128, 1));
    server.upload("m", dense.onnx());
    let [file] = &server.weight_files()[..] else { panic!("one model has one file") };
    let sound = fs::read(file).unwrap();
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 0x40;
    for damaged in [&flipped[..], &sound[..4096]] {
        server.kill();
        fs::write(file, damaged).unwrap();
        server.restart();
        dense.assert_served(&server, "m", 2);
        assert!(fs::read(file).unwrap() == sound);
        assert_eq!(server.plan_counts(), [0.0, 1.0]);
    }
}

fn packed_weights_go_with_their_last_version_though_it_is_not_loaded(database: Database) {
    let mut server = database.serve();
    for (model, seed) in [("m", 1), ("m", 2), ("m", 3), ("m", 4), ("twin", 1), ("twin", 5)] {
        server.upload(model, Dense::new(64, seed).onnx());
    }
    let settings = r#"{"state": [{"input": "absent", "output": "y"}]}"#;
    let refused = Form::default().part("program", Dense::new(64, 6).onnx()).part("settings", settings);
    assert_eq!((server.post_form("m", refused).status, server.weight_files().len()), (400, 5));

    server.restart();
    for (path, left) in [("/v1/models/m/versions/2", 4), ("/v1/models/m", 2)] {
        assert_eq!(server.delete(path).status, 204);
        eventually("the weights are deleted", || server.weight_files().len() == left);
    }

    // As when another replica deletes the model while this one is down.
    server.kill();
    database.execute("DELETE FROM versions");
    server.restart();
    eventually("the rest are deleted", || server.weight_files().is_empty());
}

#[test]
fn only_settings_that_affect_compiling_make_a_new_plan_and_all_share_the_weights() {
    let (server, dense) = (Server::start(&[]), Dense::new(64, 1));
    server.upload("m", dense.onnx());
    server.upload_with("m", dense.onnx(), json!({"max_queue": 5}));
    assert_eq!(server.plan_counts(), [1.0, 0.0]);
    server.upload_with("m", dense.onnx(), json!({"order": "memory"}));
    assert_eq!(server.plan_counts(), [2.0, 0.0]);
    assert_eq!(server.weight_files().len(), 1);
    assert_eq!(server.resident_bytes() / dense.weights().len(), 1);
}

#[test]
fn models_are_served_when_the_cache_is_full() {
    let mut server = Server::start(&["--cache-limit", "600KiB"]);
    let models = [1, 2, 3, 4].map(|seed| (format!("m{seed}"), Dense::new(256, seed)));
    for (name, dense) in &models {
        server.upload(name, dense.onnx());
    }
    server.restart();
    for (name, dense) in &models {
        dense.assert_served(&server, name, 1);
    }
    let used: u64 = server.weight_files().iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!((512 << 10..=600 << 10).contains(&used), "{used}");
}

#[test]
fn a_model_that_this_server_cannot_load_is_not_ready_and_spares_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let (large, small) = (Dense::new(1024, 1), Dense::new(16, 1));
    let roomy = Server::start_in(Some(folder.path()), &[]);
    roomy.upload("large", large.onnx());
    roomy.upload("small", small.onnx());

    let cramped = Server::start_in(Some(folder.path()), &["--memory-limit", "2MiB"]);
    cramped.infer_ones("large", &[1, 1024]).assert_refused(503, "unavailable", &["large", "--memory-limit"]);
    cramped.get("/v2/models/large/ready").assert_refused(503, "unavailable", &["--memory-limit"]);
    assert_eq!(cramped.get("/v2/health/ready").json(200)["ready"], true);
    small.assert_served(&cramped, "small", 1);
}

/// A program of many steps and no weights.
fn long_program(steps: usize) -> Vec<u8> {
    let op = |at: usize| {
        let op = if at.is_multiple_of(2) { "Softmax" } else { "LogSoftmax" };
        json!({"op": op, "inputs": [format!("v{at}")], "outputs": [format!("v{}", at + 1)]})
    };
    let (inputs, ops) = (json!([{"name": "v0", "datatype": "FP32", "shape": ["n"]}]), (0..steps).map(op));
    json!({"inputs": inputs, "ops": ops.collect::<Vec<_>>(), "outputs": [format!("v{steps}")]}).to_string().into()
}

#[test]
fn an_idle_plan_is_evicted_and_read_back_with_no_need_of_the_store() {
    let database = Database::sqlite();
    let server = database.serve_with(&["--memory-limit", "2MiB"]);
    for model in 0..6 {
        server.upload(&format!("m{model}"), long_program(1001 + 2 * model));
    }
    assert!(server.metric("evictions_total") >= Some(1.0));
    database.execute("DELETE FROM plans");
    database.execute("DELETE FROM blob_chunks");
    let request = json!({"inputs": [{"name": "v0", "datatype": "FP32", "shape": [2], "data": [3, 3]}]});
    for model in 0..6 {
        let reply = server.infer(&format!("m{model}"), request.clone());
        assert_eq!(reply.json(200)["outputs"][0]["data"], json!([0.5, 0.5]));
    }
    assert_eq!(server.plan_counts(), [6.0, 0.0]);

    let plan_files = || fs::read_dir(server.data_dir.join("cache.plans")).unwrap().count();
    assert_eq!((plan_files(), server.delete("/v1/models/m0").status, plan_files()), (6, 204, 5));
    server.post_program("vast", long_program(20_000)).assert_refused(
        413,
        "too_large",
        &["needs at least", "--memory-limit"],
    );
}

#[test]
fn uploads_and_loads_work_after_the_cache_folder_is_deleted() {
    let (mut server, dense) = (Server::start(&[]), Dense::new(64, 1));
    server.upload("m", dense.onnx());
    server.upload("m", Dense::new(64, 2).onnx());
    server.restart();
    // The newest version may still be loading into it.
    let delete = || eventually("it is deleted", || fs::remove_dir_all(server.data_dir.join("cache")).is_ok());
    delete();
    dense.assert_served(&server, "m/versions/1", 2);
    delete();
    server.upload("new", Dense::new(64, 3).onnx());
    Dense::new(64, 3).assert_served(&server, "new", 2);
    assert!(!server.weight_files().is_empty());
}
