//! Hugging Face's `{"inputs", "parameters"}`, whose meaning depends on the model's task.

use std::num::NonZeroUsize;

use axum::extract::Request;
use axum::response::Response;
use millrace_checkpoints::{Scoring, Task};
use millrace_engine::admitted::Admitted;
use millrace_engine::error::{Error, Result};
use millrace_tasks::tag::Aggregation;
use millrace_tasks::{Answered, Input, Inputs, Truncation, answer, classify, embed, tag};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::embeddings::{items, texts};
use super::{Call, TruncationDirection, body};
use crate::api::error::ApiResult;
use crate::api::extract::{InPath, ModelPath};
use crate::api::{Calling, State};

const FIELD: &str = "inputs";
const TRUNCATION: [&str; 3] = ["truncate", "truncation", "truncation_direction"];
/// The other parameters that each task takes.
const PARAMETERS: [(Task, &[&str]); 4] = [
    (Task::Embed, &["dimensions", "encoding_format", "normalize", "prompt_name"]),
    (Task::Classify, &["function_to_apply", "top_k"]),
    (Task::Tag, &["aggregation_strategy", "ignore_labels"]),
    (Task::Answer, &["align_to_words", "handle_impossible_answer", "max_answer_len", "top_k"]),
];
/// What Hugging Face's and TEI's servers take, and no task here does.
const UNSUPPORTED: [&str; 8] = [
    "candidate_labels",
    "doc_stride",
    "max_length",
    "max_question_len",
    "max_seq_len",
    "prompt",
    "raw_scores",
    "stride",
];
const LONGEST_ANSWER_TOKENS: usize = 15;
const MAX_ANSWERS: usize = 1024;

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"inputs": "It was fine, I suppose.", "parameters": {"top_k": 1}})))]
pub struct PredictRequest {
    /// A text or a list of them. A classifier also takes `{"text", "text_pair"}`, a model that answers takes
    /// `{"question", "context"}`, and one that embeds compares `{"source_sentence", "sentences"}`.
    inputs: Value,
    /// They may also stand beside `inputs`.
    #[serde(default)]
    #[schema(value_type = Parameters)]
    parameters: Map<String, Value>,
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    others: Map<String, Value>,
}

/// Each is for the tasks that it names, and any other refuses it.
#[derive(Deserialize, ToSchema)]
pub struct Parameters {
    /// Whether an input that is too long is cut. By default, the version's setting.
    #[serde(alias = "truncation")]
    truncate: Option<bool>,
    truncation_direction: Option<TruncationDirection>,
    /// `embed`: keeps this many numbers of each vector, and then scales it to a length of 1.
    #[schema(minimum = 1)]
    dimensions: Option<usize>,
    /// `embed`: with true, scales each vector to a length of 1, even if the model does not.
    normalize: Option<bool>,
    /// `embed`: one of the checkpoint's prompts, which is put before each text.
    prompt_name: Option<String>,
    /// `embed`: only `float`.
    encoding_format: Option<String>,
    /// `classify`: by default, all classes. `answer`: by default, 1.
    #[schema(value_type = Option<usize>, minimum = 1)]
    top_k: Option<NonZeroUsize>,
    function_to_apply: Option<Function>,
    aggregation_strategy: Option<AggregationStrategy>,
    /// `tag`: by default, `["O"]`.
    ignore_labels: Option<Vec<String>>,
    /// `answer`: in tokens, and by default 15.
    #[schema(value_type = Option<usize>, minimum = 1)]
    max_answer_len: Option<NonZeroUsize>,
    /// `answer`: lets the empty answer compete.
    #[serde(default)]
    handle_impossible_answer: bool,
    /// `answer`: widens an answer to whole words.
    #[serde(default)]
    align_to_words: bool,
}

/// `classify`: what turns logits into scores. By default, the model's configuration decides.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Function {
    Softmax,
    Sigmoid,
    None,
}

/// `tag`: how tokens are joined into entities. By default, `simple`.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum AggregationStrategy {
    None,
    Simple,
    First,
    Average,
    Max,
}

/// For `embed` and `classify`, a list with an entry for each input. For `tag` and `answer`, one input's own result, or
/// for a list of inputs a list of those.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Prediction {
    Vectors(Vec<Vec<f32>>),
    Similarities(Vec<f32>),
    Classes(Vec<Vec<Class>>),
    Entities(Vec<Entity>),
    Answer(Answer),
    Answers(Vec<Answer>),
    Several(Vec<Prediction>),
}

#[derive(Serialize)]
pub struct Class {
    label: String,
    score: f32,
}

/// It has `entity` and `index` if it is one token, with the strategy `none`, and otherwise `entity_group`.
#[derive(Serialize)]
pub struct Entity {
    #[serde(skip_serializing_if = "Option::is_none")]
    entity_group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    entity: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    score: f32,
    word: String,
    /// In characters.
    start: usize,
    end: usize,
}

#[derive(Serialize)]
pub struct Answer {
    answer: String,
    score: f32,
    /// In characters of the context.
    start: usize,
    end: usize,
}

/// Embed, classify, tag or answer, as Hugging Face's clients ask
///
/// The name may be `NAME:VERSION`. The reply's form is that of the model's task: `[[number]]` for `embed`,
/// `[[{"label", "score"}]]` for `classify`, `[{"entity_group", "score", "word", "start", "end"}]` for `tag`, and
/// `{"answer", "score", "start", "end"}` for `answer`. For a list of inputs, the last two give a list of those.
#[utoipa::path(
    post, path = "/v1/models/{name}/predict", tag = "text", params(ModelPath), request_body = PredictRequest,
    responses((status = 200, description = "What the model's task gives", body = Value))
)]
pub async fn predict(
    engine: State,
    caller: Calling,
    InPath(path): InPath<ModelPath>,
    request: Request,
) -> ApiResult<Response> {
    let call = Call::to(&engine, &caller, &path.name).await?;
    let body = body::read::<PredictRequest>(&engine, request, &[]).await?;
    let fields = &body.fields;
    let work = |request: Admitted| async move {
        let task = request.version.signature.task;
        let (inputs, parameters) = (&fields.inputs, fields.parameters(task)?);
        match task {
            Some(Task::Embed) => vectors(&request, inputs, parameters).await,
            Some(Task::Classify) => classes(&request, inputs, parameters).await,
            Some(Task::Tag) => entities(&request, inputs, parameters).await,
            _ => answers(&request, inputs, parameters).await,
        }
    };
    call.answer(&PARAMETERS.map(|(task, _)| task), work).await
}

impl PredictRequest {
    fn parameters(&self, task: Option<Task>) -> Result<Parameters> {
        let own = PARAMETERS.iter().filter(|(each, _)| Some(*each) == task).flat_map(|(_, names)| *names);
        let own = Vec::from_iter(own.chain(&TRUNCATION).copied());
        let is_known =
            |name: &&str| PARAMETERS.iter().any(|(_, names)| names.contains(name)) || UNSUPPORTED.contains(name);
        let beside = self.others.iter().filter(|(name, _)| own.contains(&name.as_str()) || is_known(&name.as_str()));
        let given = beside.chain(&self.parameters).filter(|(_, value)| !value.is_null());
        let given = given.filter(|(name, value)| !(*name == "raw_scores" && **value == false));
        if let Some((name, _)) = given.clone().find(|(name, _)| !own.contains(&name.as_str())) {
            return Err(
                Error::invalid(format!("this model does not take it; it takes {}", own.join(", "))).in_field(name)
            );
        }
        body::fields(&given.map(|(name, value)| (name.clone(), value.clone())).collect())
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
    if parameters.encoding_format.as_ref().is_some_and(|format| format != "float") {
        return Err(Error::invalid("only float is given here; /v1/embeddings has base64").in_field("encoding_format"));
    }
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
    let Parameters { prompt_name, dimensions, normalize, .. } = parameters;
    let answered = embed::embed(request, &inputs, &embed::Options { prompt_name, dimensions, normalize }).await?;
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
    let scoring = parameters.function_to_apply.map(|function| match function {
        Function::Softmax => Scoring::Softmax,
        Function::Sigmoid => Scoring::Sigmoid,
        Function::None => Scoring::None,
    });
    let options = classify::Options { top_k: parameters.top_k.map(usize::from), scoring };
    let classes =
        |all: Vec<_>| all.into_iter().map(|classify::Class { label, score }| Class { label, score }).collect();
    let answered = classify::classify(request, &inputs, options).await?;
    Ok(answered.map(|all| Prediction::Classes(all.into_iter().map(classes).collect())))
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
    Ok(answered.map(|all| as_given(inputs, all, |found| Prediction::Entities(found.into_iter().map(entity).collect()))))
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
    Ok(answer::answer(request, &pairs, options).await?.map(|all| as_given(inputs, all, prediction)))
}

fn pair(first: &Value, second: &Value) -> Option<Input> {
    Some(Input { first: first.as_str()?.into(), second: Some(second.as_str()?.into()) })
}

fn each(inputs: &Value, form: &str, read: impl Fn(&Value) -> Option<Input>) -> Result<Vec<Input>> {
    let invalid = || Error::invalid(format!("it must be {form}, or a list of those")).in_field(FIELD);
    Inputs::check_count(FIELD, items(inputs).len())?;
    items(inputs).iter().map(read).collect::<Option<_>>().ok_or_else(invalid)
}

/// A list of results for a list of inputs, and otherwise the one.
fn as_given<T>(inputs: &Value, results: Vec<T>, prediction: impl Fn(T) -> Prediction) -> Prediction {
    let mut predictions = Vec::from_iter(results.into_iter().map(prediction));
    if inputs.is_array() { Prediction::Several(predictions) } else { predictions.remove(0) }
}
