//! Triton's model repositories, served and pushed: which versions are stored, and which answers.

use std::fs;

use serde_json::json;

use crate::harness::programs::{Dense, times};
use crate::harness::{Database, Form, Server, Shell, on_both_databases, own_fields};

const CONFIG: &str = r#"
name: "scale"  # as its folder
platform: "onnxruntime_onnx"
max_batch_size: 8
input [ { name: "x", data_type: TYPE_FP32, dims: [ -1 ], optional: false } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 1 ] } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] default_queue_policy { max_queue_size: 9 } }
instance_group [ { count: 2 kind: KIND_CPU } ]
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
"#;

const WARNINGS: [&str; 7] = [
    "max_batch_size is ignored",
    "dynamic_batching.preferred_batch_size is ignored",
    "instance_group is ignored",
    "\"intra_op_thread_count\" is ignored",
    "\"old\" is skipped",
    "version 4 is skipped",
    "back end \"python\" is not supported",
];

fn write_repository(shell: &Shell, dense: &Dense) {
    shell.write("repo/scale/config.pbtxt", format!("\u{feff}{}", CONFIG.replace('\n', "\r\n")));
    for (folder, factor) in [("1", 5), ("3", 5), ("10", 7), ("old", 1)] {
        shell.write(&format!("repo/scale/{folder}/model.onnx"), times(factor));
    }
    shell.write("repo/scale/4/.keep", "");
    shell.write("repo/script/config.pbtxt", "backend: 'python'");
    shell.write("repo/script/1/model.py", "");
    shell.write("repo/wide/2/model.onnx/model.onnx", dense.onnx_beside("w.bin"));
    shell.write("repo/wide/2/model.onnx/w.bin", dense.weights());
    shell.write("repo/.git/1/model.onnx", "");
}

#[track_caller]
fn assert_served(server: &Server, dense: &Dense, said: &str) {
    let listed = &server.get("/v1/models").json(200)["models"];
    let expected = [("scale", vec![1, 3, 10]), ("wide", vec![2])];
    assert_eq!(
        own_fields(listed),
        json!(expected.map(|(name, all)| json!({"name": name, "versions": all, "weights": {}})))
    );
    assert_eq!([server.factor("scale/versions/3"), server.factor("scale")], [5.0, 7.0]);
    assert_eq!(server.get("/v1/models/scale/versions/3").json(200)["settings"]["max_queue"], 9);
    dense.assert_served(server, "wide", 1);
    assert!(WARNINGS.iter().all(|warning| said.contains(warning)), "{said}");
    assert_eq!(said.matches("ignored").count() + said.matches("skipped").count(), WARNINGS.len(), "{said}");
}

#[test]
fn a_repository_is_served_with_its_numbers_and_a_restart_undoes_nothing() {
    let (mut server, dense) = (Server::start(&[]), Dense::new(8, 1));
    let shell = Shell::of(&server);
    write_repository(&shell, &dense);
    server.restart_with(|command| shell.prepare(command.arg("repo")));
    assert_served(&server, &dense, &server.log());

    assert_eq!((server.upload("scale", times(2)), server.delete("/v1/models/scale/versions/1").status), (11, 204));
    server.restart();
    assert_eq!(server.get("/v1/models/scale").json(200)["versions"], json!([3, 10, 11]));
    assert!(server.log().contains("version 1 cannot be added"));
    assert_eq!(server.factor("scale"), 2.0);

    server.kill();
    shell.write("repo/scale/3/model.onnx", times(6));
    let outcome = shell.run(&format!("serve repo --listen 127.0.0.1:0 --data-dir {}", server.data_dir.display()));
    assert!(outcome.status == Some(1) && outcome.err.contains("version 3: it is stored with other"), "{}", outcome.err);
}

#[test]
fn a_repository_is_pushed_with_its_numbers() {
    let (server, dense) = (Server::start(&[]), Dense::new(8, 1));
    let shell = Shell::of(&server);
    write_repository(&shell, &dense);
    assert_served(&server, &dense, &shell.succeeds("push repo").err);

    server.delete("/v1/models/scale/versions/1");
    let again = shell.succeeds("push repo --set max_queue=2");
    assert_eq!(again.out.matches("Nothing changed").count(), 3);
    assert!(
        again.err.contains("version 1 cannot be added") && again.err.contains("keeps the settings"),
        "{}",
        again.err
    );
    assert_eq!(shell.json("push copy=repo/wide")["version"], 2);
    shell.fails("push copy=repo", "leave out NAME=");
    server.delete("/v1/models/copy");
    shell.fails("push copy=repo/wide", "never reused");
    shell.write("repo/wide/2/model.onnx/w.bin", Dense::new(8, 2).weights());
    shell.fails("push repo/wide", "other content");
    shell.write("repo/wide/config.pbtxt", "name: \"wide\"\ninput {");
    shell.fails("push repo/wide", "config.pbtxt: line 2");
}

#[test]
fn a_configuration_chooses_the_file_the_versions_and_the_state() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    for (name, policy, versions) in
        [("a", "latest { num_versions: 2 }", [2, 3]), ("b", "specific { versions: [3, 1] }", [1, 3])]
    {
        let state = "sequence_batching { state [{ input_name: 'x' output_name: 'y' dims: [-1] }] }";
        let config = format!("default_model_filename: 'p.json' version_policy {{ {policy} }} {state}");
        shell.write(&format!("{name}/config.pbtxt"), config);
        (1..=3).for_each(|number| _ = shell.write(&format!("{name}/{number}/p.json"), times(number)));
        assert_eq!(shell.succeeds(&format!("push {name}")).err, "");
        assert_eq!(server.get(&format!("/v1/models/{name}")).json(200)["versions"], json!(versions));
        assert_eq!(shell.json(&format!("models {name}"))["settings"]["state"], json!([{"input": "x", "output": "y"}]));
    }
}

/// A repository of the model `m`, whose folder N multiplies by N, and the means to apply it.
struct Rollout {
    server: Server,
    shell: Shell,
    is_pushed: bool,
}

impl Rollout {
    fn new(mut server: Server, is_pushed: bool, policy: &str, folders: &[usize]) -> Self {
        let shell = Shell::of(&server);
        shell.write("repo/m/config.pbtxt", policy);
        folders.iter().for_each(|&number| _ = shell.write(&format!("repo/m/{number}/model.onnx"), times(number)));
        match is_pushed {
            true => drop(shell.succeeds("push repo")),
            false => server.restart_with(|command| shell.prepare(command.arg("repo"))),
        }
        Self { server, shell, is_pushed }
    }

    /// Gives the factor that answers.
    #[track_caller]
    fn apply(&mut self) -> f64 {
        if self.is_pushed {
            drop(self.shell.succeeds("push repo"))
        } else {
            self.server.restart()
        }
        self.server.factor("m")
    }

    fn policy(&mut self, policy: &str) -> &mut Self {
        self.shell.write("repo/m/config.pbtxt", format!("version_policy {{ {policy} }}"));
        self
    }

    fn add(&mut self, number: usize) -> &mut Self {
        self.shell.write(&format!("repo/m/{number}/model.onnx"), times(number));
        self
    }

    fn remove(&mut self, number: usize) -> &mut Self {
        let program = self.shell.write(&format!("repo/m/{number}/model.onnx"), "");
        fs::remove_dir_all(program.parent().unwrap()).unwrap();
        self
    }

    /// Only on SQLite.
    #[track_caller]
    fn is_refused(&mut self, naming: &str) {
        let serve = format!("serve repo --listen 127.0.0.1:0 --data-dir {}", self.server.data_dir.display());
        if !self.is_pushed {
            self.server.kill();
        }
        let outcome = self.shell.run(if self.is_pushed { "push repo" } else { &serve });
        assert!(outcome.status == Some(1) && outcome.err.contains(naming), "{}", outcome.err);
    }
}

fn the_policy_and_the_folders_decide_which_version_answers(database: Database) {
    for is_pushed in [false, true] {
        let mut it =
            Rollout::new(if is_pushed { Server::start(&[]) } else { database.serve() }, is_pushed, "", &[1, 2, 3]);
        assert_eq!(it.server.factor("m"), 3.0);
        assert_eq!(it.policy("specific { versions: [1, 2] }").apply(), 2.0);
        assert_eq!(it.apply(), 2.0);
        assert_eq!(it.policy("specific { versions: 1 }").apply(), 1.0);
        if !is_pushed {
            it.server.infer_ones("m/versions/3", &[1]).assert_refused(404, "not_found", &["version 3", "repository"]);
            assert_eq!(it.server.get("/v2/models/m").json(200)["versions"], json!(["1"]));
            assert_eq!(it.server.factor("m/versions/latest"), 1.0);
        }
        assert_eq!(it.policy("all {}").apply(), 3.0);
        assert_eq!(it.server.get("/v1/models/m").json(200)["weights"], json!({}));
        assert_eq!(it.remove(3).apply(), 2.0);
        assert_eq!(it.policy("latest { num_versions: 1 }").remove(2).apply(), 1.0);
        assert_eq!(it.add(3).apply(), 3.0);
        assert_eq!(it.remove(3).apply(), 1.0);
        assert_eq!(it.add(4).apply(), 4.0);
        assert_eq!(it.server.get("/v1/models/m").json(200)["versions"], json!([1, 2, 3, 4]));
        assert_eq!(it.server.get("/v1/models/m/versions/2/program").text(), times(2));
    }
}

#[test]
fn a_model_whose_folder_is_gone_or_empty_is_not_served_until_it_is_back() {
    let mut it = Rollout::new(Server::start(&[]), false, "", &[1]);
    for depth in [1, 2] {
        let program = it.shell.write("repo/other/1/model.onnx", times(5));
        it.apply();
        assert_eq!(it.server.factor("other"), 5.0);
        fs::remove_dir_all(program.ancestors().nth(depth).unwrap()).unwrap();
        assert_eq!(it.apply(), 1.0);
        it.server.infer_ones("other", &[1]).assert_refused(404, "not_found", &["repository"]);
        assert_eq!(it.server.get("/v1/models/other").json(200)["versions"], json!([1]));
    }
    it.server.upload("other", times(6));
    assert_eq!(it.server.factor("other"), 6.0);
}

#[test]
fn uploads_and_weights_stand_unless_the_folder_rules_them_out() {
    for is_pushed in [false, true] {
        let mut it = Rollout::new(Server::start(&[]), is_pushed, "", &[1, 2]);
        it.server.put_traffic("m", json!({"1": 1})).json(200);
        assert_eq!(it.add(3).apply(), 1.0);
        assert_eq!(it.remove(1).remove(3).apply(), 2.0);

        assert_eq!(it.server.upload("m", times(9)), 4);
        assert_eq!([it.server.factor("m"), it.apply()], [9.0, 9.0]);
        it.server.delete("/v1/models/m/versions/4");
        assert!(is_pushed || it.server.factor("m") == 2.0);
        assert_eq!(it.apply(), 2.0);
        it.server.upload("m", times(8));
        assert_eq!(it.add(1).policy("specific { versions: 1 }").apply(), 1.0);
    }
}

#[test]
fn a_folder_that_cannot_answer_as_it_says_is_refused() {
    for is_pushed in [false, true] {
        let mut it = Rollout::new(Server::start(&[]), is_pushed, "version_policy { latest { num_versions: 1 } }", &[2]);
        it.add(1).policy("specific { versions: 1 }").is_refused("give the folder a higher number");
        it.policy("specific { versions: 7 }").is_refused("names no version that has a folder");
        it.shell.write("repo/m/3/.keep", "");
        it.policy("latest { num_versions: 1 }").is_refused("version 3: it has no model.onnx");

        let labelled = "output { name: 'y' label_filename: 'names' }";
        it.remove(3).remove(1).shell.write("repo/m/names", "cat");
        it.shell.write("repo/m/config.pbtxt", labelled);
        it.is_refused("version 2: it is stored with another setting for labels");
        assert_eq!(it.add(3).apply(), 3.0);
        it.shell.write("repo/m/names", "dog");
        it.is_refused("version 3: it is stored with another file \"names\"");
    }
}

fn a_folder_that_the_policy_passed_over_can_answer_later(database: Database) {
    let mut it = Rollout::new(database.serve(), false, "version_policy { latest { num_versions: 1 } }", &[2, 3, 4]);
    assert_eq!(it.server.get("/v1/models/m").json(200)["versions"], json!([4]));
    assert_eq!([it.remove(4).apply(), it.policy("specific { versions: 2 }").apply()], [3.0, 2.0]);
    assert_eq!(it.server.delete("/v1/models/m/versions/3").status, 204);
    assert_eq!(it.policy("all {}").apply(), 2.0);
    assert_eq!(it.server.upload("m", times(9)), 5);
}

#[test]
fn a_deleted_highest_folder_stays_deleted() {
    let mut it = Rollout::new(Server::start(&[]), false, "", &[1, 2]);
    it.server.delete("/v1/models/m/versions/2");
    assert_eq!([it.apply(), it.apply()], [1.0, 1.0]);
}

#[test]
fn only_a_folder_that_triton_would_not_load_may_be_broken() {
    let unknown_operator = times(2).replace("Mul", "Nothing");
    let wrong_operands = times(2).replace("[\"x\",\"k\"]", "[\"x\"]");
    for is_pushed in [false, true] {
        let mut it = Rollout::new(Server::start(&[]), is_pushed, "", &[1]);
        for (number, program) in [(2, &times(2)[..20]), (3, &unknown_operator), (4, &wrong_operands)] {
            it.shell.write(&format!("repo/m/{number}/model.onnx"), program);
        }
        it.is_refused("version 4");
        it.add(5).policy("all {}").is_refused("version 2");
        it.shell.write("repo/m/config.pbtxt", "");
        assert_eq!(it.apply(), 5.0);
        assert_eq!(it.server.get("/v1/models/m").json(200)["versions"], json!([1, 5]));
        assert!(is_pushed || (2..=4).all(|number| it.server.log().contains(&format!("version {number} is skipped"))));
    }
}

#[test]
fn a_version_from_before_settings_held_the_configuration_is_taken_as_it_is() {
    let mut server = Server::start(&[]);
    server.upload("m", times(1));
    let shell = Shell::of(&server);
    shell.write("m/config.pbtxt", "input { name: 'x' dims: -1 } output { name: 'y' dims: -1 }");
    shell.write("m/1/model.onnx", times(1));
    assert_eq!(shell.succeeds("push m").err, "");
    server.restart_with(|command| shell.prepare(command.arg("m")));
    assert_eq!(server.factor("m"), 1.0);
}

#[test]
fn a_replica_with_the_old_folders_does_not_undo_a_rollout() {
    let Some(database) = Database::postgres() else { return };
    let [mut old, mut new] = [(); 2].map(|()| Rollout::new(database.serve(), false, "", &[1]));
    assert_eq!(new.add(2).apply(), 2.0);
    assert_eq!(old.apply(), 2.0);
    assert_eq!(new.remove(2).apply(), 1.0);
}

fn an_upload_may_choose_a_number_above_all_before(database: Database) {
    let server = database.serve();
    let post = |number: &str, factor| {
        server.post_form("m", Form::default().part("version", number).part("program", times(factor)))
    };
    assert_eq!(post("5", 2).json(201)["version"], 5);
    assert_eq!(server.upload("m", times(3)), 6);
    assert_eq!(post("5", 2).json(200)["version"], 5);
    for number in ["4", "5", "6"] {
        post(number, 4).assert_refused(409, "conflict", &[number]);
    }
    for number in ["0", "07", "latest", "9223372036854775807"] {
        post(number, 4).assert_refused(400, "invalid_request", &[number]);
    }
    assert_eq!(server.upload("m", times(4)), 7);
}

on_both_databases!(
    an_upload_may_choose_a_number_above_all_before,
    the_policy_and_the_folders_decide_which_version_answers,
    a_folder_that_the_policy_passed_over_can_answer_later
);
