//! Continuous batching: a model's sequences and their pages, from step to step. `schedule.rs` builds each step.
//!
//! There is no prefill phase. A sequence has tokens and a count of those computed, and the count rises only when a
//! step succeeds. Sequences are ranked by priority and then by arrival; "oldest" and "newest" mean that order.
//!
//! An encoder-decoder's source takes the first pages of its sequence, as placeholder tokens. So it is shared, preempted
//! and computed again as any prefix is, but always whole and in a step of its own.
//!
//! A draft is computed in the free slots of its sequence's last page, so it never needs memory. Its tokens become the
//! sequence's only as they are accepted. The slots of the others are written again.

mod schedule;

use std::collections::{BTreeMap, VecDeque};

use millrace_ir::{Error, Result};

use crate::invalid;
use crate::pages::{PageMemory, Pages};
use crate::prefixes::PageName;
use crate::step::{SequenceId, Step};

/// For how many steps nothing is admitted after [`Batcher::preempt_newest`], unless a sequence leaves sooner.
const PAUSED_STEPS: u32 = 16;

/// A sequence to add. Each of a request's choices is one, and they share the work on their prompt.
#[derive(Clone, Copy, Debug)]
pub struct NewSequence<'a> {
    pub prompt: &'a [u32],
    /// Pages are reused only among sequences with the same owner.
    pub owner: &'a [u8],
    /// The lowest number goes first.
    pub priority: u64,
    /// The first token of the prompt that wants a row of logits. The last always gets one.
    pub first_row: usize,
    pub source: Option<Source>,
}

/// What an encoder reads for a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// Sequences share pages only if this is equal, so it must never stand for another input.
    pub id: u64,
    /// How many keys and values the encoder makes of it.
    pub positions: usize,
}

impl NewSequence<'_> {
    fn root(&self) -> PageName {
        let root = PageName::root(self.owner);
        self.source.map_or(root, |source| root.of_source(source.id))
    }

    /// Whole pages of placeholders for its source, and then its prompt.
    fn tokens(&self, page_tokens: usize) -> Vec<u32> {
        let start = self.source.map_or(0, |source| source.positions.next_multiple_of(page_tokens));
        std::iter::repeat_n(0, start).chain(self.prompt.iter().copied()).collect()
    }
}

struct Sequence {
    tokens: Vec<u32>,
    source: Option<Source>,
    /// Where its prompt is among `tokens`.
    start: usize,
    /// How many tokens have their keys and values in `pages`. It never passes `next_row`.
    computed: usize,
    /// The first position whose logits are still wanted.
    next_row: usize,
    /// Empty until it is admitted, and again once it is preempted.
    pages: Vec<u32>,
    root: PageName,
    /// A name for each full page of `tokens`, whether computed or not.
    names: Vec<PageName>,
    priority: u64,
    arrival: u64,
    cached_tokens: Option<usize>,
    /// The last step that it was in.
    last_step: u64,
    /// Its tokens in the step that is being built or is in flight.
    scheduled: usize,
    /// The guesses that follow `tokens` in that step. Once it is complete, those that have yet to be accepted.
    draft: VecDeque<u32>,
    is_held: bool,
    /// It was removed while a step was using its pages.
    is_removed: bool,
}

impl Sequence {
    fn rank(&self) -> (u64, u64) {
        (self.priority, self.arrival)
    }

    fn is_admitted(&self) -> bool {
        !self.pages.is_empty()
    }

    fn awaits_token(&self) -> bool {
        self.next_row == self.tokens.len()
    }

    fn is_decoding(&self) -> bool {
        self.is_admitted() && self.computed + 1 == self.tokens.len()
    }

    fn awaits_encoder(&self) -> bool {
        self.is_admitted() && self.computed < self.start
    }

    fn name_pages(&mut self, page_tokens: usize) {
        for page in self.tokens.chunks_exact(page_tokens).skip(self.names.len()) {
            self.names.push(self.names.last().unwrap_or(&self.root).next(page));
        }
    }

    /// Counts more of its tokens as computed, and publishes the pages that they fill.
    fn advance(&mut self, count: usize, pages: &mut Pages<impl PageMemory>, page_tokens: usize) {
        let (end, source) = (self.computed + count, self.source.map(|source| source.id));
        for index in self.computed / page_tokens..end / page_tokens {
            self.pages[index] = pages.publish(self.pages[index], self.names[index], source);
        }
        self.computed = end;
        self.next_row = self.next_row.max(end);
    }
}

/// Shares one model's steps and cache pages among its sequences. It knows only tokens and pages.
///
/// One step is in flight at a time, from [`schedule`](Self::schedule) to [`complete`](Self::complete) or
/// [`abandon`](Self::abandon). Every other method may be called meanwhile, and ignores an id that has been removed.
pub struct Batcher<M: PageMemory> {
    page_tokens: usize,
    max_pages: u32,
    pages: Pages<M>,
    sequences: BTreeMap<SequenceId, Sequence>,
    /// Numbers sequences, arrivals and steps.
    clock: u64,
    in_flight: Option<u64>,
    paused_steps: u32,
    preemptions: u64,
}

impl<M: PageMemory> Batcher<M> {
    /// Pages hold `page_tokens` tokens each, and are numbered below `max_pages`, lowest first.
    pub fn new(memory: M, page_tokens: usize, max_pages: u32) -> Self {
        assert!(page_tokens > 0, "a page holds at least one token");
        Self {
            page_tokens,
            max_pages,
            pages: Pages::new(memory, max_pages),
            sequences: BTreeMap::new(),
            clock: 0,
            in_flight: None,
            paused_steps: 0,
            preemptions: 0,
        }
    }

    pub fn add(&mut self, new: NewSequence<'_>) -> Result<SequenceId> {
        if new.prompt.is_empty() {
            return Err(invalid("prompt", "has no tokens"));
        }
        let tokens = new.tokens(self.page_tokens);
        let start = tokens.len() - new.prompt.len();
        if tokens.len() > self.capacity() {
            let (length, capacity) = (tokens.len(), self.capacity());
            return Err(invalid("prompt", format!("has {length} tokens, but the cache holds only {capacity}")));
        }
        self.clock += 1;
        let mut sequence = Sequence {
            tokens,
            source: new.source,
            start,
            computed: 0,
            next_row: start + new.first_row.min(new.prompt.len() - 1),
            pages: Vec::new(),
            root: new.root(),
            names: Vec::new(),
            priority: new.priority,
            arrival: self.clock,
            cached_tokens: None,
            last_step: 0,
            scheduled: 0,
            draft: VecDeque::new(),
            is_held: false,
            is_removed: false,
        };
        sequence.name_pages(self.page_tokens);
        self.sequences.insert(SequenceId(self.clock), sequence);
        Ok(SequenceId(self.clock))
    }

    /// Gives a sequence the token that was sampled from its last row, once that step is complete. Until then it is
    /// skipped. After an error, remove it.
    ///
    /// A token that is the next of its draft is accepted. That one's row was in the step, so push what it gives too.
    pub fn push(&mut self, id: SequenceId, token: u32) -> Result<()> {
        let capacity = self.capacity();
        let Some(sequence) = self.sequences.get_mut(&id).filter(|it| !it.is_removed) else { return Ok(()) };
        if !sequence.awaits_token() {
            return Err(Error::internal("a sequence was given a token before its last one was computed"));
        }
        if sequence.tokens.len() == capacity {
            return Err(invalid("max_tokens", format!("the reply has outgrown the cache of {capacity} tokens")));
        }
        sequence.tokens.push(token);
        sequence.name_pages(self.page_tokens);
        if sequence.draft.pop_front() != Some(token) {
            sequence.draft.clear();
            return Ok(());
        }
        sequence.next_row += 1;
        // It may have been preempted since the step.
        if sequence.is_admitted() {
            sequence.advance(1, &mut self.pages, self.page_tokens);
            self.pages.release_blank();
        }
        Ok(())
    }

    /// Ends a sequence, finished or cancelled. Its full pages stay as idle ones.
    pub fn remove(&mut self, id: SequenceId) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        sequence.is_removed = true;
        if sequence.scheduled == 0 {
            if sequence.is_admitted() {
                self.paused_steps = 0;
            }
            self.pages.give_up(&sequence.pages);
            self.pages.release_blank();
            self.sequences.remove(&id);
        }
    }

    /// Holds or resumes a sequence. A held one is skipped, and is the first to lose its pages. If it does, it also
    /// loses its place in line, or a slow reader would push others out each time that it resumed.
    pub fn set_held(&mut self, id: SequenceId, is_held: bool) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.is_held = is_held;
        }
    }

    /// Records that the step in flight has run. It panics if given another.
    pub fn complete(&mut self, step: &Step) {
        assert_eq!(self.in_flight, Some(step.serial), "the step is not in flight");
        for sequence in self.sequences.values_mut() {
            sequence.advance(sequence.scheduled, &mut self.pages, self.page_tokens);
            if sequence.scheduled > 0 {
                sequence.last_step = step.serial;
            }
        }
        self.paused_steps = self.paused_steps.saturating_sub(1);
        self.end_step();
    }

    /// Records that the step in flight failed or was never run. Its tokens will be scheduled again.
    pub fn abandon(&mut self) {
        if self.in_flight.is_some() {
            self.sequences.values_mut().filter(|it| it.scheduled > 0).for_each(|it| it.draft.clear());
            self.end_step();
        }
    }

    /// Makes a held sequence, or else the newest, give up its pages, and admits no other for a while. Its full pages
    /// become idle, so follow this with [`evict_idle`](Self::evict_idle).
    ///
    /// Returns false if there is none to take: the oldest that runs is spared, as are those in a step in flight.
    pub fn preempt_newest(&mut self) -> bool {
        let running = self.sequences.values().filter(|it| it.is_admitted() && !it.is_held);
        let oldest = running.map(Sequence::rank).min();
        let Some(victim) = self.victims(|it| it.scheduled == 0 && Some(it.rank()) != oldest).pop() else {
            return false;
        };
        self.preempt(victim);
        self.pages.release_blank();
        self.paused_steps = PAUSED_STEPS;
        true
    }

    /// Makes every sequence give up its pages, as another model's need them. No step may be running.
    pub fn preempt_all(&mut self) {
        self.abandon();
        self.victims(|_| true).into_iter().for_each(|id| self.preempt(id));
        self.pages.release_blank();
    }

    /// Releases every page, as their contents have been lost. No step may be running.
    pub fn forget_pages(&mut self) {
        self.preempt_all();
        self.evict_idle(usize::MAX);
        // What they found in the cache has spared them nothing.
        self.sequences.values_mut().filter(|it| it.last_step == 0).for_each(|it| it.cached_tokens = None);
    }

    /// Releases up to `count` idle pages, least recently used first, and says how many.
    pub fn evict_idle(&mut self, count: usize) -> usize {
        self.pages.evict_idle(count)
    }

    /// Releases the idle pages of a source that no later sequence will have.
    pub fn evict_source(&mut self, source: u64) {
        self.pages.evict_source(source);
    }

    /// Pages that are kept only in case a later prompt starts the same way.
    pub fn idle_pages(&self) -> usize {
        self.pages.idle()
    }

    pub fn used_pages(&self) -> usize {
        self.pages.in_use()
    }

    /// How much of a sequence's prompt was found in the cache when it was first admitted. Of a request's choices,
    /// ask the first: the others reuse its work.
    pub fn cached_tokens(&self, id: SequenceId) -> usize {
        self.sequences.get(&id).and_then(|it| it.cached_tokens?.checked_sub(it.start)).unwrap_or(0)
    }

    /// The most tokens that one sequence can have.
    fn capacity(&self) -> usize {
        self.page_tokens.saturating_mul(self.max_pages as usize)
    }

    /// How many of a prompt's pages a new sequence would find in the cache.
    pub fn known_pages(&self, new: NewSequence<'_>) -> usize {
        let tokens = new.tokens(self.page_tokens);
        let names = tokens.chunks_exact(self.page_tokens).scan(new.root(), |name, page| {
            *name = name.next(page);
            Some(*name)
        });
        names.take_while(|name| self.pages.contains(name)).count()
    }

    /// How often a sequence has had to give up its pages.
    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    pub fn memory(&mut self) -> &mut M {
        &mut self.pages.memory
    }

    fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences.get_mut(&id).expect("the id was just read from the map")
    }

    /// Sequences that could give up their pages, with the first to do so at the end.
    fn victims(&self, may_preempt: impl Fn(&Sequence) -> bool) -> Vec<SequenceId> {
        let mut victims: Vec<SequenceId> =
            self.sequences.iter().filter(|(_, it)| it.is_admitted() && may_preempt(it)).map(|(&id, _)| id).collect();
        victims.sort_by_key(|id| (self.sequences[id].is_held, self.sequences[id].rank()));
        victims
    }

    fn preempt(&mut self, id: SequenceId) {
        self.clock += 1;
        self.preemptions += 1;
        let now = self.clock;
        let sequence = self.sequence(id);
        (sequence.computed, sequence.scheduled) = (0, 0);
        if sequence.is_held {
            sequence.arrival = now;
        }
        let pages = std::mem::take(&mut sequence.pages);
        self.pages.give_up(&pages);
    }

    fn end_step(&mut self) {
        self.in_flight = None;
        self.sequences.values_mut().for_each(|it| it.scheduled = 0);
        let removed: Vec<_> = self.sequences.iter().filter(|(_, it)| it.is_removed).map(|(&id, _)| id).collect();
        removed.into_iter().for_each(|id| self.remove(id));
        self.pages.release_blank();
    }
}
