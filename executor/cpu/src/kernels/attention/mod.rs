//! Fused attention, which never holds more than a few rows of scores.
//!
//! Keys are cut into blocks at fixed positions, and every sum runs through them in order. A key that a query does not
//! see is skipped or has a weight of exactly 0. So a query's bits do not depend on the other queries, on the number of
//! keys after those that it sees, or on which of the two methods serves it.

mod blocked;
mod decoding;
mod paged;

use std::ops::Range;

use millrace_ir::{DType, Result, Threshold};
use millrace_ops::broadcast::broadcast_strides;
use millrace_ops::fused::{self, Visibility};
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

pub use self::paged::Paged;
use super::Operands;
use crate::Cpu;
use crate::gemm::Strided;
use crate::interrupt;
use crate::memory::{SharedOut, admit_scratch, part};
use crate::simd::{MAX_LANES, prefetch, prefetch_to_write};

/// A block's scores for a panel of queries stay in the first-level cache.
const MOST_KEYS: Threshold = Threshold::new(200, 5);

struct Attention {
    cpu: Cpu,
    settings: fused::Attention,
}

pub fn choose(cpu: Cpu, settings: fused::Attention, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    // Products read and write whole rows.
    let has_rows = settings.perms[0][3] == 3 && settings.out_perm[3] == 3;
    (has_rows && operands[0]?.fact.dtype == DType::F32).then(|| Box::new(Attention { cpu, settings }) as _)
}

/// The parts of a range of keys that lie in each block.
#[inline(always)]
fn key_blocks(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let size = MOST_KEYS.get();
    let blocks = keys.start / size..if keys.is_empty() { 0 } else { keys.end.div_ceil(size) };
    blocks.map(move |block| keys.start.max(block * size)..keys.end.min((block + 1) * size))
}

/// A tensor seen as `[batch, heads, length, depth]`. An axis of size 1 has stride 0, so that it broadcasts.
#[derive(Clone, Copy)]
struct Axes {
    sizes: [usize; 4],
    strides: [usize; 4],
}

impl Axes {
    fn new(shape: &[usize], order: impl Fn(usize) -> usize) -> Self {
        let strides = broadcast_strides(shape, 4);
        let size = |axis: usize| (axis + shape.len()).checked_sub(4).map_or(1, |axis| shape[axis]);
        Self {
            sizes: [0, 1, 2, 3].map(|axis| size(order(axis))),
            strides: [0, 1, 2, 3].map(|axis| strides[order(axis)] as usize),
        }
    }

    /// Of what one of the result's `heads` reads. Neighbours share a head where the tensor has fewer.
    fn offset(&self, [batch, head]: [usize; 2], heads: usize) -> usize {
        batch * self.strides[0] + head * self.sizes[1] / heads * self.strides[1]
    }

    /// Makes each `group` of heads one.
    fn fold_heads(&mut self, group: usize) {
        (self.sizes[1], self.strides[1]) = (self.sizes[1].div_ceil(group), self.strides[1] * group);
    }
}

/// Heads that run as one. Its queries go position by position, and within each head by head.
#[derive(Clone, Copy)]
struct Group {
    size: usize,
    /// From head to head.
    q_stride: usize,
    out_stride: usize,
}

impl Group {
    /// A query's position and head.
    #[inline(always)]
    fn split(self, query: usize) -> (usize, usize) {
        if self.size == 1 { (query, 0) } else { (query / self.size, query % self.size) }
    }
}

/// One head of one item of the batch. Q has a row for each position, and K and V for each key.
struct Head<'a> {
    kernel: &'a Attention,
    q: Strided<'a>,
    k: Strided<'a>,
    v: Strided<'a>,
    /// A row for each query, and a column for each key.
    mask: Strided<'a>,
    visibility: Visibility,
    group: Group,
    keys: usize,
    depth: usize,
    width: usize,
    out: SharedOut<'a>,
    out_stride: usize,
}

#[derive(Clone, Copy)]
struct Operand<'a> {
    elements: &'a [f32],
    axes: Axes,
}

impl<'a> Operand<'a> {
    fn matrix(self, head: [usize; 2], heads: usize) -> Strided<'a> {
        let [_, _, row_stride, column_stride] = self.axes.strides;
        let elements = self.elements.get(self.axes.offset(head, heads)..).unwrap_or_default();
        Strided { elements, row_stride, column_stride }
    }

    /// Exporters stretch a mask of padding over the queries. Read as one row, it needs no transposing.
    fn without_repeated_rows(mut self) -> Self {
        let [_, _, rows, columns] = self.axes.sizes;
        let repeats = |matrix: &[f32]| {
            let bits = bytemuck::cast_slice::<_, u32>(matrix);
            bits[columns..] == bits[..bits.len() - columns]
        };
        if self.elements.chunks(rows * columns).all(repeats) {
            self.axes.strides[2] = 0;
        }
        self
    }
}

impl Kernel for Attention {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let operand = |index: usize| {
            let order = |axis: usize| self.settings.perms[index][axis];
            operands.get(index).map(|view| Operand { elements: view.data(), axes: Axes::new(view.shape, order) })
        };
        let (mut q, k, v) = (operand(0)?, operand(1)?, operand(2)?);
        let out_places = self.settings.out_places();
        let mut out_axes = Axes::new(&results[0].shape()?, |axis| out_places[axis]);
        let [_, key_heads, keys, depth] = k.axes.sizes;
        if keys == 0 {
            results[0].data()?.fill(0f32);
            return Ok(());
        }
        let mask = operands.optional(fused::Attention::MASK);
        let (elements, shape) = mask.map_or((&[0.0][..], &[][..]), |mask| (mask.data(), mask.shape));
        let mut mask = Operand { elements, axes: Axes::new(shape, |axis| axis) }.without_repeated_rows();
        let [batch, heads, positions, width] = out_axes.sizes;
        let mut group = Group { size: 1, q_stride: q.axes.strides[1], out_stride: out_axes.strides[1] };
        // Heads that share keys run as one, which fills the lanes and reads the cache once. But the mask's rows must
        // stay evenly spaced.
        if self.settings.shares_heads && (positions == 1 || mask.axes.strides[1..3] == [0, 0]) {
            group.size = heads / key_heads;
            mask.axes.strides[2] = mask.axes.strides[1];
            [&mut q.axes, &mut mask.axes, &mut out_axes].into_iter().for_each(|axes| axes.fold_heads(group.size));
        }
        let (heads, queries) = (heads / group.size, positions * group.size);
        let by_rows = |operand: Operand<'_>| operand.axes.strides[3] == 1;
        let decodes = queries <= decoding::MOST_QUERIES && by_rows(q) && by_rows(k) && by_rows(v);
        let scratch =
            if decodes { decoding::scratch_len(width) } else { blocked::scratch_len(queries, keys, depth, width) };
        admit_scratch(&mut results[0], scratch, self.cpu.threads().min(batch * heads * queries.div_ceil(MAX_LANES)))?;
        let out = SharedOut::new(results[0].data()?);

        let work = (batch * heads * queries.max(MAX_LANES)).saturating_mul(keys).saturating_mul(depth + width);
        let (threads, vectors) = (self.cpu.pool.threads_for(work), queries.div_ceil(MAX_LANES));
        // Each part of a head packs its values again, so heads are cut only when they are long or too few.
        let wanted = if threads == 1 { 1 } else { (4 * threads).div_ceil(batch * heads).min(vectors.div_ceil(3)) };
        let parts = wanted.max(queries.div_ceil(blocked::MOST_QUERIES.get()));
        let (views, out_stride) = (operands.all(), out_axes.strides[2]);
        let head = |index: usize| {
            let at = [index / heads % batch, index % heads];
            let [q, k, v, mask] = [q, k, v, mask].map(|it| it.matrix(at, heads));
            let (out, visibility) =
                (out.skip(out_axes.offset(at, heads)), self.settings.visibility(views, at[0], keys));
            Head { kernel: self, q, k, v, mask, visibility, group, keys, depth, width, out, out_stride }
        };
        let task = |task: usize| {
            let (head, next, vectors) =
                (head(task / parts), head((task + 1) / parts), part(vectors, parts, task % parts));
            let queries = vectors.start * MAX_LANES..queries.min(vectors.end * MAX_LANES);
            if decodes && interrupt::stops_after(MAX_LANES * keys * (depth + width + blocked::EXP_WORK)) {
                return;
            }
            // SAFETY: each task has its own queries of one head.
            unsafe { if decodes { decoding::attend(&head, queries) } else { blocked::attend(&head, queries, &next) } }
        };
        if threads == 1 {
            (0..batch * heads * parts).take_while(|_| !interrupt::has_stopped()).for_each(task)
        } else {
            self.cpu.pool.run(batch * heads * parts, &task)
        }
        Ok(())
    }
}

impl Head<'_> {
    /// The keys that a query sees.
    #[inline(always)]
    fn seen(&self, query: usize) -> Range<usize> {
        self.visibility.keys(self.group.split(query).0)
    }

    #[inline(always)]
    fn query(&self, query: usize) -> &[f32] {
        let (position, head) = self.group.split(query);
        let start = position * self.q.row_stride + head * self.group.q_stride;
        if self.depth == 0 { &[] } else { &self.q.elements[start..][..self.depth] }
    }

    /// The keys that any of these queries sees. There must be a query.
    fn seen_by_any(&self, queries: &Range<usize>) -> Range<usize> {
        self.seen(queries.start).start..self.seen(queries.end - 1).end
    }

    /// The keys that all of them see. It may end before it starts.
    fn seen_by_all(&self, queries: &Range<usize>) -> Range<usize> {
        self.seen(queries.end - 1).start..self.seen(queries.start).end
    }

    /// Asks for one row of each operand and of the result. They are too short and far apart to be foreseen.
    #[inline(always)]
    fn prefetch_row(&self, row: usize) {
        for at in (0..self.depth.min(8 * MAX_LANES)).step_by(MAX_LANES) {
            for matrix in [self.q, self.k, self.v] {
                prefetch(matrix.elements.as_ptr().wrapping_add(row * matrix.row_stride + at));
            }
            prefetch_to_write(self.out.start().wrapping_add(row * self.out_stride + at));
        }
    }

    /// Writes a query's result, from its weighted sum of values and the total of its weights.
    ///
    /// # Safety
    /// That row of the result must be the caller's alone.
    #[inline(always)]
    unsafe fn finish(&self, query: usize, sums: &[f32], total: f32) {
        let (position, head) = self.group.split(query);
        let start = position * self.out_stride + head * self.group.out_stride;
        // SAFETY: the caller's duty.
        let out = unsafe { self.out.range(start..start + self.width) };
        // The greatest weight is 1, so the total is 0 only if every key is masked.
        if total.is_nan() || total == 0.0 {
            if self.seen(query).is_empty() {
                return out.fill(0.0);
            }
            if !self.counts_as_zeros(query) {
                return out.fill(f32::NAN);
            }
            // Weights of 0 still make NaN of a value that is not finite.
            let is_zero = |sum: &f32| total.is_nan() || sum.is_finite();
            return out.iter_mut().zip(sums).for_each(|(out, sum)| *out = if is_zero(sum) { 0.0 } else { f32::NAN });
        }
        let (share, mut overflowed) = (1.0 / total, false);
        for (out, sum) in out.iter_mut().zip(sums) {
            // Adding 0 drops the sign of a zero, which a key with no weight could change.
            *out = sum * share + 0.0;
            overflowed |= !sum.is_finite();
        }
        if overflowed && !interrupt::stops_after(16 * self.keys * (self.depth + self.width)) {
            self.mend(query, out);
        }
    }

    /// Of a query whose weights are NaN.
    fn counts_as_zeros(&self, query: usize) -> bool {
        let (Strided { elements, row_stride, column_stride }, settings) = (self.mask, &self.kernel.settings);
        let is_masked = |key: usize| elements[query * row_stride + key * column_stride] == f32::NEG_INFINITY;
        settings.nan_to_zero || (settings.masked_to_zero && self.seen(query).all(is_masked))
    }

    /// Computes a query's result again in FP64, since a sum can overflow before it is divided by the total.
    #[cold]
    fn mend(&self, query: usize, out: &mut [f32]) {
        let at = |matrix: Strided<'_>, row: usize, column: usize| {
            matrix.elements[row * matrix.row_stride + column * matrix.column_stride]
        };
        let logit = |key: usize| {
            let product: f32 =
                (0..).zip(self.query(query)).map(|(index, factor)| factor * at(self.k, key, index)).sum();
            product * self.kernel.settings.scale + at(self.mask, query, key)
        };
        let logits: Vec<_> = self.seen(query).map(logit).collect();
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let (mut sums, mut total) = (vec![0.0; self.width], 0.0);
        for (key, logit) in self.seen(query).zip(logits) {
            let weight = f64::from((logit - most).exp());
            total += weight;
            sums.iter_mut().enumerate().for_each(|(index, sum)| *sum += weight * f64::from(at(self.v, key, index)));
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = (sum / total) as f32);
    }
}
