//! Collectives whose tensors are on GPUs. They go directly, through NCCL, or else through the host and round the ring.
//!
//! Ranks make every choice by a vote, so that all make the same. Two NCCL kernels on a GPU could each wait for a peer
//! that is in the other, so a step takes the *turn* of each of its GPUs, and keeps those until it closes.

use std::time::Duration;

use millrace_ir::{DType, Error, Result};
use millrace_ops::collective::{Collective, Connection, DeviceTensors, Kind};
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
pub(super) type Offer<'a> = (usize, &'a [usize]);

impl State {
    pub(super) fn exchange_on_device(
        &mut self,
        rank: usize,
        (collective, dtype): (Collective, DType),
        offers: &[Offer<'_>],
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
            let operands = parts.iter().map(|&part| offers[part]).map(|(position, shape)| Operand {
                position: position as u32,
                shape: shape.iter().map(|&size| size as u64).collect(),
                ..Operand::default()
            });
            let is_off =
                matches!(self.route, Route::Staged) || matches!(group.connections.lock().get(&rank), Some(None));
            let (instance, operands) = (Some(Instance::new(collective, dtype)), operands.collect());
            let (verdict, rounds) =
                self.round(rank, Round { instance, operands, is_direct: !is_off, ..Round::default() })?;

            let agreed: Vec<_> = parts.extract_if(.., |part| verdict.agreed.contains(&offers[*part].0)).collect();
            if agreed.is_empty() {
                continue;
            }
            // A rank that stops part of the way may leave others in NCCL, so the next epoch connects afresh.
            let all_can = rounds.iter().all(|round| round.is_direct);
            if !(all_can && self.go_directly(rank, &agreed, tensors).map_err(|error| group.end(error))?) {
                self.stage(rank, (collective.kind, dtype), agreed.iter().map(|&part| (part, offers[part])), tensors)?;
            }
        }
    }

    /// Whether the parts have gone.
    fn go_directly(&mut self, rank: usize, parts: &[usize], tensors: &mut dyn DeviceTensors) -> Result<bool> {
        if matches!(self.route, Route::Undecided) {
            self.route = self.take_turns(rank)?.map_or(Route::Staged, |_turn| Route::Direct { _turn });
        }
        if matches!(self.route, Route::Staged) {
            return Ok(false);
        }
        let group = self.wires.group.clone();
        let known = group.connections.lock().remove(&rank);
        let mut connection = known.map_or_else(|| self.connect(rank, tensors), Ok)?;
        let has_gone = connection.is_some();
        if let Some(connection) = &mut connection {
            let exchanged = tensors.exchange(connection, parts, &mut || self.listen());
            exchanged.map_err(|error| unavailable(format!("NCCL was aborted on rank {rank}: {error}")))?;
        }
        group.connections.lock().insert(rank, connection);
        if !has_gone {
            self.route = Route::Staged;
        }
        Ok(has_gone)
    }

    /// The first rank that says no, if any does.
    fn vote(&mut self, rank: usize, is_direct: bool) -> Result<Option<usize>> {
        Ok(self.round(rank, Round { is_direct, ..Round::default() })?.1.iter().position(|round| !round.is_direct))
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
    fn connect(&mut self, rank: usize, tensors: &mut dyn DeviceTensors) -> Result<Option<Connection>> {
        self.wires.step_aside();
        let group = self.wires.group.clone();
        let ready = tensors.library().and_then(|name| Ok((name, (rank == 0).then(|| tensors.new_id()).transpose()?)));
        let connected = match self.all_have(rank, ready)? {
            Err(why) => Err(why),
            Ok((library, id)) => {
                let id = group.contact.runtime.block_on(group.share(0, rank, id.map(Into::into)))?;
                let connection = tensors.connect(&id, rank, group.size(), &mut || self.watch_for_refusal());
                self.all_have(rank, connection)?.map(|connection| (library, connection))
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
    fn all_have<T>(&mut self, rank: usize, own: Result<T>) -> Result<Result<T>> {
        let refuser = self.vote(rank, own.is_ok())?;
        Ok(own.and_then(|own| refuser.map_or(Ok(own), |rank| Err(self.refusal(rank)))))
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
        parts: impl Iterator<Item = (usize, Offer<'a>)>,
        tensors: &mut dyn DeviceTensors,
    ) -> Result<()> {
        let ranks = self.wires.group.size();
        let fetch = |(part, (position, shape)): (usize, Offer<'a>)| {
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
