//! Where a request's time goes, step by step.
//!
//! Only steps that run on the host are recorded. Those on a device are enqueued, and have no time of their own here.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use millrace_ir::{Block, Plan, Result, Step, StepKind};
use millrace_ops::{Inputs, NoBlocks};

use crate::run::Run;
use crate::scope::Scope;

/// Filled in by the run of a request whose [`crate::Control`] holds it. That request should run alone.
#[derive(Debug, Default)]
pub struct Profile(Mutex<Records>);

#[derive(Debug, Default)]
struct Records {
    plan: Option<Arc<Plan>>,
    /// By the step's address in the plan.
    steps: HashMap<usize, StepRecord>,
    total: Duration,
}

/// Sums over a step's runs, of which it has several in a loop's body.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StepRecord {
    pub runs: u64,
    /// Without that of the steps in its blocks.
    pub time: Duration,
    /// As [`millrace_ops::Operator::operations`] counts them.
    pub operations: u64,
    /// Of its operands and results, each counted once and whole.
    pub bytes: u64,
    /// In its last run.
    pub operand_shapes: Vec<Vec<usize>>,
}

impl Profile {
    /// Visits the steps that ran, in the plan's order. Those of a step's blocks follow it, one level deeper.
    pub fn visit(&self, mut visitor: impl FnMut(&Block, &Step, usize, &StepRecord)) {
        let records = self.records();
        if let Some(plan) = &records.plan {
            records.visit(&plan.root, 0, &mut visitor);
        }
    }

    pub(crate) fn clear(&self) {
        *self.records() = Records::default();
    }

    /// Records `work`, which runs step `index`.
    #[cold]
    pub(crate) fn record(
        &self,
        run: &Run<'_, '_>,
        index: usize,
        scope: &mut Scope<'_>,
        work: impl FnOnce(&mut Scope<'_>) -> Result<()>,
    ) -> Result<()> {
        let (site, step) = (run.site, &run.site.block.steps[index]);
        if step.kind != StepKind::Compute {
            return work(scope);
        }
        let (earlier, started) = (self.records().total, Instant::now());
        work(scope)?;
        let elapsed = started.elapsed();

        let operands: Vec<_> = (0..step.inputs.len()).map(|at| run.operand(index, at, scope, None)).collect();
        let result = step.outputs.first().and_then(|&result| scope.shape(result)).unwrap_or_default();
        let operations = site.prepared.steps[index].operator.operations(&Inputs::new(&operands, &NoBlocks), result);
        let bytes = |value| Some(scope.shape(value)?.iter().product::<usize>() * site.block.fact(value).dtype.size());
        let bytes: usize = step.operands().chain(step.outputs.iter().copied()).filter_map(bytes).sum();

        let mut records = self.records();
        let time = elapsed.saturating_sub(records.total - earlier);
        records.total += time;
        records.plan.get_or_insert_with(|| site.model.plan.clone());
        let record = records.steps.entry(address(step)).or_default();
        record.runs += 1;
        record.time += time;
        record.operations = record.operations.saturating_add(operations);
        record.bytes = record.bytes.saturating_add(bytes as u64);
        record.operand_shapes = operands.iter().flatten().map(|operand| operand.shape.to_vec()).collect();
        Ok(())
    }

    fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Records {
    fn visit(&self, block: &Block, depth: usize, visitor: &mut impl FnMut(&Block, &Step, usize, &StepRecord)) {
        for step in &block.steps {
            if let Some(record) = self.steps.get(&address(step)) {
                visitor(block, step, depth, record);
                step.blocks.iter().for_each(|nested| self.visit(nested, depth + 1, visitor));
            }
        }
    }
}

fn address(step: &Step) -> usize {
    std::ptr::from_ref(step).addr()
}
