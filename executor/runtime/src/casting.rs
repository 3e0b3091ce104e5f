//! Writes weights whose recipe ends in a cast between float types, a strip at a time.

use std::sync::Arc;

use millrace_ir::{Constant, DType, Data, DataMut, Op, View, heap};
use millrace_ops::fused::takes;
use millrace_ops::number::convert;

use crate::Packing;

/// The elements of a strip.
const STRIP: usize = 1 << 14;

struct Casting {
    to: DType,
    size_bytes: usize,
}

/// For a constant that `op` makes from `ingredient`: a packing that writes it, in its own layout, straight from that.
pub(crate) fn absorb(op: &Op, ingredient: &Constant, constant: &Constant) -> Option<Arc<dyn Packing>> {
    let is_between_floats = op.is("Cast") && takes(ingredient.dtype) && takes(constant.dtype);
    is_between_floats.then(|| Arc::new(Casting { to: constant.dtype, size_bytes: constant.size_bytes() }) as _)
}

impl Packing for Casting {
    fn operand(&self) -> usize {
        0
    }

    fn layout(&self) -> String {
        String::new()
    }

    fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    fn reads_in_place(&self) -> bool {
        true
    }

    fn pack(&self, weights: View<'_>, into: &mut [u8]) {
        let dtype = weights.dtype;
        for (from, into) in weights.bytes().chunks(STRIP * dtype.size()).zip(into.chunks_mut(STRIP * self.to.size())) {
            let aligned = View { dtype, shape: &[from.len() / dtype.size()], raw: Data::Bytes(from) }.to_tensor();
            heap::has_read_mapped(from.len());
            convert(aligned.view(), self.to, DataMut::Bytes(into));
        }
    }
}
