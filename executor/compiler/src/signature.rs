//! Between a program's signature and its graph.

use std::collections::HashMap;

use millrace_ir::heap;
use millrace_ir::{Axis, Dim, Error, Fact, Graph, Program, Result, Symbol, TensorSpec, ensure};

/// The most pairs of an output and an input that it needs.
const MAX_NEEDS: usize = 1 << 24;
const MAX_INPUTS: usize = 1 << 16;

/// Axes with one name get one symbol.
pub fn input_facts(inputs: &[TensorSpec]) -> Vec<Fact> {
    let mut symbols = HashMap::new();
    let mut dim = |axis: &Axis| match axis {
        Axis::Fixed(size) => Dim::from(*size),
        Axis::Named(name) => {
            let next = Symbol(symbols.len() as u32);
            Dim::symbol(*symbols.entry(name.clone()).or_insert(next))
        }
        Axis::Free => Dim::Unknown,
    };
    inputs
        .iter()
        .map(|spec| Fact {
            dtype: spec.dtype,
            shape: spec.shape.as_ref().map(|axes| axes.iter().map(&mut dim).collect()),
        })
        .collect()
}

/// Each symbol of the inputs that has a name, with that name.
pub fn symbol_names<'a>(specs: &'a [TensorSpec], facts: impl Iterator<Item = &'a Fact>) -> HashMap<Symbol, &'a str> {
    let axes =
        specs.iter().zip(facts).flat_map(|(spec, fact)| spec.shape.iter().flatten().zip(fact.shape.iter().flatten()));
    axes.filter_map(
        |(axis, dim)| if let Axis::Named(name) = axis { Some((dim.as_symbol()?, name.as_str())) } else { None },
    )
    .collect()
}

/// What inference found of the outputs, with the program's own labels where it found no size or input's name.
pub fn outputs(program: &Program, graph: &Graph) -> Result<Vec<TensorSpec>> {
    let names = symbol_names(&program.inputs, graph.inputs.iter().map(|&input| graph.fact(input)));
    let describe = |(declared, &output): (&millrace_ir::DeclaredOutput, _)| {
        let (name, Fact { dtype, shape }) = (declared.name.clone(), graph.fact(output));
        let stated = declared.dtype.unwrap_or(*dtype);
        ensure!(stated == *dtype, "output '{name}' is declared as {stated}, but the program computes {dtype}");
        let labels = declared.shape.as_ref().filter(|axes| shape.as_ref().is_none_or(|dims| dims.len() == axes.len()));
        let axis =
            |(index, dim): (usize, &Dim)| match (dim.size(), dim.as_symbol().and_then(|symbol| names.get(&symbol))) {
                (Some(size), _) => Axis::Fixed(size),
                (_, Some(&name)) => Axis::Named(name.to_owned()),
                _ => labels.map_or(Axis::Free, |axes| axes[index].clone()),
            };
        let shape = shape.as_ref().map(|dims| dims.iter().enumerate().map(axis).collect()).or_else(|| labels.cloned());
        Ok(TensorSpec { name, dtype: *dtype, shape, default: None })
    };
    program.outputs.iter().zip(&graph.outputs).map(describe).collect()
}

/// For each output, the inputs that it depends on as the program is written. Optimising never changes what a
/// request must send.
pub fn needs(graph: &Graph) -> Result<Vec<Vec<u32>>> {
    ensure!(
        graph.inputs.len() <= MAX_INPUTS,
        "the program has {} inputs, and the limit is {MAX_INPUTS}",
        graph.inputs.len()
    );
    let mut needs = vec![Vec::new(); graph.outputs.len()];
    let mut total = 0;
    for (first, inputs) in (0..).step_by(64).zip(graph.inputs.chunks(64)) {
        let mut reached = vec![0u64; graph.values.len()];
        inputs.iter().enumerate().for_each(|(bit, input)| reached[input.index()] |= 1 << bit);
        let mut always = 0;
        for node in &graph.nodes {
            let bits = node.operands().fold(0, |bits, operand| bits | reached[operand.index()]);
            node.outputs.iter().for_each(|output| reached[output.index()] = bits);
            always |= if node.op.writes_resident() { bits } else { 0 };
        }
        for (needed, output) in needs.iter_mut().zip(&graph.outputs) {
            let bits = reached[output.index()] | always;
            needed.extend(
                (0..u64::BITS - bits.leading_zeros()).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit),
            );
            heap::reserve(0);
            total += bits.count_ones() as usize;
        }
        if total > MAX_NEEDS {
            return Err(Error::invalid(format!(
                "the outputs depend on the inputs in over {MAX_NEEDS} ways, which is the limit"
            )));
        }
    }
    Ok(needs)
}
