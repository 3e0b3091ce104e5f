//! What a route does, which is declared with it and decides how it is logged and which errors it documents.

use axum::extract::Request;
use axum::middleware::map_request;
use millrace_engine::error::Code;
use utoipa::openapi::Response;
use utoipa_axum::router::UtoipaMethodRouter;

use super::access::operations;
use super::request_log::ChangeMark;

#[derive(Clone, Copy)]
pub enum Kind {
    /// Answers from what the server knows, or changes only this server.
    Plain,
    /// Says whether the server is live, or ready.
    Probe,
    /// Compiles or loads a model.
    Load,
    /// Runs a model.
    Run,
    /// Runs a model on text. The body may be what names the model.
    Text,
    /// Stores a version.
    Upload,
    /// Changes what is stored.
    Change,
    /// Changes what is stored, unless that conflicts with the rest.
    CheckedChange,
}

impl Kind {
    /// Beyond those that follow from a route's key, parameters and body.
    fn errors(self) -> &'static [Code] {
        match self {
            Self::Plain | Self::Change => &[],
            Self::Probe => &[Code::Unavailable],
            Self::Load => &[Code::TooLarge],
            Self::Run => &[Code::DeadlineExceeded],
            Self::Text => &[Code::NotFound, Code::DeadlineExceeded],
            Self::Upload => &[Code::Conflict],
            Self::CheckedChange => &[Code::Conflict],
        }
    }

    pub fn of<S: Clone + Send + Sync + 'static>(self, route: UtoipaMethodRouter<S>) -> UtoipaMethodRouter<S> {
        let (schemas, mut paths, mut router) = route;
        for (_, operation) in paths.paths.values_mut().flat_map(operations) {
            // The spec fills these in.
            let errors = self.errors().iter().map(|code| (code.status().to_string(), Response::new("").into()));
            operation.responses.responses.extend(errors);
        }
        if matches!(self, Self::Upload | Self::Change | Self::CheckedChange) {
            router = router.route_layer(map_request(mark_as_change));
        }
        (schemas, paths, router)
    }
}

async fn mark_as_change(request: Request) -> Request {
    request.extensions().get::<ChangeMark>().inspect(|mark| mark.set());
    request
}
