//! Waits for the store, a load, a turn to compile and a group, each ended by a deadline and by its own cause.

use serde_json::json;

use crate::cluster::{answer, ask, sum};
use crate::harness::programs::Dense;
use crate::harness::{Database, Node, Reply, Server, eventually};

const WIDTH: usize = 16;

fn ask_impatiently(server: &Server, model: &str, input: &str, shape: &[usize]) -> Reply {
    let data = vec![1; shape.iter().product()];
    let inputs = json!([{"name": input, "datatype": "FP32", "shape": shape, "data": data}]);
    server.infer(model, json!({"inputs": inputs, "parameters": {"timeout": 100_000}}))
}

/// A replica with an empty cache, and the first versions of three models, which it loads only when asked.
fn cold_replica(database: &Database) -> (Server, [(String, Dense); 3]) {
    let first = database.serve();
    let models = [1, 2, 3].map(|seed| {
        let (name, dense) = (format!("m{seed}"), Dense::new(WIDTH, seed));
        first.upload(&name, dense.onnx());
        first.upload(&name, Dense::new(WIDTH, 0).onnx());
        (format!("{name}/versions/1"), dense)
    });
    let replica = database.serve();
    Dense::new(WIDTH, 0).assert_served(&replica, "m1", 1);
    (replica, models)
}

#[test]
fn waits_for_a_slow_store_a_load_and_a_turn_to_compile_end_at_the_deadline_and_the_loads_go_on() {
    let Some(database) = Database::postgres() else { return };
    let (server, models) = cold_replica(&database);
    let locks = |which: &str| {
        let here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())";
        database.rows(&format!("pg_locks WHERE {here} AND relation = 'blob_chunks'::regclass AND {which}"))
    };
    let readers = || locks("NOT granted AND mode = 'AccessShareLock'");
    let expires = |model: usize| {
        ask_impatiently(&server, &models[model].0, "x", &[1, WIDTH]).assert_refused(504, "deadline_exceeded", &[]);
    };
    database.execute("CREATE TABLE unlocked ()");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            database.execute(
                "DO $$ BEGIN LOCK TABLE blob_chunks; FOR turn IN 1..2400 LOOP
                 EXIT WHEN EXISTS (SELECT FROM unlocked); PERFORM pg_sleep(0.05); END LOOP; END $$",
            );
        });
        eventually("programs cannot be read", || locks("granted AND mode = 'AccessExclusiveLock'") == 1);
        [0, 1].into_iter().for_each(expires);
        eventually("two loads wait for the store", || readers() == 2);
        // One joins a load, and the other finds both turns taken.
        [0, 2].into_iter().for_each(expires);
        assert_eq!(readers(), 2);
        database.execute("INSERT INTO unlocked DEFAULT VALUES");
    });
    eventually("the loads end with nobody waiting", || server.weight_files().len() == 4);
    models.iter().for_each(|(model, dense)| dense.assert_served(&server, model, 1));
}

#[test]
fn a_wait_for_a_store_that_is_down_ends_with_503() {
    let Some(database) = Database::postgres() else { return };
    let (server, [(model, dense), ..]) = cold_replica(&database);
    database.set_reachable(false);
    server.infer_ones(&model, &[1, WIDTH]).assert_refused(503, "unavailable", &["store"]);
    database.set_reachable(true);
    eventually("it loads", || server.infer_ones(&model, &[1, WIDTH]).status == 200);
    dense.assert_served(&server, &model, 1);
}

#[test]
fn a_wait_for_a_group_to_form_ends_when_a_rank_never_joins() {
    let Some(database) = Database::postgres() else { return };
    let [Node { server, .. }, frozen] = &Node::several(&database, &[], &["--request-timeout", "1h"]);
    frozen.server.signal(libc::SIGSTOP);
    server.upload_with("two", sum(), json!({"ranks": 2}));
    // On a slow machine the sidecar may have given the rank up already.
    assert!([504, 503].contains(&ask_impatiently(server, "two", "x", &[1]).status));
    ask(server, "two", &[1.0]).assert_refused(503, "unavailable", &[]);
    frozen.server.signal(libc::SIGCONT);
    eventually("the group forms", || ask(server, "two", &[1.0]).status == 200);
    assert_eq!(answer(ask(server, "two", &[1.0])), [3.0]);
}
