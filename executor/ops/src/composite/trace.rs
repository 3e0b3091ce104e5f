//! The graph builder: records the parts of a composite operator or a program as it is drawn, and infers each as it comes.

use std::cell::RefCell;

use millrace_ir::{DType, Dim, Literal, Op, Result, Shape, Tensor, heap, shape_of};

use super::{Part, Wire};
use crate::{Facts, Inferred, Operand, Stop, Types, build};

pub struct Trace<'a> {
    pub operands: &'a Facts<'a>,
    /// Whether the target has tuned steps for FP16.
    pub(super) keeps_halves: bool,
    parts: RefCell<Vec<Part>>,
    made: RefCell<Vec<Made>>,
    /// Each name, with the position of the first part that has it.
    pub(super) scopes: RefCell<Vec<(usize, String)>>,
}

/// What is known of a part's result.
struct Made {
    dtype: DType,
    shape: Shape,
    tensor: Option<Tensor>,
    elements: Option<Vec<Dim>>,
}

impl<'t> Trace<'t> {
    pub(super) fn new(operands: &'t Facts<'t>, keeps_halves: bool) -> Self {
        Self { operands, keeps_halves, parts: RefCell::default(), made: RefCell::default(), scopes: RefCell::default() }
    }

    pub(super) fn into_parts(self) -> Vec<Part> {
        self.parts.into_inner()
    }

    pub fn optional(&'t self, index: usize) -> Option<Wire<'t>> {
        self.operands.has(index).then_some(Wire { trace: self, id: index })
    }

    pub fn operand(&'t self, index: usize) -> Result<Wire<'t>> {
        self.operands.get(index).map(|_| Wire { trace: self, id: index })
    }

    /// An operand in the float type that it is computed in.
    pub fn float(&'t self, index: usize) -> Inferred<Wire<'t>> {
        self.operand(index)?.widened()
    }

    pub fn optional_float(&'t self, index: usize) -> Inferred<Option<Wire<'t>>> {
        self.optional(index).map(Wire::widened).transpose()
    }

    pub fn constant(&'t self, tensor: Tensor) -> Wire<'t> {
        self.literal(Literal::Tensor(tensor))
    }

    /// A constant whose elements, if they are raw, are neither read nor copied.
    pub fn literal(&'t self, literal: Literal) -> Wire<'t> {
        let tensor = if let Literal::Tensor(tensor) = &literal { Some(tensor.clone()) } else { None };
        let made = Made { dtype: literal.dtype(), shape: shape_of(literal.shape()), tensor, elements: None };
        self.push(Part::Constant(literal));
        self.add(made)
    }

    /// In a program, the nodes that are drawn from now on are called `NAME/OPERATOR`.
    pub fn enter(&self, name: &str) {
        heap::push(&mut self.scopes.borrow_mut(), (self.parts.borrow().len(), name.to_owned()));
    }

    pub fn list(&'t self, elements: &[i64]) -> Wire<'t> {
        self.constant(Tensor::vector(elements.to_vec()))
    }

    pub fn sizes(&'t self, sizes: &[Dim]) -> Wire<'t> {
        if let Some(known) = sizes.iter().map(Dim::known).collect::<Option<Vec<_>>>() {
            return self.list(&known);
        }
        self.push(Part::Sizes(sizes.to_vec()));
        let shape = vec![sizes.len().into()];
        self.add(Made { dtype: DType::I64, shape, tensor: None, elements: Some(sizes.to_vec()) })
    }

    /// The size of one axis of a value, as a list of one. Unlike [`Trace::sizes`], it may be any that is inferred.
    pub fn measured(&'t self, value: Wire<'t>, axis: usize) -> Inferred<Wire<'t>> {
        let size = value.then(Op::new("Shape").with("start", axis as i64).with("end", axis as i64 + 1))?;
        Ok(self.holding(size, vec![value.shape().remove(axis)]))
    }

    /// Notes which sizes a list that was computed holds.
    pub(super) fn holding(&self, list: Wire<'t>, sizes: Vec<Dim>) -> Wire<'t> {
        self.made.borrow_mut()[list.id - self.operands.count()].elements = Some(sizes);
        list
    }

    /// 0, 1 and so on, as INT64.
    pub fn counting(&'t self, count: &Dim) -> Inferred<Wire<'t>> {
        let [start, step] = [0i64, 1].map(|number| self.constant(Tensor::scalar(number)));
        self.apply(Op::new("Range"), [start, self.sizes(std::slice::from_ref(count)), step])
    }

    pub fn concat(&'t self, parts: impl IntoIterator<Item = Wire<'t>>, axis: i64) -> Inferred<Wire<'t>> {
        self.apply(Op::new("Concat").with("axis", axis), parts)
    }

    /// Operands are wires, or options of them where some are left out.
    pub fn apply<W: Into<Option<Wire<'t>>>>(
        &'t self,
        op: Op,
        operands: impl IntoIterator<Item = W>,
    ) -> Inferred<Wire<'t>> {
        self.apply_for(op, operands).map(|[result]| result)
    }

    /// [`Trace::apply`] for any number of results.
    pub fn apply_for<const RESULTS: usize, W: Into<Option<Wire<'t>>>>(
        &'t self,
        op: Op,
        operands: impl IntoIterator<Item = W>,
    ) -> Inferred<[Wire<'t>; RESULTS]> {
        let first = self.record(op, operands.into_iter().map(|operand| Some(operand.into()?.id)).collect(), RESULTS)?;
        Ok(std::array::from_fn(|index| Wire { trace: self, id: first + index }))
    }

    /// Gives the number of the first result.
    fn record(&'t self, op: Op, mut operands: Vec<Option<usize>>, results: usize) -> Inferred<usize> {
        operands.truncate(operands.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        let (types, shapes) = self.infer(&op, &operands, results).map_err(|error| match op.standard_name() {
            "" => error,
            name => error.within(format_args!("in its {name}")),
        })?;
        let first = self.operands.count() + self.made.borrow().len();
        for (dtype, shape) in types.into_iter().zip(shapes.ok_or(Stop::Unknown)?) {
            self.add(Made { dtype, shape, tensor: None, elements: None });
        }
        self.push(Part::Apply { op, operands, results });
        Ok(first)
    }

    fn infer(&self, op: &Op, ids: &[Option<usize>], results: usize) -> Result<(Vec<DType>, Option<Vec<Shape>>)> {
        let made = self.made.borrow();
        let operands: Vec<_> = ids.iter().map(|id| self.describe(&made, (*id)?)).collect();
        let dtypes: Vec<_> = operands.iter().map(|operand| operand.map(|operand| operand.dtype)).collect();
        let operator = build(op, ids.len(), results)?;
        Ok((operator.types(&Types::new(&dtypes, &[]))?, operator.shapes(&Facts::new(&operands))?))
    }

    fn push(&self, part: Part) {
        heap::push(&mut self.parts.borrow_mut(), part);
    }

    fn add(&'t self, made: Made) -> Wire<'t> {
        heap::push(&mut self.made.borrow_mut(), made);
        Wire { trace: self, id: self.operands.count() + self.made.borrow().len() - 1 }
    }

    fn describe<'m>(&'m self, made: &'m [Made], id: usize) -> Option<Operand<'m>> {
        let Some(index) = id.checked_sub(self.operands.count()) else { return self.operands.optional(id) };
        let Made { dtype, shape, tensor, elements } = &made[index];
        let (tensor, elements) = (tensor.as_ref().map(Tensor::view), elements.as_deref());
        Some(Operand { tensor, elements, ..Operand::shaped(*dtype, shape) })
    }

    pub(super) fn inspect<T>(&self, id: usize, read: impl FnOnce(Operand<'_>) -> T) -> T {
        read(self.describe(&self.made.borrow(), id).expect("a wire is never an operand that was left out"))
    }
}
