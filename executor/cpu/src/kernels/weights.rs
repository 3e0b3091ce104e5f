//! Packs a matrix of weights in panels, whatever its encoding, and finds its columns there again.

use std::ops::Range;
use std::sync::Arc;

use millrace_ir::{Threshold, Value, View, heap};
use millrace_ops::fused::{Encoding, Linear};
use millrace_runtime::Packing;

use crate::Cpu;
use crate::gemm::{Panel, Panels};
use crate::memory::{SharedOut, part};

/// How much of the matrix is read before its pages may be dropped.
const STRIP_BYTES: Threshold = Threshold::new(heap::MAPPED_BYTES, 200);
/// The rows of a panel that are written together, which stay in the first-level cache.
const TILE_ROWS: Threshold = Threshold::new(128, 3);

#[derive(Clone)]
pub struct Weights {
    cpu: Cpu,
    pub encoding: Encoding,
    pub panels: Panels,
    transposed: bool,
}

impl Weights {
    /// `None` unless the matrix is a constant that is not empty.
    pub fn new(cpu: &Cpu, linear: &Linear, matrix: &Value) -> Option<Self> {
        let sizes = matrix.constant.and(matrix.fact.sizes()).filter(|sizes| !sizes.contains(&0))?;
        let ([depth, columns], encoding) =
            (linear.sizes(&sizes)?, Encoding::of(matrix.fact.dtype, linear.blocks).ok()?);
        let panels = Panels { isa: cpu.isa, depth, columns };
        Some(Self { cpu: cpu.clone(), encoding, panels, transposed: linear.transposed })
    }

    /// For a kernel that has the matrix as this operand.
    pub fn packing(&self, operand: usize) -> Arc<dyn Packing> {
        Arc::new(Operand(operand, self.clone()))
    }

    pub fn column_bytes(&self) -> usize {
        self.encoding.bytes(self.panels.depth)
    }

    fn has_halves(&self) -> bool {
        matches!(self.encoding, Encoding::F16 | Encoding::BF16)
    }

    /// Copies a column out of the panels, still encoded.
    pub fn read_column(&self, packed: &[u8], column: usize, into: &mut [u8]) {
        fn copy<const N: usize>(from: &[u8], lane: usize, width: usize, into: &mut [u8]) {
            let rows = from.as_chunks::<N>().0.chunks_exact(width);
            into.as_chunks_mut::<N>().0.iter_mut().zip(rows).for_each(|(to, row)| *to = row[lane]);
        }
        let Panel { first, width, .. } = self.panels.containing(column);
        let copy = if self.has_halves() { copy::<2> } else { copy::<4> };
        copy(&packed[first * self.column_bytes()..], column - first, width, into);
    }

    /// Goes through the matrix once, in strips that all threads share. Elements are arrays, which need no alignment.
    fn pack<const N: usize>(&self, from: &[[u8; N]], into: &mut [[u8; N]]) {
        let stored = Panels { depth: self.column_bytes() / N, ..self.panels };
        let (Panels { depth, columns, .. }, count, strip) = (stored, stored.count(), STRIP_BYTES.get() / N);
        let (strip_panels, strip_rows) = match self.transposed {
            true => ((strip / (depth * stored.span(0..1).len())).max(1), depth),
            false => (count, (strip / columns).max(1)),
        };
        let (into, pool) = (SharedOut::new(into), &self.cpu.pool);
        for panels in runs(count, strip_panels) {
            for rows in runs(depth, strip_rows) {
                let elements = rows.len() * stored.span(panels.clone()).len();
                let down = rows.len().div_ceil(TILE_ROWS.get());
                let tiles = down * panels.len();
                let tasks = pool.tasks_for(16 * elements).min(tiles);
                pool.run(tasks, &|task| {
                    for tile in part(tiles, tasks, task) {
                        let panel = stored.panel(panels.start + tile / down);
                        let own = part(rows.len(), down, tile % down);
                        let top = rows.start + own.start;
                        let start = panel.first * depth + top * panel.width;
                        // SAFETY: each tile has its own rows of its panel.
                        let into = unsafe { into.range(start..start + own.len() * panel.width) };
                        self.pack_tile(from, stored, panel, top, into);
                    }
                });
                heap::has_read_mapped(elements * N);
            }
        }
    }

    /// Fills a panel's rows from `top` on, as far as `into` goes.
    fn pack_tile<T: Copy>(&self, from: &[T], stored: Panels, panel: Panel, top: usize, into: &mut [T]) {
        if self.transposed {
            for column in 0..panel.columns {
                let from = &from[(panel.first + column) * stored.depth + top..];
                into.chunks_exact_mut(panel.width).zip(from).for_each(|(row, &element)| row[column] = element);
            }
        } else {
            for (row, into) in (top..).zip(into.chunks_exact_mut(panel.width)) {
                into[..panel.columns].copy_from_slice(&from[row * stored.columns + panel.first..][..panel.columns]);
            }
        }
    }
}

fn runs(len: usize, each: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(each).map(move |start| start..len.min(start + each))
}

struct Operand(usize, Weights);

impl Packing for Operand {
    fn operand(&self) -> usize {
        self.0
    }

    fn layout(&self) -> String {
        format!("{}, transposed {}", self.1.panels.layout(), self.1.transposed)
    }

    fn size_bytes(&self) -> usize {
        self.1.panels.padded_columns() * self.1.column_bytes()
    }

    fn reads_in_place(&self) -> bool {
        true
    }

    fn pack(&self, weights: View<'_>, into: &mut [u8]) {
        match self.1.has_halves() {
            true => self.1.pack::<2>(weights.bytes().as_chunks().0, into.as_chunks_mut().0),
            false => self.1.pack::<4>(weights.bytes().as_chunks().0, into.as_chunks_mut().0),
        }
    }
}
