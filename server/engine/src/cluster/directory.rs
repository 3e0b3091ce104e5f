//! The store, as a sidecar's directory.

use std::time::Duration;

use millrace_collectives::async_trait;
use millrace_collectives::sidecar::{Directory, Entry, Lease, Roster};
use millrace_store::{LeaseRecord, SidecarRecord, Store};

pub struct StoredDirectory {
    pub store: Store,
    pub cluster: String,
}

fn record(Entry { address, incarnation, server, reach }: &Entry) -> SidecarRecord {
    let (address, node) = (address.clone(), server.clone());
    SidecarRecord { address, incarnation: *incarnation as i64, node, reach: i64::from(*reach) }
}

fn entry(SidecarRecord { address, incarnation, node, reach }: SidecarRecord) -> Entry {
    Entry { address, incarnation: incarnation as u64, server: node, reach: reach as u32 }
}

fn lease(LeaseRecord { address, incarnation, term, millis_left }: LeaseRecord) -> Lease {
    Lease { address, incarnation: incarnation as u64, term: term as u32, is_expired: millis_left < 0 }
}

#[async_trait]
impl Directory for StoredDirectory {
    async fn announce(&self, own: &Entry, life: Duration) -> Result<Roster, String> {
        let Self { store, cluster } = self;
        let roster = async {
            store.renew_sidecar(cluster, &record(own), life).await?;
            let sidecars = store.sidecars(cluster).await?.into_iter().map(entry).collect();
            Ok(Roster { sidecars, lease: store.leader(cluster).await?.map(lease) })
        };
        roster.await.map_err(|error: millrace_store::Error| error.to_string())
    }

    async fn claim(&self, own: &Entry, life: Duration) -> Result<Option<u32>, String> {
        let term = self.store.claim_leadership(&self.cluster, &record(own), life).await;
        Ok(term.map_err(|error| error.to_string())?.map(|term| term as u32))
    }

    async fn leave(&self, own: &Entry) -> Result<(), String> {
        self.store.remove_sidecar(&self.cluster, own.incarnation as i64).await.map_err(|error| error.to_string())
    }
}
