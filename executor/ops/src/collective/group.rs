//! What a collective operator asks of whatever joins the ranks.

use std::fmt::Debug;
use std::sync::Arc;

use millrace_ir::{DType, Error, Result, View};

use super::{Agreement, DeviceStretch, DeviceTensors, Reduction};

/// The other ranks, as one request on one rank sees them.
pub trait Group: Debug + Send + Sync {
    /// Does this rank's part of a collective, and returns once `result` is written.
    ///
    /// Ranks call this in one order, even with empty operands, and once a turn inside a loop. It must fail on all of
    /// them if they differ in `collective`, or in the operand's type or shape (C5), or if one ends without calling.
    ///
    /// The operand is flat here: the operator has laid its shares one after another, whatever the axis, and its shape
    /// serves only for agreement. `result` has the operand's type and is aligned for it.
    fn exchange(&self, collective: Collective, operand: View<'_>, result: &mut [u8]) -> Result<()>;

    /// As [`Self::exchange`], with a part and an operand's shape for each of this group's requests. Their own
    /// [`Group::check`] then says which have results.
    fn exchange_on_device(&self, _: Collective, _: DType, _: &[&[usize]], _: &mut dyn DeviceTensors) -> Result<()> {
        Err(Error::internal("the group takes only tensors that are on the host"))
    }

    /// Whether [`Self::run_stretch`] is worth trying.
    fn takes_stretches(&self) -> bool {
        false
    }

    /// Checks all the collectives of a stretch at once, and runs it if the ranks agree.
    ///
    /// `shapes` are for its first collective, as in [`Self::exchange_on_device`]. `digest` is a hash of the requests
    /// and shapes of them all.
    fn run_stretch(&self, _shapes: &[&[usize]], _digest: [u8; 32], _: &mut dyn DeviceStretch) -> Agreement {
        Agreement::Apart
    }

    /// Fails once the request has failed on any rank (C11).
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// The group for one operand that holds several requests' rows, given each one's position in the batch and shape.
    ///
    /// Its exchange succeeds though some of them fail, which their own [`Group::check`] then says.
    fn merged(&self, _requests: Vec<(usize, Vec<usize>)>) -> Option<Arc<dyn Group>> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Collective {
    /// Names the operator within its program, alike on every rank (C1, C15).
    pub instance: u32,
    pub kind: Kind,
}

/// An `axis` is only for ranks to agree on. Reductions are those of [`Reduction::apply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The reduction of the operands, with the same bits on every rank.
    AllReduce { reduction: Reduction },
    /// The operands, one after another in rank order.
    AllGather { axis: usize },
    /// This rank's equal share of the reduction.
    ReduceScatter { reduction: Reduction, axis: usize },
    /// This rank's share of each operand, in rank order.
    AllToAll { axis: usize },
    /// The root's operand.
    Broadcast { root: usize },
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce { .. } => "AllReduce",
            Self::AllGather { .. } => "AllGather",
            Self::ReduceScatter { .. } => "ReduceScatter",
            Self::AllToAll { .. } => "AllToAll",
            Self::Broadcast { .. } => "Broadcast",
        }
    }

    pub fn reduction(self) -> Option<Reduction> {
        match self {
            Self::AllReduce { reduction } | Self::ReduceScatter { reduction, .. } => Some(reduction),
            _ => None,
        }
    }

    pub fn axis(self) -> Option<usize> {
        match self {
            Self::AllGather { axis } | Self::ReduceScatter { axis, .. } | Self::AllToAll { axis } => Some(axis),
            _ => None,
        }
    }
}
