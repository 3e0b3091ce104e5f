//! Quantising to bytes with parameters that are known when compiling.

use millrace_ir::{DType, Op, Result, Shape, Tensor, View, bail};

use super::{apply, cast};
use crate::quantization::Levels;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Role, Types};

/// The parameters of a `QuantizeLinear` or `DequantizeLinear` that has one of each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    pub scale: f32,
    pub zero_point: i32,
    /// INT8 or UINT8.
    pub dtype: DType,
}

impl Quantization {
    pub(super) fn read(attributes: &mut Attributes<'_>, name: &'static str) -> Result<Option<Self>> {
        let (dtype, scale, zero_point) = match attributes.floats(name)?.as_deref() {
            None => return Ok(None),
            Some(&[scale, zero_point @ 0.0..=255.0, 0.0]) => (DType::U8, scale, zero_point),
            Some(&[scale, zero_point @ -128.0..=127.0, 1.0]) => (DType::I8, scale, zero_point),
            Some(_) => bail!("attribute '{name}' must hold a scale, a zero point and whether that is signed"),
        };
        Ok(Some(Self { scale, zero_point: zero_point as i32, dtype }))
    }

    pub(super) fn write(self, op: &mut Op, name: &str) {
        op.set(name, vec![self.scale, self.zero_point as f32, f32::from(self.dtype == DType::I8)]);
    }

    /// For values that have been divided by the scale already.
    #[must_use]
    pub fn unscaled(self) -> Self {
        Self { scale: 1.0, ..self }
    }

    /// The least and the greatest level, less the zero point.
    #[inline]
    pub fn bounds(self) -> [f32; 2] {
        let least = if self.dtype == DType::I8 { -128 } else { 0 } - self.zero_point;
        [least as f32, (least + 255) as f32]
    }

    fn convert(self, name: &str, tensor: View<'_>) -> Result<Tensor> {
        let zero_point = cast(Tensor::scalar(self.zero_point).view(), self.dtype)?;
        apply(Op::new(name), [tensor, Tensor::scalar(self.scale).view(), zero_point.view()])
    }

    pub(super) fn quantize(self, values: View<'_>) -> Result<Tensor> {
        self.convert("QuantizeLinear", values)
    }

    pub(super) fn dequantize(self, bytes: View<'_>) -> Result<Tensor> {
        self.convert("DequantizeLinear", bytes)
    }
}

/// A term of a formula: the level nearest to a value that has been divided by its scale, less the zero point.
#[derive(Clone, Copy, Debug)]
pub struct NearestLevel(pub Quantization);

impl NearestLevel {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("NearestLevel").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        attributes.required("$levels", Quantization::read).map(Self)
    }

    pub fn op(self) -> Op {
        let mut op = Op::fused("NearestLevel");
        self.0.write(&mut op, "$levels");
        op
    }
}

impl Operator for NearestLevel {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(0, DType::F32)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (levels, zero_point) = (Levels::of(self.0.dtype), self.0.zero_point);
        for (to, &value) in results[0].data::<f32>()?.iter_mut().zip(operands.get(0)?.data()) {
            *to = (levels.nearest(value, zero_point) - zero_point) as f32;
        }
        Ok(())
    }

    fn role(&self) -> Role {
        Role::Pointwise
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, check, floats};

    #[test]
    fn levels_are_even_at_a_tie_and_least_for_nan() {
        let op = NearestLevel(Quantization { scale: 1.0, zero_point: 1, dtype: DType::I8 }).op();
        check([case(op, [floats(&[4], &[0.5, -1.5, 300.0, f32::NAN])]).gives([floats(&[4], &[0., -2., 126., -129.])])]);
    }
}
