//! Bytes in and out, a chunk at a time.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::{Blob, Digester, Error, Result, Store, to_millis};

/// The driver and the database each hold a few copies of one.
const CHUNK_BYTES: usize = 512 << 10;
/// Few commits for a large blob, and yet short waits for SQLite's other writers.
const TRANSACTION_BYTES: usize = 16 * CHUNK_BYTES;
/// Safety rests on foreign keys and not on clocks: an upload that outlasts its lease merely stages again.
const LEASE: Duration = Duration::from_secs(60 * 60);

fn lease_end() -> i64 {
    to_millis(SystemTime::now() + LEASE)
}

/// The blobs that an upload has leased. Unless it is kept, they are given up when it is dropped.
pub(crate) struct Staged<'a> {
    store: &'a Store,
    ids: Vec<String>,
}

impl<'a> Staged<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, ids: Vec::new() }
    }

    pub fn keep(mut self) {
        self.ids.clear();
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        self.store.abandoned.lock().append(&mut self.ids);
    }
}

impl Store {
    /// Sees that a blob is stored whole, under a lease. With no `bytes`, it can only check.
    pub(crate) async fn put_blob(&self, blob: &Blob, bytes: Option<&[u8]>, staged: &mut Staged<'_>) -> Result<()> {
        let Some(id) = self.lease(blob).await? else {
            return self.stage(blob, bytes.ok_or_else(|| Error::BlobGone(blob.digest.clone()))?, staged).await;
        };
        staged.ids.push(id.clone());
        match (self.verify(blob).await, bytes) {
            // In place, so that the versions which have it already are mended too.
            (Err(Error::BlobDamaged(_)), Some(bytes)) => self.write_chunks(blob, &id, bytes).await,
            (outcome, _) => outcome,
        }
    }

    /// Keeps a blob from being collected for a while, and gives its id. None if it is not stored.
    async fn lease(&self, blob: &Blob) -> Result<Option<String>> {
        let renew = sqlx::query_scalar("UPDATE blobs SET leased_until = $1 WHERE digest = $2 RETURNING id");
        let renew = renew.bind(lease_end()).bind(blob.digest.as_str());
        self.write(async { Ok(renew.fetch_all(&self.pool).await?.pop()) }).await
    }

    async fn verify(&self, blob: &Blob) -> Result<()> {
        let mut reader = self.read_blob(blob);
        while reader.next_chunk().await?.is_some() {}
        Ok(())
    }

    async fn stage(&self, blob: &Blob, bytes: &[u8], staged: &mut Staged<'_>) -> Result<()> {
        let id = format!("{:016x}{:016x}", to_millis(SystemTime::now()), fastrand::u64(..));
        staged.ids.push(id.clone());
        let begin =
            sqlx::query("INSERT INTO blobs (id, state, size_bytes, leased_until) VALUES ($1, 'staging', $2, $3)");
        let begin = begin.bind(&id).bind(bytes.len() as i64).bind(lease_end());
        self.write(async { Ok(begin.execute(&self.pool).await?) }).await?;
        self.write_chunks(blob, &id, bytes).await?;
        self.write(self.seal(blob, &id)).await
    }

    async fn write_chunks(&self, blob: &Blob, id: &str, bytes: &[u8]) -> Result<()> {
        for (index, part) in bytes.chunks(TRANSACTION_BYTES).enumerate() {
            self.write(self.write_part(blob, id, index * TRANSACTION_BYTES, part)).await?;
        }
        Ok(())
    }

    /// Replaces any chunks that start within the part.
    async fn write_part(&self, blob: &Blob, id: &str, start: usize, part: &[u8]) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        // The row's lock also orders two uploads that repair one blob.
        let renewed = sqlx::query("UPDATE blobs SET leased_until = $1 WHERE id = $2 AND state <> 'dropped'")
            .bind(lease_end())
            .bind(id)
            .execute(&mut *transaction)
            .await?;
        if renewed.rows_affected() == 0 {
            return Err(Error::BlobGone(blob.digest.clone()));
        }
        sqlx::query("DELETE FROM blob_chunks WHERE blob_id = $1 AND start_byte >= $2 AND start_byte < $3")
            .bind(id)
            .bind(start as i64)
            .bind((start + part.len()) as i64)
            .execute(&mut *transaction)
            .await?;
        for (index, chunk) in part.chunks(CHUNK_BYTES).enumerate() {
            sqlx::query("INSERT INTO blob_chunks (blob_id, start_byte, data) VALUES ($1, $2, $3)")
                .bind(id)
                .bind((start + index * CHUNK_BYTES) as i64)
                .bind(chunk)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    async fn seal(&self, blob: &Blob, id: &str) -> Result<()> {
        let sealed = sqlx::query("UPDATE blobs SET state = 'sealed', digest = $1 WHERE id = $2 AND state = 'staging'")
            .bind(blob.digest.as_str())
            .bind(id)
            .execute(&self.pool)
            .await;
        match sealed.map_err(Error::from) {
            Ok(sealed) if sealed.rows_affected() == 1 => Ok(()),
            Ok(_) => Err(Error::BlobGone(blob.digest.clone())),
            // Another upload of the same bytes finished first, and its copy serves both.
            Err(error) if error.is_unique_violation() => {
                sqlx::query("UPDATE blobs SET state = 'dropped' WHERE id = $1").bind(id).execute(&self.pool).await?;
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    pub fn read_blob(&self, blob: &Blob) -> BlobReader {
        BlobReader { store: self.clone(), blob: blob.clone(), position: 0, digester: Digester::default() }
    }
}

/// Reads a blob in order, holding no connection between chunks.
pub struct BlobReader {
    store: Store,
    blob: Blob,
    position: u64,
    digester: Digester,
}

impl BlobReader {
    /// The last chunk is given only if the whole blob matches its digest, so a damaged blob never reads as complete.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        if self.position >= self.blob.size_bytes {
            return Ok(None);
        }
        let select = sqlx::query_scalar::<_, Option<Vec<u8>>>(
            "SELECT c.data FROM blobs b LEFT JOIN blob_chunks c ON c.blob_id = b.id AND c.start_byte = $1
             WHERE b.digest = $2",
        );
        let select = select.bind(self.position as i64).bind(self.blob.digest.as_str());
        let row = self.store.read(async { Ok(select.fetch_optional(&self.store.pool).await?) }).await?;

        let damaged = || Error::BlobDamaged(self.blob.digest.clone());
        let chunk = row.ok_or_else(|| Error::BlobGone(self.blob.digest.clone()))?;
        let chunk = chunk.filter(|chunk| !chunk.is_empty()).ok_or_else(damaged)?;
        self.digester.update(&chunk);
        self.position += chunk.len() as u64;
        if self.position >= self.blob.size_bytes && std::mem::take(&mut self.digester).finish() != self.blob.digest {
            return Err(damaged());
        }
        Ok(Some(chunk.into()))
    }
}
