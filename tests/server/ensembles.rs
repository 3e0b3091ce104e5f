//! Triton's ensembles, served, pushed and loaded.

use std::fs;

use serde_json::{Value, json};

use crate::harness::programs::times;
use crate::harness::{Database, Reply, Server, Shell, on_both_databases, refusal};

/// Each map is written `key=value key=value`.
fn step(model: &str, version: i64, inputs: &str, outputs: &str) -> String {
    let map = |side: &str, pairs: &str| {
        let entries = pairs.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        String::from_iter(entries.map(|(key, value)| format!("{side} {{ key: '{key}' value: '{value}' }} ")))
    };
    let maps = map("input_map", inputs) + &map("output_map", outputs);
    format!("step {{ model_name: '{model}' model_version: {version} {maps} }}")
}

fn tensor(side: &str, name: &str, rest: &str) -> String {
    format!("{side} {{ name: '{name}' data_type: TYPE_FP32 {rest} }} ")
}

fn ensemble(head: &str, steps: &[String]) -> String {
    format!("platform: 'ensemble' {head} ensemble_scheduling {{ {} }}", steps.join(" "))
}

/// From the vector `x` to the vector `y`, as [`times`] is.
fn like_times(steps: &[String]) -> String {
    ensemble(&(tensor("input", "x", "dims: -1") + &tensor("output", "y", "dims: -1")), steps)
}

fn calling(model: &str, version: i64) -> String {
    like_times(&[step(model, version, "x=x", "y=y")])
}

/// `sum = a + b` and `difference = a - b`.
fn add_and_subtract(shape: Value) -> String {
    let op = |op: &str, result: &str| json!({"op": op, "inputs": ["a", "b"], "outputs": [result]});
    json!({
        "inputs": (["a", "b"].map(|name| json!({"name": name, "datatype": "FP32", "shape": shape}))),
        "ops": [op("Add", "sum"), op("Sub", "difference")],
        "outputs": ["sum", "difference"],
    })
    .to_string()
}

fn negate(shape: Value) -> String {
    let ops = [json!({"op": "Neg", "inputs": ["x"], "outputs": ["y"]})];
    json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape}], "ops": ops, "outputs": ["y"]}).to_string()
}

/// A repository, and the means to apply it.
struct Repository {
    server: Server,
    shell: Shell,
    is_pushed: bool,
}

impl Repository {
    fn on(server: Server, is_pushed: bool) -> Self {
        Self { shell: Shell::of(&server), server, is_pushed }
    }

    fn both_ways() -> impl Iterator<Item = Self> {
        [false, true].into_iter().map(|is_pushed| Self::on(Server::start(&[]), is_pushed))
    }

    fn program(&self, folder: &str, program: String) {
        self.shell.write(&format!("repo/{folder}/model.onnx"), program);
    }

    fn config(&self, model: &str, config: impl AsRef<str>) {
        self.shell.write(&format!("repo/{model}/config.pbtxt"), config.as_ref());
    }

    fn remove(&self, folder: &str) {
        fs::remove_dir_all(self.shell.folder.path().join("repo").join(folder)).unwrap();
    }

    /// Gives the warnings.
    fn apply(&mut self) -> String {
        if self.is_pushed {
            return self.shell.succeeds("push repo").err;
        }
        self.server.restart_with(|command| {
            if command.get_args().all(|argument| argument != "repo") {
                self.shell.prepare(command.arg("repo"));
            }
        });
        self.shell.variables = Shell::of(&self.server).variables;
        self.server.log()
    }

    fn versions(&self, model: &str) -> Value {
        self.server.get(&format!("/v1/models/{model}")).json(200)["versions"].clone()
    }

    /// The first output's shape and data.
    fn answer(&self, model: &str, shape: &[usize]) -> Value {
        let output = &self.server.infer_ones(model, shape).json(200)["outputs"][0];
        json!([output["shape"], output["data"]])
    }
}

fn load(server: &Server, model: &str, config: Option<&Value>) -> Reply {
    let body = config.map(|config| json!({"parameters": {"config": config.to_string()}}).to_string());
    server.post(&format!("/v2/repository/models/{model}/load"), &[], body.unwrap_or_default())
}

fn calling_as_json(model: &str) -> Value {
    let tensor = |name| json!([{"name": name, "dataType": "TYPE_FP32", "dims": ["-1"]}]);
    let step = json!({"modelName": model, "modelVersion": "-1", "inputMap": {"x": "x"}, "outputMap": {"y": "y"}});
    json!({"platform": "ensemble", "input": tensor("x"), "output": tensor("y"), "ensembleScheduling": {"step": [step]}})
}

#[test]
fn steps_run_by_their_tensors_and_ensembles_nest() {
    for mut repository in Repository::both_ways() {
        repository.program("scale/3", times(3));
        repository.program("scale/10", times(10));
        repository.program("pair/1", add_and_subtract(json!(["n"])));
        let steps = [
            step("pair", -1, "a=tenfold b=scale", "difference=y"),
            step("scale", 3, "x=doubled", "y=scale"),
            step("scale", -1, "x=doubled", "y=tenfold"),
            step("pair", 1, "a=nowhere a=x b=x", "sum=doubled difference=unread"),
        ];
        repository.config("b-inner", like_times(&steps));
        repository
            .config("a-outer", like_times(&[step("b-inner", 1, "x=h", "y=y"), step("b-inner", -1, "x=x", "y=h")]));
        for folder in ["2", "5"] {
            repository.shell.write(&format!("repo/a-outer/{folder}/.gitkeep"), "");
        }
        assert!(!repository.apply().contains("skipped"));
        let server = &repository.server;
        assert_eq!(
            ["b-inner", "a-outer", "a-outer/versions/2"].map(|model| server.factor(model)),
            [14.0, 196.0, 196.0]
        );
        let calls =
            [("pair", 1), ("scale", 3), ("scale", 10)].map(|(model, it)| json!({"model": model, "version": it}));
        assert_eq!(server.get("/v1/models/b-inner/versions/1").json(200)["calls"], json!(calls));

        repository.apply();
        assert_eq!(["b-inner", "a-outer"].map(|model| repository.versions(model)), [json!([1]), json!([2, 5])]);
    }
}

#[test]
fn shapes_meet_as_they_do_in_triton() {
    let mut repository = Repository::on(Server::start(&[]), true);
    repository.program("rows/1", negate(json!(["n", 2])));
    repository.program("one/1", negate(json!([2])));
    repository.program("scalars/1", negate(json!(["n"])));
    repository.program("square/1", negate(json!(["n", 2, 2])));
    let flat = "dims: 4 reshape { shape: [2, 2] }";
    repository
        .config("square", format!("max_batch_size: 8 {}{}", tensor("input", "x", flat), tensor("output", "y", flat)));
    // A name, its member, its batch size, its tensors' dims, and a request's shape.
    let cases = [
        ("batched", "rows", 8, "dims: 2", &[3, 2][..]),
        ("varying", "rows", 8, "dims: -1", &[3, 2]),
        ("spelt-out", "rows", 0, "dims: [-1, 2]", &[3, 2]),
        ("unbatched", "rows", 0, "dims: 2", &[2]),
        ("batch-of-one", "one", 8, "dims: 2", &[1, 2]),
        ("ones", "scalars", 8, "dims: 1", &[3, 1]),
        ("no-ones", "scalars", 8, "dims: 1 reshape { shape: [] }", &[3, 1]),
        ("member-reshapes", "square", 8, "dims: 4", &[3, 4]),
        ("both-reshape", "square", 8, "dims: [1, 4] reshape { shape: 4 }", &[3, 1, 4]),
    ];
    for (name, member, batch, dims, _) in cases {
        let head = format!("max_batch_size: {batch} {}{}", tensor("input", "x", dims), tensor("output", "y", dims));
        repository.config(name, ensemble(&head, &[step(member, -1, "x=x", "y=y")]));
    }
    repository.apply();
    for (name, .., shape) in cases {
        assert_eq!(repository.answer(name, shape), json!([shape, vec![-1.0; shape.iter().product()]]), "{name}");
    }
    for (name, shape) in [("batched", &[3, 4]), ("varying", &[3, 4]), ("batch-of-one", &[3, 2])] {
        assert_eq!(repository.server.infer_ones(name, shape).status, 400, "{name}");
    }
}

#[test]
fn an_output_has_its_own_labels_or_else_its_members() {
    for mut repository in Repository::both_ways() {
        repository.program("scale/1", times(1));
        repository.config("scale", tensor("output", "y", "dims: -1 label_filename: 'labels.txt'"));
        repository.shell.write("repo/scale/labels.txt", "cat\ndog\n");
        repository.config("inherits", calling("scale", -1));
        repository.config("nested", calling("inherits", -1));
        let head = tensor("input", "x", "dims: -1") + &tensor("output", "y", "dims: -1 label_filename: 'labels.txt'");
        repository.config("own", ensemble(&head, &[step("scale", -1, "x=x", "y=y")]));
        repository.shell.write("repo/own/labels.txt", "Katze\nHund\n");
        repository.apply();
        for (model, label) in [("inherits", "dog"), ("nested", "dog"), ("own", "Hund")] {
            // What the server says of it, sent back, changes nothing.
            let config = repository.server.get(&format!("/v2/models/{model}/config")).json(200);
            load(&repository.server, model, Some(&config)).json(200);
            assert_eq!(repository.versions(model), json!([1]));
            let request = json!({
                "inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}],
                "outputs": [{"name": "y", "parameters": {"classification": 1}}],
            });
            let reply = repository.server.infer(model, request).json(200);
            assert!(reply["outputs"][0]["data"][0].as_str().unwrap().ends_with(&format!(":1:{label}")), "{reply}");
        }
    }
}

#[test]
fn an_optional_input_is_needed_only_by_the_outputs_that_read_it() {
    let mut repository = Repository::on(Server::start(&[]), true);
    repository.program("scale/1", times(2));
    let inputs = tensor("input", "x", "dims: -1") + &tensor("input", "more", "dims: -1 optional: true");
    let outputs = tensor("output", "y", "dims: -1") + &tensor("output", "z", "dims: -1");
    let steps = [step("scale", -1, "x=x", "y=y"), step("scale", -1, "x=more", "y=z")];
    repository.config("e", ensemble(&(inputs + &outputs), &steps));
    repository.apply();
    let x = json!({"name": "x", "datatype": "FP32", "shape": [1], "data": [1]});
    let reply = repository.server.infer("e", json!({"inputs": [x], "outputs": [{"name": "y"}]}));
    assert_eq!(reply.json(200)["outputs"][0]["data"], json!([2.0]));
    repository.server.infer_ones("e", &[1]).assert_refused(400, "invalid_request", &["more"]);
}

fn pins_follow_the_members_folders(mut repository: Repository) {
    repository.program("scale/1", times(2));
    repository.config("newest", calling("scale", -1));
    repository.config("first", calling("scale", 1));
    repository.config("around", calling("newest", -1));
    repository.apply();
    let factors =
        |it: &Repository| ["newest", "first", "around", "newest/versions/1"].map(|model| it.server.factor(model));

    repository.program("scale/2", times(5));
    assert!(repository.apply().contains("is now version 2"));
    assert_eq!(factors(&repository), [5.0, 2.0, 5.0, 2.0]);
    // Its second folder comes after its second version.
    repository.shell.write("repo/newest/2/.gitkeep", "");
    repository.apply();
    assert_eq!([repository.versions("newest"), repository.versions("first")], [json!([1, 2]), json!([1])]);

    repository.remove("scale/2");
    repository.apply();
    assert_eq!(factors(&repository), [2.0; 4]);
    repository.config("newest", like_times(&[step("scale", -1, "x=x", "y=h"), step("scale", -1, "x=h", "y=y")]));
    repository.apply();
    assert_eq!(factors(&repository), [4.0, 2.0, 4.0, 2.0]);
    assert_eq!(repository.versions("newest"), json!([1, 2, 3, 4]));
}

fn pins_follow_a_restart(database: Database) {
    pins_follow_the_members_folders(Repository::on(database.serve(), false));
}
on_both_databases!(pins_follow_a_restart);

#[test]
fn pins_follow_a_push() {
    pins_follow_the_members_folders(Repository::on(Server::start(&[]), true));
}

#[test]
fn a_restart_undoes_nothing_and_leaves_out_an_ensemble_that_is_gone() {
    let mut repository = Repository::on(Server::start(&[]), false);
    repository.program("scale/1", times(2));
    repository.server.upload("returns", times(7));
    ["replaced", "deleted", "returns", "gone"].iter().for_each(|name| repository.config(name, calling("scale", -1)));
    repository.apply();
    assert_eq!(repository.server.factor("returns"), 2.0);

    repository.server.upload("replaced", times(9));
    assert_eq!(repository.server.delete("/v1/models/deleted").status, 204);
    ["returns", "gone"].iter().for_each(|name| repository.remove(name));
    assert!(repository.apply().contains("was deleted, and a restart does not undo that"));
    assert_eq!(["replaced", "returns"].map(|model| repository.server.factor(model)), [9.0, 7.0]);
    assert_eq!(["deleted", "gone"].map(|model| repository.server.infer_ones(model, &[1]).status), [404; 2]);

    repository.config("returns", calling("scale", -1));
    repository.apply();
    assert_eq!(repository.server.factor("returns"), 2.0);
}

#[test]
fn an_ensemble_is_skipped_with_its_member_until_a_model_stands_in_for_that() {
    for mut repository in Repository::both_ways() {
        repository.program("scale/1", times(2));
        repository.program("sum/1", times(1));
        repository.config("sum", "sequence_batching { state { input_name: 'x' output_name: 'y' dims: -1 } }");
        repository.config("script", "backend: 'python'");
        repository.shell.write("repo/script/1/model.py", "");
        repository.config("e", calling("script", -1));
        repository.config("around", calling("e", -1));
        repository.config("stateful", calling("sum", -1));
        let said = repository.apply().replace('\\', "");
        for words in [r#""script" has the back end "python""#, r#"member "e" is not served"#, r#""sum" has state"#] {
            assert!(said.contains(words), "{said}");
        }
        assert_eq!(["scale", "e"].map(|model| repository.server.infer_ones(model, &[1]).status), [200, 404]);
        repository.shell.fails("push repo/e", r#"ensemble "e": its member "script" has the back end "python""#);

        repository.server.upload("script", times(3));
        repository.apply();
        assert_eq!(repository.server.factor("around"), 3.0);
    }
}

#[test]
fn a_member_may_be_at_another_path_and_a_program_may_call_an_ensemble() {
    let mut server = Server::start(&[]);
    let shell = Shell::of(&server);
    shell.write("e/config.pbtxt", calling("scale", -1));
    let mut caller: Value = serde_json::from_str(&negate(json!(["n"]))).unwrap();
    caller["ops"][0] =
        json!({"op": "Call", "domain": "millrace", "inputs": ["x"], "outputs": ["y"], "attributes": {"model": "e"}});
    shell.write("caller.json", caller.to_string());
    shell.write("scale.json", times(6));
    server.restart_with(|command| shell.prepare(command.args(["caller.json", "e", "scale.json"])));
    assert_eq!(server.factor("caller"), 6.0);
    shell.write("next.json", times(8));
    fs::rename(shell.folder.path().join("next.json"), shell.folder.path().join("scale.json")).unwrap();
    server.restart_with(|_| ());
    assert_eq!(server.factor("caller"), 8.0);

    for mut repository in Repository::both_ways() {
        repository.config("a", calling("b", -1));
        repository.program("b/1", caller.to_string());
        repository.config("e", calling("scale", -1));
        repository.program("scale/1", times(6));
        repository.apply();
        assert_eq!(repository.server.factor("a"), 6.0);
    }
}

#[test]
fn a_fault_is_refused_by_name() {
    let repository = Repository::on(Server::start(&[]), true);
    repository.server.upload("scale", times(2));
    repository.server.upload("pair", add_and_subtract(json!(["n"])));
    repository.server.upload("cube", negate(json!([2, 2, 2])));
    let scale = |inputs, outputs| step("scale", -1, inputs, outputs);
    let with = |more: &str| calling("scale", -1) + more;
    let cases = [
        (calling("absent", -1), r#"member "absent" is not served"#),
        (calling("scale", 2), r#"member "scale" version 2 is not served"#),
        (calling("scale", -2), "model_version cannot be -2"),
        (calling("../scale", -1), "is not a model name"),
        (calling("e", -1), "a cycle: e calls e"),
        (
            like_times(&[scale("x=a", "y=y"), step("pair", -1, "a=x b=b", "sum=a"), scale("x=a", "y=b")]),
            r#"a cycle: step 2 ("pair") waits for step 3 ("scale") waits for step 2 ("pair")"#,
        ),
        (with(&tensor("input", "spare", "dims: 1")), r#"input "spare" is in no step's input_map"#),
        (with(&tensor("output", "lost", "dims: 1")), r#"output "lost" is in no step's output_map"#),
        (like_times(&[scale("x=typo", "y=y")]), r#"reads "typo", which is no input"#),
        (like_times(&[scale("x=x", "y=y"), scale("x=x", "y=y")]), r#""y" is written by step 1"#),
        (like_times(&[scale("x=x", "y=y"), scale("x=y", "y=x")]), r#""x" is an input of the ensemble"#),
        (like_times(&[scale("x=x", "y=y"), scale("x=x", "")]), "has no output_map"),
        (like_times(&[scale("x=", "y=y")]), "needs a key and a value"),
        (like_times(&[scale("z=x", "y=y")]), r#"the model has no input "z", only ["x"]"#),
        (like_times(&[scale("x=x", "z=y")]), r#"the model has no output "z""#),
        (like_times(&[step("pair", -1, "a=x", "sum=y")]), r#"its input "b" is not in the input_map"#),
        (calling("cube", -1), "it has the shape [-1], but must have [2, 2, 2]"),
        (calling("scale", -1).replacen("FP32", "INT64", 1), "it is INT64, but must be FP32"),
        (
            calling("scale", -1).replace("'y' data_type: TYPE_FP32", "'y' data_type: TYPE_BOOL"),
            "FP32, but must be BOOL",
        ),
        (calling("scale", -1).replace("data_type: TYPE_FP32", ""), "needs a data_type"),
        (like_times(&[]), "needs ensemble_scheduling with a step"),
        (with(" model_transaction_policy { decoupled: true }"), "model_transaction_policy"),
    ];
    for (config, naming) in cases {
        repository.config("e", config);
        repository.shell.fails("push repo", naming);
    }
    assert_eq!(repository.server.get("/v1/models/e").status, 404);
    repository.config("e", calling("f", -1));
    repository.config("f", calling("e", 1));
    let said = refusal(&[repository.shell.folder.path().join("repo").to_str().unwrap()]);
    assert!(said.contains("e calls f calls e"), "{said}");
}

#[test]
fn a_load_makes_an_ensemble_and_then_follows_its_members_traffic() {
    let server = Server::start(&[]);
    load(&server, "inner", Some(&calling_as_json("scale"))).assert_refused(400, "invalid_program", &["inner", "scale"]);
    server.upload("scale", times(2));
    load(&server, "inner", Some(&calling_as_json("scale"))).json(200);
    load(&server, "outer", Some(&calling_as_json("inner"))).json(200);
    load(&server, "inner", Some(&calling_as_json("outer"))).assert_refused(400, "invalid_program", &["cycle", "outer"]);

    server.upload("scale", times(3));
    assert_eq!(server.factor("outer"), 2.0);
    for (weights, factor) in [(json!({}), 3.0), (json!({}), 3.0), (json!({"1": 90, "2": 10}), 2.0)] {
        server.put_traffic("scale", weights).json(200);
        load(&server, "outer", None).json(200);
        assert_eq!([server.factor("inner"), server.factor("outer")], [factor; 2]);
    }
    assert_eq!(server.get("/v1/models/outer").json(200)["versions"], json!([1, 2, 3]));

    server.put_traffic("outer", json!({"2": 1})).json(200);
    load(&server, "outer", None).json(200);
    assert_eq!(server.factor("outer"), 3.0);
    load(&server, "outer", Some(&calling_as_json("scale"))).assert_refused(409, "conflict", &["traffic weights"]);
}

#[test]
fn a_key_calls_and_loads_only_its_own_members() {
    let server = Server::start(&["--admin-key", "the-admin-key-of-the-tests"]);
    server.upload("theirs", times(2));
    load(&server, "mine", Some(&calling_as_json("theirs"))).json(200);
    let key = server.post("/v1/keys", &[], json!({"name": "k", "role": "deploy", "models": ["mine"]}).to_string());
    let bearer = format!("Bearer {}", key.json(201)["key"].as_str().unwrap());
    let post = |path: &str, body: Value| {
        let path = format!("/v2/repository/models/{path}");
        server.call_as_stranger("POST", &path, &[("authorization", &bearer)], &body.to_string())
    };
    let config = json!({"parameters": {"config": calling_as_json("theirs").to_string()}});
    post("mine/load", config).assert_refused(403, "forbidden", &["theirs"]);

    server.upload("theirs", times(3));
    post("mine/unload", json!({"parameters": {"unload_dependents": true}})).json(200);
    assert_eq!(server.factor("theirs"), 3.0);
    post("mine/load", json!({})).json(200);
    assert_eq!(server.factor("mine"), 2.0);
}
