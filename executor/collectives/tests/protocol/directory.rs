//! What Postgres does for a cluster.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use millrace_collectives::async_trait;
use millrace_collectives::sidecar::{Directory, Entry, Lease, Roster};
use parking_lot::Mutex;

#[derive(Default)]
pub struct InMemory {
    pub is_down: AtomicBool,
    sidecars: Mutex<BTreeMap<String, (Entry, Instant)>>,
    lease: Mutex<Option<(Lease, Instant)>>,
}

impl InMemory {
    pub fn roster(&self) -> Roster {
        let now = Instant::now();
        let sidecars = self.sidecars.lock().values().filter(|it| it.1 > now).map(|it| it.0.clone()).collect();
        let lease = self.lease.lock().clone().map(|(lease, until)| Lease { is_expired: until < now, ..lease });
        Roster { sidecars, lease }
    }

    fn check(&self) -> Result<(), String> {
        if self.is_down.load(Ordering::Relaxed) { Err("it is down".into()) } else { Ok(()) }
    }
}

#[async_trait]
impl Directory for InMemory {
    async fn announce(&self, entry: &Entry, life: Duration) -> Result<Roster, String> {
        self.check()?;
        self.sidecars.lock().insert(entry.address.clone(), (entry.clone(), Instant::now() + life));
        Ok(self.roster())
    }

    async fn claim(&self, entry: &Entry, life: Duration) -> Result<Option<u32>, String> {
        self.check()?;
        let mut held = self.lease.lock();
        let term = match &*held {
            None => 1,
            Some((lease, until)) if lease.address != entry.address && *until > Instant::now() => return Ok(None),
            Some((lease, _)) => lease.term + u32::from(lease.incarnation != entry.incarnation),
        };
        let lease = Lease { address: entry.address.clone(), incarnation: entry.incarnation, term, is_expired: false };
        *held = Some((lease, Instant::now() + life));
        Ok(Some(term))
    }

    async fn leave(&self, _: &Entry) -> Result<(), String> {
        unreachable!("these sidecars are only ever killed")
    }
}
