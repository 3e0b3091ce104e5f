//! One batch on one rank: its collectives, and the failures that ranks share.

mod direct;
mod stretch;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_ir::{DType, Error, Result, View};
use millrace_ops::collective::{self, Agreement, Collective, DeviceStretch, DeviceTensors, Kind};
use parking_lot::Mutex;

use self::direct::{Placed, Route, describe};
use super::activity::Busy;
use super::circuit::Circuit;
use super::rounds::{self, Verdict, judge};
use super::wire::{Waiter, Wires, send_to_all};
use super::{Group, Hold, Work, ring};
use crate::frame;
use crate::proto::{Instance, Loss, Operand, Round};

/// Up to this size, operands go whole to every other rank, which takes one hop and not 2n - 1.
const INLINE_BYTES: usize = 64 << 10;
/// How often a rank that is computing looks for word of a failure.
const LISTEN_INTERVAL: Duration = Duration::from_millis(5);
/// An error can quote a program's names, which have any length, and a round has a limit.
const MAX_LOSS_CHARS: usize = 4096;

/// One request's part in a collective.
pub(super) struct Part<'a> {
    /// In the batch.
    pub position: usize,
    pub shape: &'a [usize],
    pub operand: &'a [u8],
    pub result: &'a mut [u8],
}

/// For one thread at a time. Every rank must [`Step::close`] it, or the others fail.
pub struct Step {
    rank: usize,
    state: Mutex<State>,
}

struct State {
    id: u64,
    wires: Wires,
    /// Until the circuit breaks or is handed on. That of a group of one has no wires, and is whole.
    has_circuit: bool,
    /// By position, its first error.
    fates: Vec<Option<Fate>>,
    /// For the next round.
    untold: Vec<Loss>,
    listened: Instant,
    route: Route,
    /// Until the step is closed.
    busy: Option<Busy>,
}

#[derive(Clone)]
struct Fate {
    error: Error,
    /// It is the ranks' disagreement, to which the runtime can add the node's name.
    is_dispute: bool,
}

impl Step {
    pub(super) fn new(group: Arc<Group>, rank: usize, id: u64, circuit: Circuit, batch: &[Work]) -> Arc<Self> {
        // Requests that run out of time fail in the ordinary way, and ranks get a while longer to say so.
        let patience = batch.iter().map(|work| work.timeout).max().unwrap_or_default() + group.contact.patience;
        let (now, busy) = (Instant::now(), Some(Busy::with_step(&group)));
        let wires = Wires { group, circuit, deadline: now + patience, waiter: Box::new(()), aside: None };
        let fates = vec![None; batch.len()];
        let state = State {
            id,
            wires,
            has_circuit: true,
            fates,
            untold: Vec::new(),
            listened: now,
            route: Route::Undecided,
            busy,
        };
        Arc::new(Self { rank, state: Mutex::new(state) })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn group(&self) -> Arc<Group> {
        self.state.lock().wires.group.clone()
    }

    pub fn set_waiter(&self, waiter: Box<dyn Waiter>) {
        self.state.lock().wires.waiter = waiter;
    }

    /// What the request at this position needs for its collectives.
    pub fn seat(self: &Arc<Self>, position: usize) -> Arc<dyn collective::Group> {
        Arc::new(Seat { step: self.clone(), position, merged: None })
    }

    /// Fails a request on every rank, and gives its first error (C11).
    pub fn fail(&self, position: usize, error: Error) -> Error {
        let mut state = self.state.lock();
        match &state.fates[position] {
            Some(fate) if fate.is_dispute && error.message.ends_with(&fate.error.message) => error,
            Some(fate) => fate.error.clone(),
            None => {
                state.lose(position, error.clone());
                error
            }
        }
    }

    /// Fails once the request has, on any rank.
    pub fn check(&self, position: usize) -> Result<()> {
        let mut state = self.state.lock();
        if state.listened.elapsed() > LISTEN_INTERVAL && state.busy.is_some() {
            state.attempt(State::listen);
        }
        state.fates[position].as_ref().map_or(Ok(()), |fate| Err(fate.error.clone()))
    }

    /// Runs a collective for several requests at once. [`Step::check`] then says which of them have results.
    fn exchange(&self, collective: Collective, dtype: DType, parts: Vec<Part<'_>>) {
        self.state.lock().attempt(|state| state.exchange(self.rank, collective, dtype, parts));
    }

    /// Waits until every rank has run all that it has. Only then does [`Step::check`] say that a request succeeded.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.route = Route::Undecided;
        state.attempt(|state| {
            while !state.round(self.rank, Round::default())?.0.is_over {}
            Ok(())
        });
        state.busy = None;
        state.wires.waiter = Box::new(());
        let group = state.wires.group.clone();
        let mut idle = group.idle_circuits.lock();
        if self.rank == 0 && !group.is_retired() {
            idle.extend(state.take_circuit());
        }
    }

    pub(super) fn take_circuit(&self) -> Option<Circuit> {
        let mut state = self.state.lock();
        state.take_circuit().filter(|_| state.busy.is_none())
    }

    pub(super) fn send_to_all(&self, slices: &[&[u8]]) -> Result<()> {
        let wires = &mut self.state.lock().wires;
        let mut sent = vec![0; wires.circuit.len()];
        let outcome = wires.drive(|wires| send_to_all(wires, slices, &mut sent));
        wires.come_back();
        outcome
    }
}

impl State {
    fn take_circuit(&mut self) -> Option<Circuit> {
        std::mem::take(&mut self.has_circuit).then(|| std::mem::take(&mut self.wires.circuit))
    }

    /// An error here is the circuit's. It fails every request, and closing the links tells the other ranks (C13).
    fn attempt(&mut self, talk: impl FnOnce(&mut Self) -> Result<()>) {
        if !self.has_circuit {
            return;
        }
        if let Err(error) = talk(self) {
            drop(self.take_circuit());
            self.fates
                .iter_mut()
                .for_each(|fate| _ = fate.get_or_insert(Fate { error: error.clone(), is_dispute: false }));
        }
        self.wires.come_back();
        self.listened = Instant::now();
    }

    /// Fails a request here, and has the next round say so.
    fn lose(&mut self, position: usize, error: Error) {
        let told = Error::new(error.kind, String::from_iter(error.message.chars().take(MAX_LOSS_CHARS)));
        self.untold.push(Loss { position: position as u32, failure: Some(told.into()) });
        self.fates[position].get_or_insert(Fate { error, is_dispute: false });
    }

    /// Takes scratch memory, or fails the requests that need it. This comes before a round, while they can still leave.
    fn hold(&mut self, bytes: usize, positions: impl Iterator<Item = usize>) -> Option<Hold> {
        if bytes == 0 {
            return None;
        }
        let held = self.wires.waiter.hold(bytes);
        held.map_err(|error| positions.for_each(|position| self.lose(position, error.clone()))).ok()
    }

    fn settle(&mut self, position: usize, rank: Option<usize>, error: Error) {
        let error = rank.map_or(error.clone(), |rank| error.within(format_args!("on rank {rank}")));
        if let Some(fate) = self.fates.get_mut(position) {
            fate.get_or_insert(Fate { error, is_dispute: rank.is_none() });
        }
    }

    /// Reads ahead, without waiting, what other ranks have sent for the next round.
    fn listen(&mut self) -> Result<()> {
        for index in 0..self.wires.circuit.len() {
            let wire = &mut self.wires.circuit[index];
            wire.receive_round();
            let (rank, losses) = (wire.rank, wire.next_round.as_ref().map(|round| round.losses.clone()));
            for Loss { position, failure } in losses.unwrap_or_default() {
                self.settle(position as usize, Some(rank), failure.unwrap_or_default().into());
            }
        }
        self.wires.check()
    }

    /// Gives the verdict, and the messages by rank.
    fn round(&mut self, rank: usize, mut own: Round) -> Result<(Verdict, Vec<Round>)> {
        (own.step, own.losses) = (self.id, std::mem::take(&mut self.untold));
        let (frame, mut sent) = (frame::encode(&own), vec![0; self.wires.circuit.len()]);
        self.wires.drive(|wires| {
            let is_sent = send_to_all(wires, &[&frame], &mut sent);
            wires.iter_mut().fold(is_sent, |all, wire| wire.receive_round() && all)
        })?;
        self.count(own.operands.iter().map(|operand| operand.data.len()).sum::<usize>() * sent.len());
        let mut rounds: Vec<_> = self.wires.circuit.iter_mut().filter_map(|wire| wire.next_round.take()).collect();
        rounds.insert(rank, own);
        // Traffic of one step is never taken for another's.
        if let Some(stranger) = rounds.iter().position(|round| round.step != self.id) {
            return Err(self.wires.group.lost(stranger, "it is in another step"));
        }
        let verdict = judge(&rounds);
        verdict.failed.iter().cloned().for_each(|(position, rank, error)| self.settle(position, rank, error));
        Ok((verdict, rounds))
    }

    fn exchange(&mut self, rank: usize, collective: Collective, dtype: DType, mut parts: Vec<Part<'_>>) -> Result<()> {
        let kind = collective.kind;
        let results = parts.iter().map(|part| part.result.len()).sum::<usize>();
        let scratch = ring::passing_shares(kind, self.wires.group.size()) * results;
        let _scratch = self.hold(scratch, parts.iter().map(|part| part.position));
        loop {
            parts.retain(|part| self.fates[part.position].is_none());
            if parts.is_empty() {
                return Ok(());
            }
            let has_data = parts.iter().map(|part| part.operand.len()).sum::<usize>() <= INLINE_BYTES;
            let sends_data = has_data && !matches!(kind, Kind::Broadcast { root } if root != rank);
            let operands = parts.iter().map(|part| Operand {
                data: if sends_data { Bytes::copy_from_slice(part.operand) } else { Bytes::new() },
                ..describe((part.position, part.shape))
            });
            let instance = Some(Instance::new(collective, dtype));
            let own = Round { instance, operands: operands.collect(), has_data, ..Round::default() };
            let (verdict, rounds) = self.round(rank, own)?;

            let agreed: Vec<_> = parts.extract_if(.., |part| verdict.agreed.contains(&part.position)).collect();
            if !rounds.iter().all(|round| round.has_data) {
                let sent = ring::run(&mut self.wires, rank, kind, dtype, agreed)?;
                self.count(sent);
                continue;
            }
            for part in agreed {
                let operands = rounds.iter().filter_map(|round| Some(&rounds::operand(round, part.position)?.data[..]));
                ring::combine(rank, kind, dtype, &operands.collect::<Vec<_>>(), part.result);
            }
        }
    }

    fn count(&self, sent_bytes: usize) {
        self.wires.group.contact.sent_bytes.fetch_add(sent_bytes as u64, Ordering::Relaxed);
    }
}

/// A request's place in a step, or that of several whose rows are one operand.
struct Seat {
    step: Arc<Step>,
    position: usize,
    merged: Option<Vec<(usize, Vec<usize>)>>,
}

impl Seat {
    fn place<'a>(&self, shapes: &[&'a [usize]]) -> Vec<Placed<'a>> {
        let position = |part: usize| self.merged.as_ref().map_or(self.position, |requests| requests[part].0);
        shapes.iter().enumerate().map(|(part, &shape)| (position(part), shape)).collect()
    }
}

impl fmt::Debug for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "request {} on rank {}", self.position, self.step.rank)
    }
}

impl collective::Group for Seat {
    fn exchange(&self, collective: Collective, operand: View<'_>, mut result: &mut [u8]) -> Result<()> {
        let (dtype, mut bytes) = (operand.dtype, operand.bytes());
        let Some(requests) = &self.merged else {
            let part = Part { position: self.position, shape: operand.shape, operand: bytes, result };
            self.step.exchange(collective, dtype, vec![part]);
            return self.check();
        };
        let parts = requests.iter().map(|(position, shape)| {
            let len = shape.iter().product::<usize>() * dtype.size();
            Some(Part {
                position: *position,
                shape,
                operand: bytes.split_off(..len)?,
                result: result.split_off_mut(..len)?,
            })
        });
        let parts = parts.collect::<Option<_>>().ok_or_else(|| Error::internal("merged rows do not add up"))?;
        self.step.exchange(collective, dtype, parts);
        Ok(())
    }

    fn exchange_on_device(
        &self,
        collective: Collective,
        dtype: DType,
        shapes: &[&[usize]],
        tensors: &mut dyn DeviceTensors,
    ) -> Result<()> {
        let (Step { rank, state }, offers) = (&*self.step, self.place(shapes));
        state.lock().attempt(|state| state.exchange_on_device(*rank, (collective, dtype), &offers, tensors));
        Ok(())
    }

    fn takes_stretches(&self) -> bool {
        self.step.state.lock().may_go_directly(self.step.rank)
    }

    fn run_stretch(&self, shapes: &[&[usize]], digest: [u8; 32], stretch: &mut dyn DeviceStretch) -> Agreement {
        let (Step { rank, state }, mut agreement) = (&*self.step, Agreement::Lost);
        state
            .lock()
            .attempt(|state| state.run_stretch(*rank, &self.place(shapes), digest, stretch).map(|it| agreement = it));
        agreement
    }

    fn check(&self) -> Result<()> {
        if self.merged.is_some() { Ok(()) } else { self.step.check(self.position) }
    }

    fn merged(&self, requests: Vec<(usize, Vec<usize>)>) -> Option<Arc<dyn collective::Group>> {
        Some(Arc::new(Self { step: self.step.clone(), position: self.position, merged: Some(requests) }))
    }
}
