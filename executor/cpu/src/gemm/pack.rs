//! Lays the right operand out as panels: each a few columns wide, with its rows one after another.

use std::ops::Range;

use fearless_simd::f32x4;

use crate::Isa;
use crate::simd::{Simd, SimdBase, keep_order, vectorized};

/// A matrix anywhere in a tensor.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub elements: &'a [f32],
    pub row_stride: usize,
    pub column_stride: usize,
}

impl Strided<'_> {
    /// The matrix from this row and column on.
    pub fn corner(self, row: usize, column: usize) -> Self {
        let elements = self.elements.get(row * self.row_stride + column * self.column_stride..).unwrap_or_default();
        Self { elements, ..self }
    }

    pub fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }
}

/// The sizes of a packed matrix.
#[derive(Clone, Copy)]
pub struct Panels {
    pub isa: Isa,
    pub depth: usize,
    pub columns: usize,
}

/// One panel. It starts at `first * depth`, and is padded with zeros to whole vectors.
#[derive(Clone, Copy)]
pub struct Panel {
    pub first: usize,
    pub columns: usize,
    pub vectors: usize,
    pub width: usize,
}

impl Panels {
    /// Names the layout, for a cache of packed weights.
    pub fn layout(self) -> String {
        format!("even panels of up to {} by {}", self.isa.tile_vectors(), self.isa.lanes())
    }

    pub fn count(self) -> usize {
        self.columns.div_ceil(self.isa.lanes() * self.isa.tile_vectors())
    }

    /// Floats in all panels.
    pub fn len(self) -> usize {
        self.depth * self.padded_columns()
    }

    pub fn padded_columns(self) -> usize {
        self.columns.next_multiple_of(self.isa.lanes())
    }

    /// Widths differ by one vector at most, so that no panel is left too narrow to keep the multipliers busy.
    pub fn some(self, indices: Range<usize>) -> impl Iterator<Item = Panel> + Clone {
        let (lanes, count) = (self.isa.lanes(), self.count().max(1));
        let vectors = self.columns.div_ceil(lanes);
        let (fewest, wider) = (vectors / count, vectors % count);
        indices.map(move |index| {
            let (first, vectors) = ((index * fewest + index.min(wider)) * lanes, fewest + usize::from(index < wider));
            Panel { first, columns: (vectors * lanes).min(self.columns - first), vectors, width: vectors * lanes }
        })
    }

    pub fn panel(self, index: usize) -> Panel {
        self.some(index..index + 1).next().expect("one index gives one panel")
    }

    pub fn containing(self, column: usize) -> Panel {
        let (vector, vectors) = (column / self.isa.lanes(), self.columns.div_ceil(self.isa.lanes()));
        let (fewest, wider) = (vectors / self.count(), vectors % self.count());
        self.panel(if vector < wider * (fewest + 1) { vector / (fewest + 1) } else { (vector - wider) / fewest })
    }

    pub fn all(self) -> impl Iterator<Item = Panel> + Clone {
        self.some(0..self.count())
    }

    /// The columns of some panels.
    pub fn span(self, indices: Range<usize>) -> Range<usize> {
        let first = |index| self.some(index..self.count()).next().map_or(self.columns, |panel| panel.first);
        first(indices.start)..first(indices.end)
    }

    pub fn pack(self, matrix: Strided<'_>, into: &mut [f32]) {
        for panel in self.all().filter(|_| self.depth > 0) {
            let into = &mut into[panel.first * self.depth..][..panel.width * self.depth];
            vectorized!(self.isa, simd => pack_panel(simd, matrix, panel, into));
        }
    }

    /// Packs a matrix that is given element by element, by row and column. The memory must be zeroed.
    pub fn pack_with(self, element: impl Fn(usize, usize) -> f32, into: &mut [f32]) {
        for Panel { first, columns, width, .. } in self.all() {
            for column in 0..columns {
                let places = into[first * self.depth + column..].iter_mut().step_by(width);
                places.take(self.depth).enumerate().for_each(|(row, place)| *place = element(row, first + column));
            }
        }
    }
}

/// Packs one panel of a matrix, with as many rows as `panel` has room for.
#[inline(always)]
pub fn pack_panel<S: Simd>(simd: S, matrix: Strided<'_>, which: Panel, panel: &mut [f32]) {
    let (Strided { row_stride, column_stride, .. }, Panel { columns, width, .. }) = (matrix, which);
    let elements = &matrix.elements[which.first * column_stride..];
    if column_stride == 1 && columns == width {
        for (row, to) in panel.chunks_exact_mut(width).enumerate() {
            let from = elements[row * row_stride..][..width].chunks_exact(S::f32s::LEN);
            for (from, to) in from.zip(to.chunks_exact_mut(S::f32s::LEN)) {
                // A plain copy would become a call of `memcpy`, which costs more than these few vectors.
                keep_order();
                S::f32s::from_slice(simd, from).store_slice(to);
            }
        }
        return;
    }
    if columns < width {
        panel.fill(0.0);
    }
    copy_rows(simd, Strided { elements, ..matrix }, columns, width, panel);
}

/// Copies a matrix's first `columns` into rows that are `width` apart. One that lies by columns is turned in blocks of 4×4.
#[inline(always)]
pub fn copy_rows<S: Simd>(simd: S, matrix: Strided<'_>, columns: usize, width: usize, into: &mut [f32]) {
    let (Strided { elements, row_stride, column_stride }, depth) = (matrix, into.len() / width);
    let (block_rows, block_columns) = if row_stride == 1 { (depth / 4 * 4, columns / 4 * 4) } else { (0, 0) };
    for column in (0..block_columns).step_by(4) {
        for row in (0..block_rows).step_by(4) {
            let mut block = [f32x4::splat(simd, 0.0); 4];
            for (index, vector) in block.iter_mut().enumerate() {
                *vector = f32x4::from_slice(simd, &elements[(column + index) * column_stride + row..][..4]);
            }
            let ((a, b), (c, d)) = (block[0].interleave(block[2]), block[1].interleave(block[3]));
            let ((first, second), (third, fourth)) = (a.interleave(c), b.interleave(d));
            for (index, vector) in [first, second, third, fourth].into_iter().enumerate() {
                vector.store_slice(&mut into[(row + index) * width + column..][..4]);
            }
        }
    }
    for row in 0..depth {
        for column in if row < block_rows { block_columns } else { 0 }..columns {
            into[row * width + column] = elements[row * row_stride + column * column_stride];
        }
    }
}
