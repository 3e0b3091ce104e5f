//! Phi-3: Llama with packed projections, which may rotate only a part of each head.

use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::llama::{self, Decoder, Defaults, LLAMA, causal_reach, logits};
use super::{Family, Kind};
use crate::layers::Network;
use crate::rotary::Rope;

pub(super) const PHI3: Family = Family {
    model_type: "phi3",
    classes: &["Phi3"],
    body,
    kind: Kind::Decoder { logits: |network, hidden| logits(network, hidden, &DEFAULTS) },
    ..LLAMA
};

const DEFAULTS: Defaults =
    Defaults { vocabulary: 32064, width: 3072, inner_width: 8192, epsilon: 1e-5, ..llama::DEFAULTS };

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let config = &network.config;
    let decoder = Decoder { is_packed: true, ..Decoder::read(config, &DEFAULTS)? };
    let (rope, reach) = (Rope::read(config, 4096)?, causal_reach(config, None)?);
    // This family's only scaling is LongRoPE, which its older files call "yarn".
    rope.parameters.refuse_unless(rope.type_key(), &["\"default\""])?;
    let rotation = rope.draw_partial(network, decoder.depth)?;
    decoder.draw(network, |_| (rotation, reach))
}
