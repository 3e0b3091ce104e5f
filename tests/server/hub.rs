//! `hf://` paths, against a mock of the hub and of the host that it sends downloads to.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::Arc;

use millrace_store::Digest;
use parking_lot::Mutex;
use sha1::{Digest as _, Sha1};

use crate::checkpoints::assert_answers;
use crate::harness::programs::{Dense, times};
use crate::harness::{Server, Shell, eventually, together};

const TOKEN: &str = "hf_secret";
const PAGE: &str = "\n<!DOCTYPE html><html>Sign in to this network</html>";
const BLOBS: &str = "hf/hub/models--acme--net/blobs";

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Down,
    /// Sends half of what was asked for, or the only byte.
    CutShort,
    Damaged,
    Stalled,
    /// A status with any headers, and a body.
    Reply(&'static str, &'static str),
}

#[derive(Default)]
struct State {
    /// By `REVISION/PATH`, in the repository `acme/net`.
    files: HashMap<String, Vec<u8>>,
    commit: u8,
    /// How many commits later than the others a 404 is.
    absence_lead: u8,
    /// Of every reply.
    fault: Fault,
    /// Each is of one reply that would carry a file.
    next_faults: VecDeque<Fault>,
    /// Serves files itself, and says nothing about them.
    is_plain_mirror: bool,
    ignores_ranges: bool,
    /// Names files by Git's hash, as the hub names small ones.
    names_as_git: bool,
    /// Where in its file each body was to start.
    starts: Vec<usize>,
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
                for connection in listener.incoming() {
                    let (state, other) = (state.clone(), other.clone());
                    std::thread::spawn(move || answer(connection.unwrap(), &state, other.as_deref()));
                }
            });
        }
        Self(state)
    }

    fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        let mut state = self.0.lock();
        state.files.insert(path.into(), content.as_ref().into());
        state.commit += 1;
    }

    fn plan(&self, faults: impl IntoIterator<Item = Fault>) {
        let mut state = self.0.lock();
        (state.next_faults, state.starts) = (faults.into_iter().collect(), Vec::new());
    }

    fn starts(&self) -> Vec<usize> {
        self.0.lock().starts.clone()
    }
}

/// The hub is the one that knows of an `other`. Each of the two first redirects to itself.
fn answer(mut connection: TcpStream, state: &Mutex<State>, other: Option<&str>) {
    let lines = BufReader::new(&connection).lines().map(Result::unwrap);
    let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let (path, mut state) = (head.split(' ').nth(1).unwrap(), state.lock());
    state.seen_elsewhere.extend(other.is_none().then(|| head.clone()));
    let file = path.strip_prefix("/moved/acme/net/resolve/").and_then(|it| state.files.get(it)).cloned();
    let (mut body, commit, mut fault) = (Vec::new(), state.commit, state.fault);
    let mut reply = match (other.filter(|_| !state.is_plain_mirror), file) {
        (Some(_), _) if !head.contains(&format!("Bearer {TOKEN}")) => "401 No".into(),
        _ if !path.starts_with("/moved") => format!("307 Moved\r\nLocation: /moved{path}"),
        (Some(_), None) => format!("404 No\r\nX-Repo-Commit: {:040x}", commit + state.absence_lead),
        (None, None) => "404 No".into(),
        (Some(other), Some(file)) => format!(
            "302 Found\r\nLocation: {other}{}\r\nX-Repo-Commit: {commit:040x}\r\nX-Linked-Etag: \"{}\"\r\nX-Linked-Size: {}",
            &path["/moved".len()..],
            if state.names_as_git { git_hash(&file) } else { Digest::of(&file).as_str().replace("sha256:", "") },
            file.len(),
        ),
        (None, Some(_)) if head.starts_with("HEAD") => "405 No".into(),
        (None, Some(file)) => {
            let range = head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
            let start = range.filter(|_| !state.ignores_ranges).map_or(0, |start| start.parse().unwrap());
            state.starts.push(start);
            (body, fault) = (file[start..].into(), state.next_faults.pop_front().unwrap_or(fault));
            let tag = if state.is_plain_mirror { format!("../{commit}") } else { format!("{:064x}", 1) };
            let part = format!("206 Part\r\nContent-Range: bytes {start}-{}/{}", file.len() - 1, file.len());
            format!("{}\r\nETag: \"{tag}\"", if start == 0 { "200 OK" } else { &part })
        }
    };
    drop(state);
    match fault {
        Fault::Down => (reply, body) = ("503 Down\r\nRetry-After: 0".into(), Vec::new()),
        Fault::Reply(status, text) => (reply, body) = (status.into(), text.into()),
        _ => {}
    }
    let head = format!("HTTP/1.1 {reply}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    match fault {
        Fault::CutShort | Fault::Stalled => body.truncate(body.len().div_ceil(2)),
        Fault::Damaged => body.reverse(),
        _ => {}
    }
    // A client that has the file leaves without reading it.
    let _ = connection.write_all(&[head.as_bytes(), &body].concat());
    if fault == Fault::Stalled && !body.is_empty() {
        let _ = connection.read(&mut [0]);
    }
}

fn git_hash(file: &[u8]) -> String {
    let hash = Sha1::new_with_prefix(format!("blob {}\0", file.len())).chain_update(file).finalize();
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn start() -> (Server, Shell, Hub) {
    let server = Server::start(&[]);
    let mut shell = Shell::of(&server);
    let hub = Hub::start(&mut shell);
    (server, shell, hub)
}

/// A `push` of `m.onnx` that has written half of the file, and waits for the rest.
fn stalled_push(shell: &Shell, hub: &Hub, len: usize) -> (Child, PathBuf) {
    hub.plan([Fault::Stalled]);
    let (push, blobs) = (shell.command("push hf://acme/net/m.onnx").spawn().unwrap(), shell.folder.path().join(BLOBS));
    let is_half = |file: &PathBuf| file.metadata().unwrap().len() == len.div_ceil(2) as u64;
    eventually("half is written", || blobs.exists() && files_in(&blobs).iter().any(is_half));
    hub.plan([]);
    (push, files_in(&blobs).into_iter().find(is_half).unwrap())
}

fn kill(mut process: Child) {
    process.kill().and_then(|()| process.wait()).unwrap();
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
    dense.assert_served(&server, "net", 2);
    assert_eq!(server.factor("m"), 7.0);
    let seen = hub.0.lock().seen_elsewhere.clone();
    assert!(seen.len() == 6 && !seen.concat().contains(TOKEN) && !server.log().contains(TOKEN), "{seen:?}");

    hub.0.lock().fault = Fault::Down;
    server.restart();
    assert_eq!(server.log().matches("downloaded before").count(), 2);
}

#[test]
fn a_file_is_downloaded_again_only_when_it_changes() {
    let (server, mut shell, hub) = start();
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
    let (_server, mut shell, hub) = start();
    hub.put("main/m.json", times(2));
    shell.fails("push hf://acme/net/absent.onnx", "acme/net has no file absent.onnx");
    for (fault, naming) in [
        (Fault::Down, "503"),
        (Fault::Reply("429 Later\r\nRetry-After: 86400", ""), "a wait of 86400 s"),
        (Fault::Reply("503 Later\r\nRetry-After: Fri, 31 Dec 9999 23:59:59 GMT", ""), "asks for a wait"),
        (Fault::Reply("200 OK", PAGE), "web page"),
    ] {
        hub.0.lock().fault = fault;
        shell.fails("push hf://acme/net/m.json", naming);
    }
    hub.0.lock().fault = Fault::None;
    hub.plan([Fault::Down; 100]);
    shell.fails("push hf://acme/net/m.json", "503");
    assert_eq!(hub.starts().len(), 6);

    shell.variables.pop();
    shell.fails("push hf://acme/net/m.json", "needs HF_TOKEN");
    assert_eq!(files_in(shell.folder.path()), [] as [PathBuf; 0]);
}

#[test]
fn a_damaged_file_is_never_kept() {
    together(2, |index| {
        let (_server, shell, hub) = start();
        hub.put("main/m.json", times(2));
        hub.0.lock().names_as_git = index == 1;
        hub.plan([Fault::Damaged].into_iter().chain([Fault::Down; 4]).chain([Fault::Damaged]));
        shell.fails("push hf://acme/net/m.json", ["its SHA-256", "its SHA-1"][index]);
        assert_eq!(files_in(shell.folder.path()), [] as [PathBuf; 0]);
        shell.succeeds("push hf://acme/net/m.json");
    });
}

#[test]
fn a_download_goes_on_from_where_it_broke_off() {
    let (server, shell, hub) = start();
    let busy = Fault::Reply("429 Later\r\nRetry-After: 0", "");
    for (seed, is_plain_mirror, ignores_ranges) in [(1, false, false), (2, true, false), (3, false, true)] {
        let (dense, mut state) = (Dense::new(64, seed), hub.0.lock());
        (state.is_plain_mirror, state.ignores_ranges) = (is_plain_mirror, ignores_ranges);
        drop(state);
        let (path, half) = (format!("m{seed}.onnx"), dense.onnx().len().div_ceil(2));
        hub.put(&format!("main/{path}"), dense.onnx());
        // More faults than one round of retries would bear.
        let cuts = if ignores_ranges { 1 } else { 8 };
        hub.plan([[busy, Fault::CutShort]].repeat(cuts).concat());
        assert_eq!(shell.succeeds(&format!("push hf://acme/net/{path}")).err, "");
        dense.assert_served(&server, &format!("m{seed}"), 2);
        let starts = hub.starts();
        assert_eq!(starts[..3], [0, 0, if ignores_ranges { 0 } else { half }]);
        assert!(starts.is_sorted() && starts.len() == 2 * cuts + 1, "{starts:?}");
    }
}

#[test]
fn a_download_that_stalls_is_taken_up_again() {
    let (server, mut shell, hub) = start();
    hub.put("main/m.json", times(2));
    hub.plan([Fault::Stalled]);
    shell.variables.push(("HF_HUB_DOWNLOAD_TIMEOUT", "1".into()));
    shell.succeeds("push hf://acme/net/m.json");
    assert_eq!(server.factor("m"), 2.0);
}

#[test]
fn a_later_run_resumes_what_a_killed_one_left_unless_that_is_damaged() {
    let (server, shell, hub) = start();
    for (seed, is_damaged) in [(1, false), (2, true)] {
        let dense = Dense::new(64, seed);
        hub.put("main/m.onnx", dense.onnx());
        let (push, partial) = stalled_push(&shell, &hub, dense.onnx().len());
        kill(push);
        let half = dense.onnx().len().div_ceil(2);
        if is_damaged {
            std::fs::write(&partial, vec![7; half]).unwrap();
        }
        shell.succeeds("push hf://acme/net/m.onnx");
        dense.assert_served(&server, "m", 2);
        assert_eq!(hub.starts(), if is_damaged { vec![0, half, 0] } else { vec![0, half] });
        assert!(!partial.exists());
    }
}

#[test]
fn processes_that_download_one_file_do_not_disturb_each_other() {
    let ((server, shell, hub), dense) = (start(), Dense::new(64, 1));
    hub.put("main/m.onnx", dense.onnx());
    let (first, partial) = stalled_push(&shell, &hub, dense.onnx().len());
    together(3, |index| shell.succeeds(&format!("push m{index}=hf://acme/net/m.onnx")));
    let left = std::fs::read(partial).unwrap();
    kill(first);
    assert!(left == dense.onnx()[..dense.onnx().len().div_ceil(2)]);
    (0..3).for_each(|index| dense.assert_served(&server, &format!("m{index}"), 2));
}

#[test]
fn the_last_download_stands_in_for_a_proxy_s_answer_but_not_for_the_hub_s_refusal() {
    let (server, shell, hub) = start();
    hub.put("main/m.json", times(2));
    shell.succeeds("push hf://acme/net/m.json");
    hub.put("main/m.json", times(3));
    let stands_in = || assert!(shell.succeeds("push hf://acme/net/m.json").err.contains("downloaded before"));
    for (status, body) in [
        ("200 OK", PAGE),
        ("200 OK", "Access denied"),
        ("200 OK", r#"{"blocked": true}"#),
        ("200 OK", ""),
        ("302 Found\r\nLocation: /sign-in", ""),
        ("403 Blocked", PAGE),
        ("404 No\r\nContent-Type: text/html", "No such site"),
        ("511 Sign In", PAGE),
    ] {
        hub.0.lock().fault = Fault::Reply(status, body);
        stands_in();
    }
    // Only the host that holds the files is blocked.
    hub.0.lock().fault = Fault::None;
    for status in ["200 OK", "403 Blocked"] {
        hub.plan([Fault::Reply(status, PAGE)]);
        stands_in();
    }
    assert_eq!((server.factor("m"), files_in(&shell.folder.path().join(BLOBS)).len()), (2.0, 1));
    hub.0.lock().fault = Fault::Reply("404 No\r\nX-Error-Code: EntryNotFound", PAGE);
    shell.fails("push hf://acme/net/m.json", "has no file");
}

#[test]
fn a_page_is_not_taken_for_external_data() {
    let ((_server, shell, hub), dense) = (start(), Dense::new(2, 1));
    hub.0.lock().is_plain_mirror = true;
    hub.put("main/m.onnx", dense.onnx_beside("w.bin"));
    hub.put("main/w.bin", dense.weights());
    hub.plan([Fault::None, Fault::Reply("200 OK", PAGE)]);
    shell.fails("push hf://acme/net/m.onnx", "a web page in place of w.bin");
}

#[test]
fn a_token_is_found_and_withheld_as_the_hub_s_own_client_does_it() {
    let (_server, mut shell, hub) = start();
    hub.put("main/m.json", times(2));
    shell.variables.pop();
    shell.write("hf/token", "hf_another");
    shell.write("empty", "");
    shell.write("saved/token", format!("{TOKEN}\n"));
    shell.write("home/.cache/huggingface/token", TOKEN);
    shell.write("utf16", format!("\u{feff}{TOKEN}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let (withhold, wrong) = ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "gives no access");
    let cases: [(&[(&str, &str)], &str); 14] = [
        (&[], wrong),
        (&[("HUGGING_FACE_HUB_TOKEN", TOKEN), ("HF_TOKEN", "")], ""),
        (&[("HUGGING_FACE_HUB_TOKEN", TOKEN), ("HF_TOKEN", "hf_another")], wrong),
        (&[("HF_TOKEN_PATH", "utf16")], ""),
        (&[("HF_TOKEN_PATH", "$FOLDER/token"), ("FOLDER", "saved")], ""),
        (&[("HF_TOKEN_PATH", "absent")], "needs HF_TOKEN"),
        (&[("HF_TOKEN_PATH", "empty")], "needs HF_TOKEN"),
        (&[("HF_TOKEN_PATH", "saved")], "cannot read the token in saved"),
        (&[("HF_HOME", ""), ("XDG_CACHE_HOME", ""), ("HOME", "home")], ""),
        (&[("HF_HOME", ""), ("XDG_CACHE_HOME", "home/.cache"), ("HOME", "saved")], ""),
        (&[("HF_HOME", "~"), ("HOME", "saved")], ""),
        (&[("HF_HOME", "saved"), (withhold, "1")], withhold),
        (&[("HF_TOKEN", TOKEN), (withhold, "Yes")], withhold),
        (&[("HF_TOKEN", TOKEN), (withhold, "false"), ("HF_HUB_OFFLINE", "n")], ""),
    ];
    for (variables, naming) in cases {
        let output = shell.command("push hf://acme/net/m.json").envs(variables.iter().copied()).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() == naming.is_empty() && said.contains(naming), "{variables:?}: {said}");
    }
}

#[test]
fn an_endpoint_with_no_scheme_is_asked_over_tls() {
    let (_server, mut shell, _hub) = start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    shell.variables.push(("HF_ENDPOINT", listener.local_addr().unwrap().to_string()));
    let (push, mut first_byte) = (shell.command("push hf://acme/net/m.json").spawn().unwrap(), [0]);
    listener.accept().unwrap().0.read_exact(&mut first_byte).unwrap();
    kill(push);
    assert_eq!(first_byte, [0x16], "a TLS handshake");
}

#[test]
fn a_plain_mirror_serves_too() {
    let (server, shell, hub) = start();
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

#[test]
fn a_repository_gives_its_checkpoint_and_only_the_files_that_it_needs() {
    let Some(made) = millrace_needs::checkpoints(&["llamaCausalLM"]) else { return };
    let (server, mut shell, hub) = start();
    let mut expected = vec!["tokenizer.json".to_owned()];
    for entry in made.path().join("llamaCausalLM").read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        hub.put(&format!("main/{name}"), std::fs::read(entry.path()).unwrap());
        expected.extend((name != "config.json").then_some(name));
    }
    let model = r#"{"type": "BPE", "vocab": {"a": 0}, "merges": []}"#;
    let bytes = r#"{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false}"#;
    hub.put("main/tokenizer.json", format!(r#"{{"model": {model}, "decoder": {bytes}}}"#));
    for name in ["vocab.json", "pytorch_model.bin", "onnx/model.onnx"] {
        hub.put(&format!("main/{name}"), name);
    }
    expected.sort();
    let files = shell.json("push hf://acme/net")["files"].take();
    let names: Vec<_> = files.as_array().unwrap().iter().map(|file| file["name"].as_str().unwrap()).collect();
    assert_eq!(names, expected);
    assert_eq!(shell.folder.path().join(BLOBS).read_dir().unwrap().count(), expected.len() + 1);
    assert_answers(&server, "net", &std::fs::read(made.path().join("llamaCausalLM.json")).unwrap());

    shell.fails("push hf://acme/net/config.json", "write hf://acme/net for");
    hub.0.lock().absence_lead = 1;
    shell.fails("push hf://acme/net", "changed during the download");
    hub.0.lock().absence_lead = 0;
    hub.put("main/config.json", r#"{"model_type": "gristmill"}"#);
    shell.fails("push hf://acme/net", "gristmill");
    hub.put("main/adapter_config.json", "{}");
    shell.fails("push hf://acme/net", "adapter");
    shell.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(shell.json("push offline=hf://acme/net")["files"], files);
}

#[test]
fn a_repository_without_safetensors_gives_its_onnx_model() {
    let (server, mut shell, hub) = start();
    hub.put("main/config.json", r#"{"model_type": "gristmill"}"#);
    shell.fails("push hf://acme/net", "pickle");
    assert!(!shell.folder.path().join("hf/hub/models--acme--net/refs").exists());
    let dense = Dense::new(4, 1);
    hub.put("main/model.onnx", dense.onnx());
    shell.succeeds("push hf://acme/net");
    shell.variables.push(("HF_HUB_OFFLINE", "1".into()));
    shell.succeeds("push offline=hf://acme/net");
    ["net", "offline"].into_iter().for_each(|model| dense.assert_served(&server, model, 1));
}
