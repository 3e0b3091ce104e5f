//! MPNet: RoBERTa without token types, and with a bias for the distance from a query to a key.

use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::bert::{self, Encoder, Names, encoder};
use super::{Family, roberta};
use crate::layers::Network;

pub(super) const MPNET: Family = Family {
    model_type: "mpnet",
    classes: &["MPNet"],
    prefix: "mpnet",
    has_token_types: false,
    body,
    kind: encoder(roberta::classify),
};

const NAMES: Names = Names {
    qkv: ["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    attention_output: "attention.attn.o",
    attention_norm: "attention.LayerNorm",
    ..bert::NAMES
};

/// The least distance in each bucket but the first. Keys after the query have as many buckets again.
const BUCKET_STARTS: [i64; 15] = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91];
const FURTHEST: i64 = BUCKET_STARTS[14];

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let encoder = Encoder::read(&network.config, 30527)?;
    let bias = distance_bias(network, encoder.heads)?;
    let mask = network.key_mask()?.select(bias, bias.number(f64::NEG_INFINITY)?)?;
    // `transformers` takes 1 for the pad token, whatever the configuration says.
    encoder.draw(network, &NAMES, roberta::positions(network, 1)?, mask)
}

/// `[heads, queries, keys]`.
fn distance_bias<'t>(network: &Network<'t>, heads: usize) -> Inferred<Wire<'t>> {
    network.config.refuse_unless("relative_attention_num_buckets", &["32"])?;
    let table = network.parameter("encoder.relative_attention_bias", "weight", &[32, heads])?;
    let bucket =
        |offset: i64| BUCKET_STARTS.partition_point(|&start| start <= offset.abs()) as i64 + 16 * i64::from(offset > 0);
    let buckets: Vec<_> = (-FURTHEST..=FURTHEST).map(bucket).collect();
    let by_offset = table.transposed(&[1, 0])?.gathered(1, network.trace.list(&buckets))?;

    let places = network.trace.counting(&network.tokens()?.ids.shape()[1])?;
    let offsets = places.with_number("Add", FURTHEST as f64)?.with("Sub", places.unsqueezed(&[1])?)?;
    by_offset.gathered(1, offsets.with_number("Max", 0)?.with_number("Min", 2.0 * FURTHEST as f64)?)
}
