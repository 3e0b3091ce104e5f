//! GPT-2: learned positions, and matrices that are stored as `[inputs, outputs]`.

use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::{Family, Kind};
use crate::heads::tied_names;
use crate::layers::{Attention, Network, activation};

pub(super) const GPT2: Family = Family {
    model_type: "gpt2",
    classes: &["GPT2"],
    prefix: "transformer",
    has_token_types: false,
    body,
    kind: Kind::Decoder { logits },
};

const VOCABULARY: usize = 50257;

/// `reorder_and_upcast_attn` changes nothing in FP32.
fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let config = &network.config;
    let width = config.size(config.either("hidden_size", "n_embd"), 768)?;
    let heads = config.heads(config.either("num_attention_heads", "n_head"), 12, width)?;
    let context = config.size(config.either("max_position_embeddings", "n_positions"), 1024)?;
    let (inner_width, epsilon) = (config.size("n_inner", 4 * width)?, config.number("layer_norm_epsilon", 1e-5)?);
    let activation = activation(config, "activation_function", "gelu_new")?;
    let scale = if config.flag("scale_attn_weights", true)? { ((width / heads) as f64).sqrt().recip() } else { 1.0 };
    let scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false)?;

    let (mask, [table, _]) = (network.key_mask()?, tied_names(network, "wte", true)?);
    let tokens = network.embedding(table, network.tokens()?.ids, config.size("vocab_size", VOCABULARY)?, width)?;
    let mut x = tokens.with("Add", network.embedding("wpe", network.positions()?, context, width)?)?;
    let layers = config.layers(config.either("num_hidden_layers", "n_layer"), 12)?;
    for layer in 0..layers {
        let name = |module| format!("h.{layer}.{module}");
        let input = network.layer_norm(&name("ln_1"), x, epsilon, true)?;
        let packed = linear(network, &name("attn.c_attn"), input, 3 * width)?;
        let [q, k, v] = [0, 1, 2].map(|part| packed.sliced(2, part * width..(part + 1) * width));
        let scale = Some(if scales_by_layer { scale / (layer + 1) as f64 } else { scale });
        let how = Attention { is_causal: true, scale, ..Attention::bidirectional(heads) };
        let mixed = network.attention(&name("attn"), [q?, k?, v?], mask, how)?;
        x = linear(network, &name("attn.c_proj"), mixed, width)?.with("Add", x)?;
        if layer + 1 == layers {
            x = network.wanted_tokens(x)?;
        }

        let input = network.layer_norm(&name("ln_2"), x, epsilon, true)?;
        let inner = linear(network, &name("mlp.c_fc"), input, inner_width)?.then(activation.clone())?;
        x = linear(network, &name("mlp.c_proj"), inner, width)?.with("Add", x)?;
    }
    network.layer_norm("ln_f", x, epsilon, true)
}

fn linear<'t>(network: &Network<'t>, name: &str, x: Wire<'t>, width: usize) -> Inferred<Wire<'t>> {
    let product = x.with("MatMul", network.parameter(name, "weight", &[x.width()?, width])?)?;
    product.with("Add", network.parameter(name, "bias", &[width])?)
}

fn logits<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    let [_, name] = tied_names(network, "wte", true)?;
    network.linear(name, hidden, network.config.size("vocab_size", VOCABULARY)?, false)
}
