//! Owns the loader: from stored content to a model that can run, doing as little as the caches allow.
//!
//! A plan comes from memory, else the store, else the compiler. Packed weights come from memory, else a local file,
//! else the program. When both are cached the program is never read.

mod loaded;
mod owners;
mod single_flight;
mod weights;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use millrace_compiler::Options;
use millrace_cuda::driver::Kernels;
use millrace_ir::{Plan, Program, Target};
use millrace_runtime::Prepared;
use millrace_store::{Blob, Content, Digest, Digester, Store, StoredPlan};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

pub use self::loaded::Loaded;
use self::loaded::Resident;
use self::owners::{Claim, Owners};
use self::single_flight::SingleFlight;
use self::weights::WeightCache;
use crate::devices::{Devices, OnGpus, Runnable, StoredCubins};
use crate::error::{Error, Result};
use crate::host;
use crate::memory::{Charge, Ledger};
use crate::metrics::Metrics;

/// Each holds a whole program, so this bounds their memory; two keep a small model from waiting on a large one.
const CONCURRENT_COMPILATIONS: usize = 2;

const WEIGHTS: &str = "the program's weights";

/// Bytes that are at hand, and need not be fetched from the store.
pub type LocalBlobs = std::collections::HashMap<Digest, Bytes>;

/// All that decides a plan, apart from this server's target and build.
#[derive(Clone)]
pub struct Recipe {
    pub content: Content,
    pub options: Options,
}

impl Recipe {
    fn key(&self, target: &str, build: &str) -> String {
        self.digest(self.options.rank, &[target, build]).to_string()
    }

    /// Stands for the versions that have this recipe, on any rank, target and build.
    fn owner(&self) -> String {
        self.digest(0, &[]).as_str().trim_start_matches("sha256:").into()
    }

    fn digest(&self, rank: u32, more: &[&str]) -> Digest {
        let Options { order, priorities, typical_dims, cpu_ops, state, rank: _, ranks } = &self.options;
        let options = serde_json::json!([order, priorities, typical_dims, cpu_ops, state, rank, ranks]).to_string();
        let mut digester = Digester::default();
        for field in [self.content.digest().as_str(), &options].iter().chain(more) {
            digester.field(field);
        }
        digester.finish()
    }
}

pub struct Loader {
    store: Store,
    metrics: Arc<Metrics>,
    devices: Devices,
    ledger: Arc<Ledger>,
    /// Names the build of the compiler and its back ends. A plan from any other is never reused.
    build: &'static str,
    folder: PathBuf,
    weights: WeightCache,
    owners: Owners,
    packed: Notify,
    plans: SingleFlight<Loaded>,
    reloads: SingleFlight<Runnable>,
    compilations: Arc<Semaphore>,
}

impl Loader {
    pub fn new(
        store: Store,
        metrics: Arc<Metrics>,
        devices: Devices,
        ledger: Arc<Ledger>,
        build: &'static str,
        folder: &Path,
        folder_limit: u64,
    ) -> io::Result<Self> {
        Ok(Self {
            weights: WeightCache::open(folder, folder_limit)?,
            owners: Owners::new(folder.with_extension("owners")),
            packed: Notify::new(),
            store,
            metrics,
            devices,
            ledger,
            build,
            folder: folder.into(),
            plans: SingleFlight::default(),
            reloads: SingleFlight::default(),
            compilations: Arc::new(Semaphore::new(CONCURRENT_COMPILATIONS)),
        })
    }

    fn key(&self, recipe: &Recipe) -> String {
        recipe.key(self.devices.target().name(), self.build)
    }

    /// The store's row for a plan that this server has compiled.
    pub fn plan_record(&self, recipe: &Recipe, data: Vec<u8>) -> StoredPlan {
        StoredPlan { key: self.key(recipe), content: recipe.content.digest(), compiler_build: self.build.into(), data }
    }

    fn prepare(&self, plan: Arc<Plan>) -> millrace_ir::Result<(Prepared, Kernels)> {
        let mut kernels = Kernels::default();
        Ok((Prepared::with_device(plan, &self.devices.cpu, Some(&mut kernels))?, kernels))
    }

    /// Where programs are held while they are worked on.
    pub fn scratch_folder(&self) -> &Path {
        &self.folder
    }

    /// However many ask at once, the work is done once. `upload` holds the content if the store does not have it yet.
    pub async fn load(self: &Arc<Self>, recipe: Recipe, upload: LocalBlobs) -> Result<Arc<Loaded>> {
        let (key, load) = (self.key(&recipe), Load::new(self, recipe, upload));
        let loaded = self.plans.get_or_make(key, host::on_large_stack(move || load.run())).await?;
        self.ledger.may_evict(Arc::downgrade(&loaded) as _);
        Ok(loaded)
    }

    /// The model, loaded again if it has been evicted.
    pub async fn reload(self: &Arc<Self>, loaded: &Arc<Loaded>) -> Result<Arc<Runnable>> {
        if let Some(model) = loaded.resident() {
            return Ok(model);
        }
        let (loader, loaded) = (self.clone(), loaded.clone());
        // A task of its own, so that a load which outlasts its callers' patience still ends in the right place.
        tokio::spawn(async move {
            let (mut load, plan) = (Load::new(&loader, loaded.recipe.clone(), LocalBlobs::new()), loaded.plan.clone());
            let on_gpus = loaded.on_gpus.clone();
            let model = host::on_large_stack(move || load.model(load.loader.prepare(plan)?.0, on_gpus));
            let model = loader.reloads.get_or_make(loader.key(&loaded.recipe), model).await?;
            *loaded.resident.lock() = Some(Resident::new(model.clone()));
            Ok(model)
        })
        .await?
    }

    /// A plan to show, for a target that this server does not run. It is compiled each time, and not kept.
    pub async fn plan_for(self: &Arc<Self>, recipe: Recipe, target: &'static (dyn Target + Sync)) -> Result<Plan> {
        let (options, mut load) = (recipe.options.clone(), Load::new(self, recipe, LocalBlobs::new()));
        host::on_large_stack(move || Ok(millrace_compiler::compile(load.program()?, &options, target)?)).await
    }

    /// A permit to do compiler work.
    pub async fn turn(&self) -> OwnedSemaphorePermit {
        self.compilations.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// While it is held, the recipe's packed weights are kept though no version has them.
    pub fn claim_weights(&self, recipe: &Recipe) -> Claim {
        self.owners.claim(&recipe.owner())
    }

    /// `stored` gives every version's recipe.
    pub fn delete_unused_weights(&self, stored: impl FnOnce() -> Vec<Recipe>) -> io::Result<()> {
        self.owners.delete_unowned(&self.weights, || stored().iter().map(Recipe::owner).collect())
    }

    /// Waits until weights have been packed since the last call.
    pub async fn weights_packed(&self) {
        self.packed.notified().await;
    }
}

/// One load, on a thread that may block.
struct Load {
    loader: Arc<Loader>,
    runtime: Handle,
    recipe: Recipe,
    upload: LocalBlobs,
    program: Option<(Program, OwnedSemaphorePermit)>,
    /// What is set aside for compiling and packing.
    memory: Charge,
    plan_bytes: usize,
}

impl Load {
    fn new(loader: &Arc<Loader>, recipe: Recipe, upload: LocalBlobs) -> Self {
        let (loader, memory) = (loader.clone(), loader.ledger.nothing());
        Self { loader, runtime: Handle::current(), recipe, upload, program: None, memory, plan_bytes: 0 }
    }

    fn run(mut self) -> Result<Loaded> {
        let started = Instant::now();
        let stored = self.stored_plan()?;
        let plan = if stored.is_some() { "stored" } else { "compiled" };
        let (prepared, kernels) = match stored {
            Some(prepared) => prepared,
            None => self.compile()?,
        };
        let weights_bytes = prepared.weights_len();
        let on_gpus = self.install(kernels, &prepared)?;
        // Every node needs the first of several ranks' plans, and only the node that is that rank needs its weights.
        let (root, Options { rank, ranks, .. }) = (prepared.plan().clone(), &self.recipe.options);
        let model = (*ranks == 1 || *rank > 0).then(|| self.model(prepared, on_gpus.clone())).transpose()?;
        let program = &self.recipe.content.program.digest;
        tracing::info!(%program, plan, read_program = self.program.is_some(), took = ?started.elapsed(), "loaded");
        Ok(Loaded {
            plan: root,
            weights_bytes,
            on_gpus,
            recipe: self.recipe,
            resident: Mutex::new(model.map(Arc::new).map(Resident::new)),
            evictions: self.loader.metrics.evictions.clone(),
            _plan_memory: self.loader.ledger.fix(self.plan_bytes),
        })
    }

    fn install(&self, kernels: Kernels, prepared: &Prepared) -> Result<Option<Arc<OnGpus>>> {
        let Some(pool) = self.loader.devices.pool().filter(|_| !kernels.is_empty()) else { return Ok(None) };
        let content = self.recipe.content.digest();
        let cubins =
            StoredCubins { store: &self.loader.store, runtime: &self.runtime, content, build: self.loader.build };
        Ok(Some(Arc::new(OnGpus { pool: pool.clone(), program: pool.install(kernels, prepared, &cubins)? })))
    }

    fn model(&mut self, prepared: Prepared, on_gpus: Option<Arc<OnGpus>>) -> Result<Runnable> {
        let weights = self.weights(&prepared)?;
        Ok(Runnable { model: prepared.load(weights)?, on_gpus })
    }

    fn prepare(&mut self, plan: &[u8]) -> millrace_ir::Result<(Prepared, Kernels)> {
        self.plan_bytes = plan.len();
        self.loader.prepare(Arc::new(Plan::from_bytes(plan)?))
    }

    fn stored_plan(&mut self) -> Result<Option<(Prepared, Kernels)>> {
        let key = self.loader.key(&self.recipe);
        let Some(plan) = self.runtime.block_on(self.loader.store.plan(&key))? else { return Ok(None) };
        match self.prepare(&plan) {
            Ok(prepared) => {
                self.loader.metrics.plan_cache_hits.inc();
                Ok(Some(prepared))
            }
            Err(error) => {
                tracing::warn!(error = ?error.message, "compiling again in place of a stored plan");
                Ok(None)
            }
        }
    }

    fn compile(&mut self) -> Result<(Prepared, Kernels)> {
        let (options, target) = (self.recipe.options.clone(), self.loader.devices.target());
        // Going through bytes cuts every tie to the mapped program, and runs exactly what a replica will.
        let plan = millrace_compiler::compile(self.program()?, &options, target)?.to_bytes();
        self.loader.metrics.plan_compilations.inc();
        let prepared = self.prepare(&plan)?;
        // An upload may yet be refused, so its plan is stored only with its version.
        if self.upload.is_empty()
            && let Err(error) =
                self.runtime.block_on(self.loader.store.put_plan(&self.loader.plan_record(&self.recipe, plan)))
        {
            tracing::warn!(%error, "could not store a plan");
        }
        Ok(prepared)
    }

    fn weights(&mut self, prepared: &Prepared) -> Result<Bytes> {
        let (loader, key, len) = (self.loader.clone(), prepared.weights_key(), prepared.weights_len());
        loader.ledger.check_could_fit(len, WEIGHTS)?;
        if len > 0
            && let Err(error) = loader.owners.add(key, &self.recipe.owner())
        {
            tracing::warn!(%error, "these weights will not stay in the cache");
        }
        if let Some(weights) = loader.weights.get(key, len, || self.room_for_weights(len))? {
            return Ok(weights);
        }
        self.program()?;
        let memory = self.room_for_weights(len)?;
        let program = self.program()?;
        let weights = loader.weights.get_or_pack(key, len, memory, |into| {
            Ok(prepared.pack_weights(program, into, &host::unload_mapped_files)?)
        });
        loader.packed.notify_one();
        weights
    }

    fn room_for_weights(&mut self, len: usize) -> Result<Charge> {
        if self.memory.bytes() < len {
            // Holding some while waiting for more, two loads could wait for each other.
            self.memory.shrink_to(0);
            self.memory = self.runtime.block_on(self.loader.ledger.take(len, WEIGHTS))?;
        }
        Ok(self.memory.split(len))
    }

    fn program(&mut self) -> Result<&Program> {
        let held = match self.program.take() {
            Some(held) => held,
            None => {
                let turn = self.runtime.block_on(self.loader.turn());
                // The program and its packed weights. Both are mapped files, so a large one can do with less.
                let size: u64 = self.recipe.content.blobs().map(|blob| blob.size_bytes).sum();
                let bytes = (2 * size as usize).min(self.loader.ledger.limit() / 2);
                self.memory = self.runtime.block_on(self.loader.ledger.take(bytes, "compiling the program"))?;
                let Content { program, files } = &self.recipe.content;
                let files = files.iter().map(|(name, file)| Ok((name.clone(), self.bytes(file)?)));
                (millrace_formats::import(self.bytes(program)?, &files.collect::<Result<BTreeMap<_, _>>>()?)?, turn)
            }
        };
        Ok(&self.program.insert(held).0)
    }

    fn bytes(&self, blob: &Blob) -> Result<Bytes> {
        if let Some(bytes) = self.upload.get(&blob.digest) {
            return Ok(bytes.clone());
        }
        let mut file = tempfile::tempfile_in(&self.loader.folder).map_err(Error::disk)?;
        let mut reader = self.loader.store.read_blob(blob);
        while let Some(chunk) = self.runtime.block_on(reader.next_chunk())? {
            file.write_all(&chunk).map_err(Error::disk)?;
        }
        host::map_file(&file).map_err(Error::disk)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use millrace_ir::Order;

    use super::*;

    #[test]
    fn everything_that_changes_a_plan_changes_its_key() {
        let changes: [fn(&mut Recipe); 12] = [
            |_| {},
            |recipe| recipe.content.program = Blob::of(b"other"),
            |recipe| recipe.content.files = [("w".into(), Blob::of(b"1"))].into(),
            |recipe| recipe.content.files = [("w".into(), Blob::of(b"2"))].into(),
            |recipe| recipe.content.files = [("v".into(), Blob::of(b"2"))].into(),
            |recipe| recipe.options.order = Order::Memory,
            |recipe| recipe.options.priorities = [("n".into(), 1)].into(),
            |recipe| recipe.options.typical_dims = [("n".into(), 1)].into(),
            |recipe| recipe.options.cpu_ops = ["Erf".into()].into(),
            |recipe| recipe.options.state = [("x".into(), "y".into())].into(),
            |recipe| recipe.options.rank = 1,
            |recipe| recipe.options.ranks = 2,
        ];
        let keys = changes.map(|change| {
            let content = Content { program: Blob::of(b"program"), files: BTreeMap::new() };
            let mut recipe = Recipe { content, options: Options::default() };
            change(&mut recipe);
            [("cpu", "a"), ("cuda", "a"), ("cpu", "b")].map(|(target, build)| recipe.key(target, build))
        });
        assert_eq!(keys.as_flattened().iter().collect::<HashSet<_>>().len(), 3 * changes.len());
    }
}
