//! What a driver does when memory is short: what it waits for, and what gives way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_generation::{Batcher, SequenceId, Step};

use super::driver::{Driver, HELD_RECHECK};
use super::pages::{Pages, RemotePages};
use super::stepping::{Setback, Stepper};
use crate::error::{Code, Error, Result};
use crate::loading::Loaded;
use crate::memory::Charge;
use crate::sharing::Wait;

const PAGES: &str = "the cache of keys and values";
/// A step of no more tokens than this is not made smaller while a sequence could give up its pages instead.
const SMALL_STEP_TOKENS: usize = 16;
/// A refusal costs one part in so many of the idle pages, at least.
const EVICTED_PARTS: usize = 4;
/// A lone sequence that finds no room keeps its pages for a part of its age, so the newer of two drivers gives way.
const AGE_PARTS: u32 = 4;
const PATIENCE: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(5)];

/// What has gone wrong on a GPU or on ranks since the last token.
#[derive(Default)]
pub(super) struct Trouble {
    has_lost_cache: bool,
    /// When a lone sequence first found no room, and when it last did so with all its pages.
    stuck_since: Option<Instant>,
    waiting_since: Option<Instant>,
}

impl Driver {
    /// Lets the weights be evicted, unless there are jobs that could not load them again.
    pub(super) fn release_model(&mut self) {
        let is_needed = self.jobs.values().any(|it| it.job.version.is_deleted());
        let Stepper::Local { model, tenancy, .. } = &mut self.stepper else { return };
        tenancy.iter_mut().for_each(|tenancy| tenancy.release_weights());
        tenancy.take_if(|_| self.cache.batcher.lock().used_pages() == 0);
        if model.take_if(|_| !is_needed).is_some() {
            self.ledger.wake();
        }
    }

    /// Says whether the model is at hand, or is for ranks to load. If not, it is time to look at the jobs again.
    pub(super) async fn has_model(&mut self, steps: &Arc<Loaded>) -> bool {
        let Stepper::Local { model: model @ None, .. } = &mut self.stepper else { return true };
        let wait = self.generators.wait();
        let outcome = match self.runner.loader.reload(steps).await {
            Ok(loaded) => {
                *model = Some(loaded);
                Ok(())
            }
            Err(error) => self.yield_to_others(wait, error).await,
        };
        outcome.unwrap_or_else(|error| self.end_all(&error));
        false
    }

    /// Finds more pages for the oldest sequence, without which nothing can run.
    pub(super) async fn find_pages(&mut self, steps: &Loaded, sequence: SequenceId, pages: usize) {
        // Only trying shows whether a GPU or a rank has them.
        if self.cache.with_remote(|remote| remote.raise_ceiling(pages.max(1))).is_some() {
            return;
        }
        match self.await_room(steps, pages.max(1) * self.cache.page_bytes, PAGES).await {
            Ok(room) => self.cache.change(|batcher| {
                batcher.memory().host().zip(room).into_iter().for_each(|(pages, room)| pages.granted.absorb(room));
            }),
            Err(error) => self.fail(sequence, error),
        }
    }

    /// After a step that gave nothing, sees to it that the next does better, or gives the error for its sequences.
    /// `new` are the pages that it would have been the first to write.
    pub(super) async fn recover(&mut self, steps: &Loaded, step: &Step, new: &[u32], setback: Setback) -> Result<()> {
        let (is_remote, tokens) = (self.cache.with_remote(|pages| pages.erase(new)).is_some(), step.tokens.len());
        self.cache.change(Batcher::abandon);
        if let Some(error) = self.stepper.failure() {
            return Err(error);
        }
        match setback {
            // Nothing gives way to a draft.
            Setback::NoRoom(_) | Setback::TooLarge(_) if step.drafted > 0 => {
                self.drafting.pause();
                Ok(())
            }
            // The first time, a rank has evicted the cache, as likely as not.
            Setback::Failed(error) if error.code == Code::Unavailable => {
                let Stepper::Ranks(shared) = &self.stepper else { return Err(error) };
                self.trouble.has_lost_cache = !self.trouble.has_lost_cache && !shared.is_retired();
                if !self.trouble.has_lost_cache {
                    shared.note_failure();
                }
                self.start_afresh().await;
                if self.trouble.has_lost_cache { Ok(()) } else { Err(error) }
            }
            Setback::Failed(error) => Err(error),
            Setback::NoRoom(0) | Setback::TooLarge(_) if is_remote && self.shed(step, new.len()) => Ok(()),
            // The first time, its pages may be spread over slabs that are otherwise empty.
            Setback::TooLarge(error) if is_remote => {
                self.start_afresh().await;
                let lone = step.members.first().and_then(|id| self.sequences.get_mut(id));
                let is_first = lone.is_some_and(|lone| !std::mem::replace(&mut lone.was_too_large, true));
                if is_first { Ok(()) } else { Err(error.within("the prompt and its reply do not fit even alone")) }
            }
            Setback::NoRoom(0) if is_remote => self.await_others().await,
            Setback::TooLarge(error) if tokens <= 1 => Err(error),
            Setback::TooLarge(_) => self.find_working_memory(steps, tokens, 0).await,
            Setback::NoRoom(lacked) => self.find_working_memory(steps, tokens, lacked).await,
        }
    }

    /// `lacked` is what a step lacked of the host's memory.
    async fn find_working_memory(&mut self, steps: &Loaded, tokens: usize, lacked: usize) -> Result<()> {
        let preempt = |batcher: &mut Batcher<Pages>| batcher.memory().host().is_some() && batcher.preempt_newest();
        if lacked > 0 && tokens <= SMALL_STEP_TOKENS && self.cache.change(preempt) {
            return Ok(());
        }
        if tokens <= 1 {
            // Only others can make room now, on the host or on a GPU.
            match lacked {
                0 => tokio::time::sleep(HELD_RECHECK).await,
                _ => drop(self.await_room(steps, lacked, "a step's working memory").await?),
            }
        }
        self.budget.halve(tokens);
        Ok(())
    }

    /// Asks less of a GPU or of ranks, unless only one token of one sequence is left.
    ///
    /// A refusal does not say whether pages or working memory were lacking, so prompts' chunks and sequences take turns
    /// to give way, once the idle pages have.
    fn shed(&mut self, step: &Step, new_pages: usize) -> bool {
        let tokens = step.tokens.len();
        let has_chunks = tokens > step.members.len() + SMALL_STEP_TOKENS;
        let may_preempt = !has_chunks || (new_pages > 0 && self.was_halved);
        let has_shed = self.cache.change(|batcher| {
            let has_shed = batcher.idle_pages() > 0 || (may_preempt && batcher.preempt_newest());
            batcher.evict_idle(new_pages.max(batcher.idle_pages().div_ceil(EVICTED_PARTS)));
            has_shed
        });
        self.was_halved = !has_shed;
        if has_shed {
            self.cache.with_remote(RemotePages::lower_ceiling);
        } else {
            self.budget.halve(tokens);
        }
        has_shed || tokens > 1 || self.cache.change(Batcher::preempt_newest)
    }

    async fn start_afresh(&mut self) {
        self.forget_pages().await;
        self.release_model();
        self.budget = self.stepper.budget();
    }

    /// Only others can make room on the GPU or the ranks now. If they are slow to, they may be waiting for this driver.
    async fn await_others(&mut self) -> Result<()> {
        let stuck = self.trouble.stuck_since.get_or_insert_with(Instant::now).elapsed();
        let waited = self.trouble.waiting_since.get_or_insert_with(Instant::now).elapsed();
        let age = self.jobs.values().next().map(|oldest| oldest.job.arrived.elapsed()).unwrap_or_default();
        self.budget = self.stepper.budget();
        if stuck > self.step_timeout {
            self.trouble = Trouble::default();
            return Err(self.cache.ledger.no_room(PAGES));
        }
        if waited < (age / AGE_PARTS).clamp(PATIENCE[0], PATIENCE[1]) {
            tokio::time::sleep(HELD_RECHECK.mul_f64(fastrand::f64())).await;
            return Ok(());
        }
        self.trouble.waiting_since = None;
        self.forget_pages().await;
        self.await_turn().await;
        Ok(())
    }

    /// Waits on the host. `None` if it is time to look at the jobs again. Meanwhile nobody waits for what this holds.
    async fn await_room(&mut self, steps: &Loaded, bytes: usize, what: &str) -> Result<Option<Charge>> {
        let pages = self.cache.change(|batcher| batcher.used_pages() * usize::from(batcher.memory().host().is_some()));
        let stalled = self.ledger.stall(steps.model_bytes() + pages * self.cache.page_bytes);
        let wait = self.generators.wait();
        let taken = tokio::select! {
            biased;
            taken = self.ledger.take(bytes, what) => taken,
            () = self.clients.notified() => return Ok(None),
        };
        drop(stalled);
        match taken {
            Ok(room) => Ok(Some(room)),
            Err(error) => self.yield_to_others(wait, error).await.map(|()| None),
        }
    }

    /// After a refusal for want of room that another generator holds, gives up all that this one does, and waits.
    /// Any other error is given back.
    async fn yield_to_others(&mut self, wait: Wait, error: Error) -> Result<()> {
        if !wait.was_contested(self.ledger.patience()) || error.code != Code::Overloaded {
            return Err(error);
        }
        self.cache.change(|batcher| {
            batcher.preempt_all();
            batcher.memory().host().into_iter().for_each(|pages| pages.granted.shrink_to(0));
        });
        self.await_turn().await;
        Ok(())
    }

    async fn await_turn(&mut self) {
        self.release_model();
        self.cache.ledger.wake();
        tokio::select! {
            () = self.generators.await_end() => {}
            () = self.clients.notified() => {}
        }
    }
}
