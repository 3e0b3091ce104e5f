//! Lets a long evaluation notice that its request is no longer wanted.

use millrace_ir::Result;
use millrace_ir::heap;

use crate::{Inputs, RunContext};

/// Arithmetic operations between two questions: about a millisecond.
const INTERVAL: usize = 1 << 20;

pub(crate) struct Pace<'a> {
    blocks: &'a dyn RunContext,
    work: usize,
}

impl<'a> Pace<'a> {
    pub(crate) fn new(operands: &Inputs<'a>) -> Self {
        Self { blocks: operands.blocks, work: 0 }
    }

    /// Counts operations, and fails if the request turns out to have expired or been cancelled.
    #[inline]
    pub(crate) fn spend(&mut self, work: usize) -> Result<()> {
        self.work = self.work.saturating_add(work.max(1));
        if self.work < INTERVAL {
            return Ok(());
        }
        self.work = 0;
        heap::reserve(0);
        self.blocks.check_wanted()
    }
}
