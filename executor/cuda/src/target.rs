//! The GPU as the compiler sees it.

use millrace_ir::{Device, Op, Target, Value};
use millrace_ops::fused::PagedAttention;

use crate::lower;

/// Answers without a driver or a device, so any server can plan for `cuda`.
pub struct CudaTarget;

impl Target for CudaTarget {
    fn name(&self) -> &str {
        "cuda"
    }

    fn supports(&self, op: &Op, operands: &[Option<&Value>]) -> bool {
        lower(op, operands).is_some()
    }

    fn device(&self) -> Device {
        Device::Cuda
    }

    fn host_operands(&self, op: &Op) -> &[usize] {
        match op.standard_name() {
            _ if op.writes_resident() => &[PagedAttention::POSITIONS, PagedAttention::SEQUENCES, PagedAttention::PAGES],
            "ConstantOfShape" => &[0],
            "Range" => &[0, 1, 2],
            "Slice" => &[1, 2, 3, 4],
            "Pad" => &[1, 2, 3],
            "CumSum" | "CumProd" | "Expand" | "Split" | "Tile" | "Trilu" => &[1],
            name if name.starts_with("Reduce") => &[1],
            _ => &[],
        }
    }
}
