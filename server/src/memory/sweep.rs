//! Returns memory that has gone cold to the operating system.

use std::sync::Weak;
use std::time::{Duration, Instant};

use crate::host;
use crate::service::Service;

const INTERVAL: Duration = Duration::from_secs(1);

/// Runs for as long as the service lives.
pub async fn sweep(service: Weak<Service>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(service) = service.upgrade() else { return };
        // A panic has been logged, and the next sweep may fare better.
        let _ = tokio::task::spawn_blocking(move || {
            service.sequences.expire(Instant::now());
            service.gpus.iter().chain([&service.cpu]).for_each(|device| device.trim());
            if service.cpu.ledger.has_ebbed() {
                host::trim_heap();
            }
        })
        .await;
    }
}
