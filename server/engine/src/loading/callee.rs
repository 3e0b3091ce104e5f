//! A stored version as a part of the recipes of those that call it.

use std::collections::HashSet;
use std::sync::Arc;

use millrace_checkpoints::{EMBEDDING, POOLING_MASK};
use millrace_formats::Reshapes;
use millrace_ir::{DType, Node, Op, Program};
use millrace_store::{Digest, Pin};

use super::Recipe;

/// What calls name the vector of a model that embeds, as sentence-transformers does.
const SENTENCE_EMBEDDING: &str = "sentence_embedding";

pub struct Callee {
    pub pin: Pin,
    /// Its own, by which it is served alone.
    pub recipe: Recipe,
    /// Covers all that is here, with the callees of its own.
    pub digest: Digest,
    /// 1 if it calls nothing.
    pub depth: usize,
    /// Those that its clients may have.
    pub outputs: HashSet<String>,
    pub embeds: bool,
    pub reshape_inputs: Reshapes,
    pub reshape_outputs: Reshapes,
}

impl Callee {
    /// Gives the version's program the signature that its clients see.
    pub(super) fn present(&self, mut program: Program) -> millrace_formats::Callee {
        let embeds = self.embeds && !self.outputs.contains(SENTENCE_EMBEDDING);
        let outputs = std::mem::take(&mut program.outputs).into_iter().zip(std::mem::take(&mut program.graph.outputs));
        for (mut output, value) in outputs {
            if embeds && output.name == EMBEDDING {
                output.name = SENTENCE_EMBEDDING.into();
            } else if !self.outputs.contains(&output.name) {
                continue;
            }
            program.outputs.push(output);
            program.graph.outputs.push(value);
        }
        pool_attended_tokens(&mut program);
        millrace_formats::Callee {
            model: self.pin.model.clone(),
            version: self.pin.version,
            program,
            reshape_inputs: self.reshape_inputs.clone(),
            reshape_outputs: self.reshape_outputs.clone(),
            quantize: self.recipe.options.quantize,
        }
    }
}

/// A call has no prompt to leave out of the pooling, but may have padding.
fn pool_attended_tokens(program: &mut Program) {
    let find = |name| program.inputs.iter().position(|input| input.name == name);
    let Some(pooled) = find(POOLING_MASK) else { return };
    let Some(attended) = find("attention_mask") else {
        program.inputs[pooled].default = Some(1);
        return;
    };
    let (graph, cast) = (&mut program.graph, Op::new("Cast").with("to", DType::I64.onnx_code()));
    graph.nodes.insert(0, Node::new(cast, [graph.inputs[attended]], graph.inputs[pooled]));
    graph.inputs.remove(pooled);
    program.inputs.remove(pooled);
}

/// These callees and all that they reach, each once, and after those that it calls.
pub fn reached(callees: &[Arc<Callee>]) -> Vec<&Callee> {
    fn visit<'a>(callees: &'a [Arc<Callee>], seen: &mut HashSet<&'a Pin>, found: &mut Vec<&'a Callee>) {
        for callee in callees {
            if seen.insert(&callee.pin) {
                visit(&callee.recipe.callees, seen, found);
                found.push(callee);
            }
        }
    }
    let mut found = Vec::new();
    visit(callees, &mut HashSet::new(), &mut found);
    found
}
