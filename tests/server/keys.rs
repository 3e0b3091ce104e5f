//! Keys, roles, and other sites' pages.

use std::io::Read;

use serde_json::{Value, json};

use crate::harness::programs::times;
use crate::harness::{Database, Reply, Server, eventually, on_both_databases};

pub const ADMIN: &str = "the-admin-key-of-the-tests";
pub const LOCKED: &[&str] = &["--admin-key", ADMIN];
const ROLES: [&str; 3] = ["infer", "deploy", "admin"];
pub const ONE: &str = r#"{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}"#;

on_both_databases!(
    a_key_is_stored_hashed_outlives_a_restart_and_can_be_revoked,
    a_store_with_keys_is_never_served_open,
);

pub struct Key {
    pub id: String,
    pub text: String,
}

impl Key {
    pub fn new(server: &Server, role: &str, models: &[&str]) -> Self {
        Self::with(server, json!({"name": role, "role": role, "models": models}))
    }

    pub fn with(server: &Server, fields: Value) -> Self {
        let made = server.post("/v1/keys", &[], fields.to_string());
        let [id, text] = ["id", "key"].map(|field| made.json(201)[field].as_str().unwrap().to_owned());
        Self { id, text }
    }

    pub fn call(&self, server: &Server, method: &str, path: &str, body: &str) -> Reply {
        server.call_as_stranger(method, path, &[("authorization", &format!("Bearer {}", self.text))], body)
    }

    pub fn infer(&self, server: &Server) -> u16 {
        self.call(server, "POST", "/v2/models/m/infer", ONE).status
    }
}

const TEXT_ROUTES: [&str; 6] = ["/embeddings", "/transcriptions", "/rerank", "/completions", "/predict", "/tokenize"];

/// The least role that each route should need, written down apart from the server's own table.
fn least_role(method: &str, path: &str) -> Option<&'static str> {
    match (method, path) {
        ("GET", "/v2/health/live" | "/v2/health/ready" | "/openapi.json") => None,
        (_, "/metrics") => Some("monitor"),
        _ if path.starts_with("/v1/keys") || path == "/v1/nodes" => Some("admin"),
        _ if path.ends_with("/program") || path.contains("/files/") || path.contains("/uploads/") => Some("deploy"),
        ("GET", _) => Some("infer"),
        _ if path.ends_with("/infer") || path.ends_with("/profile") || path == "/v2/repository/index" => Some("infer"),
        _ if TEXT_ROUTES.iter().any(|route| path.ends_with(route)) => Some("infer"),
        _ => Some("deploy"),
    }
}

#[test]
fn every_route_in_the_spec_needs_its_role_and_its_model() {
    let server = Server::start(LOCKED);
    let keys = ROLES.map(|role| Key::new(&server, role, &["*"]));
    let (outsider, monitor) = (Key::new(&server, "admin", &["other-*"]), Key::new(&server, "monitor", &["*"]));
    let spec = server.call_as_stranger("GET", "/openapi.json", &[], "").json(200);
    assert_eq!(spec["components"]["securitySchemes"]["key"]["scheme"], "bearer");

    let paths = spec["paths"].as_object().unwrap();
    assert!(paths.len() > 15);
    for (template, item) in paths {
        let path = template.replace("{name}", "m").replace("{version}", "1").replace(['{', '}'], "");
        for (method, operation) in item.as_object().unwrap() {
            let method = &method.to_uppercase();
            let keyless = server.call_as_stranger(method, &path, &[], "");
            let Some(role) = least_role(method, template) else {
                assert_eq!((keyless.status, &operation["security"]), (200, &json!([])), "{method} {path}");
                continue;
            };
            assert_eq!(operation["security"], json!([{"key": [role]}]), "{method} {path}");
            if ["/embeddings", "/completions", "/transcriptions"].iter().any(|route| path.ends_with(route)) {
                assert_eq!(keyless.json(401)["error"]["code"], "unauthenticated");
            } else {
                keyless.assert_refused(401, "unauthenticated", &["Bearer"]);
            }
            assert_eq!(keyless.header("www-authenticate"), Some("Bearer"));

            assert_eq!(monitor.call(&server, method, &path, "").status, if role == "monitor" { 200 } else { 403 });
            // Of the others, only the last includes `monitor`.
            let least = ROLES.iter().position(|each| *each == role).unwrap_or(ROLES.len() - 1);
            for (rank, key) in keys.iter().enumerate() {
                let status = key.call(&server, method, &path, "").status;
                assert!(status != 401 && (status == 403) == (rank < least), "{method} {path}: {rank} got {status}");
            }
            if template.contains("/models/{") {
                outsider.call(&server, method, &path, "").assert_refused(403, "forbidden", &["other-*"]);
            }
        }
    }
    assert_eq!(server.call_as_stranger("HEAD", "/metrics", &[], "").status, 401);
    assert_eq!(server.call_as_stranger("GET", "/nothing", &[], "").status, 401);
    assert_eq!(outsider.call(&server, "GET", "/nothing", "").status, 404);
}

#[test]
fn a_request_with_no_key_is_refused_before_its_body_is_sent() {
    let server = Server::start(LOCKED);
    for headers in ["Content-Length: 1000000", "Content-Length: 1000000\r\nExpect: 100-continue"] {
        let mut start = [0; 12];
        server.begin_post("/v1/models/m/versions", headers, b"").read_exact(&mut start).unwrap();
        assert_eq!(&start, b"HTTP/1.1 401");
    }
}

fn a_key_is_stored_hashed_outlives_a_restart_and_can_be_revoked(database: Database) {
    let mut server = database.serve_with(LOCKED);
    server.upload("m", times(2));
    let (key, other) = (Key::new(&server, "infer", &["m"]), Key::new(&server, "infer", &["m"]));
    let secret = key.text.rsplit('_').next().unwrap();
    assert_eq!(key.infer(&server), 200);
    for text in [&key.text[..key.text.len() - 1], &key.text.replace(&key.id, &other.id), secret, &ADMIN[1..], ""] {
        assert_eq!(Key { id: String::new(), text: text.into() }.infer(&server), 401, "{text}");
    }
    let shown = server.log() + &server.get("/v1/keys").text();
    assert!(shown.contains(&key.id) && !shown.contains(secret) && !shown.contains(ADMIN));
    assert_eq!(database.rows("api_keys WHERE length(hash) = 32"), 2);

    server.restart();
    assert_eq!(key.infer(&server), 200);
    assert_eq!(server.delete(&format!("/v1/keys/{}", key.id)).status, 204);
    assert_eq!((key.infer(&server), other.infer(&server)), (401, 200));
    server.delete(&format!("/v1/keys/{}", key.id)).assert_refused(404, "not_found", &[]);
}

fn a_store_with_keys_is_never_served_open(database: Database) {
    let (locked, mut earlier) = (database.serve_with(LOCKED), database.serve());
    earlier.upload("m", times(2));
    let key = Key::new(&locked, "infer", &["*"]);
    let is_closed = |server: &Server| server.get("/v1/models/m/versions/1/program").status == 401;
    eventually("the key closes a running server", || is_closed(&earlier));
    for later in [database.serve(), database.serve_with(&["--allow-anonymous"])] {
        assert!(is_closed(&later) && later.log().contains("the store has keys"));
        assert_eq!((key.infer(&later), key.call(&later, "DELETE", "/v1/models/m", "").status), (200, 403));
    }

    assert_eq!(locked.delete(&format!("/v1/keys/{}", key.id)).status, 204);
    eventually("the revocation spreads", || key.infer(&earlier) == 401);
    assert!(is_closed(&earlier));
    earlier.restart();
    assert_eq!(earlier.factor("m"), 2.0);
}

#[test]
fn a_key_that_a_restore_has_lost_stops_working() {
    let Some(database) = Database::postgres() else { return };
    let (mut server, away) = (database.serve_with(LOCKED), database.serve_with(LOCKED));
    server.upload("m", times(2));
    let lost = Key::new(&server, "infer", &["*"]);
    eventually("the key spreads", || lost.infer(&away) == 200);

    away.signal(libc::SIGSTOP);
    database.execute("DELETE FROM api_keys; UPDATE catalog SET revision = 1, keys_revision = 0");
    server.restart();
    server.upload("m", times(3));
    away.signal(libc::SIGCONT);
    eventually("it follows", || lost.infer(&away) == 401 && away.factor("m") == 3.0);
}

#[test]
fn keys_spread_to_replicas_and_outlive_the_store() {
    let Some(database) = Database::postgres() else { return };
    let (server, replica) = (database.serve_with(LOCKED), database.serve_with(LOCKED));
    server.upload("m", times(2));
    let key = Key::new(&server, "infer", &["*"]);
    eventually("the key spreads", || key.infer(&replica) == 200);

    database.set_reachable(false);
    eventually("the outage shows", || replica.metric("store_up") == Some(0.0));
    assert_eq!(key.infer(&replica), 200);
    let revoke = |on: &Server| on.delete(&format!("/v1/keys/{}", key.id));
    revoke(&replica).assert_refused(503, "unavailable", &["store"]);

    database.set_reachable(true);
    eventually("the store is back", || revoke(&server).status == 204);
    eventually("the revocation spreads", || key.infer(&replica) == 401);
}

#[test]
fn a_limited_key_sees_and_grants_nothing_beyond_its_models() {
    let server = Server::start(LOCKED);
    for model in ["a-theirs", "team-1", "team-1-theirs", "team-2"] {
        server.upload(model, times(2));
    }
    let (wide, lead) = (Key::new(&server, "infer", &["*"]), Key::new(&server, "admin", &["team-1", "team-2*"]));
    let page = |query: &str| lead.call(&server, "GET", &format!("/v1/models?limit=1{query}"), "").json(200);
    assert_eq!([&page("")["models"][0]["name"], &page("")["next"]], ["team-1", "team-1"]);
    assert_eq!(
        [&page("&after=team-1")["models"][0]["name"], &page("&after=team-1")["next"]],
        [&json!("team-2"), &Value::Null]
    );
    assert_eq!(lead.call(&server, "GET", "/v1/models/%74eam-1", "").status, 200);
    let metrics = lead.call(&server, "GET", "/metrics", "").text();
    assert!(metrics.contains("team-2") && !metrics.contains("theirs"), "{metrics}");

    let grant = |models: Value| {
        lead.call(&server, "POST", "/v1/keys", &json!({"name": "new", "role": "deploy", "models": models}).to_string())
    };
    for models in [Value::Null, json!(["team-*"]), json!(["team-2", "team-1*"])] {
        grant(models).assert_refused(403, "forbidden", &["team-2*"]);
    }
    grant(json!(["team-2-*"])).json(201);
    assert!(!lead.call(&server, "GET", "/v1/keys", "").text().contains(&wide.id));
    assert_eq!(lead.call(&server, "DELETE", &format!("/v1/keys/{}", wide.id), "").status, 404);
}

#[test]
fn a_bad_request_for_a_key_names_its_fault() {
    let server = Server::start(LOCKED);
    for (asked, naming) in [
        (json!({"name": "a", "role": "root"}), "deploy"),
        (json!({"role": "infer"}), "name"),
        (json!({"name": "a\0", "role": "infer"}), "name"),
        (json!({"name": "a", "role": "infer", "model": ["m"]}), "model"),
        (json!({"name": "a", "role": "infer", "models": ["team-?"]}), "team-?"),
    ] {
        server.post("/v1/keys", &[], asked.to_string()).assert_refused(400, "invalid_request", &[naming]);
    }
    server.post("/v1/keys", &[], " ".repeat(100_000)).assert_refused(413, "too_large", &[]);
    let open = Server::start(&[]);
    open.post("/v1/keys", &[], r#"{"name": "a", "role": "admin"}"#).assert_refused(403, "forbidden", &["--admin-key"]);
}

#[test]
fn only_the_named_sites_pages_may_call() {
    let server =
        Server::start(&["--admin-key", ADMIN, "--cors-origin", "https://App.example:443/,http://b.example:81"]);
    let preflight = |origin| {
        let asks = [("access-control-request-method", "POST"), ("access-control-request-headers", "authorization")];
        server.call_as_stranger("OPTIONS", "/v2/models/m/infer", &[asks[0], asks[1], ("origin", origin)], "")
    };
    for origin in ["https://app.example", "http://b.example:81"] {
        let allowed = preflight(origin);
        assert_eq!((allowed.status, allowed.header("access-control-allow-origin")), (200, Some(origin)));
        assert_eq!(allowed.header("access-control-allow-headers"), Some("authorization"));
        let keyless = server.call_as_stranger("GET", "/v1/models", &[("origin", origin)], "");
        assert_eq!((keyless.status, keyless.header("access-control-allow-origin")), (401, Some(origin)));
    }
    for origin in ["http://app.example", "https://app.example.other", "null"] {
        preflight(origin).assert_refused(403, "forbidden", &["--cors-origin"]);
        server.post("/v1/models/m/versions", &[("origin", origin)], times(2)).assert_refused(403, "forbidden", &[]);
    }
    let behind_a_proxy = [("host", "models.example"), ("origin", "https://models.example")];
    server.post("/v1/models/m/versions", &behind_a_proxy, times(2)).json(201);
}
