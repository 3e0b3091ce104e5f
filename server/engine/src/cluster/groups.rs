//! The groups of each version that has several ranks: finding them, replacing them, and letting them go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use millrace_collectives::member::{Group, Member};

use super::Cluster;
use crate::catalog::{Version, Which};
use crate::error::{Code, Error, Result};

/// Long enough for a leader that was stopped to be succeeded.
const REGROUP_PATIENCE: Duration = Duration::from_secs(5);
const REGROUP_INTERVAL: Duration = Duration::from_millis(100);
/// A request can fail before this node hears that its group has lost a device.
const NEWS_PATIENCE: Duration = Duration::from_millis(500);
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
        let alone = || {
            Code::Unavailable.error("this server was started without --sidecar, so it is alone; join a cluster, or upload the model with ranks 1")
        };
        self.member.as_ref().ok_or_else(|| cannot_run(version, alone()))
    }

    pub(super) fn version_with_key(&self, key: &str) -> Option<Arc<Version>> {
        let (model, rest) = key.split_once('/')?;
        let version = self.catalog.get(model, Which::Number(rest.split_once('/')?.0.parse().ok()?)).ok()?;
        (group_key(&version) == key).then_some(version)
    }

    /// The group that should take the version's next request, which counts while it holds a `Busy`.
    pub(crate) async fn group(&self, version: &Arc<Version>) -> Result<Arc<Group>> {
        let group = self.member(version)?.group(&group_key(version), version.settings.ranks).await;
        let group = group.map_err(|error| cannot_run(version, error))?;
        group.kept.get_or_init(|| Box::new(version.clone()));
        Ok(group)
    }

    /// All the version's live groups, of which there is at least one.
    pub(crate) async fn groups(&self, version: &Arc<Version>) -> Result<Vec<Arc<Group>>> {
        let groups = self.member(version)?.groups(&group_key(version), version.settings.ranks).await;
        let groups = groups.map_err(|error| cannot_run(version, error))?;
        groups.iter().for_each(|group| _ = group.kept.get_or_init(|| Box::new(version.clone())));
        Ok(groups)
    }

    /// Whether the version has a group that has failed no request `since`. While enough devices are live, it waits a
    /// little for one to form.
    pub(crate) async fn has_regrouped(&self, version: &Arc<Version>, since: Instant) -> bool {
        let began = Instant::now();
        let formed = async {
            loop {
                match self.groups(version).await {
                    Ok(groups) if groups.iter().any(|group| !group.has_failed_since(since)) => return true,
                    Ok(_) if began.elapsed() > NEWS_PATIENCE => return false,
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
            is_formed = formed => is_formed,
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
            _ => self.load_groups(version).await,
        }
    }

    /// It is enough that one of them can.
    async fn load_groups(&self, version: &Arc<Version>) -> Result<()> {
        let groups = self.groups(version).await?;
        let outcomes = join_all(groups.iter().map(|group| group.prepare()).collect::<Vec<_>>()).await;
        let errors = outcomes.into_iter().filter_map(|outcome| Some(cannot_run(version, outcome.err()?)));
        let mut errors: Vec<_> = errors.collect();
        if errors.len() == groups.len() {
            return Err(errors.swap_remove(0));
        }
        errors.iter().for_each(|error| tracing::warn!(why = error.message, "a group cannot load, and others serve"));
        Ok(())
    }
}
