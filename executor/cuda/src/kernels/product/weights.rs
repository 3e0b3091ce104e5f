//! Lays a constant matrix out for the GPU, as `weights.cu` reads it. A product and a look-up share one layout.

use std::sync::Arc;

use millrace_ir::{Op, Value, View, heap};
use millrace_ops::fused::{Blocks, Encoding, Linear, QuantizeBlocks};
use millrace_runtime::Packing;

/// Columns that a warp reads together.
pub const TILE: usize = 8;
/// Weights of a column that four lanes read together, a piece of 8 each.
pub const RUN: usize = 32;
/// The levels that a warp reads in one step.
const LEVEL_BYTES: usize = 512;

/// How much of a matrix is packed between two reports of progress, and the least that is worth a thread.
const STRIP_BYTES: usize = 16 << 20;
const THREAD_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Weights {
    pub encoding: Encoding,
    pub columns: usize,
    pub depth: usize,
}

impl Weights {
    /// `None` unless the matrix is a constant.
    pub fn of(matrix: &Value, step: &Linear) -> Option<Self> {
        let [depth, columns] = step.sizes(&matrix.constant.and(matrix.fact.sizes())?)?;
        Some(Self { encoding: Encoding::of(matrix.fact.dtype, step.blocks).ok()?, columns, depth })
    }

    /// The struct of `weights.cu` that reads it.
    pub fn type_name(self) -> String {
        match self.encoding {
            Encoding::F32 => "Floats<f32>".to_owned(),
            Encoding::F16 => "Floats<f16>".to_owned(),
            Encoding::BF16 => "Floats<bf16>".to_owned(),
            Encoding::Blocks(Blocks { coding, has_zero_points, .. }) => {
                format!("Levels<{}, {}, {has_zero_points}>", coding.bits, coding.block)
            }
        }
    }

    /// `None` for floats that are given as `[columns, depth]`, which stay so.
    pub fn packing(self, operand: usize, transposed: bool) -> Option<Arc<dyn Packing>> {
        let Self { encoding, columns, depth } = self;
        match encoding {
            Encoding::Blocks(blocks) => Some(Arc::new(Levels { operand, blocks, columns, recipe: None })),
            _ if transposed => None,
            _ => Some(Arc::new(Transposed { operand, width: encoding.bytes(1), columns, depth })),
        }
    }
}

/// Has `fill` write each part of `into`, on several threads, as if each read `read_bytes` of a mapped program.
fn fill_parts(into: &mut [u8], part_bytes: usize, read_bytes: usize, fill: &(dyn Fn(usize, &mut [u8]) + Sync)) {
    if into.is_empty() {
        return;
    }
    let (threads, strip_parts) = (thread_count(), STRIP_BYTES.div_ceil(read_bytes));
    for (strip, into) in into.chunks_mut(strip_parts * part_bytes).enumerate() {
        let parts = into.len().div_ceil(part_bytes);
        let share = parts.div_ceil(threads).max(THREAD_BYTES / read_bytes);
        let fill_share = |(index, into): (usize, &mut [u8])| {
            let numbers = strip * strip_parts + index * share..;
            numbers.zip(into.chunks_mut(part_bytes)).for_each(|(number, part)| fill(number, part));
        };
        let shares = parking_lot::Mutex::new(into.chunks_mut(share * part_bytes).enumerate());
        let work = || std::iter::from_fn(|| shares.lock().next()).for_each(fill_share);
        std::thread::scope(|scope| {
            // The share of a thread that cannot start is left to the others.
            (1..parts.div_ceil(share)).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        heap::has_read_mapped(parts * read_bytes);
    }
}

fn thread_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(STRIP_BYTES / THREAD_BYTES)
}

/// From `[depth, columns]` to `[columns, depth]`.
pub struct Transposed {
    operand: usize,
    /// Of an element.
    width: usize,
    columns: usize,
    depth: usize,
}

impl Transposed {
    /// Columns that are moved together, so that whole cache lines are read.
    const PANEL: usize = 32;

    /// `None` unless the operand is a constant matrix.
    pub fn of_bytes(operand: usize, matrix: &Value) -> Option<Self> {
        let [depth, columns] = matrix.constant.and(matrix.fact.sizes())?[..] else { return None };
        Some(Self { operand, width: 1, columns, depth })
    }

    fn move_panel<const WIDTH: usize>(&self, from: &[u8], panel: usize, into: &mut [u8]) {
        let into = into.as_chunks_mut::<WIDTH>().0;
        let count = into.len() / self.depth;
        for (at, row) in from.as_chunks().0.chunks_exact(self.columns).enumerate() {
            for (column, &element) in row[panel * Self::PANEL..][..count].iter().enumerate() {
                into[column * self.depth + at] = element;
            }
        }
    }
}

impl Packing for Transposed {
    fn operand(&self) -> usize {
        self.operand
    }

    fn layout(&self) -> String {
        "cuda-transposed".to_owned()
    }

    fn size_bytes(&self) -> usize {
        self.columns * self.depth * self.width
    }

    fn reads_in_place(&self) -> bool {
        true
    }

    fn pack(&self, matrix: View<'_>, into: &mut [u8]) {
        let move_panel = match self.width {
            1 => Self::move_panel::<1>,
            2 => Self::move_panel::<2>,
            _ => Self::move_panel::<4>,
        };
        let (from, panel_bytes) = (matrix.bytes(), Self::PANEL * self.depth * self.width);
        fill_parts(into, panel_bytes, panel_bytes, &|panel, into| move_panel(self, from, panel, into));
    }
}

/// From [`Blocks`] to steps of tiles, in which every load is aligned and a warp's are neighbours.
#[derive(Clone, Copy)]
struct Levels {
    operand: usize,
    blocks: Blocks,
    columns: usize,
    /// For a matrix of floats, which is quantised as it is packed.
    recipe: Option<QuantizeBlocks>,
}

/// `Levels` in `weights.cu` has the same sizes.
impl Levels {
    fn pieces(self) -> usize {
        16 / self.blocks.coding.bits
    }

    fn scales(self) -> usize {
        (RUN * self.pieces() / self.blocks.coding.block).clamp(1, self.pieces())
    }

    fn sharers(self) -> usize {
        (self.blocks.coding.block / 8).min(4)
    }

    fn scale_bytes(self) -> usize {
        4 * TILE / self.sharers() * self.scales() * 4
    }

    fn step_bytes(self) -> usize {
        LEVEL_BYTES + self.blocks.header_words() * self.scale_bytes()
    }

    fn tile_bytes(self) -> usize {
        self.blocks.depth.div_ceil(RUN * self.pieces()) * self.step_bytes()
    }

    /// Moves the blocks of one of a tile's columns.
    fn place(self, row: &[u8], column: usize, tile: &mut [u8]) {
        let Blocks { coding, depth, .. } = self.blocks;
        let (pieces, scales, sharers) = (self.pieces(), self.scales(), self.sharers());
        let (step_bytes, scale_bytes) = (self.step_bytes(), self.scale_bytes());
        let blocks = row.chunks_exact(4 * self.blocks.block_words());
        let parts = blocks.map(|block| block.split_at(4 * self.blocks.header_words()));
        let each = parts.flat_map(|(header, levels)| levels.chunks_exact(coding.bits).map(move |it| (header, it)));
        for (number, (header, levels)) in each.take(depth.div_ceil(8)).enumerate() {
            // Shifts, since this runs for every 8 weights of a model.
            let (lane, run) = (4 * column + number % 4, number / 4);
            let (step, piece) = (&mut tile[(run >> pieces.ilog2()) * step_bytes..], run & (pieces - 1));
            step[16 * lane + piece * coding.bits..][..coding.bits].copy_from_slice(levels);
            let at = (lane >> sharers.ilog2()) * scales + ((piece * scales) >> pieces.ilog2());
            for (kind, parameter) in header.as_chunks::<4>().0.iter().enumerate() {
                step[LEVEL_BYTES + kind * scale_bytes + 4 * at..][..4].copy_from_slice(parameter);
            }
        }
    }
}

impl Packing for Levels {
    fn operand(&self) -> usize {
        self.operand
    }

    fn layout(&self) -> String {
        format!("cuda-tiles of {:?}", self.blocks)
    }

    fn size_bytes(&self) -> usize {
        self.columns.div_ceil(TILE) * self.tile_bytes()
    }

    fn reads_in_place(&self) -> bool {
        true
    }

    fn absorb(&self, op: &Op) -> Option<Arc<dyn Packing>> {
        Some(Arc::new(Self { recipe: Some(QuantizeBlocks::of(op)?), ..*self }))
    }

    fn pack(&self, matrix: View<'_>, into: &mut [u8]) {
        let (depth, row_bytes) = (self.blocks.depth, Encoding::Blocks(self.blocks).bytes(self.blocks.depth));
        // Each thread quantises one column at a time.
        let scratch_len = self.recipe.map_or(0, |_| depth);
        heap::reserve(thread_count() * (4 * scratch_len + row_bytes));
        let read_bytes = TILE * matrix.bytes().len() / self.columns.max(1);
        fill_parts(into, self.tile_bytes(), read_bytes, &|tile, into| {
            let (mut scratch, mut row) = (vec![0.0; scratch_len], self.recipe.map(|_| vec![0; row_bytes]));
            for column in TILE * tile..self.columns.min(TILE * (tile + 1)) {
                let row = match self.recipe.zip(row.as_mut()) {
                    Some((recipe, row)) => {
                        recipe.encode(matrix, column, &mut scratch, row);
                        &row[..]
                    }
                    None => &matrix.bytes()[column * row_bytes..][..row_bytes],
                };
                self.place(row, column % TILE, into);
            }
        });
    }
}
