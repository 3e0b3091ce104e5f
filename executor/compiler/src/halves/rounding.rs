//! Chooses the values that are rounded to their 16 bits.

use std::collections::HashMap;

use millrace_ir::{Graph, Node, ValueId};

use super::is_half;
use super::kinds::Kind;
use super::survey::Survey;
use crate::constants::Constants;

/// How closely a value follows the program as it was written.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fidelity {
    /// It comes from constants and sizes alone, and its node is left as it is.
    Fixed,
    /// Every operator on the way to it rounds.
    Strict,
    /// It may be more precise than its type.
    Free,
}

/// What observers read, however indirectly. `state` pairs each input with the output that is fed back to it.
pub fn observed(graph: &Graph, survey: &Survey, state: &[(ValueId, ValueId)]) -> Vec<bool> {
    let mut observed = vec![false; graph.values.len()];
    survey.observed.iter().for_each(|value| observed[value.index()] = true);
    mark_ancestors(graph, survey, &mut observed);
    if state.iter().any(|(input, _)| observed[input.index()]) {
        state.iter().for_each(|(_, output)| observed[output.index()] = true);
        mark_ancestors(graph, survey, &mut observed);
    }
    observed
}

fn mark_ancestors(graph: &Graph, survey: &Survey, marked: &mut [bool]) {
    for (node, surveyed) in graph.nodes.iter().zip(&survey.nodes).rev() {
        if surveyed.kind != Kind::Measure && any_result(node, marked) {
            node.operands().for_each(|operand| marked[operand.index()] = true);
        }
    }
}

pub fn any_result(node: &Node, marked: &[bool]) -> bool {
    node.outputs.iter().any(|output| marked[output.index()])
}

/// What is computed from strict values alone is strict too. Otherwise `3 * x` could differ from an observed `x * 3`.
pub fn fidelities(graph: &Graph, survey: &Survey, observed: &[bool]) -> Vec<Fidelity> {
    let of_source = |(value, &is_observed): (&millrace_ir::Value, &bool)| match value.constant {
        Some(_) => Fidelity::Fixed,
        None if is_observed => Fidelity::Strict,
        None => Fidelity::Free,
    };
    let mut fidelities: Vec<_> = graph.values.iter().zip(observed).map(of_source).collect();
    for (node, surveyed) in graph.nodes.iter().zip(&survey.nodes) {
        let fidelity = match node.operands().map(|operand| fidelities[operand.index()]).max() {
            _ if surveyed.kind == Kind::Measure => Fidelity::Fixed,
            None | Some(Fidelity::Fixed) if surveyed.is_pure => Fidelity::Fixed,
            Some(Fidelity::Strict) => Fidelity::Strict,
            _ if any_result(node, observed) => Fidelity::Strict,
            _ => Fidelity::Free,
        };
        node.outputs.iter().for_each(|output| fidelities[output.index()] = fidelity);
    }
    fidelities
}

/// By value, whether every reader sees it in its written type.
pub fn rounded(graph: &Graph, survey: &Survey, fidelities: &[Fidelity], constants: &Constants<'_>) -> Vec<bool> {
    // Twins are one value to the program, so the first decides for all.
    let firsts = first_twins(graph, survey, constants);
    let first = |value: ValueId| firsts[value.index()].index();
    let mut rounded = vec![false; graph.values.len()];
    let unfree = (0..).map(ValueId).zip(fidelities).filter(|(_, fidelity)| **fidelity != Fidelity::Free).map(|it| it.0);
    unfree.chain(graph.outputs.iter().copied()).for_each(|value| rounded[first(value)] = true);
    for (node, surveyed) in graph.nodes.iter().zip(&survey.nodes).rev() {
        let rounds = |&output: &ValueId| is_half(graph.fact(output).dtype) && rounded[first(output)];
        let needs_rounded = match surveyed.kind {
            Kind::Conversion | Kind::Observer => true,
            Kind::Move => node.outputs.iter().any(rounds),
            // Later results, such as attention's cache, may be copies of operands.
            Kind::Arithmetic => node.outputs[1..].iter().any(rounds),
            Kind::Measure => false,
        };
        node.operands().filter(|_| needs_rounded).for_each(|operand| rounded[first(operand)] = true);
    }
    firsts.iter().map(|first| rounded[first.index()]).collect()
}

/// By value, the first that the same operator makes of the same operands.
fn first_twins(graph: &Graph, survey: &Survey, constants: &Constants<'_>) -> Vec<ValueId> {
    let (mut by_constant, mut by_node) = (HashMap::new(), HashMap::new());
    let of_source = |(id, value): (ValueId, &millrace_ir::Value)| match value.constant {
        Some(constant) => *by_constant.entry(constants.imported(constant)).or_insert(id),
        None => id,
    };
    let mut firsts: Vec<_> = (0..).map(ValueId).zip(&graph.values).map(of_source).collect();
    for (node, surveyed) in graph.nodes.iter().zip(&survey.nodes).filter(|(_, surveyed)| surveyed.is_pure) {
        let mut operands: Vec<_> = node.inputs.iter().map(|input| input.map(|id| firsts[id.index()])).collect();
        match (node.op.standard_name(), &operands[..]) {
            ("Identity" | "Cast", &[Some(same)]) if surveyed.kind == Kind::Move => {
                firsts[node.outputs[0].index()] = same;
                continue;
            }
            ("Add" | "Mul", _) => operands.sort_unstable(),
            _ => {}
        }
        let twins = *by_node.entry((&node.op, operands, node.outputs.len())).or_insert(&node.outputs);
        node.outputs.iter().zip(twins).for_each(|(output, &twin)| firsts[output.index()] = twin);
    }
    firsts
}
