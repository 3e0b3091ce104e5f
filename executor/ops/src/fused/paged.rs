//! Causal attention whose keys and values stay between runs, in the pages of a resident value.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use millrace_ir::step::PAGE_TOKENS;
use millrace_ir::{
    DType, Device, Dim, Element, Error, ErrorKind, Op, RESIDENT, ResidentValue, Result, Shape, View, ensure, heap,
    show_shape,
};

use super::{TAKEN, takes};
use crate::pace::Pace;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Pages, Role, Types, operations};

/// Stores each token's keys and values in its page, and then lets each token attend to its sequence up to itself.
///
/// Q, K and V have a token's heads side by side on the last axis, and the tokens on all the others. The result is
/// shaped as Q is. The other operands are the positions, sequences and pages of [`millrace_ir::step`].
///
/// Without K and V it stores nothing. Without Q it only stores, and its result is one zero. Those are the two halves of
/// an encoder-decoder's cross attention.
///
/// No slot that a token does not see has any part in its result. Running a step again changes nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PagedAttention {
    /// Which of the plan's resident values is its cache. A program's nodes number them from 0.
    pub resident: usize,
    pub heads: usize,
    /// Neighbouring heads of Q share one head of K and V.
    pub key_heads: usize,
    /// Of one head of Q and K.
    pub depth: usize,
    /// Of one head of V and of the result.
    pub value_depth: usize,
    pub scale: f32,
    /// How many keys before its own a token sees. `None` is all.
    pub reach: Option<usize>,
    pub span: Span,
    /// Whether the host's pages hold FP16 and not FP32. A GPU's hold the type of the operands.
    pub has_half_cache: bool,
}

/// An element of the host's pages.
pub trait Cached: Element + Copy + Into<f32> {
    fn copy_rounded(from: &[f32], to: &mut [Self]);
}

impl Cached for f32 {
    #[inline]
    fn copy_rounded(from: &[f32], to: &mut [Self]) {
        to.copy_from_slice(from);
    }
}

impl Cached for f16 {
    #[inline]
    fn copy_rounded(from: &[f32], to: &mut [Self]) {
        to.convert_from_f32_slice(from);
        // An infinite key could hide itself, and leave an answer that is finite and wrong.
        to.iter_mut().for_each(|it| *it = if it.is_infinite() { Self::NAN } else { *it });
    }
}

/// The positions outside which no token sees a key. A token before the first sees only itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first: usize,
    pub last: usize,
}

impl Span {
    pub const ALL: Self = Self { first: 0, last: i64::MAX as usize };
}

/// Neighbouring tokens of a step that follow each other in one sequence.
#[derive(Clone, Debug)]
pub struct Chunk<'a> {
    pub tokens: Range<usize>,
    /// Its row of the page tables.
    pub sequence: usize,
    first_position: usize,
    table: &'a [i64],
}

impl<'a> Chunk<'a> {
    /// A step's chunks, in order. It checks each position and sequence, and no page.
    pub fn all(positions: View<'a>, sequences: View<'a>, tables: View<'a>) -> Result<Vec<Self>> {
        let (positions, sequences) = (positions.data::<i64>(), sequences.data::<i64>());
        let (rows, columns) = (tables.shape[0], tables.shape[1]);
        let mut chunks: Vec<Self> = Vec::new();
        for (token, (&position, &sequence)) in positions.iter().zip(sequences).enumerate() {
            let row = index_below(sequence, rows)
                .ok_or_else(|| bad_index(format!("sequence {sequence} is out of range, since there are {rows}")))?;
            let position = index_below(position, columns.saturating_mul(PAGE_TOKENS)).ok_or_else(|| {
                bad_index(format!("position {position} is out of range for {columns} pages of {PAGE_TOKENS} tokens"))
            })?;
            match chunks.last_mut() {
                Some(chunk) if sequences[token - 1] == sequence && chunk.position(token) == position => {
                    chunk.tokens.end += 1;
                }
                _ => {
                    let table = &tables.data()[row * columns..][..columns];
                    heap::push(
                        &mut chunks,
                        Self { tokens: token..token + 1, sequence: row, first_position: position, table },
                    );
                }
            }
        }
        Ok(chunks)
    }

    #[inline]
    pub fn position(&self, token: usize) -> usize {
        self.first_position + (token - self.tokens.start)
    }

    /// The page that holds a position which one of these tokens sees.
    #[inline]
    pub fn page(&self, position: usize) -> usize {
        self.table[position / PAGE_TOKENS] as usize
    }

    fn last_position(&self) -> usize {
        self.position(self.tokens.end - 1)
    }

    /// The pages from this position's to the last token's, each of which must be below `count`.
    pub fn pages_from(&self, position: usize, count: usize) -> Result<&[i64]> {
        let pages = &self.table[position / PAGE_TOKENS..=self.last_position() / PAGE_TOKENS];
        match pages.iter().find(|&&page| index_below(page, count).is_none()) {
            Some(page) => Err(bad_index(format!("page {page} is out of range, since the cache has {count} pages"))),
            None => Ok(pages),
        }
    }
}

impl PagedAttention {
    pub const POSITIONS: usize = 3;
    pub const SEQUENCES: usize = 4;
    pub const PAGES: usize = 5;
    /// Far more than any model has, and few enough that no size of a page overflows.
    const MOST_ELEMENTS: usize = 1 << 24;

    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("PagedAttention").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub fn op(&self) -> Op {
        let int = |size: usize| i64::try_from(size).unwrap_or(i64::MAX);
        Op::fused("PagedAttention")
            .with(RESIDENT, int(self.resident))
            .with("heads", int(self.heads))
            .with("key_heads", int(self.key_heads))
            .with("depth", int(self.depth))
            .with("value_depth", int(self.value_depth))
            .with("scale", self.scale)
            .with("reach", self.reach.map_or(-1, int))
            .with("first_key", int(self.span.first))
            .with("last_key", int(self.span.last))
            .with("half_cache", i64::from(self.has_half_cache))
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let [heads, key_heads, depth, value_depth] =
            ["heads", "key_heads", "depth", "value_depth"].map(|name| attributes.count_or(name, 1));
        let (heads, key_heads, depth, value_depth) = (heads?, key_heads?, depth?, value_depth?);
        ensure!(heads.is_multiple_of(key_heads), "{heads} heads of queries cannot share {key_heads} of keys");
        let most = Self::MOST_ELEMENTS;
        ensure!(heads * depth.max(value_depth) <= most, "a token's heads have over {most} elements");
        let resident = usize::try_from(attributes.int_or(RESIDENT, 0)?);
        let resident = resident.map_err(|_| Error::invalid("a resident value's number is negative"))?;
        let (scale, reach) = (attributes.float_or("scale", 1.0)?, attributes.int_or("reach", -1)?);
        ensure!(reach >= -1, "attribute 'reach' is {reach}, but must be at least -1");
        let (first, last) = (attributes.int_or("first_key", 0)?, attributes.int_or("last_key", i64::MAX)?);
        ensure!((0..=last).contains(&first), "there are no keys from position {first} to {last}");
        let span = Span { first: first as usize, last: last as usize };
        let (reach, has_half_cache) = (usize::try_from(reach).ok(), attributes.int_or("half_cache", 0)? != 0);
        Ok(Self { resident, heads, key_heads, depth, value_depth, scale, reach, span, has_half_cache })
    }

    /// What a plan declares for it on the host.
    pub fn resident_value(&self) -> ResidentValue {
        let dtype = if self.has_half_cache { DType::F16 } else { DType::F32 };
        ResidentValue { page_elements: self.key_heads * self.head_len(), dtype, device: Device::Cpu }
    }

    /// The positions that the token at this one sees. There is at least one.
    #[inline]
    pub fn seen(&self, position: usize) -> Range<usize> {
        let (start, last) =
            (self.reach.map_or(0, |reach| position.saturating_sub(reach)), position.min(self.span.last));
        start.max(self.span.first).min(last)..last + 1
    }

    /// A page holds head after head, each with its keys and then its values.
    #[inline]
    pub fn head_len(&self) -> usize {
        (self.depth + self.value_depth.next_multiple_of(PAGE_TOKENS)) * PAGE_TOKENS
    }

    /// Where an element of a key is within its head. Keys are `[depth, slots]`, so a vector holds one of each slot.
    #[inline]
    pub fn key_at(&self, slot: usize, element: usize) -> usize {
        element * PAGE_TOKENS + slot
    }

    /// Values are in square strips of `[slots, elements]`, the last of them padded.
    #[inline]
    pub fn value_at(&self, slot: usize, element: usize) -> usize {
        (self.depth + element / PAGE_TOKENS * PAGE_TOKENS + slot) * PAGE_TOKENS + element % PAGE_TOKENS
    }

    /// Checks every index of a step, and only then lends `work` its chunks and the cache.
    pub fn with_cache(
        &self,
        operands: &Inputs<'_>,
        mut work: impl FnMut(&[Chunk<'_>], Pages<'_>) -> Result<()>,
    ) -> Result<()> {
        let chunks =
            Chunk::all(operands.get(Self::POSITIONS)?, operands.get(Self::SEQUENCES)?, operands.get(Self::PAGES)?)?;
        let (count, mut written, mut pace) = (operands.blocks.resident_pages()?, Vec::new(), Pace::new(operands));
        for chunk in &chunks {
            pace.spend(chunk.pages_from(self.seen(chunk.first_position).start, count)?.len())?;
            if operands.optional(1).is_some() {
                let pages = chunk.pages_from(chunk.first_position, count)?;
                pages.iter().for_each(|&page| heap::push(&mut written, page as usize));
            }
        }
        operands.blocks.with_resident(self.resident, &written, &mut |pages| {
            ensure!(pages.len == self.resident_value().page_bytes(), "the cache was made for another plan");
            work(&chunks, pages)
        })
    }

    /// Puts one head of a token's K and V into a slot of that head's part of a page.
    #[inline]
    pub fn store<E: Cached>(&self, [k, v]: [&[f32]; 2], token: usize, key_head: usize, slot: usize, head: &mut [E]) {
        let row = token * self.key_heads + key_head;
        for (strip, keys) in k[row * self.depth..][..self.depth].chunks(PAGE_TOKENS).enumerate() {
            let rounded = &mut [E::default(); PAGE_TOKENS][..keys.len()];
            E::copy_rounded(keys, rounded);
            for (element, &mut key) in (strip * PAGE_TOKENS..).zip(rounded) {
                head[self.key_at(slot, element)] = key;
            }
        }
        for (strip, values) in v[row * self.value_depth..][..self.value_depth].chunks(PAGE_TOKENS).enumerate() {
            E::copy_rounded(values, &mut head[self.value_at(slot, strip * PAGE_TOKENS)..][..values.len()]);
        }
    }

    /// One head of one token's result, summed in FP64.
    pub fn attend<E: Cached>(
        &self,
        pages: &Pages<'_>,
        chunk: &Chunk<'_>,
        [token, head]: [usize; 2],
        q: &[f32],
        out: &mut [f32],
    ) {
        let query = &q[(token * self.heads + head) * self.depth..][..self.depth];
        let start = head / (self.heads / self.key_heads) * self.head_len();
        let slot_of = |position: usize| (&pages.page::<E>(chunk.page(position))[start..], position % PAGE_TOKENS);
        let logit = |position: usize| {
            let (head, slot) = slot_of(position);
            let terms =
                query.iter().enumerate().map(|(element, factor)| factor * head[self.key_at(slot, element)].into());
            terms.sum::<f32>() * self.scale
        };
        let seen = self.seen(chunk.position(token));
        let most = seen.clone().map(logit).fold(f32::NEG_INFINITY, f32::max);
        let (mut sums, mut total) = (heap::filled(0.0, self.value_depth), 0.0);
        for position in seen {
            let (weight, (head, slot)) = (f64::from((logit(position) - most).exp()), slot_of(position));
            total += weight;
            for (element, sum) in sums.iter_mut().enumerate() {
                *sum += weight * f64::from(head[self.value_at(slot, element)].into());
            }
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = (sum / total) as f32);
    }

    fn eval_on<E: Cached>(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let [q, k, v] = [0, 1, 2].map(|index| operands.optional_numbers::<f32>(index));
        let mut pace = Pace::new(operands);
        results[0].compute(|out: &mut [f32]| {
            self.with_cache(operands, |chunks, mut pages| {
                let tokens = || chunks.iter().flat_map(|chunk| chunk.tokens.clone().map(move |token| (chunk, token)));
                for (chunk, token) in tokens() {
                    let (Some(k), Some(v)) = (&k, &v) else { break };
                    let position = chunk.position(token);
                    pace.spend(pages.len / size_of::<E>() / PAGE_TOKENS)?;
                    for (key_head, head) in
                        pages.page_mut::<E>(chunk.page(position)).chunks_mut(self.head_len()).enumerate()
                    {
                        self.store([k, v], token, key_head, position % PAGE_TOKENS, head);
                    }
                }
                let Some(q) = &q else {
                    out.fill(0.0);
                    return Ok(());
                };
                for ((chunk, token), out) in tokens().zip(out.chunks_mut(self.heads * self.value_depth)) {
                    for (head, out) in out.chunks_mut(self.value_depth).enumerate() {
                        pace.spend(self.seen(chunk.position(token)).len() * (2 * self.depth + self.value_depth))?;
                        self.attend::<E>(&pages, chunk, [token, head], q, out);
                    }
                }
                Ok(())
            })
        })
    }
}

fn bad_index(message: String) -> Error {
    Error::new(ErrorKind::InvalidRequest, message)
}

fn index_below(index: i64, count: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&index| index < count)
}

impl Operator for PagedAttention {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let (attends, stores) =
            (operands.optional(0).is_some(), (1..3).any(|index| operands.optional(index).is_some()));
        let dtype = operands.expect(usize::from(!attends), TAKEN, takes)?;
        for index in if stores { 1 } else { Self::POSITIONS }..=Self::PAGES {
            operands.exactly(index, if index < Self::POSITIONS { dtype } else { DType::I64 })?;
        }
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (positions, sequences) = (operands.shape(Self::POSITIONS)?, operands.shape(Self::SEQUENCES)?);
        ensure!(
            matches!((positions, sequences), ([a], [b]) if !a.differs(b)),
            "positions and sequences have shapes {} and {}, but must be lists of one length",
            show_shape(positions),
            show_shape(sequences)
        );
        let (tokens, tables) = (&positions[0], operands.shape(Self::PAGES)?);
        ensure!(tables.len() == 2, "the pages have shape {}, but must have 2 axes", show_shape(tables));
        let widths = [self.heads * self.depth, self.key_heads * self.depth, self.key_heads * self.value_depth];
        for (index, width) in widths.into_iter().enumerate().filter(|&(index, _)| operands.has(index)) {
            let shape = operands.shape(index)?;
            let fits =
                |(last, rows): (&Dim, &[Dim])| !last.differs(&width.into()) && !Dim::product(rows).differs(tokens);
            ensure!(
                shape.split_last().is_some_and(fits),
                "input {index} has shape {}, but must hold {tokens} tokens of {width} elements",
                show_shape(shape)
            );
        }
        let Some(q) = operands.optional(0) else { return Ok(vec![vec![1usize.into()]]) };
        let mut shape = q.shape.to_vec();
        shape.pop();
        shape.push((self.heads * self.value_depth).into());
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        if self.has_half_cache {
            self.eval_on::<f16>(operands, results)
        } else {
            self.eval_on::<f32>(operands, results)
        }
    }

    fn role(&self) -> Role {
        Role::Stateful
    }

    /// Lengths are data, so this counts for each token all the keys that a row of the page table has room for.
    fn operations(&self, operands: &Inputs<'_>, _: &[usize]) -> u64 {
        let room = operations::shape(operands, Self::PAGES)[1].saturating_mul(PAGE_TOKENS);
        let keys = operands.optional(0).map_or(0, |_| self.seen(room.saturating_sub(1)).len());
        let tokens = operations::shape(operands, Self::POSITIONS);
        operations::multiply_adds(tokens, &[self.heads, keys, self.depth + self.value_depth])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, check, counting, ints, list};

    const SHARED: PagedAttention = PagedAttention {
        resident: 3,
        heads: 4,
        key_heads: 2,
        depth: 3,
        value_depth: 17,
        scale: 0.5,
        reach: Some(7),
        span: Span { first: 1, last: 9 },
        has_half_cache: true,
    };

    #[test]
    fn the_struct_survives_its_attributes() {
        for attention in [SHARED, PagedAttention { reach: None, span: Span::ALL, has_half_cache: false, ..SHARED }] {
            assert_eq!(PagedAttention::of(&attention.op()), Some(attention));
        }
    }

    #[test]
    fn operands_must_agree_on_the_tokens_and_the_heads() {
        let step = |attention: PagedAttention, keys: &[usize], sequences: &[i64], pages: &[usize]| {
            let [q, k, v] = [&[1, 2, 12], keys, &[2, 34]].map(counting);
            case(attention.op(), [q, k, v, list(&[0, 1]), list(sequences), ints(pages, &[0])])
        };
        check([
            step(SHARED, &[2, 6], &[0, 0], &[1, 1]).fails("no cache"),
            step(SHARED, &[3, 6], &[0, 0], &[1, 1]).fails("must hold 2 tokens of 6 elements"),
            step(SHARED, &[2, 7], &[0, 0], &[1, 1]).fails("must hold 2 tokens of 6 elements"),
            step(SHARED, &[2, 6], &[0], &[1, 1]).fails("lists of one length"),
            step(SHARED, &[2, 6], &[0, 0], &[1]).fails("must have 2 axes"),
            step(PagedAttention { key_heads: 3, ..SHARED }, &[2, 6], &[0, 0], &[1, 1]).fails("cannot share"),
            step(PagedAttention { depth: 1 << 30, ..SHARED }, &[2, 6], &[0, 0], &[1, 1]).fails("heads have over"),
            step(PagedAttention { span: Span { first: 2, last: 1 }, ..SHARED }, &[2, 6], &[0, 0], &[1, 1])
                .fails("no keys"),
        ]);
    }
}
