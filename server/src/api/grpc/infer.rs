//! One inference, alone in its call or from a stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::response::Response;
use bytes::Bytes;
use millrace_engine::Engine;
use millrace_engine::catalog::Version;
use millrace_engine::error::{Error, Result};
use millrace_engine::inference::Answer;
use millrace_engine::keys::Caller;
use millrace_engine::memory::{Decoded, InputCharge};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::frames::Messages;
use super::{decode, footprint, permitted, reply, tensors};
use crate::api::body::{self, Received, SizeLimit};
use crate::api::reply::{Parts, charged};
use crate::api::unanswered::Unanswered;
use crate::protocol::DecodedRequest;
use crate::protocol::messages::infer_parameter::ParameterChoice;
use crate::protocol::messages::{InferParameter, InferTensor, ModelInferRequest, ModelInferResponse};
use crate::wire::{self, Admit};

/// Field numbers of `ModelInferResponse` and `ModelStreamInferResponse`.
const RAW_OUTPUT_CONTENTS: u32 = 6;
const INFER_RESPONSE: u32 = 2;
const MAX_NAME_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Unary,
    Streamed,
}

/// A message that could be decoded, whether or not its tensors are sound.
pub struct Call {
    pub id: String,
    model: String,
    version: String,
    inference: Result<DecodedRequest>,
    input_charge: InputCharge,
    arrived: Instant,
}

pub async fn unary(engine: &Engine, caller: &Caller, messages: Messages) -> Result<Response> {
    let call = Call::read(messages.only(SizeLimit::of_requests(engine)).await?).await?;
    let version = call.find_version(engine, caller).await?;
    call.run(engine, caller, version, Kind::Unary).await.map(reply::of_parts)
}

impl Call {
    pub async fn read(message: Received) -> Result<Self> {
        let (arrived, is_heavy) = (Instant::now(), message.body.received() > body::INLINE_BYTES);
        let read = |message: Bytes, admit: &mut Admit<'_>| {
            let passing = footprint::of_inference(&message)?;
            admit(passing)?;
            let mut request: ModelInferRequest = decode(message)?;
            // The engine keeps a copy, for another try.
            let kept = 2 * tensor_name_bytes(&request)?;
            let names = [&mut request.id, &mut request.model_name, &mut request.model_version].map(std::mem::take);
            let freed = passing.saturating_sub(kept).saturating_sub(names.iter().map(String::len).sum());
            Ok(Decoded { made: (names, tensors::inference(request, admit)), freed })
        };
        let (([id, model, version], inference), input_charge) = message.decode(is_heavy, read).await?;
        Ok(Self { id, model, version, inference, input_charge, arrived })
    }

    pub async fn find_version(&self, engine: &Engine, caller: &Caller) -> Result<Arc<Version>> {
        engine.resolve(caller, &self.model, permitted(caller, &self.model, &self.version)?).await
    }

    /// Gives the parts of the reply's message.
    pub async fn run(self, engine: &Engine, caller: &Caller, version: Arc<Version>, kind: Kind) -> Result<Parts> {
        let which = self.version.parse().ok();
        let Self { id, inference, mut input_charge, arrived, .. } = self;
        let mut unanswered = Unanswered::new(version, arrived);
        let answered = async {
            let mut decoded = inference?;
            decoded.inference.which = which;
            decoded.inference.memory = Some(input_charge.hand_over());
            let encode = |answer| {
                drop(input_charge);
                encode(answer, id, kind)
            };
            decoded.submit(engine, caller, &mut unanswered.version, encode).await
        };
        let outcome = answered.await;
        unanswered.reply(outcome)
    }
}

/// Refuses long names, since errors quote them, which takes several times their size.
fn tensor_name_bytes(request: &ModelInferRequest) -> Result<usize> {
    let inputs = request.inputs.iter().flat_map(|input| [&input.name, &input.datatype]);
    let names = inputs.chain(request.outputs.iter().map(|output| &output.name));
    let is_long = |name: &String| name.len() > MAX_NAME_BYTES;
    if names.clone().any(is_long) || is_long(&request.model_name) || is_long(&request.model_version) {
        return Err(Error::invalid("a name in the request is over 64 KiB"));
    }
    Ok(names.map(String::len).sum())
}

async fn encode(mut answer: Answer, id: String, kind: Kind) -> Result<Parts> {
    // Numbers are sent as they lie.
    let texts = answer.outputs.iter().filter(|(_, tensor)| tensor.bytes().is_none());
    let to_write = texts.map(|(_, tensor)| tensor.size_bytes()).sum::<usize>() + id.len();
    answer.charge.grow(to_write, "the reply").await?;
    let write = move || write(answer, id, kind);
    if to_write > body::INLINE_BYTES { tokio::task::spawn_blocking(write).await? } else { write() }
}

fn write(Answer { version, outputs, mut charge, .. }: Answer, id: String, kind: Kind) -> Result<Parts> {
    let (mut described, mut parts) = (Vec::with_capacity(outputs.len()), vec![Bytes::new()]);
    for (name, tensor) in outputs {
        let raw = wire::binary::encode(&tensor)?;
        parts.extend([field_start(RAW_OUTPUT_CONTENTS, raw.len()), charged(raw, &mut charge)]);
        let shape = tensor.shape().iter().map(|&size| size as i64).collect();
        described.push(InferTensor { name, datatype: tensor.dtype().name().into(), shape, contents: None });
    }
    let head = ModelInferResponse {
        model_name: version.model.clone(),
        model_version: version.number.to_string(),
        outputs: described,
        ..empty_response(id, kind)
    };
    parts[0] = charged(head.encode_to_vec().into(), &mut charge);
    if kind == Kind::Streamed {
        parts.insert(0, field_start(INFER_RESPONSE, parts.iter().map(Bytes::len).sum()));
    }
    reply::frame(parts)
}

pub fn empty_response(id: String, kind: Kind) -> ModelInferResponse {
    let mut parameters = BTreeMap::new();
    if kind == Kind::Streamed {
        let yes = InferParameter { parameter_choice: Some(ParameterChoice::BoolParam(true)) };
        parameters.insert("triton_final_response".into(), yes);
    }
    ModelInferResponse { id, parameters, ..Default::default() }
}

fn field_start(tag: u32, len: usize) -> Bytes {
    let mut start = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut start);
    encode_varint(len as u64, &mut start);
    start.into()
}
