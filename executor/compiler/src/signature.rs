//! Between a program's signature and its graph.

use std::collections::HashMap;

use millrace_ir::{Axis, Dim, Fact, Graph, Program, Result, Symbol, TensorSpec, ensure};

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
