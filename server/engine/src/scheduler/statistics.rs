//! Counts one version's requests and runs. Counting takes no lock, so a reading may catch a request half counted.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

/// Runs of more requests are counted with those of this many.
const LARGEST_BATCH: usize = 256;

/// How often something happened, and how long it took in all.
#[derive(Clone, Copy)]
pub struct Timing {
    pub count: u64,
    pub nanos: u64,
}

pub struct Statistics {
    /// Since 1970, or 0 if there has been none.
    pub last_answer_millis: u64,
    pub rows: u64,
    pub success: Timing,
    pub fail: Timing,
    pub queue: Timing,
    pub compute: Timing,
    /// By the requests in a run, from 1.
    pub runs: Vec<Timing>,
}

#[derive(Default)]
struct Total {
    count: AtomicU64,
    nanos: AtomicU64,
}

impl Total {
    fn add(&self, took: Duration) {
        self.count.fetch_add(1, Relaxed);
        self.lengthen(took);
    }

    fn lengthen(&self, took: Duration) {
        self.nanos.fetch_add(took.as_nanos() as u64, Relaxed);
    }

    fn read(&self) -> Timing {
        Timing { count: self.count.load(Relaxed), nanos: self.nanos.load(Relaxed) }
    }
}

/// One version's.
#[derive(Default)]
pub struct Counters {
    last_answer_millis: AtomicU64,
    rows: AtomicU64,
    success: Total,
    fail: Total,
    queue: Total,
    compute: Total,
    /// By the requests in a run, from 1.
    runs: Box<[Total]>,
}

impl Counters {
    pub fn new(max_batch: usize) -> Self {
        Self { runs: (0..max_batch.clamp(1, LARGEST_BATCH)).map(|_| Total::default()).collect(), ..Self::default() }
    }

    pub fn answered(&self, has_succeeded: bool, took: Duration) {
        if has_succeeded { &self.success } else { &self.fail }.add(took);
        self.last_answer_millis.store(UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64), Relaxed);
    }

    pub fn computed(&self, rows: usize, queued: Duration, ran: Duration) {
        self.rows.fetch_add(rows as u64, Relaxed);
        self.queue.add(queued);
        self.compute.add(ran);
    }

    /// Counted as it begins, since its requests are answered before it ends.
    pub fn run_began(&self, requests: usize) {
        self.runs_of(requests).count.fetch_add(1, Relaxed);
    }

    pub fn run_ended(&self, requests: usize, took: Duration) {
        self.runs_of(requests).lengthen(took);
    }

    pub fn read(&self) -> Statistics {
        Statistics {
            last_answer_millis: self.last_answer_millis.load(Relaxed),
            rows: self.rows.load(Relaxed),
            success: self.success.read(),
            fail: self.fail.read(),
            queue: self.queue.read(),
            compute: self.compute.read(),
            runs: self.runs.iter().map(Total::read).collect(),
        }
    }

    fn runs_of(&self, requests: usize) -> &Total {
        &self.runs[requests.clamp(1, self.runs.len()) - 1]
    }
}
