//! Writes weights whose recipe ends in a cast between float types, with no whole copy in either type.

use std::ops::Range;
use std::sync::Arc;

use millrace_ir::{ConstId, DType, Data, DataMut, Plan, Source, View, heap};
use millrace_ops::fused::takes;
use millrace_ops::number::convert;

use crate::Packing;

/// The elements that are converted at a time.
const RUN: usize = 1 << 14;

/// Some of the elements of the constant that is cast.
struct Strip {
    elements: Range<usize>,
    to: DType,
}

/// For a constant that is cast from another: that one, and packings that each write the next part straight from it.
pub(crate) fn strips(plan: &Plan, id: ConstId) -> Option<(ConstId, impl Iterator<Item = Arc<dyn Packing>>)> {
    let constant = &plan.constants[id.index()];
    let Source::Derived { op, inputs, .. } = &constant.source else { return None };
    let ([Some(ingredient)], to) = (&inputs[..], constant.dtype) else { return None };
    let (len, step) = (constant.shape.iter().product(), heap::MAPPED_BYTES / to.size());
    let strip = move |start: usize| Arc::new(Strip { elements: start..(start + step).min(len), to }) as _;
    let is_between_floats = op.is("Cast") && takes(plan.constants[ingredient.index()].dtype) && takes(to);
    is_between_floats.then(|| (*ingredient, (0..len).step_by(step).map(strip)))
}

impl Packing for Strip {
    fn operand(&self) -> usize {
        0
    }

    fn layout(&self) -> String {
        String::new()
    }

    fn size_bytes(&self) -> usize {
        self.elements.len() * self.to.size()
    }

    fn reads_in_place(&self) -> bool {
        true
    }

    fn pack(&self, weights: View<'_>, into: &mut [u8]) {
        let (dtype, width) = (weights.dtype, weights.dtype.size());
        let runs = weights.bytes()[self.elements.start * width..self.elements.end * width].chunks(RUN * width);
        for (from, into) in runs.zip(into.chunks_mut(RUN * self.to.size())) {
            let aligned = View { dtype, shape: &[from.len() / width], raw: Data::Bytes(from) }.to_tensor();
            heap::has_read_mapped(from.len());
            convert(aligned.view(), self.to, DataMut::Bytes(into));
        }
    }
}
