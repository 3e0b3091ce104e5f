//! Keeps the checks' compiled kernels for the next GPU, and for the next start.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::path::Path;

use millrace_cuda::driver::CubinCache;

/// A folder that fails costs only a compilation, and a torn file fails its checksum.
pub struct KeptCubins<'a> {
    folder: Option<&'a Path>,
    used: RefCell<HashMap<String, Vec<u8>>>,
}

impl<'a> KeptCubins<'a> {
    pub fn new(folder: Option<&'a Path>) -> Self {
        Self { folder, used: RefCell::default() }
    }

    /// Those of other builds, libraries and GPUs.
    pub fn delete_unused(&self) {
        for file in self.folder.into_iter().flat_map(fs::read_dir).flatten().flatten() {
            if !file.file_name().to_str().is_some_and(|key| self.used.borrow().contains_key(key)) {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

impl CubinCache for KeptCubins<'_> {
    fn get(&self, key: &str) -> Option<Vec<u8>> {
        let known = self.used.borrow().get(key).cloned();
        let bytes = known.or_else(|| fs::read(self.folder?.join(key)).ok())?;
        self.used.borrow_mut().insert(key.into(), bytes.clone());
        Some(bytes)
    }

    fn put(&self, key: &str, bytes: Vec<u8>) {
        if let Some(folder) = self.folder
            && let Err(error) = fs::create_dir_all(folder).and_then(|()| fs::write(folder.join(key), &bytes))
        {
            tracing::warn!(%error, "the kernels that check a GPU will be compiled at every start");
        }
        self.used.borrow_mut().insert(key.into(), bytes);
    }
}
