//! The inner loops for any instruction set, written so that the compiler can use vectors of 16-bit numbers.

use millrace_ops::fused::{Activations, BLOCK};

use super::{Block, Line, Sums, Tile, WIDTH};

pub fn quantize(values: &[[f32; BLOCK]], zero: i16, into: &mut [Block]) {
    for (block, values) in into.iter_mut().zip(values) {
        let Activations { scale, levels } = Activations::of(values);
        let quads = std::array::from_fn(|quad| i32::from_le_bytes([0, 8, 16, 24].map(|at| levels[at + quad] as u8)));
        let totals = [0, 16].map(|first| levels[first..][..16].iter().copied().map(i32::from).sum());
        *block = Block { quads, start: Block::start(totals, zero), scale };
    }
}

pub fn multiply<const BITS: usize>(tile: Tile<'_>, sums: &mut [Sums]) {
    for (spans, sums) in tile.panels.iter().zip(sums.chunks_exact_mut(tile.rows)) {
        multiply_panel::<BITS>(tile.blocks, spans, sums);
    }
}

fn multiply_panel<const BITS: usize>(blocks: &[Block], spans: &[Line], sums: &mut [Sums]) {
    let blocks_per_row = blocks.len() / sums.len();
    for (index, span) in spans.chunks_exact(1 + 2 * BITS).enumerate() {
        // Each column has two 16-bit lanes, one for each group of a block.
        let span: &[[i16; 2 * WIDTH]] = bytemuck::cast_slice(span);
        for (half, lines) in span[1..].chunks_exact(BITS).enumerate() {
            let multipliers = span[0].map(|both| both << (8 - 8 * half) >> 8);
            for (row, sums) in sums.iter_mut().enumerate() {
                let block = &blocks[row * blocks_per_row + 2 * index + half];
                let mut lanes: [i16; 2 * WIDTH] = bytemuck::cast([block.start; WIDTH]);
                for (quad, &levels) in block.quads.iter().enumerate() {
                    let levels: [i16; 2 * WIDTH] = bytemuck::cast([levels; WIDTH]);
                    let (line, shift, mask) = (&lines[quad * BITS / 8], quad * BITS % 8, (1 << BITS) - 1);
                    for ((lane, weights), levels) in lanes.iter_mut().zip(line).zip(levels) {
                        let low = (weights >> shift & mask).wrapping_mul(levels << 8 >> 8);
                        let high = (weights >> (8 + shift) & mask).wrapping_mul(levels >> 8);
                        *lane = lane.wrapping_add(low).wrapping_add(high);
                    }
                }
                for (column, sum) in sums.iter_mut().enumerate() {
                    let scaled = |lane: usize| i32::from(lanes[lane]) * i32::from(multipliers[lane]);
                    *sum += scaled(2 * column).wrapping_add(scaled(2 * column + 1)) as f32 * block.scale;
                }
            }
        }
    }
}
