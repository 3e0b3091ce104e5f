//! DistilBERT: BERT under other names, without token types.

use millrace_ir::Op;
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::Family;
use super::bert::{Encoder, Names, encoder};
use crate::heads::classifier;
use crate::layers::{Network, activation};

pub(super) const DISTILBERT: Family = Family {
    model_type: "distilbert",
    classes: &["DistilBert"],
    prefix: "distilbert",
    has_token_types: false,
    body,
    kind: encoder(classify),
};

const NAMES: Names = Names {
    layers: "transformer.layer",
    qkv: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention_output: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    up: "ffn.lin1",
    down: "ffn.lin2",
    output_norm: "output_layer_norm",
};

/// `sinusoidal_pos_embds` only says how the stored positions were first filled.
fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let config = &network.config;
    let width = config.size(config.either("hidden_size", "dim"), 768)?;
    let encoder = Encoder {
        vocabulary: config.size("vocab_size", 30522)?,
        width,
        inner_width: config.size("hidden_dim", 3072)?,
        layers: config.layers(config.either("num_hidden_layers", "n_layers"), 6)?,
        heads: config.heads(config.either("num_attention_heads", "n_heads"), 12, width)?,
        activation: activation(config, "activation", "gelu")?,
        epsilon: 1e-12,
    };
    encoder.draw(network, &NAMES, network.positions()?, network.key_mask()?)
}

fn classify<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    let pooled = network.linear("pre_classifier", hidden.at(1, 0)?, hidden.width()?, true)?;
    classifier(network, "classifier", pooled.then(Op::new("Relu"))?)
}
