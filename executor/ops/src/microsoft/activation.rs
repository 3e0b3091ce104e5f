//! GELU's variants, with the sums that are fused into them.

use millrace_ir::{Op, ensure};

use crate::Attributes;
use crate::composite::{alike_floats, composite};
use crate::pointwise::Built;

pub(super) fn gelu(approximation: &'static str) -> Built {
    composite(alike_floats, move |trace| {
        let sum = trace.float(0)?.plus(trace.optional_float(1)?)?;
        Ok(vec![sum.then(Op::new("Gelu").with("approximate", approximation))?])
    })
}

pub(super) fn quick_gelu(attributes: &mut Attributes<'_>) -> Built {
    let swish = Op::new("Swish").with("alpha", attributes.float_or("alpha", 1.702)?);
    composite(alike_floats, move |trace| Ok(vec![trace.float(0)?.then(swish.clone())?]))
}

/// The first half of each row, times the GELU of the second.
pub(super) fn split_gelu(_: &mut Attributes<'_>) -> Built {
    composite(alike_floats, |trace| {
        let sum = trace.float(0)?.with("Add", trace.float(1)?)?;
        let width = sum.width()?;
        ensure!(width % 2 == 0, "rows of {width} elements cannot be halved");
        let gate = sum.sliced(-1, width / 2..width)?.then(Op::new("Gelu"))?;
        Ok(vec![sum.sliced(-1, 0..width / 2)?.with("Mul", gate)?])
    })
}

pub(super) fn bias_add(_: &mut Attributes<'_>) -> Built {
    composite(alike_floats, |trace| {
        Ok(vec![trace.float(0)?.with("Add", trace.float(1)?)?.with("Add", trace.float(2)?)?])
    })
}

#[cfg(test)]
mod tests {
    use crate::microsoft::op;
    use crate::testing::{case, check, floats};

    #[test]
    fn biases_are_added_before_the_activation() {
        let row = |elements: &[f32]| floats(&[elements.len()], elements);
        check([
            case(op("BiasGelu"), [row(&[0.0, -1.0]), row(&[1.0, 1.0])]).gives([row(&[0.841_345, 0.0])]),
            case(op("FastGelu"), [row(&[1.0])]).gives([row(&[0.841_192])]),
            case(op("QuickGelu"), [row(&[1.0])]).gives([row(&[0.845_796])]),
            case(op("BiasSplitGelu"), [row(&[1.0, 0.0]), row(&[1.0, 1.0])]).gives([row(&[1.682_69])]),
            case(op("BiasSplitGelu"), [row(&[1.0]), row(&[1.0])]).fails("halved"),
            case(op("BiasAdd"), [row(&[1.0]), row(&[2.0]), row(&[4.0])]).gives([row(&[7.0])]),
        ]);
    }
}
