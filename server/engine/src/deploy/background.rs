//! Uploads that go on after their reply. Their progress is in the store, so that any replica can report it.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use millrace_store::{Store, UploadRecord};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::catalog::Version;
use crate::error::{Code, Error, Result};
use crate::keys::Quota;

/// Each holds its files on disk. More are answered when they end, as if they had not asked.
const MOST_AT_ONCE: u32 = 16;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// An upload that has not been renewed for so long has lost its server.
const LEASE: Duration = Duration::from_secs(90);

/// The version, and whether it is new.
type Deployed = Result<(Arc<Version>, bool)>;

pub enum Started {
    Ended(Deployed),
    Running { id: String },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Stored { version: u64, is_new: bool },
    Refused(Error),
}

pub struct BackgroundUploads {
    store: Store,
    places: Arc<Semaphore>,
}

impl BackgroundUploads {
    pub(crate) fn new(store: Store) -> Self {
        Self { store, places: Arc::new(Semaphore::new(MOST_AT_ONCE as usize)) }
    }

    /// Waits so long for a deployment to end, and then leaves it running.
    pub async fn start(
        &self,
        quota: &Quota,
        model: String,
        wait: Duration,
        deploy: impl Future<Output = Deployed> + Send + 'static,
    ) -> Started {
        let place = quota.admit_background_upload().zip(self.places.clone().try_acquire_owned().ok());
        let Some(place) = place.map(Arc::new) else {
            return Started::Ended(deploy.await);
        };
        // The task keeps the place even if the client leaves.
        let kept = place.clone();
        let task = tokio::spawn(async move { (deploy.await, kept).0 });
        let mut deploy = Box::pin(async { task.await? });
        if !wait.is_zero()
            && let Ok(ended) = timeout(wait, &mut deploy).await
        {
            return Started::Ended(ended);
        }
        let progress = Progress { store: self.store.clone(), model, id: format!("{:032x}", fastrand::u128(..)) };
        if progress.report(None).await.is_ok() {
            let id = progress.id.clone();
            tokio::spawn(async move {
                progress.follow(deploy).await;
                drop(place);
            });
            return Started::Running { id };
        }
        Started::Ended(deploy.await)
    }

    /// `None` while it runs.
    pub async fn outcome(&self, model: &str, id: &str) -> Result<Option<Outcome>> {
        let is_id = id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let record = if is_id { self.store.upload(model, id).await? } else { None };
        let unknown =
            || Code::NotFound.error(format!("model {model:?} has no such upload; a status is kept for a day"));
        let UploadRecord { outcome, renewed_at } = record.ok_or_else(unknown)?;
        let failed = |why: &str| {
            let advice = "upload it again, which changes nothing if it was stored";
            Outcome::Refused(Code::Unavailable.error(format!("{why}; {advice}")))
        };
        Ok(match outcome {
            Some(json) => Some(serde_json::from_str(&json).unwrap_or_else(|_| failed("another release took it"))),
            None if renewed_at + LEASE < SystemTime::now() => Some(failed("the server that took it has stopped")),
            None => None,
        })
    }

    /// Waits until all have ended.
    pub async fn drain(&self) {
        drop(self.places.acquire_many(MOST_AT_ONCE).await);
    }
}

struct Progress {
    store: Store,
    model: String,
    id: String,
}

impl Progress {
    async fn report(&self, outcome: Option<&Outcome>) -> Result<()> {
        let outcome = outcome.map(|outcome| serde_json::json!(outcome).to_string());
        let record = UploadRecord { outcome, renewed_at: SystemTime::now() };
        Ok(self.store.put_upload(&self.model, &self.id, &record).await?)
    }

    async fn follow(self, mut deploy: Pin<Box<impl Future<Output = Deployed>>>) {
        let ended = loop {
            match timeout(RENEWAL_INTERVAL, &mut deploy).await {
                Ok(ended) => break ended,
                // The next may succeed.
                Err(_) => drop(self.report(None).await),
            }
        };
        let outcome = match ended {
            Ok((version, is_new)) => Outcome::Stored { version: version.number, is_new },
            Err(error) => {
                let (Self { model, id: upload, .. }, why) = (&self, &error.message);
                match error.code {
                    Code::Internal => tracing::error!(model, upload, error = why, "an upload failed"),
                    _ => tracing::info!(model, upload, error = why, "an upload failed"),
                }
                Outcome::Refused(error)
            }
        };
        let report = async {
            while self.report(Some(&outcome)).await.is_err() {
                sleep(RENEWAL_INTERVAL).await;
            }
        };
        if timeout(LEASE, report).await.is_err() {
            tracing::warn!(model = self.model, upload = self.id, "could not record how an upload ended");
        }
    }
}
