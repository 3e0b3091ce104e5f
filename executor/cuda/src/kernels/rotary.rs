//! Rotary position embedding.

use millrace_ops::fused::{RotaryEmbedding, Slices};

use super::Node;
use super::launch::{arguments, type_name};
use crate::{Lowered, Source};

pub fn lower(node: &Node<'_>, rotary: RotaryEmbedding, slices: &Slices) -> Option<Lowered> {
    let first = match (&slices.ranges[..], slices.axis) {
        ([], _) => 0,
        ([range], 2) => range.start,
        _ => return None,
    };
    let [heads_first, interleaved] = [rotary.heads_first, rotary.interleaved].map(|flag| flag.to_string());
    let blanks = [("T", type_name(node.result)), ("heads_first", &heads_first), ("interleaved", &interleaved)];
    let source = Source::new("rotary", include_str!("cu/rotary.cu"), &blanks);
    Some(Lowered::new(vec![source.clone()], move |call, stream| {
        let (x, cos, sin) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?);
        let result = &call.results[0];
        let sizes = [&result.shape[1..], &x.shape[2..3], &cos.shape[..], &sin.shape[..2]].concat();
        let sizes: Vec<_> = sizes.into_iter().map(|size| size as i64).collect();
        stream.launch(
            &source,
            result.len(),
            arguments![result, x.at(first * x.shape[3]), cos, sin, sizes, result.len()],
        );
        Ok(())
    }))
}
