//! A question to the spans of a context that answer it.

use std::collections::BinaryHeap;

use millrace_engine::admitted::Admitted;
use millrace_engine::error::Result;
use millrace_ir::Tensor;
use millrace_media::{Cut, Encoded, Source};

use crate::offsets::Characters;
use crate::outputs::{finish, floats, misshapen, softmax};
use crate::{Answered, Inputs};

#[derive(Clone, Copy)]
pub struct Options {
    pub top_k: usize,
    /// In tokens.
    pub longest: usize,
    /// Whether the empty answer competes, with the score of the first token.
    pub may_be_empty: bool,
    /// Whether a span is widened to whole words.
    pub takes_whole_words: bool,
}

pub struct Answer {
    pub text: String,
    pub score: f32,
    /// In characters of the context.
    pub start: usize,
    pub end: usize,
}

/// Each input is a question and its context. The best answer to each comes first.
pub async fn answer(request: &Admitted, pairs: &Inputs, options: Options) -> Result<Answered<Vec<Vec<Answer>>>> {
    let tokenized = pairs.tokenize(request, "", pairs.length(request, Cut::Second)?).await?;
    let outcomes = tokenized.run(request, 0).await?;

    let contexts = pairs.items.clone();
    let widest = |encoded: &Encoded| {
        let context = Vec::from_iter(encoded.sources.iter().flatten().filter(|source| source.is_second));
        let spans = context.windows(options.longest.min(context.len()).max(1));
        spans.map(|span| span[span.len() - 1].end.saturating_sub(span[0].start) as usize).max().unwrap_or(0)
    };
    let bytes = tokenized.inputs.iter().map(|it| options.top_k * (size_of::<Answer>() + 32 + widest(it))).sum();
    finish(request, tokenized, outcomes, bytes, move |tokenized, outputs| {
        let answers = |index: usize| {
            let context = contexts[index].second.as_deref().unwrap_or_default();
            answers(context, &tokenized.inputs[index], &outputs[index], options)
        };
        (0..outputs.len()).map(answers).collect()
    })
    .await
}

fn answers(context: &str, encoded: &Encoded, outputs: &[Tensor], options: Options) -> Result<Vec<Answer>> {
    let in_context = |(token, source): (usize, &Option<Source>)| Some((token, source.filter(|it| it.is_second)?));
    let (tokens, sources): (Vec<usize>, Vec<Source>) =
        encoded.sources.iter().enumerate().filter_map(in_context).unzip();
    // The first token stands for no answer. It takes its share of the probability, and the question takes none.
    let probabilities = |output: &Tensor| {
        let logits = floats(output)?;
        if logits.len() < encoded.ids.len() {
            return Err(misshapen(output, "a score for each token"));
        }
        let mut kept = Vec::from_iter([&0].into_iter().chain(&tokens).map(|&token| logits[token]));
        softmax(&mut kept);
        Ok(kept)
    };
    let (starts, ends) = (probabilities(&outputs[0])?, probabilities(&outputs[1])?);

    let mut characters = Characters::of(context);
    let answer = |(score, first, last): (f32, usize, usize)| {
        let word = |token: usize| {
            let own = &sources[token];
            sources.iter().filter(move |other| options.takes_whole_words && other.word == own.word).chain([own])
        };
        let (start, end) = (word(first).map(|it| it.start).min(), word(last).map(|it| it.end).max());
        let (text, start, end) = characters.span(start.unwrap_or(0), end.unwrap_or(0));
        Answer { text: text.into(), score, start, end }
    };
    let mut answers = Vec::from_iter(best_spans(&starts[1..], &ends[1..], options).into_iter().map(answer));
    if options.may_be_empty || answers.is_empty() {
        let empty = Answer { text: String::new(), score: starts[0] * ends[0], start: 0, end: 0 };
        answers.insert(answers.partition_point(|answer| answer.score >= empty.score), empty);
        answers.truncate(options.top_k);
    }
    Ok(answers)
}

/// Each with its score, and its first and last token. Of equals, the earlier and then the shorter comes first.
fn best_spans(starts: &[f32], ends: &[f32], Options { top_k, longest, .. }: Options) -> Vec<(f32, usize, usize)> {
    // The worst is on top. The bits of numbers that are not negative sort as the numbers do.
    let mut best = BinaryHeap::new();
    for (first, start) in starts.iter().enumerate() {
        for (last, end) in ends.iter().enumerate().skip(first).take(longest) {
            let span = (!(start * end).to_bits(), first, last);
            if best.len() < top_k {
                best.push(span);
            } else if let Some(mut worst) = best.peek_mut().filter(|worst| span < **worst) {
                *worst = span;
            }
        }
    }
    best.into_sorted_vec().into_iter().map(|(bits, first, last)| (f32::from_bits(!bits), first, last)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_spans_are_those_of_a_full_sort() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (count, top_k, longest) = (random.usize(0..12), random.usize(1..9), random.usize(1..6));
            let [starts, ends] = [(); 2].map(|()| Vec::from_iter((0..count).map(|_| f32::from(random.u8(..5)) / 4.0)));
            let spans = (0..count).flat_map(|first| (first..count.min(first + longest)).map(move |last| (first, last)));
            let mut all = Vec::from_iter(spans.map(|(first, last)| (starts[first] * ends[last], first, last)));
            all.sort_by(|one, other| other.0.total_cmp(&one.0));
            all.truncate(top_k);
            let options = Options { top_k, longest, may_be_empty: false, takes_whole_words: false };
            assert_eq!(best_spans(&starts, &ends, options), all, "seed {seed}");
        }
    }
}
