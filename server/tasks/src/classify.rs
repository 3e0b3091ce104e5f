//! Texts or pictures to the scores of their classes.

use millrace_checkpoints::{Description, Scoring};
use millrace_engine::admitted::{Admitted, Outcomes};
use millrace_engine::error::Result;
use millrace_media::Cut;

use crate::inputs::task_of;
use crate::outputs::{answer_from, floats, misshapen, ranking, sigmoid, softmax};
use crate::{Answered, Inputs, Pictures};

#[derive(Clone, Copy)]
pub struct Options {
    /// By default, all classes.
    pub top_k: Option<usize>,
    /// By default, the model's.
    pub scoring: Option<Scoring>,
}

pub struct Class {
    pub label: String,
    pub score: f32,
}

/// For each input, its classes with the best first.
pub async fn classify(request: &Admitted, inputs: &Inputs, options: Options) -> Result<Answered<Vec<Vec<Class>>>> {
    let tokenized = inputs.tokenize(request, "", inputs.length(request, Cut::Longer)?).await?;
    let (outcomes, tokens) = (tokenized.run(request, 0).await?, tokenized.count());
    Ok(Answered { tokens, ..classes(request, outcomes, options).await? })
}

pub async fn classify_pictures(
    request: &Admitted,
    pictures: &Pictures,
    options: Options,
) -> Result<Answered<Vec<Vec<Class>>>> {
    classes(request, pictures.run(request).await?, options).await
}

async fn classes(request: &Admitted, outcomes: Outcomes, options: Options) -> Result<Answered<Vec<Vec<Class>>>> {
    let (assets, listed) = (request.assets.clone(), listed_labels(request).await?);
    let labels = listed.as_ref().unwrap_or(&task_of(&request.assets)?.description.labels);
    let shown = options.top_k.unwrap_or(usize::MAX).min(labels.len());
    let bytes = outcomes.outputs.len() * shown * (size_of::<Class>() + label_bytes(labels));
    answer_from(request, outcomes, bytes, move |outputs| {
        let description = &task_of(&assets)?.description;
        let labels = listed.as_ref().unwrap_or(&description.labels);
        let classes = |output: &Vec<_>| {
            let mut scores = floats(&output[0])?;
            if scores.len() != labels.len() {
                return Err(misshapen(&output[0], "a score for each label"));
            }
            let order = ranking(&scores);
            match options.scoring.unwrap_or(description.scoring) {
                Scoring::Softmax => softmax(&mut scores),
                Scoring::Sigmoid => scores.iter_mut().for_each(|score| *score = sigmoid(*score)),
                Scoring::None => {}
            }
            let class = |&index: &usize| Class { label: labels[index].clone(), score: scores[index] };
            Ok(order[..shown].iter().map(class).collect())
        };
        outputs.iter().map(classes).collect()
    })
    .await
}

/// The lines of a version's file of labels, if it has one that fits. A configuration that names the classes gives way only
/// to the setting `labels`.
async fn listed_labels(request: &Admitted) -> Result<Option<Vec<String>>> {
    let Description { labels, outputs, .. } = &task_of(&request.assets)?.description;
    let is_named = labels.iter().any(|label| !label.starts_with("LABEL_"));
    if is_named && !request.version.settings.labels.contains_key(&outputs[0]) {
        return Ok(None);
    }
    let text = request.version.labels().await?.of(&request.version.settings, &outputs[0], labels.len());
    Ok((text.lines().count() == labels.len()).then(|| text.lines().map(String::from).collect()))
}

/// The most heap that a copy of one of the labels takes.
pub(crate) fn label_bytes(labels: &[String]) -> usize {
    32 + labels.iter().map(String::len).max().unwrap_or(0)
}
