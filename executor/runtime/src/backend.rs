//! What the runtime asks of a back end.

use std::sync::Arc;

use millrace_ir::{Op, Result, Value, View};
use millrace_ops::{Inputs, Output};

pub trait Backend: Send + Sync {
    /// A tuned kernel for this operator, or `None` to have it evaluated plainly.
    fn prepare(&self, op: &Op, operands: &[Option<&Value>]) -> Result<Option<Box<dyn Kernel>>>;
}

pub trait Kernel: Send + Sync {
    /// How this kernel wants one of its constant operands laid out.
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        None
    }

    /// Writes every element of the results, at least one of which is not empty.
    ///
    /// The operator's inference has accepted the operands' shapes. A packed operand has its own shape and the packed
    /// bytes.
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()>;
}

pub trait Packing: Send + Sync {
    /// The position of the operand to pack.
    fn operand(&self) -> usize;

    /// Names the layout. Packed bytes are kept on disk under this name, so any change to them must change it.
    fn layout(&self) -> String;

    fn size_bytes(&self) -> usize;

    /// Whether [`Self::pack`] takes elements at any alignment, and tells [`millrace_ir::heap::has_read_mapped`] of its
    /// progress. It then reads a program's file, and not a copy.
    fn reads_in_place(&self) -> bool {
        false
    }

    /// For a constant that `op` makes from one other: a packing that writes the same bytes straight from that one.
    fn absorb(&self, _op: &Op) -> Option<Arc<dyn Packing>> {
        None
    }

    /// Fills memory that is zeroed and aligned to [`millrace_ir::ALIGNMENT`].
    fn pack(&self, weights: View<'_>, into: &mut [u8]);
}

/// The back end with no kernels, against which the others are tested.
pub struct Plain;

impl Backend for Plain {
    fn prepare(&self, _: &Op, _: &[Option<&Value>]) -> Result<Option<Box<dyn Kernel>>> {
        Ok(None)
    }
}
