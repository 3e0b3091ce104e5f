//! Holds a tensor that passes between a program and a model that it calls to what that model declares.

use millrace_ir::{DType, Dim, Op, Result, Shape, bail, ensure, show_shape};

use crate::shape::listed;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Role, Stop, Types};

/// Gives its first operand, or fails. The others are optional: the shape that it must have, and then two sizes that
/// must be equal. As in a request, a tensor of shape `[1]` passes for a scalar.
pub struct Conform {
    /// What errors call the tensor, or the two sizes.
    pub what: String,
    pub dtype: Option<DType>,
    /// The shape, as errors show it.
    pub declared: String,
}

impl Conform {
    /// Stands for a size that is free.
    pub const ANY: i64 = -1;

    pub fn op(&self) -> Op {
        let op = Op::fused("Conform").with("what", &*self.what).with("declared", &*self.declared);
        self.dtype.into_iter().fold(op, |op, dtype| op.with("dtype", dtype.onnx_code()))
    }

    pub fn is(op: &Op) -> bool {
        op.is_fused("Conform")
    }

    /// Lets passes give the tensor another type, once its own has been checked.
    pub fn forget_type(op: &mut Op) {
        op.attributes.remove("dtype");
    }

    /// Whether the sizes fit on every request, so that nothing is left to check.
    pub fn always_fits(operands: &Facts<'_>) -> bool {
        let is_same = |a: &[Dim], b: &[Dim]| {
            a.len() == b.len() && a.iter().zip(b).all(|(own, wanted)| wanted.is(Self::ANY) || own.same(wanted))
        };
        let list = |index| listed(operands, index).ok();
        let has_shape = || Some(is_same(operands.shape(0).ok()?, &list(1)?));
        let are_equal = || Some(is_same(&list(2)?, &list(3)?));
        (!operands.has(1) || has_shape() == Some(true)) && (!operands.has(2) || are_equal() == Some(true))
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let mut text = |name| attributes.text(name).map(|text| text.unwrap_or_default().to_owned());
        Ok(Self { what: text("what")?, declared: text("declared")?, dtype: attributes.dtype("dtype")? })
    }
}

impl Operator for Conform {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let own = operands.get(0)?;
        let wanted = self.dtype.unwrap_or(own);
        ensure!(own == wanted, "{} is {own}, but the model takes {wanted}", self.what);
        (1..4).try_for_each(|index| operands.optional_exactly(index, DType::I64))?;
        Ok(vec![own])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (what, shape) = (&self.what, operands.shape(0)?);
        if operands.has(2) {
            let (one, other) = (operands.dim(2)?, operands.dim(3)?);
            ensure!(!one.differs(&other), "{what} must be one size, but is {one} and {other}");
            if one.is_unknown() || other.is_unknown() {
                return Err(Stop::Unknown);
            }
        }
        if !operands.has(1) {
            return Ok(vec![shape.to_vec()]);
        }
        let wanted = listed(operands, 1)?;
        let may_fit = |(own, wanted): (&Dim, &Dim)| wanted.is(Self::ANY) || !own.differs(wanted);
        let fits = match shape {
            [only] if wanted.is_empty() => !only.differs(&Dim::ONE),
            _ => shape.len() == wanted.len() && shape.iter().zip(&wanted).all(may_fit),
        };
        if !fits {
            let clash = shape.iter().zip(&wanted).position(|sizes| !may_fit(sizes));
            let clash = clash.filter(|_| shape.len() == wanted.len());
            let clash = clash.map(|axis| format!(", where axis {axis} must be {}", wanted[axis])).unwrap_or_default();
            bail!("{what} has shape {}, but the model takes {}{clash}", show_shape(shape), self.declared);
        }
        let size = |(own, wanted): (&Dim, Dim)| {
            let stays = wanted.is(Self::ANY) || (own.known().is_some() && !wanted.is_unknown());
            if stays { own.clone() } else { wanted }
        };
        Ok(vec![shape.iter().zip(wanted).map(size).collect()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        results[0].copy_from(operands.get(0)?)
    }

    fn role(&self) -> Role {
        Role::View
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, check, counting, floats, list};

    #[test]
    fn what_fits_passes_unchanged() {
        let op = |dtype| Conform { what: "input 'x'".into(), dtype, declared: "[n, 3]".into() }.op();
        let x = || counting(&[2, 3]);
        let comparing = |a, b| case(op(None), [Some(x()), None, Some(list(&[a])), Some(list(&[b]))]);
        check([
            case(op(Some(DType::F32)), [x(), list(&[-1, 3])]).gives([x()]),
            case(op(None), [floats(&[1], &[7.0]), list(&[])]).gives([floats(&[], &[7.0])]),
            comparing(4, 4).gives([x()]),
            comparing(4, 1).fails("must be one size, but is 4 and 1"),
            case(op(Some(DType::I64)), [x()]).fails("input 'x' is FP32, but the model takes INT64"),
            case(op(None), [counting(&[3]), list(&[-1, 3])]).fails("has shape [3], but the model takes [n, 3]"),
            case(op(None), [x(), list(&[1, 3])]).fails("takes [n, 3], where axis 0 must be 1"),
        ]);
    }
}
