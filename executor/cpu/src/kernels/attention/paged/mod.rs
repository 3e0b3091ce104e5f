//! Attention over a cache in pages, for prompts and for decoding alike.
//!
//! Keys are cut into blocks at fixed positions. A query's result for one block depends on nothing but that query and
//! the keys that it sees there, and its blocks are joined in order. So neither the other queries, nor the pages, nor
//! which thread took a block, changes a bit.

mod block;
mod tile;

use std::marker::PhantomData;
use std::ops::Range;

use half::f16;
use millrace_ir::step::PAGE_TOKENS;
use millrace_ir::{DataMut, Result, heap};
use millrace_ops::fused::{Chunk, PagedAttention};
use millrace_ops::{Inputs, Output, Pages};
use millrace_runtime::Kernel;

use self::block::{BLOCK_KEYS, Partial};
use self::tile::Lane;
use super::blocked::EXP_WORK;
use crate::memory::{SharedOut, admit_scratch, with_scratch};
use crate::simd::{MAX_LANES, vectorized};
use crate::{Cpu, interrupt};

/// So many queries share each reading of a block, which hides the wait for memory.
const PANEL_QUERIES: usize = 48;
/// Up to this many, a panel is bound by memory, and its partial results are small beside the blocks that they stand for.
const FEW_QUERIES: usize = MAX_LANES;
/// What storing one element costs, in multiply-adds. Each of a key's goes to a cache line of its own.
const STORE_WORK: usize = 64;

pub struct Paged(pub Cpu, pub PagedAttention);

/// Neighbouring queries of one chunk that read the same head of keys. They go token by token, and then head by head.
struct Panel<'a> {
    chunk: &'a Chunk<'a>,
    key_head: usize,
    queries: Range<usize>,
}

/// A launch, once its keys and values are stored.
struct Reader<'a, E> {
    cpu: &'a Cpu,
    settings: &'a PagedAttention,
    /// How many heads of queries share one of keys.
    group: usize,
    q: &'a [f32],
    pages: &'a Pages<'a>,
    cached: PhantomData<E>,
    out: SharedOut<'a>,
}

impl Kernel for Paged {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        match self.1.has_half_cache {
            true => self.launch_on::<f16>(operands, results),
            false => self.launch_on::<f32>(operands, results),
        }
    }
}

impl Paged {
    fn launch_on<E: Lane>(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let Self(cpu, settings) = self;
        let [q, k, v] = [0, 1, 2].map(|index| operands.optional(index).map(|it| it.data::<f32>()));
        let group = settings.heads / settings.key_heads;
        admit_scratch(&mut results[0], 2 * PANEL_QUERIES * Partial::len(settings), cpu.threads())?;
        if q.is_none() {
            results[0].data()?.fill(0f32);
        }
        let out = SharedOut::new(results[0].data()?);
        settings.with_cache(operands, |chunks, mut pages| {
            if let (Some(k), Some(v)) = (k, v) {
                self.store::<E>([k, v], chunks, &mut pages);
            }
            if let Some(q) = q.filter(|_| !interrupt::has_stopped()) {
                Reader::<E> { cpu, settings, group, q, pages: &pages, cached: PhantomData, out }.attend(chunks);
            }
            Ok(())
        })
    }

    /// Each head of each page has one task, so no page table can make two tasks write the same place.
    fn store<E: Lane>(&self, [k, v]: [&[f32]; 2], chunks: &[Chunk<'_>], pages: &mut Pages<'_>) {
        let (Self(cpu, settings), stride) = (self, pages.stride / size_of::<E>());
        let (elements, len) = (SharedOut::new(E::write(DataMut::Bytes(pages.bytes))), settings.head_len());
        let tasks = cpu.pool.threads_for((k.len() + v.len()).saturating_mul(STORE_WORK));
        cpu.pool.run(tasks, &|task| {
            for (chunk, token) in chunks.iter().flat_map(|it| it.tokens.clone().map(move |token| (it, token))) {
                if interrupt::stops_after(settings.key_heads * len / PAGE_TOKENS * STORE_WORK / tasks) {
                    return;
                }
                let position = chunk.position(token);
                let page = chunk.page(position);
                for key_head in ((task + page) % tasks..settings.key_heads).step_by(tasks) {
                    let start = page * stride + key_head * len;
                    // SAFETY: for any page, the tasks start at different heads, and step over each other's.
                    let head = unsafe { elements.range(start..start + len) };
                    settings.store([k, v], token, key_head, position % PAGE_TOKENS, head);
                }
            }
        });
    }
}

impl<E: Lane> Reader<'_, E> {
    fn attend(&self, chunks: &[Chunk<'_>]) {
        let mut panels = Vec::new();
        for (chunk, key_head) in chunks.iter().flat_map(|it| (0..self.settings.key_heads).map(move |head| (it, head))) {
            let end = chunk.tokens.end * self.group;
            for first in (chunk.tokens.start * self.group..end).step_by(PANEL_QUERIES) {
                heap::push(&mut panels, Panel { chunk, key_head, queries: first..end.min(first + PANEL_QUERIES) });
            }
        }
        let work = |panel| self.work(panel, self.seen_by_any(panel).len());
        let threads = self.cpu.pool.threads_for(panels.iter().map(work).fold(0, usize::saturating_add));
        if threads > 1 && panels.len() < 4 * threads && panels.iter().all(|it| it.queries.len() <= FEW_QUERIES) {
            return self.attend_by_blocks(&panels);
        }
        let task = |index: usize| self.attend_whole(&panels[index], panels.get(index + 1));
        if threads == 1 {
            (0..panels.len()).take_while(|_| !interrupt::has_stopped()).for_each(task);
        } else {
            self.cpu.pool.run(panels.len(), &task);
        }
    }

    /// Takes a panel through all its blocks. Meanwhile it fetches the first keys of the `next`.
    fn attend_whole(&self, panel: &Panel<'_>, next: Option<&Panel<'_>>) {
        let (blocks, len) = (self.blocks(panel), self.partials_len(panel));
        with_scratch(2 * len, |scratch| {
            let (joined, partials) = scratch.split_at_mut(len);
            for block in blocks.clone() {
                if interrupt::stops_after(self.work(panel, BLOCK_KEYS)) {
                    return;
                }
                let ahead = match block + 1 < blocks.end {
                    true => Some((panel, block + 1)),
                    false => next.map(|next| (next, self.blocks(next).start)),
                };
                self.weigh_block(panel, block, ahead, partials);
                self.join(panel, block, partials, joined);
            }
            // SAFETY: each panel has one task.
            unsafe { self.finish(panel, joined) };
        });
    }

    /// For too few panels to keep the threads busy: shares out their blocks, and joins those afterwards.
    fn attend_by_blocks(&self, panels: &[Panel<'_>]) {
        let (mut tasks, mut len) = (Vec::new(), 0);
        for (panel, block) in panels.iter().flat_map(|it| self.blocks(it).map(move |block| (it, block))) {
            heap::push(&mut tasks, (panel, block, len..len + self.partials_len(panel)));
            len += self.partials_len(panel);
        }
        let joined_len = FEW_QUERIES * Partial::len(self.settings);
        heap::reserve_for::<f32>(joined_len + len);
        with_scratch(joined_len + len, |scratch| {
            let (joined, partials) = scratch.split_at_mut(joined_len);
            let shared = SharedOut::new(partials);
            self.cpu.pool.run(tasks.len(), &|task| {
                let (panel, block, place) = tasks[task].clone();
                if !interrupt::stops_after(self.work(panel, BLOCK_KEYS)) {
                    let ahead = tasks.get(task + 1).map(|&(panel, block, _)| (panel, block));
                    // SAFETY: each task has a place of its own.
                    self.weigh_block(panel, block, ahead, unsafe { shared.range(place) });
                }
            });
            for (panel, block, place) in tasks.into_iter().take_while(|_| !interrupt::has_stopped()) {
                self.join(panel, block, &partials[place], joined);
                if block + 1 == self.blocks(panel).end {
                    // SAFETY: the tasks have ended.
                    unsafe { self.finish(panel, joined) };
                }
            }
        });
    }

    /// Writes a panel's results.
    ///
    /// # Safety
    /// They must be the caller's alone.
    unsafe fn finish(&self, panel: &Panel<'_>, joined: &[f32]) {
        let (settings, width) = (self.settings, self.settings.value_depth);
        for (query, joined) in panel.queries.clone().zip(joined.chunks_exact(Partial::len(settings))) {
            let ([token, head], Partial { sums, total, .. }) = (self.split(panel, query), Partial::read(joined));
            let start = (token * settings.heads + head) * width;
            // SAFETY: the caller's duty.
            let out = unsafe { self.out.range(start..start + width) };
            // The greatest weight is 1, so the total is 0 only if every logit is −∞.
            if total.is_nan() || total == 0.0 {
                out.fill(f32::NAN);
                continue;
            }
            let (share, mut overflowed) = (1.0 / total, false);
            vectorized!(self.cpu.isa, _simd => for (out, sum) in out.iter_mut().zip(sums) {
                *out = sum * share;
                overflowed |= !sum.is_finite();
            });
            // A sum can overflow before it is divided by the total, but not in FP64.
            if overflowed && !interrupt::stops_after(self.work(panel, self.seen(panel, query).len())) {
                settings.attend::<E>(self.pages, panel.chunk, [token, head], self.q, out);
            }
        }
    }

    /// A query's token and head.
    #[inline(always)]
    fn split(&self, panel: &Panel<'_>, query: usize) -> [usize; 2] {
        [query / self.group, panel.key_head * self.group + query % self.group]
    }

    /// The positions that a query sees. Neither end falls as the query rises.
    #[inline(always)]
    fn seen(&self, panel: &Panel<'_>, query: usize) -> Range<usize> {
        self.settings.seen(panel.chunk.position(query / self.group))
    }

    fn seen_by_any(&self, panel: &Panel<'_>) -> Range<usize> {
        self.seen(panel, panel.queries.start).start..self.seen(panel, panel.queries.end - 1).end
    }

    fn blocks(&self, panel: &Panel<'_>) -> Range<usize> {
        let seen = self.seen_by_any(panel);
        seen.start / BLOCK_KEYS..seen.end.div_ceil(BLOCK_KEYS)
    }

    fn partials_len(&self, panel: &Panel<'_>) -> usize {
        panel.queries.len() * Partial::len(self.settings)
    }

    /// In multiply-adds.
    fn work(&self, panel: &Panel<'_>, keys: usize) -> usize {
        let each = self.settings.depth + self.settings.value_depth + EXP_WORK;
        (panel.queries.len().max(FEW_QUERIES) * each).saturating_mul(keys)
    }
}
