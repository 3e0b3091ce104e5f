//! Gemma 3's text model: Llama with more norms, and a window with its own rotation in most layers.

use millrace_ir::Op;
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::llama::{self, Decoder, Defaults, LLAMA};
use super::{Family, Kind};
use crate::layers::{Attention, Network, RmsNorm, sliding_layers};
use crate::rotary::{LayerType, Rope};

pub(super) const GEMMA3_TEXT: Family = Family {
    model_type: "gemma3_text",
    classes: &["Gemma3", "Gemma3Text"],
    body,
    kind: Kind::Decoder { logits },
    ..LLAMA
};

const DEFAULTS: Defaults = Defaults {
    vocabulary: 262_208,
    width: 2304,
    inner_width: 9216,
    layers: 26,
    heads: 8,
    key_heads: Some(4),
    depth: Some(256),
    epsilon: 1e-6,
    activation: ["hidden_activation", "gelu_pytorch_tanh"],
    is_tied: true,
};

const LAYER_TYPES: [LayerType; 2] = [
    LayerType { name: "full_attention", theta_key: "rope_theta", default_theta: 1e6, is_scaled: true },
    LayerType { name: "sliding_attention", theta_key: "rope_local_base_freq", default_theta: 1e4, is_scaled: false },
];

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let config = &network.config;
    config.refuse_unless("attn_logit_softcapping", &[])?;
    let (plain, has_bias) = (Decoder::read(config, &DEFAULTS)?, config.flag("attention_bias", false)?);
    let is_causal = !config.flag("use_bidirectional_attention", false)?;
    let scale = Some(config.number("query_pre_attn_scalar", 256.0)?.sqrt().recip());
    let decoder = Decoder {
        attention: Attention { is_causal, scale, ..plain.attention },
        norm: RmsNorm { adds_one: true, ..plain.norm },
        qkv_bias: has_bias,
        output_bias: has_bias,
        embedding_scale: Some((plain.width as f64).sqrt()),
        norms_heads: true,
        norms_results: true,
        ..plain
    };
    let (window, period) = (config.size("sliding_window", 4096)?, config.size("sliding_window_pattern", 6)?);
    let reach = if is_causal { window - 1 } else { window / 2 };
    let sliding = sliding_layers(config, decoder.layers, |layer| (layer + 1) % period != 0)?;
    let [full, local] =
        LAYER_TYPES.each_ref().map(|it| Rope::of_layer_type(config, it, 131_072)?.draw(network, decoder.depth));
    let (full, local) = (full?, local?);
    decoder.draw(network, |layer| if sliding[layer] { (local, Some(reach)) } else { (full, None) })
}

fn logits<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    let logits = llama::logits(network, hidden, &DEFAULTS)?;
    let Some(cap) = network.config.optional_number("final_logit_softcapping")? else { return Ok(logits) };
    logits.with_number("Div", cap)?.then(Op::new("Tanh"))?.with_number("Mul", cap)
}
