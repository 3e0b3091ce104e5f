//! What goes into a step plan, and how its output becomes each sequence's tokens.
//!
//! A plan either gives logits, which are sampled on lanes unless they are few and the draw is greedy, or is given its
//! rows' draws and samples for itself. Then only grammars and other slow work on a reply need a lane.

use std::ops::Range;

use futures_util::FutureExt;
use futures_util::future::join_all;
use millrace_generation::{Generator, Next, Output, SequenceId, Step};
use millrace_ir::{Axis, Error, Plan, Tensor, step};
use millrace_sampling::{Draw, Draws, read_drawn};

use super::driver::Driver;
use super::prompt::Decoder;
use crate::catalog::Version;
use crate::scheduler::Finished;

/// So many rows are worth a lane of their own.
const ROWS_A_LANE: usize = 8;
/// The largest of so few is found in less time than it takes to wake a lane and be woken by it.
const FEW_LOGITS: usize = 1 << 17;
/// Of one step, if they are its output, and if they stay on a GPU. There, sampling takes twice as much again.
const MOST_LOGITS_BYTES: usize = 32 << 20;
const MOST_SAMPLED_BYTES: usize = 256 << 20;

/// One sequence's rows of a step.
struct Rows {
    id: SequenceId,
    range: Range<usize>,
    /// The token of each row.
    tokens: Vec<u32>,
    generator: Decoder,
}

/// What came of one sequence's rows, and the error that then ended it.
pub(super) struct Read {
    pub outputs: Vec<Output>,
    pub error: Option<Error>,
}

impl From<millrace_ir::Result<Vec<Output>>> for Read {
    fn from(outputs: millrace_ir::Result<Vec<Output>>) -> Self {
        match outputs {
            Ok(outputs) => Self { outputs, error: None },
            Err(error) => Self { outputs: Vec::new(), error: Some(error) },
        }
    }
}

/// How many rows of logits a step may have.
pub(super) fn most_rows(plan: &Plan) -> usize {
    let (bytes, logits) = match (plan.sampled_logits, plan.outputs[0].shape.as_deref()) {
        (Some(logits), _) => (MOST_SAMPLED_BYTES, logits),
        (None, Some(&[_, Axis::Fixed(logits)])) => (MOST_LOGITS_BYTES, logits),
        _ => return usize::MAX,
    };
    bytes / size_of::<f32>() / logits.max(1)
}

/// Each sequence that has rows in the step, with those rows.
fn ranges(step: &Step) -> impl Iterator<Item = (SequenceId, Range<usize>)> {
    step.row_sequences.chunk_by(|one, other| one == other).scan(0, |end, rows| {
        *end += rows.len();
        Some((rows[0], *end - rows.len()..*end))
    })
}

impl Driver {
    /// The step may be abandoned afterwards, and its rows scheduled again.
    pub(super) async fn step_inputs(&mut self, version: &Version, plan: &Plan, step: &Step) -> Vec<(String, Tensor)> {
        let vector = |name: &str, elements: &Vec<i64>| (name.to_owned(), Tensor::vector(elements.clone()));
        let mut inputs = vec![
            vector(step::POSITIONS, &step.positions),
            vector(step::SEQUENCES, &step.sequences),
            (step::PAGES.to_owned(), Tensor::from_vec(step.pages_shape.into(), step.pages.clone())),
        ];
        if step.encodes() {
            let encoded = self.sequences.get(&step.members[0]).and_then(|sequence| sequence.encoded.as_ref());
            inputs.extend(encoded.map(|encoded| (step::SOURCE.to_owned(), encoded.input.clone())));
            return inputs;
        }
        inputs.extend([vector(step::TOKENS, &step.tokens), vector(step::ROWS, &step.rows)]);
        if plan.sampled_logits.is_some() {
            inputs.extend(self.draws(version, step).await.into_inputs());
        }
        inputs
    }

    async fn draws(&mut self, version: &Version, step: &Step) -> Draws {
        let unprepared = self.take_rows(step, |it| it.text().is_some_and(|generator| !generator.is_prepared()));
        let prepare = |rows: &mut Rows| rows.generator.text().into_iter().for_each(Generator::prepare);
        for (Rows { id, generator, .. }, ()) in self.on_lanes(version, unprepared, prepare).await {
            if let Some(sequence) = self.sequences.get_mut(&id) {
                sequence.generator = Some(generator);
            }
        }
        let mut draws = Draws::default();
        for (id, range) in ranges(step) {
            let generator = self.sequences.get_mut(&id).and_then(|sequence| sequence.generator.as_mut()?.text());
            // Nobody reads the rows of a sequence that has just failed.
            let all = generator.into_iter().flat_map(Generator::draws).chain(std::iter::repeat(Draw::greedy(1)));
            all.take(range.len()).for_each(|draw| draws.push(&draw));
        }
        draws
    }

    /// Gives each sequence its rows of the output, and sends out what comes of them.
    pub(super) async fn sample(&mut self, version: &Version, step: &Step, finished: Finished) {
        let Finished { mut outputs, charge, .. } = finished;
        let output = outputs.remove(0);
        let is_drawn = !output.dtype().is_float();
        let is_small = output.view().len() <= FEW_LOGITS;
        let is_quick = |it: &mut Decoder| {
            it.text().is_some_and(|text| text.is_quick() && (is_drawn || (is_small && text.is_greedy())))
        };
        let read = move |rows: &mut Rows| if is_drawn { rows.accept(&output).into() } else { rows.advance(&output) };
        for mut rows in self.take_rows(step, is_quick) {
            let read = read(&mut rows);
            self.send(rows.id, rows.generator, read);
        }
        let others = self.take_rows(step, |generator| !is_quick(generator));
        for (rows, read) in self.on_lanes(version, others, read).await {
            self.send(rows.id, rows.generator, read);
        }
        drop(charge);
    }

    fn take_rows(&mut self, step: &Step, is_wanted: impl Fn(&mut Decoder) -> bool) -> Vec<Rows> {
        let take = |(id, range): (_, Range<usize>)| {
            let generator = self.sequences.get_mut(&id)?.generator.take_if(&is_wanted)?;
            Some(Rows { id, tokens: range.clone().map(|row| step.row_token(row)).collect(), range, generator })
        };
        ranges(step).filter_map(take).collect()
    }

    /// Sequences whose work fails are ended, and left out.
    async fn on_lanes<T: Send + 'static>(
        &mut self,
        version: &Version,
        mut all: Vec<Rows>,
        work: impl Fn(&mut Rows) -> T + Clone + Send + 'static,
    ) -> Vec<(Rows, T)> {
        let cpu = self.runner.scheduler.cpu().clone();
        let (each, mut parts, mut done) = (all.len().div_ceil(cpu.lanes()).max(ROWS_A_LANE), Vec::new(), Vec::new());
        while !all.is_empty() {
            let (mut part, work) = (Vec::from_iter(all.drain(..each.min(all.len()))), work.clone());
            let ids = Vec::from_iter(part.iter().map(|rows| rows.id));
            let work = move || (Vec::from_iter(part.iter_mut().map(work)), part);
            // It goes before the model's other work, since every stream waits for it.
            parts.push(cpu.compute(&version.queue, 0, work).map(|outcome| (ids, outcome)));
        }
        for (ids, outcome) in join_all(parts).await {
            match outcome {
                Ok((results, part)) => done.extend(part.into_iter().zip(results)),
                Err(error) => ids.into_iter().for_each(|id| self.fail(id, error.clone())),
            }
        }
        done
    }
}

impl Rows {
    /// Verifies a draft: its next row counts only if this one gave that row's token.
    fn advance(&mut self, logits: &Tensor) -> Read {
        let rows = logits.data::<f32>().chunks(logits.shape()[1].max(1)).skip(self.range.start);
        let mut outputs = Vec::<Output>::new();
        for (row, &token) in rows.zip(&self.tokens) {
            if outputs.last().is_some_and(|last| ![Next::Prompt, Next::Token(token)].contains(&last.next)) {
                break;
            }
            match self.generator.advance(row) {
                Ok(output) => outputs.push(output),
                Err(error) => return Read { outputs, error: Some(error) },
            }
        }
        Read { outputs, error: None }
    }

    fn accept(&mut self, drawn: &Tensor) -> millrace_ir::Result<Vec<Output>> {
        let rows = drawn.data::<u32>().chunks(drawn.shape()[1]).skip(self.range.start).take(self.range.len());
        let generator = self.generator.text().ok_or_else(|| Error::internal("the plan has sampled speech"))?;
        let has_logprobs = generator.has_logprobs();
        let outputs = rows.map(|row| generator.accept(read_drawn(row, has_logprobs))).collect();
        // This spares the next step a visit to a lane.
        generator.prepare();
        outputs
    }
}
