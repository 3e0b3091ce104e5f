//! DINOv2: a Vision Transformer that takes pictures of any size, and scales what each layer adds.

use millrace_ir::{Op, Tensor, heap};
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::vit::Transformer;
use super::{Family, Kind};
use crate::heads::classifier;
use crate::layers::{Network, activation};

pub(super) const DINOV2: Family = Family {
    model_type: "dinov2",
    classes: &["Dinov2"],
    prefix: "dinov2",
    has_token_types: false,
    body,
    kind: Kind::Vision { size: |_| Ok(None), pool: |_, hidden| hidden.at(1, 0).map(Some), classify },
};

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let vit = Transformer::read(&network.config, 14, 1e-6)?;
    let patches = vit.patches(network)?;
    let mut x = vit.tokens(network, patches)?.with("Add", positions(network, &vit, patches)?)?;
    for layer in 0..vit.layers {
        let name = |module| format!("encoder.layer.{layer}.{module}");
        let scaled = |module, x: Wire<'t>| x.with("Mul", network.parameter(&name(module), "lambda1", &[vit.width])?);
        let normed = network.layer_norm(&name("norm1"), x, vit.epsilon, true)?;
        x = scaled("layer_scale1", vit.attention(network, &name("attention"), normed)?)?.with("Add", x)?;

        let normed = network.layer_norm(&name("norm2"), x, vit.epsilon, true)?;
        x = scaled("layer_scale2", feed_forward(network, &name("mlp"), normed)?)?.with("Add", x)?;
    }
    network.layer_norm("layernorm", x, vit.epsilon, true)
}

/// The table of positions, resized bicubically to the picture's rows and columns of patches.
fn positions<'t>(network: &Network<'t>, vit: &Transformer, patches: Wire<'t>) -> Inferred<Wire<'t>> {
    let (trace, table, side) = (network.trace, vit.positions(network)?, vit.patch_count.isqrt());
    if side * side != vit.patch_count {
        return Err(network.config.invalid("image_size", "a square of patches").into());
    }
    // Resizing is linear, so a small matrix for each axis leaves the work to two products.
    let mut identity = heap::filled(0f32, side * side);
    identity.iter_mut().step_by(side + 1).for_each(|element| *element = 1.0);
    let identity = trace.constant(Tensor::from_vec(vec![side, side], identity));
    let resize = Op::new("Resize").with("mode", "cubic").with("axes", vec![0i64]);
    let along = |axis| trace.apply(resize.clone(), [Some(identity), None, None, Some(trace.measured(patches, axis)?)]);

    let grid = table.sliced(1, 1..usize::MAX)?.reshaped(&[side.into(), (side * vit.width).into()])?;
    let rows = along(2)?.with("MatMul", grid)?.with("Reshape", trace.list(&[0, side as i64, vit.width as i64]))?;
    let resized = along(3)?.with("MatMul", rows)?.unsqueezed(&[0])?;
    trace.concat([table.sliced(1, 0..1)?, resized.joined(1)?], 1)
}

fn feed_forward<'t>(network: &Network<'t>, name: &str, x: Wire<'t>) -> Inferred<Wire<'t>> {
    let (config, width) = (&network.config, x.width()?);
    let inner_width = width as f64 * config.number("mlp_ratio", 4.0)?;
    if !(2.0..=f64::from(u32::MAX)).contains(&inner_width) {
        return Err(config.invalid("mlp_ratio", "the inner width over hidden_size").into());
    }
    if config.flag("use_swiglu_ffn", false)? {
        let gated_width = (inner_width as usize * 2 / 3).next_multiple_of(8);
        let part = |which| network.linear(&format!("{name}.{which}"), x, gated_width, true);
        let ([gate, up], down) = match network.weights.has(&format!("{name}.gate_proj.weight")) {
            true => ([part("gate_proj")?, part("up_proj")?], "down_proj"),
            false => (network.linears(&format!("{name}.weights_in"), x, [gated_width; 2], true)?, "weights_out"),
        };
        return network.linear(&format!("{name}.{down}"), gate.then(Op::new("Swish"))?.with("Mul", up)?, width, true);
    }
    let inner = network.linear(&format!("{name}.fc1"), x, inner_width as usize, true)?;
    network.linear(&format!("{name}.fc2"), inner.then(activation(config, "hidden_act", "gelu")?)?, width, true)
}

fn classify<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    let (trace, patches) = (network.trace, hidden.sliced(1, 1..usize::MAX)?);
    let mean = trace.apply(Op::new("ReduceMean").with("keepdims", 0), [patches, trace.list(&[1])])?;
    classifier(network, "classifier", trace.concat([hidden.at(1, 0)?, mean], 1)?)
}
