//! Deleting what nothing needs. Any number of replicas may do so at once, and may die at any step.

use std::time::{Duration, SystemTime};

use crate::{Result, Store, to_millis};

/// Long enough for a rolling upgrade, and for going back on it.
const OTHER_BUILDS_PLANS_LAST: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub blobs: u64,
    pub plans: u64,
}

impl Store {
    /// Deletes the blobs that no version uses and no lease covers at `now`, and the plans that nobody will ask for.
    pub async fn collect_garbage(&self, now: SystemTime, compiler_build: &str) -> Result<Collected> {
        self.end_abandoned_leases().await?;
        let plans = self.write(self.delete_plans(now, compiler_build)).await?;
        match self.write(self.drop_unused_blobs(now)).await {
            // A version took one of them meanwhile. The rest wait for the next round.
            Err(error) if error.is_foreign_key_violation() => {}
            outcome => outcome?,
        }
        let select = sqlx::query_scalar("SELECT id FROM blobs WHERE state = 'dropped'");
        let dropped: Vec<String> = self.read(async { Ok(select.fetch_all(&self.pool).await?) }).await?;
        for id in &dropped {
            while self.write(self.delete_some_of(id)).await? {}
        }
        self.delete_old_uploads(now).await?;
        Ok(Collected { blobs: dropped.len() as u64, plans })
    }

    /// Another upload that has since leased one of these blobs stages it again.
    async fn end_abandoned_leases(&self) -> Result<()> {
        let abandoned = self.abandoned.lock().clone();
        for id in abandoned {
            let end = sqlx::query("UPDATE blobs SET leased_until = 0 WHERE id = $1").bind(&id);
            self.write(async { Ok(end.execute(&self.pool).await?) }).await?;
            self.abandoned.lock().retain(|other| *other != id);
        }
        Ok(())
    }

    async fn delete_plans(&self, now: SystemTime, compiler_build: &str) -> Result<u64> {
        let deleted = sqlx::query(
            "DELETE FROM plans
             WHERE NOT EXISTS (SELECT 1 FROM versions v WHERE v.content_digest = plans.content_digest)
                OR (compiler_build <> $1 AND created_at < $2)",
        )
        .bind(compiler_build)
        .bind(to_millis(now - OTHER_BUILDS_PLANS_LAST))
        .execute(&self.pool)
        .await?;
        Ok(deleted.rows_affected())
    }

    async fn drop_unused_blobs(&self, now: SystemTime) -> Result<()> {
        sqlx::query(
            "UPDATE blobs SET state = 'dropped', digest = NULL
             WHERE state <> 'dropped' AND leased_until < $1
               AND NOT EXISTS (SELECT 1 FROM versions v WHERE v.program_digest = blobs.digest)
               AND NOT EXISTS (SELECT 1 FROM version_files f WHERE f.digest = blobs.digest)",
        )
        .bind(to_millis(now))
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    /// A few chunks at a time, so that a huge blob holds up no other writer. False once the blob is gone.
    async fn delete_some_of(&self, id: &str) -> Result<bool> {
        let deleted = sqlx::query(
            "DELETE FROM blob_chunks WHERE blob_id = $1
             AND start_byte IN (SELECT start_byte FROM blob_chunks WHERE blob_id = $1 LIMIT 32)",
        )
        .bind(id)
        .execute(&self.pool)
        .await?;
        if deleted.rows_affected() == 0 {
            sqlx::query("DELETE FROM blobs WHERE id = $1").bind(id).execute(&self.pool).await?;
            return Ok(false);
        }
        if self.single_writer.is_some() {
            // Without this SQLite reuses the pages, but its file never shrinks.
            sqlx::raw_sql("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint").execute(&self.pool).await?;
        }
        Ok(true)
    }
}
