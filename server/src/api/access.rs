//! Checks a request's key and its limits before its body is read.
//!
//! The rules are read from the OpenAPI spec, so the two cannot disagree. Whatever the spec does not open is closed.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use axum::extract::{FromRequestParts, MatchedPath, RawPathParams, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use millrace_engine::Engine;
use millrace_engine::error::{Error, Result};
use millrace_engine::keys::{AdminKey, Caller, Permit, Role};
use millrace_engine::trace::{KeyValue, Span};
use utoipa::openapi::OpenApi;
use utoipa::openapi::path::{Operation, PathItem};
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityRequirement, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;

use super::error::{ApiError, ApiResult};
use super::extract::header;
use super::tasks::split_model;
use super::unrouted::no_such_method;

const SCHEME: &str = "key";
/// The path parameter that names a model.
const MODEL: &str = "name";
static METHODS: [Method; 5] = [Method::GET, Method::PUT, Method::POST, Method::DELETE, Method::PATCH];

/// None is no key at all.
fn security(role: Option<Role>) -> Option<Vec<SecurityRequirement>> {
    Some(role.map(|role| SecurityRequirement::new(SCHEME, [role.name()])).into_iter().collect())
}

fn role_for(operation: &Operation) -> Option<Role> {
    let mut roles = [None].into_iter().chain(Role::ALL.map(Some));
    roles.find(|&role| operation.security == security(role)).unwrap_or(Some(Role::Admin))
}

pub fn operations(item: &mut PathItem) -> impl Iterator<Item = (Method, &mut Operation)> {
    let PathItem { get, put, post, delete, patch, .. } = item;
    METHODS
        .iter()
        .cloned()
        .zip([get, put, post, delete, patch])
        .filter_map(|(method, slot)| Some((method, slot.as_mut()?)))
}

pub fn with_key_scheme(mut spec: OpenApi) -> OpenApi {
    let description = "Needed if the server has --admin-key, or its store has keys. Each operation names the least role that may call it.";
    let bearer = HttpBuilder::new().scheme(HttpAuthScheme::Bearer).description(Some(description)).build();
    spec.components.get_or_insert_default().add_security_scheme(SCHEME, SecurityScheme::Http(bearer));
    spec.security = security(Some(Role::Admin));
    spec
}

/// Opens routes to a role and those above it, or with None to everybody.
pub fn needing(role: Option<Role>, mut routes: OpenApiRouter<Arc<Engine>>) -> OpenApiRouter<Arc<Engine>> {
    for (_, operation) in routes.get_openapi_mut().paths.paths.values_mut().flat_map(operations) {
        operation.security = security(role);
    }
    routes
}

pub struct Gate {
    pub engine: Arc<Engine>,
    admin_key: Option<AdminKey>,
    /// By path, as the spec writes it.
    rules: HashMap<String, Vec<(Method, Option<Role>)>>,
}

enum Rule {
    Open,
    Needs(Role),
    /// With those that the path takes.
    NoSuchMethod(String),
}

impl Gate {
    pub fn new(engine: Arc<Engine>, admin_key: Option<AdminKey>, spec: &OpenApi) -> Self {
        let rules = spec.paths.paths.clone().into_iter().map(|(path, mut item)| {
            (path, operations(&mut item).map(|(method, operation)| (method, role_for(operation))).collect())
        });
        Self { engine, admin_key, rules: rules.collect() }
    }

    pub async fn authenticate(&self, headers: &HeaderMap) -> Result<Arc<Caller>> {
        self.engine.keys.authenticate(self.admin_key.as_ref(), header(headers, AUTHORIZATION)).await
    }

    /// For the log, which also holds the permit until the reply has been sent.
    pub fn note_caller(&self, caller: Arc<Caller>, permit: Option<Permit>, response: &mut Response) {
        if let Some(permit) = permit {
            response.extensions_mut().insert(Arc::new(permit));
        }
        if self.admin_key.is_some() || self.engine.keys.has_had_keys() {
            response.extensions_mut().insert(caller);
        }
    }

    /// Each path, with the methods that it takes.
    pub fn routes(&self) -> impl Iterator<Item = (&str, String)> {
        self.rules.iter().map(|(path, rules)| (path.as_str(), methods(rules)))
    }

    fn rule(&self, request: &Parts) -> Rule {
        // With no route, all that any key can get is the 404.
        let Some(path) = request.extensions.get::<MatchedPath>() else { return Rule::Needs(Role::Infer) };
        let Some(rules) = self.rules.get(path.as_str()) else { return Rule::Needs(Role::Admin) };
        let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
        match rules.iter().find(|(known, _)| known == method) {
            Some((_, role)) => role.map_or(Rule::Open, Rule::Needs),
            None => Rule::NoSuchMethod(methods(rules)),
        }
    }
}

fn methods(rules: &[(Method, Option<Role>)]) -> String {
    Vec::from_iter(rules.iter().map(|(method, _)| method.as_str())).join(" or ")
}

pub fn admit(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> impl Future<Output = Response> {
    or_500(run_if_allowed(gate, request, next).map(IntoResponse::into_response))
}

/// A layer of its own for panics would cost every request another boxed future.
fn or_500(response: impl Future<Output = Response>) -> impl Future<Output = Response> {
    let panicked = |_| ApiError(Error::panicked("this request")).into_response();
    AssertUnwindSafe(response).catch_unwind().map(move |outcome| outcome.unwrap_or_else(panicked))
}

async fn run_if_allowed(gate: Arc<Gate>, request: Request, next: Next) -> ApiResult<Response> {
    let (mut head, body) = request.into_parts();
    describe(&Span::current(), &head);
    let role = match gate.rule(&head) {
        Rule::Open => return Ok(next.run(Request::from_parts(head, body)).await),
        Rule::Needs(role) => role,
        Rule::NoSuchMethod(methods) => return Err(no_such_method(&head.method, &head.uri, &methods).into()),
    };
    let caller = gate.authenticate(&head.headers).await?;
    let mut permit = None;
    let allowed = async {
        permit = caller.quota.admit()?;
        authorise(&caller, role, &mut head).await
    };
    let mut response = match allowed.await {
        Ok(()) => {
            head.extensions.insert(caller.clone());
            // Caught here too, so that the log names the caller.
            or_500(next.run(Request::from_parts(head, body))).await
        }
        Err(refusal) => ApiError(refusal).into_response(),
    };
    gate.note_caller(caller, permit, &mut response);
    Ok(response)
}

/// Names a span after the route, and not the path, which is the client's text.
fn describe(span: &Span, request: &Parts) {
    let route = || request.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let method = || METHODS.iter().find(|&method| method == request.method).map_or("_OTHER", Method::as_str);
    span.name(|| format!("{} {}", method(), route()).trim_end().into());
    span.describe(|| [KeyValue::new("http.request.method", method()), KeyValue::new("http.route", route().to_owned())]);
}

async fn authorise(caller: &Caller, role: Role, request: &mut Parts) -> Result<()> {
    caller.check_role(role)?;
    if caller.may_use_every_model() || request.extensions.get::<MatchedPath>().is_none() {
        return Ok(());
    }
    let parameters = RawPathParams::from_request_parts(request, &()).await;
    let parameters = parameters.map_err(|rejection| Error::invalid(rejection.body_text()))?;
    // A route that does not take an owner or a version in a name finds no model by such a name.
    let mut models = parameters.iter().filter(|&(parameter, _)| parameter == MODEL);
    models.try_for_each(|(_, model)| caller.check_model(split_model(model).0))
}
