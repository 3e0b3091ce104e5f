//! Chooses each row's token where its logits are.

use millrace_ir::{DType, Dim, Op, Result, Shape, ensure, heap, show_shape};
use millrace_sampling::{DRAW_WORDS, DRAWN_WORDS, read_draw, write_drawn};

use crate::pace::Pace;
use crate::{Facts, Inferred, Inputs, Operator, Output, Types};

/// Takes FP32 logits `[R, V]` and the draws, lists and top of [`millrace_ir::step`], and gives what is drawn.
///
/// A row's fault, a draw that makes no sense included, is in that row's result, and does not fail the step.
#[derive(Clone, Copy, Debug)]
pub struct Sample;

impl Sample {
    pub const DRAW_WORDS: usize = DRAW_WORDS;
    pub const DRAWN_WORDS: usize = DRAWN_WORDS;
    /// The most likeliest tokens that a result may have room for.
    pub const MOST_TOP: usize = 64;

    pub fn op(self) -> Op {
        Op::fused("Sample")
    }
}

impl Operator for Sample {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::F32)?;
        (1..4).try_for_each(|index| operands.exactly(index, DType::U32).map(drop))?;
        Ok(vec![DType::U32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (logits, draws, top) = (operands.shape(0)?, operands.shape(1)?, operands.shape(3)?);
        ensure!(logits.len() == 2, "the logits have shape {}, but must have 2 axes", show_shape(logits));
        let rows = &logits[0];
        ensure!(
            matches!(draws, [count, words] if !count.differs(rows) && !words.differs(&DRAW_WORDS.into())),
            "the draws have shape {}, but must be {rows} rows of {DRAW_WORDS} words",
            show_shape(draws)
        );
        ensure!(operands.shape(2)?.len() == 1, "the lists must have 1 axis");
        let is_few = |count: &Dim| count.size().is_none_or(|count| count <= Self::MOST_TOP);
        ensure!(
            matches!(top, [count, _] if is_few(count)),
            "top has shape {}, but must have 2 axes and at most {} rows",
            show_shape(top),
            Self::MOST_TOP
        );
        Ok(vec![vec![rows.clone(), top[0].clone() * 2 + DRAWN_WORDS]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (logits, draws, lists) = (operands.get(0)?, operands.get(1)?, operands.get(2)?);
        let (width, top, mut pace) = (logits.shape[1], operands.get(3)?.shape[0], Pace::new(operands));
        // A copy of a row, and at worst a growing list of all its places and values.
        heap::reserve_for::<[f32; 8]>(width);
        let drawn = results[0].data::<u32>()?.chunks_mut(DRAWN_WORDS + 2 * top);
        for (row, (words, drawn)) in draws.data::<u32>().as_chunks().0.iter().zip(drawn).enumerate() {
            pace.spend(width + lists.len())?;
            let logits = &logits.data::<f32>()[row * width..][..width];
            write_drawn(&read_draw(words, lists.data(), top).and_then(|draw| draw.sample(logits)), drawn);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;
    use millrace_sampling::{Draw, Draws, Fault};

    use super::*;
    use crate::testing::{Case, case, check, counting, floats};

    fn sampled(logits: Tensor, all: &[Draw<'_>]) -> Case {
        let mut draws = Draws::default();
        all.iter().for_each(|draw| draws.push(draw));
        case(Sample.op(), [logits].into_iter().chain(draws.into_inputs().map(|(_, tensor)| tensor)))
    }

    #[test]
    fn each_row_has_its_own_token_or_fault() {
        let (greedy, never) = (Draw::greedy(3), f32::NEG_INFINITY);
        let words = |width: usize, words: &[u32]| Tensor::from_vec(vec![words.len() / width, width], words.to_vec());
        let [not_finite, nothing, bad] = [Fault::NotFinite, Fault::NothingAllowed, Fault::BadDraw].map(|it| it as u32);
        check([
            sampled(floats(&[2, 3], &[1.0, 2.0, 2.0, 0.0, f32::NAN, 0.0]), &[greedy; 2])
                .gives([words(4, &[0, 1, 0, 0, not_finite, 0, 0, 0])]),
            sampled(
                counting(&[3, 3]),
                &[Draw { mask: &[3], ..greedy }, Draw { mask: &[8], ..greedy }, Draw::greedy(4)],
            )
            .gives([words(4, &[0, 1, 0, 0, nothing, 0, 0, 0, bad, 0, 0, 0])]),
            sampled(floats(&[1, 3], &[0.0; 3]), &[Draw { temperature: 1.0, fraction: 0.7, ..greedy }])
                .gives([words(4, &[0, 2, 0, 0])]),
            sampled(floats(&[1, 3], &[never, 5.0, never]), &[Draw { forced: Some(2), logprobs: Some(2), ..greedy }])
                .gives([words(8, &[0, 2, never.to_bits(), 1, 1, 0, 0, 0])]),
            sampled(counting(&[0, 3]), &[]).gives([words(4, &[])]),
            sampled(counting(&[2, 3]), &[greedy]).fails("must be 2 rows of 20 words"),
            sampled(counting(&[3]), &[greedy]).fails("must have 2 axes"),
            sampled(counting(&[1, 3]), &[Draw { logprobs: Some(65), ..greedy }]).fails("at most 64 rows"),
        ]);
    }
}
