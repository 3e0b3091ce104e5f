//! ModernBERT: norms first, rotary positions, gated feed-forward layers, and a window in most layers.

use millrace_ir::{DType, Op};
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::{Family, Kind};
use crate::heads::classifier;
use crate::layers::{Attention, Network, activation, sliding_layers};
use crate::rotary::{LayerType, Rope};

pub(super) const MODERNBERT: Family = Family {
    model_type: "modernbert",
    classes: &["ModernBert"],
    prefix: "model",
    has_token_types: false,
    body,
    kind: Kind::Encoder { classify, token_features: head, span_layer: "classifier" },
};

const LAYER_TYPES: [LayerType; 2] = [
    LayerType { name: "full_attention", theta_key: "global_rope_theta", default_theta: 16e4, is_scaled: true },
    LayerType { name: "sliding_attention", theta_key: "local_rope_theta", default_theta: 1e4, is_scaled: true },
];

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let config = &network.config;
    let (width, inner_width) = (config.size("hidden_size", 768)?, config.size("intermediate_size", 1152)?);
    let heads = config.heads("num_attention_heads", 12, width)?;
    let (attention_bias, mlp_bias) = (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
    let activation = activation(config, "hidden_activation", "gelu")?;
    let reach = config.index("sliding_window", config.size("local_attention", 128)? / 2)?;
    let period = config.size("global_attn_every_n_layers", 3)?;
    let sliding = sliding_layers(config, config.layers("num_hidden_layers", 22)?, |layer| layer % period != 0)?;
    // `transformers` 4 takes a null for the global value and 5 fails on it, so it must not get the default.
    if config.has("local_rope_theta") {
        config.required_number("local_rope_theta")?;
    }
    let [full, local] =
        LAYER_TYPES.each_ref().map(|it| Rope::of_layer_type(config, it, 8192)?.draw(network, width / heads));
    let (full, local, mask) = (full?, local?, network.key_mask()?);

    let vocabulary = config.size("vocab_size", 50368)?;
    let mut x = network.embedding("embeddings.tok_embeddings", network.tokens()?.ids, vocabulary, width)?;
    x = norm(network, "embeddings.norm", x)?;
    for (layer, slides) in sliding.into_iter().enumerate() {
        let name = |module| format!("layers.{layer}.{module}");
        let input = if layer == 0 { x } else { norm(network, &name("attn_norm"), x)? };
        let [q, k, v] = network.linears(&name("attn.Wqkv"), input, [width; 3], attention_bias)?;
        let rotation = if slides { local } else { full };
        let how = Attention { reach: slides.then_some(reach), ..Attention::bidirectional(heads) };
        let mixed =
            network.attention(&name("attn"), [rotation.apply(q, heads)?, rotation.apply(k, heads)?, v], mask, how)?;
        x = network.linear(&name("attn.Wo"), mixed, width, attention_bias)?.with("Add", x)?;

        let input = norm(network, &name("mlp_norm"), x)?;
        let [gate, up] = network.linears(&name("mlp.Wi"), input, [inner_width; 2], mlp_bias)?;
        let inner = gate.then(activation.clone())?.with("Mul", up)?;
        x = network.linear(&name("mlp.Wo"), inner, width, mlp_bias)?.with("Add", x)?;
    }
    norm(network, "final_norm", x)
}

fn norm<'t>(network: &Network<'t>, name: &str, x: Wire<'t>) -> Inferred<Wire<'t>> {
    network.layer_norm(name, x, network.config.number("norm_eps", 1e-5)?, network.config.flag("norm_bias", false)?)
}

fn head<'t>(network: &Network<'t>, x: Wire<'t>) -> Inferred<Wire<'t>> {
    let dense = network.linear("head.dense", x, x.width()?, network.config.flag("classifier_bias", false)?)?;
    norm(network, "head.norm", dense.then(activation(&network.config, "classifier_activation", "gelu")?)?)
}

fn classify<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    let pooled = match network.config.text("classifier_pooling")?.as_deref() {
        None | Some("cls") => hidden.at(1, 0)?,
        Some("mean") => {
            let sum = |x| network.trace.apply(Op::new("ReduceSum").with("keepdims", 0), [x, network.trace.list(&[1])]);
            let counts = network.tokens()?.mask.cast(DType::F32)?.unsqueezed(&[2])?;
            sum(hidden.with("Mul", counts)?)?.with("Div", sum(counts)?)?
        }
        Some(_) => return Err(network.config.unsupported("classifier_pooling", "; there are cls and mean").into()),
    };
    classifier(network, "classifier", head(network, pooled)?)
}
