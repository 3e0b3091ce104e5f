//! A plan as users read it.

use std::collections::{BTreeMap, HashSet};

use millrace_ir::heap;
use millrace_ir::{Axis, Block, ConstId, Device, Error, ErrorKind, Order, Plan, Result, Step, StepKind};
use millrace_ops::fused::{ChannelsLast, Linear, Lookup, Pointwise, Sliced};

use crate::{Options, schedule, sizes};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    /// In running order, without transfers, views and arithmetic on shapes.
    pub steps: Vec<ExplainedStep>,
    /// For each of them, the step results that are needed while it runs, its own included.
    pub live_bytes: Vec<u64>,
    /// The device of each region.
    pub regions: Vec<Device>,
    /// Copies between regions, without those of inputs and outputs.
    pub transfers: Vec<ExplainedTransfer>,
    /// This and the sizes that follow count both devices.
    pub peak_live_bytes: u64,
    pub arena_bytes: u64,
    pub weights_bytes: u64,
    /// The sum of all step results: what a run would take if no memory were reused.
    pub total_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExplainedStep {
    pub op: String,
    pub nodes: Vec<String>,
    /// The models and versions that those are from, each once. `None` is the program itself.
    pub models: Vec<Option<(String, u64)>>,
    pub merged: bool,
    pub device: Device,
    /// A position in [`Explanation::regions`].
    pub region: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExplainedTransfer {
    pub value: String,
    pub from: Device,
    pub to: Device,
}

/// Describes a plan that was compiled with `options`, as it would run in `order`, sized by `dims` and otherwise by the
/// typical dimensions.
pub fn explain(plan: &Plan, options: &Options, order: Order, dims: &BTreeMap<String, usize>) -> Result<Explanation> {
    check_names(plan, dims)?;
    let size = plan.root.steps.len() + plan.root.values.len();
    heap::reserve(size * crate::TABLE_BYTES * if order == plan.order { 1 } else { 4 });
    let bytes_at = |block: &Block, dims| sizes::typical_bytes(block, &sizes::named_symbols(block, &plan.inputs, dims));
    let mut reordered;
    let mut block = &plan.root;
    // Another order is computed only when it is asked for.
    if order != plan.order {
        reordered = block.clone();
        let typical = bytes_at(&reordered, &options.typical_dims);
        schedule::order_steps(&mut reordered, &typical, order, &options.priorities);
        schedule::assign_buffers(&mut reordered, &typical);
        block = &reordered;
    }
    let all_dims = options.typical_dims.clone().into_iter().chain(dims.clone()).collect();
    let bytes = bytes_at(block, &all_dims);
    let computing = block.steps.iter().filter(|step| step.kind == StepKind::Compute);
    let steps: Vec<_> = computing.map(|step| explain_step(block, step)).collect();
    let results = block.steps.iter().filter(|step| step.kind.has_buffers()).flat_map(|step| &step.outputs);
    let arena = block.lay_out(|value| bytes[value.index()].try_into().unwrap_or(usize::MAX));
    let loads = block.steps.iter().zip(schedule::live_bytes(block, &bytes));
    let mut used = HashSet::new();
    collect_constants(block, &mut used);
    Ok(Explanation {
        regions: block.regions.iter().filter(|_| !steps.is_empty()).map(|region| region.device).collect(),
        steps,
        live_bytes: loads.filter(|(step, _)| step.kind == StepKind::Compute).map(|(_, load)| load).collect(),
        transfers: transfers(block),
        peak_live_bytes: schedule::peak_live_bytes(block, &bytes),
        arena_bytes: arena.map_or(u64::MAX, |(_, [host, gpu])| host.saturating_add(gpu) as u64),
        weights_bytes: used.into_iter().map(|(id, _)| plan.constants[id.index()].size_bytes() as u64).sum(),
        total_bytes: results.map(|it| bytes[it.index()]).fold(0, u64::saturating_add),
    })
}

fn check_names(plan: &Plan, dims: &BTreeMap<String, usize>) -> Result<()> {
    let axes = plan.inputs.iter().flat_map(|input| input.shape.iter().flatten());
    let mut names: Vec<_> =
        axes.filter_map(|axis| if let Axis::Named(name) = axis { Some(name.as_str()) } else { None }).collect();
    names.sort_unstable();
    names.dedup();
    let Some(stray) = dims.keys().find(|name| !names.contains(&name.as_str())) else { return Ok(()) };
    let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    Err(Error::new(
        ErrorKind::InvalidRequest,
        format!("no input has a dimension named '{stray}'; the model has {known}"),
    ))
}

fn collect_constants(block: &Block, used: &mut HashSet<(ConstId, Device)>) {
    used.extend(block.values.iter().filter_map(|value| Some((value.constant?, value.device))));
    block.steps.iter().flat_map(|step| &step.blocks).for_each(|nested| collect_constants(nested, used));
}

fn transfers(block: &Block) -> Vec<ExplainedTransfer> {
    let bases = block.bases();
    let (mut made_in, mut last_read_in) = (vec![None; block.values.len()], vec![None; block.values.len()]);
    for step in block.steps.iter().filter(|step| step.kind == StepKind::Compute) {
        step.outputs.iter().for_each(|result| made_in[result.index()] = step.region);
        step.operands().for_each(|operand| last_read_in[bases[operand.index()].index()] = step.region);
    }
    let between_regions = |step: &Step| {
        let (original, copy) = (step.inputs[0]?, step.outputs[0]);
        (made_in[original.index()]? != last_read_in[copy.index()]?).then(|| ExplainedTransfer {
            value: block.value(original).name.clone(),
            from: block.value(original).device,
            to: block.value(copy).device,
        })
    };
    block.steps.iter().filter(|step| step.kind == StepKind::Transfer).filter_map(between_regions).collect()
}

pub fn explain_step(block: &Block, step: &Step) -> ExplainedStep {
    // These fused operators are their main node with others around it. The rest have names of their own.
    let sliced = Sliced::of(&step.op);
    let op = sliced.as_ref().map_or(&step.op, |sliced| &sliced.inner);
    let led_by_a_node = Linear::of(op).is_some()
        || Lookup::of(op).is_some()
        || ChannelsLast::of(op).is_some()
        || Pointwise::of(op).is_some();
    let op = step.origins.first().filter(|_| led_by_a_node).map_or(&op.name, |origin| &origin.op);
    let mut origins: Vec<_> = step.origins.iter().collect();
    origins.sort_by_key(|origin| origin.position);
    let mut seen = HashSet::new();
    let models = origins.iter().map(|origin| origin.callee.as_ref().map(|it| (&it.model, it.version)));
    let models = models.filter(|model| seen.insert(*model));
    ExplainedStep {
        models: models.map(|model| model.map(|(name, version)| (name.clone(), version))).collect(),
        op: op.clone(),
        nodes: origins.iter().map(|origin| origin.name.clone()).collect(),
        merged: step.row_axes > 0,
        device: block.device(step),
        region: step.region.unwrap_or(0) as usize,
    }
}
