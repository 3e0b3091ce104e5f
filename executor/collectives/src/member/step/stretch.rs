//! Several collectives that ranks check in one round, and then leave on their streams with the kernels between.

use std::time::Instant;

use bytes::Bytes;
use millrace_ir::Result;
use millrace_ops::collective::{Agreement, DeviceStretch, Offer, Peers, Terms};

use super::State;
use super::direct::{Placed, describe};
use crate::proto::{Instance, Round, Stretch};

impl State {
    /// The round is also the first collective's, so a rank that is at that alone, or is done, is judged as ever.
    pub(super) fn run_stretch(
        &mut self,
        rank: usize,
        first_operands: &[Placed<'_>],
        digest: [u8; 32],
        stretch: &mut dyn DeviceStretch,
    ) -> Result<Agreement> {
        if first_operands.iter().any(|&(position, _)| self.fates[position].is_some()) {
            return Ok(Agreement::Lost);
        }
        let Offer { first: (collective, dtype), schedule, outline, may_capture } = stretch.offer();
        // NVIDIA warns that graphs with NCCL in them can deadlock when a process has several of the ranks.
        let may_capture = may_capture && self.wires.group.table.node_count as usize == self.wires.group.size();
        let (schedule, outline) = (Bytes::from([schedule, digest].concat()), Bytes::copy_from_slice(&outline));
        let own = Round {
            instance: Some(Instance::new(collective, dtype)),
            operands: first_operands.iter().copied().map(describe).collect(),
            is_direct: self.may_go_directly(rank),
            stretch: Some(Stretch { schedule, outline, may_capture }),
            ..Round::default()
        };
        let (verdict, rounds) = self.round(rank, own)?;
        if !verdict.failed.is_empty() {
            return Ok(Agreement::Lost);
        }
        match terms(&rounds) {
            Some(terms) if self.open_route(rank, stretch.connector())? => {
                self.go_directly(rank, |state, it| stretch.run(it, terms, &mut Others { state, rank }))?;
                Ok(Agreement::Ran)
            }
            _ => Ok(Agreement::Apart),
        }
    }
}

/// `None` unless every rank offers the same.
fn terms(rounds: &[Round]) -> Option<Terms> {
    let (first, mut outline, mut may_capture) = (&rounds[0], blake3::Hasher::new(), true);
    for round in rounds {
        let stretch = round.stretch.as_ref()?;
        if !round.is_direct || round.operands != first.operands || stretch.schedule != first.stretch.as_ref()?.schedule
        {
            return None;
        }
        outline.update(&stretch.outline);
        may_capture &= stretch.may_capture;
    }
    Some(Terms { outline: outline.finalize().into(), may_capture })
}

struct Others<'a> {
    state: &'a mut State,
    rank: usize,
}

impl Peers for Others<'_> {
    fn check(&mut self) -> Result<()> {
        self.state.listen()
    }

    fn all_say(&mut self, yes: bool) -> Result<bool> {
        Ok(self.state.vote(self.rank, yes)?.is_none())
    }

    fn deadline(&self) -> Instant {
        self.state.wires.deadline
    }
}
