//! A map that gives up what was used least recently.

use std::collections::HashMap;

use millrace_runtime::StretchKey as Key;

pub struct Recent<T> {
    /// With each one's size, and the time of its last use.
    entries: HashMap<Key, (T, usize, u64)>,
    size: usize,
}

impl<T> Recent<T> {
    pub fn new() -> Self {
        Self { entries: HashMap::new(), size: 0 }
    }

    #[cfg(test)]
    pub fn size(&self) -> usize {
        self.size
    }

    /// With the time since its last use.
    pub fn touch(&mut self, key: &Key, now: u64) -> Option<(&mut T, u64)> {
        self.entries.get_mut(key).map(|(value, _, used)| (value, now - std::mem::replace(used, now)))
    }

    pub fn insert(&mut self, key: Key, size: usize, now: u64, value: T) {
        self.size += size;
        self.size -= self.entries.insert(key, (value, size, now)).map_or(0, |old| old.1);
    }

    /// It makes some room at once, so that sorting is rare.
    pub fn trim(&mut self, most: usize) {
        if self.size <= most {
            return;
        }
        let mut by_age = Vec::from_iter(self.entries.iter().map(|(key, entry)| (entry.2, *key)));
        by_age.sort_unstable();
        for (_, key) in by_age {
            if self.size > most - most / 8 {
                self.size -= self.entries.remove(&key).map_or(0, |old| old.1);
            }
        }
    }
}
