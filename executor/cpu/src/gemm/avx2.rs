//! AVX2's tile of four rows by three vectors. It takes all 16 registers, and the compiler's own code for it spills.

use std::arch::asm;
use std::arch::x86_64::__m256;

use super::chain::{Chain, Streams};
use crate::halves::BF16_ORDER;

macro_rules! row {
    ($left:literal, $first:literal, $second:literal, $third:literal) => {
        concat!(
            concat!("vbroadcastss ymm15, dword ptr [{", $left, "} + {at}]\n"),
            concat!("vfmadd231ps ymm", $first, ", ymm15, ymm12\n"),
            concat!("vfmadd231ps ymm", $second, ", ymm15, ymm13\n"),
            concat!("vfmadd231ps ymm", $third, ", ymm15, ymm14\n"),
        )
    };
}

macro_rules! link {
    ($turn:literal) => {
        concat!(
            concat!("vmovups ymm12, [{panel} + 96 * ", $turn, "]\n"),
            concat!("vmovups ymm13, [{panel} + 96 * ", $turn, " + 32]\n"),
            concat!("vmovups ymm14, [{panel} + 96 * ", $turn, " + 64]\n"),
            row!("a", 0, 1, 2),
            row!("b", 3, 4, 5),
            row!("c", 6, 7, 8),
            row!("d", 9, 10, 11),
            "add {at}, {step}",
        )
    };
}

/// # Safety
/// As for [`Chain::add_to`]. `STREAMS` is 0, 2 or 6.
#[target_feature(enable = "avx2,fma")]
#[inline]
pub unsafe fn add<const STREAMS: usize>(chain: Chain<4>, mut sums: [__m256; 12], ahead: Streams) -> [__m256; 12] {
    // SAFETY: it reads what the caller vouches for, writes no memory, and declares every register that it changes.
    unsafe {
        asm!(
            "sub {len}, 4",
            "jb 3f",
            ".p2align 5",
            "2:",
            ".if {streams} > 0",
            "prefetcht1 [{line}]",
            "prefetcht1 [{line} + {gap}]",
            ".endif",
            link!(0),
            ".if {streams} > 2",
            "lea {far}, [{line} + 2 * {gap}]",
            "prefetcht1 [{far}]",
            "prefetcht1 [{far} + {gap}]",
            ".endif",
            link!(1),
            ".if {streams} > 2",
            "lea {far}, [{line} + 4 * {gap}]",
            "prefetcht1 [{far}]",
            "prefetcht1 [{far} + {gap}]",
            ".endif",
            link!(2),
            link!(3),
            "add {line}, {onward}",
            "add {panel}, 4 * 96",
            "sub {len}, 4",
            "jae 2b",
            "3:",
            "add {len}, 4",
            "jz 5f",
            "4:",
            link!(0),
            "add {panel}, 96",
            "dec {len}",
            "jnz 4b",
            "5:",
            streams = const STREAMS,
            a = in(reg) chain.left[0],
            b = in(reg) chain.left[1],
            c = in(reg) chain.left[2],
            d = in(reg) chain.left[3],
            step = in(reg) chain.step * size_of::<f32>(),
            at = inout(reg) 0usize => _,
            panel = inout(reg) chain.panel => _,
            len = inout(reg) chain.len => _,
            line = inout(reg) ahead.start => _,
            gap = in(reg) ahead.gap,
            onward = in(reg) ahead.step,
            far = out(reg) _,
            inout("ymm0") sums[0], inout("ymm1") sums[1], inout("ymm2") sums[2], inout("ymm3") sums[3],
            inout("ymm4") sums[4], inout("ymm5") sums[5], inout("ymm6") sums[6], inout("ymm7") sums[7],
            inout("ymm8") sums[8], inout("ymm9") sums[9], inout("ymm10") sums[10], inout("ymm11") sums[11],
            out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
            options(nostack, readonly),
        );
    }
    sums
}

macro_rules! widen {
    ($to:literal, $offset:literal) => {
        concat!(
            ".if {is_f16}\n",
            concat!("vcvtph2ps ymm", $to, ", xmmword ptr [{halves} + ", $offset, "]\n"),
            ".else\n",
            concat!("vbroadcasti128 ymm", $to, ", xmmword ptr [{halves} + ", $offset, "]\n"),
            concat!("vpshufb ymm", $to, ", ymm", $to, ", ymmword ptr [{order}]\n"),
            ".endif",
        )
    };
}

/// The same tile on `len` rows of a panel of FP16, or else of BF16. Each asks for a line at `ahead`, and moves it on.
///
/// # Safety
/// All the factors must be readable, and `len` must not be 0.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
pub unsafe fn add_halves<const IS_F16: bool>(
    left: [*const f32; 4],
    halves: *const u16,
    len: usize,
    mut sums: [__m256; 12],
    ahead: Streams,
) -> [__m256; 12] {
    // SAFETY: it reads what the caller vouches for, writes no memory, and declares every register that it changes.
    unsafe {
        asm!(
            ".p2align 5",
            "2:",
            widen!(12, 0),
            widen!(13, 16),
            widen!(14, 32),
            row!("a", 0, 1, 2),
            row!("b", 3, 4, 5),
            "prefetcht1 [{line}]",
            row!("c", 6, 7, 8),
            row!("d", 9, 10, 11),
            "add {line}, {onward}",
            "add {halves}, 48",
            "add {at}, 4",
            "jnz 2b",
            is_f16 = const IS_F16 as u8,
            order = in(reg) &BF16_ORDER,
            // The offset counts up to 0 from before the rows' ends.
            a = in(reg) left[0].add(len),
            b = in(reg) left[1].add(len),
            c = in(reg) left[2].add(len),
            d = in(reg) left[3].add(len),
            at = inout(reg) (len * size_of::<f32>()).wrapping_neg() => _,
            halves = inout(reg) halves => _,
            line = inout(reg) ahead.start => _,
            onward = in(reg) ahead.step,
            inout("ymm0") sums[0], inout("ymm1") sums[1], inout("ymm2") sums[2], inout("ymm3") sums[3],
            inout("ymm4") sums[4], inout("ymm5") sums[5], inout("ymm6") sums[6], inout("ymm7") sums[7],
            inout("ymm8") sums[8], inout("ymm9") sums[9], inout("ymm10") sums[10], inout("ymm11") sums[11],
            out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
            options(nostack, readonly),
        );
    }
    sums
}
