use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::AsSendBody;

use super::{Form, PATIENCE, Reply, eventually, http};

/// The binary, kept from the developer's own settings.
pub fn millrace() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_millrace"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("MILLRACE_")) {
        command.env_remove(name);
    }
    command
}

pub struct Server {
    pub address: String,
    pub data_dir: PathBuf,
    /// Has the admin key, if there is one.
    authorization: Option<String>,
    command: Command,
    process: Option<Child>,
    folder: TempDir,
}

impl Server {
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_in(None, arguments)
    }

    pub fn start_in(data_dir: Option<&Path>, arguments: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let data_dir = data_dir.map_or_else(|| folder.path().join("data"), Path::to_path_buf);
        let mut command = millrace();
        command.arg("serve").args(arguments).env("MILLRACE_LISTEN", "127.0.0.1:0").env("MILLRACE_DATA_DIR", &data_dir);
        let authorization =
            arguments.iter().skip_while(|&&flag| flag != "--admin-key").nth(1).map(|key| format!("Bearer {key}"));
        let mut server = Self { address: String::new(), data_dir, authorization, command, process: None, folder };
        server.restart();
        server
    }

    /// Kills the process if it is running, and starts it again on another port with an empty log.
    pub fn restart(&mut self) {
        self.kill();
        let log = File::create(self.folder.path().join("log")).unwrap();
        let process = self.command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        self.process = Some(process);
        eventually("the server listens", || {
            assert_eq!(self.process.as_mut().unwrap().try_wait().unwrap(), None, "{}", self.log());
            self.log().contains("Try: ")
        });
        let url = self.log().split_once("listening on ").unwrap().1.lines().next().unwrap().to_owned();
        self.address = url.split_once("://").unwrap().1.into();
    }

    pub fn restart_with(&mut self, change: impl FnOnce(&mut Command)) {
        change(&mut self.command);
        self.restart();
    }

    #[cfg(target_os = "linux")]
    pub fn restart_with_open_file_limit(&mut self, files: u64) {
        use std::os::unix::process::CommandExt;
        let limit = libc::rlimit { rlim_cur: files, rlim_max: files };
        // SAFETY: setrlimit is safe between fork and exec, and gets a valid rlimit.
        unsafe {
            self.command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_NOFILE, &limit) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            });
        }
        self.restart();
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: libc::c_int) {
        super::signal(self.process.as_ref().unwrap(), signal);
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the server exits", || self.process.as_mut().unwrap().try_wait().unwrap().is_some());
        self.process.take().unwrap().wait().unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap()).into()
    }

    pub fn weight_files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.data_dir.join("cache")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    pub fn try_call(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsSendBody,
    ) -> Result<Reply, ureq::Error> {
        let authorization = self.authorization.as_deref().map(|value| ("authorization", value));
        let headers: Vec<_> = headers.iter().copied().chain(authorization).collect();
        http::send(method, &format!("http://{}{path}", self.address), &headers, body)
    }

    /// Sends only these headers, and not the admin key.
    pub fn call_as_stranger(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let url = format!("http://{}{path}", self.address);
        if body.is_empty() { http::send(method, &url, headers, ()) } else { http::send(method, &url, headers, body) }
            .unwrap()
    }

    pub fn put_traffic(&self, model: &str, weights: Value) -> Reply {
        self.try_call("PUT", &format!("/v1/models/{model}/traffic"), &[], json!({"weights": weights}).to_string())
            .unwrap()
    }

    pub fn get(&self, path: &str) -> Reply {
        self.try_call("GET", path, &[], ()).unwrap()
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.try_call("DELETE", path, &[], ()).unwrap()
    }

    pub fn post(&self, path: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Reply {
        self.try_call("POST", path, headers, body.as_ref()).unwrap()
    }

    /// Sends a POST's head and whatever `start` there is of its body, and leaves the connection to the caller.
    pub fn begin_post(&self, path: &str, headers: &str, start: &[u8]) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(connection, "POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n").unwrap();
        connection.write_all(start).unwrap();
        connection
    }

    pub fn post_program(&self, model: &str, program: impl AsRef<[u8]>) -> Reply {
        self.post(&format!("/v1/models/{model}/versions"), &[], program)
    }

    pub fn post_form(&self, model: &str, form: Form) -> Reply {
        self.post(&format!("/v1/models/{model}/versions"), &[Form::CONTENT_TYPE], form.finish())
    }

    /// Stores a new version, and gives its number.
    #[track_caller]
    pub fn upload(&self, model: &str, program: impl AsRef<[u8]>) -> u64 {
        self.post_program(model, program).json(201)["version"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn upload_with(&self, model: &str, program: impl AsRef<[u8]>, settings: Value) -> Value {
        self.post_form(model, Form::default().part("program", program).part("settings", settings.to_string())).json(201)
    }

    /// `model` may be `NAME/versions/N`.
    pub fn infer(&self, model: &str, request: Value) -> Reply {
        self.post(&format!("/v2/models/{model}/infer"), &[], request.to_string())
    }

    pub fn infer_binary(&self, model: &str, request: Value, tensors: &[u8]) -> Reply {
        let json = request.to_string();
        let length = ("inference-header-content-length", &*json.len().to_string());
        self.post(&format!("/v2/models/{model}/infer"), &[length], [json.as_bytes(), tensors].concat())
    }

    /// Sends ones as the FP32 input `x`.
    pub fn infer_ones(&self, model: &str, shape: &[usize]) -> Reply {
        let data = vec![1; shape.iter().product()];
        self.infer(model, json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": data}]}))
    }

    /// What a model from [`super::programs::times`] multiplies by.
    #[track_caller]
    pub fn factor(&self, model: &str) -> f64 {
        self.infer_ones(model, &[1]).json(200)["outputs"][0]["data"][0].as_f64().unwrap()
    }

    /// One series, named as it is printed after `millrace_`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let (text, prefix) = (self.get("/metrics").text(), format!("millrace_{series} "));
        text.lines().find_map(|line| Some(line.strip_prefix(&prefix)?.parse().unwrap()))
    }

    pub fn resident_bytes(&self) -> usize {
        self.metric(r#"resident_bytes{device="cpu"}"#).unwrap() as usize
    }

    /// Plans compiled, and plans read back from the store.
    pub fn plan_counts(&self) -> [f64; 2] {
        ["plan_compilations_total", "plan_cache_hits_total"].map(|series| self.metric(series).unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("The server's log:\n{}", self.log());
        }
    }
}
