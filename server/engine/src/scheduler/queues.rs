//! Who runs next on one device.
//!
//! Between models, the one that has had the least compute time goes first. Within a model the most urgent goes first,
//! and among equals the runs that have started take turns with the head of the queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// Rows or tokens are bounded apart from bytes, since they take a few as inputs and thousands once they are embedded.
const MAX_BATCH_ROWS: usize = 16 << 10;
/// How long a run goes on before its equals in the same model have a turn.
const TURN: Duration = Duration::from_millis(250);
/// A model is held to account for no more than this of a lead, so that using lanes which nobody wanted costs it little.
const MAX_LEAD: Duration = Duration::from_millis(100);
/// A paused run keeps its thread and its memory, so past these no other starts.
const MAX_PAUSED_EQUALS: usize = 8;
const MAX_PAUSED: usize = 256;
/// One step can compute while another waits for its ranks. More would only make the batches smaller.
const MAX_AWAITING_RANKS: usize = 2;

/// A place in a model's order. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    priority: u64,
    since: u64,
}

/// With what a request may be batched.
#[derive(Clone, Copy)]
pub struct BatchKey {
    /// Requests of one kind may share a batch.
    pub kind: usize,
    pub max_requests: usize,
    pub bytes: usize,
    pub rows: usize,
}

impl BatchKey {
    pub const ALONE: Self = Self { kind: 0, max_requests: 1, bytes: 0, rows: 0 };
}

/// A batch that has started.
pub struct Run {
    model: Arc<str>,
    position: Position,
    requests: usize,
    this_turn: Duration,
}

pub enum Next<J, P> {
    Start(Run, Vec<J>),
    Resume(P),
}

/// One model's work. It exists only while there is some.
struct ModelQueue<J, P> {
    served: Duration,
    waiting: BTreeMap<Position, (BatchKey, J)>,
    paused: BTreeMap<Position, P>,
    /// Requests in runs, paused or not.
    started: usize,
    /// Runs that this node leads, and that are waiting for other ranks.
    awaiting_ranks: usize,
    last_start: u64,
}

impl<J, P> ModelQueue<J, P> {
    /// The best position that wants a lane.
    fn best(&self, may_start: bool) -> Option<Position> {
        let head = self.waiting.keys().next().filter(|head| {
            may_start
                && self.awaiting_ranks < MAX_AWAITING_RANKS
                && self.paused.range(..=Position { since: u64::MAX, ..**head }).count() < MAX_PAUSED_EQUALS
        });
        let head = head.map(|head| Position { since: head.since.max(self.last_start), ..*head });
        head.into_iter().chain(self.paused.keys().next().copied()).min()
    }

    /// Takes no more than an even part of the model's requests, so that lanes get batches of like size.
    fn take_batch(&mut self, lanes: usize, max_bytes: usize) -> Vec<J> {
        let even_part = (self.waiting.len() + self.started).div_ceil(lanes);
        let Some((first, (key, job))) = self.waiting.pop_first() else { return Vec::new() };
        let (mut bytes, mut rows) = (key.bytes, key.rows);
        let equals = self.waiting.range(..=Position { since: u64::MAX, ..first });
        let same_key = equals.filter(|(_, (other, _))| other.kind == key.kind && other.max_requests > 1);
        let fitting = same_key.take(key.max_requests.min(even_part) - 1).take_while(|(_, (other, _))| {
            bytes += other.bytes;
            rows = rows.saturating_add(other.rows);
            bytes <= max_bytes && rows <= MAX_BATCH_ROWS
        });
        let positions: Vec<Position> = fitting.map(|(position, _)| *position).collect();
        std::iter::once(job)
            .chain(positions.iter().filter_map(|position| Some(self.waiting.remove(position)?.1)))
            .collect()
    }
}

/// `J` is a request that waits, and `P` wakes a paused run.
pub struct Queues<J, P> {
    lanes: usize,
    /// Of a batch's inputs.
    max_batch_bytes: usize,
    models: BTreeMap<Arc<str>, ModelQueue<J, P>>,
    paused: usize,
    clock: u64,
}

impl<J, P> Queues<J, P> {
    pub fn new(lanes: usize, max_batch_bytes: usize) -> Self {
        Self { lanes, max_batch_bytes, models: BTreeMap::new(), paused: 0, clock: 0 }
    }

    pub fn push(&mut self, model: &Arc<str>, priority: u64, key: BatchKey, job: J) -> Position {
        let (position, served) = (Position { priority, since: self.tick() }, self.least_served());
        let new = || ModelQueue {
            served,
            waiting: BTreeMap::new(),
            paused: BTreeMap::new(),
            started: 0,
            awaiting_ranks: 0,
            last_start: 0,
        };
        self.models.entry(model.clone()).or_insert_with(new).waiting.insert(position, (key, job));
        position
    }

    /// Those that wait, and those in runs.
    pub fn requests(&self) -> usize {
        self.models.values().map(|queue| queue.waiting.len() + queue.started).sum()
    }

    /// None if it has started.
    pub fn withdraw(&mut self, model: &str, position: Position) -> Option<J> {
        let (_, job) = self.models.get_mut(model)?.waiting.remove(&position)?;
        self.forget_if_done(model);
        Some(job)
    }

    /// Work for a free lane.
    pub fn next(&mut self) -> Option<Next<J, P>> {
        let (_, position, model) = self.contenders().min()?;
        let (model, now, lanes) = (model.clone(), self.tick(), self.lanes);
        let queue = self.models.get_mut(&model)?;
        if let Some(paused) = queue.paused.remove(&position) {
            self.paused -= 1;
            return Some(Next::Resume(paused));
        }
        let batch = queue.take_batch(lanes, self.max_batch_bytes);
        queue.started += batch.len();
        queue.last_start = self.clock + 1;
        self.clock += 1;
        let position = Position { since: now, ..position };
        Some(Next::Start(Run { model, position, requests: batch.len(), this_turn: Duration::ZERO }, batch))
    }

    /// Counts the time that a run has had, and says whether it should now give up its lane.
    pub fn should_pause(&mut self, run: &mut Run, ran: Duration) -> bool {
        let served = self.charge(run, ran);
        run.this_turn += ran;
        if run.this_turn >= TURN {
            run.this_turn = Duration::ZERO;
            run.position.since = self.tick();
        }
        self.contenders().any(
            |(theirs, position, model)| if *model == run.model { position < run.position } else { theirs < served },
        )
    }

    pub fn pause(&mut self, run: &Run, waker: P) {
        self.queue(run).paused.insert(run.position, waker);
        self.paused += 1;
    }

    /// Puts a paused run first in its model, so that it can end and free its memory.
    pub fn hurry(&mut self, run: &mut Run) {
        let paused = &mut self.queue(run).paused;
        if let Some(waker) = paused.remove(&run.position) {
            run.position.priority = 0;
            paused.insert(run.position, waker);
        }
    }

    /// The run has left its lane to wait for other ranks. One that another node leads must hold nothing back.
    pub fn release_lane(&mut self, run: &Run, ran: Duration, is_leading: bool) {
        self.charge(run, ran);
        self.queue(run).awaiting_ranks += usize::from(is_leading);
    }

    pub fn reacquire_lane(&mut self, run: &Run, waker: P, is_leading: bool) {
        self.queue(run).awaiting_ranks -= usize::from(is_leading);
        self.pause(run, waker);
    }

    pub fn finish(&mut self, run: &Run, ran: Duration) {
        self.charge(run, ran);
        self.queue(run).started -= run.requests;
        self.forget_if_done(&run.model);
    }

    fn contenders(&self) -> impl Iterator<Item = (Duration, Position, &Arc<str>)> {
        self.models
            .iter()
            .filter_map(|(model, queue)| Some((queue.served, queue.best(self.paused < MAX_PAUSED)?, model)))
    }

    fn charge(&mut self, run: &Run, ran: Duration) -> Duration {
        let most = self.least_served() + MAX_LEAD;
        let queue = self.queue(run);
        queue.served = queue.served.min(most) + ran;
        queue.served
    }

    fn least_served(&self) -> Duration {
        self.models.values().map(|queue| queue.served).min().unwrap_or_default()
    }

    fn queue(&mut self, run: &Run) -> &mut ModelQueue<J, P> {
        self.models.get_mut(&run.model).expect("a queue outlives its runs")
    }

    fn forget_if_done(&mut self, model: &str) {
        if self.models.get(model).is_some_and(|queue| queue.waiting.is_empty() && queue.started == 0) {
            self.models.remove(model);
        }
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Named = Queues<&'static str, &'static str>;

    const BYTES: usize = 1000;
    const MS: Duration = Duration::from_millis(1);
    const ALONE: BatchKey = BatchKey { bytes: 1, rows: 1, ..BatchKey::ALONE };
    const MANY: BatchKey = BatchKey { max_requests: 32, ..ALONE };

    /// A job's model is its first letter.
    fn push(queues: &mut Named, priority: u64, key: BatchKey, job: &'static str) -> Position {
        queues.push(&job[..1].into(), priority, key, job)
    }

    fn start(queues: &mut Named) -> (Run, Vec<&'static str>) {
        let Some(Next::Start(run, batch)) = queues.next() else { panic!("nothing starts") };
        (run, batch)
    }

    fn drain(queues: &mut Named, time_of: impl Fn(&str) -> Duration) -> Vec<String> {
        let mut order = Vec::new();
        while !queues.models.is_empty() {
            let (run, batch) = start(queues);
            queues.finish(&run, time_of(batch[0]));
            order.push(batch.join(" "));
        }
        order
    }

    #[test]
    fn models_share_time_and_not_turns() {
        let mut queues = Named::new(1, BYTES);
        ["a"; 3].into_iter().chain(["b"; 7]).for_each(|job| _ = push(&mut queues, 1, ALONE, job));
        assert_eq!(drain(&mut queues, |job| if job == "a" { 29 * MS } else { 10 * MS }).concat(), "abbbabbbab");
    }

    #[test]
    fn a_batch_has_one_priority_one_kind_and_a_bounded_size() {
        let mut queues = Named::new(1, BYTES);
        push(&mut queues, 9, MANY, "a1");
        push(&mut queues, 9, BatchKey { kind: 1, ..MANY }, "a-other");
        let gone = push(&mut queues, 9, MANY, "a-gone");
        push(&mut queues, 9, ALONE, "a-alone");
        push(&mut queues, 9, MANY, "a2");
        push(&mut queues, 9, BatchKey { bytes: BYTES, ..MANY }, "a-large");
        push(&mut queues, 1, MANY, "a-urgent");
        assert_eq!(queues.withdraw("a", gone), Some("a-gone"));
        assert_eq!(drain(&mut queues, |_| MS), ["a-urgent", "a1 a2", "a-other", "a-alone", "a-large"]);
    }

    #[test]
    fn a_batch_has_only_so_many_rows() {
        let mut queues = Named::new(1, BYTES);
        (0..3).for_each(|_| _ = push(&mut queues, 1, BatchKey { rows: MAX_BATCH_ROWS / 2, ..MANY }, "a"));
        assert_eq!(drain(&mut queues, |_| MS), ["a a", "a"]);
    }

    #[test]
    fn lanes_get_even_batches() {
        let mut queues = Named::new(2, BYTES);
        (0..16).for_each(|_| _ = push(&mut queues, 1, MANY, "a"));
        assert_eq!([start(&mut queues).1.len(), start(&mut queues).1.len()], [8, 8]);
    }

    #[test]
    fn a_run_gives_way_at_once_to_urgency_and_other_models_and_after_its_turn_to_equals() {
        for (job, priority, slices) in [("b", 9, 1), ("a-urgent", 1, 1), ("a-equal", 5, 50), ("a-lesser", 9, 0)] {
            let mut queues = Named::new(1, BYTES);
            push(&mut queues, 5, ALONE, "a-long");
            let (mut long, _) = start(&mut queues);
            push(&mut queues, priority, ALONE, job);
            assert_eq!((1..200).find(|_| queues.should_pause(&mut long, 5 * MS)).unwrap_or(0), slices, "{job}");
            if slices > 0 {
                queues.pause(&long, "a-long");
                let (short, batch) = start(&mut queues);
                queues.finish(&short, MS);
                assert_eq!(batch, [job]);
                assert!(matches!(queues.next(), Some(Next::Resume("a-long"))));
            }
        }
    }

    #[test]
    fn a_paused_run_that_is_hurried_goes_before_one_that_was_more_urgent() {
        let mut queues = Named::new(1, BYTES);
        push(&mut queues, 5, ALONE, "a-unwanted");
        let (mut unwanted, _) = start(&mut queues);
        push(&mut queues, 0, ALONE, "a-urgent");
        queues.pause(&unwanted, "a-unwanted");
        let (mut urgent, _) = start(&mut queues);
        assert!(!queues.should_pause(&mut urgent, TURN));
        queues.hurry(&mut unwanted);
        assert!(queues.should_pause(&mut urgent, MS));
        assert!(matches!(queues.next(), Some(Next::Resume("a-unwanted"))));
    }

    #[test]
    fn only_so_many_endless_runs_start() {
        let mut queues = Queues::<(), usize>::new(1, BYTES);
        (0..100).for_each(|_| _ = queues.push(&"a".into(), 1, ALONE, ()));
        let mut runs = Vec::new();
        for _ in 0..500 {
            let index = match queues.next().unwrap() {
                Next::Resume(index) => index,
                Next::Start(run, _) => {
                    runs.push(run);
                    runs.len() - 1
                }
            };
            assert!(queues.should_pause(&mut runs[index], TURN));
            queues.pause(&runs[index], index);
        }
        assert_eq!(runs.len(), MAX_PAUSED_EQUALS);
    }
}
