//! Owns a request from its decoded tensors to its answer: the deadline, the queue slot, the load, and where it runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_ir::{Plan, Tensor, TensorSpec};
use millrace_runtime::{Profile, Request};

use crate::catalog::{Version, Which, is_shown, reshape_all};
use crate::cluster::Cluster;
use crate::error::{Code, Error, Result};
use crate::failover::{Failover, MAX_TRIES};
use crate::keys::Caller;
use crate::loading::{Loaded, Loader};
use crate::memory::{Charge, Kind, Ledger};
use crate::runner::{RunParams, Runner};
use crate::scheduler::{Finished, QueueSlot};
use crate::sequences::{
    ENDING_OVERDRAFT, NextState, SequenceStep, Sequences, Turn, feed_state, fetch_state_too, next_state,
};
use crate::sharing::Sharing;
use crate::step_profile;
use crate::trace::Span;

#[derive(Default)]
pub struct Inference {
    pub inputs: Vec<(String, Tensor)>,
    /// Empty means all.
    pub outputs: Vec<String>,
    pub timeout: Option<Duration>,
    /// 1 is first, and 0 is last.
    pub priority: u64,
    pub sequence: Option<SequenceStep>,
    /// The version that the request names, if any.
    pub which: Option<Which>,
    /// The inputs' memory.
    pub memory: Option<Charge>,
    /// Where to record each step. The request then runs alone.
    pub profile: Option<Arc<Profile>>,
}

impl Inference {
    /// For another try. The tensors' elements are shared, so they need no second charge.
    fn again(&self) -> Self {
        let (inputs, outputs) = (self.inputs.clone(), self.outputs.clone());
        Self { inputs, outputs, sequence: self.sequence.clone(), memory: None, profile: self.profile.clone(), ..*self }
    }
}

/// With the number of rows, and any sequence's turn and next state.
type Answered<'a> = (Answer, usize, Option<(Turn<'a>, NextState)>);

pub struct Answer {
    pub version: Arc<Version>,
    /// In the order asked.
    pub outputs: Vec<(String, Tensor)>,
    /// The outputs' memory, to be held until they are sent.
    pub charge: Charge,
    pub queued: Duration,
    pub ran: Duration,
}

pub(crate) struct Dispatcher {
    pub failover: Failover,
    pub ledger: Arc<Ledger>,
    pub loader: Arc<Loader>,
    pub sequences: Arc<Sequences>,
    pub runner: Arc<Runner>,
    pub cluster: Arc<Cluster>,
    pub generators: Arc<Sharing>,
    /// For a request that names none.
    pub request_timeout: Duration,
}

impl Dispatcher {
    pub async fn submit<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        version: &mut Arc<Version>,
        inference: Inference,
        encode: impl FnOnce(Answer) -> F,
    ) -> Result<T> {
        version.check_not_unloaded()?;
        let params = RunParams {
            input_bytes: inference.memory.as_ref().map_or(0, Charge::bytes),
            ..RunParams::new(inference.priority, inference.timeout.unwrap_or(self.request_timeout))
        };
        let span = Span::current();
        span.note_queued(params.arrived);
        let answered = self.answer_or_fail_over(caller, version, inference, params);
        let remedy = "the timeout parameter (microseconds) or --request-timeout";
        let (mut answer, rows, sequence) = by_deadline(params, remedy, answered).await?;
        version.computed(&span, rows, answer.queued, answer.ran);
        let Some((turn, state)) = sequence else { return encode(answer).await };
        let charge = answer.charge.split(state.tensors.iter().map(Tensor::size_bytes).sum());
        turn.succeed_after(encode(answer), version.clone(), state, charge, &self.ledger).await
    }

    async fn answer_or_fail_over(
        &self,
        caller: &Caller,
        version: &mut Arc<Version>,
        mut inference: Inference,
        params: RunParams,
    ) -> Result<Answered<'_>> {
        let mut memory = inference.memory.take().unwrap_or_else(|| self.ledger.nothing());
        // The turn is held from one try to the next, or the sequence's later requests would overtake this one.
        let (mut tries, mut turn) = (0, None);
        loop {
            tries += 1;
            let kept = (tries < MAX_TRIES).then(|| (inference.again(), Instant::now()));
            let outcome = self.answer(caller, version, inference, (&mut memory, &mut turn), params).await;
            let (Err(error), Some((again, began))) = (&outcome, kept) else { return outcome };
            // A sequence stays on its version.
            let is_bound = turn.as_ref().and_then(Turn::carried).is_some();
            let which = if is_bound { Some(Which::Number(version.number)) } else { again.which };
            let Some(next) = Box::pin(self.failover.next(version, which, error, began)).await else { return outcome };
            next.check_not_unloaded()?;
            (*version, inference) = (next, again);
        }
    }

    async fn answer<'a>(
        &'a self,
        caller: &Caller,
        version: &mut Arc<Version>,
        Inference { mut inputs, mut outputs, sequence, which, profile, .. }: Inference,
        (memory, turn): (&mut Charge, &mut Option<Turn<'a>>),
        mut params: RunParams,
    ) -> Result<Answered<'a>> {
        let mut slot = version.join_queue()?;
        if sequence.is_some() {
            memory.set_kind(Kind::Waiting);
        }
        if turn.is_none() {
            *turn = self.sequences.turn(&caller.id, version, which, sequence).await?;
        }
        let carried = turn.as_ref().and_then(Turn::carried);
        let ends = turn.as_ref().is_some_and(Turn::ends);
        if let Some((own, state)) = carried {
            params.input_bytes += state.iter().map(Tensor::size_bytes).sum::<usize>();
            params.overdraft = if ends { ENDING_OVERDRAFT } else { 0 };
            *version = own.clone();
            slot = version.queue.rejoin();
        }
        let rows = if version.has_batch_axis { version.signature.fit_batch(&mut inputs)? } else { 1 };
        self.ledger.give_way().await;
        let loaded = memory.while_waiting(version.load(&self.loader)).await?;

        if let Some(steps) = version.steps().filter(|_| profile.is_some() && step_profile::is_step(&inputs)) {
            let cache = Box::pin(step_profile::cache_for(steps, &inputs, memory)).await?;
            Box::pin(step_profile::add_draws(&steps.plan, &mut inputs, memory)).await?;
            let mut request = Request::new(&steps.plan, inputs, &[])?.with_resident(cache)?;
            request.control.profile = profile;
            let Finished { charge, queued, ran, .. } =
                Box::pin(self.run(version, steps, slot, (request, memory), params)).await?;
            return Ok((Answer { version: version.clone(), outputs: Vec::new(), charge, queued, ran }, rows, None));
        }

        reshape_all(&version.settings.reshape_inputs, &mut inputs, "input", Code::InvalidRequest)?;
        keep_to_listed_outputs(version, &loaded.plan, &mut outputs)?;
        let mut shown = usize::MAX;
        if !version.settings.state.is_empty() {
            let state = carried.map(|(_, state)| state);
            let zeros = feed_state(version, &loaded.plan, state, &mut inputs, &self.ledger).await?;
            params.input_bytes += zeros.bytes();
            memory.absorb(zeros);
            shown = fetch_state_too(version, &mut outputs, ends);
        }

        if let bytes @ 1.. = default_bytes(&loaded.plan.inputs, &inputs) {
            memory.grow(bytes, "the inputs that were left out").await?;
            params.input_bytes += bytes;
        }

        memory.set_kind(Kind::InFlight);
        let mut request = Request::new(&loaded.plan, inputs, &outputs)?;
        request.control.profile = profile;
        let names: Vec<String> = request.output_names().map(String::from).collect();
        let Finished { outputs, charge, queued, ran } =
            self.run(version, &loaded, slot, (request, memory), params).await?;
        let mut outputs: Vec<_> = names.into_iter().zip(outputs).collect();
        let sequence = turn.take().map(|turn| {
            let tensors = if ends { Vec::new() } else { next_state(version, &outputs) };
            (turn, NextState { tensors, model_bytes: loaded.model_bytes() })
        });
        outputs.truncate(shown);
        reshape_all(&version.settings.reshape_outputs, &mut outputs, "output", Code::ExecutionFailed)?;
        Ok((Answer { version: version.clone(), outputs, charge, queued, ran }, rows, sequence))
    }

    /// Runs a request on this node, or on the version's ranks.
    pub async fn run(
        &self,
        version: &Arc<Version>,
        loaded: &Arc<Loaded>,
        slot: QueueSlot,
        request: (Request, &mut Charge),
        params: RunParams,
    ) -> Result<Finished> {
        match version.settings.ranks {
            1 => self.runner.run(version, loaded, slot, request, params, None).await,
            _ => Box::pin(self.cluster.run_on_ranks(version, loaded, slot, request, params)).await,
        }
    }
}

/// `remedy` says what would allow more time.
pub(crate) async fn by_deadline<T>(
    params: RunParams,
    remedy: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    match tokio::time::timeout_at(params.deadline.into(), work).await {
        // The run may notice the deadline before the timer does.
        Err(_) | Ok(Err(Error { code: Code::DeadlineExceeded, .. })) => {
            let timeout = humantime::format_duration(params.deadline - params.arrived);
            Err(Code::DeadlineExceeded.error(format!("no answer within {timeout}; allow more with {remedy}")))
        }
        Ok(outcome) => outcome,
    }
}

/// The most that the defaults of absent inputs take. Each has the shape of an input that is there.
fn default_bytes(specs: &[TensorSpec], inputs: &[(String, Tensor)]) -> usize {
    let absent =
        specs.iter().filter(|spec| spec.default.is_some() && inputs.iter().all(|(name, _)| *name != spec.name));
    absent.map(|_| size_of::<i64>() * inputs.iter().map(|(_, input)| input.view().len()).max().unwrap_or(0)).sum()
}

fn keep_to_listed_outputs(version: &Version, plan: &Plan, outputs: &mut Vec<String>) -> Result<()> {
    let listed = &version.settings.outputs;
    if listed.is_empty() && plan.outputs.iter().all(|output| is_shown(&output.name)) {
        return Ok(());
    }
    let is_hidden = |name: &&String| !is_shown(name) || !(listed.is_empty() || listed.contains(*name));
    if let Some(name) = outputs.iter().find(is_hidden) {
        let listed = version.signature.outputs.iter().map(|output| &output.name);
        return Err(Error::invalid(format!("the model has no output {name:?}; it has {:?}", Vec::from_iter(listed))));
    }
    if outputs.is_empty() {
        outputs.extend(version.signature.outputs.iter().map(|output| output.name.clone()));
    }
    Ok(())
}
