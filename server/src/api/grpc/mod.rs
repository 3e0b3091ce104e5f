//! The inference protocol over gRPC, on the HTTP port.
//!
//! Messages are framed here, because tonic's generated service cannot keep to the memory limit. Its decoder owns the
//! buffer, so a message that lacks room could wait only with its first part held and the rest in the connection's
//! window. It also expands and decodes a message before anything can count the result, and copies each reply.

mod footprint;
mod frames;
mod infer;
mod reply;
mod stream;
mod tensors;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::Version;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use bytes::Bytes;
use futures_util::FutureExt;
use millrace_engine::Engine;
use millrace_engine::catalog::{self, Which};
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::keys::{Caller, Permit, Role};
use millrace_engine::memory::Decoded;
use millrace_engine::trace::{KeyValue, Span};
use prost::Message;

use self::frames::Messages;
pub use self::reply::refusal;
use super::access::Gate;
use super::body::SizeLimit;
use crate::connections::StreamHandle;
use crate::protocol::health::health_check_response::ServingStatus;
use crate::protocol::health::{HealthCheckRequest, HealthCheckResponse};
use crate::protocol::messages::repository_parameter::ParameterChoice;
use crate::protocol::messages::{
    Empty, ModelConfigResponse, ModelRequest, ReadyResponse, RepositoryIndexRequest, RepositoryIndexResponse,
    RepositoryModelRequest, ServerLiveResponse,
};
use crate::protocol::{self, Override};
use crate::wire::Admit;

const SERVICE: &str = "inference.GRPCInferenceService";
const STREAM: &str = "ModelStreamInfer";
/// All but the probes.
const METHODS: [&str; 10] = [
    "ModelInfer",
    STREAM,
    "ServerMetadata",
    "ModelReady",
    "ModelMetadata",
    "ModelConfig",
    "ModelStatistics",
    "RepositoryIndex",
    "RepositoryModelLoad",
    "RepositoryModelUnload",
];
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";

pub fn is_call<B>(request: &Request<B>) -> bool {
    let is_grpc = |kind: &[u8]| kind == b"application/grpc" || kind == b"application/grpc+proto";
    request.version() == Version::HTTP_2
        && request.headers().get(CONTENT_TYPE).is_some_and(|kind| is_grpc(kind.as_bytes()))
}

pub fn is_probe(path: &str) -> bool {
    path == HEALTH_CHECK || matches!(method(path), Some("ServerLive" | "ServerReady"))
}

fn method(path: &str) -> Option<&str> {
    path.strip_prefix('/')?.strip_prefix(SERVICE)?.strip_prefix('/')
}

/// Names a span after a call. Of a path that is no method's, it takes nothing.
fn describe(span: &Span, path: &str) {
    let method = || method(path).filter(|name| METHODS.contains(name)).unwrap_or("_OTHER");
    span.name(|| format!("{SERVICE}/{}", method()));
    span.describe(|| {
        let named = [("rpc.system", "grpc"), ("rpc.service", SERVICE), ("rpc.method", method())];
        named.map(|(key, value)| KeyValue::new(key, value.to_owned()))
    });
}

pub async fn answer(gate: &Arc<Gate>, request: Request) -> Response {
    let (mut caller, mut permit) = (None, None);
    let mut response = without_panic(dispatch(gate, request, &mut caller, &mut permit)).await.unwrap_or_else(refusal);
    if let Some(caller) = caller {
        gate.note_caller(caller, permit, &mut response);
    }
    response
}

async fn without_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(Error::panicked("this request")))
}

/// `known` is left with the caller, for the log, and `permit` with what must last as long as the reply.
async fn dispatch(
    gate: &Arc<Gate>,
    request: Request,
    known: &mut Option<Arc<Caller>>,
    permit: &mut Option<Permit>,
) -> Result<Response> {
    let (engine, (mut head, body)) = (&gate.engine, request.into_parts());
    let messages = Messages::new(body, &head.headers, engine)?;
    let path = head.uri.path();
    describe(&Span::current(), path);
    match method(path) {
        Some("ServerLive") => {
            return Ok(reply::of(&ServerLiveResponse { live: engine.readiness.check_alive().is_ok() }));
        }
        Some("ServerReady") => return Ok(reply::of(&ReadyResponse { ready: engine.readiness.check_server().is_ok() })),
        None if path == HEALTH_CHECK => return check_health(engine, &read_small(messages).await?),
        _ => {}
    }
    let caller = known.insert(gate.authenticate(&head.headers).await?);
    let method = method(path).unwrap_or_default();
    // A stream's requests count one by one.
    if method != STREAM {
        *permit = caller.quota.admit()?;
    }
    caller.check_role(Role::Infer)?;
    Ok(match method {
        "ModelInfer" => infer::unary(engine, caller, messages).await?,
        STREAM => {
            let stream_handle: StreamHandle = head.extensions.remove().expect("every request has one");
            stream::open(gate.clone(), head.headers, messages, stream_handle)
        }
        "ServerMetadata" => reply::of(&protocol::server_metadata()),
        "ModelReady" => {
            let ready = match described(engine, caller, messages).await {
                Ok(version) => engine.readiness.check_version(&version).is_ok(),
                // Clients turn a status into an exception, where over HTTP they give False.
                Err(Error { code: Code::NotFound, .. }) => false,
                Err(error) => return Err(error),
            };
            reply::of(&ReadyResponse { ready })
        }
        "ModelMetadata" => reply::of(&protocol::model_metadata(engine, &*described(engine, caller, messages).await?)?),
        "ModelConfig" => {
            let version = described(engine, caller, messages).await?;
            reply::of(&ModelConfigResponse { config: Some(protocol::model_config(engine, &version).await?) })
        }
        "ModelStatistics" => {
            let ModelRequest { name, version } = read_small(messages).await?;
            let of = (!name.is_empty()).then(|| permitted(caller, &name, &version).map(|which| (&*name, which)));
            reply::of(&protocol::statistics(engine, caller, of.transpose()?).await?)
        }
        "RepositoryIndex" => {
            let RepositoryIndexRequest { ready } = read_small(messages).await?;
            reply::of(&RepositoryIndexResponse { models: protocol::repository_index(engine, caller, ready).await })
        }
        "RepositoryModelLoad" => load(engine, caller, messages).await?,
        "RepositoryModelUnload" => {
            caller.check_role(Role::Deploy)?;
            let request: RepositoryModelRequest = read_small(messages).await?;
            let dependents = request.parameters.get("unload_dependents").and_then(|it| it.parameter_choice.as_ref());
            let with_dependents = matches!(dependents, Some(ParameterChoice::BoolParam(true)));
            protocol::unload_model(engine, caller, managed_model(caller, &request)?, with_dependents).await?;
            reply::of(&Empty {})
        }
        _ => return Err(Code::MethodNotAllowed.error(format!("this server does not implement {path}"))),
    })
}

fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|error| Error::invalid(error.to_string()))
}

async fn read_small<M: Message + Default + 'static>(messages: Messages) -> Result<M> {
    let read = |message, _: &mut Admit<'_>| Ok(Decoded { made: decode(message)?, freed: 0 });
    Ok(messages.only(SizeLimit::SMALL).await?.decode(false, read).await?.0)
}

/// Which version is meant, of a model that the caller may use.
fn permitted(caller: &Caller, model: &str, version: &str) -> Result<Option<Which>> {
    caller.check_model(model)?;
    (!version.is_empty()).then(|| version.parse()).transpose()
}

async fn described(engine: &Engine, caller: &Caller, messages: Messages) -> Result<Arc<catalog::Version>> {
    let ModelRequest { name, version } = read_small(messages).await?;
    engine.catalog.describing(&name, permitted(caller, &name, &version)?).await
}

fn check_health(engine: &Engine, request: &HealthCheckRequest) -> Result<Response> {
    if !["", SERVICE].contains(&&*request.service) {
        return Err(Code::NotFound.error(format!("there is no service {:?}, only {SERVICE}", request.service)));
    }
    let status =
        if engine.readiness.check_server().is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
    Ok(reply::of(&HealthCheckResponse { status: status.into() }))
}

fn managed_model<'a>(caller: &Caller, request: &'a RepositoryModelRequest) -> Result<&'a str> {
    let model = if request.model_name.is_empty() { &request.repository_name } else { &request.model_name };
    caller.check_model(model).map(|()| model.as_str())
}

async fn load(engine: &Arc<Engine>, caller: &Caller, messages: Messages) -> Result<Response> {
    caller.check_role(Role::Deploy)?;
    let message = messages.only(SizeLimit::of_requests(engine)).await?;
    let read = |message: Bytes, admit: &mut Admit<'_>| {
        admit(footprint::of_load(&message)?)?;
        let (mut request, mut sent): (RepositoryModelRequest, _) = (decode(message)?, Override::default());
        for (key, value) in std::mem::take(&mut request.parameters) {
            sent.add(&key, |_| match value.parameter_choice {
                Some(ParameterChoice::BytesParam(bytes)) => Ok(bytes),
                Some(ParameterChoice::StringParam(text)) => Ok(text.into()),
                _ => Err(Error::invalid("it must be a string_param or a bytes_param")),
            })?;
        }
        Ok(Decoded { made: (request, sent), freed: 0 })
    };
    let ((request, sent), input_charge) = message.decode(true, read).await?;
    protocol::load_model(engine, caller, managed_model(caller, &request)?, sent, input_charge).await?;
    Ok(reply::of(&Empty {}))
}
