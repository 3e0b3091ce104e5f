//! What ranks conclude from a round. Each has the same messages, so each concludes the same (C5, C11, C15).

use millrace_ir::{Error, ErrorKind};

use crate::instance::disagreement;
use crate::proto::{Operand, Round};

/// Requests are named by their positions in the batch.
#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// Those that fail on every rank, each with the rank that it failed on, unless it is the ranks' disagreement.
    pub failed: Vec<(usize, Option<usize>, Error)>,
    /// Those for which the collective goes ahead.
    pub agreed: Vec<usize>,
    /// No rank has more to run.
    pub is_over: bool,
}

pub fn operand(round: &Round, position: usize) -> Option<&Operand> {
    round.operands.iter().find(|operand| operand.position as usize == position)
}

/// Every round settles something, so a step's rounds end. A request that is neither failed nor agreed is offered again.
pub fn judge(rounds: &[Round]) -> Verdict {
    let mut verdict = Verdict { is_over: rounds.iter().all(|round| round.instance.is_none()), ..Verdict::default() };
    for (rank, round) in rounds.iter().enumerate() {
        let losses = round.losses.iter().filter_map(|loss| Some((loss.position as usize, loss.failure.clone()?)));
        verdict.failed.extend(losses.map(|(position, failure)| (position, Some(rank), failure.into())));
    }
    let offered = |round: &Round| round.operands.iter().map(|operand| operand.position as usize).collect::<Vec<_>>();
    let is_alive = |position: &usize| verdict.failed.iter().all(|failed| failed.0 != *position);
    verdict.agreed =
        offered(&rounds[0]).into_iter().filter(is_alive).filter(|&it| dispute(rounds, it).is_none()).collect();

    // A rank that has just lost a request is ahead of the others for that reason, and they will catch up.
    if verdict.failed.is_empty()
        && verdict.agreed.is_empty()
        && let Some(position) = rounds.iter().flat_map(offered).min()
    {
        let why = dispute(rounds, position).unwrap_or_default();
        verdict.failed.push((position, None, Error::new(ErrorKind::ExecutionFailed, why)));
    }
    // A stretch runs whole or not at all. Its ranks offer the collective alone next, if they have to.
    if rounds.iter().any(|round| round.stretch.is_some()) {
        verdict.agreed.clear();
    }
    verdict
}

fn dispute(rounds: &[Round], position: usize) -> Option<String> {
    let offer = |rank: usize| Some((rounds[rank].instance.as_ref()?, &operand(&rounds[rank], position)?.shape[..]));
    let ranks = || 0..rounds.len();
    match ranks().map(offer).collect::<Option<Vec<_>>>() {
        Some(offers) => disagreement(&offers),
        None => {
            let (present, kind) = ranks().find_map(|rank| Some((rank, &offer(rank)?.0.kind)))?;
            let absent = ranks().find(|&rank| offer(rank).is_none())?;
            Some(format!("the ranks disagree on what to run: rank {present} is at {kind}, and rank {absent} is not"))
        }
    }
}
