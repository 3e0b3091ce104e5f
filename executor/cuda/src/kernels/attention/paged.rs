//! Attention over the pages of a cache: one launch stores a step's keys and values, and one attends. A node without
//! K and V, or without Q, has only one of them.
//!
//! Lengths reach the kernels only through [`crate::paging`], so every step of a layer launches the same two.

use millrace_ir::step::PAGE_TOKENS;
use millrace_ir::{DType, Error, Result};
use millrace_ops::fused::{PagedAttention, Slices};

use super::{Masking, PIECE_BYTES, Tiling, borrowed};
use crate::command::Address;
use crate::kernels::Node;
use crate::kernels::launch::arguments;
use crate::lowered::Stream;
use crate::paging::table_columns;
use crate::{Call, Lowered, Source};

/// Of an H100. Decoding is split into enough blocks to fill them.
const MULTIPROCESSORS: usize = 132;

pub fn lower(node: &Node<'_>, attention: PagedAttention, slices: Slices) -> Option<Lowered> {
    if !slices.ranges.is_empty() && (0..3).any(|index| node.rank(index) != Some(slices.axis + 1)) {
        return None;
    }
    let tiling = Tiling::new(node.result, attention.depth, attention.value_depth)?;
    let group = attention.heads / attention.key_heads;
    let heads = vec![("key_heads", attention.key_heads.to_string()), ("group", group.to_string())];
    let step = include_str!("../cu/paged_step.cu");
    let store = [step, include_str!("../cu/paged_store.cu")].concat();
    let store = Source::new("paged_store", &store, &borrowed(&[heads.clone(), tiling.blanks()].concat()));
    let attend = tiling.source("paged", &[step, include_str!("../cu/paged.cu")].concat(), Masking::default(), heads);
    let (store, attend) = (node.operands[1].map(|_| store), node.operands[0].map(|_| attend));
    let sources = store.iter().chain(&attend).cloned().collect();
    let layer = Layer { store, attend, attention, slices, tiling };
    Some(Lowered::new(sources, move |call, stream| layer.launch(call, stream)))
}

struct Layer {
    store: Option<Source>,
    attend: Option<Source>,
    attention: PagedAttention,
    slices: Slices,
    tiling: Tiling,
}

impl Layer {
    /// Where the first token's heads start in Q, K or V, and the elements from one token to the next.
    fn rows(&self, call: &Call<'_>, index: usize) -> Result<(Address, usize)> {
        let tensor = call.tensor(index)?;
        let axis = tensor.shape.len() - 1;
        Ok((tensor.at(self.slices.range(index, axis).map_or(0, |range| range.start)), tensor.shape[axis]))
    }

    fn launch(&self, call: &Call<'_>, stream: &mut Stream) -> Result<()> {
        let PagedAttention { resident, heads, key_heads, depth, value_depth, scale, reach, span, .. } = self.attention;
        let (Some(description), Some(tables)) = (call.cache, call.host(PagedAttention::PAGES)?) else {
            return Err(Error::internal("paged attention has no cache"));
        };
        let ([sequences, columns], result) = ([tables.shape[0], tables.shape[1]], &call.results[0]);
        let (tokens, room) = (
            call.host(PagedAttention::POSITIONS)?.map_or(0, |positions| positions.len()),
            columns.saturating_mul(PAGE_TOKENS),
        );
        // The kernels count rows, pages and positions in 32 bits.
        if [tokens.saturating_mul(heads.max(columns)), room].iter().any(|&count| count >= 1 << 30) {
            return Err(Error::too_large("a step has too many tokens for the length of its sequences"));
        }
        let step = [description as usize, resident, sequences, table_columns(columns), tokens]
            .map(|size| size as i64)
            .to_vec();

        let Tiling { rows, resident_blocks, dtype, .. } = self.tiling;
        let parts = (MULTIPROCESSORS * resident_blocks / key_heads).clamp(1, MULTIPROCESSORS);
        let partials = stream.scratch(DType::F32, vec![parts, heads, value_depth.next_multiple_of(4) + 4])?;
        let counters = stream.scratch(DType::U32, vec![parts, heads])?;
        if let Some(store) = &self.store {
            let ((k, k_row), (v, v_row)) = (self.rows(call, 1)?, self.rows(call, 2)?);
            let quads = tokens * key_heads * (depth.div_ceil(4) + value_depth.div_ceil(4));
            let arguments = arguments![k, v, k_row, v_row, step.clone(), &counters, counters.len()];
            stream.launch(store, quads.max(counters.len()), arguments);
        } else {
            stream.zero(&counters);
        }
        let Some(attend) = &self.attend else {
            stream.zero(result);
            return Ok(());
        };

        let (q, q_row) = self.rows(call, 0)?;
        let lengths = [q_row, depth, value_depth].map(|len| (len * dtype.size()) as Address);
        let is_aligned = lengths.iter().chain(&[q, result.address]).all(|it| it.is_multiple_of(PIECE_BYTES as Address));
        let (group, chunks) = (heads / key_heads, sequences.min(tokens));
        // A short context gets blocks for all the parts too, since its graph will serve long ones.
        let items = tokens * group / rows + chunks + group.div_ceil(rows) * parts;
        let addresses = [q, result.address, partials.address, counters.address].map(|address| address as i64);
        let [reach, first, last] =
            [reach.unwrap_or(usize::MAX), span.first, span.last].map(|it| it.min(i32::MAX as usize));
        let settings = [q_row, parts, reach, first, last, is_aligned.into()].map(|setting| setting as i64);
        stream.launch_blocks(attend, items * key_heads, arguments![[&step[..], &addresses, &settings].concat(), scale]);
        Ok(())
    }
}
