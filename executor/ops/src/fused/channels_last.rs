//! Convolution and pooling with the channels last.

use millrace_ir::{DType, Formula, Op, Result, Shape};

use super::{ACTIVATION, RESIDUAL, all_alike, check_residual, finish, in_fp32, permuted, transposed};
use crate::quantization::byte_type;
use crate::shape::batch_rows;
use crate::table::evaluate_within;
use crate::{Attributes, Facts, Inferred, Inputs, Instance, Operand, Operator, Output, Stop, Types, build};

/// A convolution or pooling operator whose first operand, residual and result have their channels last.
#[derive(Clone, Debug)]
pub struct ChannelsLast {
    /// The operator as it is with channels first.
    pub inner: Op,
    pub activation: Option<Formula>,
}

impl ChannelsLast {
    /// The step for a standard operator, with no activation.
    pub fn wrap(op: &Op) -> Op {
        Self { inner: op.clone(), activation: None }.op()
    }

    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("ChannelsLast").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    /// Attribute `$op` names the inner operator, and those that do not start with `$` are its own.
    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        attributes.delegate();
        let mut inner = Op::new(attributes.required("$op", Attributes::text)?);
        inner.attributes = attributes.op().attributes.clone();
        inner.attributes.retain(|name, _| !name.starts_with('$'));
        Ok(Self { inner, activation: attributes.formula(ACTIVATION)? })
    }

    pub fn op(&self) -> Op {
        let mut op = Op { attributes: self.inner.attributes.clone(), ..Op::fused("ChannelsLast") };
        self.activation.iter().for_each(|formula| op.set(ACTIVATION, formula.clone()));
        op.with("$op", self.inner.name.as_str())
    }

    /// The permutation that moves channels from the second axis to the last.
    pub fn entering(rank: usize) -> Vec<i64> {
        [0].into_iter().chain(2..rank as i64).chain([1]).collect()
    }

    pub fn leaving(rank: usize) -> Vec<i64> {
        [0, rank as i64 - 1].into_iter().chain(1..rank as i64 - 1).collect()
    }

    fn operator(&self, operands: usize) -> Result<Instance> {
        build(&self.inner, operands.min(RESIDUAL), 1)
    }
}

impl Operator for ChannelsLast {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let pools_bytes = self.inner.is("MaxPool") && operands.count() == 1 && self.activation.is_none();
        byte_type(operands, 0).ok().filter(|_| pools_bytes).map_or_else(|| all_alike(operands), |dtype| Ok(vec![dtype]))
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let rank = operands.rank(0).max(3);
        let first = permuted(operands.shape(0)?, &Self::leaving(rank))?;
        let mut inner: Vec<_> = (0..operands.count().min(RESIDUAL)).map(|index| operands.optional(index)).collect();
        inner[0] = Some(Operand::shaped(operands.get(0)?.dtype, &first));
        let shapes = self.operator(operands.count())?.shapes(&Facts::new(&inner))?.ok_or(Stop::Unknown)?;
        let shape = permuted(&shapes[0], &Self::entering(rank))?;
        check_residual(operands, &shape)?;
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let compute = |operands: &Inputs<'_>| {
            let rank = operands.get(0)?.rank();
            let first = transposed(operands.get(0)?, &Self::leaving(rank))?;
            let mut inner: Vec<_> = operands.all().iter().take(RESIDUAL).copied().collect();
            inner[0] = Some(first.view());
            let result = evaluate_within(&self.inner, &inner, operands.blocks)?;
            let result = transposed(result.view(), &Self::entering(rank))?;
            finish(result, &[operands.optional(RESIDUAL)], self.activation.as_ref())
        };
        match operands.get(0)?.dtype.is_float() {
            true => in_fp32(operands, &mut results[0], compute),
            false => results[0].set(compute(operands)?),
        }
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        batch_rows(operands, &[0, RESIDUAL])
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        self.operator(operands.all().len()).map_or(0, |inner| inner.operations(operands, result))
    }
}
