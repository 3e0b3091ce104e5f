//! Postgres with other defaults, narrow roles and a pooler.

use serde_json::json;

use crate::harness::programs::times;
use crate::harness::{
    Database, Node, Postgres, Server, eventually, millrace, own_fields, refusal, store_check, together,
};

const ADMIN: [&str; 2] = ["--admin-key", "the-admin-key-of-this-test"];

#[test]
fn accepted_changes_survive_a_crash_where_commits_are_asynchronous() {
    let Some(postgres) = Postgres::start() else { return };
    let database = postgres.database();
    let mut server = database.serve_with(&ADMIN);
    let key = server.post("/v1/keys", &[], json!({"name": "app", "role": "infer"}).to_string()).json(201);
    postgres.configure(&["synchronous_commit = off", "wal_writer_delay = '10s'"]);
    postgres.crash_and_start();

    server.restart();
    server.upload("m", times(2));
    assert_eq!(server.delete(&format!("/v1/keys/{}", key["id"].as_str().unwrap())).status, 204);
    postgres.crash_and_start();
    server.restart();
    assert_eq!((server.factor("m"), database.rows("api_keys")), (2.0, 0));
}

#[test]
fn only_asynchronous_commit_is_overruled() {
    for (set, used) in [("off", "on"), ("local", "local"), ("remote_apply", "remote_apply")] {
        let Some(database) = Database::postgres() else { return };
        database.set_default(&format!("synchronous_commit = {set}"));
        let server = database.serve();
        // A blob's row comes from a lone statement, and a version's from a longer transaction.
        for table in ["blobs", "versions"] {
            database
                .execute(&format!("ALTER TABLE {table} ADD used TEXT DEFAULT current_setting('synchronous_commit')"));
        }
        server.upload("m", times(2));
        assert_eq!(["blobs", "versions"].map(|table| database.rows(&format!("{table} WHERE used = '{used}'"))), [1, 1]);
    }
}

/// Replicas migrate together, and then race to store equal bytes and to number one model's versions.
fn replicas_race(database: &Database) {
    let replicas = together(2, |_| database.serve_with(&ADMIN));
    together(12, |index| {
        let replica = &replicas[index % 2];
        replica.upload(&format!("m{index}"), times(100));
        replica.upload("shared", times(index));
        replica.post("/v1/keys", &[], json!({"name": "app", "role": "infer"}).to_string()).json(201);
        assert_eq!(replica.delete(&format!("/v1/models/m{index}")).status, 204);
    });
    let all = json!([{"name": "shared", "versions": (1..=12).collect::<Vec<_>>(), "weights": {}}]);
    for replica in &replicas {
        eventually("every change spreads", || own_fields(&replica.get("/v1/models").json(200)["models"]) == all);
        let mut factors: Vec<_> =
            (1..=12).map(|it| replica.factor(&format!("shared/versions/{it}")) as usize).collect();
        factors.sort();
        assert_eq!(factors, (0..12).collect::<Vec<_>>());
    }
    eventually("every key is listed", || replicas[0].get("/v1/keys").json(200)["keys"].as_array().unwrap().len() == 12);
    let _nodes: [Node; 2] = Node::several(database, &[], &ADMIN);
}

#[test]
fn any_default_isolation_level_works() {
    for level in ["repeatable read", "serializable"] {
        let Some(database) = Database::postgres() else { return };
        database.set_default(&format!("default_transaction_isolation = '{level}'"));
        replicas_race(&database);
    }
}

#[test]
fn transaction_pooling_works() {
    let Some(mut postgres) = Postgres::start() else { return };
    let database = postgres.database();
    database.set_default("default_transaction_isolation = serializable");
    let settings = ["pool_mode = transaction", "ignore_startup_parameters = extra_float_digits"];
    let pooled = postgres.pooled(&database, &settings);
    replicas_race(&pooled);
    assert_eq!(store_check(millrace().env("MILLRACE_DATABASE_URL", pooled.url())), Ok(()));

    let strict = postgres.pooled(&database, &["pool_mode = transaction", "ignore_startup_parameters ="]);
    assert!(refusal(&["--database-url", &strict.url()]).contains("ignore_startup_parameters in PgBouncer"));
    let by_statement = postgres.pooled(&database, &["pool_mode = statement", settings[1]]);
    assert!(refusal(&["--database-url", &by_statement.url()]).contains("statement pooling"));
}

#[test]
fn a_role_that_may_only_change_rows_serves_and_is_told_of_a_pending_migration() {
    let Some(database) = Database::postgres() else { return };
    let role = format!("role_{:016x}", fastrand::u64(..));
    database.execute(&format!("CREATE ROLE {role} LOGIN PASSWORD 'p'; REVOKE CREATE ON SCHEMA public FROM PUBLIC"));
    let url = format!("postgres://{role}:p@{}", database.url().rsplit_once('@').unwrap().1);
    let is_told = || {
        let doctor = store_check(millrace().env("MILLRACE_DATABASE_URL", &url));
        for said in [refusal(&["--database-url", &url]), doctor.unwrap_err()] {
            assert!(said.contains("needs migration 1, which this role may not apply"), "{said}");
        }
    };
    is_told();

    drop(database.serve());
    database.execute(&format!("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"));
    let server = Server::start(&["--database-url", &url]);
    server.upload("m", times(2));
    assert_eq!(server.factor("m"), 2.0);
    assert_eq!(server.delete("/v1/models/m").status, 204);
    eventually("its program is collected", || database.rows("blobs") == 0);

    database.execute("UPDATE _sqlx_migrations SET checksum = 'edited' WHERE version = 1");
    assert!(refusal(&["--database-url", &url]).contains("has been modified"));
    database.execute("DELETE FROM _sqlx_migrations");
    is_told();
}

#[test]
fn a_busy_store_does_not_make_another_replica_s_model_look_absent() {
    let Some(database) = Database::postgres() else { return };
    let (server, replica, mut tries) = (database.serve(), database.serve(), 0);
    // On a busy machine, the replica may be stopped for longer than it waits for a silent store.
    eventually("the replica waits for the news", || {
        tries += 1;
        let model = format!("m{tries}");
        replica.signal(libc::SIGSTOP);
        server.upload(&model, times(2));
        database.with_locked("catalog", "PERFORM pg_sleep(1)", || {
            replica.signal(libc::SIGCONT);
            let asked = std::time::Instant::now();
            // A try in which the lock had all but ended shows nothing.
            replica.infer_ones(&model, &[1]).status == 200 && asked.elapsed().as_millis() > 600
        })
    });
}
