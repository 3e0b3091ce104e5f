//! The Vision Transformer, and the patches and layers that DINOv2 shares.
//!
//! `transformers` 5 renamed their modules. `save_pretrained` still writes the old names, but a saved `state_dict` has the new.

use millrace_ir::{Op, Result};
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::{Family, Kind};
use crate::config::Config;
use crate::heads::classifier;
use crate::layers::{Attention, Network, activation};

pub(super) const VIT: Family = Family {
    model_type: "vit",
    classes: &["ViT"],
    prefix: "vit",
    has_token_types: false,
    body,
    kind: Kind::Vision {
        size: |config| config.extent("image_size", IMAGE_SIZE).map(Some),
        pool,
        classify: |network, hidden| classifier(network, "classifier", hidden.at(1, 0)?),
    },
};

const IMAGE_SIZE: usize = 224;

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let vit = Transformer::read(&network.config, 16, 1e-12)?;
    let (inner_width, activation) =
        (network.config.size("intermediate_size", 3072)?, activation(&network.config, "hidden_act", "gelu")?);
    let mut x = vit.tokens(network, vit.patches(network)?)?.with("Add", vit.positions(network)?)?;
    let (layers, [up, down]) = match network.weights.has("layers.0.mlp.fc1.weight") {
        true => ("layers", ["mlp.fc1", "mlp.fc2"]),
        false => ("encoder.layer", ["intermediate.dense", "output.dense"]),
    };
    for layer in 0..vit.layers {
        let name = |module| format!("{layers}.{layer}.{module}");
        let normed = network.layer_norm(&name("layernorm_before"), x, vit.epsilon, true)?;
        x = vit.attention(network, &name("attention"), normed)?.with("Add", x)?;

        let normed = network.layer_norm(&name("layernorm_after"), x, vit.epsilon, true)?;
        let inner = network.linear(&name(up), normed, inner_width, true)?.then(activation.clone())?;
        x = network.linear(&name(down), inner, vit.width, true)?.with("Add", x)?;
    }
    network.layer_norm("layernorm", x, vit.epsilon, true)
}

/// A checkpoint that was saved with a head has no pooler.
fn pool<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Option<Wire<'t>>> {
    if !network.weights.has("pooler.dense.weight") {
        return Ok(None);
    }
    let width = network.config.size("pooler_output_size", hidden.width()?)?;
    let pooled = network.linear("pooler.dense", hidden.at(1, 0)?, width, true)?;
    pooled.then(activation(&network.config, "pooler_act", "tanh")?).map(Some)
}

pub(super) struct Transformer {
    pub width: usize,
    pub layers: usize,
    pub epsilon: f64,
    /// How many patches the table of positions has.
    pub patch_count: usize,
    patch: [usize; 2],
    heads: usize,
    depth: usize,
}

impl Transformer {
    pub fn read(config: &Config, default_patch: usize, default_epsilon: f64) -> Result<Self> {
        let width = config.size("hidden_size", 768)?;
        let (image, patch) = (config.extent("image_size", IMAGE_SIZE)?, config.extent("patch_size", default_patch)?);
        if patch[0] > image[0] || patch[1] > image[1] {
            return Err(config.invalid("patch_size", "no more than image_size"));
        }
        let depth = config.optional_size("head_dim")?;
        let heads = config.heads("num_attention_heads", 12, depth.map_or(width, |_| 0))?;
        Ok(Self {
            width,
            layers: config.layers("num_hidden_layers", 12)?,
            epsilon: config.number("layer_norm_eps", default_epsilon)?,
            patch_count: (image[0] / patch[0]) * (image[1] / patch[1]),
            patch,
            heads,
            depth: depth.unwrap_or(width / heads),
        })
    }

    /// As `[batch, width, rows, columns]`.
    pub fn patches<'t>(&self, network: &Network<'t>) -> Inferred<Wire<'t>> {
        let shape = [self.width, network.config.size("num_channels", 3)?, self.patch[0], self.patch[1]];
        let op = Op::new("Conv").with("strides", self.patch.map(|size| size as i64).to_vec());
        network.convolution("embeddings.patch_embeddings.projection", network.trace.operand(0)?, op, &shape, true)
    }

    /// The class token, and then the patches row by row.
    pub fn tokens<'t>(&self, network: &Network<'t>, patches: Wire<'t>) -> Inferred<Wire<'t>> {
        let class = network.parameter("embeddings", "cls_token", &[1, 1, self.width])?;
        let class = class.stretched(&[patches.shape().remove(0), 1.into(), self.width.into()])?;
        network.trace.concat([class, patches.transposed(&[0, 2, 3, 1])?.joined(1)?], 1)
    }

    pub fn positions<'t>(&self, network: &Network<'t>) -> Inferred<Wire<'t>> {
        network.parameter("embeddings", "position_embeddings", &[1, self.patch_count + 1, self.width])
    }

    pub fn attention<'t>(&self, network: &Network<'t>, name: &str, x: Wire<'t>) -> Inferred<Wire<'t>> {
        let has_bias = network.config.flag("qkv_bias", true)?;
        let (inputs, output) = match network.weights.has(&format!("{name}.q_proj.weight")) {
            true => (["q_proj", "k_proj", "v_proj"], "o_proj"),
            false => (["attention.query", "attention.key", "attention.value"], "output.dense"),
        };
        let [q, k, v] = inputs.map(|it| network.linear(&format!("{name}.{it}"), x, self.heads * self.depth, has_bias));
        let mixed = network.attention(name, [q?, k?, v?], None, Attention::bidirectional(self.heads))?;
        network.linear(&format!("{name}.{output}"), mixed, self.width, true)
    }
}
