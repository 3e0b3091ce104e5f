//! Attention over blocks of keys, with a running maximum and total for each query.
//!
//! Scores are held key by key, with a query in each lane. So keys are read where they lie, the softmax needs no sum
//! across lanes, and a query's bits do not depend on its neighbours.

use std::ops::Range;

use millrace_ir::Threshold;

use super::{Head, MOST_KEYS, key_blocks};
use crate::gemm::{Chain, Panel, Panels, Shaped, Streams, Strided, pack_panel, tile_rows, with_shape};
use crate::interrupt;
use crate::maths::exps_of_negative;
use crate::memory::{parts, with_scratch};
use crate::simd::{MAX_LANES, Select, Simd, SimdBase, SimdFloat, load, read, splat, store, vectorized, write};

/// A task's queries and their sums stay in the second-level cache.
pub const MOST_QUERIES: Threshold = Threshold::new(24 * MAX_LANES, MAX_LANES);
/// What weighing one score costs, in multiply-adds.
pub const EXP_WORK: usize = 32;
const MOST_WIDTH: usize = 4 * MAX_LANES;

fn scratch_parts(queries: usize, keys: usize, depth: usize, width: usize) -> [usize; 6] {
    let [queries, width] = [queries.min(MOST_QUERIES.get()), width].map(|size| size.next_multiple_of(MAX_LANES));
    let keys = keys.min(MOST_KEYS.get());
    [queries * depth, queries * width, queries, queries, keys * width, keys * MOST_WIDTH]
}

pub fn scratch_len(queries: usize, keys: usize, depth: usize, width: usize) -> usize {
    scratch_parts(queries, keys, depth, width).iter().sum()
}

/// Meanwhile it fetches the first rows of the head that comes `next`.
///
/// # Safety
/// These queries' results must be the caller's alone.
pub unsafe fn attend(head: &Head<'_>, queries: Range<usize>, next: &Head<'_>) {
    let (isa, stride) = (head.kernel.cpu.isa, head.width.next_multiple_of(MAX_LANES));
    let lens = scratch_parts(queries.len(), head.keys, head.depth, head.width);
    let mut tainted = Vec::new();
    with_scratch(lens.iter().sum(), |mut scratch| {
        let [packed, sums, maxima, totals, values, scores] =
            lens.map(|len| scratch.split_off_mut(..len).unwrap_or_default());
        let panels = Panels { isa, depth: head.depth, columns: queries.len() };
        if head.group.size == 1 {
            panels.pack(head.q.corner(queries.start, 0).transposed(), packed);
        } else {
            pack_group(head, queries.start, panels, packed);
        }
        // A finite start spares a query whose first keys are all masked from taking −∞ from −∞.
        maxima.fill(f32::MIN);
        totals.fill(0.0);

        let mut ahead = (next, 0..head.keys.min(MOST_KEYS.get()));
        for keys in key_blocks(head.seen_by_any(&queries)) {
            if interrupt::stops_after(queries.len().max(MAX_LANES) * keys.len() * (head.depth + head.width + EXP_WORK))
            {
                return;
            }
            let value_panels = Panels { isa, depth: keys.len(), columns: head.width };
            value_panels.pack(head.v.corner(keys.start, 0), values);
            for panel in panels.all() {
                let own = queries.start + panel.first..queries.start + panel.first + panel.columns;
                let seen = head.seen_by_any(&own);
                let met = keys.start.max(seen.start)..keys.end.min(seen.end);
                if met.is_empty() {
                    continue;
                }
                let skipped = met.start - keys.start;
                let mut block = Block {
                    head,
                    queries: own,
                    is_first: met.start == seen.start,
                    panel,
                    mask: head.mask.corner(queries.start, met.start),
                    scores: &mut scores[..met.len() * panel.width],
                    keys: met,
                    maxima: &mut maxima[panel.first..][..panel.width],
                    totals: &mut totals[panel.first..][..panel.width],
                    decays: [0.0; MOST_WIDTH],
                };
                vectorized!(isa, simd => {
                    let most = block.score(simd, &packed[panel.first * head.depth..][..panel.width * head.depth], &mut ahead);
                    match panel.vectors {
                        1 => block.weigh::<_, 1>(simd, &most),
                        2 => block.weigh::<_, 2>(simd, &most),
                        3 => block.weigh::<_, 3>(simd, &most),
                        _ => block.weigh::<_, 4>(simd, &most),
                    }
                    block.gather(simd, value_panels, values, skipped, &mut sums[panel.first * stride..], stride);
                });
            }
        }
        let has_edges = head.seen_by_all(&queries) != head.seen_by_any(&queries);
        vectorized!(isa, _simd => for ((query, sums), &total) in queries.zip(sums.chunks(stride)).zip(&*totals) {
            if has_edges && !total.is_nan() && sums[..head.width].iter().fold(false, |odd, sum| odd | !sum.is_finite()) {
                tainted.push(query);
            } else {
                // SAFETY: the caller's duty.
                unsafe { head.finish(query, sums, total) };
            }
        });
    });
    // A weight of 0 does not hide a value that is not finite. Alone, a query meets only the keys that it sees.
    for query in tainted {
        // SAFETY: the caller's duty.
        unsafe { attend(head, query..query + 1, next) };
    }
}

/// Packs the queries of several heads, which are not evenly spaced, from the `first` on.
fn pack_group(head: &Head<'_>, first: usize, panels: Panels, packed: &mut [f32]) {
    packed.fill(0.0);
    for panel in panels.all() {
        for column in 0..panel.columns {
            let places = packed.iter_mut().skip(panel.first * head.depth + column).step_by(panel.width);
            places.zip(head.query(first + panel.first + column)).for_each(|(place, element)| *place = *element);
        }
    }
}

/// One panel of queries against the keys of one block that any of them sees.
struct Block<'a> {
    head: &'a Head<'a>,
    queries: Range<usize>,
    keys: Range<usize>,
    /// Whether the panel has met no key before.
    is_first: bool,
    panel: Panel,
    mask: Strided<'a>,
    scores: &'a mut [f32],
    maxima: &'a mut [f32],
    totals: &'a mut [f32],
    /// What each query's earlier sums shrink by, now that its maximum has risen.
    decays: [f32; MOST_WIDTH],
}

impl Block<'_> {
    /// Computes the logits, and gives each query's greatest so far.
    #[inline(always)]
    fn score<S: Simd>(
        &mut self,
        simd: S,
        queries: &[f32],
        (next, ahead): &mut (&Head<'_>, Range<usize>),
    ) -> [f32; MOST_WIDTH] {
        let (&Head { k, depth, .. }, Panel { width, vectors, .. }) = (self.head, self.panel);
        assert!(depth == 0 || (self.keys.end - 1) * k.row_stride + (depth - 1) * k.column_stride < k.elements.len());
        let mask_by_key = self.mask.row_stride == 0;
        if mask_by_key {
            assert!((self.keys.len() - 1) * self.mask.column_stride < self.mask.elements.len());
        } else {
            pack_panel(simd, self.mask.transposed(), self.panel, self.scores);
        }
        let mut most = [0.0; MOST_WIDTH];
        most[..width].copy_from_slice(self.maxima);
        // A key that some query does not see may raise the maxima only once it is hidden.
        let (common, mut unused) = (self.head.seen_by_all(&self.queries), most);
        let has_edges = self.keys.start < common.start || self.keys.end > common.end;
        let raised = if has_edges { unused.as_mut_ptr() } else { most.as_mut_ptr() };
        for rows in parts(self.keys.len(), tile_rows::<S>(vectors)) {
            if let Some(row) = ahead.next() {
                next.prefetch_row(row);
            }
            let (shifts, shift_stride) = (self.mask.elements.as_ptr(), self.mask.column_stride);
            let tile = ScoreTile {
                keys: k.elements.as_ptr().wrapping_add((self.keys.start + rows.start) * k.row_stride),
                strides: [k.row_stride, k.column_stride],
                queries: queries.as_ptr(),
                depth,
                scale: self.head.kernel.settings.scale,
                shifts: mask_by_key.then_some((shifts.wrapping_add(rows.start * shift_stride), shift_stride)),
                scores: self.scores[rows.start * width..].as_mut_ptr(),
                most: raised,
            };
            // SAFETY: the keys and the mask were checked above, and the rest are slices of the panel's width.
            unsafe { with_shape(simd, rows.len(), vectors, &tile) };
        }
        if has_edges {
            self.hide(simd, &mut most);
        }
        most
    }

    /// For each query, the first of these keys that it sees and the first after those. Floats hold so few exactly.
    fn bounds(&self) -> [[f32; MOST_WIDTH]; 2] {
        let mut bounds = [[0.0; MOST_WIDTH]; 2];
        for (lane, seen) in self.queries.clone().map(|query| self.head.seen(query)).enumerate() {
            [bounds[0][lane], bounds[1][lane]] =
                [seen.start, seen.end].map(|key| (key.clamp(self.keys.start, self.keys.end) - self.keys.start) as f32);
        }
        bounds
    }

    /// Makes the logits −∞ where a query does not see a key, and raises the maxima by the others.
    #[inline(always)]
    fn hide<S: Simd>(&mut self, simd: S, most: &mut [f32]) {
        let (bounds, hidden) = (self.bounds(), splat(simd, f32::NEG_INFINITY));
        for at in (0..self.panel.width).step_by(S::f32s::LEN) {
            let (start, end) = (load(simd, &bounds[0], at, 0.0), load(simd, &bounds[1], at, 0.0));
            let mut greatest = load(simd, most, at, 0.0);
            for row in 0..self.keys.len() {
                let (key, place) = (splat(simd, row as f32), row * self.panel.width + at);
                let logits = key.simd_lt(end).select(load(simd, self.scores, place, 0.0), hidden);
                let logits = key.simd_lt(start).select(hidden, logits);
                greatest = greatest.max(logits);
                store(logits, self.scores, place);
            }
            store(greatest, most, at);
        }
    }

    /// Turns the logits into weights.
    #[inline(always)]
    fn weigh<S: Simd, const VECTORS: usize>(&mut self, simd: S, most: &[f32]) {
        let most = load_all::<S, VECTORS>(simd, most);
        let decays = exps_of_negative(simd, less::<S, VECTORS>(load_all(simd, self.maxima), most));
        let mut totals = [splat(simd, 0.0); VECTORS];
        for scores in self.scores.chunks_exact_mut(VECTORS * S::f32s::LEN) {
            let weights = exps_of_negative(simd, less::<S, VECTORS>(load_all(simd, scores), most));
            for (total, weight) in totals.iter_mut().zip(weights) {
                *total += weight;
            }
            store_all::<S>(&weights, scores);
        }
        for ((total, earlier), decay) in totals.iter_mut().zip(load_all::<S, VECTORS>(simd, self.totals)).zip(decays) {
            *total = earlier.mul_add(decay, *total);
        }
        store_all::<S>(&totals, self.totals);
        store_all::<S>(&most, self.maxima);
        store_all::<S>(&decays, &mut self.decays);
    }

    /// Adds the weighted values to the queries' sums. The panels start `skipped` keys before this block's.
    #[inline(always)]
    fn gather<S: Simd>(
        &self,
        simd: S,
        panels: Panels,
        values: &[f32],
        skipped: usize,
        sums: &mut [f32],
        stride: usize,
    ) {
        assert!(skipped + self.keys.len() <= panels.depth);
        assert!(values.len() >= panels.len() && sums.len() >= self.panel.columns * stride);
        for panel in panels.all() {
            for rows in parts(self.panel.columns, tile_rows::<S>(panel.vectors)) {
                let tile = ValueTile {
                    weights: self.scores[rows.start..].as_ptr(),
                    weight_stride: self.panel.width,
                    values: values[panel.first * panels.depth + skipped * panel.width..].as_ptr(),
                    keys: self.keys.len(),
                    decays: (!self.is_first).then_some(self.decays[rows.start..].as_ptr()),
                    sums: sums[rows.start * stride + panel.first..].as_mut_ptr(),
                    stride,
                };
                // SAFETY: checked above, and rows of sums are padded to whole vectors.
                unsafe { with_shape(simd, rows.len(), panel.vectors, &tile) };
            }
        }
    }
}

#[inline(always)]
pub fn load_all<S: Simd, const N: usize>(simd: S, from: &[f32]) -> [S::f32s; N] {
    let mut vectors = [splat(simd, 0.0); N];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = S::f32s::from_slice(simd, &from[index * S::f32s::LEN..][..S::f32s::LEN]);
    }
    vectors
}

#[inline(always)]
pub fn store_all<S: Simd>(vectors: &[S::f32s], to: &mut [f32]) {
    for (index, vector) in vectors.iter().enumerate() {
        vector.store_slice(&mut to[index * S::f32s::LEN..][..S::f32s::LEN]);
    }
}

#[inline(always)]
pub fn less<S: Simd, const N: usize>(mut vectors: [S::f32s; N], others: [S::f32s; N]) -> [S::f32s; N] {
    for (vector, other) in vectors.iter_mut().zip(others) {
        *vector -= other;
    }
    vectors
}

/// A few keys against a panel of queries.
struct ScoreTile {
    keys: *const f32,
    strides: [usize; 2],
    queries: *const f32,
    depth: usize,
    scale: f32,
    /// The mask, if it is one number a key, and its stride. Otherwise `scores` holds it.
    shifts: Option<(*const f32, usize)>,
    scores: *mut f32,
    most: *mut f32,
}

impl Shaped for ScoreTile {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        let &Self { keys, strides, queries, depth, scale, shifts, scores, most } = self;
        let (lanes, mut sums, mut left) = (S::f32s::LEN, [[splat(simd, 0.0); VECTORS]; ROWS], [keys; ROWS]);
        // SAFETY: the caller's duty.
        unsafe {
            for row in 0..ROWS {
                left[row] = keys.wrapping_add(row * strides[0]);
            }
            let chain = Chain { left, step: strides[1], panel: queries, len: depth };
            chain.add_to::<S, VECTORS, 0>(simd, &mut sums, Streams::NONE);
            for vector in 0..VECTORS {
                let mut greatest: S::f32s = read(simd, most.add(vector * lanes));
                for row in 0..ROWS {
                    let place = scores.add((row * VECTORS + vector) * lanes);
                    let shift = match shifts {
                        Some((shifts, stride)) => splat(simd, *shifts.add(row * stride)),
                        None => read(simd, place),
                    };
                    let logits = sums[row][vector].mul_add(splat(simd, scale), shift);
                    greatest = greatest.max(logits);
                    write(logits, place);
                }
                write(greatest, most.add(vector * lanes));
            }
        }
    }
}

/// A few queries' weights against a panel of values.
struct ValueTile {
    weights: *const f32,
    weight_stride: usize,
    values: *const f32,
    keys: usize,
    /// `None` for the first block, whose sums start from 0.
    decays: Option<*const f32>,
    sums: *mut f32,
    stride: usize,
}

impl Shaped for ValueTile {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        let &Self { weights, weight_stride, values, keys, decays, sums: out, stride } = self;
        let (lanes, mut sums, mut left) = (S::f32s::LEN, [[splat(simd, 0.0); VECTORS]; ROWS], [weights; ROWS]);
        // SAFETY: the caller's duty.
        unsafe {
            for row in 0..ROWS {
                left[row] = weights.add(row);
                let Some(decays) = decays else { continue };
                for vector in 0..VECTORS {
                    let earlier: S::f32s = read(simd, out.add(row * stride + vector * lanes));
                    sums[row][vector] = earlier * splat(simd, *decays.add(row));
                }
            }
            let chain = Chain { left, step: weight_stride, panel: values, len: keys };
            chain.add_to::<S, VECTORS, 0>(simd, &mut sums, Streams::NONE);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    write(sums[row][vector], out.add(row * stride + vector * lanes));
                }
            }
        }
    }
}
