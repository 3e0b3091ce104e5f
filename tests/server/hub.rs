//! `hf://` paths, against a mock of the hub and of the host that it sends downloads to.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrace_store::Digest;
use parking_lot::Mutex;

use crate::harness::programs::{Dense, times};
use crate::harness::{Server, Shell, eventually};

const TOKEN: &str = "hf_secret";

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Down,
    CutShort,
    Damaged,
    Stalled,
}

#[derive(Default)]
struct State {
    /// By `REVISION/PATH`, in the repository `acme/net`.
    files: HashMap<String, Vec<u8>>,
    commit: u8,
    fault: Fault,
    /// Serves files itself, and says nothing about them.
    is_plain_mirror: bool,
    /// The heads of the requests that the other host got.
    seen_elsewhere: Vec<String>,
}

struct Hub(Arc<Mutex<State>>);

impl Hub {
    fn start(shell: &mut Shell) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [hub, other] = listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        shell.variables.extend([("HF_ENDPOINT", hub), ("HF_TOKEN", TOKEN.into())]);
        for (listener, other) in listeners.into_iter().zip([Some(other), None]) {
            let state = state.clone();
            std::thread::spawn(move || {
                listener.incoming().for_each(|it| answer(it.unwrap(), &state, other.as_deref()))
            });
        }
        Self(state)
    }

    fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        let mut state = self.0.lock();
        state.files.insert(path.into(), content.as_ref().into());
        state.commit += 1;
    }
}

/// The hub is the one that knows of an `other`. Each of the two first redirects to itself.
fn answer(mut connection: TcpStream, state: &Mutex<State>, other: Option<&str>) {
    let lines = BufReader::new(&connection).lines().map(Result::unwrap);
    let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let (path, mut state) = (head.split(' ').nth(1).unwrap(), state.lock());
    state.seen_elsewhere.extend(other.is_none().then(|| head.clone()));
    let file = path.strip_prefix("/moved/acme/net/resolve/").and_then(|it| state.files.get(it)).cloned();
    let (mut body, commit, fault) = (Vec::new(), state.commit, state.fault);
    let other = other.filter(|_| !state.is_plain_mirror);
    let tag = if state.is_plain_mirror { "../x".into() } else { format!("{:064x}", 1) };
    drop(state);
    let reply = match (other, file) {
        _ if fault == Fault::Down => "503 Down".into(),
        (Some(_), _) if !head.contains(&format!("Bearer {TOKEN}")) => "401 No".into(),
        _ if !path.starts_with("/moved") => format!("307 Moved\r\nLocation: /moved{path}"),
        (_, None) => "404 No".into(),
        (Some(other), Some(file)) => format!(
            "302 Found\r\nLocation: {other}{}\r\nX-Repo-Commit: {commit:040x}\r\nX-Linked-Etag: \"{}\"",
            &path["/moved".len()..],
            &Digest::of(&file).as_str()["sha256:".len()..],
        ),
        (None, Some(file)) => {
            body = file;
            format!("200 OK\r\nETag: \"{tag}\"")
        }
    };
    let head = format!("HTTP/1.1 {reply}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    match fault {
        Fault::CutShort | Fault::Stalled => body.truncate(body.len() / 2),
        Fault::Damaged => body.reverse(),
        Fault::None | Fault::Down => {}
    }
    // A client that has the file leaves without reading it.
    let _ = connection.write_all(&[head.as_bytes(), &body].concat());
    if fault == Fault::Stalled && !body.is_empty() {
        let _ = connection.read(&mut [0]);
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[test]
fn a_model_comes_with_its_external_data_and_the_token_stays_with_the_hub() {
    let (mut server, dense) = (Server::start(&[]), Dense::new(64, 1));
    let mut shell = Shell::of(&server);
    let hub = Hub::start(&mut shell);
    hub.put("main/onnx/model.onnx", dense.onnx_beside("data/w.bin"));
    hub.put("main/onnx/data/w.bin", dense.weights());
    hub.put("refs%2Fpr%2F7/m.json", times(7));
    server.restart_with(|command| {
        shell.prepare(command.args(["hf://acme/net/onnx/model.onnx", "hf://acme/net@refs/pr/7/m.json"]))
    });
    dense.assert_served(&server, "model", 2);
    assert_eq!(server.factor("m"), 7.0);
    let seen = hub.0.lock().seen_elsewhere.clone();
    assert!(seen.len() == 6 && !seen.concat().contains(TOKEN) && !server.log().contains(TOKEN), "{seen:?}");

    hub.0.lock().fault = Fault::Down;
    server.restart();
    assert_eq!(server.log().matches("downloaded before").count(), 2);
}

#[test]
fn a_file_is_downloaded_again_only_when_it_changes() {
    let server = Server::start(&[]);
    let mut shell = Shell::of(&server);
    let hub = Hub::start(&mut shell);
    hub.put("main/m.json", times(2));
    shell.succeeds("push hf://acme/net/m.json");
    hub.put("main/README.md", "a new commit");
    hub.0.lock().fault = Fault::Damaged;
    assert_eq!(shell.succeeds("push again=hf://acme/net/m.json").err, "");
    hub.0.lock().fault = Fault::None;
    hub.put("main/m.json", times(3));
    shell.succeeds("push hf://acme/net/m.json");

    hub.0.lock().fault = Fault::Down;
    assert_eq!(shell.succeeds(&format!("push pinned=hf://acme/net@{:040x}/m.json", 1)).err, "");
    shell.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(shell.succeeds("push offline=hf://acme/net/m.json").err, "");
    assert_eq!(["again", "m", "pinned", "offline"].map(|model| server.factor(model)), [2.0, 3.0, 2.0, 3.0]);
    shell.fails("push hf://acme/net/other.json", "HF_HUB_OFFLINE");
}

#[test]
fn a_failed_download_is_named_and_leaves_no_file() {
    let server = Server::start(&[]);
    let mut shell = Shell::of(&server);
    let hub = Hub::start(&mut shell);
    hub.put("main/m.onnx", Dense::new(1024, 1).onnx());
    shell.fails("push hf://acme/net/absent.onnx", "acme/net has no file absent.onnx");
    for (fault, naming) in [(Fault::CutShort, "broke off"), (Fault::Damaged, "SHA-256"), (Fault::Down, "503")] {
        hub.0.lock().fault = fault;
        shell.fails("push hf://acme/net/m.onnx", naming);
    }

    hub.0.lock().fault = Fault::Stalled;
    let blobs = shell.folder.path().join("hf/hub/models--acme--net/blobs");
    std::fs::remove_dir(&blobs).unwrap();
    let mut stalled = shell.command("push hf://acme/net/m.onnx").spawn().unwrap();
    eventually("the download begins", || blobs.exists());
    stalled.kill().and_then(|()| stalled.wait()).unwrap();

    shell.variables.pop();
    shell.fails("push hf://acme/net/m.onnx", "needs HF_TOKEN");
    assert_eq!(files_in(shell.folder.path()), [] as [PathBuf; 0]);
}

#[test]
fn a_plain_mirror_serves_too() {
    let server = Server::start(&[]);
    let mut shell = Shell::of(&server);
    let hub = Hub::start(&mut shell);
    hub.0.lock().is_plain_mirror = true;
    for (file, factor) in [("a.json", 2), ("a.json", 3), ("b.json", 4)] {
        hub.put(&format!("main/{file}"), times(factor));
        shell.succeeds(&format!("push hf://acme/net/{file}"));
    }
    hub.0.lock().fault = Fault::Down;
    shell.succeeds("push kept=hf://acme/net/a.json");
    assert_eq!(["a", "b", "kept"].map(|model| server.factor(model)), [3.0, 4.0, 3.0]);
    assert!(!shell.folder.path().join("hf/hub/models--acme--net/refs").exists());
}
