//! A model's outputs as numbers, and the arithmetic that tasks share.

use half::{bf16, f16};
use millrace_engine::admitted::{Admitted, Outcomes};
use millrace_engine::error::{Code, Error, Result};
use millrace_ir::{DType, Tensor};

use crate::Answered;
use crate::inputs::Tokenized;

/// Outputs this small are read sooner than they are handed to a lane.
const INLINE_BYTES: usize = 16 << 10;

/// Has `read` make the answer of each input's outputs. The answer may take `bytes`.
pub(crate) async fn finish<T: Send + 'static>(
    request: &Admitted,
    tokenized: Tokenized,
    outcomes: Outcomes,
    bytes: usize,
    read: impl FnOnce(&Tokenized, &[Vec<Tensor>]) -> Result<T> + Send + 'static,
) -> Result<Answered<T>> {
    let tokens = tokenized.count();
    let answered = answer_from(request, outcomes, bytes, move |outputs| read(&tokenized, outputs)).await?;
    Ok(Answered { tokens, ..answered })
}

/// As [`finish`], for an answer that needs no tokens.
pub(crate) async fn answer_from<T: Send + 'static>(
    request: &Admitted,
    Outcomes { outputs, charge: outputs_charge, timing }: Outcomes,
    bytes: usize,
    read: impl FnOnce(&[Vec<Tensor>]) -> Result<T> + Send + 'static,
) -> Result<Answered<T>> {
    let mut charge = request.memory();
    charge.grow(bytes, "the answer").await?;
    let is_light = outputs_charge.bytes().max(bytes) <= INLINE_BYTES;
    let work = move || {
        let _charge = outputs_charge;
        read(&outputs)
    };
    let value = if is_light { work() } else { request.compute((0, "the answer"), work).await }?;
    Ok(Answered { value, tokens: 0, charge, timing })
}

pub(crate) fn element_count(outcomes: &Outcomes) -> usize {
    outcomes.outputs.iter().flatten().map(|output| output.view().len()).sum()
}

/// JSON has no way to write a number that is not finite, and no client could use one.
pub(crate) fn floats(output: &Tensor) -> Result<Vec<f32>> {
    let floats: Vec<f32> = match output.dtype() {
        DType::F16 => output.data::<f16>().iter().map(|number| number.to_f32()).collect(),
        DType::BF16 => output.data::<bf16>().iter().map(|number| number.to_f32()).collect(),
        DType::F64 => output.data::<f64>().iter().map(|&number| number as f32).collect(),
        _ => output.data::<f32>().to_vec(),
    };
    if floats.iter().all(|number| number.is_finite()) {
        Ok(floats)
    } else {
        Err(Code::ExecutionFailed.error("the model gave NaN or an infinity for one of the inputs"))
    }
}

/// For an output whose size was not known until it was run.
pub(crate) fn misshapen(output: &Tensor, wanted: &str) -> Error {
    Code::ExecutionFailed.error(format!("the model gave an output of shape {:?}, and not {wanted}", output.shape()))
}

pub(crate) fn sigmoid(logit: f32) -> f32 {
    (1.0 / (1.0 + (-f64::from(logit)).exp())) as f32
}

pub(crate) fn softmax(logits: &mut [f32]) {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    logits.iter_mut().for_each(|logit| *logit = (*logit - most).exp());
    let total: f64 = logits.iter().copied().map(f64::from).sum();
    logits.iter_mut().for_each(|weight| *weight = (f64::from(*weight) / total) as f32);
}

/// The positions of the scores, with the highest first. Equal ones keep their order.
pub(crate) fn ranking(scores: &[f32]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&one, &other| scores[other].total_cmp(&scores[one]));
    order
}
