//! Attention over whole tensors.

use millrace_ir::{Error, Result};
use millrace_ops::fused::{Attention, Slices};

use super::{Masking, PIECE_BYTES, Tiling};
use crate::command::Address;
use crate::kernels::Node;
use crate::kernels::launch::arguments;
use crate::lowered::Stream;
use crate::{Call, DeviceTensor, Lowered, Source};

pub fn lower(node: &Node<'_>, attention: Attention, slices: Slices) -> Option<Lowered> {
    let depth_of = |index: usize| {
        let axis = attention.perms[index][3];
        slices.range(index, axis).map(|range| range.len()).or(node.size(index, axis))
    };
    let tiling = Tiling::new(node.result, depth_of(0).or(depth_of(1))?, depth_of(2)?)?;
    let has_one_row = |rank: usize| rank < 2 || node.size(Attention::MASK, rank - 2) == Some(1);
    let masking = Masking {
        mask: node.dtype(Attention::MASK).map(|dtype| (dtype, node.rank(Attention::MASK).is_some_and(has_one_row))),
        nan_to_zero: attention.nan_to_zero,
        masked_to_zero: attention.masked_to_zero,
    };
    let source = tiling.source("attention", include_str!("../cu/attention.cu"), masking, Vec::new());
    let attender = Attender { source: source.clone(), attention, slices, rows: tiling.rows };
    Some(Lowered::new(vec![source], move |call, stream| attender.launch(call, stream)))
}

struct Attender {
    source: Source,
    attention: Attention,
    slices: Slices,
    rows: usize,
}

/// A tensor as `[batch, heads, rows, columns]`.
#[derive(Default)]
struct Heads {
    address: Address,
    sizes: [usize; 4],
    /// 0 along an axis that broadcasts.
    strides: [usize; 4],
}

impl Attender {
    /// `places` say where those four axes stand among the tensor's own. `index` is its place among the operands.
    fn heads(&self, tensor: &DeviceTensor, index: Option<usize>, places: [usize; 4]) -> Heads {
        let mut heads = Heads { address: tensor.address, sizes: [1; 4], strides: [0; 4] };
        for (at, place) in places.into_iter().enumerate() {
            let Some(axis) = (place + tensor.shape.len()).checked_sub(4) else { continue };
            let range = index.and_then(|index| self.slices.range(index, axis)).unwrap_or(0..tensor.shape[axis]);
            let stride: usize = tensor.shape[axis + 1..].iter().product();
            heads.address += (range.start * stride * tensor.dtype.size()) as Address;
            (heads.sizes[at], heads.strides[at]) = (range.len(), if range.len() == 1 { 0 } else { stride });
        }
        heads
    }

    fn launch(&self, call: &Call<'_>, stream: &mut Stream) -> Result<()> {
        let operand = |index| Ok(self.heads(call.tensor(index)?, Some(index), self.attention.perms[index]));
        let [q, k, v]: [Result<_>; 3] = [0, 1, 2].map(operand);
        let (q, k, v, result) = (q?, k?, v?, self.heads(&call.results[0], None, self.attention.out_places()));
        let ([batch, heads, queries, _], keys) = (result.sizes, k.sizes[2]);
        if keys == 0 {
            stream.zero(&call.results[0]);
            return Ok(());
        }
        let mask = call.optional(Attention::MASK).map(|mask| self.heads(mask, None, Attention::UNMOVED));
        let (mask, lists) =
            (mask.unwrap_or_default(), [Attention::OFFSETS, Attention::LENGTHS].map(|it| call.optional(it)));
        let [offset_step, length_step] = lists.map(|list| usize::from(list.is_some_and(|list| list.len() > 1)));
        let piece = PIECE_BYTES / call.results[0].dtype.size();
        let is_aligned =
            [&q, &k, &v, &result].iter().all(|Heads { address, strides: [outer @ .., column], .. }| {
                address.is_multiple_of(PIECE_BYTES as Address)
                    && *column == 1
                    && outer.iter().all(|it| it.is_multiple_of(piece))
            });
        let heads_of_key = heads / k.sizes[1].max(v.sizes[1]);
        let mut fields = vec![heads, heads_of_key, queries, keys, offset_step, length_step, is_aligned.into(), 0];
        fields.extend([&q, &k, &v, &mask, &result].iter().flat_map(|heads| heads.strides));
        if fields.iter().any(|&field| i32::try_from(field).is_err()) {
            return Err(Error::too_large("an axis of attention, or one step along it, has 2^31 elements or more"));
        }
        let (tiles, [before, after]) = (batch * heads * queries.div_ceil(self.rows), self.attention.window.reach());
        let addresses = [q, k, v, mask, result].map(|heads| heads.address).into_iter();
        let addresses = addresses.chain(lists.map(|list| list.map_or(0, |list| list.address)));
        let mut words = Vec::from_iter(addresses.map(|address| address as i64).chain([tiles as i64, before, after]));
        words.extend(fields.chunks(2).map(|pair| (pair[0] | pair[1] << 32) as i64));
        stream.launch_blocks(&self.source, tiles, arguments![words, self.attention.scale]);
        Ok(())
    }
}
