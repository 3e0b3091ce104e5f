//! `millrace serve`: its arguments, and what it says when it cannot start.

use std::fs;
use std::net::{Shutdown, TcpListener, TcpStream};

use serde_json::json;

use crate::harness::programs::{Dense, times};
use crate::harness::{Database, Server, millrace};

#[test]
fn files_are_served_and_a_restart_rolls_nothing_back() {
    let (folder, dense) = (tempfile::tempdir().unwrap(), Dense::new(32, 1));
    let write = |name: &str, bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name).display().to_string()
    };
    write("w.bin", dense.weights());
    let outside = format!("outside={}", write("model.onnx", &dense.onnx_beside("w.bin")));
    let mut server = Server::start(&[&write("double.json", times(2).as_bytes()), &outside]);
    dense.assert_served(&server, "outside", 2);

    let log = server.log();
    let suggestion = log.split_once(&format!("Try: curl http://{}", server.address)).unwrap().1.lines().next().unwrap();
    let (path, body) = suggestion.split_once(" -d ").unwrap();
    assert_eq!(server.post(path, &[], body.trim_matches('\'')).json(200)["outputs"][0]["data"], json!([2.0]));

    server.upload("double", times(3));
    server.restart();
    assert_eq!(server.factor("double"), 3.0);
    write("double.json", times(4).as_bytes());
    server.restart();
    assert_eq!(server.get("/v1/models/double").json(200)["versions"], json!([1, 2, 3]));
    assert_eq!(server.get("/v1/models/outside").json(200)["versions"], json!([1]));
}

#[test]
fn a_fault_at_the_start_is_named() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("text.onnx"), "not a model").unwrap();
    fs::write(folder.path().join("lonely.onnx"), Dense::new(8, 1).onnx_beside("lost.bin")).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap().to_string();
    // Bound, so that nothing else has the port, and not listening, so that it refuses.
    let deaf = tokio::net::TcpSocket::new_v4().unwrap();
    deaf.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let deaf_address = deaf.local_addr().unwrap().to_string();
    let unreachable = format!("postgres://me:hunter2@{deaf_address}/db?sslpassword=hunter2");

    let cases: [(&[&str], i32, &str); 16] = [
        (&["--listen", &taken], 1, &taken),
        (&["--listen", "0.0.0.0:0"], 1, "--allow-anonymous"),
        (&["--admin-key", "hunter2"], 1, "at least 16"),
        (&["--cors-origin", "https://app.example/page"], 2, "SCHEME://HOST"),
        (&["--database-url", &unreachable], 1, &deaf_address),
        (&["--database-url", "mysql://me:hunter2@127.0.0.1/db"], 1, "postgres://"),
        (&["--data-dir", "text.onnx/data"], 1, "--data-dir"),
        (&["--device", "cuda"], 1, "NVIDIA driver"),
        (&["absent.onnx"], 1, "absent.onnx"),
        (&["text.onnx"], 1, "text.onnx"),
        (&["lonely.onnx"], 1, "lost.bin"),
        (&["m=."], 1, "no model to serve"),
        (&["my model.onnx"], 2, "NAME=PATH"),
        (&["--threads", "0"], 2, "--threads"),
        (&["--memory-limit", "lots"], 2, "--memory-limit"),
        (&["--request-timeout", "0s"], 2, "--request-timeout"),
    ];
    for (arguments, status, naming) in cases {
        let mut command = millrace();
        command.current_dir(&folder).env("MILLRACE_LISTEN", "127.0.0.1:0").env("MILLRACE_DATA_DIR", "data");
        command.env("CUDA_VISIBLE_DEVICES", "").env("MILLRACE_DATABASE_WAIT", "1s");
        let output = command.arg("serve").args(arguments).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{said}");
        assert!(said.contains(naming) && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn a_database_that_is_not_up_yet_is_waited_for_and_one_that_refuses_is_not() {
    let Some(database) = Database::postgres() else { return };
    let url = database.url();
    let (head, rest) = url.split_once('@').unwrap();
    let (postgres, name) = rest.split_once('/').unwrap();
    // A relay that hangs up on its first three callers.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (late, postgres) = (format!("{head}@{}/{name}", listener.local_addr().unwrap()), postgres.to_owned());
    std::thread::spawn(move || {
        for client in listener.incoming().skip(3) {
            let ends = [client.unwrap(), TcpStream::connect(&postgres).unwrap()];
            for (from, to) in [(0, 1), (1, 0)] {
                let (mut from, mut to) = (ends[from].try_clone().unwrap(), ends[to].try_clone().unwrap());
                std::thread::spawn(move || std::io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
            }
        }
    });
    let server = Server::start(&["--database-url", &late, "--database-wait", "2m"]);
    assert_eq!(server.log().matches("waiting up to 2m").count(), 1);
    server.upload("double", times(2));

    let mut command = millrace();
    command.args(["serve", "--listen", "127.0.0.1:0", "--database-url", &format!("{url}_absent"), "--data-dir"]);
    let output = command.arg(&server.data_dir).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && said.contains("_absent") && !said.contains("waiting"), "{said}");
}

#[test]
fn a_newer_release_s_data_is_left_alone() {
    let database = Database::sqlite();
    let data_dir = database.serve().data_dir.clone();
    database.execute("UPDATE _sqlx_migrations SET version = 9999 WHERE version = 1");
    let output = millrace().args(["serve", "--listen", "127.0.0.1:0", "--data-dir"]).arg(data_dir).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("upgrade millrace"));
}
