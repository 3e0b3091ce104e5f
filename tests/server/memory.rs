//! The memory limit: eviction, waiting for room, and memory that comes back.

use serde_json::{Value, json};

use crate::harness::programs::{Dense, spinner};
use crate::harness::{Server, eventually, together};

const MIB: usize = 1 << 20;

#[test]
fn more_models_than_fit_are_evicted_stay_ready_and_load_again_without_compiling() {
    let server = Server::start(&["--memory-limit", "2.5MiB"]);
    let models = [1, 2, 3, 4, 5].map(|seed| (format!("m{seed}"), Dense::new(512, seed)));
    for (name, dense) in &models {
        server.upload(name, dense.onnx());
    }
    assert!(server.metric("evictions_total") >= Some(3.0));
    assert_eq!(server.get("/v2/models/m1/ready").status, 200);
    together(15, |client| {
        let (name, dense) = &models[client % 5];
        dense.assert_served(&server, name, 2);
        assert!(server.resident_bytes() < 3 * MIB);
    });
    assert_eq!(server.plan_counts(), [5.0, 0.0]);
    for (name, _) in &models {
        assert_eq!(server.delete(&format!("/v1/models/{name}")).status, 204);
    }
    eventually("all the memory is returned", || server.resident_bytes() == 0);
}

fn int64(name: &str, shape: &[usize], number: usize) -> Value {
    json!({"name": name, "datatype": "INT64", "shape": shape, "data": [number]})
}

#[test]
fn requests_that_fit_only_one_at_a_time_all_wait_their_turn() {
    let server = Server::start(&["--memory-limit", "3MiB", "--threads", "4"]);
    let count_by_summing = json!({
        "inputs": [{"name": "count", "datatype": "INT64", "shape": [1]}],
        "ops": [
            {"op": "ConstantOfShape", "inputs": ["count"], "outputs": ["ones"], "attributes": {"value": int64("one", &[1], 1)}},
            {"op": "ReduceSum", "inputs": ["ones"], "outputs": ["y"]},
        ],
        "outputs": ["y"],
    });
    server.upload("m", count_by_summing.to_string());
    let using = |bytes: usize| server.infer("m", json!({"inputs": [int64("count", &[1], bytes / 8)]}));
    together(12, |_| assert_eq!(using(2 * MIB).json(200)["outputs"][0]["data"], json!([2 * MIB / 8])));
    using(4 * MIB).assert_refused(413, "too_large", &["--memory-limit"]);
}

#[test]
fn bodies_count_as_they_arrive_and_take_turns() {
    let (server, dense) = (Server::start(&["--memory-limit", "8MiB"]), Dense::new(256, 1));
    server.upload("m", dense.onnx());
    let idle = server.resident_bytes();
    let stalled = server.begin_post("/v2/models/m/infer", &format!("Content-Length: {}", 200 * MIB), &[b' '; 1000]);
    eventually("the bytes received are counted", || server.resident_bytes() == idle + 1000);
    drop(stalled);

    let send = |rows: usize| {
        let parameters = json!({"binary_data_size": rows * 1024});
        let input = json!({"name": "x", "datatype": "FP32", "shape": [rows, 256], "parameters": parameters});
        let request = json!({"inputs": [input], "parameters": {"binary_data_output": true}});
        server.infer_binary("m", request, &vec![0; rows * 1024])
    };
    together(16, |_| assert_eq!(send(1024).split().1.len(), MIB));
    send(9 * 1024).assert_refused(413, "too_large", &["--memory-limit"]);
    // This fits, but not beside the weights.
    send(8 * 1024 - 128).assert_refused(413, "too_large", &["--memory-limit"]);
}

#[test]
fn a_loop_that_collects_for_ever_meets_the_limit() {
    let server = Server::start(&["--memory-limit", "1MiB"]);
    let mut program: Value = serde_json::from_str(&spinner()).unwrap();
    let each_turn = json!({"op": "Neg", "inputs": ["turn"], "outputs": ["collected"]});
    let spin = &mut program["ops"][0];
    spin["attributes"]["body"]["ops"].as_array_mut().unwrap().push(each_turn);
    spin["attributes"]["body"]["outputs"] = json!(["go_on", "next", "collected"]);
    spin["outputs"] = json!(["y", "all"]);
    program["outputs"] = json!(["all"]);
    server.upload("m", program.to_string());
    let endless = json!({"inputs": [int64("turns", &[], 1 << 60)]});
    server.infer("m", endless).assert_refused(413, "too_large", &["--memory-limit"]);
    eventually("what it collected is returned", || server.resident_bytes() < 16 << 10);
}
