//! Keeps compiled GPU kernels in the store beside their plan, so that they are shared and collected as it is.

use millrace_cuda::driver::CubinCache;
use millrace_store::{Digest, Store, StoredPlan};
use tokio::runtime::Handle;

/// For a thread that may block. A store that fails costs only a compilation.
pub struct StoredCubins<'a> {
    pub store: &'a Store,
    pub runtime: &'a Handle,
    pub content: Digest,
    pub build: &'a str,
}

impl StoredCubins<'_> {
    fn key(&self, cubin: &str) -> String {
        format!("cubin-{}-{cubin}", self.content)
    }
}

impl CubinCache for StoredCubins<'_> {
    fn get(&self, key: &str) -> Option<Vec<u8>> {
        let found = self.runtime.block_on(self.store.plan(&self.key(key)));
        found.inspect_err(|error| tracing::warn!(%error, "could not look for compiled kernels")).ok()?
    }

    fn put(&self, key: &str, data: Vec<u8>) {
        let row =
            StoredPlan { key: self.key(key), content: self.content.clone(), compiler_build: self.build.into(), data };
        if let Err(error) = self.runtime.block_on(self.store.put_plan(&row)) {
            tracing::warn!(%error, "could not store compiled kernels");
        }
    }
}
