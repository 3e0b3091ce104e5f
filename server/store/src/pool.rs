//! Connections, on which every Postgres statement runs in a transaction that carries its own settings.
//!
//! Nothing is kept in a Postgres session, so neither the database's defaults nor a pooler that lends a session for one
//! transaction at a time can change what a statement does.

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyConnection, AnyPool, Connection, Database, Describe, Either, Execute, Executor};
use sqlx::{Postgres, SqlStr, Transaction};

/// - Writers queue on a row's lock and must then see each other's work, which a stricter isolation level refuses.
/// - A replica that freezes inside a transaction must not hold the catalog's lock for ever.
/// - Only with `off` is a commit acknowledged before it is on disk. Any other choice is the operator's, and stays.
const POSTGRES_BEGIN: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '60s';
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";

pub(crate) fn is_postgres(connection: &AnyConnection) -> bool {
    connection.backend_name() == Postgres::NAME
}

/// For a connection that is not from the pool. Outside a transaction, it may only read, and only with `raw_sql`.
pub(crate) async fn begin(connection: &mut AnyConnection) -> sqlx::Result<Transaction<'_, Any>> {
    if is_postgres(connection) { connection.begin_with(POSTGRES_BEGIN).await } else { connection.begin().await }
}

#[derive(Clone, Debug)]
pub(crate) enum Pool {
    Sqlite(AnyPool),
    Postgres(AnyPool),
}

impl Pool {
    pub async fn begin(&self) -> sqlx::Result<Transaction<'static, Any>> {
        match self {
            Self::Sqlite(pool) => pool.begin().await,
            Self::Postgres(pool) => pool.begin_with(POSTGRES_BEGIN).await,
        }
    }

    pub async fn close(&self) {
        self.connections().close().await;
    }

    fn connections(&self) -> &AnyPool {
        let (Self::Sqlite(pool) | Self::Postgres(pool)) = self;
        pool
    }
}

impl<'p> Executor<'p> for &'p Pool {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Either<AnyQueryResult, AnyRow>>>
    where
        'p: 'e,
        E: 'q + Execute<'q, Any>,
    {
        if let Pool::Sqlite(pool) = self {
            return pool.fetch_many(query);
        }
        let committed = async move {
            let mut transaction = self.begin().await?;
            let results: Vec<_> = transaction.fetch_many(query).try_collect().await?;
            transaction.commit().await?;
            Ok::<_, sqlx::Error>(stream::iter(results.into_iter().map(Ok)))
        };
        committed.try_flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
    where
        'p: 'e,
        E: 'q + Execute<'q, Any>,
    {
        if let Pool::Sqlite(pool) = self {
            return pool.fetch_optional(query);
        }
        let committed = async move {
            let mut transaction = self.begin().await?;
            let row = transaction.fetch_optional(query).await?;
            transaction.commit().await?;
            Ok(row)
        };
        committed.boxed()
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [AnyTypeInfo]) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
    where
        'p: 'e,
    {
        self.connections().prepare_with(sql, parameters)
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<Any>>>
    where
        'p: 'e,
    {
        self.connections().describe(sql)
    }
}
