//! Bringing the schema up to date.

use sqlx::AnyConnection;
use sqlx::migrate::{Migrate, MigrateError, Migrator};

use crate::error::sqlstate;
use crate::pool::{begin, is_postgres};
use crate::{Error, Result};

/// The number is "millrace" in ASCII.
const POSTGRES_LOCK: &str = "SELECT 1 FROM pg_advisory_xact_lock(7883951835720016741)";
const POSTGRES_MAY_MIGRATE: &str = "
    SELECT COUNT(*) WHERE has_schema_privilege(current_schema(), 'CREATE') AND NOT EXISTS (
        SELECT 1 FROM pg_class WHERE oid = to_regclass('_sqlx_migrations') AND NOT pg_has_role(relowner, 'USAGE'))";
const INSUFFICIENT_PRIVILEGE: &str = "42501";
const NO_SCHEMA_TO_CREATE_IN: &str = "3F000";

fn migrator() -> Migrator {
    let mut migrator = sqlx::migrate!("../../migrations");
    // Its lock belongs to a session, which a pooler would lend to others.
    migrator.set_locking(false);
    migrator
}

/// Whether any build has ever migrated this database.
pub(crate) async fn exists(connection: &mut AnyConnection) -> Result<bool> {
    let tables = if is_postgres(connection) {
        "SELECT COUNT(to_regclass('_sqlx_migrations'))"
    } else {
        "SELECT COUNT(*) FROM sqlite_master WHERE name = '_sqlx_migrations'"
    };
    Ok(sqlx::query_scalar::<_, i64>(tables).fetch_one(connection).await? > 0)
}

/// The first migration that is not applied. This only reads.
async fn pending(connection: &mut AnyConnection) -> Result<Option<i64>> {
    let (known, mut applied) = (migrator(), Vec::new());
    if exists(connection).await? {
        applied = connection.list_applied_migrations(&known.table_name).await.map_err(Error::Migration)?;
    }
    for done in applied.iter().rev() {
        let same = known.iter().find(|it| it.version == done.version).ok_or(Error::SchemaTooNew(done.version))?;
        if same.checksum != done.checksum {
            return Err(Error::Migration(MigrateError::VersionMismatch(done.version)));
        }
    }
    Ok(known.iter().map(|it| it.version).find(|&version| applied.iter().all(|done| done.version != version)))
}

/// Whether the schema is up to date. It is an error if it is not, and this role could not make it so.
pub(crate) async fn check(connection: &mut AnyConnection) -> Result<bool> {
    let mut transaction = begin(connection).await?;
    let pending = pending(&mut transaction).await?;
    if let Some(version) = pending
        && is_postgres(&transaction)
        && sqlx::query_scalar::<_, i64>(POSTGRES_MAY_MIGRATE).fetch_one(&mut *transaction).await? == 0
    {
        return Err(Error::MayNotMigrate(version));
    }
    transaction.commit().await?;
    Ok(pending.is_none())
}

/// Applies all that is pending, or none of it. With nothing pending it only reads, which any role that serves may do.
pub(crate) async fn migrate(connection: &mut AnyConnection) -> Result<()> {
    let mut transaction = begin(connection).await?;
    if is_postgres(&transaction) {
        sqlx::raw_sql(POSTGRES_LOCK).execute(&mut *transaction).await?;
    }
    if let Some(version) = pending(&mut transaction).await? {
        migrator().run_direct(None, &mut *transaction, false).await.map_err(|error| match &error {
            MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _)
                if matches!(sqlstate(cause).as_deref(), Some(INSUFFICIENT_PRIVILEGE | NO_SCHEMA_TO_CREATE_IN)) =>
            {
                Error::MayNotMigrate(version)
            }
            _ => Error::Migration(error),
        })?;
    }
    Ok(transaction.commit().await?)
}
