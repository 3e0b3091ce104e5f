//! Products and look-ups whose weights are in [`Groups`](millrace_ops::fused::Groups).

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod dot;
mod lookup;
mod method;
mod portable;
mod product;
#[cfg(target_arch = "x86_64")]
mod vnni;
mod weights;

use bytemuck::{Pod, Zeroable};
use millrace_ir::Op;
use millrace_ops::fused::{IntegerLinear, IntegerLookup};
use millrace_runtime::Kernel;

use super::Operands;
use crate::Cpu;
use crate::streams::Fetch;

/// Columns in a panel.
const WIDTH: usize = 16;
/// The most rows whose sums stay in registers.
const TILE_ROWS: usize = 5;

/// The same word of each of a panel's columns.
type Line = [u32; WIDTH];
/// One row's sums across a panel.
type Sums = [f32; WIDTH];

/// A block of activations as tiles read it.
#[derive(Clone, Copy)]
#[repr(C)]
struct Block {
    /// In the order of the weights' quads.
    quads: [i32; 8],
    /// For each of the two groups, 16 bits that cancel what the weights' stored zero adds to a sum. Sums may wrap on
    /// the way, since the true one fits.
    start: i32,
    scale: f32,
}

// SAFETY: any bits are valid in each field.
unsafe impl Zeroable for Block {}
// SAFETY: that, and words have no padding between them.
unsafe impl Pod for Block {}

impl Block {
    #[inline(always)]
    fn start(totals: [i32; 2], zero: i16) -> i32 {
        let [first, second] = totals.map(|total| total.wrapping_mul((-zero).into()));
        first & 0xFFFF | second << 16
    }
}

/// Some rows of activations, and the panels that they multiply. Those take turns, a block at a time.
#[derive(Clone, Copy)]
struct Tile<'a> {
    /// Row after row.
    blocks: &'a [Block],
    rows: usize,
    /// The spans of each.
    panels: &'a [&'a [Line]],
    ahead: Ahead,
}

/// The lines that a tile asks memory for: so many bytes past each panel's start, and so many more with each block.
#[derive(Clone, Copy)]
struct Ahead {
    start: usize,
    step: usize,
    fetch: Fetch,
}

impl Ahead {
    /// Asks for one block's share.
    #[inline(always)]
    fn fetch(self, spans: &[Line], index: usize) {
        let first = spans.as_ptr().wrapping_byte_add(self.start + index * self.step);
        (0..self.step.div_ceil(size_of::<Line>())).for_each(|line| self.fetch.line(first.wrapping_add(line)));
    }
}

pub fn choose(cpu: &Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    match IntegerLinear::of(op) {
        Some(linear) => product::choose(cpu, &linear, operands),
        None => lookup::choose(cpu, IntegerLookup::of(op)?, operands),
    }
}
