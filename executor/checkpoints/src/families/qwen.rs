//! Qwen2 is Llama with biases on the queries, keys and values. Qwen3 normalises their heads instead.

use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::llama::{self, Decoder, Defaults, LLAMA, causal_reach, logits};
use super::{Family, Kind};
use crate::layers::{Network, sliding_layers};
use crate::rotary::Rope;

pub(super) const QWEN2: Family = Family {
    model_type: "qwen2",
    classes: &["Qwen2"],
    body: |network| draw(network, &Decoder { qkv_bias: true, ..Decoder::read(&network.config, &DEFAULTS)? }),
    kind: Kind::Decoder { logits: |network, hidden| logits(network, hidden, &DEFAULTS) },
    ..LLAMA
};

pub(super) const QWEN3: Family = Family { model_type: "qwen3", classes: &["Qwen3"], body: qwen3, ..QWEN2 };

const DEFAULTS: Defaults = Defaults { vocabulary: 151_936, inner_width: 22016, key_heads: Some(32), ..llama::DEFAULTS };

fn qwen3<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let plain = Decoder::read(&network.config, &Defaults { depth: Some(128), ..DEFAULTS })?;
    let has_bias = network.config.flag("attention_bias", false)?;
    draw(network, &Decoder { qkv_bias: has_bias, output_bias: has_bias, norms_heads: true, ..plain })
}

fn draw<'t>(network: &Network<'t>, decoder: &Decoder) -> Inferred<Wire<'t>> {
    let config = &network.config;
    let reach = if config.flag("use_sliding_window", false)? { causal_reach(config, Some(4096))? } else { None };
    let full_layers = config.index("max_window_layers", 28)?;
    let sliding = sliding_layers(config, decoder.layers, |layer| reach.is_some() && layer >= full_layers)?;
    if reach.is_none() && sliding.contains(&true) {
        return Err(config.invalid("layer_types", "all full_attention, since no window is in use").into());
    }
    let rotation = Rope::read(config, 32768)?.draw(network, decoder.depth)?;
    decoder.draw(network, |layer| (rotation, reach.filter(|_| sliding[layer])))
}
