//! Lets a long evaluation notice that its request is no longer wanted.

use millrace_ir::Result;
use millrace_ir::heap;

use crate::{Inputs, RunContext};

/// Arithmetic operations between two questions: about a millisecond.
const INTERVAL: usize = 1 << 20;

pub(crate) struct Pace<'a> {
    blocks: &'a dyn RunContext,
    work: usize,
    outcome: Result<()>,
}

impl<'a> Pace<'a> {
    pub(crate) fn new(operands: &Inputs<'a>) -> Self {
        Self { blocks: operands.blocks, work: 0, outcome: Ok(()) }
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

    /// For a loop that cannot end early: skips its turns from when [`Self::spend`] fails.
    #[inline]
    pub(crate) fn unless_stopped(&mut self, work: usize, turn: impl FnOnce()) {
        if self.outcome.is_ok() {
            turn();
            self.outcome = self.spend(work);
        }
    }

    /// Why turns were skipped, if any were.
    pub(crate) fn outcome(self) -> Result<()> {
        self.outcome
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Error, ErrorKind, Fact, Op, Tensor, View};

    use super::*;
    use crate::build;

    struct Cancelled;

    impl RunContext for Cancelled {
        fn run(&self, _: usize, _: &[View<'_>]) -> Result<Vec<Tensor>> {
            unreachable!()
        }

        fn output_facts(&self, _: usize) -> Vec<Fact> {
            unreachable!()
        }

        fn check_wanted(&self) -> Result<()> {
            Err(Error::new(ErrorKind::Cancelled, "gone"))
        }
    }

    #[test]
    fn a_long_pass_over_a_tensor_is_stopped() {
        let x = Tensor::from_vec(vec![INTERVAL / 512 + 1, 512], vec![0f32; INTERVAL + 512]);
        for (name, count) in [("Exp", 1), ("Pow", 2), ("Softmax", 1), ("ReduceL2", 1)] {
            let operands = vec![Some(x.view()); count];
            let operator = build(&Op::new(name), count, 1).unwrap();
            let error = operator.evaluate_within(&Inputs::new(&operands, &Cancelled), usize::MAX).unwrap_err();
            assert_eq!(error.kind, ErrorKind::Cancelled, "{name}");
        }
    }
}
