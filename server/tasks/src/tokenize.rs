//! Texts to the tokens that the model would get, even if it would refuse so many.

use std::sync::Arc;

use millrace_engine::admitted::{Admitted, Timing};
use millrace_engine::error::Result;
use millrace_media::{Length, Text};

use crate::Answered;
use crate::inputs::encode;

/// This many are counted, or twice the model's limit if that is more.
const MAX_COUNTED_TOKENS: usize = 1 << 16;

/// `field` is what the request calls the text.
pub async fn tokenize(
    request: &Admitted,
    field: &str,
    text: Arc<str>,
    adds_special: bool,
) -> Result<Answered<Vec<u32>>> {
    let most = request.assets.task.as_ref().map_or(0, |task| 2 * task.max_tokens).max(MAX_COUNTED_TOKENS);
    let length = Length { most, omits_special_tokens: !adds_special, ..Length::default() };
    let (assets, bytes) = (request.assets.clone(), request.assets.tokenizer()?.working_bytes(&text, length));
    let work = move || encode(&assets, Text { first: &text, second: None }, length, "count it in parts");
    let ids = request.compute((bytes, "tokenising"), work).await.map_err(|error| error.in_field(field))?.ids;
    let mut charge = request.memory();
    charge.grow(size_of_val(&*ids), "the tokens").await?;
    Ok(Answered { tokens: ids.len(), value: ids, charge, timing: Timing::default() })
}
