//! Chooses which tokens of which sequences go into a model's next step, and finds pages for them.

use std::collections::HashSet;

use super::{Batcher, Sequence};
use crate::pages::PageMemory;
use crate::prefixes::PageName;
use crate::step::{Schedule, SequenceId, Step, StepBudget};

/// What is known while one step is being built.
struct Round {
    oldest: SequenceId,
    left: StepBudget,
    may_admit: bool,
    /// The page that each admitted prompt will fill next.
    upcoming: HashSet<PageName>,
}

impl Sequence {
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

impl<M: PageMemory> Batcher<M> {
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
}
