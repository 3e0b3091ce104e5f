//! The parts of a running server, which every transport shares.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Context;
use millrace_store::Store;

use crate::cache::{Loaded, Loader};
use crate::cluster::{Cluster, SidecarContact};
use crate::devices::Devices;
use crate::keys::Keyring;
use crate::memory::{self, Doorway, Ledger};
use crate::metrics::Metrics;
use crate::models::Catalog;
use crate::scheduler::Device;
use crate::sequences::Sequences;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub threads: usize,
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub request_bytes: u64,
    pub program_bytes: u64,
    pub request_timeout: Duration,
}

pub struct Service {
    pub limits: Limits,
    pub store: Store,
    pub metrics: Arc<Metrics>,
    pub loader: Arc<Loader>,
    pub keys: Arc<Keyring>,
    pub catalog: Catalog,
    pub devices: Devices,
    pub cpu: Arc<Device>,
    /// The queue and lanes of all the GPUs. What their runs hold on the host counts in the CPU's ledger.
    pub gpus: Option<Arc<Device>>,
    pub doorway: Arc<Doorway>,
    pub sequences: Sequences,
    pub cluster: Cluster,
    /// Until the models that were named at the start can answer.
    pub is_starting: AtomicBool,
}

impl Service {
    /// Reads the catalog, and loads nothing yet.
    pub async fn start(
        store: Store,
        devices: Devices,
        cache_folder: &Path,
        limits: Limits,
        sidecar: Option<SidecarContact>,
    ) -> anyhow::Result<Arc<Self>> {
        let metrics = Arc::new(Metrics::new());
        let resident_bytes = metrics.resident_bytes.clone();
        let ledger =
            Ledger::new(limits.memory_bytes as usize, "--memory-limit", limits.request_timeout, resident_bytes);
        let loader = Loader::new(
            store.clone(),
            metrics.clone(),
            devices.clone(),
            ledger.clone(),
            cache_folder,
            limits.cache_bytes,
        )
        .with_context(|| format!("cannot use the cache folder {}", cache_folder.display()))?;
        let loader = Arc::new(loader);
        let keys = Arc::new(Keyring::default());
        let catalog = Catalog::new(store.clone(), metrics.clone(), keys.clone());
        catalog.sync().await?;
        let cpu = Device::new(devices.cpu.clone(), ledger.clone());
        let gpus = devices.pool().map(|pool| Device::new(pool.clone(), ledger.clone()));
        let (doorway, sequences) = (Doorway::new(ledger), Sequences::default());
        let cluster = Cluster::new(&devices, sidecar);
        let service = Arc::new(Self {
            limits,
            store,
            metrics,
            loader,
            keys,
            catalog,
            devices,
            cpu,
            gpus,
            doorway,
            sequences,
            cluster,
            is_starting: AtomicBool::new(false),
        });
        tokio::spawn(memory::sweep(Arc::downgrade(&service)));
        Ok(service)
    }

    /// Whose queue a plan's requests join.
    pub fn device_of(&self, loaded: &Loaded) -> &Arc<Device> {
        self.gpus.as_ref().filter(|_| loaded.on_gpus.is_some()).unwrap_or(&self.cpu)
    }
}
