//! Workspaces with their accounts, kept warm from one run to the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::Hold;
use millrace_ir::{Error, ErrorKind, Tensor};
use millrace_runtime::Workspace;
use parking_lot::Mutex;

use crate::memory::{Charge, Evictable, Idle, Ledger};

/// An arena goes after one such period in which little of it was needed.
const TRIM_INTERVAL: Duration = Duration::from_secs(2);

/// One workspace's part of its device's ledger.
pub struct Account(Mutex<Balance>);

struct Balance {
    /// The greater of `held` and `reserved`, less any results that have just taken their part away.
    charge: Charge,
    held: usize,
    reserved: usize,
    /// What this run has taken for memory that outlasts it.
    detached: usize,
    limit: usize,
    needed: usize,
}

impl Account {
    pub fn begin_run(&self, limit: usize, overdraft: usize, reserved: Option<Charge>) {
        let mut balance = self.0.lock();
        (balance.limit, balance.needed, balance.detached) = (limit, 0, 0);
        balance.charge.allow_overdraft(overdraft);
        if let Some(reserved) = reserved {
            balance.reserved = reserved.bytes();
            balance.charge.absorb(reserved);
            balance.settle();
        }
    }

    /// Moves the memory of a request's results, which the run has charged, to a charge of their own.
    pub fn hand_over(&self, outputs: Vec<Tensor>) -> millrace_ir::Result<(Vec<Tensor>, Charge)> {
        let (bytes, mut balance) = (outputs.iter().map(Tensor::size_bytes).sum::<usize>(), self.0.lock());
        // One value may be several outputs.
        let lacking = bytes.saturating_sub(balance.charge.bytes());
        if !balance.charge.try_grow(lacking) {
            return Err(balance.refuse(bytes));
        }
        Ok((outputs, balance.charge.split(bytes)))
    }

    /// Memory that the run uses outside its workspace.
    pub fn hold(self: &Arc<Self>, bytes: usize) -> millrace_ir::Result<Hold> {
        struct Lent(Arc<Account>, usize);
        impl Drop for Lent {
            fn drop(&mut self) {
                millrace_runtime::Ledger::give_back(&*self.0, self.1);
            }
        }
        let mut balance = self.0.lock();
        let needed = balance.held + bytes;
        balance.take(bytes, needed)?;
        Ok(Box::new(Lent(self.clone(), bytes)))
    }

    /// A charge of its own for memory that the run needs, and that may outlast it.
    pub fn detach(&self, bytes: usize) -> millrace_ir::Result<Charge> {
        let mut balance = self.0.lock();
        let needed = balance.held + bytes;
        balance.take(bytes, needed)?;
        balance.held -= bytes;
        balance.reserved = balance.reserved.saturating_sub(bytes);
        balance.detached += bytes;
        Ok(balance.charge.split(bytes))
    }

    /// What the run needed in all when it was last refused.
    pub fn needed(&self) -> usize {
        self.0.lock().needed
    }
}

impl Balance {
    fn take(&mut self, bytes: usize, needed: usize) -> millrace_ir::Result<()> {
        let lacking = (self.held + bytes).saturating_sub(self.charge.bytes());
        if !self.charge.try_grow(lacking) {
            return Err(self.refuse(needed));
        }
        self.held += bytes;
        Ok(())
    }

    fn refuse(&mut self, needed: usize) -> Error {
        let needed = needed.saturating_add(self.detached);
        self.needed = needed;
        if needed <= self.limit {
            return Error::new(ErrorKind::NoRoom, "other requests hold the memory");
        }
        let limit = self.limit;
        Error::too_large(format!(
            "the request needs {needed} bytes of working memory, and --memory-limit leaves {limit}"
        ))
    }

    fn settle(&mut self) {
        self.charge.shrink_to(self.held.max(self.reserved));
    }
}

impl millrace_runtime::Ledger for Account {
    fn limit(&self) -> usize {
        self.0.lock().limit
    }

    fn take(&self, bytes: usize, needed: usize) -> millrace_ir::Result<()> {
        self.0.lock().take(bytes, needed)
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
            let balance = Balance { charge: ledger.nothing(), held: 0, reserved: 0, detached: 0, limit: 0, needed: 0 };
            let account = Arc::new(Account(Mutex::new(balance)));
            PooledWorkspace { workspace: Workspace::with_ledger(account.clone()), account, trimmed: Instant::now() }
        })
    }

    pub fn put_back(&self, mut pooled: PooledWorkspace, ledger: &Ledger) {
        pooled.workspace.set_pause(None);
        pooled.workspace.set_frugal(false);
        pooled.trim_if_due();
        let mut balance = pooled.account.0.lock();
        balance.reserved = 0;
        balance.settle();
        balance.charge.allow_overdraft(0);
        // Its arenas stay warm only if they are wholly charged, and within the limit.
        let lacking = balance.held.saturating_sub(balance.charge.bytes());
        let is_kept = balance.charge.try_grow(lacking) && !ledger.is_overdrawn();
        drop(balance);
        if is_kept {
            self.0.lock().push(pooled);
        }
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
