//! Uploads that are refused, with the cause named and nothing stored.

use serde_json::json;

use crate::harness::programs::{Dense, times};
use crate::harness::{Database, Form, Server};

#[test]
fn a_bad_program_leaves_nothing_behind() {
    let database = Database::sqlite();
    let (server, dense) = (database.serve(), Dense::new(64, 1));
    let cases: [(Vec<u8>, &str, &[&str]); 7] = [
        (Vec::new(), "invalid_program", &["empty"]),
        (dense.onnx()[..5000].into(), "invalid_program", &[]),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n".into(), "invalid_program", &["LFS"]),
        (b"{\n\"inputs\": [\n}".into(), "invalid_program", &["line 3"]),
        (times(2).replace(r#"["x","k"]"#, r#"["x","ghost"]"#).into(), "invalid_program", &["ghost"]),
        (times(2).replace("Mul", "Frobnicate").into(), "unsupported_operator", &["Frobnicate"]),
        (dense.onnx_beside("w.bin"), "invalid_program", &["w.bin"]),
    ];
    for (program, code, naming) in cases {
        server.post_program("bad", program).assert_refused(400, code, naming);
    }
    let short = Form::default().part("program", dense.onnx_beside("w.bin")).file("w.bin", &dense.weights()[..100]);
    server.post_form("bad", short).assert_refused(400, "invalid_program", &["w.bin"]);

    server.get("/v1/models/bad").assert_refused(404, "not_found", &["bad"]);
    assert_eq!(["models", "blobs", "plans"].map(|table| database.rows(table)), [0, 0, 0]);
    assert_eq!(server.weight_files().len(), 0);
}

#[test]
fn external_data_never_comes_from_the_server_s_disk() {
    let (server, dense) = (Server::start(&[]), Dense::new(8, 1));
    let file = server.data_dir.join("w.bin");
    std::fs::write(&file, dense.weights()).unwrap();
    for location in [file.to_str().unwrap(), "w.bin", "../w.bin"] {
        server.post_program("m", dense.onnx_beside(location)).assert_refused(400, "invalid_program", &["w.bin"]);
    }
}

#[test]
fn a_bad_name_is_refused() {
    let server = Server::start(&[]);
    for name in ["-dash", ".dot", "a%20b", "a%2Fb", "a%00", "%C3%A9", "stats", &"n".repeat(129)] {
        server.post_program(name, times(2)).assert_refused(400, "invalid_request", &["name"]);
        server.delete(&format!("/v1/models/{name}")).assert_refused(400, "invalid_request", &["name"]);
    }
    server.post_program("%FF", times(2)).assert_refused(400, "invalid_request", &["UTF-8"]);
    assert_eq!(server.upload(&"n".repeat(128), times(2)), 1);
}

#[test]
fn a_bad_setting_is_named() {
    let server = Server::start(&[]);
    for (settings, naming) in [
        (r#"{"max_bach_requests": 4}"#, "max_bach_requests"),
        (r#"{"max_batch_requests": 0}"#, "max_batch_requests"),
        (r#"{"max_queue": "many"}"#, "max_queue"),
        (r#"{"order": "random"}"#, "order"),
        (r#"{"typical_dims": {"n": -1}}"#, "typical_dims.n"),
        (r#"{"ranks": 0}"#, "ranks"),
        (r#"{"state": [{"input": "x", "output": "z"}]}"#, "state"),
        ("[4]", "settings"),
        ("{", "line 1"),
    ] {
        let form = Form::default().part("program", times(2)).part("settings", settings);
        server.post_form("m", form).assert_refused(400, "invalid_request", &[naming]);
    }
    let harmless = json!({"ranks": 1, "state": [], "precision": "fp16", "cpu_ops": ["Mul"], "typical_dims": {"z": 9}});
    assert_eq!(server.upload_with("m", times(2), harmless)["settings"]["precision"], "fp16");
}

#[test]
fn a_bad_form_is_explained() {
    let server = Server::start(&[]);
    server.upload("m", times(2));
    let with_program = || Form::default().part("program", times(3));
    for (form, naming) in [
        (Form::default().part("settings", "{}"), "program"),
        (with_program().part("program", times(4)), "two program"),
        (with_program().part("model", ""), "model"),
        (with_program().part("from", "1"), "from"),
        (Form::default().part("from", "first"), "first"),
        (with_program().part("file", "nameless"), "file name"),
        (with_program().file("../w", ""), "../w"),
        (with_program().file("w", "1").file("w", "2"), "two files"),
        (with_program().part("settings", vec![b' '; 10 << 20]), "8 MiB"),
    ] {
        server.post_form("m", form).assert_refused(400, "invalid_request", &[naming]);
    }
    server.post_form("m", Form::default().part("from", "7")).assert_refused(404, "not_found", &["7"]);

    let (path, whole) = ("/v1/models/m/versions", with_program().finish());
    for (headers, body, naming) in [
        (Form::CONTENT_TYPE, &whole[..whole.len() - 30], "multipart"),
        (Form::CONTENT_TYPE, &vec![0; 10 << 20], "no part"),
        (("content-type", "multipart/form-data"), &whole, "boundary"),
        (("content-encoding", "gzip"), &whole, "Content-Encoding"),
    ] {
        server.post(path, &[headers], body).assert_refused(400, "invalid_request", &[naming]);
    }
    assert_eq!(server.get("/v1/models/m").json(200)["versions"], json!([1]));
}

#[test]
fn an_upload_over_a_limit_gets_413() {
    let server = Server::start(&["--max-program-bytes", "2MiB", "--memory-limit", "512KiB"]);
    let large = vec![0; 12 << 20];
    server.post_program("m", &large).assert_refused(413, "too_large", &["--max-program-bytes"]);
    for (headers, body) in
        [(&[][..], large.clone()), (&[Form::CONTENT_TYPE], Form::default().file("w", large).finish())]
    {
        let chunked = ureq::SendBody::from_owned_reader(std::io::Cursor::new(body));
        let reply = server.try_call("POST", "/v1/models/m/versions", headers, chunked).unwrap();
        reply.assert_refused(413, "too_large", &["--max-program-bytes"]);
    }
    server.post_program("m", Dense::new(512, 1).onnx()).assert_refused(413, "too_large", &["--memory-limit"]);
}
