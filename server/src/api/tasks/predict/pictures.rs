//! The replies of the tasks that take pictures.

use millrace_checkpoints::Task;
use millrace_engine::admitted::Admitted;
use millrace_engine::error::Result;
use millrace_tasks::{Answered, Pictures, classify, embed};

use super::files::Sent;
use super::{Class, Prediction, as_given};

/// As many as `transformers` gives.
const DEFAULT_CLASSES: usize = 5;

pub(super) async fn predict(request: &Admitted, sent: &Sent) -> Result<Answered<Prediction>> {
    let pictures = Pictures(sent.files.as_slice().into());
    if request.version.signature.task == Some(Task::Embed) {
        let options = sent.asked.parameters(&["dimensions", "encoding_format", "normalize"])?.embedding()?;
        return Ok(embed::embed_pictures(request, &pictures, &options).await?.map(Prediction::Vectors));
    }
    let mut options = sent.asked.parameters(&["function_to_apply", "top_k"])?.classification();
    options.top_k.get_or_insert(DEFAULT_CLASSES);
    let answered = classify::classify_pictures(request, &pictures, options).await?;
    Ok(answered.map(|all| as_given(sent.is_list, all, |classes| Prediction::PictureClasses(Class::all(classes)))))
}
