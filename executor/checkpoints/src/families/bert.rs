//! BERT, and the stack of layers that its descendants share.

use millrace_ir::{Op, Result};
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::{Family, Kind, Top};
use crate::config::Config;
use crate::heads::classifier;
use crate::layers::{Attention, Network, activation};

pub(super) const BERT: Family = Family {
    model_type: "bert",
    classes: &["Bert"],
    prefix: "bert",
    has_token_types: true,
    body,
    kind: encoder(classify),
};

/// One whose heads for tokens and for questions are a single layer.
pub(super) const fn encoder(classify: Top) -> Kind {
    Kind::Encoder { classify, token_features: |_, hidden| Ok(hidden), span_layer: "qa_outputs" }
}

/// What a family calls the modules of a layer.
pub(super) struct Names {
    pub layers: &'static str,
    pub qkv: [&'static str; 3],
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub up: &'static str,
    pub down: &'static str,
    pub output_norm: &'static str,
}

pub(super) const NAMES: Names = Names {
    layers: "encoder.layer",
    qkv: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    up: "intermediate.dense",
    down: "output.dense",
    output_norm: "output.LayerNorm",
};

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let encoder = Encoder::read(&network.config, 30522)?;
    encoder.draw(network, &NAMES, network.positions()?, network.key_mask()?)
}

fn classify<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    let pooled = network.linear("pooler.dense", hidden.at(1, 0)?, hidden.width()?, true)?;
    classifier(network, "classifier", pooled.then(Op::new("Tanh"))?)
}

pub(super) struct Encoder {
    pub vocabulary: usize,
    pub width: usize,
    pub inner_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub activation: Op,
    pub epsilon: f64,
}

impl Encoder {
    pub fn read(config: &Config, default_vocabulary: usize) -> Result<Self> {
        let width = config.size("hidden_size", 768)?;
        Ok(Self {
            vocabulary: config.size("vocab_size", default_vocabulary)?,
            width,
            inner_width: config.size("intermediate_size", 3072)?,
            layers: config.layers("num_hidden_layers", 12)?,
            heads: config.heads("num_attention_heads", 12, width)?,
            activation: activation(config, "hidden_act", "gelu")?,
            epsilon: config.number("layer_norm_eps", 1e-12)?,
        })
    }

    pub fn draw<'t>(
        &self,
        network: &Network<'t>,
        names: &Names,
        positions: Wire<'t>,
        mask: Wire<'t>,
    ) -> Inferred<Wire<'t>> {
        let mut x = self.embed(network, positions)?;
        for layer in 0..self.layers {
            let name = |module| format!("{}.{layer}.{module}", names.layers);
            let [q, k, v] = names.qkv.map(|module| network.linear(&name(module), x, self.width, true));
            let mixed =
                network.attention(&name("attention"), [q?, k?, v?], mask, Attention::bidirectional(self.heads))?;
            let sum = network.linear(&name(names.attention_output), mixed, self.width, true)?.with("Add", x)?;
            x = network.layer_norm(&name(names.attention_norm), sum, self.epsilon, true)?;

            let inner = network.linear(&name(names.up), x, self.inner_width, true)?.then(self.activation.clone())?;
            let sum = network.linear(&name(names.down), inner, self.width, true)?.with("Add", x)?;
            x = network.layer_norm(&name(names.output_norm), sum, self.epsilon, true)?;
        }
        Ok(x)
    }

    fn embed<'t>(&self, network: &Network<'t>, positions: Wire<'t>) -> Inferred<Wire<'t>> {
        let config = &network.config;
        config.refuse_unless("position_embedding_type", &["\"absolute\""])?;
        let table = |name: &str, ids, rows| network.embedding(&format!("embeddings.{name}"), ids, rows, self.width);
        let mut sum = table("word_embeddings", network.tokens()?.ids, self.vocabulary)?;
        if let Some(types) = network.tokens()?.types {
            sum = sum.with("Add", table("token_type_embeddings", types, config.size("type_vocab_size", 2)?)?)?;
        }
        sum =
            sum.with("Add", table("position_embeddings", positions, config.size("max_position_embeddings", 512)?)?)?;
        network.layer_norm("embeddings.LayerNorm", sum, self.epsilon, true)
    }
}
