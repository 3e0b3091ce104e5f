//! What HTTP/2 clients have yet to read of each reply. A connection's other streams may thrive while one is not read.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use super::TICK;
use super::body::CREDIT_PER_BYTE;

/// One reply's parts that the connection has been given, and has not written.
#[derive(Default)]
pub struct Backlog {
    bytes: AtomicUsize,
    /// Since a part was last written, or there was none.
    ticks: AtomicU32,
}

#[derive(Default)]
pub struct Backlogs(Mutex<Vec<Weak<Backlog>>>);

impl Backlogs {
    pub fn add(&self) -> Arc<Backlog> {
        let backlog = Arc::default();
        self.0.lock().push(Arc::downgrade(&backlog));
        backlog
    }

    /// Lets a tick pass, and says how far the slowest reader is behind 1 kB a second.
    pub fn tick(&self) -> Duration {
        let mut backlogs = self.0.lock();
        backlogs.retain(|backlog| backlog.strong_count() > 0);
        let behind = |backlog: Arc<Backlog>| {
            let bytes = u32::try_from(backlog.bytes.load(Relaxed)).ok().filter(|&bytes| bytes > 0)?;
            (TICK * (backlog.ticks.fetch_add(1, Relaxed) + 1)).checked_sub(CREDIT_PER_BYTE * bytes)
        };
        backlogs.iter().filter_map(Weak::upgrade).filter_map(behind).max().unwrap_or_default()
    }
}

/// The connection drops it once it is written, which may be after the reply's body has ended.
pub struct Part {
    bytes: Bytes,
    counted: Option<(Arc<Backlog>, usize)>,
}

impl Part {
    pub fn new(bytes: Bytes, backlog: Option<Arc<Backlog>>) -> Self {
        backlog.iter().for_each(|backlog| _ = backlog.bytes.fetch_add(bytes.len(), Relaxed));
        Self { counted: backlog.map(|backlog| (backlog, bytes.len())), bytes }
    }
}

impl Buf for Part {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some((backlog, len)) = &self.counted {
            backlog.bytes.fetch_sub(*len, Relaxed);
            backlog.ticks.store(0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_has_time_for_all_that_is_unwritten_and_starts_afresh_with_each_part() {
        let backlogs = Backlogs::default();
        let backlog = backlogs.add();
        let [large, small] = [2000, 500].map(|len| Part::new(vec![0; len].into(), Some(backlog.clone())));
        drop(backlog);
        let after = |ticks: usize| std::iter::repeat_with(|| backlogs.tick()).nth(ticks - 1).unwrap();
        assert_eq!([after(5), after(1)], [Duration::ZERO, TICK]);
        drop(large);
        assert_eq!(after(3), 2 * TICK);
        drop(small);
        assert_eq!((after(9), backlogs.0.lock().len()), (Duration::ZERO, 0));
    }
}
