//! Adds the nodes that cut, resize and exchange values.

use std::ops::Range;

use millrace_ir::{DType, Dim, Fact, Graph, Node, Op, Symbol, Tensor, Value, ValueId, known_sizes, shape_of};
use millrace_ops::collective::DOMAIN;
use millrace_ops::fused::{Dims, SizeSource};

use super::cut::{Cut, resized};
use crate::constants::Constants;

pub struct Builder<'a, 'p> {
    pub graph: &'a mut Graph,
    pub constants: &'a mut Constants<'p>,
    pub rank: usize,
    pub ranks: usize,
}

impl Builder<'_, '_> {
    pub fn fact(&self, value: ValueId) -> Fact {
        self.graph.fact(value).clone()
    }

    pub fn shape(&self, value: ValueId) -> Vec<Dim> {
        self.fact(value).shape.unwrap_or_default()
    }

    /// A new value that plans call by the name of another.
    pub fn value(&mut self, like: ValueId, fact: Fact) -> ValueId {
        self.graph.add_value(Value { name: self.graph.value(like).name.clone(), fact, ..Value::default() })
    }

    pub fn tensor(&mut self, tensor: Tensor) -> ValueId {
        let id = self.constants.inline(tensor);
        self.constants.value(self.graph, id)
    }

    pub fn list(&mut self, sizes: impl IntoIterator<Item = usize>) -> ValueId {
        self.tensor(Tensor::vector(sizes.into_iter().map(|size| size as i64).collect()))
    }

    /// The result of an operator. On constants it is a recipe, so that a rank loads nothing else of them.
    pub fn add(&mut self, op: Op, inputs: &[ValueId], fact: Fact) -> ValueId {
        let constants: Option<Vec<_>> = inputs.iter().map(|&input| self.graph.value(input).constant).collect();
        if let Some(folded) = constants.and_then(|constants| self.constants.apply(op.clone(), &constants)) {
            return self.constants.value(self.graph, folded);
        }
        let result = self.value(inputs[0], fact);
        self.graph.nodes.push(Node::new(op, inputs.iter().copied(), result));
        result
    }

    pub fn collective(&mut self, op: Op, operand: ValueId, result: ValueId) {
        let op = Op { domain: DOMAIN.to_owned(), ..op }.with("$ranks", self.ranks as i64);
        self.graph.nodes.push(Node::new(op, [operand], result));
    }

    pub fn slice(&mut self, whole: ValueId, axis: usize, range: Range<usize>) -> ValueId {
        let fact = resized(self.graph.fact(whole), axis, |_| range.len().into());
        let [start, end, axis] = [range.start, range.end, axis].map(|number| self.list([number]));
        self.add(Op::new("Slice"), &[whole, start, end, axis], fact)
    }

    /// This rank's part of a value that it has all of.
    pub fn cut(&mut self, whole: ValueId, cut: Cut) -> ValueId {
        let Cut { axis, period, len, .. } = cut;
        if self.shape(whole)[axis].size() == Some(period) {
            return self.slice(whole, axis, cut.range(self.rank));
        }
        let runs = self.reshape(whole, |shape| {
            [&shape[..axis], &[shape[axis].div_floor(&period.into()), period.into()], &shape[axis + 1..]].concat()
        });
        let taken = self.slice(runs, axis + 1, cut.range(self.rank));
        self.reshape(taken, |shape| [&shape[..axis], &[&shape[axis] * len], &shape[axis + 2..]].concat())
    }

    /// Gives a value the shape that `change` makes of its own.
    fn reshape(&mut self, value: ValueId, change: impl Fn(&[Dim]) -> Vec<Dim>) -> ValueId {
        let (before, after) = (self.shape(value), change(&self.shape(value)));
        let target = if let Some(sizes) = known_sizes(&after) {
            self.list(sizes)
        } else {
            let axes: Vec<_> = (0..before.len() as u32).map(|axis| Dim::symbol(Symbol(axis))).collect();
            let source = |axis| SizeSource { symbol: Symbol(axis as u32), operand: 0, axis };
            let sources = (0..before.len()).map(source).collect();
            let shape = shape_of(&[after.len()]);
            let op = Dims { dtype: DType::I64, shape: shape.clone(), elements: change(&axes), sources }.op();
            self.add(op, &[value], Fact::new(DType::I64, shape))
        };
        let fact = Fact::new(self.fact(value).dtype, after);
        self.add(Op::new("Reshape").with("allowzero", true), &[value, target], fact)
    }

    /// The second operand of a `Reshape` or `Expand`, for making a part of its result.
    pub fn resized_target(&mut self, node: &Node, mut target: ValueId, cut: Cut) -> ValueId {
        let shape = cut.fact(self.graph.fact(node.outputs[0])).shape.unwrap_or_default();
        let fact = Fact { dtype: DType::I64, ..self.fact(target) };
        let count = Dim::product(&self.shape(target)).size().unwrap_or(0);
        let axes = shape.len().saturating_sub(count)..shape.len();
        if self.fact(target).dtype != DType::I64 {
            target = self.add(Op::new("Cast").with("to", DType::I64.onnx_code()), &[target], fact.clone());
        }
        if shape[cut.axis].known().is_none() {
            // The minimum keeps 0 and -1, which are no sizes.
            let [period, len] =
                [cut.period, cut.len].map(|it| self.list(axes.clone().map(|at| if at == cut.axis { it } else { 1 })));
            let runs = self.add(Op::new("Div"), &[target, period], fact.clone());
            let sizes = self.add(Op::new("Mul"), &[runs, len], fact.clone());
            target = self.add(Op::new("Min"), &[target, sizes], fact.clone());
        }
        // A reshape's other sizes are spelled out too, since a 0 among them could copy the axis that is cut.
        let size = |axis: usize| shape[axis].size().filter(|&it| axis == cut.axis || (node.op.is("Reshape") && it > 0));
        let is_fixed = self.tensor(Tensor::from_bools(vec![axes.len()], axes.clone().map(|it| size(it).is_some())));
        let sizes = self.list(axes.map(|axis| size(axis).unwrap_or(0)));
        self.add(Op::new("Where"), &[is_fixed, sizes, target], fact)
    }
}
