//! Owns the loader: from stored content to a model that can run, doing as little as the caches allow.
//!
//! A plan comes from memory, else a local file if it has been evicted, else the store, else the compiler. Packed weights
//! come from memory, else a local file, else the program. When both are cached the program is never read.

mod account;
mod callee;
mod calls;
mod files;
mod load;
mod loaded;
mod mapping;
mod owners;
mod single_flight;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use millrace_checkpoints::Choices;
use millrace_compiler::Options;
use millrace_formats::Call;
use millrace_ir::{Plan, Target};
use millrace_store::{Content, Digest, Digester, Store, StoredPlan};
use tokio::sync::Semaphore;

pub use self::callee::Callee;
pub(crate) use self::callee::reached;
use self::files::FileCache;
use self::load::Load;
pub use self::loaded::Loaded;
use self::loaded::Resident;
use self::owners::{Claim, Owners};
pub(crate) use self::single_flight::SingleFlight;
use crate::devices::{Devices, Runnable};
use crate::error::Result;
use crate::memory::{Charge, Ledger};
use crate::metrics::Metrics;

/// Each holds a whole program, so this bounds their memory; two keep a small model from waiting on a large one.
const CONCURRENT_COMPILATIONS: usize = 2;

/// Bytes that are at hand, and need not be fetched from the store.
pub type LocalBlobs = std::collections::HashMap<Digest, Bytes>;

/// All that decides a plan, apart from this server's target and build.
#[derive(Clone)]
pub struct Recipe {
    pub content: Content,
    pub choices: Choices,
    pub options: Options,
    /// The versions that its calls are pinned to, in the order of their pins.
    pub callees: Vec<Arc<Callee>>,
    /// Whether the weights wait for a request that needs them, as they do if another plan is the one that is used.
    pub defers_weights: bool,
}

impl Recipe {
    /// Of the plan that generates.
    #[must_use]
    pub fn for_steps(&self) -> Self {
        Self {
            options: Options { paged: true, samples: true, ..self.options.clone() },
            defers_weights: false,
            ..self.clone()
        }
    }

    fn key(&self, target: &str, build: &str) -> String {
        self.digest(self.options.rank, [self.options.paged, self.options.samples], &[target, build]).to_string()
    }

    /// Stands for the versions that have this recipe, for any of their plans, targets and builds.
    fn owner(&self) -> String {
        self.digest(0, [false; 2], &[]).as_str().trim_start_matches("sha256:").into()
    }

    fn digest(&self, rank: u32, of_steps: [bool; 2], more: &[&str]) -> Digest {
        let Options {
            order,
            priorities,
            typical_dims,
            cpu_ops,
            state,
            quantize,
            half,
            paged: _,
            samples: _,
            rank: _,
            ranks,
        } = &self.options;
        let options = serde_json::json!([
            order,
            priorities,
            typical_dims,
            cpu_ops,
            state,
            quantize,
            half,
            of_steps,
            rank,
            ranks,
            self.choices
        ]);
        let options = options.to_string();
        let mut digester = Digester::default();
        for field in [self.content.digest().as_str(), &options].iter().chain(more) {
            digester.field(field);
        }
        self.callees.iter().for_each(|callee| digester.field(callee.digest.as_str()));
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
    files: FileCache,
    owners: Owners,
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
            files: FileCache::open(folder, folder_limit)?,
            owners: Owners::new(folder.with_extension("owners")),
            store,
            metrics,
            devices,
            ledger,
            build,
            plans: SingleFlight::default(),
            reloads: SingleFlight::default(),
            compilations: Arc::new(Semaphore::new(CONCURRENT_COMPILATIONS)),
        })
    }

    fn key(&self, recipe: &Recipe) -> String {
        recipe.key(self.devices.target().name(), self.build)
    }

    /// Names the plan in the local cache.
    fn plan_name(&self, recipe: &Recipe) -> String {
        self.key(recipe).trim_start_matches("sha256:").into()
    }

    fn record(&self, recipe: &Recipe, data: Vec<u8>) -> StoredPlan {
        StoredPlan { key: self.key(recipe), content: recipe.content.digest(), compiler_build: self.build.into(), data }
    }

    /// Where programs are held while they are worked on.
    pub fn scratch_folder(&self) -> &Path {
        self.files.folder()
    }

    /// However many ask at once, the work is done once. `upload` holds the content if the store does not have it yet.
    pub async fn load(self: &Arc<Self>, recipe: Recipe, upload: LocalBlobs) -> Result<Arc<Loaded>> {
        let key = self.key(&recipe);
        let loaded = self.plans.get_or_make(key, Load::run(self.clone(), recipe, upload, |load| load.first())).await?;
        self.ledger.may_evict(Arc::downgrade(&loaded) as _);
        Ok(loaded)
    }

    /// What the recipe's program calls. `upload` holds the content if the store does not have it yet.
    pub(crate) async fn calls(self: &Arc<Self>, recipe: Recipe, upload: LocalBlobs) -> Result<BTreeSet<Call>> {
        Load::run(self.clone(), recipe, upload, |load| load.calls()).await
    }

    /// The model, loaded again if it has been evicted.
    pub async fn reload(self: &Arc<Self>, loaded: &Arc<Loaded>) -> Result<Arc<Runnable>> {
        self.reload_from(loaded, LocalBlobs::new()).await
    }

    /// Leaves nothing for the first request to load: on every GPU, or on `only` one.
    pub async fn make_ready(self: &Arc<Self>, loaded: &Arc<Loaded>, only: Option<usize>) -> Result<()> {
        let model = self.reload(loaded).await?;
        if model.on_gpus.is_some() {
            tokio::task::spawn_blocking(move || model.upload_weights(only)).await?;
        }
        Ok(())
    }

    /// `upload` holds the content if the store does not have it yet.
    pub async fn reload_from(self: &Arc<Self>, loaded: &Arc<Loaded>, upload: LocalBlobs) -> Result<Arc<Runnable>> {
        if let Some(model) = loaded.resident() {
            return Ok(model);
        }
        let (loader, loaded) = (self.clone(), loaded.clone());
        // A task of its own, so that a load which outlasts its callers' patience still ends in the right place.
        tokio::spawn(async move {
            let (recipe, on_gpus) = (loaded.recipe.clone(), loaded.on_gpus.clone());
            let model = Load::run(loader.clone(), recipe, upload, move |load| load.again(on_gpus.clone()));
            let model = loader.reloads.get_or_make(loader.key(&loaded.recipe), model).await?;
            *loaded.resident.lock() = Some(Resident::new(model.clone()));
            Ok(model)
        })
        .await?
    }

    /// The store's row for a loaded plan, and the charge for its bytes and for the store's copy of them.
    pub async fn plan_record(
        self: &Arc<Self>,
        loaded: &Arc<Loaded>,
        upload: LocalBlobs,
    ) -> Result<(StoredPlan, Charge)> {
        let held = loaded.clone();
        let encode = move |load: &mut Load<'_>| {
            let data = load.with_whole_plan(&held, Plan::to_bytes)?;
            Ok((load.keep(2 * data.len())?, data))
        };
        let (memory, data) = Load::run(self.clone(), loaded.recipe.clone(), upload, encode).await?;
        Ok((self.record(&loaded.recipe, data), memory))
    }

    /// Has `work` describe a whole plan, and gives the description with its memory. A plan for a `target` that this
    /// server does not run is compiled each time.
    pub async fn inspect(
        self: &Arc<Self>,
        loaded: Arc<Loaded>,
        target: Option<&'static (dyn Target + Sync)>,
        work: impl Fn(&Plan) -> Result<Vec<u8>> + Send + 'static,
    ) -> Result<(Vec<u8>, Charge)> {
        let recipe = loaded.recipe.clone();
        let inspect = move |load: &mut Load<'_>| {
            load.take_turn();
            let description = match target {
                Some(target) => work(&load.compile(target)?),
                None => load.with_whole_plan(&loaded, &work)?,
            }?;
            load.keep(description.len()).map(|memory| (description, memory))
        };
        Load::run(self.clone(), recipe, LocalBlobs::new(), inspect).await
    }

    /// While it is held, the recipe's plans and packed weights are kept though no version has them.
    pub fn claim_weights(&self, recipe: &Recipe) -> Claim {
        self.owners.claim(&recipe.owner())
    }

    /// `stored` gives every version's recipe.
    pub fn delete_unused_weights(&self, stored: impl FnOnce() -> Vec<Recipe>) -> io::Result<()> {
        self.owners.delete_unowned(&self.files, || stored().iter().map(Recipe::owner).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashSet};

    use millrace_ir::Order;
    use millrace_store::{Blob, Pin};

    use super::*;

    fn callee(recipe: &Recipe, content: &[u8]) -> Arc<Callee> {
        let (pin, digest) = (Pin { model: "m".into(), version: 1 }, Digest::of(content));
        let (outputs, embeds, reshape_inputs, reshape_outputs) = Default::default();
        Arc::new(Callee {
            pin,
            recipe: recipe.clone(),
            digest,
            depth: 1,
            outputs,
            embeds,
            reshape_inputs,
            reshape_outputs,
        })
    }

    #[test]
    fn everything_that_changes_a_plan_changes_its_key() {
        let changes: [fn(&mut Recipe); _] = [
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
            |recipe| recipe.choices.normalize = Some(true),
            |recipe| recipe.options.quantize = millrace_compiler::Quantize::Int8,
            |recipe| recipe.options.half = Some(millrace_ir::DType::F16),
            |recipe| recipe.options.half = Some(millrace_ir::DType::BF16),
            |recipe| recipe.options.paged = true,
            |recipe| recipe.options.samples = true,
            |recipe| recipe.options.rank = 1,
            |recipe| recipe.options.ranks = 2,
            |recipe| recipe.callees = vec![callee(recipe, b"one")],
            |recipe| recipe.callees = vec![callee(recipe, b"another")],
        ];
        let keys = changes.map(|change| {
            let content = Content { program: Blob::of(b"program"), files: BTreeMap::new() };
            let mut recipe = Recipe {
                content,
                choices: Choices::default(),
                options: Options::default(),
                callees: Vec::new(),
                defers_weights: false,
            };
            change(&mut recipe);
            [("cpu", "a"), ("cuda", "a"), ("cpu", "b")].map(|(target, build)| recipe.key(target, build))
        });
        assert_eq!(keys.as_flattened().iter().collect::<HashSet<_>>().len(), 3 * changes.len());
    }
}
