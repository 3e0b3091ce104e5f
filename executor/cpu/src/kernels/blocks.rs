//! Products with weights of 2, 4 or 8 bits, which stay that small in memory.
//!
//! The weights are packed in strips of columns, so that a vector of words holds several depths of neighbouring
//! columns. One row widens them in registers. More rows widen a strip into a panel, and share the ordinary product.
//! Both add the same terms in the same order.

use std::sync::Arc;

use millrace_ir::{Op, Result};
use millrace_ops::microsoft::blocks::BlockLinear;
use millrace_ops::{Attributes, Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::{Operands, packing, weights_shape};
use crate::Cpu;
use crate::gemm::{Epilogue, Matrix, Panels, Product};
use crate::interrupt;
use crate::memory::{SharedOut, admit_scratch, part, with_scratch};
use crate::simd::{Bytes, Simd, SimdBase, SimdFloat, SimdInt, load, prefetch, splat, store, vectorized};

/// Vectors across a strip: the width of AVX2's best tile, and enough sums to keep one row's multiply-adds busy.
const STRIP_VECTORS: usize = 3;
/// How many words ahead of itself one row asks for weights.
const AHEAD: usize = 512;

struct Blocks {
    cpu: Cpu,
    layout: BlockLinear,
    columns: usize,
}

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let layout = BlockLinear::read(&mut Attributes::new(op, 1)).ok()?;
    Some(Box::new(Blocks { cpu, layout, columns: *weights_shape(operands)?.first()? }))
}

impl Kernel for Blocks {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        let (width, words) = (self.width(), self.column_words());
        packing(
            format!("words in strips of {width}"),
            self.strips() * width * words,
            move |weights, into: &mut [i32]| {
                for (column, source) in weights.data::<i32>().chunks_exact(words).enumerate() {
                    let places = into[column / width * width * words + column % width..].iter_mut().step_by(width);
                    places.zip(source).for_each(|(place, &word)| *place = word);
                }
            },
        )
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let multiply = match self.layout.coding.bits {
            2 => Self::multiply::<2>,
            4 => Self::multiply::<4>,
            _ => Self::multiply::<8>,
        };
        admit_scratch(&mut results[0], self.layout.depth * self.width(), self.cpu.threads().min(self.strips()))?;
        let bias = operands.optional(2).map(|bias| bias.data());
        multiply(self, operands.get(0)?.data(), operands.get(1)?.data(), bias, SharedOut::new(results[0].data()?));
        Ok(())
    }
}

impl Blocks {
    fn width(&self) -> usize {
        STRIP_VECTORS * self.cpu.isa.lanes()
    }

    fn strips(&self) -> usize {
        self.columns.div_ceil(self.width())
    }

    fn column_words(&self) -> usize {
        self.layout.blocks() * self.layout.block_words()
    }

    fn multiply<const BITS: usize>(&self, x: &[f32], packed: &[i32], bias: Option<&[f32]>, out: SharedOut<'_>) {
        let (isa, depth, width, strips) = (self.cpu.isa, self.layout.depth, self.width(), self.strips());
        let rows = x.len() / depth;
        let tasks = self.cpu.pool.tasks_for((rows + 4).saturating_mul(depth * self.columns)).min(strips);
        self.cpu.pool.run(tasks, &|task| {
            for strip in part(strips, tasks, task) {
                if interrupt::stops_after(4 * depth * width) {
                    return;
                }
                let words = &packed[strip * width * self.column_words()..][..width * self.column_words()];
                let columns = strip * width..self.columns.min((strip + 1) * width);
                let bias = bias.map(|bias| &bias[columns.clone()]);
                if rows == 1 && depth.is_multiple_of(32 / BITS) {
                    // SAFETY: each strip has its own columns.
                    let out = unsafe { out.range(columns) };
                    vectorized!(isa, simd => self.row::<_, BITS>(simd, x, words, bias.unwrap_or_default(), out));
                    continue;
                }
                let panels = Panels { isa, depth, columns: columns.len() };
                with_scratch(panels.len() + isa.lanes(), |widened| {
                    vectorized!(isa, simd => self.widen::<_, BITS>(simd, words, panels, widened));
                    let (left, epilogue) =
                        (&Matrix { elements: x, stride: depth }, Epilogue { bias, ..Epilogue::default() });
                    let (out, out_stride) = (out.skip(columns.start), self.columns);
                    // SAFETY: as above.
                    unsafe { Product { rows, left, panels, packed: widened, epilogue, out, out_stride }.run_here() };
                });
            }
        });
    }

    #[inline(always)]
    fn row<S: Simd, const BITS: usize>(&self, simd: S, x: &[f32], strip: &[i32], bias: &[f32], out: &mut [f32]) {
        let lanes = S::f32s::LEN;
        let mut sums = [splat(simd, 0.0); STRIP_VECTORS];
        for (vector, sum) in sums.iter_mut().enumerate().take(bias.len().div_ceil(lanes)) {
            *sum = load(simd, bias, vector * lanes, 0.0);
        }
        for (x, block) in x.chunks(self.layout.coding.block).zip(self.blocks::<S>(strip)) {
            let block = Block::<S>::new(simd, self.layout, block);
            for (x, words) in x.chunks_exact(32 / BITS).zip(block.words.chunks_exact(STRIP_VECTORS * lanes)) {
                (0..words.len()).step_by(16).for_each(|line| prefetch(words.as_ptr().wrapping_add(AHEAD + line)));
                for (level, &x) in x.iter().enumerate() {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = splat(simd, x).mul_add(block.weights::<BITS>(simd, words, vector, level), *sum);
                    }
                }
            }
        }
        for (vector, sum) in sums.into_iter().enumerate().take(out.len().div_ceil(lanes)) {
            store(sum, out, vector * lanes);
        }
    }

    /// Writes a strip's weights as panels. Vectors past the last column go to one spare place after them.
    #[inline(always)]
    fn widen<S: Simd, const BITS: usize>(&self, simd: S, strip: &[i32], panels: Panels, into: &mut [f32]) {
        let (lanes, depth) = (S::f32s::LEN, self.layout.depth);
        let mut places = [(panels.len(), 0); STRIP_VECTORS];
        for panel in panels.all() {
            for vector in 0..panel.vectors {
                places[panel.first / lanes + vector] = (panel.first * depth + vector * lanes, panel.width);
            }
        }
        for (first, block) in (0..depth).step_by(self.layout.coding.block).zip(self.blocks::<S>(strip)) {
            let block = Block::<S>::new(simd, self.layout, block);
            for (first, words) in (first..depth).step_by(32 / BITS).zip(block.words.chunks_exact(STRIP_VECTORS * lanes))
            {
                for level in (0..32 / BITS).filter(|level| first + level < depth) {
                    for (vector, (start, width)) in places.into_iter().enumerate() {
                        let to = &mut into[start + (first + level) * width..][..lanes];
                        block.weights::<BITS>(simd, words, vector, level).store_slice(to);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn blocks<'a, S: Simd>(&self, strip: &'a [i32]) -> std::slice::ChunksExact<'a, i32> {
        strip.chunks_exact(self.layout.block_words() * STRIP_VECTORS * S::f32s::LEN)
    }
}

/// One block of each column of a strip.
struct Block<'a, S: Simd> {
    scales: [S::f32s; STRIP_VECTORS],
    /// The weights that the level 0 stands for.
    offsets: [S::f32s; STRIP_VECTORS],
    words: &'a [i32],
}

#[inline(always)]
fn vector_of<S: Simd>(simd: S, words: &[i32], vector: usize) -> S::i32s {
    S::i32s::from_slice(simd, &words[vector * S::i32s::LEN..][..S::i32s::LEN])
}

impl<'a, S: Simd> Block<'a, S> {
    #[inline(always)]
    fn new(simd: S, layout: BlockLinear, block: &'a [i32]) -> Self {
        let (header, words) = block.split_at(layout.header_words() * STRIP_VECTORS * S::f32s::LEN);
        let (mut scales, mut offsets) = ([splat(simd, 0.0); STRIP_VECTORS], [splat(simd, 0.0); STRIP_VECTORS]);
        for vector in 0..STRIP_VECTORS {
            let zero = match layout.has_zero_points {
                true => vector_of(simd, header, STRIP_VECTORS + vector).bitcast(),
                false => splat(simd, layout.coding.middle()),
            };
            scales[vector] = vector_of(simd, header, vector).bitcast();
            offsets[vector] = -zero * scales[vector];
        }
        Self { scales, offsets, words }
    }

    /// The weights at one of the depths that a row of words holds.
    #[inline(always)]
    fn weights<const BITS: usize>(&self, simd: S, words: &[i32], vector: usize, level: usize) -> S::f32s {
        let levels = (vector_of(simd, words, vector) >> (level * BITS) as u32) & ((1 << BITS) - 1);
        levels.to_float::<S::f32s>().mul_add(self.scales[vector], self.offsets[vector])
    }
}
