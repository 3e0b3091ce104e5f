//! Quantising to bytes with parameters that are known when compiling.

use millrace_ir::{DType, Op, Result, Shape, Tensor, View, bail};

use super::{apply, cast};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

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

/// A term of a formula: `QuantizeLinear`, and then `DequantizeLinear` with the same zero point.
#[derive(Clone, Copy, Debug)]
pub struct RoundTrip {
    pub there: Quantization,
    pub scale_back: f32,
}

impl RoundTrip {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("RoundTrip").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let there = attributes.required("$there", Quantization::read)?;
        Ok(Self { there, scale_back: attributes.required("$scale_back", Attributes::float)? })
    }

    pub fn op(self) -> Op {
        let mut op = Op::fused("RoundTrip").with("$scale_back", self.scale_back);
        self.there.write(&mut op, "$there");
        op
    }
}

impl Operator for RoundTrip {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(0, DType::F32)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let bytes = self.there.quantize(operands.get(0)?)?;
        results[0].set(Quantization { scale: self.scale_back, ..self.there }.dequantize(bytes.view())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, check, floats};

    #[test]
    fn levels_are_even_at_a_tie_and_least_for_nan() {
        let there = Quantization { scale: 2.0, zero_point: 1, dtype: DType::I8 };
        let trip = case(RoundTrip { there, scale_back: 0.5 }.op(), [floats(&[4], &[1.0, -3.0, 600.0, f32::NAN])]);
        check([trip.gives([floats(&[4], &[0.0, -1.0, 63.0, -64.5])])]);
    }
}
