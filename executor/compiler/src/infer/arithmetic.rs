//! Follows sizes through the integer tensors in which exporters compute shapes.

use std::collections::BTreeSet;

use millrace_ir::{DType, Dim, Node, Tensor, ValueId, View};
use millrace_ops::fused::{Dims, SizeSource};
use millrace_ops::number::converted;
use millrace_ops::{Instance, Output};

use super::{Inference, MAX_ELEMENTS};

impl Inference<'_, '_> {
    /// Whether the node's result is a function of symbols alone, and has been replaced by that.
    pub(super) fn compute_from_symbols(&mut self, node: &Node, operator: &Instance) -> bool {
        let [output] = node.outputs[..] else { return false };
        let (Some(shape), Some(elements)) = (self.list_shape(output), self.symbolic_result(node, operator)) else {
            return false;
        };
        let dtype = self.graph.fact(output).dtype;
        // Real sizes fit in 32 bits, but constants such as INT64_MAX wrap there, which symbols would not follow.
        let fits = |dim: &Dim| dtype == DType::I64 || dim.known().is_none_or(|value| i32::try_from(value).is_ok());
        if elements.len() != shape.iter().product::<usize>() || !elements.iter().all(fits) {
            return false;
        }
        if let Some(values) = elements.iter().map(Dim::known).collect::<Option<Vec<_>>>() {
            let mut result = Output::on_heap(dtype, Some(shape.clone()), usize::MAX);
            let Ok(tensor) = result.copy_from(View::of(&shape, &values)).and_then(|()| result.into_tensor()) else {
                return false;
            };
            let constant = self.constants.inline(tensor);
            self.make_constant(output, constant);
            return true;
        }
        let complete = !elements.iter().any(Dim::is_unknown);
        self.elements.insert(output, elements.clone());
        if complete {
            let dims = self.dims_node(output, elements, node);
            self.finish(dims, millrace_ops::Role::Measure);
        }
        complete
    }

    /// The shape of a value that can hold a list of sizes.
    fn list_shape(&self, id: ValueId) -> Option<Vec<usize>> {
        let fact = self.graph.fact(id);
        let shape = Some(fact).filter(|fact| matches!(fact.dtype, DType::I64 | DType::I32 | DType::Bool))?.sizes()?;
        (millrace_ir::element_count(&shape).ok()? <= MAX_ELEMENTS.get()).then_some(shape)
    }

    pub(super) fn elements_of(&self, id: ValueId) -> Option<Vec<Dim>> {
        let count = self.list_shape(id)?.iter().product();
        Some(match (self.inline(id), self.elements.get(&id)) {
            (Some(tensor), _) => converted::<i64>(tensor.view()).iter().map(|&value| value.into()).collect(),
            (_, Some(elements)) => elements.clone(),
            _ => vec![Dim::Unknown; count],
        })
    }

    fn symbolic_result(&self, node: &Node, operator: &Instance) -> Option<Vec<Dim>> {
        let shape = self.list_shape(node.outputs[0])?;
        let measured = || self.graph.fact(node.input(0)?).shape.clone();
        let operand = |index| self.elements_of(node.input(index)?);
        match node.op.standard_name() {
            "Shape" => {
                let dims = measured()?;
                let start = node.op.int("start").unwrap_or(0);
                let start = if start < 0 { start.saturating_add(dims.len() as i64).max(0) } else { start };
                Some(dims.into_iter().skip(start as usize).take(shape[0]).collect())
            }
            "Size" => Some(vec![Dim::product(&measured()?)]),
            "ReduceProd" if shape.iter().all(|&size| size == 1) => Some(vec![Dim::product(&operand(0)?)]),
            "Concat" => self.moved(node, operator, node.inputs.len()),
            "Gather" | "Slice" | "Squeeze" | "Unsqueeze" | "Reshape" | "Flatten" | "Expand" | "Tile" | "Transpose" => {
                self.moved(node, operator, 1)
            }
            name => {
                let count = shape.iter().product();
                let operands =
                    (0..node.inputs.len()).map(|index| operand(index).filter(|it| it.len() == count || it.len() == 1));
                let operands: Vec<_> = operands.collect::<Option<_>>()?;
                let boolean = self.graph.fact(node.outputs[0]).dtype == DType::Bool;
                let at = |index: usize| operands.iter().map(|it| it[index % it.len()].clone()).collect::<Vec<_>>();
                (0..count).map(|index| pointwise(name, &at(index), boolean)).collect()
            }
        }
    }

    /// Finds where an operator moves the elements of its first `moving` operands, by running it on their positions.
    fn moved(&self, node: &Node, operator: &Instance, moving: usize) -> Option<Vec<Dim>> {
        let mut table = Vec::new();
        let mut operands = Vec::new();
        for (index, input) in node.inputs.iter().enumerate() {
            operands.push(match *input {
                Some(id) if index < moving => {
                    let first = table.len() as i64;
                    table.extend(self.elements_of(id)?);
                    Some(Tensor::from_vec(self.list_shape(id)?, (first..table.len() as i64).collect()))
                }
                Some(id) => Some(self.inline(id)?.clone()),
                None => None,
            });
        }
        let views: Vec<_> = operands.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
        let positions = operator.evaluate(&views, 8 * MAX_ELEMENTS.get()).ok()?;
        Some(positions[0].data::<i64>().iter().map(|&position| table[position as usize].clone()).collect())
    }

    /// The node that computes these elements from the values whose sizes their symbols are.
    pub(super) fn dims_node(&self, output: ValueId, elements: Vec<Dim>, replaced: &Node) -> Node {
        let mut symbols = BTreeSet::new();
        elements.iter().for_each(|dim| dim.for_each_symbol(&mut |symbol| _ = symbols.insert(symbol)));
        let (mut inputs, mut sources) = (Vec::new(), Vec::new());
        for symbol in symbols {
            for &(value, axis) in &self.sources[symbol.0 as usize] {
                sources.push(SizeSource { symbol, operand: inputs.len(), axis });
                inputs.push(value);
            }
        }
        let fact = self.graph.fact(output);
        let op = Dims { dtype: fact.dtype, shape: fact.shape.clone().unwrap_or_default(), elements, sources }.op();
        Node { origins: replaced.origins.clone(), ..Node::new(op, inputs, output) }
    }
}

/// One element of a pointwise operator on integers, or `None` for an operator that is not followed.
fn pointwise(name: &str, operands: &[Dim], boolean: bool) -> Option<Dim> {
    let decide = |holds: bool, fails: bool| if holds || fails { Dim::from(i64::from(holds)) } else { Dim::Unknown };
    let below = |a: &Dim, b: &Dim| (a + 1).at_most(b);
    // ONNX divides towards zero, which is downwards only if neither is negative.
    let natural = |a: &Dim, b: &Dim| Dim::ZERO.at_most(a) && Dim::ZERO.at_most(b);
    Some(match (name, operands) {
        ("Cast", [a]) if boolean => decide(a.differs(&Dim::ZERO), a.is(0)),
        ("Cast", [a]) => a.clone(),
        ("Neg", [a]) => Dim::ZERO - a,
        ("Not", [a]) => Dim::ONE - a,
        ("Add", [a, b]) => a + b,
        ("Sub", [a, b]) => a - b,
        ("Mul" | "And", [a, b]) => a * b,
        ("Div", [a, b]) if natural(a, b) => a.div_floor(b),
        ("Mod", [a, b]) if natural(a, b) => a - a.div_floor(b) * b,
        ("Min", [a, b]) => a.lesser(b),
        ("Max" | "Or", [a, b]) => a.greater(b),
        ("Equal", [a, b]) => decide(a.same(b), a.differs(b)),
        ("Less", [a, b]) | ("Greater", [b, a]) => decide(below(a, b), b.at_most(a)),
        ("LessOrEqual", [a, b]) | ("GreaterOrEqual", [b, a]) => decide(a.at_most(b), below(b, a)),
        ("Where", [condition, a, b]) => {
            condition.known().map_or(Dim::Unknown, |holds| if holds != 0 { a } else { b }.clone())
        }
        _ => return None,
    })
}
