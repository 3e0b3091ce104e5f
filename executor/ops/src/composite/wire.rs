//! A value of a graph that is being drawn, and the operators that are most often applied to one.

use millrace_ir::{DType, Dim, Error, Op, Result, Shape, Tensor, View, ensure, show_shape};

use super::Trace;
use crate::broadcast::check_stretches;
use crate::{Inferred, Output, Stop};

#[derive(Clone, Copy)]
pub struct Wire<'t> {
    pub trace: &'t Trace<'t>,
    pub(super) id: usize,
}

impl<'t> Wire<'t> {
    pub fn dtype(self) -> DType {
        self.trace.inspect(self.id, |operand| operand.dtype)
    }

    pub fn shape(self) -> Shape {
        self.trace.inspect(self.id, |operand| operand.shape.to_vec())
    }

    pub fn rank(self) -> usize {
        self.shape().len()
    }

    /// The shape, which must have this many axes. `what` names the value in the error.
    pub fn axes<const RANK: usize>(self, what: &str) -> Result<[Dim; RANK]> {
        let refuse = |shape: Shape| format!("{what} has shape {}, but must have {RANK} axes", show_shape(&shape));
        self.shape().try_into().map_err(|shape| Error::invalid(refuse(shape)))
    }

    /// The size of the last axis, or 1 for a scalar. Stops unless it is known.
    pub fn width(self) -> Inferred<usize> {
        self.shape().last().map_or(Some(1), Dim::size).ok_or(Stop::Unknown)
    }

    /// A scalar of this value's type.
    pub fn number(self, value: impl Into<f64>) -> Result<Self> {
        ensure!(self.dtype() != DType::Text, "an operand is BYTES, but must be a number type");
        let mut scalar = Output::on_heap(self.dtype(), Some(Vec::new()), usize::MAX);
        scalar.copy_from(View::of(&[], &[value.into()]))?;
        Ok(self.trace.constant(scalar.into_tensor()?))
    }

    pub fn then(self, op: Op) -> Inferred<Self> {
        self.trace.apply(op, [self])
    }

    /// Applies a standard operator with two operands and no attributes.
    pub fn with(self, name: &str, other: Self) -> Inferred<Self> {
        self.trace.apply(Op::new(name), [self, other])
    }

    /// [`Wire::with`] a scalar.
    pub fn with_number(self, name: &str, value: impl Into<f64>) -> Inferred<Self> {
        self.with(name, self.number(value)?)
    }

    /// Adds another value, if there is one.
    pub fn plus(self, other: Option<Self>) -> Inferred<Self> {
        other.map_or(Ok(self), |other| self.with("Add", other))
    }

    /// Chooses by this condition.
    pub fn select(self, holds: Self, fails: Self) -> Inferred<Self> {
        self.trace.apply(Op::new("Where"), [self, holds, fails])
    }

    pub fn cast(self, to: DType) -> Inferred<Self> {
        if self.dtype() == to { Ok(self) } else { self.then(Op::new("Cast").with("to", to.onnx_code())) }
    }

    /// As FP32, if this is a 16-bit float that has no tuned steps.
    pub fn widened(self) -> Inferred<Self> {
        let is_narrow = matches!(self.dtype(), DType::F16 | DType::BF16) && !self.trace.keeps_halves;
        if is_narrow { self.cast(DType::F32) } else { Ok(self) }
    }

    pub fn reshaped(self, shape: &[Dim]) -> Inferred<Self> {
        self.trace.apply(Op::new("Reshape").with("allowzero", true), [self, self.trace.sizes(shape)])
    }

    /// Makes one axis of `axis` and the next.
    pub fn joined(self, axis: usize) -> Inferred<Self> {
        let (trace, mut shape) = (self.trace, self.shape());
        let mut sizes = (0..shape.len()).map(|axis| trace.measured(self, axis)).collect::<Inferred<Vec<_>>>()?;
        let (inner, inner_size) = (sizes.remove(axis + 1), shape.remove(axis + 1));
        (sizes[axis], shape[axis]) = (sizes[axis].with("Mul", inner)?, Dim::product([&shape[axis], &inner_size]));
        trace.apply(Op::new("Reshape").with("allowzero", true), [self, trace.holding(trace.concat(sizes, 0)?, shape)])
    }

    /// Broadcasts to exactly this shape, and fails the request if that takes more.
    pub fn stretched(self, shape: &[Dim]) -> Inferred<Self> {
        let own = self.shape();
        if own.len() == shape.len() && own.iter().zip(shape).all(|(size, goal)| size.same(goal)) {
            return Ok(self);
        }
        check_stretches(&own, shape)?;
        self.with("Expand", self.trace.sizes(shape))?.reshaped(shape)
    }

    pub fn unsqueezed(self, axes: &[i64]) -> Inferred<Self> {
        if axes.is_empty() { Ok(self) } else { self.with("Unsqueeze", self.trace.list(axes)) }
    }

    pub fn transposed(self, perm: &[i64]) -> Inferred<Self> {
        self.then(Op::new("Transpose").with("perm", perm.to_vec()))
    }

    pub fn sliced(self, axis: i64, range: std::ops::Range<usize>) -> Inferred<Self> {
        let bound = |at: usize| i64::try_from(at).unwrap_or(i64::MAX);
        let [start, end, axis] = [bound(range.start), bound(range.end), axis].map(|it| self.trace.list(&[it]));
        self.trace.apply(Op::new("Slice"), [self, start, end, axis])
    }

    pub fn gathered(self, axis: i64, indices: Self) -> Inferred<Self> {
        self.trace.apply(Op::new("Gather").with("axis", axis), [self, indices])
    }

    /// The slice at one position of an axis, without that axis.
    pub fn at(self, axis: i64, position: i64) -> Inferred<Self> {
        self.gathered(axis, self.trace.constant(Tensor::scalar(position)))
    }

    /// Applies a `Reduce` operator to the axes from `first` on, and keeps them.
    pub fn reduced(self, name: &str, first: usize) -> Inferred<Self> {
        self.with(name, self.trace.list(&(first as i64..self.rank() as i64).collect::<Vec<_>>()))
    }
}
