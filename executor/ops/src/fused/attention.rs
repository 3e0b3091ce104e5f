//! Attention as one step, which never holds the square of its scores.

use std::ops::Range;

use millrace_ir::{DType, Dim, Op, Result, Shape, Tensor, View, ensure, heap, show_shape};

use super::{TAKEN, in_fp32, permuted, takes, transposed};
use crate::attention::unfused;
use crate::broadcast::{broadcast, broadcast_strides, check_stretches};
use crate::composite::Expansion;
use crate::pace::Pace;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, operations};

/// How many keys before and after its own position a query sees. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub before: Option<usize>,
    pub after: Option<usize>,
}

impl Window {
    pub const CAUSAL: Self = Self { before: None, after: Some(0) };
    /// Further than any tensor reaches. Positions and windows are held within it, so that their sums cannot overflow.
    const FARTHEST: i64 = 1 << 60;
    const SIDES: [&'static str; 2] = ["left_window_size", "right_window_size"];

    /// Reads the attributes of ONNX's `Attention`.
    pub(crate) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let is_causal = attributes.flag("is_causal", false)?;
        let [before, after] = Self::SIDES.map(|name| -> Result<_> {
            let size = attributes.int_or(name, -1)?;
            ensure!(size >= -1, "attribute '{name}' is {size}, but must be at least -1");
            Ok(usize::try_from(size.min(Self::FARTHEST)).ok())
        });
        let (before, after) = (before?, after?);
        Ok(Self { before, after: if is_causal { Some(0) } else { after } })
    }

    pub fn is_open(self) -> bool {
        self == Self::default()
    }

    /// Before and after, with no limit as a distance that no position is from a key.
    #[inline]
    pub fn reach(self) -> [i64; 2] {
        [self.before, self.after].map(|side| side.map_or(4 * Self::FARTHEST, |size| size as i64))
    }
}

/// Which keys the queries of one sequence see.
#[derive(Clone, Copy, Debug)]
pub struct Visibility {
    reach: [i64; 2],
    offset: i64,
    length: i64,
}

impl Visibility {
    /// Neither end falls as the query rises.
    #[inline]
    pub fn keys(self, query: usize) -> Range<usize> {
        let (position, [before, after]) = (self.offset + query as i64, self.reach);
        (position - before).clamp(0, self.length) as usize..(position + after + 1).clamp(0, self.length) as usize
    }
}

/// `Softmax(scale * Q Kᵀ + mask) V` on operands of rank 4.
///
/// Each operand is first transposed by its own permutation, to `[batch, heads, length, depth]`, and the result is
/// transposed by `out_perm`. Batch and heads broadcast; the mask stretches to the scores.
///
/// A key outside a query's window or beyond its sequence's length has no part in its result, even if it or its value
/// is NaN. A query that is left with no key gives zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// For Q, K and V.
    pub perms: [[usize; 4]; 3],
    pub out_perm: [usize; 4],
    pub scale: f32,
    pub window: Window,
    /// Whether K and V may have fewer heads than Q. Neighbouring heads of Q then share one.
    pub shares_heads: bool,
    /// Whether a row of probabilities that is NaN, as a fully masked one is, counts as zeros.
    pub nan_to_zero: bool,
    /// Whether a row counts as zeros if its mask is −∞ for all the keys that it sees.
    pub masked_to_zero: bool,
}

impl Default for Attention {
    fn default() -> Self {
        let (window, shares_heads, nan_to_zero, masked_to_zero) = Default::default();
        let (perms, out_perm) = ([Self::UNMOVED; 3], Self::UNMOVED);
        Self { perms, out_perm, scale: 1.0, window, shares_heads, nan_to_zero, masked_to_zero }
    }
}

impl Attention {
    pub const MASK: usize = 3;
    /// INT64, for each sequence or one for all: its first query's position among the keys. 0 if left out.
    pub const OFFSETS: usize = 4;
    /// INT64, for each sequence or one for all: how many of its keys are not padding. All if left out.
    pub const LENGTHS: usize = 5;
    pub const UNMOVED: [usize; 4] = [0, 1, 2, 3];
    const PERMS: [&'static str; 4] = ["q_perm", "k_perm", "v_perm", "out_perm"];

    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("Attention").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub fn op(&self) -> Op {
        let mut op = Op::fused("Attention").with("scale", self.scale).with("shares_heads", self.shares_heads);
        for (name, perm) in Self::PERMS.into_iter().zip(self.perms.iter().chain([&self.out_perm])) {
            op.set(name, signed(*perm).to_vec());
        }
        for (name, side) in Window::SIDES.into_iter().zip([self.window.before, self.window.after]) {
            op.set(name, side.map_or(-1, |size| size.min(Window::FARTHEST as usize) as i64));
        }
        op.with("nan_to_zero", self.nan_to_zero).with("masked_to_zero", self.masked_to_zero)
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let [q, k, v, out] = Self::PERMS.map(|name| -> Result<_> {
            let Some(perm) = attributes.ints(name)? else { return Ok(Self::UNMOVED) };
            ensure!(perm.len() == 4 && (0..4).all(|axis| perm.contains(&axis)), "attribute '{name}' must order 4 axes");
            Ok(Self::UNMOVED.map(|axis| perm[axis] as usize))
        });
        Ok(Self {
            perms: [q?, k?, v?],
            out_perm: out?,
            scale: attributes.float_or("scale", 1.0)?,
            window: Window::read(attributes)?,
            shares_heads: attributes.flag("shares_heads", false)?,
            nan_to_zero: attributes.flag("nan_to_zero", false)?,
            masked_to_zero: attributes.flag("masked_to_zero", false)?,
        })
    }

    /// Where batch, heads, length and depth stand among the result's axes.
    #[inline]
    pub fn out_places(&self) -> [usize; 4] {
        let mut places = [0; 4];
        self.out_perm.into_iter().enumerate().for_each(|(place, axis)| places[axis] = place);
        places
    }

    /// For one item of the batch, which has this many keys.
    #[inline]
    pub fn visibility(&self, operands: &[Option<View<'_>>], sequence: usize, keys: usize) -> Visibility {
        let [offset, length] = [Self::OFFSETS, Self::LENGTHS].map(|index| {
            let list = operands.get(index).copied()??.data::<i64>();
            list.get(sequence).or(list.first()).copied()
        });
        Visibility {
            reach: self.window.reach(),
            offset: offset.unwrap_or(0).clamp(-Window::FARTHEST, Window::FARTHEST),
            length: length.unwrap_or(i64::MAX).clamp(0, keys as i64),
        }
    }

    /// Turns one query's products with the keys into probabilities. `shifts` are its mask.
    fn weigh(&self, row: &mut [f32], shifts: impl Iterator<Item = f32> + Clone) {
        row.iter_mut().zip(shifts.clone()).for_each(|(score, shift)| *score = *score * self.scale + shift);
        let most = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        row.iter_mut().for_each(|logit| *logit = (*logit - most).exp());
        let total: f64 = row.iter().copied().map(f64::from).sum();
        let is_masked = || shifts.clone().all(|shift| shift == f32::NEG_INFINITY);
        if total.is_nan() && (self.nan_to_zero || (self.masked_to_zero && is_masked())) {
            row.fill(0.0);
        } else {
            row.iter_mut().for_each(|weight| *weight = (f64::from(*weight) / total) as f32);
        }
    }
}

fn signed(perm: [usize; 4]) -> [i64; 4] {
    perm.map(|axis| axis as i64)
}

/// The matrix that one of so many heads of the result reads from a tensor of rank 4.
fn matrix(tensor: &Tensor, sequence: usize, head: usize, heads: usize) -> &[f32] {
    let (shape, len) = (tensor.shape(), tensor.shape()[2] * tensor.shape()[3]);
    &tensor.data()[(sequence % shape[0] * shape[1] + head / (heads / shape[1])) * len..][..len]
}

fn add_scaled(sums: &mut [f32], factor: f32, row: &[f32]) {
    sums.iter_mut().zip(row).for_each(|(sum, element)| *sum += factor * element);
}

impl Operator for Attention {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.expect(0, TAKEN, takes)?;
        (1..Self::MASK).try_for_each(|index| operands.optional_exactly(index, dtype))?;
        // Sixteen bits may not hold what a mask was written with.
        operands.optional_exactly(Self::MASK, DType::F32).or_else(|_| operands.optional_exactly(Self::MASK, dtype))?;
        (Self::OFFSETS..=Self::LENGTHS).try_for_each(|index| operands.optional_exactly(index, DType::I64))?;
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let [q, k, v] = [0, 1, 2].map(|index| permuted(operands.shape(index)?, &signed(self.perms[index])));
        let (q, mut k, mut v) = (q?, k?, v?);
        ensure!(!q[3].differs(&k[3]), "queries have depth {}, but keys have depth {}", q[3], k[3]);
        ensure!(!k[2].differs(&v[2]), "there are {} keys, but {} values", k[2], v[2]);
        if self.shares_heads {
            let divides = |(heads, shared): (usize, usize)| heads.is_multiple_of(shared);
            let fits = q[1].size().zip(k[1].size()).is_none_or(divides);
            ensure!(fits, "{} heads of queries cannot share {} of keys", q[1], k[1]);
            check_stretches(&v[1..2], &k[1..2]).map_err(|error| error.within("the heads of the values"))?;
            (k[1], v[1]) = (Dim::ONE, Dim::ONE);
        }
        let mut outer = broadcast(&q[..2], &k[..2])?;
        if let Some(mask) = operands.optional(Self::MASK) {
            let (mask_outer, mask_inner) = mask.shape.split_at(mask.shape.len().saturating_sub(2));
            ensure!(mask_outer.len() <= 2, "the mask has shape {}", show_shape(mask.shape));
            check_stretches(mask_inner, &[q[2].clone(), k[2].clone()]).map_err(|error| error.within("the mask"))?;
            outer = broadcast(&outer, mask_outer)?;
        }
        let shape = [broadcast(&outer, &v[..2])?, vec![q[2].clone(), v[3].clone()]].concat();
        for list in [Self::OFFSETS, Self::LENGTHS].into_iter().filter_map(|index| operands.optional(index)) {
            check_stretches(list.shape, &shape[..1]).map_err(|error| error.within("the sequences' bounds"))?;
        }
        Ok(vec![permuted(&shape, &signed(self.out_perm))?])
    }

    fn eval(&self, given: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (shape, mut pace) = (results[0].shape()?, Pace::new(given));
        let [batch, heads, queries, width] = self.out_places().map(|place| shape[place]);
        results[0].admit(DType::F32, &shape)?;
        in_fp32(given, &mut results[0], |operands| {
            let mut perms = self.perms;
            // With a row for each element of the depth, a query's products with all keys are sums of rows.
            perms[1].swap(2, 3);
            let [q, k, v] = [0, 1, 2].map(|index| transposed(operands.get(index)?, &signed(perms[index])));
            let (q, k, v) = (q?, k?, v?);
            let (depth, keys) = (k.shape()[2], k.shape()[3]);
            let (mask, strides) = match operands.optional(Self::MASK) {
                Some(mask) => (mask.data(), broadcast_strides(mask.shape, 4)),
                None => (&[0f32][..], vec![0; 4]),
            };
            let (mut out, mut weights) = (heap::filled(0f32, shape.iter().product()), heap::filled(0f32, keys));
            for (row, sums) in out.chunks_mut(width).enumerate() {
                let (sequence, head, query) = (row / queries / heads, row / queries % heads, row % queries);
                let [q, k, v] = [&q, &k, &v].map(|tensor| matrix(tensor, sequence, head, heads));
                let seen = self.visibility(given.all(), sequence, keys).keys(query);
                pace.spend((seen.len() + 1).saturating_mul(depth + width))?;
                let weights = &mut weights[seen.clone()];
                weights.fill(0.0);
                for (index, &factor) in q[query * depth..][..depth].iter().enumerate() {
                    add_scaled(weights, factor, &k[index * keys + seen.start..]);
                }
                let first: usize = [sequence, head, query].iter().zip(&strides).map(|(at, &by)| at * by as usize).sum();
                self.weigh(weights, seen.clone().map(|key| mask[first + key * strides[3] as usize]));
                seen.zip(weights).for_each(|(key, weight)| add_scaled(sums, *weight, &v[key * width..]));
            }
            transposed(View::of(&[batch, heads, queries, width], &out), &signed(self.out_perm))
        })
    }

    /// For a target that has no kernel for it.
    fn expand(&self, operands: &Facts<'_>, keeps_halves: bool) -> Option<Expansion> {
        unfused::expansion(*self, operands, keeps_halves)
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        let size = |operand: usize, axis: usize| operations::shape(operands, operand)[self.perms[operand][axis]];
        let queries = self.out_places().map(|place| result[place]);
        operations::multiply_adds(&queries[..3], &[size(1, 2), size(0, 3) + size(2, 3)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, check, counting, floats, list};

    #[test]
    fn the_struct_survives_its_attributes() {
        let (perms, window) = ([[0, 2, 1, 3], [2, 0, 3, 1], [1, 0, 2, 3]], Window { before: Some(7), after: None });
        let attention = Attention { perms, window, scale: 0.5, shares_heads: true, ..Attention::default() };
        assert_eq!(Attention::of(&attention.op()), Some(attention));
        assert_eq!(Attention::of(&Op::new("Attention")), None);
    }

    #[test]
    fn each_sequence_has_its_own_offset_and_length() {
        // With queries of zero, each result is the mean of the values that its query sees.
        let bounded = |window, offsets: &[i64], lengths: &[i64]| {
            let values = floats(&[1, 1, 4, 1], &[0.0, 1.0, 2.0, f32::NAN]);
            let [q, k, v] = [floats(&[2, 1, 2, 1], &[0.0; 4]), values.clone(), values].map(Some);
            let op = Attention { window, ..Attention::default() }.op();
            case(op, [q, k, v, None, Some(list(offsets)), Some(list(lengths))])
        };
        let means = |elements: [f32; 4]| [floats(&[2, 1, 2, 1], &elements)];
        check([
            bounded(Window::CAUSAL, &[1, -1], &[4]).gives(means([0.5, 1.0, 0.0, 0.0])),
            bounded(Window::CAUSAL, &[2], &[9, 2]).gives(means([1.0, f32::NAN, 0.5, 0.5])),
            bounded(Window { before: Some(0), after: Some(1) }, &[0, 2], &[3]).gives(means([0.5, 1.5, 2.0, 0.0])),
            bounded(Window::default(), &[i64::MIN, i64::MAX], &[3, -1]).gives(means([1.0, 1.0, 0.0, 0.0])),
            bounded(Window::CAUSAL, &[0; 3], &[1]).fails("bounds"),
        ]);
    }

    #[test]
    fn neighbouring_heads_share_keys_only_if_asked() {
        let shared = |shares_heads, heads: [usize; 3]| {
            case(Attention { shares_heads, ..Attention::default() }.op(), heads.map(|it| counting(&[1, it, 1, 1])))
        };
        check([
            shared(true, [4, 2, 2]).gives([floats(&[1, 4, 1, 1], &[0.0, 0.0, 1.0, 1.0])]),
            shared(false, [4, 2, 2]).fails("do not broadcast"),
            shared(true, [3, 2, 2]).fails("cannot share"),
            shared(true, [4, 2, 4]).fails("the heads of the values"),
        ]);
    }
}
