//! Texts to their entities, found and grouped as the pipeline of `transformers` does.

use std::sync::Arc;

use millrace_engine::admitted::Admitted;
use millrace_engine::error::Result;
use millrace_ir::Tensor;
use millrace_media::{Cut, Encoded, Tokenizer};

use crate::classify::label_bytes;
use crate::inputs::task_of;
use crate::offsets::{Characters, slice};
use crate::outputs::{finish, floats, misshapen, softmax};
use crate::{Answered, Inputs};

/// How tokens become entities. All but `None` then join neighbours that have one tag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Aggregation {
    None,
    /// Each token has its own label.
    Simple,
    /// A word has the label of its first token, of its tokens' mean scores, or of its surest token.
    First,
    Average,
    Max,
}

#[derive(Clone)]
pub struct Options {
    pub aggregation: Aggregation,
    pub ignored_labels: Arc<[String]>,
}

pub struct Entity {
    pub label: String,
    pub score: f32,
    pub word: String,
    /// In characters.
    pub start: usize,
    pub end: usize,
    /// Its first token's place.
    pub token: usize,
}

/// A token, a word or an entity.
struct Span {
    spelling: String,
    /// By label.
    scores: Vec<f32>,
    start: u32,
    end: u32,
    token: usize,
    continues_word: bool,
}

impl Span {
    /// The first of equals.
    fn label(&self) -> usize {
        (0..self.scores.len()).rev().max_by(|&one, &other| self.scores[one].total_cmp(&self.scores[other])).unwrap_or(0)
    }

    fn score(&self) -> f32 {
        self.scores[self.label()]
    }
}

pub async fn tag(request: &Admitted, inputs: &Inputs, options: &Options) -> Result<Answered<Vec<Vec<Entity>>>> {
    let tokenized = inputs.tokenize(request, "", inputs.length(request, Cut::Longer)?).await?;
    let outcomes = tokenized.run(request, 0).await?;

    let entity_bytes = size_of::<Entity>() + 2 * label_bytes(&task_of(&request.assets)?.description.labels);
    let bytes = tokenized.count() * entity_bytes + inputs.items.iter().map(|input| input.first.len()).sum::<usize>();
    let (assets, texts, options) = (request.assets.clone(), inputs.items.clone(), options.clone());
    finish(request, tokenized, outcomes, bytes, move |tokenized, outputs| {
        let (tokenizer, labels) = (assets.tokenizer()?, &task_of(&assets)?.description.labels);
        let entities = |index: usize| {
            let text = &texts[index].first;
            let mut spans = tokens(tokenizer, text, &tokenized.inputs[index], &outputs[index][0], labels.len())?;
            if !matches!(options.aggregation, Aggregation::None | Aggregation::Simple) {
                let words = spans.chunk_by(|_, next| next.continues_word);
                spans = words.map(|tokens| word(tokenizer, tokens, options.aggregation)).collect::<Result<_>>()?;
            }
            entities(tokenizer, text, &spans, labels, &options)
        };
        (0..outputs.len()).map(entities).collect()
    })
    .await
}

fn tokens(tokenizer: &Tokenizer, text: &str, encoded: &Encoded, output: &Tensor, labels: usize) -> Result<Vec<Span>> {
    let logits = floats(output)?;
    if labels == 0 || output.shape().last() != Some(&labels) || logits.len() < encoded.ids.len() * labels {
        return Err(misshapen(output, "a score for each token and label"));
    }
    let span = |(token, logits): (usize, &[f32])| {
        let (id, source) = (encoded.ids[token], encoded.sources[token]?);
        let (mut scores, written) = (logits.to_vec(), slice(text, source.start, source.end));
        softmax(&mut scores);
        let spelling = if tokenizer.is_unknown(id) { written.into() } else { tokenizer.spelling(id) };
        let (before, rest) = text.split_at(text.floor_char_boundary(source.start as usize));
        let continues_word = match tokenizer.marks_continuations() {
            _ if tokenizer.is_unknown(id) => false,
            true => spelling.chars().count() != written.chars().count(),
            false => !before.is_empty() && !before.ends_with(' ') && !rest.starts_with(' '),
        };
        Some(Span { spelling, scores, start: source.start, end: source.end, token, continues_word })
    };
    Ok(logits.chunks(labels).take(encoded.ids.len()).enumerate().filter_map(span).collect())
}

fn word(tokenizer: &Tokenizer, tokens: &[Span], aggregation: Aggregation) -> Result<Span> {
    let (first, last) = (&tokens[0], &tokens[tokens.len() - 1]);
    let mean = |label: usize| tokens.iter().map(|token| token.scores[label]).sum::<f32>() / tokens.len() as f32;
    let surest = tokens.iter().rev().max_by(|one, other| one.score().total_cmp(&other.score())).unwrap_or(first);
    let scores = match aggregation {
        Aggregation::Average => (0..first.scores.len()).map(mean).collect(),
        Aggregation::Max => surest.scores.clone(),
        _ => first.scores.clone(),
    };
    Ok(Span { spelling: joined(tokenizer, tokens)?, scores, end: last.end, ..*first })
}

fn entities(
    tokenizer: &Tokenizer,
    text: &str,
    spans: &[Span],
    labels: &[String],
    options: &Options,
) -> Result<Vec<Entity>> {
    let is_grouped = options.aggregation != Aggregation::None;
    let tag = |span: &Span| {
        let label = labels[span.label()].as_str();
        label.strip_prefix("B-").or(label.strip_prefix("I-")).unwrap_or(label)
    };
    let continues =
        |last: &Span, next: &Span| is_grouped && tag(last) == tag(next) && !labels[next.label()].starts_with("B-");
    let (mut characters, mut entities) = (Characters::of(text), Vec::new());
    for group in spans.chunk_by(continues) {
        let (first, last, label) = (&group[0], &group[group.len() - 1], &labels[group[0].label()]);
        let label = label.split_once('-').filter(|_| is_grouped).map_or(label.as_str(), |(_, tag)| tag);
        if options.ignored_labels.iter().any(|ignored| ignored == label) {
            continue;
        }
        let (_, start, end) = characters.span(first.start, last.end);
        entities.push(Entity {
            label: label.into(),
            score: group.iter().map(Span::score).sum::<f32>() / group.len() as f32,
            word: if is_grouped { joined(tokenizer, group)? } else { first.spelling.clone() },
            start,
            end,
            token: first.token,
        });
    }
    Ok(entities)
}

fn joined(tokenizer: &Tokenizer, spans: &[Span]) -> Result<String> {
    Ok(tokenizer.join(spans.iter().map(|span| span.spelling.clone()).collect())?)
}
