//! State that the server holds between requests.

use serde_json::{Value, json};

use crate::harness::programs::echo;
use crate::harness::{Form, Reply, Server, eventually, together};

/// `total = y = count + step * x`, which fails unless `x` is 0, 1 or -1. `count` has `width` elements.
fn counter(step: i64, width: usize) -> String {
    json!({
        "inputs": [
            {"name": "x", "datatype": "INT64", "shape": []},
            {"name": "count", "datatype": "INT64", "shape": [width]},
        ],
        "constants": [{"name": "steps", "datatype": "INT64", "shape": [2], "data": [0, step]}],
        "ops": [
            {"op": "Gather", "inputs": ["steps", "x"], "outputs": ["step"]},
            {"op": "Add", "inputs": ["count", "step"], "outputs": ["total"]},
            {"op": "ReduceMax", "inputs": ["total"], "outputs": ["y"]},
        ],
        "outputs": ["total", "y"],
    })
    .to_string()
}

fn upload_counter(server: &Server, step: i64, width: usize) {
    server.upload_with("m", counter(step, width), json!({"state": [{"input": "count", "output": "total"}]}));
}

fn request(x: i64, id: impl Into<Value>, flags: &[&str]) -> Value {
    let mut parameters = json!({"sequence_id": id.into()});
    flags.iter().for_each(|flag| parameters[format!("sequence_{flag}")] = true.into());
    json!({"inputs": [{"name": "x", "datatype": "INT64", "shape": [], "data": [x]}], "parameters": parameters})
}

fn add(server: &Server, x: i64, id: impl Into<Value>, flags: &[&str]) -> Reply {
    server.infer("m", request(x, id, flags))
}

#[track_caller]
fn total(reply: Reply) -> i64 {
    let outputs = reply.json(200)["outputs"].take();
    assert_eq!(outputs.as_array().unwrap().len(), 1, "{outputs}");
    outputs[0]["data"][0].as_i64().unwrap()
}

#[test]
fn a_counter_keeps_its_state_through_a_failed_request() {
    let server = Server::start(&[]);
    upload_counter(&server, 1, 1);
    let metadata = server.get("/v2/models/m").json(200);
    assert_eq!(["inputs", "outputs"].map(|side| metadata[side].as_array().unwrap().len()), [1, 1]);

    assert_eq!(total(add(&server, 1, 7, &["start"])), 1);
    for flags in [&[][..], &["start"], &["end"]] {
        add(&server, 99, 7, flags).assert_refused(400, "execution_failed", &[]);
    }
    assert_eq!(total(add(&server, 1, 7, &[])), 2);
    add(&server, 1, "7", &[]).assert_refused(400, "invalid_request", &["sequence \"7\"", "sequence_start"]);
    assert_eq!(total(add(&server, 1, 7, &["start"])), 1);
    assert_eq!(total(add(&server, 1, 7, &["end"])), 2);
    add(&server, 1, 7, &[]).assert_refused(400, "invalid_request", &["sequence 7"]);
    assert_eq!(total(add(&server, 1, "once", &["start", "end"])), 1);
    add(&server, 1, 0, &["start"]).assert_refused(400, "invalid_request", &["sequence_id"]);
    add(&server, 1, "long".repeat(99), &["start"]).assert_refused(400, "invalid_request", &["sequence_id"]);
}

#[test]
fn requests_of_one_sequence_run_one_after_another() {
    let server = Server::start(&["--threads", "4"]);
    upload_counter(&server, 1, 10_000);
    add(&server, 0, 1, &["start"]).json(200);
    let mut totals = together(24, |_| total(add(&server, 1, 1, &[])));
    totals.sort_unstable();
    assert_eq!(totals, (1..=24).collect::<Vec<_>>());
}

#[test]
fn a_sequence_belongs_to_its_key_and_stays_on_its_version() {
    let server = Server::start(&["--admin-key", "an-admin-key-that-is-long-enough"]);
    upload_counter(&server, 1, 1);
    add(&server, 1, 1, &["start"]).json(200);

    let made = server.post("/v1/keys", &[], json!({"name": "other", "role": "infer"}).to_string()).json(201);
    let other = format!("Bearer {}", made["key"].as_str().unwrap());
    let body = request(1, 1, &[]).to_string();
    let reply = server.call_as_stranger("POST", "/v2/models/m/infer", &[("authorization", &other)], &body);
    reply.assert_refused(400, "invalid_request", &["sequence 1"]);

    upload_counter(&server, 10, 1);
    for (model, expected) in [("m", 2), ("m/versions/latest", 3), ("m/versions/1", 4)] {
        let reply = server.infer(model, request(1, 1, &[]));
        assert_eq!(reply.json(200)["model_version"], "1");
        assert_eq!(total(reply), expected);
    }
    assert_eq!(total(add(&server, 1, 1, &["start"])), 10);
}

#[test]
fn a_request_that_names_a_version_is_answered_by_no_other() {
    let server = Server::start(&[]);
    upload_counter(&server, 1, 1);
    upload_counter(&server, 10, 1);
    server.upload("m", echo("INT64").replace(r#"["n"]"#, "[]"));
    let send = |version: u64, flags: &[&str]| server.infer(&format!("m/versions/{version}"), request(1, 7, flags));
    assert_eq!([total(send(1, &["start"])), total(send(2, &["start"]))], [1, 10]);
    send(1, &[]).assert_refused(400, "invalid_request", &["sequence 7", "version 2"]);
    assert_eq!([total(send(3, &["end"])), total(send(2, &[]))], [1, 20]);
}

#[test]
fn a_sequence_ends_with_its_version_and_with_its_model() {
    let server = Server::start(&[]);
    upload_counter(&server, 1, 1);
    for path in ["/v1/models/m/versions/1", "/v1/models/m"] {
        add(&server, 1, 1, &["start"]).json(200);
        assert_eq!(server.delete(path).status, 204);
        upload_counter(&server, 1, 1);
        add(&server, 1, 1, &[]).assert_refused(400, "invalid_request", &["deleted", "sequence_start"]);
    }
}

#[test]
fn sequences_count_against_memory_are_never_evicted_and_go_with_their_model() {
    let server = Server::start(&["--memory-limit", "4MiB"]);
    upload_counter(&server, 1, 50_000);
    let (started, refusal) =
        (1..20).map(|id| (id - 1, add(&server, 1, id, &["start"]))).find(|(_, reply)| reply.status != 200).unwrap();
    refusal.assert_refused(429, "overloaded", &["sequences", "--memory-limit"]);
    assert!(started >= 6 && server.resident_bytes() > started * 400_000);
    assert_eq!(total(add(&server, 1, 1, &["end"])), 2);
    assert_eq!(total(add(&server, 1, 99, &["start"])), 1);
    assert_eq!(server.delete("/v1/models/m").status, 204);
    eventually("the sequences are dropped", || server.resident_bytes() == 0);
}

/// `new` is `old` with `count` more elements, and `y` is their sum.
fn upload_appender(server: &Server) {
    let one = json!({"name": "one", "datatype": "INT64", "shape": [1], "data": [1]});
    let program = json!({
        "inputs": [
            {"name": "count", "datatype": "INT64", "shape": [1]},
            {"name": "old", "datatype": "INT64", "shape": ["n"]},
        ],
        "ops": [
            {"op": "ConstantOfShape", "inputs": ["count"], "outputs": ["ones"], "attributes": {"value": one}},
            {"op": "Concat", "inputs": ["ones", "old"], "outputs": ["new"], "attributes": {"axis": 0}},
            {"op": "ReduceSum", "inputs": ["new"], "outputs": ["y"]},
        ],
        "outputs": ["new", "y"],
    });
    server.upload_with("m", program.to_string(), json!({"state": [{"input": "old", "output": "new"}]}));
}

fn append(server: &Server, count: i64, id: i64, flags: &[&str]) -> Reply {
    let mut request = request(0, id, flags);
    request["inputs"] = json!([{"name": "count", "datatype": "INT64", "shape": [1], "data": [count]}]);
    server.infer("m", request)
}

#[test]
fn a_sequence_can_be_ended_when_others_have_filled_memory() {
    let server = Server::start(&["--memory-limit", "8MiB"]);
    upload_appender(&server);
    assert_eq!(total(append(&server, 250_000, 1, &["start"])), 250_000);
    let refusal = (2..100).map(|id| append(&server, 25_000, id, &["start"])).find(|reply| reply.status != 200);
    refusal.unwrap().assert_refused(429, "overloaded", &["sequences"]);
    append(&server, 1, 1, &[]).assert_refused(429, "overloaded", &["sequences"]);
    assert_eq!(total(append(&server, 1, 1, &["end"])), 250_001);
    eventually("the overdraft is returned", || server.resident_bytes() <= 8 << 20);
}

#[test]
fn a_sequence_that_could_never_take_another_step_is_told_what_that_needs() {
    let server = Server::start(&["--memory-limit", "8MiB"]);
    upload_appender(&server);
    assert_eq!(total(append(&server, 300_000, 1, &["start"])), 300_000);
    let refusal = append(&server, 300_000, 1, &[]);
    refusal.assert_refused(413, "too_large", &["--memory-limit"]);
    let needed: u32 = refusal.text().split(' ').find_map(|word| word.parse().ok()).unwrap();
    assert!((7_200_000..7_210_000).contains(&needed), "{needed}");
    assert_eq!(total(append(&server, 0, 1, &["end"])), 300_000);
}

#[test]
fn state_must_fit_the_program() {
    let server = Server::start(&[]);
    for (input, output, naming) in [("past", "total", "past"), ("count", "next", "next"), ("count", "y", "[1]")] {
        let settings = json!({"state": [{"input": input, "output": output}]}).to_string();
        let form = Form::default().part("program", counter(1, 2)).part("settings", settings);
        server.post_form("m", form).assert_refused(400, "invalid_request", &["state", naming]);
    }
    let pair = json!({"input": "count", "output": "total"});
    let form =
        Form::default().part("program", counter(1, 2)).part("settings", json!({"state": [pair, pair]}).to_string());
    server.post_form("m", form).assert_refused(400, "invalid_request", &["is named twice"]);
}

#[test]
fn a_state_may_grow_and_is_shown_when_it_is_named() {
    let program = json!({
        "inputs": [
            {"name": "x", "datatype": "INT64", "shape": [2, 1]},
            {"name": "past", "datatype": "INT64", "shape": [2, "tokens"]},
        ],
        "ops": [
            {"op": "Concat", "inputs": ["past", "x"], "outputs": ["present"], "attributes": {"axis": 1}},
            {"op": "ReduceSum", "inputs": ["present"], "outputs": ["y"]},
        ],
        "outputs": ["present", "y"],
    });
    let server = Server::start(&[]);
    server.upload_with("m", program.to_string(), json!({"state": [{"input": "past", "output": "present"}]}));
    let send = |token: i64, outputs: Value| {
        let inputs = json!([{"name": "x", "datatype": "INT64", "shape": [2, 1], "data": [token, 10 * token]}]);
        let parameters = json!({"sequence_id": 1, "sequence_start": token == 1});
        server.infer("m", json!({"inputs": inputs, "outputs": outputs, "parameters": parameters}))
    };
    assert_eq!([1, 2].map(|token| total(send(token, json!([])))), [11, 33]);
    let shown = send(3, json!([{"name": "present"}])).json(200)["outputs"][0].take();
    assert_eq!((&shown["shape"], &shown["data"]), (&json!([2, 3]), &json!([1, 2, 3, 10, 20, 30])));
}
