//! Texts to the scores of their classes.

use millrace_checkpoints::Scoring;
use millrace_engine::admitted::Admitted;
use millrace_engine::error::Result;
use millrace_media::Cut;

use crate::inputs::task_of;
use crate::outputs::{finish, floats, misshapen, ranking, sigmoid, softmax};
use crate::{Answered, Inputs};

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
    let outcomes = tokenized.run(request, 0).await?;

    let (assets, labels) = (request.assets.clone(), &task_of(&request.assets)?.description.labels);
    let shown = options.top_k.unwrap_or(usize::MAX).min(labels.len());
    let bytes = inputs.items.len() * shown * (size_of::<Class>() + label_bytes(labels));
    finish(request, tokenized, outcomes, bytes, move |_, outputs| {
        let description = &task_of(&assets)?.description;
        let classes = |output: &Vec<_>| {
            let mut scores = floats(&output[0])?;
            if scores.len() != description.labels.len() {
                return Err(misshapen(&output[0], "a score for each label"));
            }
            let order = ranking(&scores);
            match options.scoring.unwrap_or(description.scoring) {
                Scoring::Softmax => softmax(&mut scores),
                Scoring::Sigmoid => scores.iter_mut().for_each(|score| *score = sigmoid(*score)),
                Scoring::None => {}
            }
            let class = |&index: &usize| Class { label: description.labels[index].clone(), score: scores[index] };
            Ok(order[..shown].iter().map(class).collect())
        };
        outputs.iter().map(classes).collect()
    })
    .await
}

/// The most heap that a copy of one of the labels takes.
pub(crate) fn label_bytes(labels: &[String]) -> usize {
    32 + labels.iter().map(String::len).max().unwrap_or(0)
}
