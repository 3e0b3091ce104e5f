//! Which files servers have been started with.

use std::collections::HashMap;
use std::time::SystemTime;

use crate::versions::next_revision;
use crate::{Digest, Result, Store, from_millis};

/// Those of one model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedFiles {
    /// By content, the revision at which it last replaced another. It is 0 for versions that are older than this record.
    pub revisions: HashMap<Digest, u64>,
    /// Set if versions were deleted before this record began.
    pub unrecorded: Option<UnrecordedDeletions>,
    /// The highest number that the model has had, or 0.
    pub last_version: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnrecordedDeletions {
    /// None if the model's last version is among them.
    pub stored_before: Option<SystemTime>,
}

impl Store {
    pub async fn served_files(&self, model: &str) -> Result<ServedFiles> {
        self.read(async {
            let select = sqlx::query_as("SELECT content_digest, revision FROM served_files WHERE model = $1");
            let rows: Vec<(String, i64)> = select.bind(model).fetch_all(&self.pool).await?;
            let select = sqlx::query_scalar("SELECT stored_before FROM unrecorded_deletions WHERE model = $1");
            let unrecorded: Option<Option<i64>> = select.bind(model).fetch_optional(&self.pool).await?;
            let select = sqlx::query_scalar("SELECT last_version FROM models WHERE name = $1");
            let last_version: Option<i64> = select.bind(model).fetch_optional(&self.pool).await?;
            Ok(ServedFiles {
                last_version: last_version.unwrap_or(0) as u64,
                revisions: rows.into_iter().map(|(content, revision)| (Digest(content), revision as u64)).collect(),
                unrecorded: unrecorded.map(|time| UnrecordedDeletions { stored_before: time.map(from_millis) }),
            })
        })
        .await
    }

    /// The models that have been given this content.
    pub async fn models_served(&self, content: &Digest) -> Result<Vec<String>> {
        let select = sqlx::query_scalar("SELECT model FROM served_files WHERE content_digest = $1 ORDER BY model");
        self.read(async { Ok(select.bind(content.as_str()).fetch_all(&self.pool).await?) }).await
    }

    /// Makes this content the last that was given, and gives its revision.
    pub async fn record_served_file(&self, model: &str, content: &Digest) -> Result<u64> {
        self.write(async {
            let mut transaction = self.pool.begin().await?;
            let revision = next_revision(&mut transaction).await?;
            sqlx::query(
                "INSERT INTO served_files (model, content_digest, revision) VALUES ($1, $2, $3)
                 ON CONFLICT (model, content_digest) DO UPDATE SET revision = excluded.revision",
            )
            .bind(model)
            .bind(content.as_str())
            .bind(revision)
            .execute(&mut *transaction)
            .await?;
            let forget = sqlx::query("DELETE FROM unrecorded_deletions WHERE model = $1");
            forget.bind(model).execute(&mut *transaction).await?;
            transaction.commit().await?;
            Ok(revision as u64)
        })
        .await
    }
}
