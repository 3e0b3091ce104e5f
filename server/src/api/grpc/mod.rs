//! The inference protocol over gRPC, on the HTTP port.
//!
//! Messages are framed here and not by a generated server, so that they count against the memory limit as they arrive,
//! large ones are decoded off the connection's thread, and outputs are sent without a copy.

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
use prost::Message;

use self::frames::Messages;
pub use self::reply::refusal;
use super::access::Gate;
use super::body::{self, SizeLimit};
use crate::error::{Code, Error, Result};
use crate::keys::{Caller, Role};
use crate::models::{self, Which};
use crate::protocol::health::health_check_response::ServingStatus;
use crate::protocol::health::{HealthCheckRequest, HealthCheckResponse};
use crate::protocol::messages::repository_parameter::ParameterChoice;
use crate::protocol::messages::{
    Empty, ModelConfigResponse, ModelRequest, ReadyResponse, RepositoryIndexRequest, RepositoryIndexResponse,
    RepositoryModelRequest, ServerLiveResponse,
};
use crate::protocol::{self, Override};
use crate::service::Service;
use crate::wire::Admit;

const SERVICE: &str = "inference.GRPCInferenceService";
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
const STREAM: &str = "ModelStreamInfer";
const SMALL: SizeLimit = SizeLimit { bytes: 64 << 10, flag: "this call's limit" };

pub fn is_call<B>(request: &Request<B>) -> bool {
    let is_grpc = |kind: &[u8]| kind == b"application/grpc" || kind == b"application/grpc+proto";
    request.version() == Version::HTTP_2
        && request.headers().get(CONTENT_TYPE).is_some_and(|kind| is_grpc(kind.as_bytes()))
}

/// Whether the request's body may rightly be silent for long.
pub fn is_stream<B>(request: &Request<B>) -> bool {
    is_call(request) && method(request.uri().path()) == Some(STREAM)
}

fn method(path: &str) -> Option<&str> {
    path.strip_prefix('/')?.strip_prefix(SERVICE)?.strip_prefix('/')
}

pub async fn answer(gate: &Arc<Gate>, request: Request) -> Response {
    let mut caller = None;
    let mut response = without_panic(dispatch(gate, request, &mut caller)).await.unwrap_or_else(refusal);
    if let Some(caller) = caller {
        gate.note_caller(caller, &mut response);
    }
    response
}

async fn without_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(Error::panicked("this request")))
}

/// `known` is left with the caller, for the log.
async fn dispatch(gate: &Arc<Gate>, request: Request, known: &mut Option<Arc<Caller>>) -> Result<Response> {
    let (service, (mut head, body)) = (&gate.service, request.into_parts());
    let messages = Messages::new(body, &head.headers, head.extensions.remove(), service)?;
    let path = head.uri.path();
    match method(path) {
        Some("ServerLive") => return Ok(reply::of(&ServerLiveResponse { live: true })),
        Some("ServerReady") => return Ok(reply::of(&ReadyResponse { ready: service.check_server_ready().is_ok() })),
        None if path == HEALTH_CHECK => return check_health(service, &read_small(messages).await?),
        _ => {}
    }
    // Every key has the role that inference needs.
    let caller = known.insert(gate.authenticate(&head.headers).await?);
    Ok(match method(path).unwrap_or_default() {
        "ModelInfer" => infer::unary(service, caller, messages).await?,
        STREAM => stream::open(gate.clone(), head.headers, messages),
        "ServerMetadata" => reply::of(&protocol::server_metadata()),
        "ModelReady" => {
            let ready = match described(service, caller, messages).await {
                Ok(version) => service.check_ready(&version).is_ok(),
                // Clients turn a status into an exception, where over HTTP they give False.
                Err(Error { code: Code::NotFound, .. }) => false,
                Err(error) => return Err(error),
            };
            reply::of(&ReadyResponse { ready })
        }
        "ModelMetadata" => reply::of(&service.model_metadata(&*described(service, caller, messages).await?)?),
        "ModelConfig" => {
            let version = described(service, caller, messages).await?;
            reply::of(&ModelConfigResponse { config: Some(protocol::model_config(&version)) })
        }
        "ModelStatistics" => {
            let ModelRequest { name, version } = read_small(messages).await?;
            let of = (!name.is_empty()).then(|| permitted(caller, &name, &version).map(|which| (&*name, which)));
            reply::of(&service.statistics(caller, of.transpose()?).await?)
        }
        "RepositoryIndex" => {
            let RepositoryIndexRequest { ready } = read_small(messages).await?;
            reply::of(&RepositoryIndexResponse { models: service.repository_index(caller, ready).await })
        }
        "RepositoryModelLoad" => load(service, caller, messages).await?,
        "RepositoryModelUnload" => {
            caller.check_role(Role::Deploy)?;
            service.unload_model(managed_model(caller, &read_small(messages).await?)?).await?;
            reply::of(&Empty {})
        }
        _ => return Err(Code::MethodNotAllowed.error(format!("this server does not implement {path}"))),
    })
}

fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|error| Error::invalid(error.to_string()))
}

async fn read_small<M: Message + Default>(messages: Messages) -> Result<M> {
    decode(messages.only(SMALL).await?.0)
}

/// Which version is meant, of a model that the caller may use.
fn permitted(caller: &Caller, model: &str, version: &str) -> Result<Option<Which>> {
    caller.check_model(model)?;
    (!version.is_empty()).then(|| version.parse()).transpose()
}

async fn described(service: &Service, caller: &Caller, messages: Messages) -> Result<Arc<models::Version>> {
    let ModelRequest { name, version } = read_small(messages).await?;
    service.catalog.describing(&name, permitted(caller, &name, &version)?).await
}

fn check_health(service: &Service, request: &HealthCheckRequest) -> Result<Response> {
    if !["", SERVICE].contains(&&*request.service) {
        return Err(Code::NotFound.error(format!("there is no service {:?}, only {SERVICE}", request.service)));
    }
    let status = if service.check_server_ready().is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
    Ok(reply::of(&HealthCheckResponse { status: status.into() }))
}

fn managed_model<'a>(caller: &Caller, request: &'a RepositoryModelRequest) -> Result<&'a str> {
    let model = if request.model_name.is_empty() { &request.repository_name } else { &request.model_name };
    caller.check_model(model).map(|()| model.as_str())
}

async fn load(service: &Arc<Service>, caller: &Caller, messages: Messages) -> Result<Response> {
    caller.check_role(Role::Deploy)?;
    let (message, intake) = messages.only(SizeLimit::of_requests(service)).await?;
    let read = move |admit: &mut Admit<'_>| {
        admit(footprint::of_load(&message)?)?;
        let (mut request, mut sent): (RepositoryModelRequest, _) = (decode(message)?, Override::default());
        for (key, value) in std::mem::take(&mut request.parameters) {
            sent.add(&key, |_| match value.parameter_choice {
                Some(ParameterChoice::BytesParam(bytes)) => Ok(bytes),
                Some(ParameterChoice::StringParam(text)) => Ok(text.into()),
                _ => Err(Error::invalid("it must be a string_param or a bytes_param")),
            })?;
        }
        Ok((request, sent))
    };
    let ((request, sent), intake) = body::decode(true, intake, read).await?;
    service.load_model(managed_model(caller, &request)?, sent, intake).await?;
    Ok(reply::of(&Empty {}))
}
