//! The commands that talk to a server.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::harness::programs::{Dense, echo, negate_and_pick, spinner, times};
use crate::harness::{Database, Form, Server, Shell, on_both_databases, provided};

const REQUEST: &str =
    "{\"inputs\": [\r\n{\"name\": \"x\", \"datatype\": \"FP32\", \"shape\": [2], \"data\": [1, NaN]}]}\r\n";

#[track_caller]
fn assert_has(rows: &[String], wanted: &[&str]) {
    for row in wanted {
        assert!(rows.iter().any(|it| it.starts_with(row)), "no {row:?} in {rows:#?}");
    }
}

#[test]
fn a_model_is_pushed_with_its_files_and_settings_then_listed_and_planned() {
    let (server, dense) = (Server::start(&[]), Dense::new(300, 1));
    let shell = Shell::of(&server);
    assert_has(&shell.rows("models"), &["There are no models"]);
    shell.write("data/wé 1.bin", dense.weights());
    shell.write("dense.onnx", dense.onnx_beside("data/wé 1.bin"));
    assert_has(&shell.rows("push dense.onnx"), &["Pushed dense version 1", "input x FP32 [rows, 300]"]);
    dense.assert_served(&server, "dense", 2);
    assert_has(&shell.rows("push dense.onnx"), &["Nothing changed"]);

    let pushed = shell.json(r#"push dense.onnx --settings {"max_queue":5,"order":"program"} --set order=memory"#);
    assert_eq!(json!([pushed["version"], pushed["settings"]["max_queue"]]), json!([2, 5]));
    dense.assert_served(&server, "dense/versions/2", 1);
    assert_has(&shell.rows("models dense"), &[r#"Settings: max_queue=5, order="memory""#, "Files: data/wé 1.bin"]);
    server.put_traffic("dense", json!({"1": 3, "2": 1})).json(200);
    assert_has(&shell.rows("models"), &["dense 2, 1 75% to 1, 25% to 2"]);

    let plan = shell.rows("plan dense:1 --dims rows:256");
    assert_has(
        &plan,
        &["dense version 1, for cpu", "1 MatMul cpu 0 merged product", "the arena that holds them 300.0 KiB"],
    );
    assert_eq!(
        shell.json("plan dense --target cuda"),
        server.get("/v1/models/dense/versions/2/plan?target=cuda").json(200)
    );
}

#[test]
fn a_change_of_settings_keeps_the_files_that_the_version_has() {
    let server = Server::start(&[]);
    let form = Form::default().part("program", times(2)).file("labels.txt", "cat\ndog\n");
    let (first, shell) = (server.post_form("m", form).json(201), Shell::of(&server));
    shell.write("m.json", times(2));
    assert_has(&shell.rows("push m.json"), &["Nothing changed"]);
    let second = shell.json("push m.json --set max_queue=5");
    assert_eq!((&second["version"], &second["files"]), (&json!(2), &first["files"]));
}

#[test]
fn the_list_has_every_page() {
    let server = Server::start(&[]);
    (0..101).for_each(|index| _ = server.upload(&format!("m{index}"), times(2)));
    assert_eq!(Shell::of(&server).json("models")["models"].as_array().unwrap().len(), 101);
}

#[test]
fn json_files_work_however_they_were_saved() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let encodings: [fn(String) -> Vec<u8>; 3] = [
        String::into_bytes,
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for (encode, factor) in encodings.into_iter().zip(2..) {
        let settings = format!("{{\r\n\"max_queue\": {factor}}}");
        for (name, text) in [("m.json", &*times(factor)), ("settings.json", &settings), ("request.json", REQUEST)] {
            shell.write(name, encode(format!("\u{feff}{text}")));
        }
        assert_eq!(shell.json("push m.json --settings settings.json")["settings"]["max_queue"], factor);
        assert_eq!(shell.json("infer m request.json")["outputs"][0]["data"], json!([factor as f64, "NaN"]));
    }
    assert_has(&shell.rows("infer m:1 request.json"), &["m version 1", r#"y FP32 [2] 2.0, "NaN""#]);
}

#[test]
fn numpy_s_files_are_read() {
    let Some(python) = provided("TEST_PYTHON") else { return };
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let mut script = std::process::Command::new(python);
    shell.prepare(script.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/save_arrays.py")));
    assert!(script.status().unwrap().success());
    server.upload("pick", negate_and_pick());
    for datatype in ["BYTES", "BOOL", "FP16", "UINT8"] {
        server.upload(datatype, echo(datatype));
    }
    let negated = json!([-1.0, -2.0, -3.0, -4.0, -5.0, -6.0]);
    for (arguments, data) in [
        ("pick plain.npz", &negated),
        ("pick compressed_doubles.npz", &negated),
        ("pick unnamed_fortran_big_endian.npz", &negated),
        ("BYTES text.npy", &json!(["naïve 😀", "", "Ā"])),
        ("BYTES bytes.npy", &json!(["ab", "c"])),
        ("BOOL flags.npy", &json!([true, false])),
        ("FP16 large.npy", &json!([1.0, 300.0])),
    ] {
        assert_eq!(&shell.json(&format!("infer {arguments}"))["outputs"][0]["data"], data, "{arguments}");
    }
    shell.fails("infer UINT8 large.npy", "UINT8 cannot hold");
    shell.fails("infer BYTES objects.npz", "pickled");
    shell.fails("infer BOOL plain.npz", "BOOL cannot hold");
    shell.fails("infer pick cut.npz", "cut short");
}

#[test]
fn any_file_is_an_input_of_bytes() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    let inputs = [("text", "BYTES", json!(["n", 1])), ("image", "UINT8", json!([1, "size"]))];
    let inputs = inputs.map(|(name, datatype, shape)| json!({"name": name, "datatype": datatype, "shape": shape}));
    server.upload("both", json!({"inputs": inputs, "ops": [], "outputs": ["text", "image"]}).to_string());
    for datatype in ["BYTES", "UINT8", "FP32"] {
        server.upload(datatype, echo(datatype));
    }
    shell.write("a=b.jpg", [0xff, 0xd8, 0]);
    shell.write("notes.txt", "naïve\n");
    shell.write("notes.json", "{}");
    for (arguments, answer) in [
        ("UINT8 a=b.jpg", json!([[[3], [255, 216, 0]]])),
        ("BYTES notes.txt", json!([[[1], ["naïve\n"]]])),
        ("both image=a=b.jpg text=notes.json", json!([[[1, 1], ["{}"]], [[1, 3], [255, 216, 0]]])),
    ] {
        let reply = shell.json(&format!("infer {arguments}"));
        let outputs = reply["outputs"].as_array().unwrap().iter().map(|it| json!([it["shape"], it["data"]]));
        assert_eq!(Value::from_iter(outputs), answer, "{arguments}");
    }
    let report = shell.rows("bench both --input image=a=b.jpg --input text=notes.txt --duration 1ms");
    assert_has(&report, &["both version 1, on image=a=b.jpg, text=notes.txt"]);
    shell.fails("infer both a=b.jpg notes.txt", "say which input a=b.jpg is for");
    shell.fails("infer both picture=notes.txt", "no input \"picture\", only text, image");
    shell.fails("infer FP32 x=notes.txt", "takes an .npy");
}

#[test]
fn a_pipeline_shows_the_models_that_it_calls() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    server.upload("scale", times(2));
    server.upload("scale", times(3));
    let ops = json!([
        {"op": "Call", "domain": "millrace", "inputs": ["x"], "outputs": ["h"], "attributes": {"model": "scale"}},
        {"op": "Softmax", "inputs": ["h"], "outputs": ["y"]},
    ]);
    let inputs = json!([{"name": "x", "datatype": "FP32", "shape": ["n"]}]);
    shell.write("p.json", json!({"inputs": inputs, "ops": ops, "outputs": ["y"]}).to_string());
    shell.succeeds("push p.json");
    assert_has(&shell.rows("models p"), &["Calls: scale:2"]);
    assert_has(&shell.rows("plan p"), &["STEP OPERATOR MODELS DEVICE", "1 Mul scale:2 cpu", "2 Softmax p:1 cpu"]);
    assert_has(&shell.rows("plan scale"), &["STEP OPERATOR DEVICE"]);

    // A push moves the pins, and keeps what was added to the version.
    assert_has(&shell.rows("push p.json"), &["Nothing changed"]);
    server.post_form("p", Form::default().part("from", "1").file("more/notes.txt", "kept")).json(201);
    server.upload("scale", times(4));
    assert_has(&shell.rows("push p.json"), &["Pushed p version 3", "Calls: scale:3", "Files: more/notes.txt"]);
}

#[test]
fn a_benchmark_runs_the_chosen_shapes_and_profiles_them() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    server.upload_with("dense", Dense::new(16, 1).onnx(), json!({"typical_dims": {"rows": 5}}));
    for (flags, rows) in [("", 5), (" --dims rows:3", 3), (" --shape x:7,16", 7)] {
        let report = shell.json(&format!("bench dense --duration 1ms --profile{flags}"));
        assert_eq!(report["inputs"], json!([{"name": "x", "shape": [rows, 16]}]));
        let [step] = &report["profile"]["steps"].as_array().unwrap()[..] else { panic!("{report}") };
        let counts = json!([step["op"], step["nodes"], step["operations"], step["bytes"]]);
        assert_eq!(counts, json!(["MatMul", ["product"], 2 * rows * 16 * 16, 4 * (2 * rows + 16) * 16]));
    }

    let answered = || server.metric(r#"requests_total{model="dense",version="1",status="200"}"#).unwrap();
    let (before, report) = (answered(), shell.json("bench dense --duration 50ms --concurrency 1,6"));
    let counts: Vec<_> = (0..2).map(|at| report["measurements"][at]["requests"].as_f64().unwrap()).collect();
    assert!(counts[1] >= 6.0 && answered() - before == 1.0 + counts[0] + counts[1], "{report}");
    assert_has(
        &shell.rows("bench dense --duration 1ms --profile"),
        &["CONCURRENCY", "1 ", "MatMul 1 ", "all steps 1 "],
    );

    // An index of 1 is out of range here, and 0 is not.
    server.upload("pick", negate_and_pick());
    shell.succeeds("bench pick --duration 1ms");
    shell.fails("bench pick --dims n:0", "--input");
    shell.fails("bench pick --dims m:1", "\"n\"");
    shell.fails("bench dense --dims rows:4000000000", "would take over");
}

#[test]
fn a_profile_counts_a_loop_s_time_once() {
    let server = Server::start(&[]);
    server.upload("spin", spinner());
    let request = json!({"inputs": [{"name": "turns", "datatype": "INT64", "shape": [], "data": [500]}]});
    let profile = server.post("/v1/models/spin/versions/latest/profile", &[], request.to_string()).json(200);
    let steps = profile["steps"].as_array().unwrap();
    let outline: Value = steps.iter().map(|step| json!([step["op"], step["depth"], step["runs"]])).collect();
    assert_eq!(outline, json!([["Loop", 0, 1], ["Add", 1, 500]]));
    let seconds: Vec<f64> = steps.iter().map(|step| step["seconds"].as_f64().unwrap()).collect();
    assert!(seconds[1] > 0.0 && seconds[0] + seconds[1] <= profile["run_seconds"].as_f64().unwrap(), "{profile}");
}

#[test]
fn a_program_s_names_cannot_steer_the_terminal() {
    let (server, name) = (Server::start(&[]), "\u{1b}[2J\r\u{9b}\u{7f}");
    let shell = Shell::of(&server);
    let program = |op: &str| {
        let ops = json!([{"op": op, "name": name, "inputs": ["x"], "outputs": [name]}]);
        json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [name]}], "ops": ops, "outputs": [name]})
            .to_string()
    };
    shell.write("m.json", program("Neg"));
    shell.write("broken.json", program("Add"));
    shell.write("request.json", REQUEST);
    // Every run checks its output for control characters.
    for line in ["push m.json", "models m", "plan m", "infer m request.json", "bench m --duration 1ms --profile"] {
        assert!(shell.succeeds(line).out.contains("\\u001b[2J"), "{line}");
        assert!(shell.json(line).to_string().contains(json!(name).to_string().trim_matches('"')), "{line}");
    }
    shell.fails("push broken.json", "[2J");
}

#[test]
fn a_failure_is_one_line_that_names_its_cause() {
    const KEY: &str = "the-admin-key-of-the-tests";
    let server = Server::start(&["--admin-key", KEY]);
    let mut shell = Shell::of(&server);
    server.upload("m", times(2));
    shell.write("m.json", times(2));
    shell.write("request.json", REQUEST);
    shell.write("large.onnx", Dense::new(1500, 1).onnx());
    // Bound, so that nothing else has the port, and not listening, so that it refuses.
    let deaf = tokio::net::TcpSocket::new_v4().unwrap();
    deaf.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let deaf = deaf.local_addr().unwrap().to_string();
    for line in ["push m.json", "models", "infer m request.json", "plan m", "bench m", "ready m"] {
        let said =
            shell.fails(&format!("{line} --url http://me:hunter2@{deaf}"), &format!("cannot reach http://{deaf}"));
        assert!(
            !said.contains("hunter2") && !shell.fails(&format!("{line} --key hunter2"), "--key").contains("hunter2")
        );
    }
    assert_eq!(shell.succeeds("ready").out, "ready\n");
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    shell.fails(&format!("ready --timeout 50ms --url {}", mute.local_addr().unwrap()), "no answer in time");

    shell.variables.push(("MILLRACE_KEY", KEY.into()));
    shell.succeeds("ready m:1");
    for (line, naming) in [
        ("ready absent", "absent"),
        ("plan m:7", "7"),
        ("push absent.onnx", "absent.onnx"),
        ("push request.json", "request.json"),
        ("push m.json --settings absent.json", "absent.json"),
        ("push large.onnx --set max_quue=1", "max_quue"),
        ("infer m absent.npz", "absent.npz"),
        ("infer m large.onnx", "the model takes tensors"),
        ("infer m m.json", "inputs[0].shape"),
    ] {
        shell.fails(line, naming);
    }
    for line in
        ["frobnicate", "plan", "plan m:new", "push m.json --set order", "bench m --concurrency 0", "push hf://a"]
    {
        assert_eq!(shell.run(line).status, Some(2), "{line}");
    }
    assert!(shell.succeeds("completions bash").out.contains("--concurrency"));
}

fn the_doctor_reports_and_changes_nothing(database: Database) {
    let server = Server::start(&[]);
    let mut shell = Shell::of(&server);
    let store = match &database {
        Database::Sqlite(folder) => ("MILLRACE_DATA_DIR", folder.path().display().to_string()),
        Database::Postgres { .. } => ("MILLRACE_DATABASE_URL", database.url()),
    };
    shell.variables.extend([("MILLRACE_DATA_DIR", "new".into()), store, ("CUDA_VISIBLE_DEVICES", String::new())]);
    for _ in 0..2 {
        let rows = shell.rows("doctor");
        assert_has(&rows, &["cpu ok", "cuda absent", "data folder ok", "store ok", "server ok"]);
        assert!(rows[2].contains("pip install") && rows[4].contains("`millrace serve` will"), "{rows:?}");
    }
    drop(database.serve());
    assert!(!shell.json("doctor")["checks"][3]["detail"].as_str().unwrap().contains("will"));
    database.execute("UPDATE _sqlx_migrations SET version = 9999 WHERE version = 1");
    shell.fails("doctor", "store");
    assert!(shell.run("doctor").out.contains("upgrade millrace"));
}

on_both_databases!(the_doctor_reports_and_changes_nothing);
