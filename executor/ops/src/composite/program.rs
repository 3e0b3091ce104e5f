//! Turns a drawing into a whole program.

use std::collections::HashMap;

use millrace_ir::{
    Axis, ConstId, DeclaredOutput, Dim, Error, Literal, Node, Op, Origin, Program, Result, Shape, Symbol, Tensor,
    TensorSpec, Value, ValueId, heap,
};

use super::{Part, Trace, Wire};
use crate::{Facts, Inferred, Operand, Stop};

/// The trace's operands are the inputs, whose axes must each have a size or a name. `draw` gives the named outputs.
///
/// A size that it asks for, as [`Wire::reshaped`] does, must be known or be that of an input's axis.
pub fn draw_program(
    inputs: Vec<TensorSpec>,
    draw: impl for<'t> FnOnce(&'t Trace<'t>) -> Inferred<Vec<(&'static str, Wire<'t>)>>,
) -> Result<Program> {
    let shapes = symbolic_shapes(&inputs)?;
    let operands: Vec<_> =
        inputs.iter().zip(&shapes).map(|(it, shape)| Some(Operand::shaped(it.dtype, shape))).collect();
    let operands = Facts::new(&operands);
    let trace = Trace::new(&operands, false);
    let outputs: Vec<_> = match draw(&trace) {
        Ok(outputs) => outputs.into_iter().map(|(name, wire)| (name, wire.id)).collect(),
        Err(Stop::Failed(error)) => return Err(error),
        Err(Stop::Unknown) => return Err(Error::internal("a drawing has a value whose rank is not known")),
    };

    let mut writer = Writer { input_shapes: shapes.clone(), ..Writer::default() };
    let mut values: Vec<_> = inputs.iter().map(|input| writer.value(input.name.clone(), None)).collect();
    writer.program.graph.inputs.clone_from(&values);
    let mut scopes = trace.scopes.take().into_iter().peekable();
    for (position, part) in trace.into_parts().into_iter().enumerate() {
        while let Some((_, scope)) = scopes.next_if(|(first, _)| *first <= position) {
            writer.scope = scope;
        }
        let made = match part {
            Part::Constant(literal) => vec![writer.constant(literal)],
            Part::Sizes(sizes) => writer.sizes(&sizes)?,
            Part::Apply { op, operands, results } => {
                writer.node(op, operands.into_iter().map(|id| Some(values[id?])).collect(), results)
            }
        };
        made.into_iter().for_each(|value| heap::push(&mut values, value));
    }
    let mut program = Program { inputs, ..writer.program };
    for (name, id) in outputs {
        program.graph.outputs.push(values[id]);
        program.outputs.push(DeclaredOutput { name: name.to_owned(), dtype: None, shape: None });
    }
    Ok(program)
}

/// Axes with one name get one symbol.
fn symbolic_shapes(inputs: &[TensorSpec]) -> Result<Vec<Shape>> {
    let mut symbols = HashMap::new();
    let mut dim = |axis: &Axis| match axis {
        Axis::Fixed(size) => Some(Dim::from(*size)),
        Axis::Named(name) => {
            let next = Symbol(symbols.len() as u32);
            Some(Dim::symbol(*symbols.entry(name.clone()).or_insert(next)))
        }
        Axis::Free => None,
    };
    let shapes: Option<_> = inputs.iter().map(|input| input.shape.as_ref()?.iter().map(&mut dim).collect()).collect();
    shapes.ok_or_else(|| Error::internal("a drawing's input has an axis with neither a size nor a name"))
}

#[derive(Default)]
struct Writer {
    program: Program,
    input_shapes: Vec<Shape>,
    scope: String,
    /// How often each name has been asked for.
    names: HashMap<String, usize>,
}

impl Writer {
    fn unique_name(&mut self, what: &str) -> String {
        if self.names.len() == self.names.capacity() {
            heap::reserve_for::<(String, usize)>(3 * self.names.len());
        }
        let name = if self.scope.is_empty() { what.to_owned() } else { format!("{}/{what}", self.scope) };
        match *self.names.entry(name.clone()).and_modify(|count| *count += 1).or_default() {
            0 => name,
            count => format!("{name}_{count}"),
        }
    }

    fn value(&mut self, name: String, constant: Option<ConstId>) -> ValueId {
        self.program.graph.add_value(Value { name, constant, ..Value::default() })
    }

    fn constant(&mut self, literal: Literal) -> ValueId {
        let (name, id) = (self.unique_name("constant"), ConstId(self.program.literals.len() as u32));
        heap::push(&mut self.program.literals, literal);
        self.value(name, Some(id))
    }

    fn node(&mut self, op: Op, inputs: Vec<Option<ValueId>>, results: usize) -> Vec<ValueId> {
        let name = self.unique_name(&op.name);
        let result_name = |index| if index == 0 { name.clone() } else { format!("{name}:{index}") };
        let outputs: Vec<_> = (0..results).map(|index| self.value(result_name(index), None)).collect();
        let nodes = &mut self.program.graph.nodes;
        let origins = vec![Origin { name, op: op.name.clone(), position: nodes.len() as u32, callee: None }];
        heap::push(nodes, Node { op, inputs, outputs: outputs.clone(), blocks: Vec::new(), origins });
        outputs
    }

    /// Spells a list of sizes as an exporter would, which the compiler turns back into symbols.
    fn sizes(&mut self, sizes: &[Dim]) -> Result<Vec<ValueId>> {
        let parts = sizes.iter().map(|size| self.size(size).map(Some)).collect::<Result<_>>()?;
        Ok(self.node(Op::new("Concat").with("axis", 0), parts, 1))
    }

    fn size(&mut self, size: &Dim) -> Result<ValueId> {
        if let Some(size) = size.known() {
            return Ok(self.constant(Literal::Tensor(Tensor::vector(vec![size]))));
        }
        let mut inputs = self.program.graph.inputs.iter().zip(&self.input_shapes);
        let found = inputs.find_map(|(&input, shape)| Some((input, shape.iter().position(|it| it.same(size))? as i64)));
        let (input, axis) = found.ok_or_else(|| Error::internal("a drawing asks for a size that no input has"))?;
        Ok(self.node(Op::new("Shape").with("start", axis).with("end", axis + 1), vec![Some(input)], 1)[0])
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use millrace_ir::DType;

    use super::*;

    fn rows_of_four() -> Vec<TensorSpec> {
        let shape = Some(vec![Axis::Named("rows".into()), Axis::Fixed(4)]);
        vec![TensorSpec { name: "x".into(), dtype: DType::F32, shape, default: None }]
    }

    #[test]
    fn a_drawing_becomes_named_nodes_and_raw_constants_stay_in_place() {
        static WEIGHTS: [u8; 16] = [0; 16];
        let program = draw_program(rows_of_four(), |trace| {
            let bytes = Bytes::from_static(&WEIGHTS);
            let (x, weights) =
                (trace.operand(0)?, trace.literal(Literal::Raw { dtype: DType::F32, shape: vec![4], bytes }));
            let sum = x.with("Add", weights)?;
            trace.enter("last");
            let parted =
                sum.with("Add", x)?.with("Add", x)?.reshaped(&[x.shape()[0].clone(), 2usize.into(), 2usize.into()])?;
            Ok(vec![("y", parted)])
        });
        let Program { graph, literals, outputs, .. } = program.unwrap();
        let names: Vec<_> = graph.nodes.iter().map(|node| node.origins[0].name.as_str()).collect();
        assert_eq!(names, ["Add", "last/Add", "last/Add_1", "last/Shape", "last/Concat", "last/Reshape"]);
        assert_eq!((outputs[0].name.as_str(), &graph.outputs), ("y", &graph.nodes[5].outputs));
        assert_eq!(literals[0].bytes().unwrap().as_ptr(), WEIGHTS.as_ptr());
    }

    #[test]
    fn a_slip_shows_while_drawing() {
        let mismatch = draw_program(rows_of_four(), |trace| {
            Ok(vec![("y", trace.operand(0)?.with("Add", trace.constant(Tensor::vector(vec![0f32; 3])))?)])
        });
        assert!(mismatch.unwrap_err().message.starts_with("in its Add"));
        let flattened = draw_program(rows_of_four(), |trace| {
            let x = trace.operand(0)?;
            Ok(vec![("y", x.reshaped(&[Dim::product(&x.shape())])?)])
        });
        assert!(flattened.unwrap_err().message.contains("a size that no input has"));
    }
}
