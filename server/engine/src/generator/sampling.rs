//! What goes into a step plan, and how its outputs become each sequence's tokens.

use std::ops::Range;

use futures_util::FutureExt;
use futures_util::future::join_all;
use millrace_generation::{Generator, Output, SequenceId, Step};
use millrace_ir::{Axis, Plan, Tensor, step};

use super::driver::Driver;
use crate::catalog::Version;
use crate::scheduler::Finished;

/// So many rows are worth a lane of their own.
const ROWS_A_LANE: usize = 8;

/// One sequence's rows of a step.
struct Rows {
    id: SequenceId,
    range: Range<usize>,
    generator: Generator,
}

/// The size of one row of logits.
pub(super) fn row_bytes(plan: &Plan) -> usize {
    match plan.outputs[0].shape.as_deref() {
        Some([_, Axis::Fixed(logits)]) => logits * size_of::<f32>(),
        _ => 0,
    }
}

impl Driver {
    /// The step may be abandoned afterwards, and its rows scheduled again.
    pub(super) async fn step_inputs(&mut self, _: &Version, _: &Plan, step: &Step) -> Vec<(String, Tensor)> {
        let vector = |name: &str, elements: &Vec<i64>| (name.to_owned(), Tensor::vector(elements.clone()));
        vec![
            vector(step::TOKENS, &step.tokens),
            vector(step::POSITIONS, &step.positions),
            vector(step::SEQUENCES, &step.sequences),
            (step::PAGES.to_owned(), Tensor::from_vec(step.pages_shape.into(), step.pages.clone())),
            vector(step::ROWS, &step.rows),
        ]
    }

    /// Gives each sequence its rows of logits, on lanes, and sends out what comes of them.
    pub(super) async fn sample(
        &mut self,
        version: &Version,
        step: &Step,
        Finished { mut outputs, charge, .. }: Finished,
    ) {
        let (logits, mut first, mut all) = (outputs.remove(0), 0, Vec::new());
        for rows in step.row_sequences.chunk_by(|one, other| one == other) {
            let generator = self.sequences.get_mut(&rows[0]).and_then(|sequence| sequence.generator.take());
            all.extend(generator.map(|generator| Rows { id: rows[0], range: first..first + rows.len(), generator }));
            first += rows.len();
        }
        let cpu = self.runner.scheduler.cpu().clone();
        let (each, mut parts) = (all.len().div_ceil(cpu.lanes()).max(ROWS_A_LANE), Vec::new());
        while !all.is_empty() {
            let (part, logits) = (Vec::from_iter(all.drain(..each.min(all.len()))), logits.clone());
            let ids = Vec::from_iter(part.iter().map(|rows| rows.id));
            let work = move || Vec::from_iter(part.into_iter().map(|rows| rows.read(&logits)));
            // It goes before the model's other work, since every stream waits for it.
            parts.push(cpu.compute(&version.queue, 0, work).map(|sampled| (ids, sampled)));
        }
        for (ids, sampled) in join_all(parts).await {
            match sampled {
                Ok(sampled) => {
                    sampled.into_iter().for_each(|(rows, outputs)| self.send(rows.id, rows.generator, outputs))
                }
                Err(error) => ids.into_iter().for_each(|id| self.fail(id, error.clone())),
            }
        }
        drop(charge);
    }
}

impl Rows {
    fn read(mut self, logits: &Tensor) -> (Self, millrace_ir::Result<Vec<Output>>) {
        let rows = logits.data::<f32>().chunks(logits.shape()[1].max(1)).skip(self.range.start).take(self.range.len());
        let outputs = rows.map(|row| self.generator.advance(row)).collect();
        (self, outputs)
    }
}
