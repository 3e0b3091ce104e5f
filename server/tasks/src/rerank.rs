//! Documents in the order of their relevance to a query.

use millrace_engine::admitted::Admitted;
use millrace_engine::error::Result;
use millrace_media::{Cut, Length};

use crate::embed::prompt;
use crate::inputs::task_of;
use crate::outputs::{finish, floats, misshapen, ranking, sigmoid};
use crate::{Answered, Inputs};

pub struct Ranked {
    /// The document's place in the request.
    pub index: usize,
    /// From 0 to 1.
    pub score: f32,
}

/// Each input is the query and a document, which is first cut to `document_tokens`. The best comes first.
pub async fn rerank(
    request: &Admitted,
    pairs: &Inputs,
    document_tokens: Option<usize>,
) -> Result<Answered<Vec<Ranked>>> {
    let length = Length { most_of_second: document_tokens, ..pairs.length(request, Cut::Longer)? };
    let tokenized = pairs.tokenize(request, prompt(&task_of(&request.assets)?.description, None)?, length).await?;
    let outcomes = tokenized.run(request, 0).await?;
    finish(request, tokenized, outcomes, pairs.items.len() * size_of::<Ranked>(), |_, outputs| {
        let logit = |output: &Vec<_>| match floats(&output[0])?[..] {
            [logit] => Ok(logit),
            _ => Err(misshapen(&output[0], "one score")),
        };
        // Sorted by the logits, since their sigmoids tie at 1.
        let logits = outputs.iter().map(logit).collect::<Result<Vec<_>>>()?;
        Ok(ranking(&logits).into_iter().map(|index| Ranked { index, score: sigmoid(logits[index]) }).collect())
    })
    .await
}
