//! Workspaces with their accounts, kept warm from one run to the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_ir::{Error, ErrorKind};
use millrace_runtime::Workspace;
use parking_lot::Mutex;

use crate::memory::{Charge, Evictable, Idle, Ledger};

/// An arena goes after one such period in which little of it was needed.
const TRIM_INTERVAL: Duration = Duration::from_secs(2);

/// One workspace's part of its device's ledger.
pub struct Account(Mutex<Balance>);

struct Balance {
    /// The greater of `held` and `reserved`.
    charge: Charge,
    held: usize,
    reserved: usize,
    limit: usize,
    needed: usize,
}

impl Account {
    pub fn begin_run(&self, limit: usize, reserved: Option<Charge>) {
        let mut balance = self.0.lock();
        (balance.limit, balance.needed) = (limit, 0);
        if let Some(reserved) = reserved {
            balance.reserved = reserved.bytes();
            balance.charge.absorb(reserved);
            balance.settle();
        }
    }

    /// What the run needed in all when it was last refused.
    pub fn needed(&self) -> usize {
        self.0.lock().needed
    }
}

impl Balance {
    fn settle(&mut self) {
        self.charge.shrink_to(self.held.max(self.reserved));
    }
}

impl millrace_runtime::Ledger for Account {
    fn limit(&self) -> usize {
        self.0.lock().limit
    }

    fn take(&self, bytes: usize, needed: usize) -> millrace_ir::Result<()> {
        let mut balance = self.0.lock();
        let lacking = (balance.held + bytes).saturating_sub(balance.charge.bytes());
        if !balance.charge.try_grow(lacking) {
            balance.needed = needed;
            return Err(Error::new(ErrorKind::NoRoom, "other requests hold the memory"));
        }
        balance.held += bytes;
        Ok(())
    }

    fn give_back(&self, bytes: usize) {
        let mut balance = self.0.lock();
        balance.held -= bytes;
        balance.settle();
    }
}

pub struct PooledWorkspace {
    pub workspace: Workspace,
    pub account: Arc<Account>,
    trimmed: Instant,
}

impl PooledWorkspace {
    fn holds_memory(&self) -> bool {
        self.account.0.lock().held > 0
    }

    fn trim_if_due(&mut self) {
        if self.trimmed.elapsed() >= TRIM_INTERVAL {
            self.workspace.trim();
            self.trimmed = Instant::now();
        }
    }
}

/// The workspaces that no run is using, the warmest last. Paused runs keep theirs, so they can outnumber the lanes.
#[derive(Default)]
pub struct WorkspacePool(Mutex<Vec<PooledWorkspace>>);

impl WorkspacePool {
    pub fn take(&self, ledger: &Arc<Ledger>) -> PooledWorkspace {
        let idle = self.0.lock().pop();
        idle.unwrap_or_else(|| {
            let balance = Balance { charge: ledger.nothing(), held: 0, reserved: 0, limit: 0, needed: 0 };
            let account = Arc::new(Account(Mutex::new(balance)));
            PooledWorkspace { workspace: Workspace::with_ledger(account.clone()), account, trimmed: Instant::now() }
        })
    }

    pub fn put_back(&self, mut pooled: PooledWorkspace) {
        pooled.workspace.set_pause(None);
        pooled.trim_if_due();
        let mut balance = pooled.account.0.lock();
        balance.reserved = 0;
        balance.settle();
        drop(balance);
        self.0.lock().push(pooled);
    }

    pub fn trim(&self) {
        self.0.lock().iter_mut().for_each(PooledWorkspace::trim_if_due);
    }
}

impl Evictable for WorkspacePool {
    fn idle(&self) -> Option<Idle> {
        self.0.lock().iter().any(PooledWorkspace::holds_memory).then_some(Idle::Arenas)
    }

    fn evict(&self) {
        let mut workspaces = self.0.lock();
        let coldest = workspaces.iter().position(PooledWorkspace::holds_memory).map(|index| workspaces.remove(index));
        drop(workspaces);
        drop(coldest);
    }
}
