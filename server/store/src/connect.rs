//! Opening a database.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::{AnyConnection, ConnectOptions, Connection};
use tokio::task::JoinSet;

use crate::follow::Follower;
use crate::pool::Pool;
use crate::postgres::PostgresUrl;
use crate::sqlite::{self, Writer};
use crate::{Error, Result, Store, schema, within};

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a store lives. It displays without any password.
#[derive(Clone)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(Box<PostgresUrl>),
}

impl Location {
    /// The `PG*` variables fill in what the URL leaves out.
    pub fn postgres(url: &str) -> Result<Self> {
        Ok(Self::Postgres(Box::new(PostgresUrl::parse(url).map_err(Error::Location)?)))
    }

    /// The options work for as long as `tasks` run.
    async fn options(&self, tasks: &mut JoinSet<()>) -> Result<AnyConnectOptions> {
        match self {
            Self::Postgres(url) => options(url.for_sqlx(tasks).await?.as_str()),
            Self::Sqlite(path) => sqlite::options(path),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => write!(f, "SQLite at {}", path.display()),
            Self::Postgres(url) => write!(f, "Postgres at {url}"),
        }
    }
}

impl Store {
    /// Connects and migrates. Any number of processes may do so at once.
    pub async fn open(location: &Location) -> Result<Self> {
        let mut tasks = JoinSet::new();
        let options = location.options(&mut tasks).await?;
        let pool = AnyPoolOptions::new().acquire_timeout(ACQUIRE_TIMEOUT);
        let (pool, single_writer) = match location {
            Location::Postgres(_) => {
                migrate(connect(&options).await?).await?;
                (Pool::Postgres(pool.max_connections(7).connect_lazy_with(options.clone())), None)
            }
            Location::Sqlite(path) => {
                let _lock = sqlite::create_and_lock(path).await?;
                let mut connection = connect(&options).await?;
                sqlite::set_up_file(&mut connection).await?;
                migrate(connection).await?;

                let pool = pool.max_connections(4).after_connect(|connection, _| {
                    Box::pin(async move { sqlx::raw_sql(sqlite::SESSION).execute(connection).await.map(drop) })
                });
                let (pool, writer) = (pool.connect_lazy_with(options.clone()), Arc::new(Writer::default()));
                tasks.spawn(writer.clone().checkpoint_after_writes(pool.clone()));
                (Pool::Sqlite(pool), Some(writer))
            }
        };
        let follower = Arc::new(Follower::new(options));
        Ok(Self { pool, follower, abandoned: Arc::default(), single_writer, _tasks: Arc::new(tasks) })
    }

    /// Connects and changes nothing. Says whether [`Self::open`] would find the schema up to date.
    pub async fn check(location: &Location) -> Result<bool> {
        let mut tasks = JoinSet::new();
        let mut connection = connect(&location.options(&mut tasks).await?).await?;
        let is_current = within(CONNECT_TIMEOUT, schema::check(&mut connection)).await?;
        connection.close().await?;
        Ok(is_current)
    }
}

pub(crate) fn options(url: &str) -> Result<AnyConnectOptions> {
    sqlx::any::install_default_drivers();
    Ok(url.parse::<AnyConnectOptions>()?.disable_statement_logging())
}

/// A lone connection, since a pool would retry a refusal and then report only a timeout.
pub(crate) async fn connect(options: &AnyConnectOptions) -> Result<AnyConnection> {
    within(CONNECT_TIMEOUT, async { Ok(options.connect().await?) }).await
}

async fn migrate(mut connection: AnyConnection) -> Result<()> {
    let migrated = schema::migrate(&mut connection).await;
    let closed = connection.close().await;
    migrated?;
    Ok(closed?)
}
