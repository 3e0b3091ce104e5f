//! Requests that are refused, with the cause named.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::harness::Server;
use crate::harness::programs::{echo, negate_and_pick, times};

#[test]
fn a_request_that_does_not_fit_the_model_names_its_fault() {
    let server = Server::start(&[]);
    server.upload("m", negate_and_pick());
    let sound = json!({"inputs": [
        {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]},
        {"name": "at", "datatype": "INT64", "shape": [], "data": [0]},
    ], "outputs": [{"name": "negated"}, {"name": "picked"}], "parameters": {"timeout": 0}});
    let with = |place: &str, value: Value| {
        let mut request = sound.clone();
        *request.pointer_mut(place).unwrap() = value;
        server.infer("m", request)
    };
    let cases: [(&str, Value, &[&str]); 17] = [
        ("/inputs/0/name", json!("pixels"), &["pixels"]),
        ("/inputs/1", sound["inputs"][0].clone(), &["x"]),
        ("/inputs", json!([sound["inputs"][0]]), &["at"]),
        ("/inputs", json!("x"), &["inputs"]),
        ("/inputs/0/datatype", json!("FP64"), &["FP32", "FP64"]),
        ("/inputs/0/datatype", json!("float"), &["float", "FP32"]),
        ("/inputs/0/shape", json!([2, 1]), &["x"]),
        ("/inputs/0/shape", json!([2]), &["x"]),
        ("/inputs/0/shape", json!([-1, 2]), &["x", "-1"]),
        ("/inputs/0/shape", json!([1u64 << 40, 1u64 << 40]), &["x"]),
        ("/inputs/0/shape", json!([1u64 << 40, 2]), &["x", "data has 2"]),
        ("/inputs/0/shape", json!([1.5]), &["inputs[0].shape[0]"]),
        ("/inputs/0/data", json!([1, "two"]), &["x", "two"]),
        ("/inputs/0/data", json!(null), &["x", "data"]),
        ("/outputs/1/name", json!("nope"), &["nope"]),
        ("/outputs/1", json!({"name": "picked", "parameters": {"classification": -1}}), &["classification"]),
        ("/parameters/timeout", json!(-1), &["timeout"]),
    ];
    for (place, value, naming) in cases {
        with(place, value).assert_refused(400, "invalid_request", naming);
    }
    with("/inputs/1/data", json!([7])).assert_refused(400, "execution_failed", &["pick", "7"]);
    assert_eq!(with("/parameters/timeout", json!(u64::MAX)).status, 200);
}

#[test]
fn malformed_binary_tensors_are_refused() {
    let server = Server::start(&[]);
    server.upload("FP32", echo("FP32"));
    server.upload("BYTES", echo("BYTES"));
    let cases: [(&str, usize, &[u8], &str); 6] = [
        ("FP32", 4, &[0; 3], "only 3 bytes"),
        ("FP32", 4, &[0; 5], "1 bytes"),
        ("FP32", 8, &[0; 8], "takes 4 bytes"),
        ("BYTES", 5, &[2, 0, 0, 0, 0], "runs past"),
        ("BYTES", 6, &[1, 0, 0, 0, 0, 0], "left after"),
        ("BYTES", 5, &[1, 0, 0, 0, 0xff], "UTF-8"),
    ];
    for (datatype, size, raw, naming) in cases {
        let input = json!({"name": "x", "datatype": datatype, "shape": [1], "parameters": {"binary_data_size": size}});
        server.infer_binary(datatype, json!({"inputs": [input]}), raw).assert_refused(
            400,
            "invalid_request",
            &[naming],
        );
    }
    for length in ["many", "-1", "3", "18446744073709551615"] {
        let reply = server.post("/v2/models/FP32/infer", &[("inference-header-content-length", length)], "{}");
        reply.assert_refused(400, "invalid_request", &["Inference-Header-Content-Length", length]);
    }
}

#[test]
fn every_json_body_is_decoded_alike() {
    let server = Server::start(&["--memory-limit", "8MiB"]);
    server.upload("m", times(2));
    let infer = json!({"id": "é𝄞", "inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [3]}]});
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for (path, json) in [
        ("/v2/models/m/infer", &*infer.to_string()),
        ("/v2/repository/index", r#"{"ready": true}"#),
        ("/v2/repository/models/m/load", "{}"),
    ] {
        let expected = server.post(path, &[], json).json(200);
        assert_eq!(server.post(path, &[], format!("\u{feff}{json}")).json(200), expected);
        assert_eq!(server.post(path, &[], utf16(json)).json(200), expected);
        server.post(path, &[], &utf16(json)[2..]).assert_refused(400, "invalid_request", &["byte-order mark"]);
        server.post(path, &[], b"{\n\"\xe9\": 1}").assert_refused(400, "invalid_request", &["UTF-8 at line 2"]);
    }

    let unannounced = [infer.to_string().as_bytes(), &1f32.to_le_bytes()].concat();
    let path = "/v2/models/m/infer";
    server.post(path, &[], unannounced).assert_refused(400, "invalid_request", &["Inference-Header-Content-Length"]);
    // Only text that must be copied is counted a second time.
    assert_eq!(server.post(path, &[], infer.to_string() + &" ".repeat(3 << 20)).status, 200);
    server.post(path, &[], vec![0xff; 3 << 20]).assert_refused(413, "too_large", &["not UTF-8", "--memory-limit"]);
}

#[test]
fn outsize_requests_are_refused_and_the_server_goes_on() {
    let server = Server::start(&["--max-request-bytes", "1MiB", "--memory-limit", "64MiB"]);
    server.upload("m", times(2));
    let path = "/v2/models/m/infer";
    server.post(path, &[], vec![b' '; 8 << 20]).assert_refused(413, "too_large", &["--max-request-bytes"]);

    let mut bomb = Vec::new();
    GzEncoder::new(&mut bomb, Compression::fast()).write_all(&vec![b' '; 4 << 20]).unwrap();
    server.post(path, &[("content-encoding", "gzip")], bomb).assert_refused(413, "too_large", &["decompressed"]);
    server.post(path, &[("content-encoding", "br")], "{}").assert_refused(400, "invalid_request", &["br"]);

    for start in [r#"{"inputs": [{"data": "#, r#"{"unknown": "#, ""] {
        server.post(path, &[], start.to_owned() + &"[".repeat(500_000)).assert_refused(
            400,
            "invalid_request",
            &["JSON"],
        );
    }
    let long_list = json!({"inputs": [], "outputs": vec![json!({"name": ""}); 70_000]});
    server.infer("m", long_list).assert_refused(400, "invalid_request", &["outputs", "65536"]);
    let long_name = json!({"name": "é".repeat(200_000), "datatype": "FP32", "shape": [1], "data": [1]});
    assert!(server.infer("m", json!({"inputs": [long_name]})).json(400).to_string().len() < 20_000);

    let zeros = json!({
        "inputs": [{"name": "size", "datatype": "INT64", "shape": [2]}],
        "ops": [{"op": "ConstantOfShape", "inputs": ["size"], "outputs": ["y"]}],
        "outputs": ["y"],
    });
    server.upload("zeros", zeros.to_string());
    let size = json!({"name": "size", "datatype": "INT64", "shape": [2], "data": [1 << 15, 1 << 15]});
    server.infer("zeros", json!({"inputs": [size]})).assert_refused(413, "too_large", &[]);
    assert_eq!(server.factor("m"), 2.0);
}

#[test]
fn every_refusal_keeps_the_error_contract() {
    let server = Server::start(&[]);
    server.get("/v1/nothing").assert_refused(404, "not_found", &["/v1/nothing"]);
    let wrong_method = server.get("/v2/models/m/infer");
    wrong_method.assert_refused(405, "method_not_allowed", &["GET"]);
    assert_eq!(wrong_method.header("allow"), Some("POST"));
    server.get("/v1/models?limit=few").assert_refused(400, "invalid_request", &["limit"]);
    server.get("/v1/models?limit=0").assert_refused(400, "invalid_request", &["limit"]);
    server.get("/v1/models/m/versions/first").assert_refused(400, "invalid_request", &["first", "latest"]);
    server.get("/v2/models/%FF").assert_refused(400, "invalid_request", &["UTF-8"]);
    server.post("/v2/models/absent/infer", &[], vec![0; 8 << 20]).assert_refused(404, "not_found", &["absent"]);
}

#[test]
fn another_site_s_page_cannot_use_a_local_server() {
    let (local, open) = (Server::start(&[]), Server::start(&["--allow-anonymous"]));
    let ask = |server: &Server, headers: &[(&str, &str)]| server.try_call("GET", "/v1/models", headers, ()).unwrap();
    for server in [&local, &open] {
        for header in [("origin", "https://elsewhere.example"), ("origin", "null"), ("sec-fetch-site", "cross-site")] {
            ask(server, &[header]).assert_refused(403, "forbidden", &["another site"]);
        }
        assert_eq!(ask(server, &[("origin", &format!("http://{}", server.address))]).status, 200);
        assert_eq!(ask(server, &[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")]).status, 200);
    }
    let rebound = [("host", "elsewhere.example"), ("origin", "http://elsewhere.example")];
    ask(&local, &rebound).assert_refused(403, "forbidden", &["elsewhere.example", "--allow-anonymous"]);
    assert_eq!(ask(&open, &rebound).status, 200);
}
