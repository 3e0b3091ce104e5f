//! Opening a database and bringing its schema up to date.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::{AnyConnection, ConnectOptions, Connection};
use url::Url;

use crate::follow::Follower;
use crate::{Error, Result, Store, within};

static MIGRATOR: Migrator = sqlx::migrate!("../../migrations");

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);

/// A replica that freezes inside a transaction must not hold the catalog's lock for ever.
const POSTGRES_SESSION: &str = "SET idle_in_transaction_session_timeout = '60s'";
const SQLITE_SESSION: &str =
    "PRAGMA synchronous = FULL; PRAGMA busy_timeout = 30000; PRAGMA journal_size_limit = 16777216";
/// Large pages suit blobs. The first two can be chosen only while the file is empty.
const SQLITE_NEW_FILE: &str = "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL";

/// Where a store lives. It displays without any password.
#[derive(Clone)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(Url),
}

impl Location {
    pub fn postgres(url: &str) -> Result<Self> {
        // Neither message quotes the URL, which may hold a password.
        let invalid = |why: &dyn fmt::Display| {
            Error::Location(format!("{why}; expected postgres://USER:PASSWORD@HOST:PORT/DATABASE"))
        };
        let url = Url::parse(url).map_err(|error| invalid(&error))?;
        if !matches!(url.scheme(), "postgres" | "postgresql") || url.cannot_be_a_base() {
            return Err(invalid(&"not a Postgres URL"));
        }
        if url.path().contains('@') || url.fragment().is_some() {
            return Err(invalid(&"a password's / ? # and @ must be percent-encoded"));
        }
        Ok(Self::Postgres(url))
    }

    fn options(&self) -> Result<AnyConnectOptions> {
        let options: AnyConnectOptions = match self {
            Self::Postgres(url) => url.as_str().parse()?,
            Self::Sqlite(path) => {
                let path = path.to_str().ok_or_else(|| Error::Location("the path is not valid UTF-8".into()))?;
                format!("sqlite:{}?mode=rwc", utf8_percent_encode(path, NON_ALPHANUMERIC)).parse()?
            }
        };
        Ok(options.disable_statement_logging())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => write!(f, "SQLite at {}", path.display()),
            Self::Postgres(url) => {
                let host = url.host_str().unwrap_or("localhost");
                write!(f, "Postgres at {host}:{}{}", url.port().unwrap_or(5432), url.path())
            }
        }
    }
}

impl Store {
    /// Connects and migrates. Any number of processes may do so at once.
    pub async fn open(location: &Location) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let options = location.options()?;
        let (session, max_connections, single_writer) = match location {
            Location::Postgres(_) => {
                // sqlx takes an advisory lock while it migrates.
                migrate(connect(&options).await?).await?;
                (POSTGRES_SESSION, 7, None)
            }
            Location::Sqlite(path) => {
                migrate_sqlite(path, &options).await?;
                (SQLITE_SESSION, 4, Some(Default::default()))
            }
        };
        let pool = AnyPoolOptions::new()
            .max_connections(max_connections)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            .after_connect(move |connection, _| {
                Box::pin(async move { sqlx::raw_sql(session).execute(connection).await.map(drop) })
            })
            .connect_lazy_with(options.clone());
        Ok(Self { pool, follower: Arc::new(Follower::new(options)), single_writer })
    }

    /// Connects and changes nothing. Says whether [`Self::open`] would find the schema up to date.
    pub async fn check(location: &Location) -> Result<bool> {
        sqlx::any::install_default_drivers();
        let mut connection = connect(&location.options()?).await?;
        let tables = match location {
            Location::Postgres(_) => "SELECT COUNT(to_regclass('_sqlx_migrations'))",
            Location::Sqlite(_) => "SELECT COUNT(*) FROM sqlite_master WHERE name = '_sqlx_migrations'",
        };
        let applied = within(CONNECT_TIMEOUT, async {
            if sqlx::query_scalar::<_, i64>(tables).fetch_one(&mut connection).await? == 0 {
                return Ok(0i64);
            }
            let newest = sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM _sqlx_migrations");
            Ok(newest.fetch_one(&mut connection).await?)
        });
        let (applied, known) = (applied.await?, MIGRATOR.iter().map(|migration| migration.version).max());
        connection.close().await?;
        if Some(applied) > known { Err(Error::SchemaTooNew(applied)) } else { Ok(Some(applied) == known) }
    }
}

/// A lone connection, since a pool would retry a refusal and then report only a timeout.
async fn connect(options: &AnyConnectOptions) -> Result<AnyConnection> {
    within(CONNECT_TIMEOUT, async { Ok(options.connect().await?) }).await
}

async fn migrate_sqlite(path: &Path, options: &AnyConnectOptions) -> Result<()> {
    // sqlx has no migration lock for SQLite.
    let lock = File::create(path.with_added_extension("lock"))?;
    let _lock =
        tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await.map_err(std::io::Error::other)??;

    let mut connection = connect(options).await?;
    let journal: String = sqlx::query_scalar("PRAGMA journal_mode").fetch_one(&mut connection).await?;
    if journal != "wal" {
        sqlx::raw_sql(SQLITE_NEW_FILE).execute(&mut connection).await?;
    }
    migrate(connection).await
}

async fn migrate(mut connection: AnyConnection) -> Result<()> {
    let migrated = MIGRATOR.run_direct(None, &mut connection, false).await;
    connection.close().await?;
    migrated.map_err(|error| match error {
        MigrateError::VersionMissing(version) => Error::SchemaTooNew(version),
        other => Error::Migration(other),
    })
}
