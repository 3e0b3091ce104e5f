//! The inputs and replies of the tasks that take text.

use millrace_checkpoints::Task;
use millrace_engine::admitted::Admitted;
use millrace_engine::error::{Error, Result};
use millrace_tasks::tag::Aggregation;
use millrace_tasks::{Answered, Input, Inputs, Truncation, answer, classify, embed, tag};
use serde_json::Value;

use super::{AggregationStrategy, Answer, Class, Entity, FIELD, Parameters, PredictRequest, Prediction, as_given};
use crate::api::tasks::embeddings::{items, texts};

const TRUNCATION: [&str; 3] = ["truncate", "truncation", "truncation_direction"];
const LONGEST_ANSWER_TOKENS: usize = 15;
const MAX_ANSWERS: usize = 1024;

pub(super) async fn predict(request: &Admitted, asked: &PredictRequest) -> Result<Answered<Prediction>> {
    let task = request.version.signature.task;
    let own = super::PARAMETERS.iter().filter(|(each, _)| Some(*each) == task).flat_map(|(_, names)| *names);
    let (inputs, parameters) = (&asked.inputs, asked.parameters(&Vec::from_iter(own.chain(&TRUNCATION).copied()))?);
    match task {
        Some(Task::Embed) => vectors(request, inputs, parameters).await,
        Some(Task::Classify) => classes(request, inputs, parameters).await,
        Some(Task::Tag) => entities(request, inputs, parameters).await,
        _ => answers(request, inputs, parameters).await,
    }
}

impl Parameters {
    fn inputs(&self, items: Vec<Input>) -> Result<Inputs> {
        Inputs::new(
            FIELD,
            items,
            Truncation { is_wanted: self.truncate, side: self.truncation_direction.map(Into::into) },
        )
    }
}

async fn vectors(request: &Admitted, inputs: &Value, parameters: Parameters) -> Result<Answered<Prediction>> {
    let options = parameters.embedding()?;
    let source = inputs["source_sentence"].as_str();
    let texts = match source {
        Some(source) => {
            [Input::of(source)].into_iter().chain(texts("inputs.sentences", &inputs["sentences"])?).collect()
        }
        None => texts(FIELD, inputs)?,
    };
    let mut inputs = parameters.inputs(texts)?;
    if source.is_some() {
        inputs.name_places(|index| match index {
            0 => "inputs.source_sentence".into(),
            _ => format!("inputs.sentences[{}]", index - 1),
        });
    }
    let answered = embed::embed(request, &inputs, &options).await?;
    Ok(answered.map(|vectors| match source {
        Some(_) => {
            Prediction::Similarities(vectors[1..].iter().map(|other| embed::cosine(&vectors[0], other)).collect())
        }
        None => Prediction::Vectors(vectors),
    }))
}

async fn classes(request: &Admitted, inputs: &Value, parameters: Parameters) -> Result<Answered<Prediction>> {
    let input = |item: &Value| match (item, item.as_array().map(Vec::as_slice)) {
        (Value::String(text), _) | (_, Some([Value::String(text)])) => Some(Input::of(text.as_str())),
        (_, Some([first, second])) => pair(first, second),
        _ if item["text_pair"].is_null() => item["text"].as_str().map(Input::of),
        _ => pair(&item["text"], &item["text_pair"]),
    };
    let inputs = parameters.inputs(each(inputs, r#"a string or {"text", "text_pair"}"#, input)?)?;
    let answered = classify::classify(request, &inputs, parameters.classification()).await?;
    Ok(answered.map(|all| Prediction::Classes(all.into_iter().map(Class::all).collect())))
}

async fn entities(request: &Admitted, inputs: &Value, parameters: Parameters) -> Result<Answered<Prediction>> {
    let texts = parameters.inputs(texts(FIELD, inputs)?)?;
    let aggregation = match parameters.aggregation_strategy {
        Some(AggregationStrategy::None) => Aggregation::None,
        Some(AggregationStrategy::Simple) | None => Aggregation::Simple,
        Some(AggregationStrategy::First) => Aggregation::First,
        Some(AggregationStrategy::Average) => Aggregation::Average,
        Some(AggregationStrategy::Max) => Aggregation::Max,
    };
    let ignored_labels = parameters.ignore_labels.unwrap_or_else(|| vec!["O".into()]).into();
    let entity = |tag::Entity { label, score, word, start, end, token }| match aggregation {
        Aggregation::None => {
            Entity { entity_group: None, entity: Some(label), index: Some(token), score, word, start, end }
        }
        _ => Entity { entity_group: Some(label), entity: None, index: None, score, word, start, end },
    };
    let answered = tag::tag(request, &texts, &tag::Options { aggregation, ignored_labels }).await?;
    Ok(answered.map(|all| {
        as_given(inputs.is_array(), all, |found| Prediction::Entities(found.into_iter().map(entity).collect()))
    }))
}

async fn answers(request: &Admitted, inputs: &Value, parameters: Parameters) -> Result<Answered<Prediction>> {
    let input = |item: &Value| pair(&item["question"], &item["context"]);
    let pairs = parameters.inputs(each(inputs, r#"{"question", "context"}, both strings"#, input)?)?;
    let options = answer::Options {
        top_k: parameters.top_k.map_or(1, usize::from),
        longest: parameters.max_answer_len.map_or(LONGEST_ANSWER_TOKENS, usize::from),
        may_be_empty: parameters.handle_impossible_answer,
        takes_whole_words: parameters.align_to_words,
    };
    if options.top_k > MAX_ANSWERS {
        return Err(Error::invalid(format!("it must be at most {MAX_ANSWERS}")).in_field("top_k"));
    }
    let prediction = |found: Vec<_>| {
        let found = found.into_iter().map(|answer::Answer { text, score, start, end }| Answer {
            answer: text,
            score,
            start,
            end,
        });
        let mut found = Vec::from_iter(found);
        if options.top_k == 1 { Prediction::Answer(found.remove(0)) } else { Prediction::Answers(found) }
    };
    Ok(answer::answer(request, &pairs, options).await?.map(|all| as_given(inputs.is_array(), all, prediction)))
}

fn pair(first: &Value, second: &Value) -> Option<Input> {
    Some(Input { first: first.as_str()?.into(), second: Some(second.as_str()?.into()) })
}

fn each(inputs: &Value, form: &str, read: impl Fn(&Value) -> Option<Input>) -> Result<Vec<Input>> {
    let invalid = || Error::invalid(format!("it must be {form}, or a list of those")).in_field(FIELD);
    Inputs::check_count(FIELD, items(inputs).len())?;
    items(inputs).iter().map(read).collect::<Option<_>>().ok_or_else(invalid)
}
