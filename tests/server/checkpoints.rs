//! Hugging Face checkpoints, uploaded as a form and named as a folder.

use std::fs;

use millrace_needs::checkpoints;
use serde_json::{Value, json};

use crate::harness::programs::Dense;
use crate::harness::{Form, Server, Shell};

/// Sends each request that came with a checkpoint, and compares the answer with that of `transformers`.
pub fn assert_answers(server: &Server, model: &str, exchanges: &[u8]) {
    let numbers = |tensor: &Value| serde_json::from_value::<Vec<f32>>(tensor["data"].clone()).unwrap();
    for exchange in serde_json::from_slice::<Vec<Value>>(exchanges).unwrap() {
        let reply = server.infer(model, json!({"inputs": exchange["inputs"]})).json(200);
        let (got, want) = (&reply["outputs"][0], &exchange["outputs"][0]);
        assert_eq!((&got["name"], &got["shape"]), (&want["name"], &want["shape"]));
        assert!(numbers(got).iter().zip(numbers(want)).all(|(got, want)| (got - want).abs() < 1e-4), "{got} {want}");
    }
}

#[test]
fn a_checkpoint_is_stored_and_served() {
    let Some(made) = checkpoints(&["bert", "qwen3CausalLM"]) else { return };
    let read = |name: &str| fs::read(made.path().join(name)).unwrap();
    let decoder = made.path().join("qwen3CausalLM");
    let mut server = Server::start(&[decoder.to_str().unwrap()]);
    assert_answers(&server, "qwen3CausalLM", &read("qwen3CausalLM.json"));

    let form =
        |config| Form::default().part("program", config).file("model.safetensors", read("bert/model.safetensors"));
    server.post_form("mine", form(read("bert/config.json"))).json(201);
    assert_answers(&server, "mine", &read("bert.json"));
    server.restart();
    assert_answers(&server, "mine", &read("bert.json"));

    let unknown = br#"{"model_type": "gristmill"}"#.to_vec();
    server.post_form("other", form(unknown)).assert_refused(400, "unsupported_operator", &["gristmill"]);
    server.post_program("other", read("bert/config.json")).assert_refused(
        400,
        "invalid_program",
        &["model.safetensors"],
    );

    // A folder gives its descriptions, and nothing else that lies there.
    let shell = Shell::of(&server);
    let modules = json!([{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]).to_string();
    shell.write("net/config.json", read("bert/config.json"));
    shell.write("net/pytorch_model.bin", "PK");
    shell.fails("push net", "pickle");
    shell.write("net/model.safetensors", read("bert/model.safetensors"));
    shell.write("net/modules.json", modules);
    shell.write("net/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n");
    for name in ["1_Pooling/config.json", "modeling.py"] {
        shell.write(&format!("net/{name}"), "{}");
    }
    let files = shell.json("push net")["files"].take();
    let names: Vec<_> = files.as_array().unwrap().iter().map(|file| &file["name"]).collect();
    assert_eq!(names, ["1_Pooling/config.json", "model.safetensors", "modules.json", "vocab.txt"]);
    assert_answers(&server, "net", &read("bert.json"));
    shell.write("net/modules.json", r#"[{"path": "../other", "type": "Dense"}]"#);
    shell.fails("push net", "is not a file name");

    fs::remove_file(shell.folder.path().join("net/modules.json")).unwrap();
    let files = shell.json("push net")["files"].take();
    let names: Vec<_> = files.as_array().unwrap().iter().map(|file| &file["name"]).collect();
    assert_eq!(names, ["model.safetensors", "vocab.txt"]);
    shell.write("net/adapter_config.json", "{}");
    shell.fails("push net", "adapter");
}

#[test]
fn a_triton_folder_stays_one_beside_a_checkpoint_s_files() {
    let (server, dense) = (Server::start(&[]), Dense::new(4, 1));
    let shell = Shell::of(&server);
    for (folder, program, model) in [("m", "m/1/model.onnx", "m"), ("all", "all/n/1/model.onnx", "n")] {
        shell.write(program, dense.onnx());
        shell.write(&format!("{folder}/config.json"), r#"{"model_type": "bert"}"#);
        shell.write(&format!("{folder}/model.safetensors"), "");
        shell.succeeds(&format!("push {folder}"));
        dense.assert_served(&server, model, 1);
    }
}
