//! A key's limits, and how much of them it has used on this server.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Code, Error, Result};
use crate::metrics::KeyMetrics;

const MINUTE: Duration = Duration::from_secs(60);
/// Half of a server's, so that one key leaves room for the others.
const MOST_BACKGROUND_UPLOADS: u32 = 8;

/// Each server counts for itself. A limit that is left out does not apply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct KeyLimits {
    /// On all routes together. A minute's worth may come at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schema(value_type = Option<u32>, minimum = 1, nullable = false))]
    pub requests_per_minute: Option<NonZeroU32>,
    /// Those that models read and generate. A request that passes it is finished, and later ones wait for longer.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schema(value_type = Option<u32>, minimum = 1, nullable = false))]
    pub tokens_per_minute: Option<NonZeroU32>,
    /// A request counts until its reply has been sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schema(value_type = Option<u32>, minimum = 1, nullable = false))]
    pub concurrent_requests: Option<NonZeroU32>,
}

impl KeyLimits {
    pub fn by_name(self) -> [(&'static str, Option<NonZeroU32>); 3] {
        [
            ("requests_per_minute", self.requests_per_minute),
            ("tokens_per_minute", self.tokens_per_minute),
            ("concurrent_requests", self.concurrent_requests),
        ]
    }
}

/// A token bucket that holds a minute's worth, kept as the time when it will be full again.
struct Bucket {
    per_minute: NonZeroU32,
    full_at: Instant,
}

impl Bucket {
    fn refill_time(&self, count: usize) -> Duration {
        MINUTE * count.try_into().unwrap_or(u32::MAX) / self.per_minute.get()
    }

    /// How long until it holds one.
    fn wait(&self, now: Instant) -> Option<Duration> {
        let wait = (self.full_at.saturating_duration_since(now) + self.refill_time(1)).saturating_sub(MINUTE);
        Some(wait).filter(|wait| !wait.is_zero())
    }

    /// It may go into debt.
    fn take(&mut self, count: usize, now: Instant) {
        self.full_at = self.full_at.max(now) + self.refill_time(count);
    }
}

struct Used {
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    in_flight: u32,
}

pub struct Quota {
    pub limits: KeyLimits,
    used: Mutex<Used>,
    background_uploads: Arc<Semaphore>,
    pub(super) metrics: Arc<KeyMetrics>,
}

/// Counts a request as in flight.
pub struct Permit(Arc<Quota>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.used.lock().in_flight -= 1;
    }
}

impl Quota {
    pub(super) fn new(limits: KeyLimits, metrics: Arc<KeyMetrics>) -> Arc<Self> {
        let bucket = |limit: Option<_>| limit.map(|per_minute| Bucket { per_minute, full_at: Instant::now() });
        let (requests, tokens) = (bucket(limits.requests_per_minute), bucket(limits.tokens_per_minute));
        let uploads = limits.concurrent_requests.map_or(u32::MAX, NonZeroU32::get).min(MOST_BACKGROUND_UPLOADS);
        let background_uploads = Arc::new(Semaphore::new(uploads as usize));
        Arc::new(Self {
            limits,
            used: Mutex::new(Used { requests, tokens, in_flight: 0 }),
            background_uploads,
            metrics,
        })
    }

    /// Counted apart from its requests, so that a key which may have only one can still ask how its upload is doing.
    pub(crate) fn admit_background_upload(&self) -> Option<OwnedSemaphorePermit> {
        self.background_uploads.clone().try_acquire_owned().ok()
    }

    /// A request that is refused uses none of the limits. Only a key with `concurrent_requests` gets a permit.
    pub fn admit(self: &Arc<Self>) -> Result<Option<Permit>> {
        let permit = if self.limits == KeyLimits::default() { None } else { self.admit_at(Instant::now())? };
        self.metrics.requests.inc();
        Ok(permit)
    }

    fn admit_at(self: &Arc<Self>, now: Instant) -> Result<Option<Permit>> {
        let (mut used, most) = (self.used.lock(), self.limits.concurrent_requests);
        let waits = [
            used.requests.as_ref().and_then(|bucket| bucket.wait(now)),
            used.tokens.as_ref().and_then(|bucket| bucket.wait(now)),
            most.filter(|most| used.in_flight >= most.get()).map(|_| Duration::ZERO),
        ];
        self.check(waits)?;
        used.requests.iter_mut().for_each(|bucket| bucket.take(1, now));
        used.in_flight += u32::from(most.is_some());
        Ok(most.map(|_| Permit(self.clone())))
    }

    /// Takes the tokens that a model is about to read, unless requests that were admitted with this one have used all.
    pub fn take_tokens(&self, count: usize) -> Result<()> {
        if self.limits.tokens_per_minute.is_some()
            && let Some(bucket) = &mut self.used.lock().tokens
        {
            let now = Instant::now();
            self.check([None, bucket.wait(now), None])?;
            bucket.take(count, now);
        }
        self.metrics.tokens.inc_by(count as u64);
        Ok(())
    }

    /// Refuses in the name of the limit with the longest wait. `waits` are in the order of [`KeyLimits::by_name`].
    fn check(&self, waits: [Option<Duration>; 3]) -> Result<()> {
        let passed = self.limits.by_name().into_iter().zip(waits);
        let longest = passed.filter_map(|((name, limit), wait)| Some((wait?, name, limit?))).max();
        let Some((wait, name, limit)) = longest else { return Ok(()) };
        self.metrics.refusals.inc();
        let seconds = NonZeroU32::new(wait.as_secs_f64().ceil() as u32).unwrap_or(NonZeroU32::MIN);
        let message = format!("this key has reached its limit of {limit} {name}; try again in {seconds} s");
        Err(Error { retry_after_seconds: Some(seconds), ..Code::Overloaded.error(message) })
    }

    /// For a request that is under way, which is finished even so.
    pub fn count_tokens(&self, count: usize) {
        self.metrics.tokens.inc_by(count as u64);
        if self.limits.tokens_per_minute.is_some() {
            self.used.lock().tokens.iter_mut().for_each(|bucket| bucket.take(count, Instant::now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota(limits: &str) -> (Arc<Quota>, impl Fn(u64) -> Instant + use<>) {
        let (quota, start) = (Quota::new(serde_json::from_str(limits).unwrap(), Arc::default()), Instant::now());
        (quota, move |seconds| start + Duration::from_secs(seconds))
    }

    fn wait(outcome: Result<Option<Permit>>) -> Option<u32> {
        outcome.err().map(|error| error.retry_after_seconds.unwrap().get())
    }

    #[test]
    fn a_minute_s_requests_may_come_at_once_and_then_come_back_evenly() {
        let (quota, after) = quota(r#"{"requests_per_minute": 6}"#);
        let admitted = |seconds| (0..100).filter(|_| quota.admit_at(after(seconds)).is_ok()).count();
        assert_eq!(admitted(0), 6);
        assert_eq!([0, 4, 9].map(|seconds| wait(quota.admit_at(after(seconds)))), [10, 6, 1].map(Some));
        assert_eq!([10, 40, 9000].map(admitted), [1, 3, 6]);
    }

    #[test]
    fn tokens_past_the_limit_are_a_debt_and_the_longest_wait_is_named() {
        let (quota, after) = quota(r#"{"tokens_per_minute": 60, "requests_per_minute": 1}"#);
        assert_eq!(wait(quota.admit_at(after(0))), None);
        quota.used.lock().tokens.as_mut().unwrap().take(300, after(0));
        let refusal = quota.admit_at(after(0)).err().unwrap();
        assert!(refusal.message.contains("60 tokens_per_minute; try again in 241 s"), "{refusal}");
        assert_eq!([240, 241].map(|seconds| wait(quota.admit_at(after(seconds)))), [Some(1), None]);
    }

    #[test]
    fn of_requests_that_were_admitted_together_only_the_first_passes_the_limit_of_tokens() {
        let (quota, _) = quota(r#"{"tokens_per_minute": 10}"#);
        assert!((0..3).all(|_| quota.admit().is_ok()));
        assert_eq!([9, 500, 1].map(|count| quota.take_tokens(count).is_ok()), [true, true, false]);
        assert_eq!(quota.metrics.tokens.get(), 509);
    }

    #[test]
    fn a_place_is_free_again_once_its_permit_is_dropped() {
        let (quota, after) = quota(r#"{"concurrent_requests": 2, "requests_per_minute": 3}"#);
        let [first, _second] = [(); 2].map(|()| quota.admit_at(after(0)).unwrap());
        assert_eq!([(); 2].map(|()| wait(quota.admit_at(after(0)))), [Some(1); 2]);
        drop(first);
        assert_eq!(wait(quota.admit_at(after(0))), None);
    }
}
