//! Owns the parts of a running server, and offers what every transport needs: `resolve`, `submit`, `admit` and
//! `deploy`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use millrace_store::{Duplicates, Store};

use crate::admitted::Admitted;
use crate::catalog::{Catalog, Version, Which};
use crate::cluster::{self, Cluster, SidecarContact};
use crate::deploy::{BackgroundUploads, Deployer, Upload};
use crate::devices::Devices;
use crate::error::Result;
use crate::failover::Failover;
use crate::feed::Feed;
use crate::inference::{Answer, Dispatcher, Inference};
use crate::keys::{Caller, Keys};
use crate::loading::Loader;
use crate::memory::{InputAdmission, Ledger};
use crate::metrics::Metrics;
use crate::readiness::Readiness;
use crate::rollout::Rollout;
use crate::runner::Runner;
use crate::scheduler::Scheduler;
use crate::sequences::Sequences;
use crate::sharing::Sharing;
use crate::sweep::sweep;
use crate::trace::Span;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub threads: usize,
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub request_bytes: u64,
    pub program_bytes: u64,
    pub request_timeout: Duration,
}

pub struct Engine {
    pub limits: Limits,
    pub store: Store,
    pub metrics: Arc<Metrics>,
    pub devices: Devices,
    pub ledger: Arc<Ledger>,
    pub admission: Arc<InputAdmission>,
    pub loader: Arc<Loader>,
    pub feed: Arc<Feed>,
    pub keys: Keys,
    pub catalog: Arc<Catalog>,
    pub cluster: Arc<Cluster>,
    pub deployer: Arc<Deployer>,
    pub uploads: BackgroundUploads,
    pub readiness: Arc<Readiness>,
    pub(crate) rollout: Arc<Rollout>,
    pub(crate) build: &'static str,
    dispatcher: Arc<Dispatcher>,
}

impl Engine {
    /// Reads the catalog, and loads nothing yet.
    ///
    /// `build` must differ between any two builds that could compile a program differently.
    pub async fn start(
        store: Store,
        devices: Devices,
        cache_folder: &Path,
        limits: Limits,
        build: &'static str,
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
            build,
            cache_folder,
            limits.cache_bytes,
        )
        .with_context(|| format!("cannot use the cache folder {}", cache_folder.display()))?;
        let loader = Arc::new(loader);
        let feed = Feed::new(store.clone(), metrics.clone());
        let keys = Keys::new(store.clone(), feed.clone());
        let catalog = Catalog::new(feed.clone(), store.clone(), ledger.clone(), metrics.clone());
        feed.sync().await?;

        let (admission, scheduler) =
            (InputAdmission::new(ledger.clone(), cache_folder), Scheduler::new(&devices, &ledger));
        let sequences = Arc::new(Sequences::default());
        tokio::spawn(sweep(Arc::downgrade(&sequences), scheduler.clone(), ledger.clone()));
        let runner = Arc::new(Runner { scheduler, loader: loader.clone() });
        let parts = cluster::Parts {
            store: store.clone(),
            feed: feed.clone(),
            ledger: ledger.clone(),
            loader: loader.clone(),
            catalog: catalog.clone(),
            runner: runner.clone(),
        };
        let cluster = Cluster::new(parts, &devices, build, sidecar);
        let rollout = Arc::new(Rollout { catalog: catalog.clone(), cluster: cluster.clone() });
        let readiness = Readiness::new(devices.clone(), catalog.clone(), cluster.clone(), rollout.clone());
        let deployer = Arc::new(Deployer {
            store: store.clone(),
            ledger: ledger.clone(),
            loader: loader.clone(),
            feed: feed.clone(),
            catalog: catalog.clone(),
            cluster: cluster.clone(),
            rollout: rollout.clone(),
        });
        let dispatcher = Arc::new(Dispatcher {
            failover: Failover { feed: feed.clone(), catalog: catalog.clone(), cluster: cluster.clone() },
            ledger: ledger.clone(),
            loader: loader.clone(),
            sequences,
            runner,
            cluster: cluster.clone(),
            generators: Sharing::new(ledger.whole_limit()),
            request_timeout: limits.request_timeout,
        });
        Ok(Arc::new(Self {
            limits,
            uploads: BackgroundUploads::new(store.clone()),
            store,
            metrics,
            devices,
            ledger,
            admission,
            loader,
            feed,
            keys,
            catalog,
            cluster,
            deployer,
            readiness,
            rollout,
            build,
            dispatcher,
        }))
    }

    /// The version that is to run a request, if the caller may use the model: the one named, or one drawn by the
    /// traffic shares.
    pub async fn resolve(&self, caller: &Caller, model: &str, which: Option<Which>) -> Result<Arc<Version>> {
        caller.check_model(model)?;
        self.catalog.running(model, which).await.inspect(|version| Span::current().describe(|| version.attributes()))
    }

    /// Runs a request, and gives what `encode` makes of the answer. Dropping the future takes the request off its
    /// queue, or stops its run.
    ///
    /// A sequence stays on its version, which then replaces `version`. Its state moves on only if `encode` succeeds.
    pub async fn submit<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        version: &mut Arc<Version>,
        inference: Inference,
        encode: impl FnOnce(Answer) -> F,
    ) -> Result<T> {
        self.dispatcher.submit(caller, version, inference, encode).await
    }

    /// Gives a request of text its place in the queue and its deadline, within which `work` runs the model as often as
    /// it needs. If another version takes the request over, that replaces `version`, and `work` is begun again.
    pub async fn admit<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        version: &mut Arc<Version>,
        which: Option<Which>,
        work: impl Fn(Admitted) -> F,
    ) -> Result<T> {
        self.dispatcher.admit(&caller.quota, version, which, work).await
    }

    /// Compiles and loads first, so that a refused upload stores nothing. Also says whether the version is new.
    ///
    /// The caller must be allowed each model that the program calls.
    pub async fn deploy(
        &self,
        caller: &Caller,
        model: String,
        upload: Upload,
        duplicates: Duplicates,
    ) -> Result<(Arc<Version>, bool)> {
        self.deployer.deploy(caller, model, upload, duplicates).await
    }

    /// Stores a version's program and settings as its model's next version, if that would move a pin.
    pub async fn repin(&self, caller: &Caller, version: &Version) -> Result<Option<Arc<Version>>> {
        self.deployer.repin(caller, version).await
    }
}
