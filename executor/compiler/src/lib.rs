//! Turns a graph into a plan, one file a pass.

#![forbid(unsafe_code)]

mod constants;
mod editor;
mod explain;
mod halves;
mod infer;
mod lower;
mod paging;
mod passes;
mod place;
mod precision;
mod resident;
mod sampling;
mod schedule;
mod shard;
mod signature;
mod sizes;
mod verify;

use std::collections::{BTreeMap, BTreeSet};

pub use millrace_ir::Quantize;
use millrace_ir::heap;
use millrace_ir::{DType, Device, Error, Graph, Order, Plan, Program, Result, Target, ensure};
use millrace_ops::collective::is_rank;

use crate::constants::Constants;
pub use crate::explain::{ExplainedStep, ExplainedTransfer, Explanation, explain, explain_step};
pub use crate::paging::is_decoder;
use crate::passes::{Context, FUSION, Pass, RECOGNITION};
use crate::place::Policy;

/// The most that one stage's tables take for each node and each value.
const TABLE_BYTES: usize = 384;

/// The settings that affect compiling.
#[derive(Clone, Debug)]
pub struct Options {
    pub order: Order,
    /// By node name, for [`Order::Priority`].
    pub priorities: BTreeMap<String, i64>,
    /// The sizes of named dimensions for which devices, order and packing are chosen.
    pub typical_dims: BTreeMap<String, usize>,
    /// Operator types, as the program spells them, that are kept off a GPU.
    pub cpu_ops: BTreeSet<String>,
    /// Inputs, each with the output that the server will feed back to it.
    pub state: Vec<(String, String)>,
    pub quantize: Quantize,
    /// FP16 or BF16, in which a GPU then does an FP32 program's products and the work between them. The CPU ignores it.
    pub half: Option<DType>,
    /// Makes a [step plan](millrace_ir::step) of a [decoder](is_decoder), and refuses any other program as unsupported,
    /// unless it is a step already.
    pub paged: bool,
    /// Makes a step plan [choose its tokens](Plan::sampled_logits), if the target has a kernel for that.
    pub samples: bool,
    /// The plan is for this one of the `ranks` devices that run each request together.
    pub rank: u32,
    pub ranks: u32,
}

impl Default for Options {
    fn default() -> Self {
        let (order, priorities, typical_dims, cpu_ops, state, quantize) = Default::default();
        Self {
            order,
            priorities,
            typical_dims,
            cpu_ops,
            state,
            quantize,
            half: None,
            paged: false,
            samples: false,
            rank: 0,
            ranks: 1,
        }
    }
}

/// It charges the thread's [budget](heap::within), which can end it but never changes the plan.
pub fn compile(program: &Program, options: &Options, target: &dyn Target) -> Result<Plan> {
    compile_with(program, options, target, true)
}

/// A plan that runs every node as it was written, against which tests compare optimised ones.
pub fn compile_unoptimised(program: &Program, options: &Options, target: &dyn Target) -> Result<Plan> {
    compile_with(program, options, target, false)
}

fn compile_with(program: &Program, options: &Options, target: &dyn Target, optimise: bool) -> Result<Plan> {
    let policy = Policy { target, cpu_ops: &options.cpu_ops };
    reserve_tables(&program.graph);
    let widens = optimise && target.device() == Device::Cpu;
    let paged = if options.paged { paging::page(program, widens)? } else { None };
    let (program, max_context) = paged.as_ref().map_or((program, None), |it| (&it.program, Some(it.max_context)));
    let needs = program.graph.needs()?;
    let Options { rank, ranks, order, .. } = *options;
    ensure!(rank < ranks, "there is no rank {rank} among {ranks}");
    let has_encoder = resident::has_encoder(&program.graph);
    if has_encoder && ranks > 1 {
        return Err(Error::unsupported(format!("settings: ranks is {ranks}, but an encoder-decoder generates on one")));
    }
    let infer = |mut graph, lenient| {
        let (mut constants, inputs) = (Constants::new(&program.literals)?, signature::input_facts(&program.inputs));
        if widens {
            reserve_tables(&graph);
            halves::widen(&mut graph, program, &options.state, &mut constants);
        }
        reserve_tables(&graph);
        infer::infer(&mut graph, &inputs, &mut constants, policy, optimise, lenient)?;
        verify_in_tests(&graph, "inference").map(|()| (graph, constants))
    };
    let mut graph = program.graph.copied();
    let mut common_outputs = None;
    if ranks > 1 {
        shard::agreement::fix(&mut graph, ranks)?;
        // What holds for any rank decides whether the program is valid, and what its signature is.
        if shard::has(&graph, is_rank) {
            common_outputs = Some(signature::outputs(program, &infer(graph.copied(), false)?.0)?);
        }
    }
    shard::specialise(&mut graph, rank);
    let (mut graph, mut constants) = infer(graph, common_outputs.is_some())?;
    let outputs = common_outputs.map_or_else(|| signature::outputs(program, &graph), Ok)?;

    let mut context = Context { constants: &mut constants, policy };
    let mut unsharded = Vec::new();
    if optimise {
        apply(RECOGNITION, &mut graph, &mut context)?;
        if ranks > 1 && !shard::is_spelled_out(&program.graph) {
            reserve_tables(&graph);
            unsharded = shard::shard(&mut graph, &mut context, rank, ranks)?;
            verify_in_tests(&graph, "sharding")?;
        }
        apply(FUSION, &mut graph, &mut context)?;
        reserve_tables(&graph);
        passes::quantize::apply(&mut graph, &mut context, options.quantize);
        verify_in_tests(&graph, "quantising")?;
        reserve_tables(&graph);
        precision::apply(&mut graph, &mut context, program, options)?;
        verify_in_tests(&graph, "choosing float types")?;
        apply(passes::LAST, &mut graph, &mut context)?;
    }

    let mut signature = sampling::Signature { inputs: program.inputs.clone(), outputs, needs };
    // The rules of transcribing read whole rows of logits.
    let sampled_logits =
        if options.samples && !has_encoder { sampling::append(&mut graph, &mut signature, target)? } else { None };
    let sampling::Signature { inputs, outputs, needs } = signature;

    reserve_tables(&graph);
    let (size, mut resident) = (graph.size(), resident::declare(&graph)?);
    let mut root = lower::lower(graph, &constants)?;
    let constants = constants.finish(&mut root);
    heap::reserve(size * TABLE_BYTES);
    let named = sizes::named_symbols(&root, &inputs, &options.typical_dims);
    place::place(&mut root, &named, policy);
    resident::follow_steps(&mut resident, &root);
    lower::schedule(&mut root, &named, options);
    let target = target.name().to_owned();
    Ok(Plan {
        target,
        order,
        rank,
        ranks,
        unsharded,
        inputs,
        outputs,
        needs,
        resident,
        max_context,
        sampled_logits,
        constants,
        root,
    })
}

/// Charges, before a stage starts, the tables that it makes of the whole graph.
fn reserve_tables(graph: &Graph) {
    heap::reserve(graph.size() * TABLE_BYTES);
}

fn apply(passes: &[Pass], graph: &mut Graph, context: &mut Context<'_, '_>) -> Result<()> {
    passes.iter().try_for_each(|pass| {
        reserve_tables(graph);
        pass.apply(graph, context);
        verify_in_tests(graph, pass.name)
    })
}

fn verify_in_tests(graph: &Graph, pass: &str) -> Result<()> {
    if cfg!(debug_assertions) {
        verify::verify(graph).map_err(|error| error.within(format_args!("after {pass}")))
    } else {
        Ok(())
    }
}
