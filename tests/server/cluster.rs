//! Requests that run on several nodes.

use serde_json::{Value, json};

use crate::harness::programs::{Dense, echo};
use crate::harness::{Authority, Database, Node, Reply, SECRET, Server, await_nodes, eventually, millrace, together};

/// `ops` may read `rank`, and `mine`, which is `x` times one more than that.
pub fn program(ops: Value) -> String {
    let first = json!([
        {"op": "Rank", "domain": "millrace", "inputs": [], "outputs": ["rank"]},
        {"op": "Cast", "inputs": ["rank"], "outputs": ["r"], "attributes": {"to": 1}},
        {"op": "Mul", "inputs": ["x", "r"], "outputs": ["extra"]},
        {"op": "Add", "inputs": ["x", "extra"], "outputs": ["mine"]},
    ]);
    json!({
        "inputs": [{"name": "x", "datatype": "FP32", "shape": ["n"]}],
        "constants": [{"name": "zero", "datatype": "INT64", "shape": [1], "data": [0]}],
        "ops": ([first, ops].iter().flat_map(|ops| ops.as_array().unwrap()).collect::<Vec<_>>()),
        "outputs": ["y"],
    })
    .to_string()
}

fn collective(domain: &str, op: &str, input: &str, output: &str) -> Value {
    json!({"op": op, "domain": domain, "inputs": [input], "outputs": [output]})
}

/// On `n` ranks it multiplies by `n (n + 1) / 2`.
pub fn sum() -> String {
    program(json!([collective("millrace", "AllReduce", "mine", "y")]))
}

pub fn ask(server: &Server, model: &str, x: &[f32]) -> Reply {
    server.infer(model, json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [x.len()], "data": x}]}))
}

#[track_caller]
pub fn answer(reply: Reply) -> Vec<f32> {
    serde_json::from_value(reply.json(200)["outputs"][0]["data"].take()).unwrap()
}

#[test]
fn a_lone_server_lists_itself_and_keeps_a_model_that_it_cannot_run() {
    let server = Server::start(&["--device", "cpu"]);
    let nodes = server.get("/v1/nodes").json(200)["nodes"].take();
    assert_eq!(json!([nodes[0]["sidecar"], nodes[0]["devices"][0]["kind"], nodes[1]]), json!([null, "cpu", null]));
    server.upload("one", sum());
    assert_eq!((server.factor("one"), server.metric("collective_sent_bytes_total")), (1.0, Some(0.0)));
    server.upload_with("two", sum(), json!({"ranks": 2}));
    server.get("/v2/models/two/ready").assert_refused(503, "unavailable", &["--sidecar"]);
    ask(&server, "two", &[1.0]).assert_refused(503, "unavailable", &["2 ranks", "--sidecar"]);
}

#[test]
fn wrong_flags_are_named() {
    let guessable = "sidecar --database-url postgres://nobody:hidden@127.0.0.1:1/none --cluster-secret short";
    let sidecar = format!("{guessable}-no-longer-at-all --listen");
    let cases = [
        (format!("{guessable} --listen 127.0.0.1:0"), 1, "at least 16 characters"),
        ("serve --listen 127.0.0.1:0 --sidecar 127.0.0.1:1".into(), 2, "--cluster-secret"),
        (format!("{sidecar} 7000"), 2, "HOST:PORT"),
        (format!("{sidecar} 127.0.0.1:0 --advertise 0.0.0.0:7000"), 1, "--advertise"),
        (format!("{sidecar} 127.0.0.1:0 --tls-cert c"), 2, "--tls-key"),
        (format!("{sidecar} 127.0.0.1:0 --tls-cert README.md --tls-key LICENSE --tls-ca LICENSE"), 1, "not a PEM"),
    ];
    for (arguments, status, words) in cases {
        let output = millrace().args(arguments.split(' ')).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && said.contains(words), "{arguments}: {said}");
    }
}

#[test]
fn the_microsoft_spellings_run_on_two_nodes() {
    let Some(database) = Database::postgres() else { return };
    let [node, _other] = &Node::several(&database, &[], &[]);
    // The ranks hold [1, 2] and [3, 4], and the answer has both their results.
    let cases: [(&str, &[u8]); 3] =
        [("AllReduce", &[4, 6, 4, 6]), ("AllGather", &[1, 2, 3, 4, 1, 2, 3, 4]), ("AllToAll", &[1, 3, 2, 4])];
    for (op, expected) in cases {
        let ops = json!([
            {"op": "Sum", "inputs": ["x", "r", "r"], "outputs": ["held"]},
            collective("com.microsoft", op, "held", "result"),
            collective("millrace", "AllGather", "result", "y"),
        ]);
        node.server.upload_with(op, program(ops), json!({"ranks": 2}));
        assert_eq!(
            answer(ask(&node.server, op, &[1.0, 2.0])),
            expected.iter().map(|&it| f32::from(it)).collect::<Vec<_>>()
        );
    }
    assert_eq!(node.server.metric("collective_sent_bytes_total"), Some((8 + 8 + 8 + 16 + 8 + 8).into()));
}

#[test]
fn requests_through_every_node_are_batched_and_fail_alone() {
    let Some(database) = Database::postgres() else { return };
    let nodes: [_; 3] = Node::several(&database, &[], &[]);
    // Only the last rank of three looks far enough to fail, and only if `x` has under 3 elements.
    let ops = json!([
        collective("millrace", "AllReduce", "mine", "total"),
        {"op": "Gather", "name": "pick", "inputs": ["total", "rank"], "outputs": ["picked"]},
        {"op": "Min", "inputs": ["total", "picked"], "outputs": ["least"]},
        collective("millrace", "AllReduce", "least", "y"),
    ]);
    nodes[0].server.upload_with("three", program(ops), json!({"ranks": 3}));
    nodes[1].server.upload_with("two", sum(), json!({"ranks": 2}));
    let has_batched = |node: &Node| {
        let [sum, count] =
            ["sum", "count"].map(|it| node.server.metric(&format!(r#"batch_size_{it}{{model="three"}}"#)));
        sum > count
    };
    eventually("a batch is formed", || {
        together(12, |client| {
            for turn in 0..12 {
                let (server, value) = (&nodes[client % 3].server, (client * 12 + turn) as f32);
                let len = [2, 3, 50, 9000][(client + turn) % 4];
                match (turn % 3, ask(server, if turn % 3 == 0 { "two" } else { "three" }, &vec![value; len])) {
                    (0, reply) => assert_eq!(answer(reply), vec![3.0 * value; len]),
                    (_, reply) if len == 2 => reply.assert_refused(400, "execution_failed", &["rank 2", "pick"]),
                    (_, reply) => assert_eq!(answer(reply), vec![18.0 * value; len]),
                }
            }
        });
        nodes.iter().any(has_batched)
    });
}

#[test]
fn requests_whose_sizes_depend_on_data_are_batched_and_fail_alone() {
    let Some(database) = Database::postgres() else { return };
    let nodes: [_; 2] = Node::several(&database, &[], &[]);
    // Each rank keeps the elements above its number, so they agree unless one is 1.
    let ops = json!([
        {"op": "Greater", "inputs": ["x", "r"], "outputs": ["is_kept"]},
        {"op": "Compress", "inputs": ["mine", "is_kept"], "outputs": ["kept"], "attributes": {"axis": 0}},
        collective("millrace", "AllReduce", "kept", "y"),
    ]);
    nodes[0].server.upload_with("kept", program(ops), json!({"ranks": 2}));
    let has_batched = |node: &Node| {
        let [sum, count] =
            ["sum", "count"].map(|it| node.server.metric(&format!(r#"batch_size_{it}{{model="kept"}}"#)));
        sum > count
    };
    eventually("a batch is formed", || {
        together(12, |client| {
            for turn in 0..12 {
                let (value, count) = (((client + turn) % 5 + 1) as f32, [0, 3, 50, 2000][turn % 4]);
                let reply =
                    ask(&nodes[client % 2].server, "kept", &[vec![-1.0; client + 1], vec![value; count]].concat());
                if value == 1.0 && count > 0 {
                    reply.assert_refused(400, "execution_failed", &["the ranks disagree", "rank 1 has [0]"]);
                } else {
                    assert_eq!(answer(reply), vec![3.0 * value; count]);
                }
            }
        });
        nodes.iter().any(has_batched)
    });
}

#[test]
fn what_a_cluster_cannot_run_is_refused_with_its_cause() {
    let Some(database) = Database::postgres() else { return };
    let [Node { server, .. }, _other] = &Node::several(&database, &[], &[]);
    let stranger = Node::start(&database, "127.0.0.1", "another cluster's secret", &[], &[]);
    await_nodes(&stranger.server, 1);
    server.upload_with("three", sum(), json!({"ranks": 3}));
    server.get("/v2/models/three/ready").assert_refused(503, "unavailable", &["3 devices", "2 live"]);
    ask(server, "three", &[1.0]).assert_refused(503, "unavailable", &["3 devices", "2 live"]);

    let ops = json!([
        {"op": "Unsqueeze", "inputs": ["rank", "zero"], "outputs": ["end"]},
        {"op": "Slice", "inputs": ["x", "zero", "end"], "outputs": ["part"]},
        {"op": "AllReduce", "domain": "millrace", "name": "uneven", "inputs": ["part"], "outputs": ["y"]},
    ]);
    server.upload_with("uneven", program(ops), json!({"ranks": 2}));
    ask(server, "uneven", &[1.0]).assert_refused(400, "execution_failed", &["'uneven'", "shape", "[0]", "[1]"]);

    let third = Node::start(&database, "127.0.0.1", SECRET, &[], &[]);
    await_nodes(server, 3);
    assert_eq!(third.server.factor("three"), 6.0);
    server.get("/v2/models/three/ready").json(200);
}

#[test]
fn sidecars_with_tls_take_only_their_authoritys_peers() {
    let Some(database) = Database::postgres() else { return };
    let [authority, other] = [(); 2].map(|()| Authority::new());
    let (ours, [certificate, key, _]) = (authority.flags(), other.flags());
    let (theirs, to_sidecar) = ([certificate, key, ours[2].clone()], ["--sidecar-ca", &authority.path("ca.pem")]);

    // One server reaches its sidecar through TLS, and the other does not.
    let start =
        |flags: &[&str]| Node::start(&database, "127.0.0.1", SECRET, &ours.each_ref().map(String::as_str), flags);
    let Node { server, .. } = &start(&to_sidecar);
    await_nodes(server, 1);
    let second = start(&[]);
    await_nodes(server, 2);
    let plain = Node::start(&database, "127.0.0.1", SECRET, &[], &[]);
    let foreign = Node::start(&database, "127.0.0.1", SECRET, &theirs.each_ref().map(String::as_str), &[]);
    eventually("the plain one is refused", || plain.sidecar.log().contains("takes only TLS"));
    eventually("the foreign one is refused", || foreign.sidecar.log().contains("cannot reach a peer"));
    server.upload_with("two", sum(), json!({"ranks": 2}));
    for (entry, len) in [(server, 400_000), (&second.server, 100_000), (server, 1)] {
        assert_eq!(answer(ask(entry, "two", &vec![2.0; len])), vec![6.0; len]);
    }
    let doubter = start(&["--sidecar-ca", &other.path("ca.pem")]);
    eventually("a server refuses another authority's sidecar", || doubter.server.log().contains("UnknownIssuer"));
    server.upload_with("three", sum(), json!({"ranks": 3}));
    ask(server, "three", &[1.0]).assert_refused(503, "unavailable", &["2 live"]);
}

#[test]
fn a_rank_charges_what_it_receives_before_reading_it() {
    let Some(database) = Database::postgres() else { return };
    let roomy = Node::start(&database, "127.0.0.1", SECRET, &[], &[]);
    let _small = Node::start(&database, "127.0.0.1", SECRET, &[], &["--memory-limit", "1MiB"]);
    await_nodes(&roomy.server, 2);
    roomy.server.upload_with("m", sum(), json!({"ranks": 2}));
    ask(&roomy.server, "m", &vec![1.0; 300_000]).assert_refused(413, "too_large", &["inputs", "--memory-limit"]);
    assert_eq!(answer(ask(&roomy.server, "m", &[1.0])), [3.0]);
}

#[test]
fn a_model_runs_on_three_nodes_that_each_lack_the_memory_for_it() {
    let Some(database) = Database::postgres() else { return };
    let nodes: [_; 3] = Node::several(&database, &[], &["--memory-limit", "2MiB"]);
    let dense = Dense::new(1024, 1);
    nodes[0].server.post_program("whole", dense.onnx()).assert_refused(
        413,
        "too_large",
        &["4.0 MiB", "--memory-limit"],
    );
    nodes[0].server.upload_with("split", dense.onnx(), json!({"ranks": 3}));
    for Node { server, .. } in &nodes {
        assert!((1 << 20..3 << 19).contains(&server.resident_bytes()), "each holds a third before any request");
        dense.assert_served(server, "split", 1);
    }

    // Only one of the two fits at a time, and nodes may start their steps in any order.
    let other = Dense::new(1024, 2);
    nodes[1].server.upload_with("other", other.onnx(), json!({"ranks": 3}));
    together(6, |client| {
        let (model, name) = [(&dense, "split"), (&other, "other")][client % 2];
        (0..2).for_each(|_| model.assert_served(&nodes[client % 3].server, name, 1));
    });
    nodes[2].server.delete("/v1/models/split");
    nodes[2].server.delete("/v1/models/other");
    eventually("the shares are freed", || nodes.iter().all(|node| node.server.resident_bytes() < 1 << 19));
}

#[test]
fn strings_pass_between_nodes_whole() {
    let Some(database) = Database::postgres() else { return };
    let nodes: [_; 2] = Node::several(&database, &[], &[]);
    nodes[0].server.upload_with("m", echo("BYTES"), json!({"ranks": 2}));
    for count in [0, 1, 3000] {
        let texts: Vec<_> = (0..count).map(|index| "é".repeat(index % 50)).collect();
        let request = json!({"inputs": [{"name": "x", "datatype": "BYTES", "shape": [count], "data": texts}]});
        for Node { server, .. } in &nodes {
            assert_eq!(server.infer("m", request.clone()).json(200)["outputs"][0]["data"], json!(texts));
        }
    }
}
