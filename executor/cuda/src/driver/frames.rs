//! Gives each page of a cache that is in use a frame, in one of a few large slabs.
//!
//! The driver is too slow to ask for each page. A page takes any free frame, so no slab is added while one has room.

use std::collections::BTreeSet;

/// A slab's number, and a place in it.
pub type Frame = (usize, usize);

pub struct Frames<Slab> {
    frames_of_slab: usize,
    /// Each with how many of its frames are in use.
    slabs: Vec<Option<(Slab, usize)>>,
    /// The lowest is taken first, which leaves the later slabs to empty.
    free: BTreeSet<Frame>,
    by_page: Vec<Option<Frame>>,
}

impl<Slab> Frames<Slab> {
    pub fn new(frames_of_slab: usize) -> Self {
        Self { frames_of_slab, slabs: Vec::new(), free: BTreeSet::new(), by_page: Vec::new() }
    }

    pub fn get(&self, page: usize) -> Option<(&Slab, usize)> {
        let (slab, place) = (*self.by_page.get(page)?)?;
        Some((&self.slabs[slab].as_ref()?.0, place))
    }

    /// Gives a page that has no frame one, unless none is free.
    pub fn assign(&mut self, page: usize) -> Option<(&Slab, usize)> {
        let frame = self.free.pop_first()?;
        self.by_page.resize(self.by_page.len().max(page + 1), None);
        self.by_page[page] = Some(frame);
        self.slabs[frame.0].as_mut()?.1 += 1;
        self.get(page)
    }

    pub fn release(&mut self, page: usize) {
        if let Some(frame) = self.by_page.get_mut(page).and_then(Option::take) {
            self.free.insert(frame);
            self.slabs[frame.0].iter_mut().for_each(|(_, used)| *used -= 1);
        }
    }

    pub fn add(&mut self, slab: Slab) {
        let number = self.slabs.iter().position(Option::is_none).unwrap_or(self.slabs.len());
        self.slabs.resize_with(self.slabs.len().max(number + 1), || None);
        self.slabs[number] = Some((slab, 0));
        self.free.extend((0..self.frames_of_slab).map(|place| (number, place)));
    }

    pub fn has_empty_slab(&self) -> bool {
        self.slabs.iter().flatten().any(|(_, used)| *used == 0)
    }

    pub fn take_empty_slab(&mut self) -> Option<Slab> {
        let number = self.slabs.iter().rposition(|slab| matches!(slab, Some((_, 0))))?;
        self.free.retain(|frame| frame.0 != number);
        Some(self.slabs[number].take()?.0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn pages_keep_frames_of_their_own_and_slabs_are_added_only_when_full() {
        let (mut random, mut frames) = (fastrand::Rng::with_seed(1), Frames::new(4));
        let (mut held, mut slabs) = (BTreeMap::new(), BTreeSet::new());
        for turn in 0..5000 {
            let page = random.usize(..40);
            if held.remove(&page).is_some() || turn / 500 % 2 == 1 {
                frames.release(page);
            } else {
                if frames.assign(page).is_none() {
                    assert_eq!(held.len(), 4 * slabs.len());
                    frames.add(turn);
                    slabs.insert(turn);
                    frames.assign(page);
                }
                held.insert(page, frames.get(page).map(|(&slab, place)| (slab, place)).unwrap());
            }
            assert_eq!(frames.has_empty_slab(), slabs.iter().any(|&slab| held.values().all(|it| it.0 != slab)));
            if turn % 7 == 0
                && let Some(slab) = frames.take_empty_slab()
            {
                slabs.remove(&slab);
            }
            assert!(held.iter().all(|(&page, (slab, place))| frames.get(page) == Some((slab, *place))));
            assert_eq!(BTreeSet::from_iter(held.values()).len(), held.len());
        }
    }
}
