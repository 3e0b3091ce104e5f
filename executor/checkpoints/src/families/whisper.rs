//! Whisper: an encoder of log-mel features, and a decoder that attends to all that the encoder gives.

use millrace_ir::Op;
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::{Family, Kind};
use crate::heads::tied_pair;
use crate::layers::{Attention, Network, activation, without_wrapping};
use crate::speech::{FRAMES_A_POSITION, Features};

pub(super) const WHISPER: Family = Family {
    model_type: "whisper",
    classes: &["Whisper"],
    prefix: "model",
    has_token_types: false,
    body,
    kind: Kind::Speech { logits },
};

const VOCABULARY: usize = 51865;
const EPSILON: f64 = 1e-5;
const TIED: [&str; 2] = ["decoder.embed_tokens", "proj_out"];

/// The sizes of the encoder's layers or of the decoder's.
struct Stack<'n, 't> {
    network: &'n Network<'t>,
    name: &'static str,
    layers: usize,
    width: usize,
    heads: usize,
    inner_width: usize,
    activation: Op,
}

/// `transformers` reads `scale_embedding`, but scales nothing.
fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let (trace, config) = (network.trace, &network.config);
    let (features, ids, positions) = match network.step() {
        Some(step) => (step.features()?, network.tokens()?.ids, network.positions()?),
        None => {
            let ids = without_wrapping(trace.operand(1)?)?;
            (trace.operand(0)?, ids, trace.counting(&ids.shape()[1])?)
        }
    };
    let encoded = encode(network, features)?;
    network.narrow_later_matrices();

    let (stack, [table, _]) = (Stack::new(network, "decoder")?, tied_pair(network, TIED, true)?);
    let tokens = network.embedding(table, ids, config.size("vocab_size", VOCABULARY)?, stack.width)?;
    let context = config.size("max_target_positions", 448)?;
    let mut x = tokens.with("Add", network.embedding("decoder.embed_positions", positions, context, stack.width)?)?;
    let how = Attention::bidirectional(stack.heads);
    for layer in 0..stack.layers {
        let causal = Attention { is_causal: true, ..how };
        x = stack.attention(layer, "self_attn", x, None, |name, qkv| network.attention(name, qkv, None, causal))?;
        x = stack
            .attention(layer, "encoder_attn", x, Some(encoded), |name, qkv| network.cross_attention(name, qkv, how))?;
        if layer + 1 == stack.layers {
            x = network.wanted_tokens(x)?;
        }
        x = stack.feed_forward(layer, x)?;
    }
    network.layer_norm("decoder.layer_norm", x, EPSILON, true)
}

fn encode<'t>(network: &Network<'t>, features: Wire<'t>) -> Inferred<Wire<'t>> {
    let (stack, (bands, frames)) = (Stack::new(network, "encoder")?, Features::shape(&network.config)?);
    let mut x = features;
    for (name, channels, stride) in [("encoder.conv1", bands, 1), ("encoder.conv2", stack.width, FRAMES_A_POSITION)] {
        let op = Op::new("Conv").with("pads", vec![1i64, 1]).with("strides", vec![stride as i64]);
        x = network.convolution(name, x, op, &[stack.width, channels, 3], true)?.then(Op::new("Gelu"))?;
    }
    let positions =
        network.parameter("encoder.embed_positions", "weight", &[frames / FRAMES_A_POSITION, stack.width])?;
    x = x.transposed(&[0, 2, 1])?.with("Add", positions)?;
    let how = Attention::bidirectional(stack.heads);
    for layer in 0..stack.layers {
        x = stack.attention(layer, "self_attn", x, None, |name, qkv| network.dense_attention(name, qkv, None, how))?;
        x = stack.feed_forward(layer, x)?;
    }
    network.layer_norm("encoder.layer_norm", x, EPSILON, true)
}

fn logits<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    let [_, name] = tied_pair(network, TIED, true)?;
    network.linear(name, hidden, network.config.size("vocab_size", VOCABULARY)?, false)
}

impl<'n, 't> Stack<'n, 't> {
    fn new(network: &'n Network<'t>, name: &'static str) -> Inferred<Self> {
        let (config, key) = (&network.config, |key| format!("{name}_{key}"));
        let width = config.size("d_model", 384)?;
        Ok(Self {
            network,
            name,
            layers: config.layers(&key("layers"), 4)?,
            width,
            heads: config.heads(&key("attention_heads"), 6, width)?,
            inner_width: config.size(&key("ffn_dim"), 1536)?,
            activation: activation(config, "activation_function", "gelu")?,
        })
    }

    /// Keys and values are made of `source`, or else of the same input as the queries.
    fn attention(
        &self,
        layer: usize,
        module: &str,
        x: Wire<'t>,
        source: Option<Wire<'t>>,
        attend: impl FnOnce(&str, [Wire<'t>; 3]) -> Inferred<Wire<'t>>,
    ) -> Inferred<Wire<'t>> {
        let name = format!("{}.layers.{layer}.{module}", self.name);
        let project = |part, x, has_bias| self.network.linear(&format!("{name}.{part}"), x, self.width, has_bias);
        let input = self.network.layer_norm(&format!("{name}_layer_norm"), x, EPSILON, true)?;
        let (q, source) = (project("q_proj", input, true)?, source.unwrap_or(input));
        let mixed = attend(&name, [q, project("k_proj", source, false)?, project("v_proj", source, true)?])?;
        project("out_proj", mixed, true)?.with("Add", x)
    }

    fn feed_forward(&self, layer: usize, x: Wire<'t>) -> Inferred<Wire<'t>> {
        let (network, name) = (self.network, |module| format!("{}.layers.{layer}.{module}", self.name));
        let input = network.layer_norm(&name("final_layer_norm"), x, EPSILON, true)?;
        let inner = network.linear(&name("fc1"), input, self.inner_width, true)?.then(self.activation.clone())?;
        network.linear(&name("fc2"), inner, self.width, true)?.with("Add", x)
    }
}
