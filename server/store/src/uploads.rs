//! The progress of uploads that go on after their reply.

use std::time::{Duration, SystemTime};

use crate::{Result, Store, from_millis, to_millis};

const KEPT_FOR: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UploadRecord {
    /// `None` until it has ended.
    pub outcome: Option<String>,
    pub renewed_at: SystemTime,
}

impl Store {
    /// An outcome is final, since a renewal that timed out may still arrive after it.
    pub async fn put_upload(&self, model: &str, id: &str, upload: &UploadRecord) -> Result<()> {
        let put = sqlx::query(
            "INSERT INTO uploads (id, model, outcome, renewed_at) VALUES ($1, $2, NULLIF($3, ''), $4)
             ON CONFLICT (id) DO UPDATE SET outcome = excluded.outcome, renewed_at = excluded.renewed_at
             WHERE uploads.outcome IS NULL",
        );
        let outcome = upload.outcome.as_deref().unwrap_or_default();
        let put = put.bind(id).bind(model).bind(outcome).bind(to_millis(upload.renewed_at));
        self.write(async { Ok(put.execute(&self.pool).await.map(drop)?) }).await
    }

    pub async fn upload(&self, model: &str, id: &str) -> Result<Option<UploadRecord>> {
        let select = sqlx::query_as("SELECT outcome, renewed_at FROM uploads WHERE id = $1 AND model = $2");
        let row = self.read(async { Ok(select.bind(id).bind(model).fetch_optional(&self.pool).await?) }).await?;
        Ok(row.map(|(outcome, renewed_at)| UploadRecord { outcome, renewed_at: from_millis(renewed_at) }))
    }

    pub(crate) async fn delete_old_uploads(&self, now: SystemTime) -> Result<()> {
        let delete = sqlx::query("DELETE FROM uploads WHERE renewed_at < $1").bind(to_millis(now - KEPT_FOR));
        self.write(async { Ok(delete.execute(&self.pool).await.map(drop)?) }).await
    }
}
