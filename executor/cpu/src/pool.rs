//! Persistent threads that spin briefly between steps, and sleep when idle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use millrace_ir::{Threshold, heap};

use crate::interrupt;

/// Longer than the gap between two steps, and short enough not to burn a container's quota between requests.
const SPIN: Duration = Duration::from_micros(200);

/// Work is counted in multiply-adds. Sharing out less than this costs more than it saves.
const LEAST_SHARED_WORK: Threshold = Threshold::new(1 << 17, 16);

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Held by the one caller whom the workers are helping.
    turn: Mutex<()>,
}

#[derive(Default)]
#[repr(align(128))]
struct OwnLine<T>(T);

#[derive(Default)]
struct Shared {
    /// Rises with each job.
    epoch: OwnLine<AtomicUsize>,
    job: AtomicPtr<Job<'static>>,
    /// Workers that may be holding `job`.
    inside: OwnLine<AtomicUsize>,
    stopping: AtomicBool,
    /// How many of the workers may work.
    helpers: OwnLine<AtomicUsize>,
    /// By thread, how many tasks of its share have been taken.
    taken: Vec<OwnLine<AtomicUsize>>,
}

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
    stopped: Option<&'a AtomicBool>,
    panicked: AtomicBool,
}

impl Pool {
    pub fn new(threads: usize) -> Self {
        let taken = (0..threads.max(1)).map(|_| OwnLine::default()).collect();
        let shared =
            Arc::new(Shared { taken, helpers: OwnLine(threads.saturating_sub(1).into()), ..Shared::default() });
        // Should the system refuse a thread, the others take its share.
        let spawn = |index| {
            let shared = shared.clone();
            thread::Builder::new().name(format!("compute-{index}")).spawn(move || shared.serve(index)).ok()
        };
        Self { workers: (1..threads).filter_map(spawn).collect(), shared, turn: Mutex::new(()) }
    }

    /// A pool with no thread but the caller's.
    pub fn inline() -> Arc<Self> {
        static INLINE: LazyLock<Arc<Pool>> = LazyLock::new(|| Arc::new(Pool::new(1)));
        INLINE.clone()
    }

    pub fn threads(&self) -> usize {
        self.shared.taken.len()
    }

    /// Workers beyond this many stop after their current task.
    pub fn limit_helpers(&self, count: usize) {
        if self.shared.helpers() != count {
            self.shared.helpers.0.store(count, SeqCst);
        }
    }

    /// Returns once no more workers are at work than the limit allows.
    pub fn await_helper_limit(&self) {
        while self.shared.inside.0.load(SeqCst) > self.shared.helpers() {
            thread::sleep(SPIN / 4);
        }
    }

    /// How many threads are worth using on this much work.
    pub fn threads_for(&self, work: usize) -> usize {
        (work / LEAST_SHARED_WORK.get()).clamp(1, 1 + self.shared.helpers())
    }

    /// How many tasks to cut work into, so that threads which run unevenly still finish together.
    pub fn tasks_for(&self, work: usize) -> usize {
        match self.threads_for(work) {
            1 => 1,
            threads => threads * (work / threads / LEAST_SHARED_WORK.get()).clamp(1, 4),
        }
    }

    /// Calls `run` once for each number below `tasks`, and returns when all calls have. Once the launch is interrupted,
    /// the rest are skipped.
    ///
    /// Each thread starts on its own stretch of the numbers, so that from step to step it meets the rows that are in
    /// its cache, and then helps with the others.
    pub fn run(&self, tasks: usize, run: &(dyn Fn(usize) + Sync)) {
        // While the workers help another caller, this one goes on alone.
        let mut done = 0;
        let _turn = loop {
            let turn = (tasks - done > 1 && self.shared.helpers() > 0).then(|| self.turn.try_lock());
            match turn {
                None | Some(Err(TryLockError::WouldBlock)) if done == tasks || interrupt::has_stopped() => return,
                None | Some(Err(TryLockError::WouldBlock)) => run(done),
                turn => break turn,
            }
            done += 1;
        };
        let (tasks, run) = (tasks - done, &|task| run(done + task));
        interrupt::with_flag(|stopped| self.share(&Job { tasks, run, stopped, panicked: AtomicBool::new(false) }));
    }

    fn share(&self, job: &Job<'_>) {
        let shared = &*self.shared;
        shared.taken.iter().for_each(|taken| taken.0.store(0, Relaxed));
        shared.job.store(std::ptr::from_ref(job).cast_mut().cast(), SeqCst);
        shared.epoch.0.fetch_add(1, SeqCst);
        self.workers.iter().take(shared.helpers().min(job.tasks - 1)).for_each(|worker| worker.thread().unpark());
        // As on a worker, no budget applies: its refusal would unwind, and be taken for the task's panic.
        heap::uncounted(|| shared.work(job, 0));
        shared.job.store(std::ptr::null_mut(), SeqCst);
        while !spin_until(|| shared.inside.0.load(SeqCst) == 0) {
            // Workers still hold the job, so nothing may unwind from here.
            if !job.panicked.load(SeqCst) && catch_unwind(interrupt::ask).is_err() {
                job.panicked.store(true, SeqCst);
            }
            thread::yield_now();
        }
        assert!(!job.panicked.load(SeqCst), "a task panicked");
    }

    /// Cuts `out` into pieces of whole `unit`s, and calls `run` with each one's first unit and its elements.
    pub fn split<T: Send>(&self, out: &mut [T], unit: usize, work: usize, run: &(dyn Fn(usize, &mut [T]) + Sync)) {
        let units = out.len().div_ceil(unit);
        let each = units.div_ceil(self.tasks_for(work).max(work / interrupt::INTERVAL.get() / 4));
        if each >= units {
            return run(0, out);
        }
        let pieces: Vec<_> = out.chunks_mut(each * unit).map(Mutex::new).collect();
        self.run(pieces.len(), &|task| {
            if !interrupt::stops_after(work / pieces.len()) {
                run(task * each, &mut pieces[task].lock().expect("each piece has one task"));
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().ok();
        }
    }
}

impl Shared {
    fn helpers(&self) -> usize {
        self.helpers.0.load(SeqCst)
    }

    fn serve(&self, index: usize) {
        let mut seen = 0;
        while !self.stopping.load(SeqCst) {
            let is_barred = || index > self.helpers();
            if !spin_until(|| self.epoch.0.load(SeqCst) != seen || is_barred()) || is_barred() {
                thread::park();
                continue;
            }
            seen = self.epoch.0.load(SeqCst);
            self.inside.0.fetch_add(1, SeqCst);
            // SAFETY: `Pool::share` clears the pointer and then waits for `inside` to be 0 before its job ends.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                interrupt::assist(job.stopped, || self.work(job, index));
            }
            self.inside.0.fetch_sub(1, SeqCst);
        }
    }

    fn work(&self, job: &Job<'_>, thread: usize) {
        let threads = self.taken.len();
        let all = AssertUnwindSafe(|| {
            for owner in (thread..threads).chain(0..thread) {
                let (first, end) = (job.tasks * owner / threads, job.tasks * (owner + 1) / threads);
                while thread <= self.helpers()
                    && !interrupt::has_stopped()
                    && let task = first + self.taken[owner].0.fetch_add(1, Relaxed)
                    && task < end
                {
                    (job.run)(task);
                }
            }
        });
        if catch_unwind(all).is_err() {
            job.panicked.store(true, SeqCst);
        }
    }
}

/// Whether `done` came true within [`SPIN`].
fn spin_until(done: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return false;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_task_runs_once_whoever_else_is_calling() {
        let pool = Pool::new(3);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    for tasks in 0..200 {
                        let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                        pool.run(tasks, &|task| _ = counts[task].fetch_add(1, Relaxed));
                        assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
                    }
                });
            }
        });
    }

    #[test]
    fn no_more_workers_help_than_the_limit_allows() {
        let pool = Pool::new(4);
        for helpers in [1, 0, 3] {
            pool.limit_helpers(helpers);
            let (all_running, threads) = (std::sync::Barrier::new(1 + helpers), Mutex::new(HashSet::new()));
            pool.run(64, &|_| {
                if threads.lock().unwrap().insert(thread::current().id()) {
                    all_running.wait();
                }
            });
            assert_eq!(threads.into_inner().unwrap().len(), 1 + helpers);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_workers_live_on() {
        let pool = Pool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task| assert_ne!(task, 5)))).is_err());
        let both_running = std::sync::Barrier::new(2);
        pool.run(2, &|_| _ = both_running.wait());
    }

    #[test]
    fn a_panic_in_the_runtime_s_check_waits_for_the_workers() {
        let (pool, caller, both_running) = (Pool::new(2), thread::current().id(), std::sync::Barrier::new(2));
        let [stopped, asked, finished] = [(); 3].map(|()| AtomicBool::new(false));
        let task = |_: usize| {
            both_running.wait();
            if thread::current().id() != caller {
                while !asked.load(SeqCst) {
                    thread::yield_now();
                }
                thread::sleep(Duration::from_millis(100));
                finished.store(true, SeqCst);
            }
        };
        let ask = || -> bool {
            asked.store(true, SeqCst);
            panic!("the check failed");
        };
        let launch = || interrupt::within(Some(&stopped), Some(&ask), || pool.run(2, &task));
        assert!(catch_unwind(AssertUnwindSafe(launch)).is_err());
        assert!(finished.load(SeqCst));
    }
}
