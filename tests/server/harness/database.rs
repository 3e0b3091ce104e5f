use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::{Server, millrace, provided};

/// An empty store for servers to share, with a way in that goes round them.
pub enum Database {
    /// The data folder.
    Sqlite(TempDir),
    Postgres {
        server_url: String,
        name: String,
    },
}

impl Database {
    pub fn sqlite() -> Self {
        Self::Sqlite(tempfile::tempdir().unwrap())
    }

    pub fn postgres() -> Option<Self> {
        provided("TEST_POSTGRES_URL").map(Self::postgres_at)
    }

    pub(super) fn postgres_at(server_url: String) -> Self {
        let name = format!("test_{:016x}", fastrand::u64(..));
        execute(&server_url, &format!("CREATE DATABASE {name}"));
        Self::Postgres { server_url, name }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Sqlite(folder) => format!("sqlite:{}/millrace.db", folder.path().display()),
            Self::Postgres { server_url, name } => format!("{}/{name}", server_url.rsplit_once('/').unwrap().0),
        }
    }

    pub fn serve(&self) -> Server {
        self.serve_with(&[])
    }

    pub fn serve_with(&self, arguments: &[&str]) -> Server {
        match self {
            Self::Sqlite(folder) => Server::start_in(Some(folder.path()), arguments),
            Self::Postgres { .. } => Server::start(&[arguments, &["--database-url", &self.url()]].concat()),
        }
    }

    pub fn execute(&self, sql: &str) {
        execute(&self.url(), sql);
    }

    /// Does `work` once a Postgres table is locked, which lasts until the PL/pgSQL in `wait` ends.
    pub fn with_locked<T>(&self, table: &str, wait: &str, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let holder = scope.spawn(|| self.execute(&format!("DO $$ BEGIN LOCK TABLE {table}; {wait}; END $$")));
            let locks = format!(
                "pg_locks WHERE relation = '{table}'::regclass AND mode = 'AccessExclusiveLock' AND granted
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
            );
            super::eventually("it is locked", || self.rows(&locks) == 1 || holder.is_finished());
            work()
        })
    }

    pub fn rows(&self, table: &str) -> i64 {
        self.try_rows(table).unwrap()
    }

    pub fn try_rows(&self, table: &str) -> sqlx::Result<i64> {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")));
        connected(&self.url(), async |connection| count.fetch_one(connection).await)
    }

    /// For new connections to a Postgres database.
    pub fn set_default(&self, setting: &str) {
        let Self::Postgres { server_url, name } = self else { panic!("SQLite has no such defaults") };
        execute(server_url, &format!("ALTER DATABASE {name} SET {setting}"));
    }

    /// Cuts the servers off from a Postgres database, or lets them back in.
    pub fn set_reachable(&self, reachable: bool) {
        let Self::Postgres { server_url, name } = self else { panic!("SQLite has no connections to cut") };
        execute(server_url, &format!("ALTER DATABASE {name} ALLOW_CONNECTIONS {reachable}"));
        let end_all = format!("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = '{name}'");
        execute(server_url, &end_all);
    }
}

/// What `serve` says as it refuses to start.
#[track_caller]
pub fn refusal(arguments: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut command = millrace();
    command.args(["serve", "--listen", "127.0.0.1:0"]).args(arguments).env("MILLRACE_DATA_DIR", folder.path());
    let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    if BufReader::new(process.stdout.take().unwrap()).lines().next().is_some() {
        process.kill().unwrap();
    }
    let output = process.wait_with_output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{said}");
    said
}

/// What `doctor` makes of the store that the command's variables name.
pub fn store_check(command: &mut Command) -> Result<(), String> {
    let server = TcpSocket::new_v4().unwrap();
    server.bind(([127, 0, 0, 1], 0).into()).unwrap();
    // A port that refuses, so that it asks no server of the developer's.
    command.args(["doctor", "--json", "--url", &server.local_addr().unwrap().to_string()]);
    let output = command.env("CUDA_VISIBLE_DEVICES", "").env_remove("SSL_CERT_DIR").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == "store").unwrap();
    if check["status"] == "ok" { Ok(()) } else { Err(check["detail"].as_str().unwrap().into()) }
}

pub(super) fn execute(url: &str, sql: &str) {
    connected(url, async |connection| sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await).unwrap();
}

fn connected<T>(url: &str, work: impl AsyncFnOnce(&mut AnyConnection) -> sqlx::Result<T>) -> sqlx::Result<T> {
    sqlx::any::install_default_drivers();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let mut connection = AnyConnection::connect(url).await?;
        let outcome = work(&mut connection).await;
        connection.close().await?;
        outcome
    })
}
