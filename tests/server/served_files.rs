//! What `serve PATH` answers with, from start to start.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::SystemTime;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::programs::{Dense, times};
use crate::harness::{Database, Server, Shell, eventually, on_both_databases};

on_both_databases!(
    a_changed_file_takes_the_traffic_and_a_restart_changes_nothing,
    an_upgrade_brings_back_no_deleted_version,
);

/// `m.json`, in a folder of its own.
struct Program(TempDir);

impl Program {
    fn times(factor: usize) -> Self {
        let program = Self(tempfile::tempdir().unwrap());
        program.change_to(factor);
        program
    }

    fn path(&self) -> String {
        self.0.path().join("m.json").display().to_string()
    }

    fn change_to(&self, factor: usize) {
        std::fs::write(self.path(), times(factor)).unwrap();
        // The file system's own clock is coarser than the store's.
        File::open(self.path()).unwrap().set_modified(SystemTime::now()).unwrap();
    }
}

fn versions(server: &Server) -> Value {
    server.get("/v1/models/m").json(200)["versions"].take()
}

fn a_changed_file_takes_the_traffic_and_a_restart_changes_nothing(database: Database) {
    let program = Program::times(2);
    let mut server = database.serve_with(&[&program.path()]);
    for factor in [3, 2] {
        program.change_to(factor);
        server.restart();
        assert_eq!(server.factor("m"), factor as f64);
    }
    server.put_traffic("m", json!({"2": 1})).json(200);
    server.restart();
    assert_eq!((server.factor("m"), versions(&server)), (3.0, json!([1, 2, 3])));
    assert!(server.log().contains("a restart does not undo"));

    program.change_to(4);
    server.restart();
    assert_eq!(server.factor("m"), 4.0);
    assert_eq!(server.delete("/v1/models/m/versions/4").status, 204);
    server.restart();
    assert_eq!(versions(&server), json!([1, 2, 3]));
    assert_eq!(server.delete("/v1/models/m").status, 204);
    server.restart();
    assert_eq!(server.get("/v1/models/m").status, 404);
    eventually("the other models are served", || server.get("/v2/health/ready").status == 200);
}

#[test]
fn neither_tuning_nor_a_changed_file_shows_an_output_that_was_hidden() {
    let program = |op: &str| {
        let ops = json!([
            {"op": "Neg", "inputs": ["x"], "outputs": ["secret"]}, {"op": op, "inputs": ["x"], "outputs": ["y"]}
        ]);
        json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1]}], "ops": ops, "outputs": ["secret", "y"]})
    };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("m.json");
    fs::write(&file, program("Abs").to_string()).unwrap();
    let mut server = Server::start(&[file.to_str().unwrap()]);
    let shell = Shell::of(&server);
    shell.write("m.json", program("Abs").to_string());
    shell.succeeds(r#"push m.json --set outputs=["y"]"#);
    assert_eq!(shell.json("push m.json --set max_queue=5")["settings"]["outputs"], json!(["y"]));

    fs::write(&file, program("Sign").to_string()).unwrap();
    server.restart();
    let reply = server.infer_ones("m", &[1]).json(200);
    assert_eq!((&reply["model_version"], reply["outputs"].as_array().unwrap().len()), (&json!("4"), 1));
    assert!(server.log().contains("max_queue"), "{}", server.log());
}

#[test]
fn a_file_that_is_named_for_the_first_time_replaces_uploads() {
    let (mut server, program) = (Server::start(&[]), Program::times(2));
    server.upload("m", times(2));
    server.upload("m", times(3));
    server.restart_with(|command| _ = command.arg(program.path()));
    assert_eq!(server.factor("m"), 2.0);
}

/// Leaves the store as it was before the files were recorded.
fn downgrade(server: &mut Server, database: &Database) {
    server.kill();
    database.execute(
        "DROP TABLE revision_stamps; DROP TABLE served_files; DROP TABLE unrecorded_deletions;
         DELETE FROM _sqlx_migrations WHERE version = 2",
    );
    std::fs::remove_dir_all(server.data_dir.join("served")).unwrap();
}

fn an_upgrade_brings_back_no_deleted_version(database: Database) {
    let program = Program::times(2);
    let mut server = database.serve_with(&[&program.path()]);
    server.upload("m", times(3));
    downgrade(&mut server, &database);
    server.restart();
    assert_eq!(versions(&server), json!([1, 2]));

    server.delete("/v1/models/m/versions/1");
    downgrade(&mut server, &database);
    for _ in 0..2 {
        server.restart();
        assert_eq!(versions(&server), json!([2]));
    }

    downgrade(&mut server, &database);
    program.change_to(4);
    server.restart();
    assert_eq!(server.factor("m"), 4.0);

    server.delete("/v1/models/m");
    downgrade(&mut server, &database);
    server.restart();
    assert_eq!(server.get("/v1/models/m").status, 404);
}

#[test]
fn a_replica_that_restarts_with_the_old_file_does_not_undo_a_rolling_restart() {
    let Some(database) = Database::postgres() else { return };
    let programs = [2, 2].map(Program::times);
    let mut replicas = programs.each_ref().map(|program| database.serve_with(&[&program.path()]));
    for (factor, stored) in [(3, json!([1, 2])), (2, json!([1, 2, 3]))] {
        programs[0].change_to(factor);
        replicas.iter_mut().for_each(Server::restart);
        assert_eq!(replicas[1].factor("m"), factor as f64);
        programs[1].change_to(factor);
        replicas[1].restart();
        assert_eq!(versions(&replicas[1]), stored);
    }
}

#[test]
fn one_path_never_replaces_the_model_of_another() {
    let (program, database) = (Program::times(2), Database::sqlite());
    let mut first = database.serve_with(&[&program.path()]);
    let (shell, folder) = (Shell::of(&first), first.data_dir.display().to_string());
    let other = shell.write("m.json", times(3)).display().to_string();
    shell.write("a/m/2/model.onnx", times(3));
    shell.write("b/m/3/model.onnx", times(3));
    let refused = |paths: &str, naming: &str| {
        let outcome = shell.run(&format!("serve {paths} --listen 127.0.0.1:0 --data-dir {folder}"));
        assert!(outcome.status == Some(1) && outcome.err.contains(naming), "{paths}: {}", outcome.err);
    };
    for paths in ["n=m.json n=a/m/2/model.onnx", "m.json a", "a b", "a b/m"] {
        refused(paths, "both have a model named");
    }
    for path in ["m.json", "a"] {
        refused(path, "another server is running");
    }
    let second = database.serve_with(&[&program.path(), &format!("n={other}")]);
    assert_eq!((versions(&first), first.factor("m"), second.factor("n")), (json!([1]), 2.0, 3.0));

    first.kill();
    refused("m.json", "another server is running");
    drop(second);
    assert_eq!(database.serve_with(&[&other]).factor("m"), 3.0);
}

#[test]
fn the_server_is_ready_only_once_the_named_models_can_answer() {
    let (program, database) = (Program::times(2), Database::sqlite());
    let mut server = database.serve_with(&[&program.path()]);
    server.kill();
    database.execute("ALTER TABLE plans RENAME TO hidden");
    server.restart();
    eventually("it tries", || server.log().contains("not ready until"));
    server.get("/v2/health/ready").assert_refused(503, "unavailable", &["named at the start"]);
    assert_eq!(server.get("/v2/health/live").json(200), json!({"live": true, "ready": false}));

    database.execute("ALTER TABLE hidden RENAME TO plans");
    eventually("it is ready", || server.get("/v2/health/ready").status == 200);
    assert_eq!(server.plan_counts(), [0.0, 1.0]);
    server.post("/v2/repository/models/m/unload", &[], "{}").json(200);
    assert_eq!(server.get("/v2/health/ready").status, 200);
}

#[test]
fn external_data_follows_only_the_links_that_stay_with_the_model() {
    let (server, dense) = (Server::start(&[]), Dense::new(8, 1));
    let shell = Shell::of(&server);
    let link = |path: &str, target: &str| {
        let path = shell.folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(Path::new(target), path).unwrap();
    };
    let private = shell.write("private/w.bin", dense.weights());
    for (folder, path, target) in [
        ("file", "data/w.bin", "../../private/w.bin"),
        ("absolute", "data/w.bin", private.to_str().unwrap()),
        ("folder", "data", "../private"),
        ("models--a--b/snapshots/c", "data/w.bin", "../../../blobs/w.bin"),
    ] {
        shell.write(&format!("{folder}/m.onnx"), dense.onnx_beside("data/w.bin"));
        link(&format!("{folder}/{path}"), target);
        if folder.starts_with("models--") {
            link("models--a--b/blobs", "../private");
        }
        shell.fails(&format!("push {folder}/m.onnx"), "leads out of the model's folder");
        let outcome = shell.run(&format!("serve {folder}/m.onnx --listen 127.0.0.1:0 --data-dir data"));
        assert!(outcome.status == Some(1) && outcome.err.contains("leads out"), "{}", outcome.err);
    }

    for (name, content) in [("m.onnx", &dense.onnx_beside("w.bin")[..]), ("w.bin", dense.weights())] {
        shell.write(&format!("volume/..2026/{name}"), content);
        link(&format!("volume/{name}"), &format!("..data/{name}"));
        shell.write(&format!("models--a--c/blobs/{name}"), content);
        link(&format!("models--a--c/snapshots/c/onnx/{name}"), &format!("../../../blobs/{name}"));
    }
    link("volume/..data", "..2026");
    link("current", "volume");
    for (name, folder) in [("a", "volume"), ("b", "current"), ("c", "models--a--c/snapshots/c/onnx")] {
        shell.succeeds(&format!("push {name}={folder}/m.onnx"));
        dense.assert_served(&server, name, 1);
    }
}
