//! Takes an upload's bytes to disk as they arrive, so that its size costs no memory.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use millrace_store::{Blob, Digester};
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};
use crate::host;

/// Each upload holds this much on no ledger, even while it stalls.
const WRITE_BYTES: usize = 128 << 10;

/// The file has no name, so it vanishes however the process ends.
pub struct Spool {
    file: File,
    digester: Digester,
    pending: Vec<u8>,
}

impl Spool {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(Error::disk)?;
        Ok(Self { file, digester: Digester::default(), pending: Vec::new() })
    }

    pub async fn append(mut self, chunk: &[u8]) -> Result<Self> {
        self.pending.extend_from_slice(chunk);
        if self.pending.len() < WRITE_BYTES {
            return Ok(self);
        }
        spawn_blocking(move || self.flush().map(|()| self)).await?.map_err(Error::disk)
    }

    pub async fn finish(mut self) -> Result<(Blob, Bytes)> {
        let finish = move || {
            self.flush()?;
            let bytes = host::map_file(&self.file)?;
            Ok((Blob { digest: self.digester.finish(), size_bytes: bytes.len() as u64 }, bytes))
        };
        spawn_blocking(finish).await?.map_err(Error::disk)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.digester.update(&self.pending);
        self.file.write_all(&self.pending)?;
        self.pending.clear();
        Ok(())
    }
}
