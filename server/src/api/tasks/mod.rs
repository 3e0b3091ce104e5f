//! The routes that take text, pictures and sound, in OpenAI's, Cohere's and Hugging Face's forms. They only parse and format.

mod body;
pub mod chat;
pub mod completions;
pub mod embeddings;
mod generation;
pub mod openai;
mod options;
pub mod predict;
pub mod rerank;
pub mod tokenize;
pub mod transcriptions;

use std::time::Instant;

use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use millrace_checkpoints::{Medium, Task};
use millrace_engine::Engine;
use millrace_engine::admitted::{Admitted, Timing};
use millrace_engine::catalog::{Version, Which};
use millrace_engine::error::{Error, Result};
use millrace_engine::keys::Caller;
use millrace_engine::memory::Charge;
use millrace_media::Side;
use millrace_tasks::Answered;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::ApiResult;
use super::infer::{SERVER_TIMING, server_timing};
use super::reply::{Parts, charged};
use super::unanswered::Unanswered;

/// The end of a text that is cut off.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TruncationDirection {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

impl From<TruncationDirection> for Side {
    fn from(direction: TruncationDirection) -> Self {
        match direction {
            TruncationDirection::Left => Self::Left,
            TruncationDirection::Right => Self::Right,
        }
    }
}

/// Clients name a model of the hub with its owner.
pub fn without_owner(model: &str) -> &str {
    model.rsplit('/').next().unwrap_or(model)
}

/// Parts `[OWNER/]NAME[:VERSION]`.
pub fn split_model(model: &str) -> (&str, Option<&str>) {
    let model = without_owner(model);
    model.split_once(':').map_or((model, None), |(name, version)| (name, Some(version)))
}

/// Where a model of this task is asked.
pub fn route_of(task: Task, medium: Medium, model: &str) -> String {
    match task {
        Task::Embed if medium.is_text() => "/v1/embeddings".into(),
        Task::Rerank => "/v1/rerank".into(),
        Task::Embed | Task::Classify | Task::Tag | Task::Answer => format!("/v1/models/{model}/predict"),
        Task::Generate => "/v1/chat/completions".into(),
        Task::Transcribe => "/v1/audio/transcriptions".into(),
    }
}

/// A request that has found the version which is to answer it.
struct Call<'a> {
    engine: &'a Engine,
    caller: &'a Caller,
    request: Unanswered,
    which: Option<Which>,
    /// Whether its body has pictures.
    has_pictures: bool,
}

impl<'a> Call<'a> {
    async fn to(engine: &'a Engine, caller: &'a Caller, model: &str) -> Result<Self> {
        let (arrived, (name, version)) = (Instant::now(), split_model(model));
        let which = version.map(str::parse).transpose().map_err(|error: Error| error.in_field("model"))?;
        let request = Unanswered::new(engine.resolve(caller, name, which).await?, arrived);
        Ok(Self { engine, caller, request, which, has_pictures: false })
    }

    /// Counts a failure that comes before the request is admitted.
    fn check<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| self.request.fail(error))
    }

    /// As [`Engine::admit`]. The task is checked before the model is loaded, and again if another version takes over.
    async fn admit<T, F: Future<Output = Result<T>>>(
        &mut self,
        tasks: &[Task],
        work: impl Fn(Admitted) -> F,
    ) -> Result<T> {
        let has_pictures = self.has_pictures;
        check_task(&self.request.version, tasks, has_pictures)?;
        let work = |request: Admitted| {
            let work = check_task(&request.version, tasks, has_pictures).map(|()| work(request));
            async { work?.await }
        };
        self.engine.admit(self.caller, &mut self.request.version, self.which, work).await
    }

    /// Answers with what `work` gives, and counts the request in the version's metrics. The version must have one of the
    /// `tasks`, if there are any.
    async fn answer<T: Serialize + Send + 'static, F: Future<Output = Result<Answered<T>>>>(
        mut self,
        tasks: &[Task],
        work: impl Fn(Admitted) -> F,
    ) -> ApiResult<Response> {
        let answered = self.admit(tasks, work).await;
        self.reply(answered).await
    }

    async fn reply<T: Serialize + Send + 'static>(self, answered: Result<Answered<T>>) -> ApiResult<Response> {
        self.reply_as("application/json", answered, body::write).await
    }

    async fn reply_as<T, F: Future<Output = Result<(Bytes, Charge)>>>(
        self,
        content_type: &str,
        answered: Result<Answered<T>>,
        write: impl FnOnce(Answered<T>) -> F,
    ) -> ApiResult<Response> {
        let Timing { queued, ran } = answered.as_ref().map(|answered| answered.timing).unwrap_or_default();
        let written = async { write(answered?).await }.await;
        let parts = written.map(|(body, mut charge)| Parts::new(vec![charged(body, &mut charge)]));
        let parts = self.request.reply(parts)?;
        let headers = [(CONTENT_TYPE, content_type.into()), (SERVER_TIMING, server_timing(queued, ran))];
        Ok((headers, [(CONTENT_LENGTH, parts.size_bytes())], parts.into_body()).into_response())
    }
}

fn check_task(version: &Version, served: &[Task], has_pictures: bool) -> Result<()> {
    let (medium, route) = (version.signature.medium, |task| route_of(task, version.signature.medium, &version.model));
    let message = match (version.signature.task, &version.signature.task_fault) {
        (Some(task), _) if has_pictures != (medium == Medium::Picture) => {
            format!("{version} has the task {task}, and takes {}; ask it at POST {}", medium.plural(), route(task))
        }
        (task, _) if served.is_empty() || task.is_some_and(|task| served.contains(&task)) => return Ok(()),
        (Some(task), _) => format!("{version} has the task {task}; ask it at POST {}", route(task)),
        (None, fault) => format!(
            "{version} has no task, and takes only tensors at POST /v2/models/{}/infer: {}",
            version.model,
            fault.as_deref().unwrap_or("it was stored without a tokeniser or a preprocessor_config.json")
        ),
    };
    Err(Error::invalid(message))
}
