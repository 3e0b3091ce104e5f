//! The inner loops on AVX2. A block of eight columns takes eight byte multiplications, summed in 16 bits.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use millrace_ops::fused::{Activations, BLOCK};

use super::{Block, Line, Sums, TILE_ROWS, Tile};
use crate::simd::prefetch;

/// The blocks whose gains are found together, one in each lane.
const BATCH: usize = 8;
/// From four levels of each quarter of a block to four quads, with both groups in each or with one.
const MIXED: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
const PARTED: [u8; 16] = [0, 4, 1, 5, 8, 12, 9, 13, 2, 6, 3, 7, 10, 14, 11, 15];

/// Gives the bits of [`Activations::of`].
#[target_feature(enable = "avx2,fma")]
pub fn quantize(values: &[[f32; BLOCK]], zero: i16, parts_groups: bool, into: &mut [Block]) {
    let magnitude = |x| _mm256_andnot_ps(_mm256_set1_ps(-0.0), x);
    let peak = |a, b| _mm256_max_ps(_mm256_max_ps(magnitude(a), magnitude(b)), magnitude(_mm256_add_ps(a, b)));
    let scaled = |values: [f32; BLOCK], gain: f32| {
        let ([a, b, c, d], gain) = (cast::<_, [__m256; 4]>(values), _mm256_set1_ps(gain));
        [_mm256_mul_ps(a, gain), _mm256_mul_ps(b, gain), _mm256_mul_ps(c, gain), _mm256_mul_ps(d, gain)]
    };
    let square = |a, b| _mm256_add_ps(_mm256_mul_ps(a, a), _mm256_mul_ps(b, b));
    for (values, blocks) in values.chunks(BATCH).zip(into.chunks_mut(BATCH)) {
        let [mut peaks, mut firsts, mut seconds] = [[_mm256_setzero_ps(); BATCH]; 3];
        for (peaks, &values) in peaks.iter_mut().zip(values) {
            let [a, b, c, d] = cast(values);
            *peaks = _mm256_max_ps(peak(a, b), peak(c, d));
        }
        let mut gains = reduce(peaks, |a, b| _mm256_max_ps(a, b));
        gains.iter_mut().for_each(|gain| *gain = Activations::gain(*gain));
        for (index, &values) in values.iter().enumerate() {
            let [a, b, c, d] = scaled(values, gains[index]);
            (firsts[index], seconds[index]) = (square(a, b), square(c, d));
        }
        let (firsts, seconds) =
            (reduce(firsts, |a, b| _mm256_add_ps(a, b)), reduce(seconds, |a, b| _mm256_add_ps(a, b)));
        let mut scales = [0.0; BATCH];
        for index in 0..BATCH {
            (gains[index], scales[index]) = Activations::shortened(gains[index], [firsts[index], seconds[index]]);
        }
        for (index, (block, &values)) in blocks.iter_mut().zip(values).enumerate() {
            let [a, b, c, d] = scaled(values, gains[index]);
            let pair = |a, b| _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
            let levels = _mm256_packs_epi16(pair(a, b), pair(c, d));
            let in_order = |order: [u8; 16]| _mm256_shuffle_epi8(levels, cast([order; 2]));
            let quads = in_order(if parts_groups { PARTED } else { MIXED });
            let added = _mm256_maddubs_epi16(_mm256_set1_epi8(zero as i8), in_order(MIXED));
            let added = _mm_add_epi16(_mm256_castsi256_si128(added), _mm256_extracti128_si256::<1>(added));
            let added = _mm_add_epi16(added, _mm_shuffle_epi32::<0b1110>(added));
            let added = _mm_add_epi16(added, _mm_shuffle_epi32::<1>(added));
            let start = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), added));
            *block = Block { quads: cast(quads), start, scale: scales[index] };
        }
    }
}

/// Reduces each vector to a number, by folding its upper half onto its lower again and again.
#[target_feature(enable = "avx2,fma")]
#[inline]
fn reduce(vectors: [__m256; BATCH], join: impl Fn(__m256, __m256) -> __m256) -> [f32; BATCH] {
    let fours = |a, b| join(_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b));
    let twos = |a, b| join(_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xEE>(a, b));
    let [a, b, c, d, e, f, g, h] = vectors;
    let (early, late) = (twos(fours(a, e), fours(b, f)), twos(fours(c, g), fours(d, h)));
    cast(join(_mm256_shuffle_ps::<0x88>(early, late), _mm256_shuffle_ps::<0xDD>(early, late)))
}

#[target_feature(enable = "avx2,fma")]
#[inline]
pub fn multiply<const BITS: usize>(tile: Tile<'_>, sums: &mut [Sums]) {
    match tile.rows {
        1 => rows::<BITS, 1, true>(tile, sums),
        2 => rows::<BITS, 2, true>(tile, sums),
        3 => rows::<BITS, 3, true>(tile, sums),
        4 => rows::<BITS, 4, true>(tile, sums),
        _ if tile.panels.len() > 1 || tile.ahead.step > size_of::<Line>() => rows::<BITS, TILE_ROWS, true>(tile, sums),
        _ => rows::<BITS, TILE_ROWS, false>(tile, sums),
    }
}

/// An `EAGER` tile asks for as many lines as it reads, and any other has one panel and asks for a line a block.
#[target_feature(enable = "avx2,fma")]
#[inline(never)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
fn rows<const BITS: usize, const ROWS: usize, const EAGER: bool>(tile: Tile<'_>, sums: &mut [Sums]) {
    let (Tile { blocks, panels, ahead, .. }, span_lines) = (tile, 1 + 2 * BITS);
    let (count, gap) = (blocks.len() / ROWS, ahead.step / (BITS + 1));
    let (panels, sums) = (if EAGER { panels } else { &panels[..1] }, sums.as_chunks_mut::<ROWS>().0);
    assert!(panels.len() <= sums.len() && panels.iter().all(|spans| count.div_ceil(2) * span_lines <= spans.len()));
    for index in 0..count {
        // SAFETY: each row has `count` blocks.
        let block = |row: usize| unsafe { &*blocks.as_ptr().add(index).add(row * count) };
        for (spans, sums) in panels.iter().zip(&mut *sums) {
            // SAFETY: the spans were counted above, and each has a line of multipliers and two blocks' lines.
            let (multipliers, levels) = unsafe {
                let span = spans.as_ptr().add(index / 2 * span_lines);
                (&*span, &*span.add(1 + index % 2 * BITS).cast::<[Line; BITS]>())
            };
            let mut wanted = spans.as_ptr().wrapping_byte_add(ahead.start + index * ahead.step);
            if EAGER {
                ahead.fetch.line(wanted)
            } else {
                prefetch(wanted)
            }
            let mut lanes = [[_mm256_setzero_si256(); 2]; ROWS];
            for row in 0..ROWS {
                lanes[row] = [_mm256_set1_epi32(block(row).start); 2];
            }
            macro_rules! quads {
                ($($quad:literal)*) => {$(
                    let mut weights = cast::<_, [__m256i; 2]>(levels[$quad * BITS / 8]);
                    let is_low = const { BITS == 8 || [true, false][$quad % 2] };
                    if BITS == 4 {
                        for weights in &mut weights {
                            let nibbles = if is_low { *weights } else { _mm256_srli_epi16::<4>(*weights) };
                            *weights = _mm256_and_si256(nibbles, _mm256_set1_epi8(15));
                        }
                    }
                    if EAGER && is_low {
                        wanted = wanted.wrapping_byte_add(gap);
                        ahead.fetch.line(wanted);
                    }
                    for row in 0..ROWS {
                        add_products(&mut lanes[row], weights, _mm256_set1_epi32(block(row).quads[$quad]));
                    }
                )*};
            }
            quads!(0 1 2 3 4 5 6 7);
            let mut multipliers = cast::<_, [__m256i; 2]>(*multipliers);
            for both in &mut multipliers {
                *both = _mm256_srai_epi16::<8>(if index % 2 == 0 { _mm256_slli_epi16::<8>(*both) } else { *both });
            }
            for row in 0..ROWS {
                let scale = _mm256_set1_ps(block(row).scale);
                for (half, total) in sums[row].as_chunks_mut::<8>().0.iter_mut().enumerate() {
                    let sum = _mm256_cvtepi32_ps(_mm256_madd_epi16(lanes[row][half], multipliers[half]));
                    *total = cast(_mm256_fmadd_ps(sum, scale, cast(*total)));
                }
            }
        }
    }
}

/// In assembly, because the compiler would regroup the additions and run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn add_products(lanes: &mut [__m256i; 2], weights: [__m256i; 2], levels: __m256i) {
    // SAFETY: it touches only the registers that it declares.
    unsafe {
        asm!(
            "vpmaddubsw {product}, {left}, {levels}",
            "vpmaddubsw {levels}, {right}, {levels}",
            "vpaddw {first}, {first}, {product}",
            "vpaddw {second}, {second}, {levels}",
            product = out(ymm_reg) _,
            levels = inout(ymm_reg) levels => _,
            left = in(ymm_reg) weights[0],
            right = in(ymm_reg) weights[1],
            first = inout(ymm_reg) lanes[0],
            second = inout(ymm_reg) lanes[1],
            options(nostack, preserves_flags),
        );
    }
}
