//! Triton's model repositories, served and pushed.

use serde_json::json;

use crate::harness::programs::{Dense, times};
use crate::harness::{Database, Form, Server, Shell, on_both_databases};

const CONFIG: &str = r#"
name: "scale"  # as its folder
platform: "onnxruntime_onnx"
max_batch_size: 8
input [ { name: "x", data_type: TYPE_FP32, dims: [ -1 ], optional: false } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] default_queue_policy { max_queue_size: 9 } }
instance_group [ { count: 2 kind: KIND_CPU } ]
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
from_a_later_release: true
"#;

const WARNINGS: [&str; 9] = [
    "max_batch_size is ignored",
    "output.reshape is ignored",
    "dynamic_batching.preferred_batch_size is ignored",
    "instance_group is ignored",
    "\"intra_op_thread_count\" is ignored",
    "from_a_later_release is ignored",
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
    assert_eq!(*listed, json!(expected.map(|(name, all)| json!({"name": name, "versions": all, "weights": {}}))));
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

on_both_databases!(an_upload_may_choose_a_number_above_all_before);
