//! The shared cache of compiled plans.

use std::time::SystemTime;

use sqlx::AnyConnection;

use crate::{Digest, Result, Store, to_millis};

/// Both databases refuse a value of about 1 GB. A larger plan is compiled by each server that needs it.
const MAX_PLAN_BYTES: usize = 512 << 20;

#[derive(Clone, Debug)]
pub struct StoredPlan {
    pub key: String,
    /// The plan is kept while some version has this content.
    pub content: Digest,
    pub compiler_build: String,
    pub data: Vec<u8>,
}

impl Store {
    pub async fn plan_len(&self, key: &str) -> Result<Option<usize>> {
        let select =
            sqlx::query_scalar("SELECT CAST(length(data) AS BIGINT) FROM plans WHERE cache_key = $1").bind(key);
        self.read(async { Ok(select.fetch_optional(&self.pool).await?.map(|len: i64| len as usize)) }).await
    }

    pub async fn plan(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let select = sqlx::query_scalar("SELECT data FROM plans WHERE cache_key = $1").bind(key);
        self.read(async { Ok(select.fetch_optional(&self.pool).await?) }).await
    }

    /// Replaces any plan with the same key, since that one may be damaged.
    pub async fn put_plan(&self, plan: &StoredPlan) -> Result<()> {
        self.write(async {
            let mut transaction = self.pool.begin().await?;
            upsert(&mut transaction, plan).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }
}

pub(crate) async fn upsert(connection: &mut AnyConnection, plan: &StoredPlan) -> Result<()> {
    if plan.data.len() > MAX_PLAN_BYTES {
        return Ok(());
    }
    sqlx::query(
        "INSERT INTO plans (cache_key, content_digest, compiler_build, created_at, data) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (cache_key) DO UPDATE SET created_at = excluded.created_at, data = excluded.data",
    )
    .bind(&plan.key)
    .bind(plan.content.as_str())
    .bind(&plan.compiler_build)
    .bind(to_millis(SystemTime::now()))
    .bind(plan.data.as_slice())
    .execute(connection)
    .await?;
    Ok(())
}
