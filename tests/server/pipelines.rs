//! Programs that call stored models.

use std::fs;

use serde_json::{Value, json};

use crate::cluster::{answer, ask, sum};
use crate::harness::programs::{Dense, negate_and_pick, times};
use crate::harness::{Database, Form, Node, Server, await_nodes, eventually, on_both_databases};

const MIB: usize = 1 << 20;

on_both_databases!(pins_stay_until_an_upload_moves_them_and_guard_their_versions);

fn call(inputs: &[&str], outputs: &[&str], attributes: Value) -> Value {
    json!({"op": "Call", "domain": "millrace", "inputs": inputs, "outputs": outputs, "attributes": attributes})
}

fn from_x_to_y(shape: Value, ops: Vec<Value>) -> String {
    json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape}], "ops": ops, "outputs": ["y"]}).to_string()
}

/// Calls each of the models in turn. One may be `NAME:VERSION`.
fn chain_of(shape: Value, models: &[&str]) -> String {
    let name = |at: usize| {
        if at == 0 {
            "x".into()
        } else if at == models.len() {
            "y".into()
        } else {
            format!("h{at}")
        }
    };
    let link = |(at, model): (usize, &&str)| {
        let attributes = match model.split_once(':') {
            Some((model, version)) => json!({"model": model, "version": version.parse::<u64>().unwrap()}),
            None => json!({"model": model}),
        };
        call(&[&name(at)], &[&name(at + 1)], attributes)
    };
    from_x_to_y(shape, models.iter().enumerate().map(link).collect())
}

pub fn chain(models: &[&str]) -> String {
    chain_of(json!(["n"]), models)
}

fn pin(model: &str, version: u64) -> Value {
    json!({"model": model, "version": version})
}

fn pins_stay_until_an_upload_moves_them_and_guard_their_versions(database: Database) {
    let mut server = database.serve();
    server.upload("scale", times(2));
    server.upload("scale", times(3));
    let program = chain(&["scale", "scale:1", "scale"]);
    assert_eq!(server.post_program("p", &program).json(201)["calls"], json!([pin("scale", 1), pin("scale", 2)]));
    assert_eq!(server.post_program("p", &program).json(200)["version"], 1);
    // It sorts before all that it calls.
    server.upload("outer", chain(&["p", "scale:1"]));
    server.upload("scale", times(5));
    let settings = Form::default().part("from", "1").part("settings", r#"{"max_queue": 9}"#);
    assert_eq!(server.post_form("p", settings).json(201)["calls"][1], pin("scale", 2));
    assert_eq!(server.upload("p", &program), 3);

    database.execute("DELETE FROM plans");
    server.restart();
    assert_eq!(["p/versions/1", "p/versions/2", "p", "outer"].map(|it| server.factor(it)), [18.0, 18.0, 50.0, 36.0]);
    assert_eq!(server.get("/v1/models/scale/versions/1").json(200)["calls"], json!([]));

    server.delete("/v1/models/scale/versions/3").assert_refused(409, "conflict", &[r#"model "p" version 3"#]);
    server.delete("/v1/models/p").assert_refused(409, "conflict", &["outer"]);
    for path in ["p/versions/3", "scale/versions/3", "outer", "p", "scale"] {
        assert_eq!(server.delete(&format!("/v1/models/{path}")).status, 204, "{path}");
    }
    eventually("nothing is left", || database.rows("blobs") + database.rows("plans") + database.rows("calls") == 0);
}

#[test]
fn what_cannot_be_called_is_refused_by_name() {
    let server = Server::start(&[]);
    server.upload("scale", times(2));
    server.upload("outer", chain(&["scale"]));
    server.upload_with("stateful", times(2), json!({"state": [{"input": "x", "output": "y"}]}));
    server.upload_with("sharded", sum(), json!({"ranks": 2}));
    for (model, callee, naming) in [
        ("p", "absent", &["absent", "does not exist"][..]),
        ("p", "scale:7", &["scale", "version 7"]),
        ("p", "no name", &["not a model name"]),
        ("p", "p", &["cycle"]),
        ("scale", "outer", &["cycle", "outer"]),
        ("p", "stateful", &["stateful", "state"]),
        ("p", "sharded", &["sharded", "ranks"]),
    ] {
        server.post_program(model, chain(&[callee])).assert_refused(400, "invalid_program", naming);
    }
    let matrix = chain_of(json!([2, 2]), &["outer"]);
    server.post_program("p", matrix).assert_refused(400, "invalid_program", &["outer", "[2, 2]", "[n]"]);
    let nameless = from_x_to_y(json!([1]), vec![call(&["x"], &["y"], json!({}))]);
    server.post_program("p", nameless).assert_refused(400, "invalid_program", &["'model'"]);
    assert_eq!(server.get("/v1/models/p").status, 404);

    server.upload("level0", times(2));
    (0..16).for_each(|level| _ = server.upload(&format!("level{}", level + 1), chain(&[&format!("level{level}")])));
    server.post_program("p", chain(&["level16"])).assert_refused(400, "invalid_program", &["deeper", "16"]);
}

#[test]
fn a_callee_is_called_as_its_clients_see_it() {
    let server = Server::start(&[]);
    let reshape = json!({"x": {"from": [-1, 1, 2], "to": [-1, 2]}});
    server.upload_with("m", negate_and_pick(), json!({"outputs": ["picked"], "reshape_inputs": reshape}));
    let program = |attributes| {
        let inputs = json!([
            {"name": "x", "datatype": "FP32", "shape": ["n", 1, 2]},
            {"name": "at", "datatype": "INT64", "shape": []},
        ]);
        json!({"inputs": inputs, "ops": [call(&["x", "at"], &["y"], attributes)], "outputs": ["y"]}).to_string()
    };
    let hidden = program(json!({"model": "m", "outputs": ["negated"]}));
    server.post_program("p", hidden).assert_refused(400, "invalid_program", &["no output 'negated'"]);
    server.upload("p", program(json!({"model": "m"})));
    let pick = |at: i64| {
        let x = json!({"name": "x", "datatype": "FP32", "shape": [2, 1, 2], "data": [1, 2, 3, 4]});
        server.infer("p", json!({"inputs": [x, {"name": "at", "datatype": "INT64", "shape": [], "data": [at]}]}))
    };
    assert_eq!(answer(pick(1)), [3.0, 4.0]);
    pick(2).assert_refused(400, "execution_failed", &[r#"model "m" version 1"#, "y/pick"]);
}

#[test]
fn a_caller_is_whole_if_the_pooling_that_its_tokeniser_suggests_does_not_fit() {
    let (mut server, dense) = (Server::start(&[]), Dense::new(64, 1));
    server.upload("dense", dense.onnx());
    let program = chain_of(json!(["n", 64]), &["dense"]).replace(r#""y""#, r#""last_hidden_state""#);
    let form = Form::default().part("program", program).file("vocab.txt", "[UNK]\n[CLS]\n[SEP]\n");
    assert_eq!(server.post_form("p", form).json(201)["task"], Value::Null);
    dense.assert_served(&server, "p", 1);
    server.kill();
    server.weight_files().iter().for_each(|file| fs::remove_file(file).unwrap());
    server.restart();
    dense.assert_served(&server, "p", 1);
}

#[test]
fn a_key_needs_each_callee_and_learns_only_of_callers_that_it_may_use() {
    let server = Server::start(&["--admin-key", "any-admin-key-will-do"]);
    server.upload("theirs", times(2));
    server.upload("my-scale", times(3));
    server.upload("my-given", chain(&["theirs"]));
    server.upload("secret", chain(&["my-scale"]));
    let key = json!({"name": "mine", "role": "deploy", "models": ["my-*"]});
    let bearer = format!("Bearer {}", server.post("/v1/keys", &[], key.to_string()).json(201)["key"].as_str().unwrap());
    let send = |method, path, body: &str| server.call_as_stranger(method, path, &[("authorization", &bearer)], body);
    for callee in ["theirs", "absent"] {
        send("POST", "/v1/models/my-p/versions", &chain(&[callee])).assert_refused(403, "forbidden", &[callee]);
    }
    let form = String::from_utf8(Form::default().part("from", "1").finish()).unwrap();
    let headers = [("authorization", &*bearer), Form::CONTENT_TYPE];
    assert_eq!(server.call_as_stranger("POST", "/v1/models/my-given/versions", &headers, &form).status, 403);
    assert_eq!(send("POST", "/v1/models/my-p/versions", &chain(&["my-scale"])).status, 201);
    let refusal = send("DELETE", "/v1/models/my-scale", "");
    refusal.assert_refused(409, "conflict", &["my-p", "may not use"]);
    assert!(!refusal.text().contains("secret"));
}

#[test]
fn the_plan_says_which_models_each_step_is_from() {
    let server = Server::start(&[]);
    server.upload("dense", Dense::new(8, 1).onnx());
    let ops =
        vec![call(&["x"], &["h"], json!({"model": "dense"})), json!({"op": "Relu", "inputs": ["h"], "outputs": ["y"]})];
    server.upload("p", from_x_to_y(json!(["n", 8]), ops));
    for query in ["", "?target=cpu&order=memory"] {
        let steps = server.get(&format!("/v1/models/p/versions/1/plan{query}")).json(200)["steps"].take();
        assert_eq!(
            json!([steps[0]["nodes"], steps[0]["models"], steps[1]]),
            json!([["h/product", "y"], [pin("dense", 1), pin("p", 1)], null])
        );
    }
    assert_eq!(
        server.get("/v1/models/p/versions/1/plan?target=cuda").json(200)["steps"][0]["models"][0],
        pin("dense", 1)
    );
}

/// The files of packed weights that the server has mapped, by their sizes in whole MiB.
#[cfg(target_os = "linux")]
fn mapped_weights(server: &Server) -> Vec<usize> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap();
    let size = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some((usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?) / MIB)
    };
    let files = maps.lines().filter(|line| line.contains(".weights") || line.contains(".packing"));
    // The page of a file's checksum may be listed apart.
    files.filter_map(size).filter(|&size| size > 0).collect()
}

#[test]
fn weights_are_held_once_whoever_loads_them_first() {
    let (mut server, shape) = (Server::start(&[]), json!(["n", 512]));
    let [a, b] = [1, 2].map(|seed| Dense::new(512, seed));
    server.upload("a", a.onnx());
    server.upload("b", b.onnx());
    server.upload("once", chain_of(shape.clone(), &["a"]));
    server.upload("twice", chain_of(shape.clone(), &["a", "b", "a"]));
    server.upload("nested", chain_of(shape, &["b", "once"]));
    let answers = |server: &Server| ["twice", "nested"].map(|model| answer(server.infer_ones(model, &[1, 512])));
    let through = |models: &[&str]| {
        let input = |data| json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 512], "data": data}]});
        models.iter().fold(vec![1.0; 512], |data, model| answer(server.infer(model, input(data))))
    };
    let expected = [through(&["a", "b", "a"]), through(&["b", "a"])];
    for _ in 0..2 {
        assert_eq!(answers(&server), expected);
        ["once", "a"].iter().for_each(|model| a.assert_served(&server, model, 1));
        assert!(server.resident_bytes() < 5 * MIB / 2, "{}", server.resident_bytes());
        assert_eq!(server.weight_files().len(), 2);
        #[cfg(target_os = "linux")]
        assert_eq!(mapped_weights(&server), [1, 1]);
        server.kill();
        server.weight_files().iter().for_each(|file| fs::remove_file(file).unwrap());
        server.restart();
    }

    assert_eq!(answers(&server), expected);
    for model in ["a", "b"] {
        server.post(&format!("/v2/repository/models/{model}/unload"), &[], "").json(200);
    }
    assert_eq!(answers(&server), expected);
    for model in ["twice", "nested", "b"] {
        assert_eq!(server.delete(&format!("/v1/models/{model}")).status, 204);
    }
    a.assert_served(&server, "once", 1);
    eventually("only one file is left", || server.weight_files().len() == 1 && server.resident_bytes() < 3 * MIB / 2);
}

#[test]
fn pipelines_and_their_callees_evict_each_other() {
    let server = Server::start(&["--memory-limit", "2.5MiB"]);
    let models = [1, 2, 3].map(|seed| (seed, Dense::new(512, seed)));
    for (seed, dense) in &models {
        server.upload(&format!("m{seed}"), dense.onnx());
        server.upload(&format!("p{seed}"), chain_of(json!(["n", 512]), &[&format!("m{seed}")]));
    }
    for kind in ["p", "m", "p"] {
        models.iter().for_each(|(seed, dense)| dense.assert_served(&server, &format!("{kind}{seed}"), 1));
    }
    assert!(server.metric("evictions_total") >= Some(3.0));
    assert_eq!(server.plan_counts()[0], 6.0);
}

#[test]
fn served_files_are_stored_callees_first_and_follow_a_changed_callee() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, program: String| {
        let path = folder.path().join(format!("{name}.json"));
        fs::write(&path, program).unwrap();
        path.to_str().unwrap().to_owned()
    };
    let paths = [write("outer", chain(&["p"])), write("p", chain(&["scale", "scale"])), write("scale", times(2))];
    let mut server = Server::start(&paths.each_ref().map(String::as_str));
    let state = |server: &Server| (server.factor("outer"), server.get("/v1/models/p").json(200)["versions"].take());
    assert_eq!(state(&server), (4.0, json!([1])));
    // An upload moves no pin, and a restart does not do it later.
    server.upload("scale", times(7));
    server.restart();
    assert_eq!(state(&server), (4.0, json!([1])));
    write("scale", times(3));
    server.restart();
    assert_eq!(state(&server), (9.0, json!([1, 2])));
    server.upload("scale", times(7));
    server.restart();
    assert_eq!(state(&server), (9.0, json!([1, 2])));

    write("scale", chain(&["outer"]));
    let refusal = crate::harness::refusal(&paths.each_ref().map(String::as_str));
    assert!(refusal.contains("cycle: outer calls p calls scale calls outer"), "{refusal}");
}

#[test]
fn a_replica_follows_a_restore_that_brings_a_callee_s_files_last() {
    let Some(database) = Database::postgres() else { return };
    let (server, dense) = (database.serve(), Dense::new(8, 1));
    let form = Form::default().part("program", dense.onnx_beside("w.bin")).file("w.bin", dense.weights());
    server.post_form("dense", form).json(201);
    server.upload("p", chain_of(json!(["n", 8]), &["dense"]));
    drop(server);
    database.execute(
        "CREATE TABLE backup AS SELECT * FROM version_files; UPDATE blobs SET leased_until = 9000000000000;
         DELETE FROM version_files",
    );
    let replica = database.serve();
    assert_ne!(replica.infer_ones("p", &[1, 8]).status, 200);
    database.execute(
        "INSERT INTO version_files SELECT * FROM backup; UPDATE catalog SET revision = revision + 1;
         UPDATE models SET revision = (SELECT revision FROM catalog)",
    );
    eventually("it reads the tables again", || replica.infer_ones("p", &[1, 8]).status == 200);
    dense.assert_served(&replica, "p", 1);
}

#[test]
fn other_nodes_load_a_pipeline_as_replicas_and_as_ranks() {
    let Some(database) = Database::postgres() else { return };
    let [one, other] = Node::several(&database, &[], &[]);
    let (server, replica, dense) = (&one.server, &other.server, Dense::new(256, 1));
    await_nodes(server, 2);
    server.upload("scale", times(2));
    replica.upload("p", chain(&["scale", "scale"]));
    assert_eq!(server.factor("p"), 4.0);
    server.delete("/v1/models/scale").assert_refused(409, "conflict", &[r#""p""#]);

    server.upload_with("sum", sum(), json!({"ranks": 2}));
    server.upload_with("summed", chain(&["sum", "p", "sum"]), json!({"ranks": 2}));
    assert_eq!(answer(ask(replica, "summed", &[1.0])), [36.0]);
    server.upload_with("dense", dense.onnx(), json!({"ranks": 2}));
    server.upload_with("sharded", chain_of(json!(["n", 256]), &["dense"]), json!({"ranks": 2}));
    dense.assert_served(replica, "sharded", 2);
}
