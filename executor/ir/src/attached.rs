//! Files of a version that a node carries with it, such as a tokeniser's.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Error, Result, heap};

/// Clones share the bytes, and what has been parsed from them.
#[derive(Clone, Serialize, Deserialize)]
pub struct AttachedFiles(Arc<Shared>);

#[derive(Serialize, Deserialize)]
struct Shared {
    digest: [u8; 32],
    #[serde(deserialize_with = "deserialize_files")]
    files: BTreeMap<String, Bytes>,
    #[serde(skip)]
    parsed: OnceLock<Result<Arc<dyn Any + Send + Sync>>>,
}

impl AttachedFiles {
    pub fn new(files: BTreeMap<String, Bytes>) -> Self {
        let mut hasher = blake3::Hasher::new();
        for field in files.iter().flat_map(|(name, file)| [name.as_bytes(), file]) {
            hasher.update(&(field.len() as u64).to_le_bytes());
            heap::mapped_parts(field).for_each(|part| _ = hasher.update(part));
        }
        Self(Arc::new(Shared { digest: hasher.finalize().into(), files, parsed: OnceLock::new() }))
    }

    /// Of the names and the bytes.
    pub fn digest(&self) -> &[u8; 32] {
        &self.0.digest
    }

    pub fn size_bytes(&self) -> usize {
        self.0.files.values().map(Bytes::len).sum()
    }

    /// What `parse` made of the files when it was first asked for. That lives as long as the program or the plan, so
    /// it is charged and evicted with them.
    pub fn parsed<T: Any + Send + Sync>(
        &self,
        parse: impl FnOnce(&BTreeMap<String, Bytes>) -> Result<T>,
    ) -> Result<Arc<T>> {
        let parsed = self.0.parsed.get_or_init(|| Ok(Arc::new(parse(&self.0.files)?))).clone()?;
        parsed.downcast().map_err(|_| Error::internal("two kinds of operator read the same files"))
    }
}

impl fmt::Debug for AttachedFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.files.keys()).finish()
    }
}

/// Each file is reserved before it is copied out of the plan.
fn deserialize_files<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Bytes>, D::Error> {
    let files = BTreeMap::<String, &[u8]>::deserialize(from)?;
    Ok(files.into_iter().map(|(name, file)| (name, heap::copied(file).into())).collect())
}
