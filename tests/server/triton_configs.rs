//! What the fields of a Triton configuration do to answers.

use serde_json::{Value, json};

use crate::harness::programs::times;
use crate::harness::{Form, Reply, Server, Shell, eventually};

/// `a = x` and `b = -x`.
fn two_outputs(shape: Value) -> String {
    json!({
        "inputs": [{"name": "x", "datatype": "FP32", "shape": shape}],
        "ops": [{"op": "Identity", "inputs": ["x"], "outputs": ["a"]}, {"op": "Neg", "inputs": ["x"], "outputs": ["b"]}],
        "outputs": ["a", "b"],
    })
    .to_string()
}

/// Gives all that a sequence has been sent, after what it started with.
fn history() -> String {
    json!({
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": ["n", 2, 1]},
            {"name": "past", "datatype": "FP32", "shape": ["n", 2, "length"]},
        ],
        "ops": [
            {"op": "Concat", "inputs": ["past", "x"], "outputs": ["present"], "attributes": {"axis": 2}},
            {"op": "Identity", "inputs": ["present"], "outputs": ["y"]},
        ],
        "outputs": ["y", "present"],
    })
    .to_string()
}

fn write(shell: &Shell, model: &str, program: String, config: &str) -> String {
    shell.write(&format!("{model}/1/model.onnx"), program);
    shell.write(&format!("{model}/config.pbtxt"), config);
    format!("push {model}")
}

/// Sends 1, 2, 3 and so on as `x`.
fn count_up(server: &Server, model: &str, shape: &[usize], mut request: Value) -> Reply {
    let data = Vec::from_iter(1..=shape.iter().product::<usize>());
    request["inputs"] = json!([{"name": "x", "datatype": "FP32", "shape": shape, "data": data}]);
    server.infer(model, request)
}

#[track_caller]
fn classes(server: &Server, model: &str, shape: &[usize], output: &str, count: usize) -> Value {
    let request = json!({"outputs": [{"name": output, "parameters": {"classification": count}}]});
    let output = &count_up(server, model, shape, request).json(200)["outputs"][0];
    json!([output["shape"], output["data"]])
}

#[test]
fn each_output_has_its_own_labels() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    shell.write("m/labels.txt", "\n\"<b>\u{1b}[2J: \r\nthird");
    shell.write("m/é", utf16("\u{feff}猫\r\n"));
    let config = r#"output [{name: "a" label_filename: "labels.txt"}, {name: "b" label_filename: "\303\251"}]"#;
    shell.succeeds(&write(&shell, "m", two_outputs(json!(["n"])), config));
    let all = ["4.000000:3", "3.000000:2:third", "2.000000:1:\"<b>\u{1b}[2J: ", "1.000000:0"];
    assert_eq!(classes(&server, "m", &[4], "a", 9), json!([[4], all]));
    assert_eq!(classes(&server, "m", &[3], "b", 2), json!([[2], ["-1.000000:0:猫", "-2.000000:1"]]));
    assert_eq!(server.get("/v2/models/m/config").json(200)["output"][1]["label_filename"], "é");

    let push = write(&shell, "bad", times(1), "output { name: 'y' label_filename: 'names' }");
    shell.fails(&push, "label_filename \"names\"");
    let names = shell.write("bad/names", b"caf\xe9");
    shell.fails(&push, "the labels in \"names\"");
    std::fs::remove_file(&names).unwrap();
    std::os::unix::fs::symlink("../m/labels.txt", names).unwrap();
    shell.fails(&push, "out of the model's folder");
    let form = Form::default().part("program", times(1)).file("labels.txt", b"caf\xe9");
    server.post_form("bad", form).assert_refused(400, "invalid_request", &["labels.txt"]);
}

#[test]
fn classification_ranks_all_but_the_batch_axis() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let program = || two_outputs(json!(["n", "c", "h", "w"]));
    shell.succeeds(&write(&shell, "batched", program(), "max_batch_size: 8"));
    shell.succeeds(&write(&shell, "inferred", program(), ""));
    shell.succeeds(&write(&shell, "whole", program(), "input { name: 'x' } output { name: 'a' }"));
    server.upload("uploaded", program());
    for model in ["batched", "inferred", "uploaded"] {
        assert_eq!(classes(&server, model, &[2, 3, 1, 1], "a", 1), json!([[2, 1], ["3.000000:2", "6.000000:2"]]));
    }
    assert_eq!(classes(&server, "whole", &[2, 3, 1, 1], "a", 1), json!([[1], ["6.000000:5"]]));
    assert_eq!(classes(&server, "batched", &[1, 2, 1, 2], "a", 1), json!([[1, 1], ["4.000000:3"]]));
    assert_eq!(
        classes(&server, "uploaded", &[1, 2, 1, 2], "a", 1),
        json!([[1, 2, 1, 1], ["2.000000:1", "4.000000:1"]])
    );
}

#[test]
fn clients_see_only_the_listed_outputs_in_the_listed_shapes() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let config = "max_batch_size: 4
        input { name: 'x' data_type: TYPE_FP32 dims: [-1, 6] reshape { shape: [-1, 2, 3] } }
        output { name: 'b' data_type: TYPE_FP32 dims: [-1, 3, 2, 1] reshape { shape: [-1, 2, 3] } }";
    shell.succeeds(&write(&shell, "m", two_outputs(json!(["n", "t", 2, 3])), config));
    let outputs =
        json!([{"name": "b", "datatype": "FP32", "shape": [1, 1, 3, 2, 1], "data": [-1., -2., -3., -4., -5., -6.]}]);
    assert_eq!(count_up(&server, "m", &[1, 1, 6], json!({})).json(200)["outputs"], outputs);
    assert_eq!(count_up(&server, "m", &[2, 5, 6], json!({})).json(200)["outputs"][0]["shape"], json!([2, 5, 3, 2, 1]));
    count_up(&server, "m", &[1, 1, 2, 3], json!({})).assert_refused(400, "invalid_request", &["[-1, -1, 6]"]);
    let hidden = json!({"outputs": [{"name": "a"}]});
    count_up(&server, "m", &[1, 1, 6], hidden).assert_refused(400, "invalid_request", &["no output \"a\""]);

    let metadata = server.get("/v2/models/m").json(200);
    assert_eq!(metadata["inputs"][0]["shape"], json!([-1, -1, 6]));
    assert_eq!(metadata["outputs"], json!([{"name": "b", "datatype": "FP32", "shape": [-1, -1, 3, 2, 1]}]));
    let output =
        json!({"name": "b", "data_type": "TYPE_FP32", "dims": [-1, 3, 2, 1], "reshape": {"shape": [-1, 2, 3]}});
    assert_eq!(server.get("/v2/models/m/config").json(200)["output"], json!([output]));

    let scalars = "dims: 1 reshape { shape: [] }";
    let config = format!("max_batch_size: 4 input {{ name: 'x' {scalars} }} output {{ name: 'y' {scalars} }}");
    shell.succeeds(&write(&shell, "scalars", times(2), &config));
    assert_eq!(count_up(&server, "scalars", &[3, 1], json!({})).json(200)["outputs"][0]["shape"], json!([3, 1]));
}

#[test]
fn a_state_starts_as_its_configuration_says() {
    let mut server = Server::start(&[]);
    let shell = Shell::of(&server);
    let config = |initial: &str| {
        let state = "input_name: 'past' output_name: 'present' data_type: TYPE_FP32";
        format!("sequence_batching {{ state {{ {state} {initial} }} }}")
    };
    let from_file = config("dims: [2, -1] initial_state { name: 'a' dims: [2, 2] data_file: 'first' }");
    let cases = [
        ("file", from_file.clone(), json!([5., 6., 1., 7., 8., 2.])),
        ("zeros", config("dims: [2, -1] initial_state { dims: [2, 1] zero_data: true }"), json!([0., 1., 0., 2.])),
        ("empty", config("dims: [2, -1] initial_state { dims: [2, 0] zero_data: true }"), json!([1., 2.])),
        ("dims", config("dims: [2, 1]"), json!([0., 1., 0., 2.])),
    ];
    shell.write("file/initial_state/first", [5f32, 6., 7., 8., 9.].map(f32::to_le_bytes).concat());
    cases.iter().for_each(|(model, config, _)| _ = shell.succeeds(&write(&shell, model, history(), config)));
    assert_eq!(shell.json("models empty")["settings"]["state"], json!([{"input": "past", "output": "present"}]));
    shell.write("short/initial_state/first", [0; 15]);
    shell.fails(&write(&shell, "short", history(), &from_file), "takes 16 bytes, but 15");
    let misfit = config("initial_state { dims: [3, 1] zero_data: true }");
    shell.fails(&write(&shell, "misfit", history(), &misfit), "initial state cannot be");

    server.restart();
    for (model, _, first) in cases {
        for starts in [true, false, true] {
            let request = json!({"parameters": {"sequence_id": 1, "sequence_start": starts}});
            let data = &count_up(&server, model, &[1, 2, 1], request).json(200)["outputs"][0]["data"];
            assert!(
                if starts { *data == first } else { data[first.as_array().unwrap().len() + 1] == 2. },
                "{model} {data}"
            );
        }
    }
}

#[test]
fn a_sequence_is_kept_for_the_configured_time_and_may_show_its_state() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let config = "output [{ name: 'y' }, { name: 'present' }]
        sequence_batching { max_sequence_idle_microseconds: 1 state { input_name: 'past' output_name: 'present' } }";
    shell.succeeds(&write(&shell, "m", history(), config));
    let step = |starts| {
        count_up(&server, "m", &[1, 2, 1], json!({"parameters": {"sequence_id": 1, "sequence_start": starts}}))
    };
    assert_eq!(
        step(true).json(200)["outputs"][1],
        json!({"name": "present", "datatype": "FP32", "shape": [1, 2, 1], "data": [1., 2.]})
    );
    eventually("the sequence is dropped", || step(false).status == 400);
}

#[test]
fn what_would_change_answers_is_refused_by_name() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let cases = [
        ("sequence_batching { control_input { name: 'START' } }", "sequence_batching.control_input"),
        ("sequence_batching { iterative_sequence: true }", "iterative_sequence"),
        ("batch_input { target_name: 'n' }", "batch_input"),
        ("batch_output { target_name: 'y' }", "batch_output"),
        ("input { name: 'x' allow_ragged_batch: true }", "input.allow_ragged_batch"),
        ("input { name: 'x' optional: true }", "input.optional"),
        ("input { name: 'x' is_shape_tensor: true }", "input.is_shape_tensor"),
        ("output { name: 'y' is_non_linear_format_io: true }", "output.is_non_linear_format_io"),
        ("cc_model_filenames { key: '7.5' value: 'other.onnx' }", "cc_model_filenames"),
        ("model_transaction_policy { decoupled: true }", "model_transaction_policy"),
        ("model_operations { op_library_filename: 'ops.so' }", "model_operations"),
        ("model_repository_agents { agents { name: 'checksum' } }", "model_repository_agents"),
        ("ensemble_scheduling { step { model_name: 'other' } }", "ensemble_scheduling"),
        ("runtime: 'custom.so'", "runtime"),
        ("backend: 'python' default_model_filename: 'model.onnx'", "python"),
        ("from_a_later_release: false", "from_a_later_release"),
        ("instance_group { later: 1 }", "instance_group.later"),
        ("max_batch_size: 1 max_batch_size: 0", "max_batch_size is given twice"),
        ("max_batch_size: -1", "max_batch_size cannot be"),
        ("version_policy: 1", "version_policy must be a message"),
        ("input { name: 'z' }", "is not one of the program's"),
        ("input { name: 'x' data_type: TYPE_INT32 }", "data_type is INT32"),
        ("output { name: 'y' dims: [2, -1] reshape { shape: -1 } }", "as many elements"),
        ("output { name: 'y' dims: [-1] reshape { shape: [1, 1, -1] } }", "the program has"),
        ("output { name: 'y' label_filename: '../names' }", "not a file name"),
    ];
    for (config, naming) in cases {
        shell.fails(&write(&shell, "m", times(1), config), naming);
    }
    assert_eq!(server.get("/v1/models/m").status, 404);
}

#[test]
fn a_load_takes_the_configuration_that_triton_writes() {
    let server = Server::start(&[]);
    let load = |config: &Value| {
        server.post(
            "/v2/repository/models/m/load",
            &[],
            json!({"parameters": {"config": config.to_string()}}).to_string(),
        )
    };
    (1..=2).for_each(|factor| _ = server.upload("m", times(factor)));
    let mut config = json!({
        "name": "m", "platform": "onnxruntime_onnx", "backend": "onnxruntime", "runtime": "", "max_batch_size": 0,
        "version_policy": {"specific": {"versions": [1]}},
        "input": [{"name": "x", "data_type": "TYPE_FP32", "format": "FORMAT_NONE", "dims": [-1], "optional": false}],
        "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1], "label_filename": "", "is_shape_tensor": false}],
        "batch_input": [], "cc_model_filenames": {}, "metric_tags": {"Team": "a"},
        "optimization": {"priority": "PRIORITY_DEFAULT", "input_pinned_memory": {"enable": true}},
        "instance_group": [{"name": "m", "kind": "KIND_CPU", "count": 2, "gpus": [], "passive": false}],
        "parameters": {"intra_op_thread_count": {"string_value": "1"}},
    });
    load(&config).json(200);
    assert_eq!((server.factor("m"), &server.get("/v1/models/m").json(200)["versions"]), (1.0, &json!([1, 2])));

    config["output"][0] = json!({"name": "y", "dims": [-1, 1], "reshape": {"shape": [-1]}});
    server.put_traffic("m", json!({"1": 1})).json(200);
    load(&config).assert_refused(409, "conflict", &["traffic weights"]);
    server.put_traffic("m", json!({})).json(200);
    load(&config).json(200);
    let output = &server.infer_ones("m", &[1]).json(200)["outputs"][0];
    assert_eq!((&output["shape"], &output["data"]), (&json!([1, 1]), &json!([1.])));
    load(&json!({"laterField": 1})).assert_refused(400, "invalid_request", &["later_field"]);
}
