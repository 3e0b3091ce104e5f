//! Plans, operators, metrics and the API's description.

use std::fs;

use serde_json::json;

use crate::harness::programs::{Dense, times};
use crate::harness::{Server, eventually};

#[test]
fn the_committed_spec_is_the_served_one() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi/openapi.json");
    let served = Server::start(&[]).get("/openapi.json");
    let spec = served.json(200);
    for reference in served.text().split("\"$ref\": \"#").skip(1) {
        let target = reference.split('"').next().unwrap();
        assert!(spec.pointer(target).is_some(), "{target} is not defined");
    }
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(path, &served.body).unwrap();
    }
    assert!(fs::read(path).unwrap() == served.body, "the API changed; run UPDATE_OPENAPI=1 tests/run committed_spec");
}

#[test]
fn the_api_browser_needs_no_key_and_no_other_site() {
    let server = Server::start(&["--admin-key", "the-admin-key-of-the-tests"]);
    let get = |path: &str, headers| server.call_as_stranger("GET", path, headers, "");
    let page = get("/docs", &[]);
    assert!(page.header("content-security-policy").unwrap().starts_with("default-src 'none'; script-src 'self';"));
    let text = page.text();
    let files: Vec<&str> = text.split('"').filter(|link| link.starts_with("docs/")).collect();
    assert!(files.len() == 3 && !text.contains("//"), "{text}");
    for file in files {
        let plain = get(&format!("/{file}"), &[]);
        assert!(plain.status == 200 && plain.text().to_lowercase().contains("swagger"), "{file}");
    }
    let packed = get("/docs/swagger-ui-bundle.js", &[("accept-encoding", "gzip, br")]);
    assert!(packed.header("content-encoding") == Some("gzip") && packed.body.len() < 500_000);
    server.post("/docs", &[], "").assert_refused(405, "method_not_allowed", &["POST"]);
}

#[test]
fn a_plan_is_explained_at_any_size_without_compiling_again() {
    let server = Server::start(&[]);
    server.upload_with("m", Dense::new(64, 1).onnx(), json!({"order": "program", "typical_dims": {"rows": 10}}));
    let plan = |query: &str| server.get(&format!("/v1/models/m/versions/latest/plan?{query}"));

    let typical = plan("").json(200);
    let step = json!({
        "op": "MatMul", "nodes": ["product"], "models": [{"model": "m", "version": 1}],
        "device": "cpu", "region": 0, "merged": true, "live_bytes": 2560,
    });
    assert_eq!([&typical["order"], &typical["steps"]], [&json!("program"), &json!([step])]);
    assert_eq!(typical["memory"]["peak_live_bytes"], 10 * 64 * 4);
    let larger = plan("target=cpu&order=memory&dims=rows:1000").json(200);
    assert_eq!([&larger["order"], &larger["memory"]["intermediates_bytes"]], [&json!("memory"), &json!(1000 * 64 * 4)]);
    assert_eq!(server.plan_counts(), [1.0, 0.0]);

    for (query, naming) in [
        ("target=tpu", "tpu"),
        ("order=best", "best"),
        ("dims=rows", "NAME:SIZE"),
        ("dims=rows:-1", "NAME:SIZE"),
        ("dims=batch:1", "rows"),
        ("dim=rows:1", "dim"),
    ] {
        plan(query).assert_refused(400, "invalid_request", &[naming]);
    }
}

#[test]
fn any_server_plans_for_cuda_and_honours_cpu_ops() {
    let server = Server::start(&["--device", "cpu"]);
    let op = |op, inputs: &[&str], output| json!({"op": op, "inputs": inputs, "outputs": [output]});
    let ops = [op("MatMul", &["x", "x"], "a"), op("Softmax", &["a"], "b"), op("MatMul", &["b", "x"], "y")];
    let inputs = [json!({"name": "x", "datatype": "FP32", "shape": [512, 512]})];
    let program = json!({"inputs": inputs, "ops": ops, "outputs": ["y"]}).to_string();
    let plan = |cpu_ops: &[&str]| {
        server.upload_with("m", &program, json!({"cpu_ops": cpu_ops}));
        server.get("/v1/models/m/versions/latest/plan?target=cuda").json(200)
    };
    let (cpu, cuda) = (json!({"device": "cpu"}), json!({"device": "cuda"}));

    let whole = plan(&[]);
    assert_eq!(
        [&whole["target"], &whole["regions"], &whole["transfers"]],
        [&json!("cuda"), &json!([cuda]), &json!([])]
    );
    let split = plan(&["Softmax"]);
    assert_eq!(split["regions"], json!([cuda, cpu, cuda]));
    assert_eq!([&split["steps"][1]["device"], &split["steps"][1]["region"]], [&json!("cpu"), &json!(1)]);
    let transfers = json!([{"value": "a", "from": "cuda", "to": "cpu"}, {"value": "b", "from": "cpu", "to": "cuda"}]);
    assert_eq!(split["transfers"], transfers);
}

#[test]
fn the_server_describes_itself() {
    let server = Server::start(&[]);
    assert_eq!(server.get("/v2").json(200)["name"], "millrace");
    assert_eq!(server.get("/v2/health/live").json(200)["live"], true);
    let listed = server.get("/v1/operators").json(200);
    for (name, devices) in [("MatMul", &["cpu", "cuda"][..]), ("Constant", &["cpu", "cuda"]), ("NonZero", &["cpu"])] {
        let entry = json!({"domain": "", "name": name, "devices": devices});
        assert!(listed["operators"].as_array().unwrap().contains(&entry), "{entry}");
    }
}

#[test]
fn metrics_count_what_happened_to_models_that_exist() {
    let server = Server::start(&[]);
    server.upload("counted", times(2));
    for shape in [&[1][..], &[2], &[1, 1]] {
        server.infer_ones("counted", shape);
    }
    server.infer_ones("made-up", &[1]);
    for (series, value) in [
        (r#"requests_total{model="counted",version="1",status="200"}"#, 2.0),
        (r#"requests_total{model="counted",version="1",status="400"}"#, 1.0),
        (r#"request_duration_seconds_count{model="counted"}"#, 3.0),
        (r#"queue_duration_seconds_count{model="counted"}"#, 2.0),
        (r#"batch_size_sum{model="counted"}"#, 2.0),
    ] {
        assert_eq!(server.metric(series), Some(value), "{series}");
    }
    assert!(!server.get("/metrics").text().contains("made-up"));
    server.delete("/v1/models/counted");
    eventually("its series go", || !server.get("/metrics").text().contains("counted"));
}
