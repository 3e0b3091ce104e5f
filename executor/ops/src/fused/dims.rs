//! Arithmetic on shapes, as one step.

use millrace_ir::{DType, Dim, Error, Op, Result, Shape, Symbol, View};

use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Role, Types};

/// A small integer tensor computed from the sizes of the operands: what is left of a program's arithmetic on shapes.
#[derive(Clone, Debug)]
pub struct Dims {
    pub dtype: DType,
    pub shape: Shape,
    pub elements: Vec<Dim>,
    /// A symbol takes its size from the first of these whose operand is there.
    pub sources: Vec<SizeSource>,
}

/// An axis of an operand that has a symbol's size.
#[derive(Clone, Copy, Debug)]
pub struct SizeSource {
    pub symbol: Symbol,
    pub operand: usize,
    pub axis: usize,
}

impl Dims {
    pub fn is(op: &Op) -> bool {
        op.is_fused("Dims")
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let source =
            |it: &[i64]| SizeSource { symbol: Symbol(it[0] as u32), operand: it[1] as usize, axis: it[2] as usize };
        Ok(Self {
            dtype: attributes.required("dtype", Attributes::dtype)?,
            shape: attributes.required("shape", Attributes::dims)?,
            elements: attributes.required("elements", Attributes::dims)?,
            sources: attributes.required("sources", Attributes::ints)?.chunks_exact(3).map(source).collect(),
        })
    }

    pub fn op(self) -> Op {
        let sources = self.sources.iter().flat_map(|it| [it.symbol.0.into(), it.operand as i64, it.axis as i64]);
        let op = Op::fused("Dims").with("dtype", self.dtype.onnx_code()).with("shape", self.shape);
        op.with("elements", self.elements).with("sources", sources.collect::<Vec<i64>>())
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
        let mut size_of = |symbol: Symbol| {
            let mut sources = self.sources.iter().filter(|source| source.symbol == symbol);
            let size = sources.find_map(|source| operands.optional(source.operand)?.shape.get(source.axis));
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
