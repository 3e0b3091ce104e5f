//! API keys, of which only hashes are stored.

use sqlx::{AnyConnection, FromRow};

use crate::versions::next_revision;
use crate::{Result, Store};

#[derive(Clone, Debug, PartialEq, Eq, FromRow)]
pub struct KeyRecord {
    pub id: String,
    pub name: String,
    pub role: String,
    /// A JSON list of patterns.
    pub models: String,
    pub hash: Vec<u8>,
    /// Milliseconds since the Unix epoch.
    pub created_at: i64,
    pub expires_at: Option<i64>,
    /// A JSON object.
    pub limits: String,
}

impl Store {
    pub async fn add_key(&self, key: &KeyRecord) -> Result<()> {
        self.write(async {
            let mut transaction = self.pool.begin().await?;
            mark_keys_changed(&mut transaction).await?;
            sqlx::query(
                "INSERT INTO api_keys (id, name, role, models, hash, created_at, expires_at, limits)
                 VALUES ($1, $2, $3, $4, $5, $6, NULLIF($7, 0), $8)",
            )
            .bind(&key.id)
            .bind(&key.name)
            .bind(&key.role)
            .bind(&key.models)
            .bind(key.hash.as_slice())
            .bind(key.created_at)
            .bind(key.expires_at.unwrap_or(0))
            .bind(&key.limits)
            .execute(&mut *transaction)
            .await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// False if there was no such key.
    pub async fn delete_key(&self, id: &str) -> Result<bool> {
        self.write(async {
            let mut transaction = self.pool.begin().await?;
            mark_keys_changed(&mut transaction).await?;
            let deleted = sqlx::query("DELETE FROM api_keys WHERE id = $1").bind(id).execute(&mut *transaction).await?;
            transaction.commit().await?;
            Ok(deleted.rows_affected() == 1)
        })
        .await
    }
}

async fn mark_keys_changed(connection: &mut AnyConnection) -> Result<()> {
    let revision = next_revision(connection).await?;
    sqlx::query("UPDATE catalog SET keys_revision = $1").bind(revision).execute(connection).await?;
    Ok(())
}

pub(crate) async fn all_keys(connection: &mut AnyConnection) -> Result<Vec<KeyRecord>> {
    let select = sqlx::query_as("SELECT id, name, role, models, hash, created_at, expires_at, limits FROM api_keys");
    Ok(select.fetch_all(connection).await?)
}
