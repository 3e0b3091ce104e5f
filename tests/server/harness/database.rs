use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tempfile::TempDir;

use super::{Server, provided};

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
        let (server_url, name) = (provided("TEST_POSTGRES_URL")?, format!("test_{:016x}", fastrand::u64(..)));
        execute(&server_url, &format!("CREATE DATABASE {name}"));
        Some(Self::Postgres { server_url, name })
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

    pub fn rows(&self, table: &str) -> i64 {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")));
        connected(&self.url(), async |connection| count.fetch_one(connection).await)
    }

    /// Cuts the servers off from a Postgres database, or lets them back in.
    pub fn set_reachable(&self, reachable: bool) {
        let Self::Postgres { server_url, name } = self else { panic!("SQLite has no connections to cut") };
        execute(server_url, &format!("ALTER DATABASE {name} ALLOW_CONNECTIONS {reachable}"));
        let end_all = format!("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = '{name}'");
        execute(server_url, &end_all);
    }
}

fn execute(url: &str, sql: &str) {
    connected(url, async |connection| sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await);
}

fn connected<T>(url: &str, work: impl AsyncFnOnce(&mut AnyConnection) -> sqlx::Result<T>) -> T {
    sqlx::any::install_default_drivers();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let mut connection = AnyConnection::connect(url).await.unwrap();
        let outcome = work(&mut connection).await.unwrap();
        connection.close().await.unwrap();
        outcome
    })
}
