//! Continuous batching: which tokens of which sequences go into a model's next step.
//!
//! There is no prefill phase. A sequence has tokens and a count of those computed, and the count rises only when a
//! step succeeds. Sequences are ranked by priority and then by arrival; "oldest" and "newest" mean that order.
//!
//! An encoder-decoder's source takes the first pages of its sequence, as placeholder tokens. So it is shared, preempted
//! and computed again as any prefix is, but always whole and in a step of its own.
//!
//! A draft is computed in the free slots of its sequence's last page, so it never needs memory. Its tokens become the
//! sequence's only as they are accepted. The slots of the others are written again.

use std::collections::{BTreeMap, HashSet, VecDeque};

use millrace_ir::{Error, Result};

use crate::invalid;
use crate::pages::{PageMemory, Pages};
use crate::prefixes::PageName;
use crate::step::{Schedule, SequenceId, Step, StepBudget};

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

    /// The pages that it need not compute itself: those before the first token whose logits it wants.
    fn reusable(&self, page_tokens: usize) -> &[PageName] {
        &self.names[..self.next_row / page_tokens]
    }

    /// Puts as many more of its tokens into the step as `limit` allows, and takes them from `left`.
    fn schedule(&mut self, limit: StepBudget, left: &mut StepBudget) {
        if self.awaits_encoder() {
            return;
        }
        let start = self.computed + self.scheduled;
        let first_row = self.next_row.max(start);
        let end = self.tokens.len().min(start.saturating_add(limit.tokens)).min(first_row.saturating_add(limit.rows));
        self.scheduled += end - start;
        left.tokens -= end - start;
        left.rows -= end.saturating_sub(first_row);
    }
}

/// What is known while one step is being built.
struct Round {
    oldest: SequenceId,
    left: StepBudget,
    may_admit: bool,
    /// The page that each admitted prompt will fill next.
    upcoming: HashSet<PageName>,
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

    /// Builds the next step. One that is still in flight is abandoned first, so it must not be running.
    pub fn schedule(&mut self, budget: StepBudget) -> Schedule {
        self.abandon();
        let mut ready: Vec<SequenceId> =
            self.sequences.iter().filter(|(_, it)| !it.is_held && !it.awaits_token()).map(|(&id, _)| id).collect();
        ready.sort_by_key(|id| self.sequences[id].rank());
        let Some(&oldest) = ready.first() else { return Schedule::Idle };

        let left = StepBudget { tokens: budget.tokens.max(1), rows: budget.rows.max(1), ..budget };
        let mut round = Round { oldest, left, may_admit: self.paused_steps == 0, upcoming: HashSet::new() };
        let lacking = self.find_pages(oldest, &mut round);
        let (mut decoding, prompts): (Vec<_>, Vec<_>) = ready.iter().partition(|id| self.sequences[id].is_decoding());
        // If there are more of them than rows, they take turns.
        decoding.sort_by_key(|id| (self.sequences[id].priority, self.sequences[id].last_step));

        // Sequences that decode leave a row to a prompt, but not the only row unless it is older.
        let rank = |id: &SequenceId| self.sequences[id].rank();
        let prompt = prompts.first().map(rank).filter(|_| lacking == 0);
        let has_several_rows = left.rows > 1 && left.tokens > 1;
        for id in decoding {
            let sequence = &self.sequences[&id];
            let kept =
                usize::from(prompt.is_some_and(|prompt| {
                    prompt < sequence.rank() || (has_several_rows && prompt.0 == sequence.priority)
                }));
            let fits = round.left.tokens > kept && round.left.rows > kept;
            if fits && sequence.is_admitted() && self.find_pages(id, &mut round) == 0 {
                self.sequence(id).schedule(round.left, &mut round.left);
            }
        }
        self.schedule_prompts(prompts, &mut round);
        self.pages.release_blank();

        let may_encode = budget.may_encode || self.sequences.values().all(|it| it.scheduled == 0);
        let step = match ready.iter().find(|id| may_encode && self.sequences[id].awaits_encoder()) {
            Some(&id) => self.build_encoding(id),
            None => self.build_step(&ready),
        };
        if step.members.is_empty() {
            self.victims(|it| it.is_held).into_iter().for_each(|id| self.preempt(id));
            self.pages.release_blank();
            // It has given back those that it could get, so it needs room for them too.
            let Sequence { tokens, pages, .. } = &self.sequences[&oldest];
            return Schedule::Starved {
                sequence: oldest,
                pages: tokens.len().div_ceil(self.page_tokens) - pages.len(),
            };
        }
        self.in_flight = Some(step.serial);
        Schedule::Step(step)
    }

    /// Gives the step in flight with a draft after each member's tokens. It panics if given another.
    ///
    /// A draft is cut at the end of its page, and only a sequence that is decoding takes one.
    pub fn add_drafts(&mut self, step: Step, drafts: impl IntoIterator<Item = Vec<u32>>) -> Step {
        assert_eq!(self.in_flight, Some(step.serial), "the step is not in flight");
        if step.encodes() {
            return step;
        }
        let page_tokens = self.page_tokens;
        for (&id, mut draft) in step.members.iter().zip(drafts) {
            let sequence = self.sequence(id);
            let room = sequence.pages.len() * page_tokens - sequence.tokens.len();
            draft.truncate(if sequence.is_decoding() { room } else { 0 });
            sequence.draft = draft.into();
        }
        let step = self.build_step(&step.members);
        self.in_flight = Some(step.serial);
        step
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
    pub fn capacity(&self) -> usize {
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

    /// Half of what is left goes to the oldest prompt, so that it ends. The rest goes to the shortest, so that they
    /// pass long ones.
    fn schedule_prompts(&mut self, mut prompts: Vec<SequenceId>, round: &mut Round) {
        round.upcoming.extend(prompts.iter().filter_map(|&id| self.upcoming_page(id)));
        let half =
            StepBudget { tokens: round.left.tokens.div_ceil(2), rows: round.left.rows.div_ceil(2), ..round.left };
        if let Some(&id) = prompts.iter().find(|&&id| self.admit(id, round)) {
            self.sequence(id).schedule(half, &mut round.left);
        }
        prompts.sort_by_cached_key(|id| {
            let sequence = &self.sequences[id];
            let done = (sequence.computed + sequence.scheduled).max(self.cached_pages(sequence) * self.page_tokens);
            (sequence.priority, sequence.tokens.len() - done, sequence.arrival)
        });
        for id in prompts {
            if self.admit(id, round) {
                self.sequence(id).schedule(round.left, &mut round.left);
            }
        }
    }

    /// Whether a prompt has pages, or can be given them now.
    fn admit(&mut self, id: SequenceId, round: &mut Round) -> bool {
        let sequence = &self.sequences[&id];
        if sequence.is_admitted() {
            return true;
        }
        if !round.may_admit || round.left.tokens == 0 || round.left.rows == 0 {
            return false;
        }
        // If another prompt is about to compute the same page, this one waits to reuse it.
        let missing = sequence.reusable(self.page_tokens).get(self.cached_pages(sequence));
        if missing.is_some_and(|name| round.upcoming.contains(name)) || self.find_pages(id, round) > 0 {
            return false;
        }
        round.upcoming.extend(self.upcoming_page(id));
        true
    }

    fn upcoming_page(&self, id: SequenceId) -> Option<PageName> {
        let sequence = &self.sequences[&id];
        sequence.names.get(sequence.computed / self.page_tokens).copied().filter(|_| sequence.is_admitted())
    }

    /// A page is never evicted before those that follow it, so the cached ones are a prefix.
    fn cached_pages(&self, sequence: &Sequence) -> usize {
        sequence.reusable(self.page_tokens).partition_point(|name| self.pages.contains(name))
    }

    /// Gives a sequence pages for all its tokens, or else none, and returns how many it lacks.
    fn find_pages(&mut self, id: SequenceId, round: &mut Round) -> usize {
        let sequence = &self.sequences[&id];
        let wanted = sequence.tokens.len().div_ceil(self.page_tokens) - sequence.pages.len();
        if wanted == 0 {
            return 0;
        }
        let (rank, is_new) = (sequence.rank(), !sequence.is_admitted());
        let reusable = if is_new { sequence.reusable(self.page_tokens) } else { &[] };
        let mut found: Vec<u32> = reusable.iter().map_while(|name| self.pages.share(name)).collect();
        let (reused, count) = (found.len(), wanted - found.len());

        // A newcomer leaves a page for each running sequence to grow into, or it would be preempted at once.
        let must_yield = is_new && id != round.oldest;
        let running = self.sequences.values().filter(|it| it.is_admitted() && !it.is_held);
        let headroom = if must_yield { running.count() + 1 } else { 0 };
        self.pages.acquire(count, headroom);
        let lacking = self.make_room(count + headroom, |other| {
            other.is_held || if must_yield { other.priority > rank.0 } else { other.rank() > rank }
        });
        if lacking > 0 {
            self.pages.give_up(&found);
            round.may_admit = false;
            return lacking;
        }

        found.extend((0..count).filter_map(|_| self.pages.take()));
        let cached_tokens = reused * self.page_tokens;
        let sequence = self.sequence(id);
        sequence.pages.append(&mut found);
        sequence.computed += cached_tokens;
        sequence.cached_tokens.get_or_insert(cached_tokens);
        0
    }

    /// Preempts sequences until `count` pages are available, unless that is hopeless. Returns how many are lacking.
    fn make_room(&mut self, count: usize, may_preempt: impl Fn(&Sequence) -> bool) -> usize {
        if self.pages.available() >= count {
            return 0;
        }
        let mut victims = self.victims(may_preempt);
        let at_best = self.pages.available() + victims.iter().map(|id| self.sequences[id].pages.len()).sum::<usize>();
        if at_best < count {
            return count - at_best;
        }
        while self.pages.available() < count
            && let Some(victim) = victims.pop()
        {
            self.preempt(victim);
        }
        count.saturating_sub(self.pages.available())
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

    /// Takes the place of all that has been scheduled. Pages of the source that are still cached get their bits again.
    fn build_encoding(&mut self, id: SequenceId) -> Step {
        self.clock += 1;
        self.sequences.values_mut().for_each(|it| it.scheduled = 0);
        let (serial, page_tokens, sequence) = (self.clock, self.page_tokens, self.sequence(id));
        sequence.scheduled = sequence.start - sequence.computed;
        let mut pages = Vec::from_iter(sequence.pages[..sequence.start / page_tokens].iter().map(|&it| i64::from(it)));
        pages.resize(pages.len().next_power_of_two(), 0);
        let count = sequence.source.map_or(0, |source| source.positions);
        let (positions, sequences) = ((0..count as i64).collect(), vec![0; count]);
        Step {
            positions,
            sequences,
            pages_shape: [1, pages.len()],
            pages,
            members: vec![id],
            serial,
            ..Step::default()
        }
    }

    fn build_step(&mut self, ready: &[SequenceId]) -> Step {
        self.clock += 1;
        let members: Vec<_> =
            ready.iter().map(|id| (*id, &self.sequences[id])).filter(|(_, it)| it.scheduled > 0).collect();
        let pages_read = |it: &Sequence| (it.computed + it.scheduled).div_ceil(self.page_tokens);
        let width = members.iter().map(|(_, it)| pages_read(it)).max().unwrap_or(0).next_power_of_two();
        let mut step = Step { serial: self.clock, pages_shape: [members.len(), width], ..Step::default() };
        for (index, (id, sequence)) in members.into_iter().enumerate() {
            step.pages.extend(sequence.pages[..pages_read(sequence)].iter().map(|&page| i64::from(page)));
            step.members.push(id);
            step.pages.resize((index + 1) * width, 0);
            step.drafted += sequence.draft.len();
            let tokens = sequence.tokens[sequence.computed..][..sequence.scheduled].iter().chain(&sequence.draft);
            for (position, &token) in (sequence.computed..).zip(tokens) {
                if position >= sequence.next_row {
                    step.rows.push(step.tokens.len() as i64);
                    step.row_sequences.push(id);
                }
                step.tokens.push(token.into());
                step.positions.push(position as i64);
                step.sequences.push(index as i64);
            }
        }
        step
    }

    fn end_step(&mut self) {
        self.in_flight = None;
        self.sequences.values_mut().for_each(|it| it.scheduled = 0);
        let removed: Vec<_> = self.sequences.iter().filter(|(_, it)| it.is_removed).map(|(&id, _)| id).collect();
        removed.into_iter().for_each(|id| self.remove(id));
        self.pages.release_blank();
    }
}
