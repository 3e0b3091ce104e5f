//! Mistral: Llama with a window in every layer.

use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::Family;
use super::llama::{self, Decoder, Defaults, LLAMA, causal_reach};
use crate::layers::Network;
use crate::rotary::Rope;

pub(super) const MISTRAL: Family = Family { model_type: "mistral", classes: &["Mistral"], body, ..LLAMA };

const DEFAULTS: Defaults = Defaults { inner_width: 14336, key_heads: Some(8), ..llama::DEFAULTS };

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let config = &network.config;
    // With this key, `transformers` takes it for another family.
    config.refuse_unless("layer_types", &[])?;
    let (decoder, reach) = (Decoder::read(config, &DEFAULTS)?, causal_reach(config, Some(4096))?);
    let rotation = Rope::read(config, 131_072)?.draw(network, decoder.depth)?;
    decoder.draw(network, |_| (rotation, reach))
}
