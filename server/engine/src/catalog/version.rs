//! A stored version, as this server holds it.

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use millrace_checkpoints::Task;
use millrace_ir::Plan;
use millrace_store::{Content, Pin, Store, VersionRecord};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};

use super::assets::{AssetReader, Assets, KeptAssets, Sources};
use super::{Callees, Files, InitialValues, Labels, Settings, Signature};
use crate::error::{Code, Error, Result};
use crate::loading::{Loaded, Loader, LocalBlobs, Recipe};
use crate::memory::{Evictable, Ledger};
use crate::metrics::{Metrics, VersionMetrics};
use crate::scheduler::{QueueSettings, QueueSlot, VersionQueue};
use crate::trace::{KeyValue, Span};

const FIRST_REFUSAL: Duration = Duration::from_secs(2);
const LONGEST_REFUSAL: Duration = Duration::from_secs(60 * 60);

/// What all the versions of a server use.
pub(crate) struct Shared {
    pub store: Store,
    pub ledger: Arc<Ledger>,
    pub metrics: Arc<Metrics>,
    pub assets: AssetReader,
    /// Told when something that is stored or cached may have lost its last use.
    pub garbage: watch::Sender<()>,
}

/// One rank's load.
#[derive(Default)]
struct Rank {
    loaded: OnceLock<Arc<Loaded>>,
    /// The plan that generates, which is loaded with the other.
    steps: OnceLock<Arc<Loaded>>,
    refusal: Mutex<Option<Refusal>>,
}

/// A failure that is likely to recur. It stands in for the load for a time, which doubles with each try.
struct Refusal {
    error: Error,
    at: Instant,
    lasts: Duration,
}

pub struct Version {
    pub model: String,
    pub number: u64,
    pub content: Content,
    pub settings: Settings,
    pub signature: Signature,
    /// As [`Settings::has_batch_axis`].
    pub has_batch_axis: bool,
    pub created_at: SystemTime,
    pub metrics: VersionMetrics,
    pub queue: Arc<VersionQueue>,
    callees: Callees,
    shared: Arc<Shared>,
    /// Holds a failure only if reading again could not help.
    labels: OnceCell<Result<Labels>>,
    initial_state: OnceCell<InitialValues>,
    assets: Arc<KeptAssets>,
    is_unloaded: AtomicBool,
    is_deleted: AtomicBool,
    is_left_out: AtomicBool,
    is_stalled: AtomicBool,
    ranks: Vec<Rank>,
    /// Whatever the generator keeps for this version.
    pub(crate) generator: Mutex<Option<Box<dyn Any + Send + Sync>>>,
}

impl Version {
    /// Fails on a record that a newer release wrote with features that this one lacks.
    pub(super) fn describe(record: &VersionRecord) -> Result<(Settings, Signature)> {
        let signature = serde_json::from_str(&record.signature).map_err(|error| Error::invalid(error.to_string()))?;
        Ok((Settings::from_stored(&record.settings)?, signature))
    }

    pub(super) fn new(model: &str, record: VersionRecord, callees: Callees, shared: &Arc<Shared>) -> Result<Self> {
        let (settings, signature) = Self::describe(&record)?;
        let metrics = shared.metrics.for_version(model, record.version);
        let queue_settings = QueueSettings {
            precision: settings.precision,
            max_batch: settings.max_batch_requests as usize,
            max_waiting: settings.max_queue as usize,
        };
        Ok(Self {
            queue: VersionQueue::new(model, queue_settings, metrics.queue_duration.clone(), metrics.batch_size.clone()),
            ranks: (0..settings.ranks).map(|_| Rank::default()).collect(),
            callees,
            shared: shared.clone(),
            has_batch_axis: settings.has_batch_axis(&signature),
            settings,
            signature,
            model: model.into(),
            number: record.version,
            content: record.content,
            created_at: record.created_at,
            metrics,
            labels: OnceCell::new(),
            initial_state: OnceCell::new(),
            assets: Arc::default(),
            generator: Mutex::default(),
            is_unloaded: AtomicBool::new(false),
            is_deleted: AtomicBool::new(false),
            is_left_out: AtomicBool::new(false),
            is_stalled: AtomicBool::new(false),
        })
    }

    /// None while it has yet to be loaded.
    pub fn loaded(&self) -> Option<&Arc<Loaded>> {
        self.ranks[0].loaded.get()
    }

    /// Rank 0's plan that generates, once the version is loaded.
    pub fn steps(&self) -> Option<&Arc<Loaded>> {
        self.ranks[0].steps.get()
    }

    /// As [`Self::load`], but gives the plan that generates if there is one. That is the one which is kept ready.
    pub async fn load_main(self: &Arc<Self>, loader: &Arc<Loader>) -> Result<Arc<Loaded>> {
        self.load_main_of_rank(loader, 0).await
    }

    pub async fn load_main_of_rank(self: &Arc<Self>, loader: &Arc<Loader>, rank: usize) -> Result<Arc<Loaded>> {
        let loaded = self.load_rank(loader, rank).await?;
        Ok(self.ranks[rank].steps.get().cloned().unwrap_or(loaded))
    }

    /// Why this server cannot run it, if its last load failed for a reason that is likely to last.
    pub fn refusal(&self) -> Option<Error> {
        self.ranks[0].refusal.lock().as_ref().filter(|_| self.loaded().is_none()).map(|it| it.error.clone())
    }

    /// Lets the next load be tried at once.
    pub(crate) fn forget_refusals(&self) {
        self.ranks.iter().for_each(|rank| *rank.refusal.lock() = None);
    }

    /// Of every plan that this server has loaded.
    pub fn loads(&self) -> impl Iterator<Item = &Arc<Loaded>> {
        self.ranks.iter().flat_map(|rank| rank.loaded.get().into_iter().chain(rank.steps.get()))
    }

    /// Whether a request would run with no load first.
    pub fn is_resident(&self) -> bool {
        self.steps().or(self.loaded()).is_some_and(|loaded| loaded.is_resident())
    }

    /// Whether it is loaded with its labels, and so can do without the store.
    pub(crate) fn is_whole(&self) -> bool {
        self.loaded().is_some() && self.labels.initialized()
    }

    /// Frees its weights, once no run holds them, and refuses requests until [`Self::resume`].
    pub fn unload(&self) {
        self.is_unloaded.store(true, Relaxed);
        self.loads().for_each(|loaded| loaded.release());
        self.assets.evict();
        self.generator.lock().take();
    }

    pub fn is_unloaded(&self) -> bool {
        self.is_unloaded.load(Relaxed)
    }

    /// Whether it has left the store. Only the requests that it has already taken still hold it.
    pub fn is_deleted(&self) -> bool {
        self.is_deleted.load(Relaxed)
    }

    /// Whether the last try to move traffic to it failed.
    pub(crate) fn is_stalled(&self) -> bool {
        self.is_stalled.load(Relaxed)
    }

    pub(crate) fn set_stalled(&self, is_stalled: bool) {
        self.is_stalled.store(is_stalled, Relaxed);
    }

    pub(super) fn mark_deleted(&self) {
        self.is_deleted.store(true, Relaxed);
    }

    /// Whether the repository that this server was started with no longer has it, or its policy passes it over.
    pub fn is_left_out(&self) -> bool {
        self.is_left_out.load(Relaxed)
    }

    pub fn leave_out(&self) {
        self.is_left_out.store(true, Relaxed);
    }

    /// Of rank 0.
    pub fn recipe(&self) -> Recipe {
        self.settings.recipe(&self.content, self.callees.clone())
    }

    /// The versions that it calls, and those that they call in turn.
    pub fn reached(&self) -> Vec<&Pin> {
        crate::loading::reached(&self.callees).into_iter().map(|callee| &callee.pin).collect()
    }

    /// The versions that its program calls.
    pub fn calls(&self) -> BTreeSet<Pin> {
        self.callees.iter().map(|callee| callee.pin.clone()).collect()
    }

    pub(super) fn has_callees(&self, callees: &Callees) -> bool {
        self.callees.iter().map(|it| &it.digest).eq(callees.iter().map(|it| &it.digest))
    }

    pub(super) fn resume(&self) {
        self.is_unloaded.store(false, Relaxed);
    }

    pub fn check_not_unloaded(&self) -> Result<()> {
        if self.is_unloaded() {
            let route = format!("POST /v2/repository/models/{}/load", self.model);
            return Err(Code::Unavailable
                .error(format!("{self} is unloaded on this server; `millrace load` or {route} loads it")));
        }
        Ok(())
    }

    /// Refuses a request when `max_queue` are waiting.
    pub(crate) fn join_queue(&self) -> Result<QueueSlot> {
        self.queue.join().ok_or_else(|| {
            Code::Overloaded.error(format!(
                "{self} already has {} requests waiting, which is its max_queue; try again shortly",
                self.settings.max_queue
            ))
        })
    }

    /// Those that the load could not read are read now.
    pub async fn labels(&self) -> Result<&Labels> {
        let read = async || {
            let files = Files { store: &self.shared.store, content: &self.content, at_hand: &LocalBlobs::new() };
            match Labels::read(&self.settings, files, &self.shared.ledger).await {
                Err(error) if error.code != Code::InvalidRequest => Err(error),
                lasting => Ok(lasting),
            }
        };
        self.labels.get_or_try_init(|| Box::pin(read())).await?.as_ref().map_err(Error::clone)
    }

    /// They are read again if they have been evicted.
    pub(crate) async fn assets(&self, plan: &Arc<Plan>) -> Result<Arc<Assets>> {
        if let Some(assets) = self.assets.get() {
            return Ok(assets);
        }
        let (content, settings) = (self.content.clone(), self.settings.clone());
        let sources = Sources { content, at_hand: LocalBlobs::new(), settings, plan: plan.clone() };
        let assets = Box::pin(self.shared.assets.read(sources)).await.map_err(|error| error.within(self))?;
        self.assets.keep(assets.clone());
        self.shared.ledger.may_evict(Arc::downgrade(&self.assets) as _);
        Ok(assets)
    }

    pub(crate) async fn initial_state(&self, plan: &Plan) -> Result<&InitialValues> {
        let files = Files { store: &self.shared.store, content: &self.content, at_hand: &LocalBlobs::new() };
        let read = || Box::pin(InitialValues::read(&self.settings.state, plan, files, &self.shared.ledger));
        self.initial_state.get_or_try_init(read).await
    }

    /// Counts an inference request, under its HTTP status whatever the transport.
    pub fn answered(&self, status: u16, took: Duration) {
        self.metrics.answered(status, took);
        self.queue.counters.answered(status == 200, took);
    }

    /// Counts a run that has just ended, in the version's statistics and in the request's trace.
    pub fn computed(&self, span: &Span, rows: usize, queued: Duration, ran: Duration) {
        self.queue.counters.computed(rows, queued, ran);
        span.record_run([queued, ran], || self.attributes());
    }

    pub fn attributes(&self) -> [KeyValue; 2] {
        [KeyValue::new("millrace.model", self.model.clone()), KeyValue::new("millrace.version", self.number as i64)]
    }

    /// Rank 0's plan, by which every node checks requests.
    pub async fn load(self: &Arc<Self>, loader: &Arc<Loader>) -> Result<Arc<Loaded>> {
        self.load_rank(loader, 0).await
    }

    pub async fn load_rank(self: &Arc<Self>, loader: &Arc<Loader>, rank: usize) -> Result<Arc<Loaded>> {
        let Rank { loaded, refusal, .. } = &self.ranks[rank];
        if let Some(loaded) = loaded.get() {
            return Ok(loaded.clone());
        }
        if let Some(refusal) = refusal.lock().as_ref().filter(|it| it.at.elapsed() < it.lasts) {
            return Err(refusal.error.clone());
        }
        // A task of its own, so that a load which outlasts its caller's patience still serves the next.
        let (version, loader) = (self.clone(), loader.clone());
        tokio::spawn(async move {
            let loaded = version.load_with_files(&loader, rank).await.map_err(|error| version.refuse(rank, error))?;
            Ok(version.ranks[rank].loaded.get_or_init(|| loaded).clone())
        })
        .await?
    }

    async fn load_with_files(&self, loader: &Arc<Loader>, rank: usize) -> Result<Arc<Loaded>> {
        let mut recipe = self.recipe();
        recipe.options.rank = rank as u32;
        recipe.defers_weights = self.signature.task.is_some_and(Task::has_steps);
        let loaded = loader.load(recipe.clone(), LocalBlobs::new()).await?;
        if recipe.defers_weights {
            let steps = loader.load(recipe.for_steps(), LocalBlobs::new()).await?;
            self.ranks[rank].steps.get_or_init(|| steps);
        }
        if rank == 0 {
            self.initial_state(&loaded.plan).await?;
            // A server with too little memory for the tokeniser still takes tensors.
            if self.signature.task.is_some()
                && let Err(error) = self.assets(&loaded.plan).await
                && error.code != Code::TooLarge
            {
                return Err(error);
            }
            // Only classification needs them.
            if let Err(error) = self.labels().await {
                tracing::warn!(model = self.model, version = self.number, error = error.message, "no labels");
            }
        }
        Ok(loaded)
    }

    fn refuse(&self, rank: usize, error: Error) -> Error {
        if matches!(error.code, Code::Unavailable | Code::Overloaded | Code::NotFound | Code::DeadlineExceeded) {
            return error.within(format_args!("cannot load {self}"));
        }
        // Another build or a larger server accepted it, so the fault is not this client's.
        let error = Code::Unavailable.error(format!("this server cannot run {self}: {error}"));
        let mut refusal = self.ranks[rank].refusal.lock();
        // All who waited for one load come here, and count as one try.
        if refusal.as_ref().is_none_or(|last| last.at.elapsed() >= last.lasts) {
            let lasts = refusal.as_ref().map_or(FIRST_REFUSAL, |last| LONGEST_REFUSAL.min(2 * last.lasts));
            *refusal = Some(Refusal { error: error.clone(), at: Instant::now(), lasts });
        }
        error
    }
}

impl Drop for Version {
    /// A load that was under way at the deletion may have cached files since.
    fn drop(&mut self) {
        if self.is_deleted() {
            self.shared.garbage.send_replace(());
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "model {:?} version {}", self.model, self.number)
    }
}
