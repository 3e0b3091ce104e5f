//! The machine code of attention. `tests/device` checks its results.

use millrace_ir::DType::{self, BF16, F16, F32, I64};
use millrace_ops::fused::{Attention, PagedAttention, Span};

use crate::Lowered;
use crate::kernels::tests::{assert_nvrtc_passes, lowered};

fn dense(dtype: DType, depth: usize, mask: Option<(DType, &[usize])>) -> Lowered {
    let op = Attention { masked_to_zero: true, ..Attention::default() }.op();
    let shape = [1, 2, 2, depth];
    lowered(&op, &Vec::from_iter([(dtype, &shape[..]); 3].into_iter().chain(mask))).unwrap()
}

fn paged(dtype: DType, depth: usize, group: usize) -> Lowered {
    let (heads, key_heads) = (8 * group, 8);
    let op = PagedAttention {
        resident: 0,
        heads,
        key_heads,
        depth,
        value_depth: depth,
        scale: 1.0,
        reach: None,
        span: Span::ALL,
        has_half_cache: false,
    }
    .op();
    let (q, k) = ((dtype, &[1, heads * depth][..]), (dtype, &[1, key_heads * depth][..]));
    lowered(&op, &[q, k, k, (I64, &[1]), (I64, &[1]), (I64, &[1, 1])]).unwrap()
}

/// Each tiling is here at its deepest, where it needs the most registers.
#[test]
fn sixteen_bit_attention_has_tensor_core_instructions_and_no_kernel_spills() {
    let kernels = [
        dense(F16, 64, Some((F32, &[1, 1, 1, 2]))),
        dense(BF16, 128, Some((BF16, &[2, 2]))),
        dense(F16, 256, Some((F32, &[2, 2]))),
        dense(F32, 64, Some((F32, &[2, 2]))),
        dense(F32, 128, None),
        paged(F16, 64, 7),
        paged(BF16, 128, 4),
        paged(F16, 256, 2),
        paged(F32, 128, 4),
        paged(F32, 256, 1),
    ];
    assert_nvrtc_passes("attention_code.py", &kernels);
}
