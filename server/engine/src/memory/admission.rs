//! Keeps the inputs of requests from filling the memory that is needed to run them.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Charge, Ledger};
use crate::error::Result;

/// So much of each request is outside the share, so that large requests never hold up small ones.
const SMALL_BYTES: usize = 64 << 10;
const PERMIT_BYTES: usize = 4 << 10;
const WHAT: &str = "the request's inputs";

/// Inputs share a quarter of the limit. One request at a time may go past that, so that some request can always
/// finish arriving.
pub struct InputAdmission {
    ledger: Arc<Ledger>,
    share: Arc<Semaphore>,
    past_the_share: Arc<Semaphore>,
}

impl InputAdmission {
    pub fn new(ledger: Arc<Ledger>) -> Arc<Self> {
        let share = Arc::new(Semaphore::new(ledger.limit() / 4 / PERMIT_BYTES));
        Arc::new(Self { ledger, share, past_the_share: Arc::new(Semaphore::new(1)) })
    }

    pub fn enter(self: &Arc<Self>) -> InputCharge {
        InputCharge { charge: self.ledger.nothing(), admission: self.clone(), share: None, past_the_share: None }
    }
}

/// The memory of one request's body and inputs.
pub struct InputCharge {
    admission: Arc<InputAdmission>,
    charge: Charge,
    share: Option<OwnedSemaphorePermit>,
    past_the_share: Option<OwnedSemaphorePermit>,
}

impl InputCharge {
    pub fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    pub fn check_could_fit(&self, bytes: usize) -> Result<()> {
        self.admission.ledger.check_could_fit(bytes, WHAT)
    }

    /// Waits for room.
    pub async fn grow(&mut self, bytes: usize) -> Result<()> {
        let total = self.charge.bytes().saturating_add(bytes);
        self.check_could_fit(total)?;
        let held = self.share.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let wanted = total.saturating_sub(SMALL_BYTES).div_ceil(PERMIT_BYTES).saturating_sub(held);
        if wanted > 0 && self.past_the_share.is_none() {
            self.widen(u32::try_from(wanted).unwrap_or(u32::MAX)).await?;
        }
        self.charge.grow(bytes, WHAT).await
    }

    /// The memory, for the engine to hold with the inputs. The place in the share stays here.
    pub fn hand_over(&mut self) -> Charge {
        self.charge.split(usize::MAX)
    }

    pub fn shrink(&mut self, bytes: usize) {
        drop(self.charge.split(bytes));
    }

    async fn widen(&mut self, permits: u32) -> Result<()> {
        let InputAdmission { ledger, share, past_the_share } = &*self.admission;
        let give_up = self.charge.while_waiting(tokio::time::sleep(ledger.patience()));
        tokio::select! {
            biased;
            Ok(more) = share.clone().acquire_many_owned(permits) => match &mut self.share {
                Some(held) => held.merge(more),
                None => self.share = Some(more),
            },
            Ok(permit) = past_the_share.clone().acquire_owned() => self.past_the_share = Some(permit),
            () = give_up => return Err(ledger.no_room(WHAT)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::poll;

    use super::*;

    #[tokio::test]
    async fn large_requests_wait_for_the_share_and_small_ones_pass() {
        let admission = InputAdmission::new(Ledger::of(16 << 20));
        let [mut within, mut past, mut third, mut small] = [(); 4].map(|()| admission.enter());
        within.grow(4 << 20).await.unwrap();
        past.grow(8 << 20).await.unwrap();
        let mut waiting = pin!(third.grow(1 << 20));
        assert!(poll!(&mut waiting).is_pending());
        small.grow(SMALL_BYTES).await.unwrap();
        drop(within);
        waiting.await.unwrap();
    }
}
