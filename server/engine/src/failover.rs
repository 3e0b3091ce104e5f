//! Owns a request's second chance: which version should take it when the one that it drew has failed it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::catalog::{Catalog, Version, Which};
use crate::cluster::Cluster;
use crate::error::{Code, Error};
use crate::feed::Feed;

/// So that a request which itself brings nodes down does not go round them all.
pub const MAX_TRIES: usize = 3;
const NEWS_PATIENCE: Duration = Duration::from_secs(2);

pub struct Failover {
    pub feed: Arc<Feed>,
    pub catalog: Arc<Catalog>,
    pub cluster: Arc<Cluster>,
}

impl Failover {
    /// The version for the next try, if there should be one. The try that failed `began` then.
    pub async fn next(
        &self,
        version: &Arc<Version>,
        which: Option<Which>,
        error: &Error,
        began: Instant,
    ) -> Option<Arc<Version>> {
        if !matches!(error.code, Code::Unavailable | Code::NotFound) {
            return None;
        }
        if !matches!(which, Some(Which::Number(_))) {
            if !version.is_deleted() {
                // The store and other nodes may know of a deletion before this server does.
                self.feed.catch_up_within(NEWS_PATIENCE).await;
            }
            if let Some(successor) = self.catalog.successor(version, which) {
                return Some(successor);
            }
        }
        let may_regroup = version.settings.ranks > 1 && error.code == Code::Unavailable;
        (may_regroup && self.cluster.has_regrouped(version, began).await).then(|| version.clone())
    }
}
