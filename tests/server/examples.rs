//! The programs under `examples/` do what the README says.

use serde_json::{Value, json};

use crate::harness::Server;

fn first_output(example: &str, inputs: Value) -> Value {
    let server = Server::start(&[&format!("{}/examples/{example}.json", env!("CARGO_MANIFEST_DIR"))]);
    server.infer(example, json!({"inputs": inputs})).json(200)["outputs"][0]["data"].take()
}

#[test]
fn digits_reads_a_smudged_seven() {
    let pixels = [[1, 1, 1], [0, 0, 1], [0, 1, 1], [0, 1, 0], [0, 1, 0]];
    let inputs = json!([{"name": "pixels", "datatype": "FP32", "shape": [1, 5, 3], "data": [pixels]}]);
    assert_eq!(first_output("digits", inputs), json!([7]));
}

#[test]
fn nearest_ranks_by_angle() {
    let inputs = json!([
        {"name": "query", "datatype": "FP32", "shape": [2], "data": [1, 0]},
        {"name": "documents", "datatype": "FP32", "shape": [3, 2], "data": [[9, 9], [0, 1], [1, 0.1]]},
        {"name": "k", "datatype": "INT64", "shape": [1], "data": [2]},
    ]);
    assert_eq!(first_output("nearest", inputs), json!([2, 0]));
}

#[test]
fn collatz_walks_down_to_one() {
    let inputs = json!([{"name": "start", "datatype": "INT64", "shape": [], "data": [6]}]);
    assert_eq!(first_output("collatz", inputs), json!([3, 10, 5, 16, 8, 4, 2, 1]));
}

#[test]
fn sentiment_goes_from_text_to_labels() {
    let path = |name| format!("{}/examples/sentiment/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let server = Server::start(&[&path("sentiment"), &path("classifier")]);
    let texts = ["I loved it!", "Good at first, but then dull and awful."];
    let inputs = json!([{"name": "text", "datatype": "BYTES", "shape": [2], "data": texts}]);
    let outputs = server.infer("sentiment", json!({"inputs": inputs})).json(200)["outputs"].take();
    assert_eq!(outputs[0]["data"], json!(["positive", "negative"]));
    let is_near = |at: usize, margin: f64| {
        (outputs[1]["data"][at].as_f64().unwrap() - 1.0 / (1.0 + (-margin).exp())).abs() < 1e-6
    };
    assert!(is_near(0, 2.0) && is_near(1, 2.0), "{outputs}");
}
