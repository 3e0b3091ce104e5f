//! Turns a decoder that takes past tensors and gives present ones into the program of a step.
//!
//! The decoder's graph is inferred for one sequence with no padding, and then probed at many lengths of the past and of
//! the new tokens. That shows where each value has its tokens, which values are positions, and what each mask hides.
//! Node by node, it is then drawn again with all tokens on the first axis. A node that no rule shows to be a function
//! of one token, or causal attention, is refused.

mod attention;
mod builder;
mod caches;
mod masks;
mod positions;
mod probes;
mod signature;
mod tokenwise;
mod translate;

use std::collections::BTreeSet;

use millrace_ir::{Error, ErrorKind, Graph, Op, Program, Result, Target, Value};
use millrace_ops::fused::Attention;

use self::builder::Builder;
use self::probes::{Calls, Probes};
use self::signature::Decoder;
use self::translate::{Translation, Translator};
use crate::constants::Constants;
use crate::passes::dead;
use crate::place::Policy;
use crate::{halves, infer, reserve_tables};

/// The longest context that is probed, and so allowed.
const LONG_CONTEXT: usize = 1 << 17;
/// For a decoder whose masks are too large at that length, as they are if it cuts them from a square of all positions.
const SHORT_CONTEXT: usize = 1 << 11;

pub struct Paged {
    /// It has the decoder's literals, so its plan is loaded from the decoder.
    pub program: Program,
    pub max_context: usize,
}

/// Whether the signature is a decoder's: token ids and past tensors in, logits and present tensors out.
///
/// Only compiling with [`crate::Options::paged`] shows whether it can generate.
pub fn is_decoder(program: &Program) -> bool {
    Decoder::of(program).is_some()
}

/// `None` for a program that is a step already. If it `widens`, 16-bit floats are computed in FP32.
pub fn page(program: &Program, widens: bool) -> Result<Option<Paged>> {
    if program.graph.nodes.iter().any(|node| node.op.writes_resident()) {
        return Ok(None);
    }
    let paged = match Decoder::of(program) {
        Some(decoder) => Pager { program, decoder: &decoder, widens }.page(decoder.calls, LONG_CONTEXT),
        None => refuse("a decoder takes token ids and past tensors, and gives logits and present tensors"),
    };
    // The program may well be valid, and run as it is written.
    paged.map(Some).map_err(|error| match error.within("the model cannot generate") {
        error if error.kind == ErrorKind::Internal => error,
        error => Error::unsupported(error.message),
    })
}

struct Pager<'a> {
    program: &'a Program,
    decoder: &'a Decoder,
    widens: bool,
}

impl Pager<'_> {
    fn page(&self, calls: Calls, context: usize) -> Result<Paged> {
        self.attempt(calls, context).or_else(|error| match error.kind {
            ErrorKind::TooLarge if context == LONG_CONTEXT => self.page(calls, SHORT_CONTEXT),
            // Some graphs fail on several tokens after a past, since they are only ever given a prompt or one token.
            ErrorKind::InvalidProgram if calls == Calls::Any => self.page(Calls::Continuing, context),
            _ => Err(error),
        })
    }

    fn attempt(&self, calls: Calls, context: usize) -> Result<Paged> {
        let mut builder = Builder::new(&self.program.literals, context);
        let mut translate = |calls, known: Option<&Translation>| {
            let mut constants = Constants::new(&self.program.literals)?;
            let graph = self.inferred(calls, &mut constants)?;
            let probes = Probes::new(&graph, &mut constants, calls, builder.context)?;
            Translator::new(&graph, probes, &mut builder, known).translate()
        };
        let translation = translate(calls, None)?;
        if calls == Calls::Continuing && translate(Calls::First, Some(&translation))? != translation {
            return refuse("it does not compute the same for a prompt as for later tokens");
        }
        let max_context = builder.context;
        Ok(Paged { program: builder.finish(translation.logits)?, max_context })
    }

    /// The graph for one sequence, with composite operators as their parts and only what the outputs need.
    fn inferred(&self, calls: Calls, constants: &mut Constants<'_>) -> Result<Graph> {
        let mut graph = self.program.graph.copied();
        if self.widens {
            reserve_tables(&graph);
            halves::widen(&mut graph, self.program, &[], constants);
        }
        let inputs = self.decoder.keep_to_one_sequence(&mut graph, self.program, calls)?;
        let policy = Policy { target: &WholeAttention, cpu_ops: &BTreeSet::new() };
        reserve_tables(&graph);
        infer::infer(&mut graph, &inputs, constants, policy, true, false)?;
        reserve_tables(&graph);
        dead::prune(&mut graph);
        Ok(graph)
    }
}

/// Keeps attention operators whole, whatever the plan's own target has kernels for.
struct WholeAttention;

impl Target for WholeAttention {
    fn name(&self) -> &str {
        "paging"
    }

    fn supports(&self, op: &Op, _: &[Option<&Value>]) -> bool {
        Attention::of(op).is_some()
    }
}

fn refuse<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::unsupported(why))
}
