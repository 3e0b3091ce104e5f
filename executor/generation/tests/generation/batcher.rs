//! The batcher, with a model whose "logits" are a hash of the pages that it reads.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use millrace_generation::*;

use crate::support::assert_refused;

#[derive(Default)]
struct Ledger {
    limit: usize,
    /// Each slot has the position that was written to it, and a hash of the tokens up to that.
    pages: BTreeMap<u32, BTreeMap<usize, (usize, u64)>>,
}

struct Memory(Rc<RefCell<Ledger>>);

impl PageMemory for Memory {
    fn acquire(&mut self, page: u32) -> bool {
        let ledger = &mut *self.0.borrow_mut();
        assert!(page <= ledger.pages.len() as u32 && !ledger.pages.contains_key(&page), "numbers are dense");
        ledger.pages.len() < ledger.limit && ledger.pages.insert(page, BTreeMap::new()).is_none()
    }

    fn release(&mut self, page: u32) {
        assert!(self.0.borrow_mut().pages.remove(&page).is_some());
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn entry(earlier: &[u64], token: u32) -> u64 {
    hash((earlier.iter().fold(0, |sum: u64, it| sum.rotate_left(1) ^ it), token))
}

/// What the encoder makes of a source, and then what stands for the slots that it leaves in its last page.
fn encoded(source: Source, page_tokens: usize) -> impl Iterator<Item = u64> {
    let entry = move |at| if at < source.positions { hash((source.id, at)) } else { 0 };
    (0..source.positions.next_multiple_of(page_tokens)).map(entry)
}

#[derive(Clone, Default)]
struct Job {
    source: Option<Source>,
    prompt: Vec<u32>,
    length: usize,
    owner: u8,
    priority: u64,
    scores_prompt: bool,
    rows: Vec<u64>,
}

impl Job {
    fn new(prompt: impl IntoIterator<Item = u32>, length: usize) -> Self {
        Self { prompt: prompt.into_iter().collect(), length, ..Self::default() }
    }

    fn unscored(&self) -> usize {
        if self.scores_prompt { 0 } else { self.prompt.len() - 1 }
    }

    /// Its tokens and its rows, with no cache.
    fn alone(&self, page_tokens: usize) -> (Vec<u32>, Vec<u64>) {
        let mut entries = Vec::from_iter(self.source.into_iter().flat_map(|source| encoded(source, page_tokens)));
        let (mut tokens, start) = (self.prompt.clone(), entries.len());
        for position in 0..self.prompt.len() + self.length - 1 {
            entries.push(entry(&entries, tokens[position]));
            if position + 1 == tokens.len() {
                tokens.push(entries[start + position] as u32 % 3);
            }
        }
        (tokens, entries.split_off(start + self.unscored()))
    }
}

struct World {
    batcher: Batcher<Memory>,
    ledger: Rc<RefCell<Ledger>>,
    page_tokens: usize,
    budget: StepBudget,
    jobs: BTreeMap<SequenceId, Job>,
    owners: BTreeMap<SequenceId, u8>,
    /// Who has read each page since it was last written.
    page_owners: BTreeMap<u32, u8>,
    /// In order, each with its cached tokens.
    finished: Vec<(SequenceId, usize)>,
    computed: usize,
    sources: BTreeMap<SequenceId, Source>,
    encodings: usize,
    /// Tokens of drafts.
    accepted: usize,
    rejected: usize,
    /// Whether the newest sequence is preempted while a step's rows are read.
    is_interrupted: bool,
}

impl World {
    fn new(page_tokens: usize, limit: usize, tokens: usize, rows: usize) -> Self {
        let ledger = Rc::new(RefCell::new(Ledger { limit, ..Ledger::default() }));
        let batcher = Batcher::new(Memory(ledger.clone()), page_tokens, 4096);
        let (jobs, owners, page_owners, finished, computed, sources, encodings) = Default::default();
        Self {
            batcher,
            ledger,
            page_tokens,
            budget: StepBudget { tokens, rows, may_encode: true },
            jobs,
            owners,
            page_owners,
            finished,
            computed,
            sources,
            encodings,
            accepted: 0,
            rejected: 0,
            is_interrupted: false,
        }
    }

    fn add(&mut self, job: Job) -> SequenceId {
        let Job { prompt, owner, priority, scores_prompt, .. } = &job;
        let new = NewSequence {
            prompt,
            owner: &[*owner],
            priority: *priority,
            first_row: if *scores_prompt { 0 } else { usize::MAX },
            source: job.source,
        };
        let id = self.batcher.add(new).unwrap();
        self.owners.insert(id, job.owner);
        self.sources.extend(job.source.map(|source| (id, source)));
        self.jobs.insert(id, job);
        id
    }

    fn cancel(&mut self, id: SequenceId) {
        self.batcher.remove(id);
        self.jobs.remove(&id);
    }

    fn schedule(&mut self) -> Option<Step> {
        let step = match self.batcher.schedule(self.budget) {
            Schedule::Step(step) => step,
            Schedule::Starved { pages: 0, .. } => panic!("it is starved of nothing"),
            _ => return None,
        };
        assert!(step.tokens.len() <= self.budget.tokens && step.rows.len() <= self.budget.rows);
        assert!(step.sequences.is_sorted() && step.pages_shape[1].is_power_of_two());
        assert_eq!(step.pages.len(), step.pages_shape[0] * step.pages_shape[1]);
        Some(step)
    }

    /// Each token of a draft is right, or else as likely to be as any other.
    fn add_drafts(&mut self, step: Step, random: &mut fastrand::Rng) -> Step {
        let draft = |id| {
            let Some(job) = self.jobs.get(id) else { return vec![0] };
            let (tokens, known) = (job.alone(self.page_tokens).0, job.unscored() + job.rows.len() + 1);
            let right = tokens[known..tokens.len() - 1].iter().take(random.usize(..8));
            right.map(|&token| if random.u8(..3) == 0 { random.u32(..3) } else { token }).collect()
        };
        let drafts = Vec::from_iter(step.members.iter().map(draft));
        let counts = |batcher: &Batcher<_>| (batcher.used_pages(), batcher.idle_pages(), batcher.preemptions());
        let (before, tokens) = (counts(&self.batcher), step.tokens.len());
        let step = self.batcher.add_drafts(step, drafts);
        assert_eq!((counts(&self.batcher), step.tokens.len()), (before, tokens + step.drafted));
        step
    }

    /// A page that another sequence holds, or that is cached, must get what it has already.
    fn encode(&mut self, step: &Step) {
        let (source, pages) = (self.sources[&step.members[0]], &mut self.ledger.borrow_mut().pages);
        assert!(step.positions.iter().copied().eq(0..source.positions as i64) && step.rows.is_empty());
        for (position, value) in encoded(source, self.page_tokens).enumerate() {
            let page = step.pages[position / self.page_tokens] as u32;
            pages.get_mut(&page).unwrap().insert(position % self.page_tokens, (position, value));
            self.page_owners.remove(&page);
        }
        self.encodings += 1;
    }

    /// Runs the model. One that fails leaves nonsense where it was to write its tokens.
    fn compute(&mut self, step: &Step, fails: bool) -> Vec<u64> {
        if step.encodes() {
            self.encode(step);
            return Vec::new();
        }
        let pages = &mut self.ledger.borrow_mut().pages;
        let (mut entries, mut written, mut read) = (Vec::new(), HashSet::new(), HashSet::new());
        for ((&token, &position), &row) in step.tokens.iter().zip(&step.positions).zip(&step.sequences) {
            let page = |at: usize| step.pages[row as usize * step.pages_shape[1] + at / self.page_tokens] as u32;
            let position = position as usize;
            let earlier: Vec<_> = (0..position).map(|at| pages[&page(at)][&(at % self.page_tokens)]).collect();
            assert!(earlier.iter().map(|it| it.0).eq(0..position));
            entries.push(entry(&earlier.iter().map(|it| it.1).collect::<Vec<_>>(), token as u32));
            let value = if fails { 0 } else { entries[entries.len() - 1] };
            pages.get_mut(&page(position)).unwrap().insert(position % self.page_tokens, (position, value));
            self.page_owners.remove(&page(position));
            written.insert((page(position), row));
            read.extend((0..=position).step_by(self.page_tokens).map(|at| (page(at), row)));
        }
        let is_shared = |&(page, row): &(u32, i64)| read.iter().any(|other| other.0 == page && other.1 != row);
        assert!(!written.iter().any(is_shared), "a shared page was written");
        for (&token, id) in step.rows.iter().zip(&step.row_sequences) {
            for (page, _) in read.iter().filter(|it| it.1 == step.sequences[token as usize]) {
                assert_eq!(*self.page_owners.entry(*page).or_insert(self.owners[id]), self.owners[id]);
            }
        }
        step.rows.iter().map(|&row| entries[row as usize]).collect()
    }

    fn finish(&mut self, step: &Step, rows: Vec<u64>) {
        self.batcher.complete(step);
        self.computed += step.tokens.len();
        let mut pushed = BTreeMap::new();
        for (index, (&id, row)) in step.row_sequences.iter().zip(rows).enumerate() {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            if let Some(token) = pushed.get_mut(&id) {
                if *token != Some(step.row_token(index)) {
                    (*token, self.rejected) = (None, self.rejected + 1);
                    continue;
                }
                self.accepted += 1;
            }
            if self.is_interrupted {
                self.batcher.preempt_newest();
            }
            job.rows.push(row);
            let tokens = job.unscored() + job.rows.len() + 1;
            if tokens == job.prompt.len() + job.length {
                assert_eq!(job.rows, job.alone(self.page_tokens).1);
                self.finished.push((id, self.batcher.cached_tokens(id)));
                self.cancel(id);
            } else if tokens > job.prompt.len() {
                self.batcher.push(id, row as u32 % 3).unwrap();
                pushed.insert(id, Some(row as u32 % 3));
            }
        }
        assert_eq!(self.ledger.borrow().pages.len(), self.batcher.used_pages() + self.batcher.idle_pages());
    }

    fn step(&mut self) -> Option<Step> {
        let step = self.schedule()?;
        let rows = self.compute(&step, false);
        self.finish(&step, rows);
        Some(step)
    }

    fn drain(&mut self) {
        assert!((0..20_000).any(|_| self.step().is_none()) && self.jobs.is_empty());
        assert_eq!(self.batcher.used_pages(), 0);
    }

    /// Runs one job, and says how much of its prompt was cached.
    fn cached(&mut self, job: Job) -> usize {
        self.add(job);
        self.drain();
        self.finished.last().unwrap().1
    }
}

#[test]
fn whatever_happens_each_sequence_gets_what_it_gets_alone() {
    let (mut preemptions, mut cached, mut encodings) = (0, 0, 0);
    let (mut accepted, mut rejected) = (0, 0);
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let page_tokens = *random.choice(&[1, 2, 4, 16]).unwrap();
        let has_sources = seed % 3 == 0;
        let enough = if has_sources { 92usize } else { 60 }.div_ceil(page_tokens);
        let mut world = World::new(page_tokens, 2 * enough, random.usize(1..40), random.usize(1..10));
        let disturb = |world: &mut World, random: &mut fastrand::Rng| {
            let id = random.choice(world.jobs.keys().copied());
            match (random.u32(..24), id) {
                (0..=2, _) => {
                    let (common, all) = (random.u32(..40), random.u32(1..40));
                    let prompt: Vec<u32> = (0..all).map(|at| if at < common { at } else { random.u32(..3) }).collect();
                    let (owner, priority, scores_prompt) = (random.u8(..2), random.u64(..5) / 3, random.u8(..6) == 0);
                    let source = has_sources.then(|| Source { id: random.u64(..3), positions: 19 });
                    let job = Job { source, owner, priority, scores_prompt, ..Job::new(prompt, random.usize(1..20)) };
                    (0..1 + random.usize(..5) / 3).for_each(|_| _ = world.add(job.clone()));
                }
                (3, Some(id)) => world.cancel(id),
                (4..=6, Some(id)) => world.batcher.set_held(id, random.bool()),
                (7, _) => world.ledger.borrow_mut().limit = random.usize(..4 * enough),
                (8, _) => _ = world.batcher.evict_idle(random.usize(..10)),
                (9, _) => _ = world.batcher.preempt_newest(),
                (10, _) => world.batcher.evict_source(random.u64(..3)),
                (11, _) => world.budget.may_encode = random.bool(),
                _ => {}
            }
        };
        for _ in 0..150 {
            disturb(&mut world, &mut random);
            let Some(mut step) = world.schedule() else { continue };
            if seed % 2 == 0 {
                step = world.add_drafts(step, &mut random);
                world.is_interrupted = random.u8(..16) == 0;
            }
            disturb(&mut world, &mut random);
            let fails = random.u8(..8) == 0;
            let rows = world.compute(&step, fails);
            match fails {
                true if random.bool() => world.batcher.abandon(),
                true => {}
                false => world.finish(&step, rows),
            }
        }
        world.ledger.borrow_mut().limit = enough;
        world.is_interrupted = false;
        world.jobs.keys().for_each(|&id| world.batcher.set_held(id, false));
        world.drain();
        preemptions += world.batcher.preemptions();
        encodings += world.encodings;
        (accepted, rejected) = (accepted + world.accepted, rejected + world.rejected);
        cached += world.finished.iter().map(|it| it.1).sum::<usize>();
        if random.bool() {
            world.batcher.evict_idle(usize::MAX);
        } else {
            drop(world.batcher);
        }
        assert!(world.ledger.borrow().pages.is_empty(), "seed {seed}");
    }
    assert!(preemptions > 1000 && cached > 10_000 && encodings > 1000, "{preemptions} {cached} {encodings}");
    assert!(accepted > 1000 && rejected > 1000, "{accepted} {rejected}");
}

#[test]
fn a_draft_ends_with_its_page_which_is_reused_only_if_all_of_it_was_accepted() {
    let job = Job::new(0..5, 5);
    let right = job.alone(8).0;
    for wrong in [false, true] {
        let mut world = World::new(8, 100, 64, 64);
        let (id, mut draft) = (world.add(job.clone()), right[6..].to_vec());
        draft[1] += u32::from(wrong);
        world.step();
        let step = world.schedule().unwrap();
        let step = world.batcher.add_drafts(step, [draft.clone()]);
        assert_eq!((&step.positions[..], step.drafted), (&[5, 6, 7][..], 2));
        let rows = world.compute(&step, false);
        world.finish(&step, rows);
        world.cancel(id);
        assert_eq!(world.cached(Job::new([&right[..6], &draft].concat(), 1)), if wrong { 0 } else { 8 });
    }
}

#[test]
fn a_source_is_encoded_once_for_its_sequences_until_it_is_evicted() {
    let mut world = World::new(4, 100, 64, 64);
    let job = |id, first| Job { source: Some(Source { id, positions: 10 }), ..Job::new(first..first + 2, 5) };
    [(1, 0), (1, 5), (2, 0)].into_iter().for_each(|(id, first)| _ = world.add(job(id, first)));
    world.drain();
    assert_eq!((world.cached(job(1, 9)), world.encodings), (0, 2));
    world.batcher.evict_source(1);
    assert_eq!(world.batcher.idle_pages(), 3 + 1);
    assert_eq!([2, 1].map(|id| (world.cached(job(id, 0)), world.encodings)), [(0, 2), (0, 3)]);
}

#[test]
fn an_encoder_that_may_not_run_waits_only_for_those_that_can() {
    let mut world = World::new(4, 100, 64, 64);
    world.budget.may_encode = false;
    (0..2).for_each(|id| _ = world.add(Job { source: Some(Source { id, positions: 10 }), ..Job::new(0..2, 2) }));
    let encodes = Vec::from_iter(std::iter::from_fn(|| world.step()).map(|step| step.encodes()));
    assert_eq!(encodes, [true, false, false, true, false, false]);
}

#[test]
fn two_hundred_sequences_with_room_for_a_quarter_do_little_work_twice() {
    let mut world = World::new(16, 50 * 6, 256, 128);
    for first in 0..200 {
        world.add(Job::new(first..first + 40, 57));
    }
    world.drain();
    assert!(world.batcher.preemptions() > 0 && world.computed < 200 * 96 * 13 / 10, "{}", world.computed);
}

#[test]
fn a_short_request_passes_a_long_prompt_and_streams_keep_moving() {
    let mut world = World::new(16, 1000, 32, 8);
    let stream = world.add(Job::new(0..5, 100));
    world.step();
    let long = world.add(Job::new(100..700, 1));
    world.step();
    let short = world.add(Job::new(50..90, 2));
    while world.jobs.contains_key(&long) {
        assert!(world.step().unwrap().row_sequences.contains(&stream));
    }
    assert_eq!(world.finished, [(short, 0), (long, 0)]);
}

#[test]
fn choices_compute_their_prompt_about_once() {
    let mut world = World::new(16, 1000, 64, 32);
    (0..8).for_each(|_| _ = world.add(Job::new(0..200, 3)));
    world.drain();
    assert_eq!((world.computed, world.finished[0].1), (192 + 8 * (8 + 2), 0));
}

#[test]
fn prefixes_are_reused_by_their_owner_alone() {
    let mut world = World::new(4, 100, 64, 64);
    let first = Job::new(0..12, 9);
    assert_eq!(world.cached(first.clone()), 0);
    assert_eq!(world.cached(first.clone()), 8, "the last token is always computed");
    assert_eq!(world.cached(Job::new(first.alone(4).0, 1)), 20, "a second turn reuses the reply");
    assert_eq!(world.cached(Job { owner: 1, ..first.clone() }), 0);
    assert_eq!(world.cached(Job { scores_prompt: true, ..first }), 0);
}

#[test]
fn the_least_recently_used_tails_are_evicted_first() {
    let mut world = World::new(4, 100, 64, 64);
    let (a, b) = (Job::new(0..13, 1), Job::new(20..33, 1));
    assert_eq!([&a, &b, &a].map(|job| world.cached(job.clone())), [0, 0, 12]);
    assert_eq!((world.batcher.evict_idle(2), world.batcher.idle_pages()), (2, 4));
    assert_eq!([a, b].map(|job| world.cached(job)), [12, 4]);
}

#[test]
fn a_held_sequence_holds_up_nobody() {
    let mut world = World::new(4, 6, 64, 64);
    let slow = world.add(Job::new(0..18, 5));
    world.step();
    world.batcher.set_held(slow, true);
    assert!(matches!(world.batcher.schedule(world.budget), Schedule::Idle));
    let other = world.add(Job::new(30..48, 5));
    world.step();
    world.batcher.set_held(slow, false);
    world.drain();
    assert_eq!((world.finished, world.batcher.preemptions()), (vec![(other, 0), (slow, 0)], 1));
}

#[test]
fn a_lower_priority_number_takes_both_rows_and_pages() {
    for (limit, rows) in [(100, 2), (8, 8)] {
        let mut world = World::new(4, limit, 8, rows);
        (0..2).for_each(|first| _ = world.add(Job { priority: 1, ..Job::new(first..first + 3, 12) }));
        (0..5).for_each(|_| _ = world.step());
        let urgent = world.add(Job::new(50..70, 1));
        world.drain();
        assert_eq!(world.finished[0].0, urgent);
    }
}

#[test]
fn the_engine_hears_of_starvation_and_can_take_pages_back() {
    let mut world = World::new(4, 2, 64, 64);
    let oldest = world.add(Job::new(0..18, 30));
    let starved = world.batcher.schedule(world.budget);
    assert!(matches!(starved, Schedule::Starved { sequence, pages: 5 } if sequence == oldest));
    assert!(world.ledger.borrow().pages.is_empty());

    world.ledger.borrow_mut().limit = 100;
    world.add(Job::new(30..48, 30));
    assert_eq!(world.step().unwrap().pages_shape, [2, 8]);
    assert_eq!([world.batcher.preempt_newest(), world.batcher.preempt_newest()], [true, false]);
    assert_eq!(world.step().unwrap().row_sequences, [oldest], "the newest is not admitted again at once");
    world.drain();
}

#[test]
fn more_streams_than_rows_take_turns_and_let_a_newcomer_in() {
    let mut world = World::new(4, 1000, 64, 3);
    let streams = Vec::from_iter((0..6).map(|first| world.add(Job::new([first], 40))));
    (0..10).for_each(|_| _ = world.step());
    let newcomer = world.add(Job::new([9], 1));
    let rows = Vec::from_iter((0..3).flat_map(|_| world.step().unwrap().row_sequences));
    assert!(streams.iter().chain([&newcomer]).all(|id| rows.contains(id)), "{rows:?}");
    world.batcher.preempt_all();
    assert_eq!(world.batcher.used_pages(), 0);
    world.drain();
}

#[test]
fn what_could_never_fit_is_refused() {
    let memory = Memory(Rc::new(RefCell::new(Ledger { limit: 9, ..Ledger::default() })));
    let mut batcher = Batcher::new(memory, 2, 2);
    let new = |prompt| NewSequence { prompt, owner: b"", priority: 0, first_row: usize::MAX, source: None };
    assert_refused(batcher.add(new(&[])), "prompt");
    assert_refused(batcher.add(new(&[1; 5])), "prompt");
    let id = batcher.add(new(&[1; 4])).unwrap();
    let Schedule::Step(step) = batcher.schedule(StepBudget { tokens: 9, rows: 9, may_encode: true }) else { panic!() };
    batcher.complete(&step);
    assert_refused(batcher.push(id, 1), "max_tokens");
}
