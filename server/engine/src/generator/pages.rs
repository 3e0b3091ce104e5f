//! Where the batcher's pages get their memory.
//!
//! On the host the driver charges for a page before it is used. A GPU or a rank charges for one itself, in the step
//! that first writes it, so there the driver finds out by refusals how many it can have.

use std::collections::HashSet;
use std::sync::Arc;

use millrace_generation::{PageMemory, Step};
use millrace_ir::step::PAGE_TOKENS;
use millrace_runtime::Resident;

use crate::memory::Charge;

/// After so many steps that found room, the ceiling rises.
const RECOVERY_STEPS: u32 = 32;
/// It first rises by one part in so many, and then each time by twice as much.
const FIRST_RISE_PARTS: usize = 16;

pub(super) enum Pages {
    Host(HostPages),
    Remote(RemotePages),
}

pub(super) struct HostPages {
    pub resident: Arc<Resident>,
    pub page_bytes: usize,
    pub headroom: usize,
    pub charge: Charge,
    /// Room that was waited for, and that the next pages take.
    pub granted: Charge,
    /// Since this was last cleared.
    pub has_refused: bool,
}

/// On a GPU, or on ranks.
pub(super) struct RemotePages {
    /// A GPU's.
    resident: Option<Arc<Resident>>,
    acquired: usize,
    /// Those that have been in a step, and so have memory.
    written: HashSet<u32>,
    /// What the ranks have yet to be told.
    pub released: Vec<u32>,
    ceiling: usize,
    rise: usize,
    steps_with_room: u32,
}

impl Pages {
    pub fn host(&mut self) -> Option<&mut HostPages> {
        if let Self::Host(pages) = self { Some(pages) } else { None }
    }

    pub fn remote(&mut self) -> Option<&mut RemotePages> {
        if let Self::Remote(pages) = self { Some(pages) } else { None }
    }
}

impl PageMemory for Pages {
    /// It evicts nothing, since an eviction may need the batcher.
    fn acquire(&mut self, _: u32) -> bool {
        match self {
            Self::Host(HostPages { charge, granted, page_bytes, .. }) if granted.bytes() >= *page_bytes => {
                charge.absorb(granted.split(*page_bytes));
                true
            }
            Self::Host(pages) => {
                let is_acquired = pages.charge.grow_leaving(pages.page_bytes, pages.headroom);
                pages.has_refused |= !is_acquired;
                is_acquired
            }
            Self::Remote(pages) => {
                let is_acquired = pages.acquired < pages.ceiling;
                pages.acquired += usize::from(is_acquired);
                is_acquired
            }
        }
    }

    fn release(&mut self, page: u32) {
        match self {
            Self::Host(HostPages { resident, charge, page_bytes, .. }) => {
                resident.release(page as usize);
                charge.shrink_to(charge.bytes() - *page_bytes);
            }
            Self::Remote(pages) => {
                pages.acquired -= 1;
                pages.erase(&[page]);
            }
        }
    }
}

impl RemotePages {
    pub fn new(resident: Option<Arc<Resident>>) -> Self {
        let (acquired, written, released, rise, steps_with_room) = Default::default();
        Self { resident, acquired, written, released, ceiling: usize::MAX, rise, steps_with_room }
    }

    /// Notes the pages that a step is about to write, and gives those that have no memory yet.
    pub fn write(&mut self, step: &Step) -> Vec<u32> {
        let page = |(&sequence, &position): (&i64, &i64)| {
            step.pages[sequence as usize * step.pages_shape[1] + position as usize / PAGE_TOKENS] as u32
        };
        step.sequences.iter().zip(&step.positions).map(page).filter(|&page| self.written.insert(page)).collect()
    }

    /// Frees the memory of pages that hold nothing of use.
    pub fn erase(&mut self, pages: &[u32]) {
        for &page in pages.iter().filter(|page| self.written.remove(page)) {
            match &self.resident {
                Some(resident) => resident.release(page as usize),
                None => self.released.push(page),
            }
        }
    }

    /// After a refusal, no more are taken for a while than there are now.
    pub fn lower_ceiling(&mut self) {
        (self.ceiling, self.rise, self.steps_with_room) = (self.acquired, self.acquired / FIRST_RISE_PARTS + 1, 0);
    }

    /// Lets so many more be tried.
    pub fn raise_ceiling(&mut self, pages: usize) {
        self.ceiling = self.ceiling.saturating_add(pages);
    }

    pub fn found_room(&mut self) {
        self.steps_with_room = (self.steps_with_room + 1) % RECOVERY_STEPS;
        if self.steps_with_room == 0 {
            self.raise_ceiling(self.rise);
            self.rise = self.rise.saturating_mul(2);
        }
    }
}
