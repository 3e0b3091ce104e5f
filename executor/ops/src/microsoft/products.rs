//! Products and convolutions with a transpose, a scale or an activation fused in.

use millrace_ir::{Error, Op, Result, ensure};

use crate::composite::{Wire, alike_floats, composite, forwarded};
use crate::fused::ChannelsLast;
use crate::pointwise::Built;
use crate::{Attributes, Inferred, build};

/// The activations that may be fused, each with its parameters in order.
const ACTIVATIONS: [(&str, &[&str]); 12] = [
    ("Clip", &["min", "max"]),
    ("Elu", &["alpha"]),
    ("HardSigmoid", &["alpha", "beta"]),
    ("HardSwish", &[]),
    ("LeakyRelu", &["alpha"]),
    ("Relu", &[]),
    ("Selu", &["alpha", "gamma"]),
    ("Sigmoid", &[]),
    ("Softplus", &[]),
    ("Softsign", &[]),
    ("Tanh", &[]),
    ("ThresholdedRelu", &["alpha"]),
];

fn read_activation(attributes: &mut Attributes<'_>) -> Result<(Op, &'static [&'static str])> {
    let Some(name) = attributes.text("activation")?.filter(|name| !name.is_empty()) else {
        return Ok((Op::new("Identity"), &[]));
    };
    let known = ACTIVATIONS.iter().find(|known| known.0 == name).map(|known| (Op::new(name), known.1));
    known.ok_or_else(|| Error::unsupported(format!("activation '{name}' is not supported")))
}

/// `rotates` moves the first axis to just before the last, and `swaps` then exchanges the last two.
fn arranged(x: Wire<'_>, [rotates, swaps]: [bool; 2]) -> Inferred<Wire<'_>> {
    let rank = x.rank();
    ensure!(!rotates || rank >= 3, "transBatchA and transBatchB need inputs with at least 3 axes");
    let mut perm: Vec<_> = (0..rank as i64).collect();
    if rotates {
        perm[..rank - 1].rotate_left(1);
    }
    if swaps && rank >= 2 {
        perm.swap(rank - 2, rank - 1);
    }
    if perm.is_sorted() { Ok(x) } else { x.transposed(&perm) }
}

pub(super) fn matmul(attributes: &mut Attributes<'_>) -> Built {
    let left = [attributes.flag("transBatchA", false)?, attributes.flag("transA", false)?];
    let right = [attributes.flag("transBatchB", false)?, attributes.flag("transB", false)?];
    let alpha = attributes.float_or("alpha", 1.0)?;
    composite(alike_floats, move |trace| {
        let product = arranged(trace.float(0)?, left)?.with("MatMul", arranged(trace.float(1)?, right)?)?;
        Ok(vec![product.with_number("Mul", alpha)?])
    })
}

pub(super) fn gemm(attributes: &mut Attributes<'_>) -> Built {
    let own = ["activation", "activation_alpha", "activation_beta", "activation_gamma"];
    let (gemm, (mut activation, _)) = (forwarded(attributes, "Gemm", 2, &own)?, read_activation(attributes)?);
    for name in &own[1..] {
        if let Some(value) = attributes.float(name)? {
            activation.set(name.trim_start_matches("activation_"), value);
        }
    }
    build(&activation, 1, 1)?;
    composite(alike_floats, move |trace| {
        let operands = [Some(trace.float(0)?), Some(trace.float(1)?), trace.optional_float(2)?];
        Ok(vec![trace.apply(gemm.clone(), operands)?.then(activation.clone())?])
    })
}

pub(super) fn gemm_gelu(_: &mut Attributes<'_>) -> Built {
    composite(alike_floats, |trace| {
        let product = trace.float(0)?.with("MatMul", trace.float(1)?)?;
        Ok(vec![trace.apply(super::op("FastGelu"), [Some(product), trace.optional_float(2)?])?])
    })
}

pub(super) fn convolution(attributes: &mut Attributes<'_>) -> Built {
    let convolution = forwarded(attributes, "Conv", 2, &["activation", "activation_params"])?;
    let ((mut activation, names), mut values) =
        (read_activation(attributes)?, attributes.floats("activation_params")?.unwrap_or_default());
    ensure!(values.len() == names.len(), "attribute 'activation_params' must have {} numbers", names.len());
    // Clip's are operands.
    if !activation.is("Clip") {
        names.iter().zip(values.drain(..)).for_each(|(name, value)| activation.set(name, value));
    }
    composite(alike_floats, move |trace| {
        let operands = [Some(trace.float(0)?), Some(trace.float(1)?), trace.optional_float(2)?];
        let sum = trace.apply(convolution.clone(), operands)?.plus(trace.optional_float(3)?)?;
        let bounds = values.iter().map(|&value| sum.number(value)).collect::<Result<Vec<_>>>()?;
        Ok(vec![trace.apply(activation.clone(), [sum].into_iter().chain(bounds))?])
    })
}

/// Moves the last axis to be the second. The compiler cancels this where its own layout has channels last.
pub(super) fn channels_first(x: Wire<'_>) -> Inferred<Wire<'_>> {
    x.transposed(&ChannelsLast::leaving(x.rank().max(3)))
}

pub(super) fn channels_last(x: Wire<'_>) -> Inferred<Wire<'_>> {
    x.transposed(&ChannelsLast::entering(x.rank().max(3)))
}

pub(super) fn channels_last_convolution(attributes: &mut Attributes<'_>) -> Built {
    let convolution = forwarded(attributes, "Conv", 2, &[])?;
    composite(alike_floats, move |trace| {
        let (x, weights) = (channels_first(trace.float(0)?)?, channels_first(trace.float(1)?)?);
        Ok(vec![channels_last(trace.apply(convolution.clone(), [Some(x), Some(weights), trace.optional_float(2)?])?)?])
    })
}

#[cfg(test)]
mod tests {
    use crate::microsoft::op;
    use crate::testing::{case, check, counting, floats};

    #[test]
    fn what_is_fused_is_applied_or_refused() {
        let clipped = || op("FusedConv").with("activation", "Clip");
        let image = || [counting(&[1, 1, 3]), floats(&[1, 1, 1], &[2.0])];
        let leaky = op("FusedGemm").with("alpha", -1).with("activation", "LeakyRelu").with("activation_alpha", 0.5);
        let square = || [counting(&[2, 2]), counting(&[2, 2])];
        check([
            case(op("FusedMatMul").with("transA", 1).with("alpha", 0.5), square())
                .gives([floats(&[2, 2], &[2.0, 3.0, 3.0, 5.0])]),
            case(leaky, square()).gives([floats(&[2, 2], &[-1.0, -1.5, -3.0, -5.5])]),
            case(op("FusedGemm").with("activation", "Frob"), square()).fails("activation 'Frob'"),
            case(op("FusedGemm").with("gamma", 1), square()).fails("no attribute 'gamma'"),
            case(op("GemmFastGelu"), [floats(&[1, 1], &[2.0]), floats(&[1, 1], &[0.5])])
                .gives([floats(&[1, 1], &[0.841_192])]),
            case(clipped().with("activation_params", vec![1f32, 3.0]), image())
                .gives([floats(&[1, 1, 3], &[1.0, 2.0, 3.0])]),
            case(clipped(), image()).fails("2 numbers"),
            case(op("NhwcConv"), [counting(&[1, 2, 2]), counting(&[2, 1, 2])])
                .gives([floats(&[1, 2, 2], &[1.0, 3.0, 3.0, 13.0])]),
        ]);
    }
}
