//! Adding a version: stage its blobs, then make it visible in one transaction.

use std::collections::{BTreeSet, HashMap};
use std::time::SystemTime;

use bytes::Bytes;
use sqlx::AnyConnection;

use crate::blobs::Staged;
use crate::versions::{mark_model_changed, next_revision};
use crate::{Content, Digest, Error, Pin, Result, Store, StoredPlan, calls, plans, to_millis};

/// A blob can be collected between its staging and its use. That is rare, and twice running rarer still.
const ATTEMPTS: usize = 3;

pub struct NewVersion {
    pub model: String,
    pub content: Content,
    /// The bytes of `content`'s blobs. Those that are already stored may be left out.
    pub bytes: HashMap<Digest, Bytes>,
    /// Compared as text, so it must be canonical.
    pub settings: String,
    pub signature: String,
    pub calls: BTreeSet<Pin>,
    /// Stored with the version, so that no replica sees the version and has to compile it.
    pub plans: Vec<StoredPlan>,
    pub duplicates: Duplicates,
}

/// Which existing version stands in for a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duplicates {
    /// The newest, if its content, settings and calls are equal.
    Newest,
    /// The one with this number, if its content is equal. A new one takes the number, which must be above all before.
    Numbered(u64),
    /// The same, for a number that the caller knows the model to have passed without using it.
    Skipped(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Published {
    pub version: u64,
    pub created_at: SystemTime,
    /// False if an existing version stood in.
    pub is_new: bool,
}

impl Store {
    /// Once this returns, the version is durable. If it fails or is dropped, nothing partial is ever visible, and
    /// this store's next [`Self::collect_garbage`] deletes what it wrote.
    pub async fn publish(&self, new: &NewVersion) -> Result<Published> {
        let (mut attempt, mut staged) = (1, Staged::new(self));
        loop {
            match self.stage_and_commit(new, &mut staged).await {
                Err(error) if attempt < ATTEMPTS && lost_a_blob(&error) => attempt += 1,
                outcome => return outcome.inspect(|_| staged.keep()),
            }
        }
    }

    async fn stage_and_commit(&self, new: &NewVersion, staged: &mut Staged<'_>) -> Result<Published> {
        for blob in new.content.blobs() {
            self.put_blob(blob, new.bytes.get(&blob.digest).map(|bytes| &bytes[..]), staged).await?;
        }
        self.write(self.commit(new)).await
    }

    async fn commit(&self, new: &NewVersion) -> Result<Published> {
        let mut transaction = self.pool.begin().await?;
        let revision = next_revision(&mut transaction).await?;
        let published = match find_duplicate(&mut transaction, new).await? {
            Some(existing) => existing,
            None => insert_version(&mut transaction, new, revision).await?,
        };
        for plan in &new.plans {
            plans::upsert(&mut transaction, plan).await?;
        }
        // The version now guards the blobs, which may go as soon as it does.
        for blob in new.content.blobs() {
            sqlx::query("UPDATE blobs SET leased_until = 0 WHERE digest = $1")
                .bind(blob.digest.as_str())
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await?;
        Ok(published)
    }
}

fn lost_a_blob(error: &Error) -> bool {
    matches!(error, Error::BlobGone(_)) || error.is_foreign_key_violation()
}

async fn find_duplicate(connection: &mut AnyConnection, new: &NewVersion) -> Result<Option<Published>> {
    let content = new.content.digest();
    let select = match new.duplicates {
        Duplicates::Newest => sqlx::query_as(
            "SELECT version, created_at FROM versions WHERE settings = $1 AND model = $2 AND content_digest = $3
             AND version = (SELECT MAX(version) FROM versions WHERE model = $2)",
        )
        .bind(&new.settings),
        Duplicates::Numbered(number) | Duplicates::Skipped(number) => sqlx::query_as(
            "SELECT version, created_at FROM versions WHERE version = $1 AND model = $2 AND content_digest = $3",
        )
        .bind(number as i64),
    };
    let row: Option<(i64, i64)> =
        select.bind(&new.model).bind(content.as_str()).fetch_optional(&mut *connection).await?;
    if let (Duplicates::Newest, Some((version, _))) = (new.duplicates, row)
        && calls::callees(connection, &new.model, version).await? != new.calls
    {
        return Ok(None);
    }
    Ok(row.map(|(version, created_at)| Published {
        version: version as u64,
        created_at: crate::from_millis(created_at),
        is_new: false,
    }))
}

async fn take_number(connection: &mut AnyConnection, new: &NewVersion, revision: i64) -> Result<i64> {
    if let Duplicates::Skipped(number) = new.duplicates {
        mark_model_changed(connection, &new.model, revision).await?;
        return Ok(number as i64);
    }
    let next: i64 = sqlx::query_scalar(
        "INSERT INTO models (name, last_version, revision) VALUES ($1, 1, $2)
         ON CONFLICT (name) DO UPDATE SET last_version = models.last_version + 1, revision = $2
         RETURNING last_version",
    )
    .bind(&new.model)
    .bind(revision)
    .fetch_one(&mut *connection)
    .await?;
    let Duplicates::Numbered(number) = new.duplicates else { return Ok(next) };
    if (number as i64) < next {
        return Err(Error::NumberPassed { number, last: next as u64 - 1 });
    }
    let skip = sqlx::query("UPDATE models SET last_version = $1 WHERE name = $2");
    skip.bind(number as i64).bind(&new.model).execute(connection).await?;
    Ok(number as i64)
}

async fn insert_version(connection: &mut AnyConnection, new: &NewVersion, revision: i64) -> Result<Published> {
    let version = take_number(connection, new, revision).await?;
    let created_at = to_millis(SystemTime::now());
    sqlx::query(
        "INSERT INTO versions (model, version, program_digest, content_digest, settings, signature, created_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7)",
    )
    .bind(&new.model)
    .bind(version)
    .bind(new.content.program.digest.as_str())
    .bind(new.content.digest().as_str())
    .bind(&new.settings)
    .bind(&new.signature)
    .bind(created_at)
    .execute(&mut *connection)
    .await?;

    for (name, file) in &new.content.files {
        sqlx::query("INSERT INTO version_files (model, version, name, digest) VALUES ($1, $2, $3, $4)")
            .bind(&new.model)
            .bind(version)
            .bind(name)
            .bind(file.digest.as_str())
            .execute(&mut *connection)
            .await?;
    }
    for callee in &new.calls {
        calls::insert(connection, &new.model, version, callee).await?;
    }
    Ok(Published { version: version as u64, created_at: crate::from_millis(created_at), is_new: true })
}
