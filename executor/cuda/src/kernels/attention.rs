//! Fused attention, with one launch for calls of mixed lengths.

use millrace_ir::{Error, Result};
use millrace_ops::fused::Attention;

use super::Node;
use super::launch::{WARP, arguments, type_name};
use crate::command::Argument;
use crate::lowered::Stream;
use crate::source::THREADS;
use crate::{Call, DeviceTensor, Lowered, Source};

/// Their table fits the 4 KiB that a kernel's arguments may have.
const CALLS_OF_LAUNCH: usize = 1;
const WORDS_OF_CALL: usize = 10;

/// The deepest heads whose tiles fit in static shared memory.
const MAX_DEPTH: usize = 128;

struct Attender {
    source: Source,
    /// For Q, K, V, the mask and the result: where batch, heads, rows and columns stand among its axes.
    places: [[usize; 4]; 5],
    queries_of_tile: usize,
    scale: f32,
    reach: [i64; 2],
}

pub fn lower(node: &Node<'_>, attention: Attention) -> Option<Lowered> {
    let [q, k, v] = attention.perms;
    let places = [q, k, v, Attention::UNMOVED, attention.out_places()];
    let is_bounded = !attention.window.is_open() || node.operand(Attention::LENGTHS).is_some();
    let depth_of = |index: usize| node.size(index, places[index][3]).filter(|depth| (1..=MAX_DEPTH).contains(depth));
    let (depth, value_depth) = (depth_of(0).or(depth_of(1))?, depth_of(2)?);
    let width = depth.max(value_depth).next_multiple_of(WARP);
    let queries_of_tile = if width <= 64 { 64 } else { 32 };
    let [q, k, v, _, result] = places.map(|places| places.map(|place| place.to_string()).join(", "));
    let blanks = [
        ("T", type_name(node.result).to_owned()),
        ("depth", depth.to_string()),
        ("value_depth", value_depth.to_string()),
        ("width", width.to_string()),
        ("queries", queries_of_tile.to_string()),
        ("calls", CALLS_OF_LAUNCH.to_string()),
        ("bounded", is_bounded.to_string()),
        ("nan_to_zero", attention.nan_to_zero.to_string()),
        ("masked_to_zero", attention.masked_to_zero.to_string()),
        ("q_places", q),
        ("k_places", k),
        ("v_places", v),
        ("out_places", result),
    ];
    let blanks = blanks.each_ref().map(|(key, text)| (*key, text.as_str()));
    // The widest tiles need more than half of a multiprocessor's registers.
    let blocks = if width < MAX_DEPTH { 2 } else { 1 };
    let source = Source::with_bounds("attention", include_str!("cu/attention.cu"), &blanks, THREADS, blocks);
    let (scale, reach) = (attention.scale, attention.window.reach());
    let attender = Attender { source: source.clone(), places, queries_of_tile, scale, reach };
    Some(Lowered::new(vec![source], move |call, stream| {
        if call.tensor(1)?.len() == 0 {
            stream.zero(&call.results[0]);
            return Ok(());
        }
        attender.launch(&[call], stream)
    }))
}

/// Q, K, V, the mask, the result, the offsets and the lengths.
fn tensors<'c>(call: &'c Call<'_>) -> [Option<&'c DeviceTensor>; 7] {
    let [q, k, v, mask, offsets, lengths] =
        [0, 1, 2, Attention::MASK, Attention::OFFSETS, Attention::LENGTHS].map(|index| call.optional(index));
    [q, k, v, mask, call.results.first(), offsets, lengths]
}

impl Attender {
    fn launch(&self, calls: &[&Call<'_>], stream: &mut Stream) -> Result<()> {
        let bases = tensors(calls[0]).map(|tensor| tensor.map_or(0, |tensor| tensor.address));
        let (mut table, mut tiles) = (Vec::new(), 0);
        for call in calls {
            let mut sizes = [[1; 4]; 7];
            for (index, tensor) in tensors(call).into_iter().enumerate() {
                let Some(DeviceTensor { dtype, shape, address }) = tensor else {
                    table.push(0);
                    continue;
                };
                table.push(address.wrapping_sub(bases[index]) as i64 / dtype.size() as i64);
                let size = |place: usize| (place + shape.len()).checked_sub(4).map_or(1, |at| shape[at]);
                sizes[index] = self.places.get(index).map_or([size(3), 1, 1, 1], |places| places.map(size));
            }
            let ([batch, heads, queries, _], keys) = (sizes[4], sizes[1][2]);
            if u32::try_from(batch | heads | queries | keys).is_err() {
                return Err(Error::too_large("an axis of attention has 2^32 elements or more"));
            }
            let broadcasts = sizes.iter().flatten().rev().fold(0, |bits, &size| bits << 1 | usize::from(size == 1));
            let key_heads = sizes[1][1].max(sizes[2][1]);
            table.extend(
                [batch | heads << 32, queries | keys << 32, broadcasts | key_heads << 32].map(|word| word as i64),
            );
            tiles += batch * heads * queries.div_ceil(self.queries_of_tile);
        }
        table.resize(CALLS_OF_LAUNCH * WORDS_OF_CALL, 0);
        let [before, after] = self.reach;
        let arguments =
            bases.map(Argument::Pointer).into_iter().chain(arguments![table, tiles, self.scale, before, after]);
        stream.launch_blocks(&self.source, tiles, arguments.collect());
        Ok(())
    }
}
