//! A newcomer's slips get the cause and the next step.

use crate::harness::programs::times;
use crate::harness::{Form, Server, Shell};

#[test]
fn a_wrong_request_is_shown_the_right_one() {
    let server = Server::start(&[]);
    server.upload("m", times(2));
    for (path, body, status, naming) in [
        ("/v1/models/m/infer", "{}", 404, "POST /v2/models/{name}/infer"),
        ("/v2/models/m/infer/", "{}", 404, "POST /v2/models/{name}/infer"),
        ("/health", "", 404, "GET /v2/health/live"),
        ("/v2/models", "", 404, "the nearest is"),
        ("/nothing", "", 404, "/openapi.json"),
        ("/v1/models/m/traffic", "{}", 405, "use PUT"),
        ("/v2/models/m:1/infer", "{}", 404, "NAME/versions/NUMBER"),
        ("/v2/models/m/versions/7/infer", "{}", 404, "GET /v1/models/m lists"),
        ("/v2/models/m/infer", r#"{"instances": [1]}"#, 400, r#"send {"inputs": ["#),
        ("/v1/models/m/versions", "m.json", 400, "--data-binary @"),
    ] {
        let error = server.post(path, &[], body).json(status);
        assert!(error["error"].as_str().unwrap().contains(naming), "{path}: {error}");
    }
    for path in ["/chat/completions", "/v1/v1/chat/completions", "/v1/responses"] {
        let error = server.post(path, &[], "{}").json(404);
        assert!(error["error"]["message"].as_str().unwrap().ends_with("POST /v1/chat/completions"), "{error}");
    }
}

#[test]
fn a_wrong_command_is_shown_the_right_one() {
    let server = Server::start(&[]);
    let shell = Shell::of(&server);
    shell.fails("models --url 8000", "HOST:PORT");
    shell.fails("push owner/repo", "hf://owner/repo");
    shell.fails("models absent", "`millrace models`");
    ["checkpoint/config.json", "checkpoint/model.safetensors", "triton/config.pbtxt"]
        .into_iter()
        .for_each(|file| _ = shell.write(file, "nonsense"));
    shell.fails("push checkpoint", "cannot push checkpoint: ");
    shell.fails("push triton", "cannot push triton: config.pbtxt");
    for (command, naming) in [
        ("serve --port 80", "--listen"),
        ("serve --memory-limit 4", "4GiB"),
        ("keys create app --requests-per-minute 0", "leave it out for no limit"),
    ] {
        let outcome = shell.run(command);
        assert!(outcome.status == Some(2) && outcome.err.contains(naming), "{command}: {}", outcome.err);
    }
    for (address, naming) in [(server.address.as_str(), "change --listen"), ("8000", "HOST:PORT")] {
        let outcome = shell.run(&format!("serve --listen {address} --data-dir data"));
        assert!(outcome.status == Some(1) && outcome.err.contains(naming), "{address}: {}", outcome.err);
    }
}

#[test]
fn json_within_a_string_is_not_parsed_past_the_bound_on_depth() {
    let server = Server::start(&[]);
    let key = "$serde_json::private::RawValue";
    let body = format!(r#"{{"model": "m", "input": {{"{key}": "[]"}}}}"#);
    for path in ["/v1/embeddings", "/v1/chat/completions", "/v2/repository/index"] {
        let error = server.post(path, &[], &body).json(400).to_string();
        assert!(error.contains("which is reserved"), "{path}: {error}");
    }
    // It would come first once the settings are sorted and stored.
    let settings = format!(r#"{{"priorities": {{"a": 1, "{key}": 1}}}}"#);
    let reply = server.post_form("m", Form::default().part("program", times(2)).part("settings", settings));
    reply.assert_refused(400, "invalid_request", &["which is reserved"]);
    assert_eq!(server.get("/v1/models/m").status, 404);
}
