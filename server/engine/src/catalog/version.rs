//! A stored version, as this server holds it.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use millrace_store::{Content, Store, VersionRecord};
use tokio::sync::OnceCell;

use super::{Files, InitialValues, Labels, Settings, Signature};
use crate::error::{Code, Error, Result};
use crate::loading::{Loaded, Loader, LocalBlobs, Recipe};
use crate::metrics::{Metrics, VersionMetrics};
use crate::scheduler::{QueueSettings, QueueSlot, VersionQueue};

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
    /// Read once a request needs them.
    labels: OnceCell<Labels>,
    pub(crate) initial_state: OnceCell<InitialValues>,
    is_unloaded: AtomicBool,
    is_deleted: AtomicBool,
    is_left_out: AtomicBool,
    /// By rank. Each holds a failure only if trying again could not help.
    loaded: Vec<OnceLock<Result<Arc<Loaded>>>>,
}

impl Version {
    /// Fails on a record that a newer release wrote with features that this one lacks.
    pub fn new(model: &str, record: VersionRecord, metrics: &Metrics) -> Result<Self> {
        let settings = Settings::parse(record.settings.as_bytes())?;
        let metrics = metrics.for_version(model, record.version);
        let signature: Signature =
            serde_json::from_str(&record.signature).map_err(|error| Error::invalid(error.to_string()))?;
        let queue_settings = QueueSettings {
            precision: settings.precision,
            max_batch: settings.max_batch_requests as usize,
            max_waiting: settings.max_queue as usize,
        };
        Ok(Self {
            queue: VersionQueue::new(model, queue_settings, metrics.queue_duration.clone(), metrics.batch_size.clone()),
            loaded: vec![OnceLock::new(); settings.ranks as usize],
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
            is_unloaded: AtomicBool::new(false),
            is_deleted: AtomicBool::new(false),
            is_left_out: AtomicBool::new(false),
        })
    }

    /// None while it has yet to be loaded.
    pub fn load_outcome(&self) -> Option<Result<&Arc<Loaded>, &Error>> {
        self.loaded[0].get().map(Result::as_ref)
    }

    /// Of every rank that this server has loaded.
    pub fn loads(&self) -> impl Iterator<Item = &Arc<Loaded>> {
        self.loaded.iter().filter_map(|loaded| loaded.get()?.as_ref().ok())
    }

    /// Whether a request would run with no load first.
    pub fn is_resident(&self) -> bool {
        matches!(self.load_outcome(), Some(Ok(loaded)) if loaded.resident().is_some())
    }

    /// Frees its weights, once no run holds them, and refuses requests until [`Self::resume`].
    pub fn unload(&self) {
        self.is_unloaded.store(true, Relaxed);
        self.loads().for_each(|loaded| loaded.release());
    }

    /// Whether it has left the store. Only the requests that it has already taken still hold it.
    pub fn is_deleted(&self) -> bool {
        self.is_deleted.load(Relaxed)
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
        Recipe { content: self.content.clone(), options: self.settings.compile_options() }
    }

    pub(super) fn resume(&self) {
        self.is_unloaded.store(false, Relaxed);
    }

    pub fn check_not_unloaded(&self) -> Result<()> {
        if self.is_unloaded.load(Relaxed) {
            let route = format!("POST /v2/repository/models/{}/load", self.model);
            return Err(Code::Unavailable.error(format!("{self} is unloaded on this server; {route} loads it")));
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

    pub async fn labels(&self, store: &Store) -> Result<&Labels> {
        let files = Files { store, content: &self.content, at_hand: &LocalBlobs::new() };
        self.labels.get_or_try_init(|| Labels::read(&self.settings, files)).await
    }

    /// Counts an inference request, under its HTTP status whatever the transport.
    pub fn answered<T>(&self, outcome: &Result<T>, took: Duration) {
        self.metrics.answered(outcome.as_ref().map_or_else(|error| error.code.status(), |_| 200), took);
        self.queue.counters.answered(outcome.is_ok(), took);
    }

    /// Rank 0's plan, by which every node checks requests.
    pub async fn load(self: &Arc<Self>, loader: &Arc<Loader>) -> Result<Arc<Loaded>> {
        self.load_rank(loader, 0).await
    }

    pub async fn load_rank(self: &Arc<Self>, loader: &Arc<Loader>, rank: usize) -> Result<Arc<Loaded>> {
        match self.loaded[rank].get() {
            Some(outcome) => outcome.clone(),
            // A task of its own, so that a load which outlasts its caller's patience still serves the next.
            None => tokio::spawn(self.clone().load_first_time(loader.clone(), rank)).await?,
        }
    }

    async fn load_first_time(self: Arc<Self>, loader: Arc<Loader>, rank: usize) -> Result<Arc<Loaded>> {
        let mut recipe = self.recipe();
        recipe.options.rank = rank as u32;
        let outcome = match loader.load(recipe, LocalBlobs::new()).await {
            Ok(loaded) => Ok(loaded),
            Err(error) if matches!(error.code, Code::Unavailable | Code::Overloaded | Code::NotFound) => {
                return Err(error.within(format_args!("cannot load {self}")));
            }
            // Another build or a larger server accepted it, so the fault is not this client's.
            Err(error) => Err(Code::Unavailable.error(format!("this server cannot run {self}: {error}"))),
        };
        self.loaded[rank].get_or_init(|| outcome).clone()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "model {:?} version {}", self.model, self.number)
    }
}
