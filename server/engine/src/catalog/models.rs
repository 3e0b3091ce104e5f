//! This server's copy of the store's models, so that a request needs no database.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::sync::{Arc, Weak};

use millrace_store::{Changes, ModelRecord, Store, TrafficShares, VersionRecord};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::assets::{AssetReader, Assets, Sources};
use super::calls::Linker;
use super::version::Shared;
use super::{Callees, Route, Version, Which};
use crate::error::{Code, Error, Result};
use crate::feed::{Feed, Subscriber};
use crate::loading::SingleFlight;
use crate::memory::Ledger;
use crate::metrics::Metrics;

/// Oldest first, and never empty.
pub type Versions = Vec<Arc<Version>>;

#[derive(Clone)]
pub struct Model {
    pub versions: Versions,
    pub weights: TrafficShares,
    /// Where requests that name no version go. It never has a deleted version.
    live: Arc<Route>,
    /// Where they will go, once this server has loaded what is there.
    next: Option<Arc<Route>>,
    /// Whether the versions that had the traffic were deleted before `next` was loaded.
    is_orphaned: bool,
}

impl Model {
    pub fn name(&self) -> &str {
        &self.versions[0].model
    }

    pub fn route(&self) -> &Arc<Route> {
        // A version that was never loaded spares nobody a wait.
        let can_serve = |version: &Arc<Version>| version.loaded().is_some();
        self.next.as_ref().filter(|_| !self.live.versions().all(can_serve)).unwrap_or(&self.live)
    }

    fn is_next(&self, route: &Arc<Route>) -> bool {
        self.next.as_ref().is_some_and(|next| Arc::ptr_eq(next, route))
    }

    fn version(&self, which: Which) -> Result<&Arc<Version>> {
        let index = match which {
            Which::Latest => Ok(self.versions.len() - 1),
            Which::Number(number) => (self.versions.binary_search_by_key(&number, |version| version.number))
                .map_err(|_| no_such_version(self.name(), number)),
        };
        Ok(&self.versions[index?])
    }

    /// The version that serves a request. `pick` chooses among those that share the traffic.
    fn serving(&self, which: Option<Which>, pick: fn(&Route) -> &Arc<Version>) -> Result<&Arc<Version>> {
        let version = match which {
            None => pick(self.route()),
            Some(Which::Latest) if self.weights.is_empty() => self.route().newest(),
            Some(Which::Latest) => self.versions.iter().rfind(|it| self.serves(it)).unwrap_or(self.route().newest()),
            Some(which) => self.version(which)?,
        };
        self.check_served(version).map(|()| version)
    }

    /// A version that its repository leaves out is served only if it has since been given traffic, which is not
    /// so of a model whose versions are all left out.
    pub fn serves(&self, version: &Version) -> bool {
        !version.is_left_out()
            || (self.route().versions().any(|routed| routed.number == version.number)
                && self.versions.iter().any(|it| !it.is_left_out()))
    }

    fn check_served(&self, version: &Version) -> Result<()> {
        let left_out =
            || Code::NotFound.error(format!("{version} is stored, but this server's repository leaves it out"));
        self.serves(version).then_some(()).ok_or_else(left_out)
    }
}

/// The models that have changed, so that the work which a change sets off does not grow with the catalog.
pub(crate) struct ChangedModels {
    names: Arc<Mutex<HashSet<String>>>,
    feed: watch::Receiver<()>,
}

impl ChangedModels {
    /// Waits until there are any. Dropping the future loses none.
    pub async fn next(&mut self) -> HashSet<String> {
        loop {
            let names = std::mem::take(&mut *self.names.lock());
            if !names.is_empty() {
                return names;
            }
            if self.feed.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }
}

pub struct Catalog {
    feed: Arc<Feed>,
    shared: Arc<Shared>,
    models: RwLock<BTreeMap<String, Model>>,
    /// Names of models, for each who follows the changes.
    followers: Mutex<Vec<Weak<Mutex<HashSet<String>>>>>,
}

impl Catalog {
    /// Empty until the feed's first sync.
    pub fn new(feed: Arc<Feed>, store: Store, ledger: Arc<Ledger>, metrics: Arc<Metrics>) -> Arc<Self> {
        let assets = AssetReader { store: store.clone(), ledger: ledger.clone(), read: SingleFlight::default() };
        let shared = Arc::new(Shared { store, ledger, metrics, assets, garbage: watch::Sender::new(()) });
        let catalog = Arc::new(Self { feed, shared, models: RwLock::default(), followers: Mutex::default() });
        catalog.feed.subscribe(Arc::downgrade(&catalog) as _);
        catalog
    }

    fn read<T>(&self, model: &str, read: impl FnOnce(&Model) -> Result<T>) -> Result<T> {
        read(self.models.read().get(model).ok_or_else(|| no_such_model(model))?)
    }

    /// From memory alone.
    pub fn get(&self, model: &str, which: Which) -> Result<Arc<Version>> {
        self.read(model, |model| model.version(which).cloned())
    }

    /// Asks the store before giving up, since another replica may have taken the upload a moment ago.
    async fn find(&self, model: &str, choose: impl Fn(&Model) -> Result<&Arc<Version>>) -> Result<Arc<Version>> {
        let look = || self.read(model, |model| choose(model).cloned());
        if let Ok(version) = look() {
            return Ok(version);
        }
        self.feed.catch_up().await;
        look()
    }

    /// The version that is to run a request: the one named, or one drawn by the traffic weights.
    pub(crate) async fn running(&self, model: &str, which: Option<Which>) -> Result<Arc<Version>> {
        self.find(model, |model| model.serving(which, Route::draw)).await
    }

    /// The version to take over a request that drew this one, if the traffic has left that since.
    pub(crate) fn successor(&self, drawn: &Arc<Version>, which: Option<Which>) -> Option<Arc<Version>> {
        let models = self.models.read();
        let model = models.get(&drawn.model)?;
        let is_drawn = |version: &Arc<Version>| Arc::ptr_eq(version, drawn);
        if which.is_none() && model.route().versions().any(is_drawn) {
            return None;
        }
        model.serving(which, Route::draw).ok().filter(|version| !is_drawn(version)).cloned()
    }

    /// Only work is shared out. A description that changed from call to call would be of no use.
    pub async fn describing(&self, model: &str, which: Option<Which>) -> Result<Arc<Version>> {
        self.find(model, |model| model.serving(which, Route::heaviest)).await
    }

    pub fn check_served(&self, version: &Version) -> Result<()> {
        self.read(&version.model, |model| model.check_served(version))
    }

    /// The assets of a version that is about to be stored. It finds them again if they are still held.
    pub(crate) async fn read_assets(&self, sources: Sources) -> Result<Arc<Assets>> {
        self.shared.assets.read(sources).await
    }

    /// Undoes an unload.
    pub fn resume(&self, model: &str) {
        self.versions(model).iter().flatten().for_each(|version| version.resume());
    }

    pub fn model(&self, model: &str) -> Result<Model> {
        self.read(model, |model| Ok(model.clone()))
    }

    pub fn versions(&self, model: &str) -> Result<Versions> {
        self.read(model, |model| Ok(model.versions.clone()))
    }

    /// Up to `limit` of the models that are to be shown, by name, starting after `after`.
    pub fn page(&self, after: &str, limit: usize, shows: impl Fn(&str) -> bool) -> Vec<Model> {
        let models = self.models.read();
        let later = models.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        later.filter(|(name, _)| shows(name)).take(limit).map(|(_, model)| model.clone()).collect()
    }

    /// Of the models that are to be shown, by name and number.
    pub fn all_versions(&self, shows: impl Fn(&str) -> bool) -> Versions {
        self.page("", usize::MAX, shows).into_iter().flat_map(|model| model.versions).collect()
    }

    /// At first, every model counts as changed.
    pub(crate) fn follow(&self) -> ChangedModels {
        let (feed, models) = (self.feed.watch(), self.models.read());
        let names = Arc::new(Mutex::new(models.keys().cloned().collect()));
        self.followers.lock().push(Arc::downgrade(&names));
        ChangedModels { names, feed }
    }

    /// Changes when something that is stored or cached may have lost its last use.
    pub(crate) fn watch_garbage(&self) -> watch::Receiver<()> {
        self.shared.garbage.subscribe()
    }

    pub(crate) fn report_garbage(&self) {
        self.shared.garbage.send_replace(());
    }

    /// It is not added to the catalog.
    pub(crate) fn make_version(&self, model: &str, record: VersionRecord, callees: Callees) -> Result<Version> {
        Version::new(model, record, callees, &self.shared)
    }

    /// Those that take the model's requests which name no version, or are about to.
    pub(crate) fn live_versions(&self, model: &str) -> Versions {
        let live =
            |model: &Model| Ok(model.next.iter().chain([&model.live]).flat_map(|it| it.versions()).cloned().collect());
        self.read(model, live).unwrap_or_default()
    }

    pub(crate) fn next_route(&self, model: &str) -> Option<Arc<Route>> {
        self.models.read().get(model)?.next.clone()
    }

    /// Moves the traffic to a route that has been loaded.
    pub(crate) fn go_live(&self, model: &str, route: &Arc<Route>) {
        let mut models = self.models.write();
        let Some(model) = models.get_mut(model) else { return };
        let is_next = model.next.take_if(|next| Arc::ptr_eq(next, route)).is_some();
        if is_next || (route.is_later_than(&model.live) && !route.versions().any(|version| version.is_deleted())) {
            (model.live, model.is_orphaned) = (route.clone(), false);
        }
    }

    /// The versions that would stand in for an orphaned model's next route better than the live one, newest first.
    pub(crate) fn stand_ins(&self, model: &str, route: &Arc<Route>) -> Versions {
        let models = self.models.read();
        let model = models.get(model).filter(|it| it.is_orphaned && it.is_next(route) && it.weights.is_empty());
        let Some(Model { versions, live, .. }) = model else { return Versions::new() };
        // A loaded plan does not show that several ranks can run, so such a version is tried even while it is live.
        let older = versions.iter().rev().skip(1);
        let older = older.take_while(|version| version.settings.ranks > 1 || !Arc::ptr_eq(version, live.newest()));
        older.filter(|version| !version.is_left_out()).cloned().collect()
    }

    /// Gives the traffic to the newest stand-in that is loaded, since that route has failed to load.
    pub(crate) fn fall_back(&self, model: &str, route: &Arc<Route>) {
        let mut models = self.models.write();
        if let Some(model) = models.get_mut(model).filter(|model| model.is_orphaned && model.is_next(route))
            && let Some(other) = fallback(&model.versions, &model.weights)
        {
            model.live = Arc::new(other);
        }
    }

    /// Says whether the model has changed. `callees` has those of each of its versions.
    fn replace(&self, model: ModelRecord, callees: Vec<Result<Callees>>) -> bool {
        // Freeing a deleted version takes time, so this holds it until the lock is released.
        let previous = self.model(&model.name).ok();
        let known = previous.iter().flat_map(|previous| &previous.versions);
        // The time and content tell a version from its namesake in a database that was since restored.
        let mut gone: BTreeMap<_, _> =
            known.map(|each| ((each.number, each.created_at, each.content.digest()), each)).collect();
        let (mut versions, mut has_new) = (Versions::new(), false);
        for (record, callees) in model.versions.into_iter().zip(callees) {
            let number = record.version;
            // It or a callee may have been read half way through a restore.
            if let Entry::Occupied(known) = gone.entry((number, record.created_at, record.content.digest()))
                && callees.as_ref().is_ok_and(|callees| known.get().has_callees(callees))
            {
                versions.push(known.remove().clone());
                continue;
            }
            match callees.and_then(|callees| self.make_version(&model.name, record, callees)) {
                Ok(version) => {
                    versions.push(Arc::new(version));
                    has_new = true;
                }
                Err(error) => {
                    tracing::warn!(model = model.name, version = number, error = error.message, "skipping a version");
                }
            }
        }
        if !has_new && gone.is_empty() && previous.as_ref().is_none_or(|previous| previous.weights == model.weights) {
            return false;
        }

        let mut models = self.models.write();
        gone.values().for_each(|version| version.mark_deleted());
        if !gone.is_empty() {
            self.report_garbage();
        }
        for names in self.followers.lock().iter().filter_map(Weak::upgrade) {
            names.lock().insert(model.name.clone());
        }
        if let Some(route) = Route::new(&versions, &model.weights).map(Arc::new) {
            // Only a rollout finds out whether several ranks can run.
            let is_ready = route.versions().all(|it| it.settings.ranks == 1 && it.is_resident() && !it.is_stalled());
            let old = models.get(&model.name).filter(|_| !is_ready);
            let was_loaded = |live: &Route| live.versions().any(|version| version.loaded().is_some());
            // A route that was given the traffic untried may not run, even if its plan is loaded.
            let tried = old.filter(|old| !old.is_next(&old.live));
            let survivors = tried.and_then(|old| old.route().without_deleted()).filter(was_loaded);
            let is_orphaned = old.is_some_and(|old| old.is_orphaned || (survivors.is_none() && !gone.is_empty()));
            let (live, next) = match survivors.or_else(|| old.and_then(|_| fallback(&versions, &model.weights))) {
                Some(interim) => (Arc::new(interim), Some(route)),
                None if is_orphaned => (route.clone(), Some(route)),
                None => (route, None),
            };
            models.insert(model.name, Model { versions, weights: model.weights, live, next, is_orphaned });
        } else {
            models.remove(&model.name);
            self.shared.metrics.forget_model(&model.name);
        }
        true
    }
}

/// Where traffic goes when the versions that took it are deleted, and the newest is known not to run.
fn fallback(versions: &Versions, weights: &TrafficShares) -> Option<Route> {
    versions.last().filter(|newest| weights.is_empty() && newest.is_stalled())?;
    let can_answer = |it: &&Arc<Version>| it.loaded().is_some() && !it.is_stalled() && !it.is_left_out();
    Route::new(std::slice::from_ref(versions.iter().rfind(can_answer)?), weights)
}

impl Subscriber for Catalog {
    fn apply(&self, changes: &mut Changes) -> bool {
        let mut changed = std::mem::take(&mut changes.models);
        if changes.is_complete {
            let stored: HashSet<String> = changed.iter().map(|model| model.name.clone()).collect();
            let models = self.models.read();
            let gone = models.keys().filter(|name| !stored.contains(*name));
            changed.extend(gone.map(|name| ModelRecord { name: name.clone(), ..Default::default() }));
        }
        let mut linker = Linker::new(self, &changed);
        let callees = changed.iter().map(|model| model.versions.iter().map(|record| linker.callees(record)).collect());
        let callees: Vec<_> = callees.collect();
        let replaced = changed.into_iter().zip(callees).map(|(model, callees)| self.replace(model, callees));
        replaced.filter(|&has_changed| has_changed).count() > 0
    }
}

pub(crate) fn no_such_model(model: &str) -> Error {
    let advice = match model.contains(':') {
        true => "in this path a version is written NAME/versions/NUMBER",
        false => "GET /v1/models lists those that there are",
    };
    Code::NotFound.error(format!("there is no model {model:?}; {advice}"))
}

pub(crate) fn no_such_version(model: &str, number: u64) -> Error {
    Code::NotFound.error(format!("model {model:?} has no version {number}; GET /v1/models/{model} lists its versions"))
}
