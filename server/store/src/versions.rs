//! Reading and deleting versions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use sqlx::{AnyConnection, FromRow};

use crate::{Blob, Content, Digest, Error, Pin, Result, Store, TrafficShares, calls, from_millis};

/// A replica that is further behind than this reads the whole catalog.
const STAMPS_KEPT: i64 = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VersionRecord {
    pub version: u64,
    pub content: Content,
    pub settings: String,
    pub signature: String,
    pub calls: BTreeSet<Pin>,
    pub created_at: SystemTime,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ModelRecord {
    pub name: String,
    /// All of them, oldest first. None means that the model was deleted.
    pub versions: Vec<VersionRecord>,
    pub weights: TrafficShares,
}

/// One statement, so that it reads one snapshot.
const CHANGED_MODELS: &str = "
    SELECT m.name AS model, v.version, v.settings, v.signature, v.created_at, t.weight,
           v.program_digest, p.size_bytes AS program_bytes,
           f.name AS file_name, f.digest AS file_digest, b.size_bytes AS file_bytes,
           (SELECT COALESCE(string_agg(c.callee || ':' || CAST(c.callee_version AS TEXT), ' '), '') FROM calls c
            WHERE c.model = v.model AND c.version = v.version) AS calls
    FROM models m
    LEFT JOIN versions v ON v.model = m.name
    LEFT JOIN traffic t ON t.model = v.model AND t.version = v.version
    LEFT JOIN blobs p ON p.digest = v.program_digest
    LEFT JOIN version_files f ON f.model = v.model AND f.version = v.version
    LEFT JOIN blobs b ON b.digest = f.digest
    WHERE m.revision > $1
    ORDER BY v.version";

#[derive(FromRow)]
struct Row {
    model: String,
    version: Option<i64>,
    settings: Option<String>,
    signature: Option<String>,
    created_at: Option<i64>,
    weight: Option<i64>,
    program_digest: Option<String>,
    program_bytes: Option<i64>,
    file_name: Option<String>,
    file_digest: Option<String>,
    file_bytes: Option<i64>,
    calls: String,
}

impl Row {
    fn take_version(&mut self) -> Option<VersionRecord> {
        let program = Blob { digest: Digest(self.program_digest.take()?), size_bytes: self.program_bytes? as u64 };
        Some(VersionRecord {
            version: self.version? as u64,
            content: Content { program, files: BTreeMap::new() },
            settings: self.settings.take()?,
            signature: self.signature.take()?,
            calls: calls::parse(&self.calls),
            created_at: from_millis(self.created_at?),
        })
    }

    fn take_file(&mut self) -> Option<(String, Blob)> {
        let blob = Blob { digest: Digest(self.file_digest.take()?), size_bytes: self.file_bytes? as u64 };
        Some((self.file_name.take()?, blob))
    }
}

fn group(rows: Vec<Row>) -> Vec<ModelRecord> {
    let mut models = BTreeMap::<String, ModelRecord>::new();
    for mut row in rows {
        let ModelRecord { versions, weights, .. } = models.entry(std::mem::take(&mut row.model)).or_default();
        let Some(version) = row.take_version() else { continue };
        if versions.last().is_none_or(|last| last.version != version.version) {
            weights.extend(row.weight.map(|weight| (version.version, weight as u32)));
            versions.push(version);
        }
        if let (Some(last), Some((name, blob))) = (versions.last_mut(), row.take_file()) {
            last.content.files.insert(name, blob);
        }
    }
    models.into_iter().map(|(name, model)| ModelRecord { name, ..model }).collect()
}

pub(crate) async fn changed_models(connection: &mut AnyConnection, since: u64) -> Result<Vec<ModelRecord>> {
    Ok(group(sqlx::query_as(CHANGED_MODELS).bind(since as i64).fetch_all(connection).await?))
}

impl Store {
    /// False if there was no such model. One that another calls is refused.
    pub async fn delete_model(&self, model: &str) -> Result<bool> {
        self.write(self.delete_versions(model, None)).await
    }

    /// False if there was no such version. One that traffic weights name, or that another calls, is refused.
    pub async fn delete_version(&self, model: &str, version: u64) -> Result<bool> {
        let Ok(number) = i64::try_from(version) else { return Ok(false) };
        match self.write(self.delete_versions(model, Some(number))).await {
            Err(error) if error.is_foreign_key_violation() => Err(Error::HasTraffic(version)),
            outcome => outcome,
        }
    }

    async fn delete_versions(&self, model: &str, only: Option<i64>) -> Result<bool> {
        let mut transaction = self.pool.begin().await?;
        let revision = next_revision(&mut transaction).await?;
        let versions = only.unwrap_or(1)..=only.unwrap_or(i64::MAX);
        calls::check_not_called(&mut transaction, model, &versions).await?;
        if only.is_none() {
            sqlx::query("DELETE FROM traffic WHERE model = $1").bind(model).execute(&mut *transaction).await?;
        }
        let deleted = sqlx::query("DELETE FROM versions WHERE model = $1 AND version BETWEEN $2 AND $3")
            .bind(model)
            .bind(versions.start())
            .bind(versions.end())
            .execute(&mut *transaction)
            .await?;
        if deleted.rows_affected() == 0 {
            transaction.rollback().await?;
            return Ok(false);
        }
        mark_model_changed(&mut transaction, model, revision).await?;
        transaction.commit().await?;
        Ok(true)
    }
}

pub(crate) async fn mark_model_changed(connection: &mut AnyConnection, model: &str, revision: i64) -> Result<()> {
    let mark = sqlx::query("UPDATE models SET revision = $1 WHERE name = $2").bind(revision).bind(model);
    mark.execute(connection).await?;
    Ok(())
}

/// The first statement of every transaction that changes the catalog: it is also the lock that orders them.
pub(crate) async fn next_revision(connection: &mut AnyConnection) -> Result<i64> {
    let raise = sqlx::query_scalar("UPDATE catalog SET revision = revision + 1 RETURNING revision");
    let revision: i64 = raise.fetch_one(&mut *connection).await?;
    let prune = sqlx::query("DELETE FROM revision_stamps WHERE revision < $1 OR revision >= $2");
    prune.bind(revision - STAMPS_KEPT).bind(revision).execute(&mut *connection).await?;
    let stamp = sqlx::query("INSERT INTO revision_stamps (revision, stamp) VALUES ($1, $2)");
    stamp.bind(revision).bind(fastrand::i64(..)).execute(connection).await?;
    Ok(revision)
}
