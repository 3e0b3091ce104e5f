//! Rotary position embedding.

use millrace_ops::fused::RotaryEmbedding;

use super::Node;
use super::launch::{arguments, type_name};
use crate::{Lowered, Source};

pub fn lower(node: &Node<'_>, rotary: RotaryEmbedding) -> Lowered {
    let [heads_first, interleaved] = [rotary.heads_first, rotary.interleaved].map(|flag| flag.to_string());
    let blanks = [("T", type_name(node.result)), ("heads_first", &heads_first), ("interleaved", &interleaved)];
    let source = Source::new("rotary", include_str!("cu/rotary.cu"), &blanks);
    Lowered::new(vec![source.clone()], move |call, stream| {
        let (x, cos, sin) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?);
        let sizes = [&x.shape[1..], &cos.shape[..], &sin.shape[..2]].concat();
        let sizes: Vec<_> = sizes.into_iter().map(|size| size as i64).collect();
        stream.launch(&source, x.len(), arguments![&call.results[0], x, cos, sin, sizes, x.len()]);
        Ok(())
    })
}
