//! The files of a version that the server reads, and not the program: labels, and the values that states start from.

use bytes::Bytes;
use millrace_ir::Plan;
use millrace_store::{Blob, Content};

use super::Settings;
use crate::cache::LocalBlobs;
use crate::error::{Error, Result};
use crate::sequences::check_state;
use crate::service::Service;

/// A version's files. Those that are not at hand are in the store.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub content: &'a Content,
    pub at_hand: &'a LocalBlobs,
}

impl Files<'_> {
    pub fn blob(&self, name: &str) -> Result<&Blob> {
        self.content.files.get(name).ok_or_else(|| Error::invalid(format!("the version has no file {name:?}")))
    }
}

impl Service {
    /// Refuses now what would otherwise fail a request.
    pub(super) async fn check_settings(&self, settings: &Settings, plan: &Plan, files: Files<'_>) -> Result<()> {
        check_state(&settings.state, plan)?;
        self.read_initial_state(&settings.state, plan, files).await?;
        self.read_labels(settings, files).await.map(drop)
    }

    /// The caller bounds the size.
    pub async fn read_file(&self, files: Files<'_>, blob: &Blob) -> Result<Bytes> {
        if let Some(bytes) = files.at_hand.get(&blob.digest) {
            return Ok(bytes.clone());
        }
        let (mut reader, mut bytes) = (self.store.read_blob(blob), Vec::with_capacity(blob.size_bytes as usize));
        while let Some(chunk) = reader.next_chunk().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes.into())
    }
}
