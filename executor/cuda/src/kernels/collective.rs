//! The collectives that NCCL can do. The others run on the CPU.

use millrace_ir::{DType, Op};
use millrace_ops::collective::{Reduction, flat};

use crate::Lowered;

pub fn lower(op: &Op, operands: usize, dtype: DType) -> Option<Lowered> {
    let collective = flat(op).filter(|_| operands == 1)?;
    let is_alike = match collective.kind.reduction() {
        None => true,
        Some(_) if matches!(dtype, DType::I16 | DType::U16) => false,
        Some(Reduction::Sum | Reduction::Prod) => true,
        // NCCL does not promise that NaN wins, or that a mean's sum is wider than its type.
        Some(Reduction::Min | Reduction::Max) => dtype.is_integer(),
        Some(Reduction::Mean) => false,
    };
    is_alike.then(|| Lowered::exchanging(collective).padding_rows())
}
