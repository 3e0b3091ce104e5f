//! A linear layer on bytes.

use millrace_ir::{DType, Dim, Formula, Op, Result, Shape, ensure};

use super::{ACTIVATION, BIAS, Linear, RESIDUAL, apply, cast, finish};
use crate::broadcast::check_stretches;
use crate::quantization::byte_type;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, evaluate};

/// `MatMulInteger` with a matrix, cast to FP32 and scaled, then finished as `Linear` is.
///
/// The scale and the matrix's zero point have one element, or one a column. The other zero point has one.
#[derive(Clone, Debug, Default)]
pub struct QuantizedLinear {
    pub activation: Option<Formula>,
}

impl QuantizedLinear {
    pub const SCALE: usize = 4;
    pub const ZERO_POINTS: [usize; 2] = [5, 6];

    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("QuantizedLinear").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self { activation: attributes.formula(ACTIVATION)? })
    }

    pub fn op(&self) -> Op {
        self.activation.iter().fold(Op::fused("QuantizedLinear"), |op, formula| op.with(ACTIVATION, formula.clone()))
    }
}

impl Operator for QuantizedLinear {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        for (factor, zero_point) in Self::ZERO_POINTS.into_iter().enumerate() {
            operands.optional_exactly(zero_point, byte_type(operands, factor)?)?;
        }
        [BIAS, RESIDUAL].into_iter().try_for_each(|index| operands.optional_exactly(index, DType::F32))?;
        operands.exactly(Self::SCALE, DType::F32).map(|_| vec![DType::F32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shapes = Linear::default().shapes(operands)?;
        let columns = &operands.shape(1)?[1];
        check_stretches(operands.shape(Self::SCALE)?, std::slice::from_ref(columns))?;
        if let Some(zero_point) = operands.optional(Self::ZERO_POINTS[1]) {
            check_stretches(zero_point.shape, &[Dim::ONE, columns.clone()])?;
        }
        let single = !operands.has(Self::ZERO_POINTS[0]) || operands.check_single(Self::ZERO_POINTS[0]).is_ok();
        ensure!(single, "the left factor must have one zero point");
        Ok(shapes)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let factors = [0, 1, Self::ZERO_POINTS[0], Self::ZERO_POINTS[1]].map(|index| operands.optional(index));
        let sums = cast(evaluate(&Op::new("MatMulInteger"), &factors)?.view(), DType::F32)?;
        let scaled = apply(Op::new("Mul"), [sums.view(), operands.get(Self::SCALE)?])?;
        results[0].set(finish(scaled, &operands.all()[BIAS..=RESIDUAL], self.activation.as_ref())?)
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        if operands.constant_from(Self::SCALE) { Linear::default().row_axes(operands) } else { 0 }
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        Linear::default().operations(operands, result)
    }
}
