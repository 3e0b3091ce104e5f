//! Owns the sweep, which returns memory that has gone cold to the operating system.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::host;
use crate::memory::Ledger;
use crate::scheduler::Scheduler;
use crate::sequences::Sequences;

const INTERVAL: Duration = Duration::from_secs(1);

/// Runs for as long as the sequences live.
pub async fn sweep(sequences: Weak<Sequences>, scheduler: Arc<Scheduler>, ledger: Arc<Ledger>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(sequences) = sequences.upgrade() else { return };
        let (scheduler, ledger) = (scheduler.clone(), ledger.clone());
        // A panic has been logged, and the next sweep may fare better.
        let _ = tokio::task::spawn_blocking(move || {
            sequences.expire(Instant::now());
            scheduler.trim();
            if ledger.has_fallen_from_peak() {
                host::trim_heap();
            }
        })
        .await;
    }
}
