//! Llama, and the stack of layers that its descendants share.

use millrace_ir::{Op, Result};
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::{Family, Kind};
use crate::config::Config;
use crate::heads::tied_names;
use crate::layers::{Attention, Network, RmsNorm, activation};
use crate::rotary::{Rope, Rotation};

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    classes: &["Llama"],
    prefix: "model",
    has_token_types: false,
    body,
    kind: Kind::Decoder { logits: |network, hidden| logits(network, hidden, &DEFAULTS) },
};

/// The values of the keys that a configuration leaves out.
pub(super) struct Defaults {
    pub vocabulary: usize,
    pub width: usize,
    pub inner_width: usize,
    pub layers: usize,
    pub heads: usize,
    /// `None` is as many as the queries have.
    pub key_heads: Option<usize>,
    /// `None` is an equal share of the width.
    pub depth: Option<usize>,
    pub epsilon: f64,
    /// The key, and its value.
    pub activation: [&'static str; 2],
    pub is_tied: bool,
}

pub(super) const DEFAULTS: Defaults = Defaults {
    vocabulary: 32000,
    width: 4096,
    inner_width: 11008,
    layers: 32,
    heads: 32,
    key_heads: None,
    depth: None,
    epsilon: 1e-6,
    activation: ["hidden_act", "silu"],
    is_tied: false,
};

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let config = &network.config;
    let (attention_bias, mlp_bias) = (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
    let decoder = Decoder {
        qkv_bias: attention_bias,
        output_bias: attention_bias,
        mlp_bias,
        ..Decoder::read(config, &DEFAULTS)?
    };
    let rotation = Rope::read(config, 2048)?.draw(network, decoder.depth)?;
    decoder.draw(network, |_| (rotation, None))
}

pub(super) fn logits<'t>(network: &Network<'t>, hidden: Wire<'t>, defaults: &Defaults) -> Inferred<Wire<'t>> {
    let [_, name] = tied_names(network, "embed_tokens", defaults.is_tied)?;
    network.linear(name, hidden, network.config.size("vocab_size", defaults.vocabulary)?, false)
}

pub(super) struct Decoder {
    pub vocabulary: usize,
    pub width: usize,
    pub inner_width: usize,
    pub layers: usize,
    pub depth: usize,
    pub attention: Attention,
    pub norm: RmsNorm,
    pub activation: Op,
    pub is_tied: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub embedding_scale: Option<f64>,
    /// Whether each head of the queries and keys is normalised.
    pub norms_heads: bool,
    /// Whether the results of attention and of the feed-forward layers are normalised too.
    pub norms_results: bool,
    /// Whether the projections that read one input are stored as one matrix.
    pub is_packed: bool,
}

impl Decoder {
    /// One with Llama's layers and no biases.
    pub fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
        let width = config.size("hidden_size", defaults.width)?;
        let (heads, depth) = match config.optional_size("head_dim")?.or(defaults.depth) {
            Some(depth) => (config.size("num_attention_heads", defaults.heads)?, depth),
            None => config.heads("num_attention_heads", defaults.heads, width).map(|heads| (heads, width / heads))?,
        };
        let key_heads = config.nullable_size("num_key_value_heads", defaults.key_heads)?.unwrap_or(heads);
        let key_heads = config.heads("num_key_value_heads", key_heads, heads)?;
        Ok(Self {
            vocabulary: config.size("vocab_size", defaults.vocabulary)?,
            width,
            inner_width: config.size("intermediate_size", defaults.inner_width)?,
            layers: config.layers("num_hidden_layers", defaults.layers)?,
            depth,
            attention: Attention { key_heads, is_causal: true, ..Attention::bidirectional(heads) },
            norm: RmsNorm { epsilon: config.number("rms_norm_eps", defaults.epsilon)?, adds_one: false },
            activation: activation(config, defaults.activation[0], defaults.activation[1])?,
            is_tied: defaults.is_tied,
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            embedding_scale: None,
            norms_heads: false,
            norms_results: false,
            is_packed: false,
        })
    }

    /// `of_layer` gives a layer's rotation, and the reach of its attention.
    pub fn draw<'t>(
        &self,
        network: &Network<'t>,
        of_layer: impl Fn(usize) -> (Rotation<'t>, Option<usize>),
    ) -> Inferred<Wire<'t>> {
        let (mask, [table, _]) = (network.key_mask()?, tied_names(network, "embed_tokens", self.is_tied)?);
        let mut x = network.embedding(table, network.tokens()?.ids, self.vocabulary, self.width)?;
        if let Some(scale) = self.embedding_scale {
            x = x.with_number("Mul", scale)?;
        }
        for layer in 0..self.layers {
            let name = |module| format!("layers.{layer}.{module}");
            let norm = |module, x| network.rms_norm(&name(module), x, self.norm);
            let mixed = self.attend(network, &name("self_attn"), norm("input_layernorm", x)?, mask, of_layer(layer))?;
            x = if self.norms_results { norm("post_attention_layernorm", mixed)? } else { mixed }.with("Add", x)?;
            if layer + 1 == self.layers {
                x = network.wanted_tokens(x)?;
            }
            if self.norms_results {
                let fed = self.feed_forward(network, &name("mlp"), norm("pre_feedforward_layernorm", x)?)?;
                x = norm("post_feedforward_layernorm", fed)?.with("Add", x)?;
            } else {
                x = self.feed_forward(network, &name("mlp"), norm("post_attention_layernorm", x)?)?.with("Add", x)?;
            }
        }
        network.rms_norm("norm", x, self.norm)
    }

    fn attend<'t>(
        &self,
        network: &Network<'t>,
        name: &str,
        x: Wire<'t>,
        mask: Wire<'t>,
        (rotation, reach): (Rotation<'t>, Option<usize>),
    ) -> Inferred<Wire<'t>> {
        let Attention { heads, key_heads, .. } = self.attention;
        let parts = [("q", heads), ("k", key_heads), ("v", key_heads)].map(|(part, heads)| (part, heads * self.depth));
        let [q, k, v] = self.project(network, name, x, "qkv", parts, self.qkv_bias)?;
        let [q, k] = [(q, "q", heads), (k, "k", key_heads)].map(|(x, part, heads)| match self.norms_heads {
            true => rotation.apply(network.head_norm(&format!("{name}.{part}_norm"), x, heads, self.norm)?, heads),
            false => rotation.apply(x, heads),
        });
        let mixed = network.attention(name, [q?, k?, v], mask, Attention { reach, ..self.attention })?;
        network.linear(&format!("{name}.o_proj"), mixed, self.width, self.output_bias)
    }

    fn feed_forward<'t>(&self, network: &Network<'t>, name: &str, x: Wire<'t>) -> Inferred<Wire<'t>> {
        let parts = [("gate", self.inner_width), ("up", self.inner_width)];
        let [gate, up] = self.project(network, name, x, "gate_up", parts, self.mlp_bias)?;
        let inner = gate.then(self.activation.clone())?.with("Mul", up)?;
        network.linear(&format!("{name}.down_proj"), inner, self.width, self.mlp_bias)
    }

    /// Each part is a name and a width.
    fn project<'t, const N: usize>(
        &self,
        network: &Network<'t>,
        name: &str,
        x: Wire<'t>,
        packed: &str,
        parts: [(&str, usize); N],
        has_bias: bool,
    ) -> Inferred<[Wire<'t>; N]> {
        if self.is_packed {
            return network.linears(&format!("{name}.{packed}_proj"), x, parts.map(|(_, width)| width), has_bias);
        }
        let mut results = [x; N];
        for (result, (part, width)) in results.iter_mut().zip(parts) {
            *result = network.linear(&format!("{name}.{part}_proj"), x, width, has_bias)?;
        }
        Ok(results)
    }
}

/// The reach of causal attention with `sliding_window`, which counts the query's own token.
pub(super) fn causal_reach(config: &Config, default: Option<usize>) -> Result<Option<usize>> {
    Ok(config.nullable_size("sliding_window", default)?.map(|window| window - 1))
}
