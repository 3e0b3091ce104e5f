//! Keys that expire, their limits and their metrics.

use std::io::Write;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::harness::programs::times;
use crate::harness::{Database, Server, Shell, eventually, on_both_databases};
use crate::keys::{ADMIN, Key, LOCKED, ONE};

on_both_databases!(expiry_and_limits_are_stored_and_reach_a_server_that_did_not_make_them);

fn key(server: &Server, name: &str, mut fields: Value) -> Key {
    fields["name"] = name.into();
    fields["role"] = fields.get("role").cloned().unwrap_or("infer".into());
    Key::with(server, fields)
}

fn expiry_and_limits_are_stored_and_reach_a_server_that_did_not_make_them(database: Database) {
    let mut server = database.serve_with(LOCKED);
    let limits = json!({"requests_per_minute": 1, "tokens_per_minute": u32::MAX});
    let limited = key(&server, "limited", json!({"expires_at": "2999-01-01T01:00:00.5+01:00", "limits": limits}));
    let soon = humantime::format_rfc3339_millis(SystemTime::now() + Duration::from_secs(5)).to_string();
    let (brief, monitor) = (key(&server, "brief", json!({"expires_at": soon})), Key::new(&server, "monitor", &["*"]));
    server.restart();

    let rights = json!({"role": "infer", "models": ["*"], "expires_at": "2999-01-01T00:00:00.500Z", "limits": limits});
    assert_eq!(limited.call(&server, "GET", "/v1/whoami", "").json(200), rights);
    assert_eq!(limited.call(&server, "GET", "/v1/whoami", "").status, 429);
    assert_eq!(monitor.call(&server, "GET", "/metrics", "").status, 200);
    eventually("the key expires", || brief.call(&server, "GET", "/v1/models", "").status != 200);
    brief.call(&server, "GET", "/v1/models", "").assert_refused(401, "unauthenticated", &["expired"]);
    assert_eq!(server.get("/v1/keys").json(200)["keys"][1]["expires_at"], soon);
}

#[test]
fn a_limit_holds_one_key_on_every_route_whatever_happens_to_other_keys() {
    let server = Server::start(LOCKED);
    server.upload("m", times(2));
    // One more a minute would come back only after the harness has given up.
    let limited = key(&server, "a \"b\" \\", json!({"limits": {"requests_per_minute": 1}}));
    assert_eq!(limited.infer(&server), 200);
    let namesake = key(&server, "a \"b\" \\", json!({}));
    assert_eq!([(); 3].map(|()| namesake.infer(&server)), [200; 3]);

    for (method, path) in [("POST", "/v2/models/m/infer"), ("GET", "/v1/models"), ("GET", "/metrics")] {
        let refused = limited.call(&server, method, path, "");
        refused.assert_refused(429, "overloaded", &["1 requests_per_minute"]);
        assert!((2..=60).contains(&refused.header("retry-after").unwrap().parse().unwrap()));
    }
    assert_eq!(limited.call(&server, "POST", "/v1/embeddings", "{}").json(429)["error"]["type"], "rate_limit_error");
    assert_eq!(server.delete(&format!("/v1/keys/{}", limited.id)).status, 204);
    let counted = |what: &str| server.metric(&format!(r#"key_{what}_total{{key="a \"b\" \\"}}"#));
    assert_eq!(["requests", "refusals"].map(counted), [Some(4.0); 2]);

    let outsider = key(&server, "outsider", json!({"role": "monitor", "models": ["other-*"]}));
    let shown = outsider.call(&server, "GET", "/metrics", "").text();
    assert_eq!(Vec::from_iter(shown.lines().filter(|it| it.starts_with("millrace_key_requests"))).len(), 1, "{shown}");
    assert_eq!(server.delete(&format!("/v1/keys/{}", namesake.id)).status, 204);
    assert_eq!(counted("requests"), None);
}

#[test]
fn a_request_holds_its_place_until_it_ends_or_its_client_leaves() {
    let server = Server::start(LOCKED);
    server.upload("m", times(2));
    let single = key(&server, "single", json!({"limits": {"concurrent_requests": 1}}));
    assert!((0..200).all(|_| single.infer(&server) == 200));
    for is_finished in [true, false] {
        let admitted = || server.metric(r#"key_requests_total{key="single"}"#);
        let (before, headers) =
            (admitted(), format!("Authorization: Bearer {}\r\nContent-Length: {}", single.text, ONE.len()));
        let mut slow = server.begin_post("/v2/models/m/infer", &headers, b"");
        eventually("it is admitted", || admitted() != before);
        single.call(&server, "GET", "/v1/models", "").assert_refused(429, "overloaded", &["concurrent_requests"]);
        if is_finished { slow.write_all(ONE.as_bytes()) } else { slow.shutdown(std::net::Shutdown::Both) }.unwrap();
        eventually("its place is free", || single.infer(&server) == 200);
    }
}

#[test]
fn a_key_cannot_make_one_that_outlasts_it_or_has_higher_limits() {
    let server = Server::start(LOCKED);
    let (time, limits) = ("2999-01-01T00:00:00Z", json!({"tokens_per_minute": 10}));
    let maker = key(&server, "maker", json!({"role": "admin", "expires_at": time, "limits": limits}));
    let make = |expires_at: Value, limits: &Value| {
        let asked = json!({"name": "made", "role": "infer", "expires_at": expires_at, "limits": limits});
        maker.call(&server, "POST", "/v1/keys", &asked.to_string())
    };
    make(time.into(), &limits).json(201);
    for later in [json!(null), json!("2999-01-01T00:00:01Z")] {
        make(later, &limits).assert_refused(403, "forbidden", &["expires_at"]);
    }
    for higher in [json!({}), json!({"tokens_per_minute": 11})] {
        make(time.into(), &higher).assert_refused(403, "forbidden", &["tokens_per_minute"]);
    }
    for wrong in ["2020-01-01T00:00:00Z", "1960-01-01T00:00:00Z", "2999-01-01", "2999-01-01T00:00:00", ""] {
        make(wrong.into(), &limits).assert_refused(400, "invalid_request", &["expires_at"]);
    }
    for wrong in [json!({"tokens_per_minute": 0}), json!({"tokens_per_minute": -1}), json!({"tokens_per_hour": 1})] {
        make(time.into(), &wrong).assert_refused(400, "invalid_request", &["limits", "tokens_per_"]);
    }
}

#[test]
fn the_commands_make_list_and_revoke_keys() {
    let server = Server::start(LOCKED);
    let mut shell = Shell::of(&server);
    shell.variables.push(("MILLRACE_KEY", ADMIN.into()));
    assert!(shell.succeeds("keys list").out.contains("no keys"));
    let made =
        shell.succeeds("keys create app --models a-*,b --expires 2999-01-01T00:00:00Z --concurrent-requests 2").out;
    let (made, rights) = (made.trim(), "infer a-*, b 2999-01-01T00:00:00.000Z concurrent_requests=2");
    assert_eq!(shell.rows(&format!("keys whoami --key {made}"))[1], rights);
    assert_eq!(shell.rows("keys list")[1], format!("{} app {rights}", made.split('_').nth(1).unwrap()));
    shell.succeeds("keys create scraper --role monitor --expires 90d");
    assert!(shell.json("keys list")["keys"][1]["expires_at"].is_string());

    shell.succeeds(&format!("keys revoke {made}"));
    shell.fails(&format!("keys whoami --key {made}"), "revoked");
    assert!(!server.log().contains(made));
}
