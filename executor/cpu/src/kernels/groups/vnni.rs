//! The inner loop on AVX-512. A block of two panels' weights stays in registers while the rows pass.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Ahead, Block, Line, Sums, Tile};

/// One block of a panel.
#[derive(Clone, Copy)]
struct Weights {
    quads: [__m512i; 8],
    /// Each word has 16 bits for each group.
    multipliers: __m512i,
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
#[inline(never)]
pub fn multiply<const BITS: usize>(tile: Tile<'_>, sums: &mut [Sums]) {
    let (count, rows) = (tile.blocks.len() / tile.rows, tile.rows);
    match tile.panels.len() {
        4 if rows == 1 => return one_row::<BITS, 4>(tile, sums),
        3 if rows == 1 => return one_row::<BITS, 3>(tile, sums),
        2 if rows == 1 => return one_row::<BITS, 2>(tile, sums),
        _ => {}
    }
    for index in 0..count {
        let (blocks, mut sums) = (&tile.blocks[index..], &mut *sums);
        for panels in tile.panels.chunks(2) {
            let own = sums.split_off_mut(..panels.len() * rows).expect("each row has sums for each panel");
            panels.iter().for_each(|spans| tile.ahead.fetch(spans, index));
            match *panels {
                [left, right] => add(&[load::<BITS>(left, index), load::<BITS>(right, index)], blocks, count, own),
                _ => add(&[load::<BITS>(panels[0], index)], blocks, count, own),
            }
        }
    }
}

/// The same sums, kept in registers.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
#[inline]
fn one_row<const BITS: usize, const PANELS: usize>(tile: Tile<'_>, sums: &mut [Sums]) {
    // A lone tile has this step anyway, and as a constant it unrolls.
    let ahead = Ahead { step: (1 + 2 * BITS) * size_of::<Line>() / 2, ..tile.ahead };
    let len = tile.blocks.len() / 2 * (1 + 2 * BITS);
    let panels: [_; PANELS] = std::array::from_fn(|panel| &tile.panels[panel][..len]);
    let mut totals: [_; PANELS] = std::array::from_fn(|panel| [sums[panel]]);
    for index in 0..tile.blocks.len() {
        for panel in 0..PANELS {
            ahead.fetch(panels[panel], index);
            add(&[load::<BITS>(panels[panel], index)], &tile.blocks[index..], 0, &mut totals[panel]);
        }
    }
    sums.copy_from_slice(totals.as_flattened());
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
#[inline]
fn load<const BITS: usize>(spans: &[Line], index: usize) -> Weights {
    let span = &spans[index / 2 * (1 + 2 * BITS)..][..1 + 2 * BITS];
    let (levels, mut quads) = (&span[1 + index % 2 * BITS..][..BITS], [_mm512_setzero_si512(); 8]);
    for (quad, weights) in quads.iter_mut().enumerate() {
        *weights = cast(levels[quad * BITS / 8]);
        if BITS == 4 {
            let nibbles = if quad % 2 == 0 { *weights } else { _mm512_srli_epi16::<4>(*weights) };
            *weights = _mm512_and_si512(nibbles, _mm512_set1_epi8(15));
        }
    }
    let both = if index.is_multiple_of(2) { _mm512_slli_epi16::<8>(cast(span[0])) } else { cast(span[0]) };
    Weights { quads, multipliers: _mm512_srai_epi16::<8>(both) }
}

/// The rows' blocks are `stride` apart.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
#[inline]
fn add<const PANELS: usize>(weights: &[Weights; PANELS], blocks: &[Block], stride: usize, sums: &mut [Sums]) {
    let rows = sums.len() / PANELS;
    assert!((rows - 1) * stride < blocks.len());
    for row in 0..rows {
        // SAFETY: the last row's was just checked.
        let block = unsafe { blocks.get_unchecked(row * stride) };
        let mut lanes = [[_mm512_setzero_si512(); 2]; PANELS];
        for quad in 0..8 {
            let levels = _mm512_set1_epi32(block.quads[quad]);
            for panel in 0..PANELS {
                lanes[panel][quad % 2] =
                    _mm512_dpbusd_epi32(lanes[panel][quad % 2], weights[panel].quads[quad], levels);
            }
        }
        for panel in 0..PANELS {
            // A group's true sum fits 16 bits, so both share a word and need only one multiplication.
            let [first, second] = lanes[panel];
            let both = _mm512_mask_blend_epi16(0xAAAA_AAAA, first, _mm512_slli_epi32::<16>(second));
            let both = _mm512_add_epi16(both, _mm512_set1_epi32(block.start));
            let sum = _mm512_madd_epi16(both, weights[panel].multipliers);
            // SAFETY: each panel has `rows` sums.
            let total = unsafe { sums.get_unchecked_mut(panel * rows + row) };
            *total = cast(_mm512_fmadd_ps(_mm512_cvtepi32_ps(sum), _mm512_set1_ps(block.scale), cast(*total)));
        }
    }
}
