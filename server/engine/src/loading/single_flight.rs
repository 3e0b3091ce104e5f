//! Values that are made once however many ask at once, and found again for as long as somebody holds them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::error::Result;

enum Slot<T> {
    Making(Shared<BoxFuture<'static, Result<Arc<T>>>>),
    Made(Weak<T>),
}

pub struct SingleFlight<T> {
    slots: Arc<Mutex<HashMap<String, Slot<T>>>>,
}

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self { slots: Arc::default() }
    }
}

impl<T: Send + Sync + 'static> SingleFlight<T> {
    /// A failure reaches all who were waiting, and is then forgotten.
    pub async fn get_or_make(
        &self,
        key: String,
        make: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Arc<T>> {
        let flight = {
            let mut slots = self.slots.lock();
            if let Some(Slot::Made(made)) = slots.get(&key)
                && let Some(made) = made.upgrade()
            {
                return Ok(made);
            }
            if let Some(Slot::Making(flight)) = slots.get(&key) {
                flight.clone()
            } else {
                // A task of its own, or a value whose callers had all left would be held here for ever.
                let task = tokio::spawn(Self::make_and_record(self.slots.clone(), key.clone(), make));
                let flight = task.map(|outcome| outcome?).boxed().shared();
                slots.insert(key, Slot::Making(flight.clone()));
                flight
            }
        };
        flight.await
    }

    async fn make_and_record(
        slots: Arc<Mutex<HashMap<String, Slot<T>>>>,
        key: String,
        make: impl Future<Output = Result<T>>,
    ) -> Result<Arc<T>> {
        let outcome = make.await.map(Arc::new);
        let mut slots = slots.lock();
        // Only when the table is full, so that a value's cost does not grow with their number.
        if slots.len() >= slots.capacity() {
            slots.retain(|_, slot| !matches!(slot, Slot::Made(made) if made.strong_count() == 0));
            let live = slots.len();
            slots.reserve(live);
        }
        match &outcome {
            Ok(made) => slots.insert(key, Slot::Made(Arc::downgrade(made))),
            Err(_) => slots.remove(&key),
        };
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    async fn slowly(outcome: Result<u32>) -> Result<u32> {
        tokio::task::yield_now().await;
        outcome
    }

    #[tokio::test]
    async fn a_value_is_shared_while_it_is_held() {
        let flights = SingleFlight::default();
        let ask = |value| flights.get_or_make("key".into(), slowly(Ok(value)));
        let (first, second) = tokio::join!(biased; ask(1), ask(2));
        assert_eq!([&first, &second, &ask(3).await].map(|each| **each.as_ref().unwrap()), [1, 1, 1]);
        drop((first, second));
        assert_eq!(*ask(4).await.unwrap(), 4);
    }

    #[tokio::test]
    async fn a_value_that_nobody_waits_for_any_more_is_dropped() {
        let (flights, (held, dropped)) = (SingleFlight::default(), tokio::sync::oneshot::channel::<()>());
        assert!(flights.get_or_make("key".into(), async { Ok(held) }).now_or_never().is_none());
        assert!(dropped.await.is_err());
    }

    #[tokio::test]
    async fn a_failure_is_shared_and_then_forgotten() {
        let flights = SingleFlight::default();
        let ask = |outcome| flights.get_or_make("key".into(), slowly(outcome));
        let (first, second) = tokio::join!(biased; ask(Err(Error::invalid("no"))), ask(Ok(2)));
        assert!(first.is_err() && second.is_err());
        assert_eq!(*ask(Ok(3)).await.unwrap(), 3);
    }
}
