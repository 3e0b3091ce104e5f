//! Texts or pictures to vectors.

use millrace_checkpoints::{Description, EMBEDDING};
use millrace_engine::admitted::{Admitted, Outcomes};
use millrace_engine::error::{Error, Result};
use millrace_ir::Axis;
use millrace_media::{Cut, Fitted, Length, Text};

use crate::inputs::task_of;
use crate::outputs::{answer_from, element_count, floats};
use crate::{Answered, Inputs, Pictures};

#[derive(Clone, Default)]
pub struct Options {
    /// One of the checkpoint's prompts, in place of its default.
    pub prompt_name: Option<String>,
    /// How many numbers of each vector to keep.
    pub dimensions: Option<usize>,
    /// Whether to scale each vector to a length of 1, after the model's own modules. By default, one that is cut is.
    pub normalize: Option<bool>,
}

pub async fn embed(request: &Admitted, inputs: &Inputs, options: &Options) -> Result<Answered<Vec<Vec<f32>>>> {
    let description = &task_of(&request.assets)?.description;
    check_dimensions(options.dimensions, stated_width(request))?;
    let (prompt, length) = (prompt(description, options.prompt_name.as_deref())?, inputs.length(request, Cut::Longer)?);
    let tokenized = inputs.tokenize(request, prompt, length).await?;
    let unpooled = if description.pools_prompt { 0 } else { prompt_tokens(request, prompt, length.most)? };
    let (outcomes, tokens) = (tokenized.run(request, unpooled).await?, tokenized.count());
    Ok(Answered { tokens, ..vectors(request, outcomes, options).await? })
}

pub async fn embed_pictures(
    request: &Admitted,
    pictures: &Pictures,
    options: &Options,
) -> Result<Answered<Vec<Vec<f32>>>> {
    check_dimensions(options.dimensions, stated_width(request))?;
    vectors(request, pictures.run(request).await?, options).await
}

/// How wide the plan says that a vector is, if it does.
fn stated_width(request: &Admitted) -> usize {
    let output = request.loaded.plan.outputs.iter().find(|output| output.name == EMBEDDING);
    let width = output.and_then(|output| output.shape.as_ref()?.last());
    if let Some(Axis::Fixed(width)) = width { *width } else { usize::MAX }
}

async fn vectors(request: &Admitted, outcomes: Outcomes, options: &Options) -> Result<Answered<Vec<Vec<f32>>>> {
    let Options { dimensions, normalize, .. } = *options;
    let kept = dimensions.or(task_of(&request.assets)?.description.kept_dimensions).unwrap_or(usize::MAX);
    let bytes = element_count(&outcomes) * size_of::<f32>();
    answer_from(request, outcomes, bytes, move |outputs| {
        let vector = |output: &Vec<_>| {
            let mut vector = floats(&output[0])?;
            check_dimensions(dimensions, vector.len())?;
            vector.truncate(kept);
            if normalize.unwrap_or(dimensions.is_some()) {
                let length = length_of(&vector);
                vector.iter_mut().for_each(|number| *number = (f64::from(*number) / length) as f32);
            }
            Ok(vector)
        };
        outputs.iter().map(vector).collect()
    })
    .await
}

fn check_dimensions(dimensions: Option<usize>, width: usize) -> Result<()> {
    let fault = match dimensions {
        Some(0) => "it must be at least 1".into(),
        Some(dimensions) if dimensions > width => format!("it is {dimensions}, but the model's vectors have {width}"),
        _ => return Ok(()),
    };
    Err(Error::invalid(fault).in_field("dimensions"))
}

pub(crate) fn prompt<'a>(description: &'a Description, name: Option<&str>) -> Result<&'a str> {
    let Some(name) = name else { return Ok(description.default_prompt.as_deref().unwrap_or_default()) };
    description.prompts.get(name).map(String::as_str).ok_or_else(|| {
        let names = Vec::from_iter(description.prompts.keys());
        Error::invalid(format!("the model has no prompt {name:?}; it has {names:?}")).in_field("prompt_name")
    })
}

/// As sentence-transformers counts them: with the special tokens before the prompt, and without one after it.
fn prompt_tokens(request: &Admitted, prompt: &str, most: usize) -> Result<usize> {
    let (tokenizer, length) = (request.assets.tokenizer()?, Length { most, cut: Cut::Longer, ..Length::default() });
    Ok(match tokenizer.encode(Text { first: prompt, second: None }, length)? {
        Fitted::Fits(encoded) if !prompt.is_empty() => {
            encoded.ids.len() - usize::from(encoded.ids.last().is_some_and(|&last| tokenizer.is_special(last)))
        }
        _ => 0,
    })
}

fn length_of(vector: &[f32]) -> f64 {
    vector.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>().sqrt().max(1e-12)
}

pub fn cosine(one: &[f32], other: &[f32]) -> f32 {
    let product: f64 = one.iter().zip(other).map(|(&one, &other)| f64::from(one) * f64::from(other)).sum();
    (product / length_of(one) / length_of(other)) as f32
}
