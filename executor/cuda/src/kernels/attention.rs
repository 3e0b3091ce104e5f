//! Fused attention, with one launch for calls of mixed lengths.

use millrace_ir::{Error, Result};
use millrace_ops::Attributes;
use millrace_ops::fused::Attention;

use super::Node;
use super::launch::{WARP, arguments, type_name};
use crate::command::Argument;
use crate::lowered::Stream;
use crate::{Call, DeviceTensor, Lowered, Source};

/// Their table fits the 4 KiB that a kernel's arguments may have.
const CALLS_OF_LAUNCH: usize = 60;
const WORDS_OF_CALL: usize = 8;

/// The deepest heads whose tiles fit in static shared memory.
const MAX_DEPTH: usize = 128;

struct Attender {
    source: Source,
    /// For Q, K, V, the mask and the result: where batch, heads, rows and columns stand among its axes.
    places: [[usize; 4]; 5],
    queries_of_tile: usize,
    scale: f32,
}

fn permutation(axes: &[i64]) -> Option<[usize; 4]> {
    let axes = <[i64; 4]>::try_from(axes).ok().filter(|axes| (0..4).all(|axis| axes.contains(&axis)))?;
    Some(axes.map(|axis| axis as usize))
}

pub fn lower(node: &Node<'_>) -> Option<Lowered> {
    let attention = Attention::new(&mut Attributes::new(&node.op, 1)).ok()?;
    let [q, k, v] = attention.perms.each_ref().map(|perm| permutation(perm));
    let mut result = [0; 4];
    permutation(&attention.out_perm)?.into_iter().enumerate().for_each(|(place, axis)| result[axis] = place);
    let places = [q?, k?, v?, [0, 1, 2, 3], result];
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
        // How many share a multiprocessor. The widest tiles need more than half of its registers.
        ("blocks", if width < MAX_DEPTH { "2" } else { "1" }.to_owned()),
        ("calls", CALLS_OF_LAUNCH.to_string()),
        ("nan_to_zero", attention.nan_to_zero.to_string()),
        ("masked_to_zero", attention.masked_to_zero.to_string()),
        ("q_places", q),
        ("k_places", k),
        ("v_places", v),
        ("out_places", result),
    ];
    let blanks = blanks.each_ref().map(|(key, text)| (*key, text.as_str()));
    let source = Source::new("attention", include_str!("cu/attention.cu"), &blanks);
    let attender = Attender { source: source.clone(), places, queries_of_tile, scale: attention.scale };
    Some(Lowered::batched(vec![source], move |calls, stream| {
        let (keyless, calls): (Vec<_>, Vec<_>) =
            calls.iter().partition(|call| call.optional(1).is_some_and(|keys| keys.len() == 0));
        keyless.into_iter().for_each(|call: &Call<'_>| stream.zero(&call.results[0]));
        calls.chunks(CALLS_OF_LAUNCH).try_for_each(|calls| attender.launch(calls, stream))
    }))
}

fn tensors<'c>(call: &'c Call<'_>) -> [Option<&'c DeviceTensor>; 5] {
    [call.optional(0), call.optional(1), call.optional(2), call.optional(3), call.results.first()]
}

impl Attender {
    fn launch(&self, calls: &[&Call<'_>], stream: &mut Stream) -> Result<()> {
        let bases = tensors(calls[0]).map(|tensor| tensor.map_or(0, |tensor| tensor.address));
        let (mut table, mut tiles) = (Vec::new(), 0);
        for call in calls {
            let mut sizes = [[1; 4]; 5];
            for (index, tensor) in tensors(call).into_iter().enumerate() {
                let (address, shape) = tensor.map_or((0, &[][..]), |tensor| (tensor.address, &tensor.shape));
                table.push(address.wrapping_sub(bases[index]) as i64 / call.results[0].dtype.size() as i64);
                sizes[index] =
                    self.places[index].map(|place| (place + shape.len()).checked_sub(4).map_or(1, |at| shape[at]));
            }
            let ([batch, heads, queries, _], keys) = (sizes[4], sizes[1][2]);
            if u32::try_from(batch | heads | queries | keys).is_err() {
                return Err(Error::too_large("an axis of attention has 2^32 elements or more"));
            }
            let broadcasts = sizes.iter().flatten().rev().fold(0, |bits, &size| bits << 1 | usize::from(size == 1));
            table.extend([batch | heads << 32, queries | keys << 32, broadcasts].map(|word| word as i64));
            tiles += batch * heads * queries.div_ceil(self.queries_of_tile);
        }
        table.resize(CALLS_OF_LAUNCH * WORDS_OF_CALL, 0);
        let arguments = bases.map(Argument::Pointer).into_iter().chain(arguments![table, tiles, self.scale]);
        stream.launch_blocks(&self.source, tiles, arguments.collect());
        Ok(())
    }
}
