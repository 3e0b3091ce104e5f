//! The files of a version that the server reads, and not the program: labels, and the values that states start from.

use bytes::Bytes;
use millrace_store::{Blob, Content, Store};

use crate::error::{Error, Result};
use crate::loading::LocalBlobs;

/// A version's files. Those that are not at hand are in the store.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub store: &'a Store,
    pub content: &'a Content,
    pub at_hand: &'a LocalBlobs,
}

impl Files<'_> {
    pub fn blob(&self, name: &str) -> Result<&Blob> {
        self.content.files.get(name).ok_or_else(|| Error::invalid(format!("the version has no file {name:?}")))
    }

    /// The caller bounds the size.
    pub async fn read(&self, blob: &Blob) -> Result<Bytes> {
        if let Some(bytes) = self.at_hand.get(&blob.digest) {
            return Ok(bytes.clone());
        }
        let (mut reader, mut bytes) = (self.store.read_blob(blob), Vec::with_capacity(blob.size_bytes as usize));
        while let Some(chunk) = reader.next_chunk().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes.into())
    }
}
