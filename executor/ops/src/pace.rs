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
    use millrace_ir::{DType, Error, ErrorKind, Fact, Op, Tensor, Text, View};

    use super::*;
    use crate::build;
    use crate::fused::{ChannelsLast, Ending, QuantizedProduct};
    use crate::testing::{cast, counting};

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

    fn assert_stops(op: &Op, operands: &[Tensor]) {
        let views: Vec<_> = operands.iter().map(|operand| Some(operand.view())).collect();
        let outcome = build(op, views.len(), 1).unwrap().evaluate_within(&Inputs::new(&views, &Cancelled), usize::MAX);
        assert_eq!(outcome.err().map(|error| error.kind), Some(ErrorKind::Cancelled), "{op:?}");
    }

    #[test]
    fn a_long_pass_over_a_tensor_is_stopped() {
        let x = Tensor::from_vec(vec![INTERVAL / 512 + 1, 512], vec![0f32; INTERVAL + 512]);
        for (name, count) in [("Exp", 1), ("Pow", 2), ("Softmax", 1), ("ReduceL2", 1)] {
            assert_stops(&Op::new(name), &vec![x.clone(); count]);
        }
    }

    #[test]
    fn comparing_many_long_strings_is_stopped() {
        let texts = |shape| Tensor::from_vec(shape, vec![Text::from(vec![b'a'; 1 << 10]); 64]);
        assert_stops(&Op::new("Equal"), &[texts(vec![64, 1]), texts(vec![64])]);
    }

    #[test]
    fn a_fused_product_that_is_evaluated_plainly_is_stopped() {
        let sums = |convolution| QuantizedProduct { convolution, ending: Ending::Sums, ..<_>::default() }.op();
        let (matrices, image_and_filters) = ([&[128, 128][..]; 2], [&[1, 128, 128][..], &[128, 128, 1]]);
        for (op, shapes, dtype) in [
            (Op::fused("Linear"), matrices, DType::F32),
            (Op::fused("Linear"), matrices, DType::F16),
            (ChannelsLast::wrap(&Op::new("Conv")), image_and_filters, DType::F32),
            (sums(None), matrices, DType::U8),
            (sums(Some(Op::new("ConvInteger"))), image_and_filters, DType::U8),
        ] {
            assert_stops(&op, &shapes.map(|shape| cast(&counting(shape), dtype)));
        }
    }
}
