//! Queues, batches, priorities, deadlines and clients that leave.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::harness::programs::{negate_and_pick, spinner, times};
use crate::harness::{Reply, Server, eventually};

fn spin(turns: i64) -> Value {
    json!({"inputs": [{"name": "turns", "datatype": "INT64", "shape": [], "data": [turns]}]})
}

fn one_lane() -> Server {
    Server::start(&["--threads", "1", "--request-timeout", "1h"])
}

/// A program with a spinner beside it, whose output is `y`.
fn with_spinner(program: String) -> String {
    let [mut both, other] = [spinner(), program].map(|text| serde_json::from_str::<Value>(&text).unwrap());
    for (part, entries) in other.as_object().unwrap() {
        both[part].as_array_mut().unwrap().extend(entries.as_array().unwrap().clone());
    }
    both.to_string()
}

/// Spins until the connection is dropped. With a priority above 0, it keeps its lane from the model's other requests.
fn spin_for_ever(server: &Server, priority: u64) -> TcpStream {
    let mut request = spin(i64::MAX);
    request["outputs"] = json!([{"name": "y"}]);
    request["parameters"] = json!({"priority": priority});
    let request = request.to_string();
    server.begin_post("/v2/models/m/infer", &format!("Content-Length: {}", request.len()), request.as_bytes())
}

fn occupy(server: &Server, priority: u64) -> TcpStream {
    let (before, _) = batches(server);
    let connection = spin_for_ever(server, priority);
    eventually("the run starts", || batches(server).0 > before);
    connection
}

/// How many runs `m` has had, and how many requests were in them.
fn batches(server: &Server) -> (f64, f64) {
    ["count", "sum"].map(|part| server.metric(&format!(r#"batch_size_{part}{{model="m"}}"#)).unwrap()).into()
}

/// Row 2 is picked, which is out of range for the shortest.
fn negate(rows: usize) -> Value {
    json!({
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": [rows, 2], "data": vec![rows; 2 * rows]},
            {"name": "at", "datatype": "INT64", "shape": [], "data": [2]},
        ],
        "outputs": [{"name": "negated"}, {"name": "picked"}],
    })
}

/// Sends one request more than `max_queue` holds while the lane is taken, and frees the lane once one is refused.
///
/// They may yet run in more batches than they need: one that has its place may not have reached the lane's queue, and a
/// batch that stalls is undone.
fn queue_up(server: &Server, requests: Vec<Value>) -> Vec<(usize, Reply)> {
    let endless = occupy(server, 1);
    let (sender, replies) = mpsc::channel();
    std::thread::scope(|scope| {
        for (index, request) in requests.into_iter().enumerate() {
            let sender = sender.clone();
            scope.spawn(move || sender.send((index, server.infer("m", request))).unwrap());
        }
        let (_, refused) = replies.recv().unwrap();
        refused.assert_refused(429, "overloaded", &["max_queue"]);
        assert_eq!(refused.header("retry-after"), Some("1"));
        drop(endless);
    });
    replies.try_iter().collect()
}

#[test]
fn a_full_queue_refuses_and_what_waited_runs_in_batches_that_a_failure_spares() {
    eventually("five requests run once each, in two batches", || {
        let server = one_lane();
        server.upload_with("m", with_spinner(negate_and_pick()), json!({"max_queue": 5, "max_batch_requests": 3}));
        for (rows, reply) in queue_up(&server, (0..6).map(negate).collect()) {
            match rows {
                ..=2 => reply.assert_refused(400, "execution_failed", &["pick"]),
                _ => assert_eq!(reply.json(200)["outputs"][0]["data"], json!(vec![-(rows as f64); 2 * rows])),
            }
        }
        let (runs, requests) = batches(&server);
        assert!(runs >= 3.0, "a batch had more than three");
        (runs, requests) == (3.0, 6.0)
    });
}

#[test]
fn bits_are_the_same_alone_in_a_batch_and_on_any_number_of_threads() {
    const WIDTH: usize = 192;
    let noise = |name: &str, shape: [usize; 2]| {
        let mut random = fastrand::Rng::with_seed(shape[0] as u64);
        let data: Vec<f32> = (0..shape[0] * shape[1]).map(|_| random.f32() - 0.5).collect();
        json!({"name": name, "datatype": "FP32", "shape": shape, "data": data})
    };
    // The softmax runs down the rows, so stacking requests would change it.
    let program = json!({
        "inputs": [{"name": "x", "datatype": "FP32", "shape": ["n", WIDTH]}],
        "constants": [noise("w", [WIDTH; 2])],
        "ops": [
            {"op": "MatMul", "inputs": ["x", "w"], "outputs": ["product"]},
            {"op": "Gelu", "inputs": ["product"], "outputs": ["bent"]},
            {"op": "Softmax", "inputs": ["bent"], "outputs": ["mixed"], "attributes": {"axis": 0}},
            {"op": "MatMul", "inputs": ["mixed", "w"], "outputs": ["z"]},
        ],
        "outputs": ["z"],
    });
    let requests = [2, 3, 7, 16, 33, 70].map(|rows| {
        json!({"inputs": [noise("x", [rows, WIDTH])], "outputs": [{"name": "z", "parameters": {"binary_data": true}}]})
    });
    let serving = |server: Server| {
        server.upload_with("m", with_spinner(program.to_string()), json!({"max_queue": 5}));
        server
    };
    let threaded = ["2", "5"].map(|threads| serving(Server::start(&["--threads", threads])));
    eventually("five requests run in one batch", || {
        let single = serving(one_lane());
        let (batched, counts) = (queue_up(&single, requests.to_vec()), batches(&single));
        assert_eq!(batched.len(), 5);
        for (index, reply) in batched {
            for server in threaded.iter().chain([&single]) {
                assert!(server.infer("m", requests[index].clone()).split().1 == reply.split().1, "request {index}");
            }
        }
        counts == (2.0, 6.0)
    });
}

#[test]
fn an_endless_run_starves_neither_another_model_nor_its_own() {
    let server = one_lane();
    server.upload("m", spinner());
    server.upload("other", times(2));
    let _endless = [occupy(&server, 0), occupy(&server, 0)];
    assert_eq!(server.factor("other"), 2.0);
    assert_eq!(server.infer("m", spin(3)).json(200)["outputs"][0]["data"], json!([3]));
}

#[test]
fn a_long_loop_does_not_hold_up_its_batch() {
    let server = one_lane();
    server.upload_with("m", spinner(), json!({"max_queue": 2}));
    let ahead = occupy(&server, 1);
    let mut endless = spin_for_ever(&server, 0);
    let mut impatient = spin(1);
    impatient["parameters"] = json!({"timeout": 1000});
    std::thread::scope(|scope| {
        let short = scope.spawn(|| std::iter::repeat_with(|| server.infer("m", spin(3))).find(|it| it.status != 429));
        eventually("both are waiting", || {
            // It is refused if it comes while the impatient one has the last place.
            endless.set_nonblocking(true).unwrap();
            if endless.peek(&mut [0]).is_ok() {
                endless = spin_for_ever(&server, 0);
            }
            server.infer("m", impatient.clone()).status == 429
        });
        drop(ahead);
        assert_eq!(short.join().unwrap().unwrap().json(200)["outputs"][0]["data"], json!([3]));
    });

    drop(endless);
    eventually("requests share a batch again", || {
        assert_eq!(server.infer("m", spin(1)).status, 200);
        let (runs, requests) = batches(&server);
        assert!(queue_up(&server, vec![spin(1); 3]).iter().all(|(_, reply)| reply.status == 200));
        batches(&server) == (runs + 2.0, requests + 3.0)
    });
}

/// With priority 1, a run that went on would keep the only lane from the model's next request for many minutes.
#[test]
fn a_deadline_or_a_departed_client_frees_the_lane_from_one_long_step() {
    const LENGTH: usize = 4_000_000;
    // FP32 has a tuned kernel, and FP64 is evaluated plainly.
    for (datatype, size) in [("FP32", 4), ("FP64", 8)] {
        let server = one_lane();
        let program = json!({
            "inputs": [{"name": "x", "datatype": datatype, "shape": ["batch", 1, "n", 1]}],
            "ops": [if size == 4 {
                json!({"op": "Attention", "inputs": ["x", "x", "x"], "outputs": ["y"]})
            } else {
                let (kernel_shape, pads) = ([LENGTH / 2, 1], [LENGTH / 4, 0, LENGTH / 4, 0]);
                json!({"op": "LpPool", "inputs": ["x"], "outputs": ["y"], "attributes": {"kernel_shape": kernel_shape, "pads": pads}})
            }],
            "outputs": ["y"],
        });
        server.upload("m", program.to_string());
        let data = vec![0; LENGTH * size];
        let long = |timeout: u64| {
            let parameters = json!({"binary_data_size": data.len()});
            let x = json!({"name": "x", "datatype": datatype, "shape": [1, 1, LENGTH, 1], "parameters": parameters});
            json!({"inputs": [x], "parameters": {"priority": 1, "timeout": timeout}})
        };
        let short = json!({
            "inputs": [{"name": "x", "datatype": datatype, "shape": [0, 1, 1, 1], "data": []}],
            "parameters": {"timeout": 60_000_000},
        });
        let assert_free = || assert_eq!(server.infer("m", short.clone()).status, 200, "{datatype}");

        server.infer_binary("m", long(1_000_000), &data).assert_refused(504, "deadline_exceeded", &[]);
        assert_free();

        let (head, (before, _)) = (long(3_600_000_000).to_string(), batches(&server));
        let lengths =
            format!("Content-Length: {}\r\nInference-Header-Content-Length: {}", head.len() + data.len(), head.len());
        let client = server.begin_post("/v2/models/m/infer", &lengths, &[head.as_bytes(), &data].concat());
        eventually("the run starts", || batches(&server).0 > before);
        drop(client);
        assert_free();
    }
}

fn upload_with_state(server: &Server) {
    let program = with_spinner(
        json!({
            "inputs": [{"name": "old", "datatype": "FP32", "shape": [1]}],
            "ops": [{"op": "Neg", "inputs": ["old"], "outputs": ["new"]}],
            "outputs": ["new"],
        })
        .to_string(),
    );
    server.upload_with("m", program, json!({"state": [{"input": "old", "output": "new"}]}));
}

fn in_sequence(mut request: Value, starts: bool, timeout: u64) -> Value {
    request["parameters"] = json!({"sequence_id": 1, "sequence_start": starts, "timeout": timeout});
    request
}

#[test]
fn a_wait_for_a_sequence_ends_at_the_deadline_or_when_the_request_ahead_leaves() {
    let server = one_lane();
    upload_with_state(&server);
    let step = |turns, timeout| in_sequence(spin(turns), true, timeout);
    let endless = step(i64::MAX, 3_600_000_000).to_string();
    let ahead =
        server.begin_post("/v2/models/m/infer", &format!("Content-Length: {}", endless.len()), endless.as_bytes());
    eventually("the run starts", || batches(&server).0 > 0.0);
    server.infer("m", step(1, 20_000)).assert_refused(504, "deadline_exceeded", &[]);
    drop(ahead);
    assert_eq!(server.infer("m", step(1, 60_000_000)).status, 200);
    assert_eq!(batches(&server).0, 2.0);
}

#[test]
fn a_client_that_leaves_a_sequence_counts_against_the_version_that_has_it() {
    let server = one_lane();
    upload_with_state(&server);
    server.infer("m", in_sequence(spin(1), true, 60_000_000)).json(200);
    assert_eq!(server.upload("m", spinner()), 2);
    let endless = in_sequence(spin(i64::MAX), false, 3_600_000_000).to_string();
    let client =
        server.begin_post("/v2/models/m/infer", &format!("Content-Length: {}", endless.len()), endless.as_bytes());
    eventually("the run starts", || batches(&server).0 == 2.0);
    drop(client);
    let left = |version| server.metric(&format!(r#"requests_total{{model="m",version="{version}",status="499"}}"#));
    eventually("it counts", || [1, 2].map(left) == [Some(1.0), None]);
}

#[test]
fn a_deadline_stops_a_run() {
    let server = Server::start(&["--request-timeout", "100ms"]);
    server.upload("spinner", spinner());
    server.infer("spinner", spin(i64::MAX)).assert_refused(504, "deadline_exceeded", &[]);

    let mut patient = spin(3);
    patient["parameters"] = json!({"timeout": 100_000_000});
    assert_eq!(server.infer("spinner", patient).json(200)["outputs"][0]["data"], json!([3]));
}

#[test]
fn a_request_that_expires_in_the_queue_frees_its_place_and_never_runs() {
    let server = one_lane();
    server.upload_with("m", spinner(), json!({"max_queue": 1}));
    let endless = occupy(&server, 1);
    let mut impatient = spin(1);
    impatient["parameters"] = json!({"timeout": 20_000, "priority": 2});
    for _ in 0..2 {
        server.infer("m", impatient.clone()).assert_refused(504, "deadline_exceeded", &["20ms", "timeout"]);
    }
    drop(endless);
    assert_eq!(server.infer("m", spin(1)).status, 200);
    assert_eq!(batches(&server), (2.0, 2.0));
}

#[test]
fn sigterm_finishes_an_accepted_request_and_exits_0() {
    let mut server = Server::start(&[]);
    server.upload("m", times(2));
    let request = json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [21]}]}).to_string();
    let _idle = TcpStream::connect(&server.address).unwrap();
    let headers = format!("Content-Length: {}\r\nExpect: 100-continue", request.len());
    let mut accepted = server.begin_post("/v2/models/m/infer", &headers, b"");
    accepted.read_exact(&mut [0; "HTTP/1.1 100".len()]).unwrap();

    server.signal(libc::SIGTERM);
    eventually("new connections are refused", || TcpStream::connect(&server.address).is_err());
    accepted.write_all(request.as_bytes()).unwrap();
    let mut reply = String::new();
    accepted.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("200 OK") && reply.contains("[42.0]"), "{reply}");
    assert_eq!(server.wait().code(), Some(0));
    assert!(!server.log().contains("still open"));
}
