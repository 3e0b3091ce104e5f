//! Finds full pages by their content, and remembers which were used least recently.

use std::collections::{BTreeMap, HashMap};

/// A hash of an owner, of any source, and of every token up to the end of a page.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PageName([u8; 32]);

impl PageName {
    /// What comes before an owner's first page.
    pub fn root(owner: &[u8]) -> Self {
        Self(blake3::derive_key("millrace cache page owner", owner))
    }

    /// What comes before the first page of one of this owner's sources.
    pub fn of_source(&self, source: u64) -> Self {
        let key = blake3::derive_key("millrace cache page source", &self.0);
        Self(blake3::keyed_hash(&key, &source.to_le_bytes()).into())
    }

    /// The name of the page that follows this one and holds `tokens`.
    pub fn next(&self, tokens: &[u32]) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for token in tokens {
            hasher.update(&token.to_le_bytes());
        }
        Self(hasher.finalize().into())
    }
}

struct Entry {
    name: PageName,
    source: Option<u64>,
    idle_since: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Prefixes {
    pages: HashMap<PageName, u32>,
    entries: HashMap<u32, Entry>,
    /// Pages that no sequence holds, by when the last one let go.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

impl Prefixes {
    pub fn find(&self, name: &PageName) -> Option<u32> {
        self.pages.get(name).copied()
    }

    pub fn insert(&mut self, name: PageName, source: Option<u64>, page: u32) {
        self.pages.insert(name, page);
        self.entries.insert(page, Entry { name, source, idle_since: None });
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    /// Returns false for a page with no name, which is not worth keeping.
    pub fn set_idle(&mut self, page: u32) -> bool {
        let Some(entry) = self.entries.get_mut(&page) else { return false };
        self.clock += 1;
        entry.idle_since = Some(self.clock);
        self.idle.insert(self.clock, page);
        true
    }

    pub fn set_in_use(&mut self, page: u32) {
        if let Some(since) = self.entries.get_mut(&page).and_then(|entry| entry.idle_since.take()) {
            self.idle.remove(&since);
        }
    }

    /// Forgets the page that has been idle longest, and returns it.
    pub fn evict(&mut self) -> Option<u32> {
        let (_, page) = self.idle.pop_first()?;
        self.pages.remove(&self.entries.remove(&page)?.name);
        Some(page)
    }

    /// Forgets the idle pages of a source's sequences, and returns them.
    pub fn evict_source(&mut self, source: u64) -> Vec<u32> {
        let evicted = self.idle.extract_if(.., |_, page| self.entries[page].source == Some(source));
        let pages = Vec::from_iter(evicted.map(|(_, page)| page));
        pages.iter().filter_map(|page| self.entries.remove(page)).for_each(|entry| _ = self.pages.remove(&entry.name));
        pages
    }
}
