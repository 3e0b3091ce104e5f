//! Clients that stall, send or read slowly, or are too many.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::harness::programs::{spinner, times};
use crate::harness::{Form, Server, eventually, together};

const MIB: usize = 1 << 20;
const IMPATIENT: &[&str] = &["--idle-timeout", "1s"];

fn connect(server: &Server, sent: &str) -> TcpStream {
    let mut connection = TcpStream::connect(&server.address).unwrap();
    connection.write_all(sent.as_bytes()).unwrap();
    connection
}

/// Asks the model `zeros`, which it uploads, for 64 MiB: more than the sockets' buffers hold.
fn ask_for_a_large_reply(server: &Server, id: &str) -> TcpStream {
    let zeros = json!({
        "inputs": [{"name": "size", "datatype": "INT64", "shape": [1]}],
        "ops": [{"op": "ConstantOfShape", "inputs": ["size"], "outputs": ["y"]}],
        "outputs": ["y"],
    });
    assert!(server.post_program("zeros", zeros.to_string()).status < 300);
    let size = json!({"name": "size", "datatype": "INT64", "shape": [1], "data": [16 << 20]});
    let parameters = json!({"binary_data_output": true, "timeout": 120_000_000});
    let large = json!({"inputs": [size], "parameters": parameters}).to_string();
    let headers = format!("X-Request-Id: {id}\r\nConnection: close\r\nContent-Length: {}", large.len());
    let mut connection = server.begin_post("/v2/models/zeros/infer", &headers, large.as_bytes());
    let mut start = [0; 12];
    connection.read_exact(&mut start).unwrap();
    assert_eq!(&start, b"HTTP/1.1 200");
    connection
}

fn rest_of(mut connection: TcpStream) -> Vec<u8> {
    let mut rest = Vec::new();
    connection.read_to_end(&mut rest).unwrap();
    rest
}

#[test]
fn every_kind_of_stalled_connection_is_closed() {
    let server = Server::start(IMPATIENT);
    let _unread = ask_for_a_large_reply(&server, "unread");
    let mut cut_short = server.begin_post("/v2/models/zeros/infer", "Content-Length: 99", b"{");
    let _silent = connect(&server, "");
    let _idle = connect(&server, "GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let _http2 = connect(&server, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    let mut trickling = [
        connect(&server, "GET /v2 HTTP/1.1\r\nEndless: "),
        server.begin_post("/v1/models/m/versions", "Content-Length: 999999", b""),
    ];
    eventually("only the connection that asks is left", || {
        for connection in &mut trickling {
            // This fails once the server has had enough.
            let _ = connection.write_all(b"a");
        }
        std::thread::sleep(Duration::from_millis(100));
        server.metric("open_connections") == Some(1.0)
    });

    let mut reply = String::new();
    cut_short.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 400") && reply.contains("--idle-timeout"), "{reply}");
}

#[test]
fn a_reply_is_charged_counted_and_logged_until_its_body_ends() {
    let mut server = Server::start(&[]);
    server.restart_with(|command| {
        command.env("MILLRACE_LOG", "millrace=debug");
    });
    let counted = || server.metric("request_duration_seconds_count{model=\"zeros\"}");
    let logged = |id: &str| server.log().lines().find(|line| line.contains(id)).unwrap_or_default().to_owned();
    let [slow, leaving] = ["reads-slowly", "leaves-early"].map(|id| ask_for_a_large_reply(&server, id));
    assert!(server.resident_bytes() > 127 * MIB);
    assert_eq!((counted(), logged("reads-slowly"), logged("leaves-early")), (Some(0.0), String::new(), String::new()));

    assert!(rest_of(slow).len() > 64 * MIB);
    assert!(logged("reads-slowly").contains("answered") && counted() == Some(1.0));
    drop(leaving);
    eventually("the other is logged", || logged("leaves-early").contains("the client left"));
    eventually("it is counted and freed", || counted() == Some(2.0) && server.resident_bytes() < MIB);
}

#[test]
fn a_stop_finishes_replies_of_many_parts() {
    let mut server = Server::start(&[]);
    let file = vec![7; 24 * MIB];
    server.post_form("m", Form::default().part("program", times(2)).file("ballast", &file)).json(201);
    let mut download =
        connect(&server, "GET /v1/models/m/versions/1/files/ballast HTTP/1.1\r\nHost: localhost\r\n\r\n");
    download.read_exact(&mut [0; 12]).unwrap();
    let answer = ask_for_a_large_reply(&server, "answer");
    server.signal(libc::SIGTERM);
    eventually("the stop has begun", || server.log().contains("finishing the requests"));
    let (download, answer) = (std::thread::spawn(|| rest_of(download)), rest_of(answer));
    assert!(download.join().unwrap().ends_with(&file) && answer.len() > 64 * MIB);
    assert!(server.wait().success());
}

#[test]
fn slow_clients_do_not_hold_up_a_stop() {
    let mut server = Server::start(&["--request-timeout", "3s"]);
    let mut reader = ask_for_a_large_reply(&server, "reader");
    let mut senders = ["/v2/models/zeros/infer", "/v1/models/m/versions"]
        .map(|path| server.begin_post(path, "Content-Length: 200000000", b"{"));
    server.signal(libc::SIGTERM);
    // Each is brisk enough never to count as stalled, and too slow to finish.
    eventually("the server gives up on them", || {
        let sending = senders.iter_mut().filter_map(|sender| sender.write_all(&[b' '; 4096]).ok()).count();
        let _ = reader.read(&mut vec![0; 256 << 10]);
        std::thread::sleep(Duration::from_millis(100));
        sending == 0
    });
    assert!(server.wait().success());
    assert_eq!(server.log().matches("the server is stopping").count(), 2, "{}", server.log());
    let mut rest = Vec::new();
    let _ = reader.read_to_end(&mut rest);
    assert!(rest.len() < 32 * MIB);
}

#[test]
fn stalled_bodies_give_way_and_are_still_answered() {
    let server = Server::start(&["--memory-limit", "16MiB"]);
    server.upload("m", times(2));
    let (path, raw) = ("/v2/models/m/infer", ("inference-header-content-length", "0"));
    let [ones, twos] = [1f32, 2.0].map(|number| number.to_le_bytes().repeat(MIB / 2));
    let headers = format!("{}: 0\r\nConnection: close\r\nContent-Length: {}", raw.0, ones.len());
    let stalled: Vec<_> = (0..12).map(|_| server.begin_post(path, &headers, &ones[..ones.len() - 4])).collect();

    let mut packed = Vec::new();
    GzEncoder::new(&mut packed, Compression::fast()).write_all(&ones).unwrap();
    together(8, |client| {
        let reply = match client % 2 {
            0 => server.post(path, &[raw], &ones),
            _ => server.post(path, &[raw, ("content-encoding", "gzip")], &packed),
        };
        assert!(reply.split().1 == twos);
    });
    for mut connection in stalled {
        connection.write_all(&ones[..4]).unwrap();
        assert!(rest_of(connection).ends_with(&twos));
    }
}

#[test]
fn a_long_run_is_no_stall() {
    let server = Server::start(IMPATIENT);
    server.upload("spinner", spinner());
    let turns = json!({"name": "turns", "datatype": "INT64", "shape": [], "data": [i64::MAX]});
    let reply = server.infer("spinner", json!({"inputs": [turns], "parameters": {"timeout": 3_000_000}}));
    reply.assert_refused(504, "deadline_exceeded", &[]);
}

#[cfg(target_os = "linux")]
#[test]
fn more_clients_than_descriptors_stop_neither_serving_nor_uploads() {
    let mut server = Server::start(&["--idle-timeout", "1h"]);
    server.restart_with_open_file_limit(100);
    let _crowd: Vec<TcpStream> = (0..90).map(|_| connect(&server, "GET /")).collect();
    server.upload("m", times(2));
    assert_eq!(server.factor("m"), 2.0);
    assert!(server.log().contains("limit on open files"));
}
