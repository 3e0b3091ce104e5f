use std::fs::{self, File};
use std::process::{Child, Command};

use tempfile::NamedTempFile;

use super::{Database, Server, eventually, millrace};

pub const SECRET: &str = "what the test's cluster shares";

pub struct Sidecar {
    pub address: String,
    command: Command,
    process: Option<Child>,
    log: NamedTempFile,
}

impl Sidecar {
    /// Kills the process if it is running, and starts it again at the same address.
    pub fn restart(&mut self) {
        self.kill();
        let log = File::create(self.log.path()).unwrap();
        let command = self.command.env("MILLRACE_LISTEN", &self.address);
        self.process = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        eventually("the sidecar listens", || {
            assert_eq!(self.process.as_mut().unwrap().try_wait().unwrap(), None, "{}", self.log());
            self.log().contains(", as ")
        });
        self.address = self.log().split_once("listening on ").unwrap().1.split_once(',').unwrap().0.into();
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn wait(&mut self) {
        eventually("the sidecar exits", || self.process.as_mut().unwrap().try_wait().unwrap().is_some());
        assert!(self.process.take().unwrap().wait().unwrap().success());
    }

    pub fn signal(&self, signal: libc::c_int) {
        super::signal(self.process.as_ref().unwrap(), signal);
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("The sidecar's log:\n{}", self.log());
        }
    }
}

/// A server with its sidecar.
pub struct Node {
    pub server: Server,
    pub sidecar: Sidecar,
}

impl Node {
    pub fn start(database: &Database, host: &str, secret: &str, for_sidecar: &[&str], for_server: &[&str]) -> Self {
        let mut command = millrace();
        command.args(["sidecar", "--database-url", &database.url(), "--cluster-secret", secret]).args(for_sidecar);
        let (address, log) = (format!("{host}:0"), NamedTempFile::new().unwrap());
        let mut sidecar = Sidecar { address, command, process: None, log };
        sidecar.restart();
        let flags = ["--sidecar", &sidecar.address, "--cluster-secret", secret, "--device", "cpu", "--threads", "1"];
        Self { server: database.serve_with(&[&flags, for_server].concat()), sidecar }
    }

    /// The first is the leader.
    pub fn several<const N: usize>(database: &Database, for_sidecar: &[&str], for_server: &[&str]) -> [Self; N] {
        std::array::from_fn(|index| {
            let node = Self::start(database, "127.0.0.1", SECRET, for_sidecar, for_server);
            await_nodes(&node.server, index + 1);
            node
        })
    }
}

/// Waits until so many are listed with a sidecar.
pub fn await_nodes(server: &Server, count: usize) {
    eventually("every node is listed", || {
        let listed = server.get("/v1/nodes").json(200);
        listed["nodes"].as_array().unwrap().iter().filter(|node| node["sidecar"].is_string()).count() == count
    });
}
