//! The group of each version that has several ranks: finding it, replacing it, and letting it go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::{Group, Member};

use super::Cluster;
use crate::catalog::{Version, Which};
use crate::error::{Code, Error, Result};

/// Long enough for a leader that was stopped to be succeeded.
const REGROUP_PATIENCE: Duration = Duration::from_secs(5);
const REGROUP_INTERVAL: Duration = Duration::from_millis(100);
/// Other nodes may hear of a deletion later, and have requests queued. An invitation may come before its version does.
const IDLE_BEFORE_FORGETTING: Duration = Duration::from_secs(3);

/// The digest tells a version from its namesake in a database that was restored.
fn group_key(version: &Version) -> String {
    format!("{}/{}/{}", version.model, version.number, &version.content.digest().as_str()["sha256:".len()..][..12])
}

pub(super) fn cannot_run(version: &Version, why: impl Into<Error>) -> Error {
    why.into().within(format_args!("{version} cannot run on its {} ranks", version.settings.ranks))
}

pub(super) fn kept_version(group: &Group) -> Option<&Arc<Version>> {
    group.kept.get()?.downcast_ref()
}

pub(super) async fn forget_deleted(cluster: Arc<Cluster>) {
    let Some(member) = &cluster.member else { return };
    let is_stored = |group: &Group| match kept_version(group) {
        Some(version) => !version.is_deleted(),
        None => cluster.version_with_key(group.key()).is_some(),
    };
    loop {
        tokio::time::sleep(IDLE_BEFORE_FORGETTING / 3).await;
        member.retain_groups(|group| is_stored(group) || !group.has_been_idle_for(IDLE_BEFORE_FORGETTING));
    }
}

impl Cluster {
    fn member(&self, version: &Version) -> Result<&Member> {
        let alone = || Code::Unavailable.error("this server was started without --sidecar, so it is alone");
        self.member.as_ref().ok_or_else(|| cannot_run(version, alone()))
    }

    pub(super) fn version_with_key(&self, key: &str) -> Option<Arc<Version>> {
        let (model, rest) = key.split_once('/')?;
        let version = self.catalog.get(model, Which::Number(rest.split_once('/')?.0.parse().ok()?)).ok()?;
        (group_key(&version) == key).then_some(version)
    }

    pub(crate) async fn group(&self, version: &Arc<Version>) -> Result<Arc<Group>> {
        let group = self.member(version)?.group(&group_key(version), version.settings.ranks).await;
        let group = group.map_err(|error| cannot_run(version, error))?;
        group.kept.get_or_init(|| Box::new(version.clone()));
        Ok(group)
    }

    /// Whether the version has a group that is newer than `since`. While enough devices are live, it waits a little
    /// for one to form.
    pub(crate) async fn has_regrouped(&self, version: &Arc<Version>, since: Instant) -> bool {
        let formed = async {
            loop {
                match self.group(version).await {
                    Ok(group) if !group.has_ended() => return group.known_since > since,
                    _ => tokio::time::sleep(REGROUP_INTERVAL).await,
                }
            }
        };
        let hopeless = tokio::time::timeout(REGROUP_PATIENCE, async {
            while self.check_ranks(version).is_ok() {
                tokio::time::sleep(REGROUP_INTERVAL).await;
            }
        });
        tokio::select! {
            biased;
            _ = hopeless => false,
            is_newer = formed => is_newer,
        }
    }

    /// Fails while too few devices are live for the version.
    pub fn check_ranks(&self, version: &Version) -> Result<()> {
        match version.settings.ranks {
            1 => Ok(()),
            ranks => self.member(version)?.check_size(ranks).map_err(|error| cannot_run(version, error)),
        }
    }

    /// Loads a version wherever its requests will run, so that the first of them need not wait.
    pub async fn make_resident(&self, version: &Arc<Version>) -> Result<()> {
        let loaded = version.load_main(&self.loader).await?;
        match version.settings.ranks {
            1 => self.loader.make_ready(&loaded, None).await,
            _ => self.group(version).await?.prepare().await.map_err(|error| cannot_run(version, error)),
        }
    }
}
