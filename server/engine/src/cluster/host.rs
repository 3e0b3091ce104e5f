//! What this server does as a rank of other nodes' requests.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use millrace_collectives::async_trait;
use millrace_collectives::member::{Done, Group, Hold, Host, Step, Work};
use millrace_collectives::proto::CacheUse;
use millrace_collectives::proto::cache_use::Purpose;
use millrace_ir::ErrorKind;
use millrace_runtime::{Control, Request};

use super::Cluster;
use super::groups::kept_version;
use crate::catalog::Version;
use crate::error::{Code, Error, Result};
use crate::memory::{Charge, Kind};
use crate::runner::RunParams;
use crate::scheduler::{Finished, Following, Outcome, Task};
use crate::step_profile;
use crate::trace::{self, Span};

struct Ranks(Arc<Cluster>);

pub(super) async fn serve(cluster: Arc<Cluster>) {
    let Some(member) = &cluster.member else { return };
    member.serve(Arc::new(Ranks(cluster.clone()))).await;
}

impl Cluster {
    /// The group keeps it, so that requests in flight get their answers though it is deleted.
    pub(super) async fn version_of(&self, group: &Group) -> Result<Arc<Version>> {
        if let Some(version) = kept_version(group) {
            return Ok(version.clone());
        }
        if self.version_with_key(group.key()).is_none() {
            self.feed.sync().await?;
        }
        let unknown = || Code::Unavailable.error(format!("this node has no version {}", group.key()));
        let version = self.version_with_key(group.key()).ok_or_else(unknown)?;
        group.kept.get_or_init(|| Box::new(version.clone()));
        Ok(version)
    }

    pub(super) async fn lead(&self, group: &Arc<Group>, work: Work, inputs: &mut Charge) -> Result<Done> {
        let (arrived, traceparents) = (Instant::now(), work.traceparents.clone());
        let Finished { outputs, mut charge, ran, .. } = match work.cache.as_ref().map(CacheUse::purpose) {
            None => self.lead_request(group, work, inputs).await?,
            Some(Purpose::Step) => self.lead_step(group, work, inputs).await?,
            Some(_) => return self.lead_notice(group, work).await.map(|()| Done::default()),
        };
        trace::record_rank(&traceparents, 0, arrived, ran);
        // The node that asked may have to wait for room before it reads them.
        charge.set_kind(Kind::Waiting);
        Ok(Done { outputs, ran, memory: Some(Box::new(charge)) })
    }

    async fn lead_request(&self, group: &Arc<Group>, work: Work, inputs: &mut Charge) -> Result<Finished> {
        let (version, arrived) = (self.version_of(group).await?, Instant::now());
        let slot = version.join_queue()?;
        let loaded = inputs.while_waiting(version.load(&self.loader)).await?;
        let request = Request::new(&loaded.plan, work.inputs, &work.outputs)?;
        let (deadline, input_bytes) = (arrived + work.timeout, request.size_bytes());
        let params = RunParams { priority: work.priority, arrived, deadline, input_bytes, overdraft: 0 };
        let span = work.traceparents.first().map_or_else(Span::default, |parent| Span::remote(parent));
        span.around(pin!(self.runner.run(&version, &loaded, slot, (request, inputs), params, Some(group.clone()))))
            .await
    }

    /// Runs a step of generation once. If any rank lacks room, its driver decides what gives way.
    async fn lead_step(&self, group: &Arc<Group>, mut work: Work, inputs: &mut Charge) -> Result<Finished> {
        let (version, arrived) = (self.version_of(group).await?, Instant::now());
        let steps = inputs.while_waiting(version.load_main(&self.loader)).await?;
        let model = inputs.while_waiting(self.loader.reload(&steps)).await?;
        let (cache, resident) = self.open_cache(group, 0, (&steps, &model), &mut work).await?;
        // A plan for a GPU samples for itself, and so takes other inputs.
        let request = Request::new(&steps.plan, work.inputs, &work.outputs)
            .map_err(|error| error.within("only a node with the ranks' kind of device can generate on them"))?
            .with_resident(resident)?;
        let (deadline, input_bytes) = (arrived + work.timeout, inputs.bytes());
        let params = RunParams { priority: work.priority, arrived, deadline, input_bytes, overdraft: 0 };
        let task = params.task(version.queue.uncounted(), &steps, model, request);
        let task = Task { group: Some(group.clone()), cache: work.cache, traceparents: work.traceparents, ..task };
        let outcome = self.runner.run_once(&steps, Some(group.device(0)), task).await;
        cache.close(&steps);
        match outcome? {
            Outcome::Finished(finished) => Ok(finished),
            Outcome::HandedBack { .. } => Err(Code::Overloaded.error("other work fills the memory of a rank")),
        }
    }

    /// Tells every rank something about a cache, in a step that runs nothing.
    async fn lead_notice(&self, group: &Arc<Group>, work: Work) -> Result<()> {
        self.take_notice(0, &work).await;
        let group = group.clone();
        let pass_on = move || {
            let step = group.begin(&[work], Box::new(()))?;
            step.close();
            step.check(0)
        };
        Ok(tokio::task::spawn_blocking(pass_on).await??)
    }

    async fn follow(
        &self,
        group: &Arc<Group>,
        step: &Arc<Step>,
        mut batch: Vec<Work>,
        mut inputs: Charge,
    ) -> Result<()> {
        let (arrived, priority) = (Instant::now(), batch.first().map_or(0, |work| work.priority));
        let version = self.version_of(group).await?;
        let rank = step.rank();
        // A step of generation is alone in its batch. One that is profiled has no cache, and is given one for the run.
        let is_step = |work: &Work| work.cache.is_some() || step_profile::is_step(&work.inputs);
        let loaded = match batch.iter().any(is_step) {
            true => inputs.while_waiting(version.load_main_of_rank(&self.loader, rank)).await?,
            false => inputs.while_waiting(version.load_rank(&self.loader, rank)).await?,
        };
        let model = inputs.while_waiting(self.loader.reload(&loaded)).await?;
        let (cache, resident) = match &mut batch[..] {
            [work] if work.cache.is_some() => {
                Some(self.open_cache(group, rank, (&loaded, &model), work).await?).unzip()
            }
            [work] if !loaded.plan.resident.is_empty() => {
                (None, Some(step_profile::cache_for(&loaded, &work.inputs, &mut inputs).await?))
            }
            _ => (None, None),
        };
        let request = |work: Work| {
            let mut request = Request::new(&loaded.plan, work.inputs, &work.outputs)?;
            request.control = Control::new(Some(arrived + work.timeout));
            Ok(resident.iter().cloned().try_fold(request, Request::with_resident)?)
        };
        let traceparents = batch.iter_mut().flat_map(|work| work.traceparents.drain(..)).collect();
        let requests = batch.into_iter().map(request).collect::<Result<_>>()?;
        let device = self.runner.scheduler.choose(loaded.on_gpus.as_deref(), Some(group.device(rank)))?;
        let (queue, step, weights_bytes) = (version.queue.clone(), step.clone(), loaded.model_bytes());
        let following = Following { queue, model, weights_bytes, step, requests, arrived, traceparents };
        let followed = device.follow(following, priority).await;
        cache.into_iter().for_each(|cache| cache.close(&loaded));
        followed
    }
}

#[async_trait]
impl Host for Ranks {
    async fn prepare(&self, group: &Arc<Group>, rank: usize) -> millrace_ir::Result<()> {
        let (cluster, loader) = (&self.0, &self.0.loader);
        let loaded = async { cluster.version_of(group).await?.load_main_of_rank(loader, rank).await };
        loader.make_ready(&loaded.await.map_err(for_peers)?, Some(group.device(rank))).await.map_err(for_peers)
    }

    async fn admit(&self, bytes: usize) -> millrace_ir::Result<Hold> {
        // The node that passed it on holds a share of its own inputs' room. With a second, two nodes could deadlock.
        Ok(Box::new(self.0.ledger.take(bytes, "the request's inputs").await.map_err(for_peers)?))
    }

    fn admit_step(&self, bytes: usize) -> millrace_ir::Result<Hold> {
        const WHAT: &str = "a step's inputs";
        let (ledger, mut charge) = (&self.0.ledger, self.0.ledger.nothing());
        ledger.check_could_fit(bytes, WHAT).map_err(for_peers)?;
        if charge.try_grow(bytes) { Ok(Box::new(charge)) } else { Err(for_peers(ledger.no_room(WHAT))) }
    }

    async fn lead(&self, group: &Arc<Group>, work: Work, memory: Hold) -> millrace_ir::Result<Done> {
        let mut inputs = memory.downcast::<Charge>().expect("it is what was admitted");
        self.0.lead(group, work, &mut inputs).await.map_err(for_peers)
    }

    async fn follow(&self, group: &Arc<Group>, step: Arc<Step>, batch: Vec<Work>, memory: millrace_ir::Result<Hold>) {
        // A notice may free memory, so it is heeded even if it was refused its own.
        if let [work] = &batch[..]
            && work.cache.as_ref().is_some_and(|cache| cache.purpose() != Purpose::Step)
        {
            self.0.take_notice(step.rank(), work).await;
            let _ = tokio::task::spawn_blocking(move || step.close()).await;
            return;
        }
        let requests = batch.len();
        let followed = async {
            let inputs = *memory?.downcast().expect("it is what was admitted");
            self.0.follow(group, &step, batch, inputs).await.map_err(for_peers)
        };
        if let Err(error) = followed.await {
            (0..requests).for_each(|position| _ = step.fail(position, error.clone()));
            let _ = tokio::task::spawn_blocking(move || step.close()).await;
        }
    }
}

pub(super) fn for_peers(error: Error) -> millrace_ir::Error {
    let kind = match error.code {
        Code::InvalidRequest => ErrorKind::InvalidRequest,
        Code::ExecutionFailed => ErrorKind::ExecutionFailed,
        Code::TooLarge => ErrorKind::TooLarge,
        Code::Overloaded => ErrorKind::NoRoom,
        Code::DeadlineExceeded => ErrorKind::DeadlineExceeded,
        Code::Internal => ErrorKind::Internal,
        _ => ErrorKind::Unavailable,
    };
    millrace_ir::Error::new(kind, error.message)
}
