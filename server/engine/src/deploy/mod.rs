//! Owns changes to the stored models: adding, deleting and routing to versions.

mod background;
mod calls;
mod pin;
mod spool;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_checkpoints::{Task, is_described, is_weights};
use millrace_ir::Plan;
use millrace_media::has_tokenizer;
use millrace_store::{Content, Duplicates, NewVersion, Pin, Store, TrafficShares, VersionRecord};

pub use self::background::{BackgroundUploads, Outcome, Started};
pub use self::pin::{pin, pinned};
pub use self::spool::Spool;
use crate::catalog::{
    Assets, Catalog, Files, InitialValues, Labels, Model, Settings, Signature, Sources, TensorInfo, Version, Which,
    check_state, no_such_model, no_such_version,
};
use crate::cluster::Cluster;
use crate::error::{Code, Error, Result};
use crate::feed::Feed;
use crate::host;
use crate::keys::Caller;
use crate::loading::{Loaded, Loader, LocalBlobs, Recipe};
use crate::memory::Ledger;
use crate::rollout::Rollout;

#[derive(Clone)]
pub struct Upload {
    pub content: Content,
    /// Empty if the content is another version's.
    pub bytes: LocalBlobs,
    pub settings: Settings,
    /// The versions that the program's calls are to have. With `None`, they are pinned as it is deployed.
    pub pins: Option<BTreeSet<Pin>>,
}

pub struct Deployer {
    pub(crate) store: Store,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) loader: Arc<Loader>,
    pub(crate) feed: Arc<Feed>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) rollout: Arc<Rollout>,
}

// Each change runs as a task of its own, so that a client which leaves cannot stop it half way.
impl Deployer {
    pub(crate) async fn deploy(
        self: &Arc<Self>,
        caller: &Caller,
        model: String,
        mut upload: Upload,
        duplicates: Duplicates,
    ) -> Result<(Arc<Version>, bool)> {
        let recipe = self.recipe(caller, &model, &mut upload).await?;
        let deployer = self.clone();
        tokio::spawn(async move {
            let bytes = upload.content.blobs().map(|blob| blob.size_bytes as usize).sum();
            let deployed = deployer.load_and_publish(model, upload, recipe, duplicates).await;
            if deployed.is_err() {
                deployer.delete_unused_weights().await;
                deployer.catalog.report_garbage();
            }
            tokio::task::spawn_blocking(move || {
                host::trim_heap();
                host::unload_code(bytes);
            });
            deployed
        })
        .await?
    }

    async fn load_and_publish(
        &self,
        model: String,
        Upload { content, bytes, settings, pins }: Upload,
        recipe: Recipe,
        duplicates: Duplicates,
    ) -> Result<(Arc<Version>, bool)> {
        // It is not known yet which plan will be the one that is used.
        let may_generate = has_tokenizer(|name| content.files.contains_key(name));
        let recipe = Recipe { defers_weights: may_generate, ..recipe };
        let _claim = self.loader.claim_weights(&recipe);
        // Held until the catalog's version has taken it from the loader.
        let loaded = match self.loader.load(recipe.clone(), bytes.clone()).await {
            // It may have shared a load from the store, whose bytes are damaged or gone.
            Err(Error { code: Code::Unavailable | Code::NotFound, .. }) if !bytes.is_empty() => {
                self.loader.load(recipe.clone(), bytes.clone()).await
            }
            loaded => loaded,
        }?;
        self.check_settings(&settings, &loaded.plan, Files { store: &self.store, content: &content, at_hand: &bytes })
            .await?;
        self.ledger.check_could_fit(loaded.weights_bytes, "a rank's share of the weights")?;
        let mut signature = Signature::of(&loaded.plan, &settings)?;
        let sources = Sources {
            content: content.clone(),
            at_hand: bytes.clone(),
            settings: settings.clone(),
            plan: loaded.plan.clone(),
        };
        // Held, like the plan, until the catalog's version has taken them.
        let _assets = self.find_task(sources, &mut signature).await?;
        let steps = self.load_steps(&recipe, &settings, &bytes, &mut signature).await?;
        if may_generate && steps.is_none() && settings.ranks == 1 {
            self.loader.reload_from(&loaded, bytes.clone()).await?;
        }
        let signature = serde_json::json!(signature).to_string();
        let (mut plans, mut plan_memory) = (Vec::new(), self.ledger.nothing());
        for loaded in [&loaded].into_iter().chain(&steps) {
            let (plan, memory) = self.loader.plan_record(loaded, bytes.clone()).await?;
            plans.push(plan);
            plan_memory.absorb(memory);
        }
        let (settings, calls) = (settings.to_stored(), pins.unwrap_or_default());
        let mut new = NewVersion { model, content, bytes, settings, signature, calls, plans, duplicates };
        let published = host::unloading_mapped_files(self.store.publish(&new)).await?;
        new.plans.clear();
        drop(plan_memory);
        if published.is_new {
            tracing::info!(model = new.model, version = published.version, "stored");
        }

        if duplicates == Duplicates::Newest || (published.is_new && matches!(duplicates, Duplicates::Numbered(_))) {
            self.unpin(&new.model).await?;
        }
        self.catalog.get(&new.model, Which::Number(published.version)).iter().for_each(|it| it.forget_refusals());
        self.take_up_change(&new.model).await;
        self.catalog.resume(&new.model);
        let version = match self.catalog.get(&new.model, Which::Number(published.version)) {
            Ok(version) => {
                let loaded = self.cluster.make_resident(&version).await;
                version.set_stalled(loaded.is_err());
                if let Err(error) = loaded {
                    tracing::warn!(error = error.message, "stored a version that cannot run yet");
                }
                version
            }
            // It was stored, so the client is told so, though it was deleted at once or the store has just failed.
            Err(_) => {
                self.catalog.report_garbage();
                let NewVersion { model, content, settings, signature, calls, .. } = new;
                let (version, created_at) = (published.version, published.created_at);
                let record = VersionRecord { version, content, settings, signature, calls, created_at };
                Arc::new(self.catalog.make_version(&model, record, recipe.callees)?)
            }
        };
        Ok((version, published.is_new))
    }

    /// Refuses now what would otherwise fail a request.
    async fn check_settings(&self, settings: &Settings, plan: &Plan, files: Files<'_>) -> Result<()> {
        check_state(&settings.state, plan)?;
        InitialValues::read(&settings.state, plan, files, &self.ledger).await?;
        Labels::read(settings, files, &self.ledger).await.map(drop)
    }

    /// Notes the task in the signature. An ONNX file is whole without the files that happen to lie beside it, so their
    /// faults refuse it only if its settings ask for a task.
    async fn find_task(&self, sources: Sources, signature: &mut Signature) -> Result<Option<Arc<Assets>>> {
        let has = |name: &str| sources.content.files.contains_key(name);
        if !is_described(has) && !sources.settings.asks_for_task() {
            return Ok(None);
        }
        let is_checkpoint = sources.content.files.keys().any(|name| is_weights(name));
        let is_needed = sources.settings.asks_for_task() || (is_checkpoint && sources.settings.outputs.is_empty());
        let assets = self.catalog.read_assets(sources).await;
        match assets.as_ref().and_then(|assets| assets.task.as_ref()) {
            Ok(task) => {
                (signature.task, signature.medium) = (Some(task.description.task), task.description.medium);
                signature.lacks_template = task.generating.as_ref().is_some_and(|it| it.template.is_err());
            }
            Err(error) if is_needed || !matches!(error.code.status(), 400 | 413) => return Err(error.clone()),
            Err(error) => signature.task_fault = Some(error.message.clone()),
        }
        Ok(assets.ok())
    }

    /// Loads the plan that generates. A model that cannot have one takes only tensors, unless its settings ask for a task.
    async fn load_steps(
        &self,
        recipe: &Recipe,
        settings: &Settings,
        bytes: &LocalBlobs,
        signature: &mut Signature,
    ) -> Result<Option<Arc<Loaded>>> {
        if !signature.task.is_some_and(Task::has_steps) {
            return Ok(None);
        }
        let loaded = match settings.state.is_empty() || settings.task.is_some() {
            true => self.loader.load(recipe.for_steps(), bytes.clone()).await,
            false => {
                Err(Code::UnsupportedOperator.error("with the setting state it generates only if the task is chosen"))
            }
        };
        match loaded {
            Err(error) if matches!(error.code.status(), 400 | 413 | 500) && !settings.asks_for_task() => {
                (signature.task, signature.task_fault) = (None, Some(error.message));
                Ok(None)
            }
            loaded => loaded.map(Some),
        }
    }

    /// Deletes one version, or with None the whole model. Requests that are already queued still get their answers.
    pub async fn delete(self: &Arc<Self>, caller: Arc<Caller>, model: String, version: Option<u64>) -> Result<()> {
        let deployer = self.clone();
        tokio::spawn(async move {
            let deleted = match version {
                None => deployer.store.delete_model(&model).await,
                Some(number) => deployer.store.delete_version(&model, number).await,
            };
            if !deleted.map_err(|error| calls::refused_deletion(error, &caller, &model, version))? {
                return Err(version.map_or_else(|| no_such_model(&model), |number| no_such_version(&model, number)));
            }
            tracing::info!(model, version, "deleted");
            deployer.take_up_change(&model).await;
            deployer.pass_over_left_out(&model).await?;
            deployer.delete_unused_weights().await;
            Ok(())
        })
        .await?
    }

    /// Shares the requests that name no version. Empty weights send them to the newest.
    pub async fn set_traffic(self: &Arc<Self>, model: String, weights: TrafficShares) -> Result<()> {
        if !weights.is_empty() && weights.values().all(|&weight| weight == 0) {
            return Err(Error::invalid(
                "weights: at least one must be above 0, or send {} to follow the newest version",
            ));
        }
        let deployer = self.clone();
        tokio::spawn(async move {
            // Another replica may have stored one of the versions a moment ago.
            deployer.feed.sync().await?;
            check_same_inputs(&deployer.catalog.model(&model)?, &weights)?;
            if !deployer.store.set_traffic(&model, &weights).await? {
                return Err(no_such_model(&model));
            }
            tracing::info!(model, ?weights, "routed");
            deployer.take_up_change(&model).await;
            Ok(())
        })
        .await?
    }

    /// Deletes the files of packed weights that no stored version uses.
    pub(crate) async fn delete_unused_weights(self: &Arc<Self>) {
        let deployer = self.clone();
        let delete = move || {
            let stored = || deployer.catalog.all_versions(|_| true).iter().map(|version| version.recipe()).collect();
            if let Err(error) = deployer.loader.delete_unused_weights(stored) {
                tracing::warn!(%error, "could not delete unused packed weights");
            }
        };
        // A panic has been logged.
        let _ = tokio::task::spawn_blocking(delete).await;
    }

    /// Lets the client's next request see its change, which is durable whether or not this works.
    async fn take_up_change(&self, model: &str) {
        self.feed.read_back().await;
        // The background task logs a failure, and tries again.
        let _ = self.rollout.roll_out(model).await;
    }
}

/// A request is drawn at random, so each version that takes a share must take the same requests.
fn check_same_inputs(model: &Model, weights: &TrafficShares) -> Result<()> {
    let mut sharing = model.versions.iter().filter(|version| weights.get(&version.number).is_some_and(|&it| it > 0));
    let Some(first) = sharing.next() else { return Ok(()) };
    match sharing.find_map(|other| Some((other.number, difference(first, other)?))) {
        None => Ok(()),
        Some((other, difference)) => Err(Code::Conflict.error(format!(
            "versions {} and {other} cannot share traffic, since their inputs differ: {difference}; give one of them \
             all the weight, and let the other's clients name it",
            first.number
        ))),
    }
}

fn difference(one: &Version, other: &Version) -> Option<String> {
    // What a size that varies is called makes no difference to a request.
    let form = |input: &TensorInfo| {
        let sizes = input.shape.iter().flatten().map(|axis| axis.fixed_size().map_or(-1, |size| size as i64));
        let shape =
            if input.shape.is_some() { format!("{:?}", sizes.collect::<Vec<_>>()) } else { "of any shape".into() };
        format!("{} {shape}", input.datatype)
    };
    let forms = [one, other].map(|version| {
        version.signature.inputs.iter().map(|input| (&input.name, form(input))).collect::<BTreeMap<_, _>>()
    });
    if let Some(name) = forms.iter().flat_map(BTreeMap::keys).find(|&name| forms[0].get(name) != forms[1].get(name)) {
        let [first, second] = forms.each_ref().map(|forms| forms.get(name).map_or("absent", String::as_str));
        return Some(format!("{name:?} is {first} in the first and {second} in the second"));
    }
    (one.settings.state.is_empty() != other.settings.state.is_empty()).then(|| "only one has state".into())
}
