//! The pages of a model's key-value cache, and who holds them.

use std::collections::BTreeSet;

use crate::prefixes::{PageName, Prefixes};

/// Where pages get their memory. Both calls are made while the batcher is borrowed, so neither may wait or call it.
pub trait PageMemory {
    /// Sets memory aside for a page, or refuses. It should be cheap: the batcher also finds out how much room there
    /// is by acquiring pages and releasing them unwritten.
    fn acquire(&mut self, page: u32) -> bool;

    /// Takes back a page, whose contents are no longer needed.
    fn release(&mut self, page: u32);
}

/// A page that has memory is in use (it has references), idle (it has none, but has a name) or blank (neither).
pub(crate) struct Pages<M: PageMemory> {
    pub memory: M,
    max_pages: u32,
    /// By page number.
    references: Vec<u32>,
    /// The numbers below `references.len()` that have no memory.
    vacant: BTreeSet<u32>,
    /// These last only until `release_blank`. Meanwhile a page can change hands with no risk of a refusal.
    blank: BTreeSet<u32>,
    prefixes: Prefixes,
}

impl<M: PageMemory> Pages<M> {
    pub fn new(memory: M, max_pages: u32) -> Self {
        let (vacant, blank) = Default::default();
        Self { memory, max_pages, references: Vec::new(), vacant, blank, prefixes: Prefixes::default() }
    }

    pub fn idle(&self) -> usize {
        self.prefixes.idle()
    }

    pub fn in_use(&self) -> usize {
        self.references.len() - self.vacant.len() - self.available()
    }

    /// How many times `take` would succeed.
    pub fn available(&self) -> usize {
        self.blank.len() + self.idle()
    }

    /// Asks for memory until `count` pages are blank and `headroom` more are blank or idle, or until it is refused.
    pub fn acquire(&mut self, count: usize, headroom: usize) {
        while self.blank.len() < count || self.available() < count + headroom {
            let page = self.vacant.first().copied().unwrap_or(self.references.len() as u32);
            if page >= self.max_pages || !self.memory.acquire(page) {
                return;
            }
            if !self.vacant.remove(&page) {
                self.references.push(0);
            }
            self.blank.insert(page);
        }
    }

    /// A page to write: a blank one, or else the idle one that was used least recently.
    pub fn take(&mut self) -> Option<u32> {
        let page = self.blank.pop_first().or_else(|| self.prefixes.evict())?;
        self.references[page as usize] = 1;
        Some(page)
    }

    pub fn contains(&self, name: &PageName) -> bool {
        self.prefixes.find(name).is_some()
    }

    /// A new reference to the page of that name.
    pub fn share(&mut self, name: &PageName) -> Option<u32> {
        let page = self.prefixes.find(name)?;
        self.prefixes.set_in_use(page);
        self.references[page as usize] += 1;
        Some(page)
    }

    /// Names a page that has just been filled, and returns the page to hold from now on: an equal one, if there is one.
    pub fn publish(&mut self, page: u32, name: PageName, source: Option<u64>) -> u32 {
        let Some(equal) = self.share(&name) else {
            self.prefixes.insert(name, source, page);
            return page;
        };
        self.give_up(&[page]);
        equal
    }

    /// Drops a reference to each of a sequence's pages. The last goes first, since it is useless without the others.
    pub fn give_up(&mut self, pages: &[u32]) {
        for &page in pages.iter().rev() {
            self.references[page as usize] -= 1;
            if self.references[page as usize] == 0 && !self.prefixes.set_idle(page) {
                self.blank.insert(page);
            }
        }
    }

    /// Releases up to `count` idle pages, and says how many.
    pub fn evict_idle(&mut self, count: usize) -> usize {
        let count = count.min(self.idle());
        self.blank.extend((0..count).filter_map(|_| self.prefixes.evict()));
        self.release_blank();
        count
    }

    pub fn evict_source(&mut self, source: u64) {
        self.blank.extend(self.prefixes.evict_source(source));
        self.release_blank();
    }

    pub fn release_blank(&mut self) {
        while let Some(page) = self.blank.pop_last() {
            self.memory.release(page);
            self.vacant.insert(page);
        }
    }
}

impl<M: PageMemory> Drop for Pages<M> {
    fn drop(&mut self) {
        for page in (0..self.references.len() as u32).filter(|page| !self.vacant.contains(page)) {
            self.memory.release(page);
        }
    }
}
