//! Operators that only the compiler makes.
//!
//! Each is defined as the standard operators that it stands for, which makes its evaluation the oracle for its kernel.
//! Apart from weights, the operands are all FP32 or all FP16. Either way the work is done in FP32, and the result is
//! rounded once.

mod append;
mod attention;
mod encoding;
mod linear;
mod lookup;
mod quantized;
mod rotary;

use millrace_ir::{DType, Dim, Error, Formula, Op, Result, Shape, Tensor, Term, View, ensure, show_shape};

pub use self::attention::{Attention, Visibility, Window};
pub use self::encoding::{Blocks, Coding, Encoding};
pub use self::linear::Linear;
pub use self::lookup::Lookup;
pub use self::quantized::QuantizedLinear;
pub use self::rotary::RotaryEmbedding;
use crate::broadcast::{broadcast_all, broadcast_row_axes};
use crate::shape::batch_rows;
use crate::{
    Attributes, Definition, Facts, Inferred, Inputs, Instance, NoBlocks, Operand, Operator, Output, Role, Stop, Types,
    build, evaluate,
};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Append", (2, 2), append::Append::build),
    Definition::new("Attention", (3, 6), |attributes| Ok(Box::new(Attention::read(attributes)?))),
    Definition::new("ChannelsLast", (1, 4), |attributes| Ok(Box::new(ChannelsLast::new(attributes)?))),
    Definition::new("Dims", (0, Definition::MANY), |attributes| Ok(Box::new(Dims::new(attributes)?))),
    Definition::new("Linear", (2, 4), |attributes| Ok(Box::new(Linear::read(attributes)?))),
    Definition::new("Lookup", (2, 2), |attributes| Ok(Box::new(Lookup::read(attributes)?))),
    Definition::new("Pointwise", (1, Definition::MANY), |attributes| {
        Ok(Box::new(Pointwise(attributes.required("formula", Attributes::formula)?)))
    }),
    Definition::new("QuantizedLinear", (5, 7), |attributes| {
        Ok(Box::new(QuantizedLinear(Linear { activation: attributes.formula(ACTIVATION)?, ..Linear::default() })))
    }),
    Definition::new("RotaryEmbedding", (3, 3), |attributes| Ok(Box::new(RotaryEmbedding::read(attributes)?))),
    Definition::new("Transfer", (1, 1), |_| Ok(Box::new(Transfer))),
];

/// A product or convolution computes `activation(result + bias + residual)`, where each of the three is optional.
pub const BIAS: usize = 2;
pub const RESIDUAL: usize = 3;
pub const ACTIVATION: &str = "$activation";

/// Whether the arithmetic of fused operators is defined for this type.
pub fn takes(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16)
}

pub fn cast(tensor: View<'_>, to: DType) -> Result<Tensor> {
    apply(Op::new("Cast").with("to", to.onnx_code()), [tensor])
}

fn all_alike(operands: &Types<'_>) -> Result<Vec<DType>> {
    let dtype = operands.expect(0, "FP32 or FP16", takes)?;
    (1..operands.count()).try_for_each(|index| operands.optional_exactly(index, dtype))?;
    Ok(vec![dtype])
}

fn in_fp32(
    operands: &Inputs<'_>,
    result: &mut Output<'_>,
    compute: impl FnOnce(&Inputs<'_>) -> Result<Tensor>,
) -> Result<()> {
    let dtype = operands.get(0)?.dtype;
    if dtype == DType::F32 {
        return result.set(compute(operands)?);
    }
    let widened = operands.all().iter().map(|operand| operand.map(|it| cast(it, DType::F32)).transpose());
    let widened = widened.collect::<Result<Vec<_>>>()?;
    let views: Vec<_> = widened.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
    result.set(cast(compute(&Inputs::new(&views, &NoBlocks))?.view(), dtype)?)
}

fn apply<const N: usize>(op: Op, operands: [View<'_>; N]) -> Result<Tensor> {
    evaluate(&op, &operands.map(Some))
}

fn transposed(tensor: View<'_>, perm: &[i64]) -> Result<Tensor> {
    apply(Op::new("Transpose").with("perm", perm.to_vec()), [tensor])
}

fn permuted(shape: &[Dim], perm: &[i64]) -> Result<Shape> {
    ensure!(shape.len() == perm.len(), "an operand has shape {}, but must have {} axes", show_shape(shape), perm.len());
    Ok(perm.iter().map(|&axis| shape[axis as usize].clone()).collect())
}

fn evaluate_formula(formula: &Formula, operands: &[Option<View<'_>>]) -> Result<Tensor> {
    let malformed = || Error::internal("a malformed formula");
    let mut terms: Vec<Tensor> = Vec::new();
    for term in &formula.terms {
        terms.push(match term {
            Term::Operand(index) => operands[*index].ok_or_else(malformed)?.to_tensor(),
            Term::Scalar(value) => Tensor::scalar(*value),
            Term::Apply(op, arguments) => {
                evaluate(op, &arguments.iter().map(|&at| Some(terms[at].view())).collect::<Vec<_>>())?
            }
        });
    }
    terms.pop().ok_or_else(malformed)
}

fn check_residual(operands: &Facts<'_>, shape: &[Dim]) -> Result<()> {
    let Some(residual) = operands.optional(RESIDUAL) else { return Ok(()) };
    let equal = residual.shape.len() == shape.len() && !residual.shape.iter().zip(shape).any(|(a, b)| a.differs(b));
    ensure!(equal, "shapes {} and {} cannot be added", show_shape(shape), show_shape(residual.shape));
    Ok(())
}

fn finish(mut sum: Tensor, addends: &[Option<View<'_>>], activation: Option<&Formula>) -> Result<Tensor> {
    for addend in addends.iter().flatten() {
        sum = apply(Op::new("Add"), [sum.view(), *addend])?;
    }
    activation.map_or(Ok(sum.clone()), |formula| evaluate_formula(formula, &[Some(sum.view())]))
}

/// A formula of operands that broadcast.
struct Pointwise(Formula);

impl Operator for Pointwise {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        all_alike(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![broadcast_all(operands)?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        in_fp32(operands, &mut results[0], |operands| evaluate_formula(&self.0, operands.all()))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        broadcast_row_axes(operands)
    }

    fn role(&self) -> Role {
        Role::Pointwise
    }
}

/// A convolution or pooling operator whose first operand, residual and result have their channels last.
/// Attribute `$op` names it, and the others that do not start with `$` are its own.
pub struct ChannelsLast {
    inner: Op,
    activation: Option<Formula>,
}

impl ChannelsLast {
    pub fn wrap(op: &Op) -> Op {
        Op { attributes: op.attributes.clone(), ..Op::fused("ChannelsLast") }.with("$op", op.name.as_str())
    }

    pub fn unwrap(op: &Op) -> Op {
        let mut inner = Op { attributes: op.attributes.clone(), ..Op::new(op.text("$op").unwrap_or_default()) };
        inner.attributes.retain(|name, _| !name.starts_with('$'));
        inner
    }

    /// The permutation that moves channels from the second axis to the last.
    pub fn entering(rank: usize) -> Vec<i64> {
        [0].into_iter().chain(2..rank as i64).chain([1]).collect()
    }

    pub fn leaving(rank: usize) -> Vec<i64> {
        [0, rank as i64 - 1].into_iter().chain(1..rank as i64 - 1).collect()
    }

    fn new(attributes: &mut Attributes<'_>) -> Result<Self> {
        attributes.delegate();
        Ok(Self { inner: Self::unwrap(attributes.op()), activation: attributes.formula(ACTIVATION)? })
    }

    fn operator(&self, operands: usize) -> Result<Instance> {
        build(&self.inner, operands.min(RESIDUAL), 1)
    }
}

impl Operator for ChannelsLast {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        all_alike(operands)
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
        in_fp32(operands, &mut results[0], |operands| {
            let rank = operands.get(0)?.rank();
            let first = transposed(operands.get(0)?, &Self::leaving(rank))?;
            let mut inner: Vec<_> = operands.all().iter().take(RESIDUAL).copied().collect();
            inner[0] = Some(first.view());
            let result = transposed(evaluate(&self.inner, &inner)?.view(), &Self::entering(rank))?;
            finish(result, &[operands.optional(RESIDUAL)], self.activation.as_ref())
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        batch_rows(operands, &[0, RESIDUAL])
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        self.operator(operands.all().len()).map_or(0, |inner| inner.operations(operands, result))
    }
}

/// A copy of the operand on another device.
struct Transfer;

impl Operator for Transfer {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.get(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        results[0].copy_from(operands.get(0)?)
    }
}

/// A small integer tensor computed from the sizes of the operands: what is left of a program's arithmetic on shapes.
struct Dims {
    dtype: DType,
    shape: Shape,
    elements: Vec<Dim>,
    /// Triples of a symbol, an operand and an axis. A symbol takes its size from the first whose operand is there.
    sources: Vec<i64>,
}

impl Dims {
    fn new(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self {
            dtype: attributes.required("dtype", Attributes::dtype)?,
            shape: attributes.required("shape", Attributes::dims)?,
            elements: attributes.required("elements", Attributes::dims)?,
            sources: attributes.required("sources", Attributes::ints)?,
        })
    }
}

impl Operator for Dims {
    fn types(&self, _: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![self.dtype])
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![self.shape.clone()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let mut size_of = |symbol: millrace_ir::Symbol| {
            let mut sources = self.sources.chunks_exact(3).filter(|source| source[0] == i64::from(symbol.0));
            let size = sources.find_map(|source| operands.optional(source[1] as usize)?.shape.get(source[2] as usize));
            size.map_or(Dim::Unknown, |&size| size.into())
        };
        let sizes: Option<Vec<_>> = self.elements.iter().map(|dim| dim.substitute(&mut size_of).known()).collect();
        let undefined = || {
            Error::invalid("the inputs' sizes do not fit together: they do not broadcast, divide by zero or overflow")
        };
        let sizes = sizes.ok_or_else(undefined)?;
        results[0].copy_from(View::of(&[sizes.len()], &sizes))
    }

    fn role(&self) -> Role {
        Role::Measure
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, cast, check, counting, floats};

    #[test]
    fn products_add_their_bias_and_residual() {
        let (bias, residual) = (floats(&[1], &[10.0]), floats(&[2, 1], &[100.0, 200.0]));
        let bytes = |shape| cast(&counting(shape), DType::U8);
        let as_image = |rows: Tensor| rows.clone().reshaped(vec![2, 1, rows.shape()[1]]).unwrap();
        check([
            case(Op::fused("Linear"), [counting(&[2, 2]), counting(&[2, 1]), bias.clone(), residual.clone()])
                .gives([floats(&[2, 1], &[111.0, 213.0])]),
            case(
                Op::fused("QuantizedLinear"),
                [bytes(&[2, 2]), bytes(&[2, 1]), bias.clone(), residual.clone(), Tensor::scalar(2f32)],
            )
            .gives([floats(&[2, 1], &[112.0, 216.0])]),
            case(
                ChannelsLast::wrap(&Op::new("Conv")),
                [as_image(counting(&[2, 2])), counting(&[1, 2, 1]), bias, as_image(residual)],
            )
            .gives([floats(&[2, 1, 1], &[111.0, 213.0])]),
        ]);
    }
}
