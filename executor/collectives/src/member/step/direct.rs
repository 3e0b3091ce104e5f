//! Collectives whose tensors are on GPUs. They go directly, through NCCL, or else through the host and round the ring.
//!
//! Ranks make every choice by a vote, so that all make the same. Two NCCL kernels on a GPU could each wait for a peer
//! that is in the other, so a step takes the *turn* of each of its GPUs, and keeps those until it closes.

use std::time::Duration;

use millrace_ir::{DType, Error, Result};
use millrace_ops::collective::{Collective, Connection, Connector, DeviceTensors, Kind};
use tokio::sync::OwnedMutexGuard;

use super::{Part, State};
use crate::member::ring;
use crate::proto::{Instance, Operand, Round};
use crate::unavailable;

/// A step that waits longer for a turn goes round the ring, so a long step holds up no other.
const TURN_PATIENCE: Duration = Duration::from_secs(2);

pub(super) enum Route {
    Undecided,
    Direct { _turn: OwnedMutexGuard<()> },
    Staged,
}

/// A request's position in the batch, and its operand's shape.
pub(super) type Placed<'a> = (usize, &'a [usize]);

pub(super) fn describe((position, shape): Placed<'_>) -> Operand {
    Operand { position: position as u32, shape: shape.iter().map(|&size| size as u64).collect(), ..Operand::default() }
}

fn first_refuser(votes: &[Round]) -> Option<usize> {
    votes.iter().position(|vote| !vote.is_direct)
}

impl State {
    pub(super) fn exchange_on_device(
        &mut self,
        rank: usize,
        (collective, dtype): (Collective, DType),
        offers: &[Placed<'_>],
        tensors: &mut dyn DeviceTensors,
    ) -> Result<()> {
        let (group, mut parts) = (self.wires.group.clone(), Vec::from_iter(0..offers.len()));
        // The tensors may have to pass through the host: the operands, and then results and passing shares.
        let operands = offers.iter().map(|(_, shape)| shape.iter().product::<usize>() * dtype.size()).sum::<usize>();
        let copies = 1 + if matches!(collective.kind, Kind::AllGather { .. }) { group.size() } else { 1 };
        let _staging = self.hold(copies * operands, offers.iter().map(|offer| offer.0));
        loop {
            parts.retain(|&part| self.fates[offers[part].0].is_none());
            if parts.is_empty() {
                return Ok(());
            }
            let operands = parts.iter().map(|&part| describe(offers[part])).collect();
            let (instance, is_direct) = (Some(Instance::new(collective, dtype)), self.may_go_directly(rank));
            let (verdict, rounds) = self.round(rank, Round { instance, operands, is_direct, ..Round::default() })?;

            let agreed: Vec<_> = parts.extract_if(.., |part| verdict.agreed.contains(&offers[*part].0)).collect();
            if agreed.is_empty() {
                continue;
            }
            if rounds.iter().all(|round| round.is_direct) && self.open_route(rank, tensors.connector())? {
                self.go_directly(rank, |state, it| tensors.exchange(it, &agreed, &mut || state.listen()))?;
            } else {
                self.stage(rank, (collective.kind, dtype), agreed.iter().map(|&part| (part, offers[part])), tensors)?;
            }
        }
    }

    pub(super) fn may_go_directly(&self, rank: usize) -> bool {
        !matches!(self.route, Route::Staged) && !matches!(self.wires.group.connections.lock().get(&rank), Some(None))
    }

    /// Takes the turns and connects, if that has yet to be done. It says whether tensors can go directly.
    pub(super) fn open_route(&mut self, rank: usize, device: &dyn Connector) -> Result<bool> {
        let group = self.wires.group.clone();
        let mut open = || {
            if matches!(self.route, Route::Undecided) {
                self.route = self.take_turns(rank)?.map_or(Route::Staged, |_turn| Route::Direct { _turn });
            }
            if matches!(self.route, Route::Direct { .. }) && !group.connections.lock().contains_key(&rank) {
                group.keep_connection(rank, self.connect(rank, device)?);
            }
            Ok(())
        };
        open().map_err(|error| group.end(error))?;
        if !self.may_go_directly(rank) {
            self.route = Route::Staged;
        }
        Ok(matches!(self.route, Route::Direct { .. }))
    }

    /// A rank that stops part of the way may leave others in NCCL, so an error ends the epoch, and the next connects
    /// afresh.
    pub(super) fn go_directly(
        &mut self,
        rank: usize,
        work: impl FnOnce(&mut Self, &mut Connection) -> Result<()>,
    ) -> Result<()> {
        let group = self.wires.group.clone();
        let mut connection = group.connections.lock().remove(&rank).flatten().ok_or_else(|| group.why_ended())?;
        let aborted = |error| group.end(unavailable(format!("NCCL was aborted on rank {rank}: {error}")));
        work(self, &mut connection).map_err(aborted)?;
        group.keep_connection(rank, Some(connection));
        Ok(())
    }

    /// The first rank that says no, if any does.
    pub(super) fn vote(&mut self, rank: usize, is_direct: bool) -> Result<Option<usize>> {
        Ok(first_refuser(&self.round(rank, Round { is_direct, ..Round::default() })?.1))
    }

    fn take_turns(&mut self, rank: usize) -> Result<Option<OwnedMutexGuard<()>>> {
        let group = self.wires.group.clone();
        let gate = group.contact.turns[group.device(rank)].clone();
        let mut turn = gate.clone().try_lock_owned().ok();
        if self.vote(rank, turn.is_some())?.is_none() {
            return Ok(turn);
        }
        // Every group ranks its devices in the same order (C4), so steps that wait in that order form no circle.
        turn = None;
        for next in 0..group.size() {
            if next == rank {
                self.wires.step_aside();
                let wait = async { tokio::time::timeout(TURN_PATIENCE, gate.clone().lock_owned()).await.ok() };
                turn = group.contact.runtime.block_on(wait);
            }
            if self.vote(rank, next != rank || turn.is_some())?.is_some() {
                return Ok(None);
            }
        }
        Ok(turn)
    }

    /// Once an epoch. `None` if any rank cannot use NCCL, or fails its trial.
    fn connect(&mut self, rank: usize, device: &dyn Connector) -> Result<Option<Connection>> {
        self.wires.step_aside();
        let group = self.wires.group.clone();
        let ready = device.library().and_then(|name| Ok((name, if rank == 0 { device.new_id()? } else { Vec::new() })));
        // The id goes with the vote, so connecting does not depend on the leader.
        let nccl_id = ready.as_ref().map(|(_, id)| id.clone().into()).unwrap_or_default();
        let (_, votes) = self.round(rank, Round { is_direct: ready.is_ok(), nccl_id, ..Round::default() })?;
        let connected = match self.unless_refused(ready, first_refuser(&votes)) {
            Err(why) => Err(why),
            Ok((library, _)) => {
                let (id, ended) = (&votes[0].nccl_id, group.ended.clone());
                let lasts = move || if ended.is_cancelled() { Err(unavailable("the epoch has ended")) } else { Ok(()) };
                let connection =
                    device.connect(id, rank, group.size(), Box::new(lasts), &mut || self.watch_for_refusal());
                let refuser = self.vote(rank, connection.is_ok())?;
                self.unless_refused(connection, refuser).map(|connection| (library, connection))
            }
        };
        let (group, epoch) = (group.key(), group.epoch());
        match &connected {
            Ok((library, _)) => tracing::info!(group, epoch, rank, "GPU tensors go through {library}"),
            Err(Error { message: why, .. }) => {
                tracing::warn!(
                    group,
                    epoch,
                    rank,
                    why,
                    "GPU tensors are staged through the ring, and not sent by NCCL"
                );
            }
        }
        Ok(connected.ok().map(|(_, connection)| connection))
    }

    /// This rank's outcome, unless another rank's is a failure.
    fn unless_refused<T>(&self, own: Result<T>, refuser: Option<usize>) -> Result<T> {
        own.and_then(|own| refuser.map_or(Ok(own), |rank| Err(self.refusal(rank))))
    }

    /// NCCL would wait long for a rank that has already given up.
    fn watch_for_refusal(&mut self) -> Result<()> {
        self.listen()?;
        let refuser = self.wires.circuit.iter().find(|wire| wire.next_round.as_ref().is_some_and(|it| !it.is_direct));
        refuser.map_or(Ok(()), |wire| Err(self.refusal(wire.rank)))
    }

    fn refusal(&self, rank: usize) -> Error {
        unavailable(format!("{} cannot use NCCL, and its log says why", self.wires.group.table.name_ranks([rank])))
    }

    /// The others are waiting, so a part that cannot be read goes round all the same, and then fails.
    fn stage<'a>(
        &mut self,
        rank: usize,
        (kind, dtype): (Kind, DType),
        parts: impl Iterator<Item = (usize, Placed<'a>)>,
        tensors: &mut dyn DeviceTensors,
    ) -> Result<()> {
        let ranks = self.wires.group.size();
        let fetch = |(part, (position, shape)): (usize, Placed<'a>)| {
            let mut operand = vec![0; shape.iter().product::<usize>() * dtype.size()];
            let result_len = match kind {
                Kind::AllGather { .. } => operand.len() * ranks,
                Kind::ReduceScatter { .. } => operand.len() / ranks,
                _ => operand.len(),
            };
            (part, tensors.read_operand(part, &mut operand), (position, shape), operand, vec![0; result_len])
        };
        let mut staged: Vec<_> = parts.map(fetch).collect();
        let parts = staged.iter_mut().map(|(.., (position, shape), operand, result)| Part {
            position: *position,
            shape,
            operand,
            result,
        });
        let sent = ring::run(&mut self.wires, rank, kind, dtype, parts.collect())?;
        self.count(sent);
        for (part, read, (position, _), _, result) in staged {
            if let Err(error) = read.and_then(|()| tensors.write_result(part, &result)) {
                self.lose(position, error);
            }
        }
        Ok(())
    }
}
