//! The one inference function. Transports decode into it and encode out of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::Group;
use millrace_ir::{Plan, Tensor};
use millrace_runtime::{Profile, Request};

use crate::cache::{Loaded, LocalBlobs};
use crate::error::{Code, Error, Result};
use crate::keys::Caller;
use crate::memory::Charge;
use crate::models::{Files, Version, Which, reshape_all};
use crate::protocol::Ranking;
use crate::scheduler::{Finished, Outcome, Place, Task};
use crate::sequences::{FirstState, SequenceStep, Turn};
use crate::service::Service;

/// Keeps a deadline within what a clock can hold.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Default)]
pub struct Inference {
    pub inputs: Vec<(String, Tensor)>,
    /// Empty means all.
    pub outputs: Vec<String>,
    pub rankings: Vec<Ranking>,
    pub timeout: Option<Duration>,
    /// 1 is first, and 0 is last.
    pub priority: u64,
    pub sequence: Option<SequenceStep>,
    /// The version that the request names, if any.
    pub which: Option<Which>,
    /// What the transport holds for it on the ledger.
    pub input_bytes: usize,
    /// Where to record each step. The request then runs alone.
    pub profile: Option<Arc<Profile>>,
}

impl Inference {
    /// With `classes` above 0, the answer has the output's best classes in its place.
    pub fn ask_for(&mut self, output: String, classes: Option<u64>) {
        if let Some(classes @ 1..) = classes {
            self.rankings.push(Ranking { output: self.outputs.len(), classes: classes as usize });
        }
        self.outputs.push(output);
    }
}

pub struct Answer {
    pub version: Arc<Version>,
    /// In the order asked.
    pub outputs: Vec<(String, Tensor)>,
    /// The outputs' memory, to be held until they are sent.
    pub charge: Charge,
    pub queued: Duration,
    pub ran: Duration,
}

/// A request's claim on the scheduler.
#[derive(Clone, Copy)]
pub struct Terms {
    pub priority: u64,
    pub arrived: Instant,
    pub deadline: Instant,
    /// What its own inputs hold while it waits.
    pub input_bytes: usize,
}

impl Service {
    /// Dropping the future takes the request off its queue, or stops its run.
    ///
    /// A sequence stays on its version, which then replaces `version`. Its state moves on only if `encode` succeeds.
    pub async fn infer<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        version: &mut Arc<Version>,
        mut inference: Inference,
        encode: impl FnOnce(Answer) -> F,
    ) -> Result<T> {
        version.check_not_unloaded()?;
        let rankings = std::mem::take(&mut inference.rankings);
        let timeout = inference.timeout.unwrap_or(self.limits.request_timeout).min(LONGEST_TIMEOUT);
        let arrived = Instant::now();
        let terms = Terms {
            priority: inference.priority.wrapping_sub(1),
            arrived,
            deadline: arrived + timeout,
            input_bytes: inference.input_bytes,
        };
        let answered = tokio::time::timeout_at(terms.deadline.into(), self.answer(caller, version, inference, terms));
        let (mut answer, rows, sequence) = match answered.await {
            // The run may notice the deadline before the timer does.
            Err(_) | Ok(Err(Error { code: Code::DeadlineExceeded, .. })) => Err(Code::DeadlineExceeded.error(format!(
                "no answer within {}; allow more with the timeout parameter (microseconds) or --request-timeout",
                humantime::format_duration(timeout)
            ))),
            Ok(answered) => answered,
        }?;
        version.line.counters.computed(rows, answer.queued, answer.ran);
        if !rankings.is_empty() {
            Box::pin(self.classify(&mut answer, rankings)).await?;
        }
        let Some((turn, state)) = sequence else { return encode(answer).await };
        let charge = answer.charge.split(state.iter().map(Tensor::size_bytes).sum());
        let tied = self.cpu.ledger.tie(charge.bytes());
        let reply = encode(answer).await?;
        drop(tied);
        turn.succeed(version.clone(), state, charge, &self.cpu.ledger);
        Ok(reply)
    }

    async fn answer(
        &self,
        caller: &Caller,
        version: &mut Arc<Version>,
        Inference { mut inputs, mut outputs, sequence, which, profile, .. }: Inference,
        mut terms: Terms,
    ) -> Result<(Answer, usize, Option<(Turn<'_>, Vec<Tensor>)>)> {
        let mut place = version.line.join().ok_or_else(|| queue_is_full(version))?;
        let waiting = sequence.as_ref().map(|_| self.cpu.ledger.tie(terms.input_bytes));
        let turn = self.sequences.turn(&caller.id, version, which, sequence).await?;
        let carried = turn.as_ref().and_then(Turn::carried);
        if let Some((own, _)) = carried {
            *version = own.clone();
            place = version.line.rejoin();
        }
        let rows = if version.has_batch_axis { version.signature.fit_batch(&mut inputs)? } else { 1 };
        self.cpu.ledger.give_way().await;
        let loaded = version.load(&self.loader).await?;

        reshape_all(&version.settings.reshape_inputs, &mut inputs, "input", Code::InvalidRequest)?;
        keep_to_listed_outputs(version, &mut outputs)?;
        let pairs = &version.settings.state;
        let (mut shown, mut _zeros_charge) = (usize::MAX, None);
        if !pairs.is_empty() {
            if let Some((name, _)) = inputs.iter().find(|(name, _)| pairs.iter().any(|pair| pair.input == *name)) {
                return Err(Error::invalid(format!("input {name:?} is state, which the server holds; leave it out")));
            }
            let state = match carried {
                Some((_, state)) => state.to_vec(),
                None => {
                    let files = Files { content: &version.content, at_hand: &LocalBlobs::new() };
                    let read = || Box::pin(self.read_initial_state(pairs, &loaded.plan, files));
                    let values = version.initial_state.get_or_try_init(read).await?;
                    let first = FirstState::new(pairs, &loaded.plan, values, &inputs)?;
                    _zeros_charge = Some(self.cpu.ledger.take(first.size_bytes(), "the sequence's state").await?);
                    terms.input_bytes += first.size_bytes();
                    first.make()?
                }
            };
            inputs.extend(pairs.iter().map(|pair| pair.input.clone()).zip(state));
            shown = fetch_state_too(version, &loaded.plan, &mut outputs)?;
        }

        drop(waiting);
        let mut request = Request::new(&loaded.plan, inputs, &outputs)?;
        request.control.profile = profile;
        let names: Vec<String> = request.output_names().map(String::from).collect();
        let Finished { outputs, charge, queued, ran } = match version.settings.ranks {
            1 => self.run(version, &loaded, place, request, terms, None).await?,
            _ => Box::pin(self.run_on_ranks(version, &loaded, place, request, terms)).await?,
        };
        let mut outputs: Vec<_> = names.into_iter().zip(outputs).collect();
        let state = pairs.iter().map(|pair| loaded.plan.carrier(&pair.output));
        let state = state.filter_map(|carrier| outputs.iter().find(|(name, _)| *name == carrier));
        let sequence = turn.map(|turn| (turn, state.map(|(_, tensor)| tensor.clone()).collect()));
        outputs.truncate(shown);
        reshape_all(&version.settings.reshape_outputs, &mut outputs, "output", Code::ExecutionFailed)?;
        Ok((Answer { version: version.clone(), outputs, charge, queued, ran }, rows, sequence))
    }

    /// Runs a request, and runs it again if it is handed back, once there is room. With a group, this is its rank 0.
    pub async fn run(
        &self,
        version: &Version,
        loaded: &Arc<Loaded>,
        mut place: Place,
        mut request: Request,
        Terms { priority, arrived, deadline, input_bytes }: Terms,
        group: Option<Arc<Group>>,
    ) -> Result<Finished> {
        let device = self.device_of(loaded);
        let weights_bytes = loaded.weights_bytes;
        let mut model = match loaded.resident() {
            Some(model) => model,
            None => {
                let _tied = device.ledger.tie(input_bytes);
                self.loader.reload(loaded).await?
            }
        };
        let (mut reserved, mut was_short, mut tries) = (None, false, 0);
        loop {
            let task = Task {
                place,
                model,
                weights_bytes,
                input_bytes,
                request,
                priority,
                arrived,
                deadline,
                reserved: reserved.take(),
                group: group.clone(),
            };
            let bytes;
            (request, bytes) = match device.run(task).await? {
                Outcome::Finished(finished) => return Ok(finished),
                Outcome::HandedBack { request, bytes } => (request, bytes),
            };
            place = version.line.rejoin();
            // It does not hold its model while it waits its turn, so those ahead of it can evict that.
            let _tied = device.ledger.tie(input_bytes);
            if group.is_some() && bytes == 0 && tries > 0 {
                // The room that it lacks is on another node, perhaps held by a step that lacks room on this one.
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..=1 << tries.min(8)))).await;
            }
            tries += 1;
            let _gathering = if bytes > 0 { Some(device.gathering.lock().await) } else { None };
            model = self.loader.reload(loaded).await?;
            let _tied = device.ledger.tie(if bytes > 0 { weights_bytes } else { 0 });
            let working_memory = reserved.insert(device.ledger.take(bytes, "the request's working memory").await?);
            if std::mem::replace(&mut was_short, bytes > 0) {
                // With no margin, a run that keeps growing would be begun again for every step.
                working_memory.try_grow(bytes / 2);
            }
        }
    }
}

fn keep_to_listed_outputs(version: &Version, outputs: &mut Vec<String>) -> Result<()> {
    let listed = &version.settings.outputs;
    if listed.is_empty() {
        return Ok(());
    }
    if let Some(name) = outputs.iter().find(|name| !listed.contains(*name)) {
        return Err(Error::invalid(format!("the model has no output {name:?}; it has {:?}", Vec::from_iter(listed))));
    }
    if outputs.is_empty() {
        outputs.extend(version.signature.outputs.iter().map(|output| output.name.clone()));
    }
    Ok(())
}

/// Adds the state's outputs after those that the client is to see, and says how many those are.
fn fetch_state_too(version: &Version, plan: &Plan, outputs: &mut Vec<String>) -> Result<usize> {
    if let Some(name) = outputs.iter().find(|name| plan.carriers.contains(name)) {
        return Err(Error::invalid(format!("the model has no output {name:?}")));
    }
    if outputs.is_empty() {
        outputs.extend(version.signature.outputs.iter().map(|output| output.name.clone()));
    }
    let shown = outputs.len();
    for carrier in version.settings.state.iter().map(|pair| plan.carrier(&pair.output)) {
        if !outputs.contains(&carrier) {
            outputs.push(carrier);
        }
    }
    Ok(shown)
}

pub fn queue_is_full(version: &Version) -> Error {
    Code::Overloaded.error(format!(
        "{version} already has {} requests waiting, which is its max_queue; try again shortly",
        version.settings.max_queue
    ))
}
