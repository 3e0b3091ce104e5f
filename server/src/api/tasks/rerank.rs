//! Cohere's and Jina's reranking. One reply suits the clients of both.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::extract::Request;
use axum::response::Response;
use millrace_checkpoints::Task;
use millrace_engine::admitted::Admitted;
use millrace_tasks::rerank::{Ranked, rerank};
use millrace_tasks::{Input, Inputs, Truncation};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::body::{self, Unsupported};
use super::embeddings::Usage;
use super::{Call, TruncationDirection};
use crate::api::error::ApiResult;
use crate::api::{Calling, State};

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported::unless("max_chunks_per_doc", "1"),
    Unsupported::unless("rank_fields", "[\"text\"]"),
    Unsupported::unless("raw_scores", "false"),
    Unsupported::new("instruction"),
    Unsupported::new("prompt"),
    Unsupported::new("prompt_name"),
    Unsupported::new("truncate_prompt_tokens"),
];

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"model": "rerank", "query": "What turns a wheel?", "documents": ["Water", "Flour"]})))]
pub struct RerankRequest {
    /// `NAME` or `NAME:VERSION`.
    model: String,
    #[schema(value_type = String)]
    query: Arc<str>,
    documents: Vec<Candidate>,
    /// How many results to give. By default, all.
    #[serde(alias = "top_k")]
    #[schema(value_type = Option<usize>, minimum = 1)]
    top_n: Option<NonZeroUsize>,
    #[serde(default)]
    return_documents: bool,
    /// Cuts each document to this many tokens.
    #[schema(value_type = Option<usize>, minimum = 1)]
    max_tokens_per_doc: Option<NonZeroUsize>,
    /// Whether a pair that is too long is cut. By default, the version's setting.
    truncate: Option<bool>,
    truncation_direction: Option<TruncationDirection>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "it must be a string, or an object with a string as its text")]
pub enum Candidate {
    #[schema(value_type = String)]
    Text(Arc<str>),
    Document {
        #[schema(value_type = String)]
        text: Arc<str>,
    },
}

#[derive(Serialize, ToSchema)]
pub struct Document {
    #[schema(value_type = String)]
    text: Arc<str>,
}

impl Candidate {
    fn text(&self) -> Arc<str> {
        let (Self::Text(text) | Self::Document { text }) = self;
        text.clone()
    }
}

#[derive(Serialize, ToSchema)]
pub struct Ranking {
    id: String,
    model: String,
    /// The best first.
    results: Vec<RankedDocument>,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
pub struct RankedDocument {
    /// Its place in the request.
    index: usize,
    /// The sigmoid of the model's logit.
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    document: Option<Document>,
}

/// Rank documents by their relevance to a query
#[utoipa::path(
    post, path = "/v1/rerank", tag = "text", request_body = RerankRequest,
    responses((status = 200, description = "The documents' scores", body = Ranking))
)]
pub async fn rerank_documents(engine: State, caller: Calling, request: Request) -> ApiResult<Response> {
    let body = body::read::<RerankRequest>(&engine, request, UNSUPPORTED).await?;
    let fields = &body.fields;
    let work = |request: Admitted| async move {
        let pair = |document: &Candidate| Input { first: fields.query.clone(), second: Some(document.text()) };
        let truncation = Truncation { is_wanted: fields.truncate, side: fields.truncation_direction.map(Into::into) };
        let pairs = Inputs::new("documents", fields.documents.iter().map(pair).collect(), truncation)?;
        let mut answered = rerank(&request, &pairs, fields.max_tokens_per_doc.map(usize::from)).await?;
        if fields.return_documents {
            answered.charge.grow(fields.documents.iter().map(|it| it.text().len()).sum(), "the reply").await?;
        }
        let result = |Ranked { index, score }| {
            let document = fields.return_documents.then(|| Document { text: fields.documents[index].text() });
            RankedDocument { index, relevance_score: score, document }
        };
        let (id, model) = (format!("{:032x}", fastrand::u128(..)), request.version.model.clone());
        let (usage, shown) = (Usage::of(answered.tokens), fields.top_n.map_or(usize::MAX, usize::from));
        Ok(answered.map(|all| Ranking { id, model, results: all.into_iter().take(shown).map(result).collect(), usage }))
    };
    Call::to(&engine, &caller, &fields.model).await?.answer(&[Task::Rerank], work).await
}

/// Rank documents, at the path of Cohere's second version
#[utoipa::path(
    post, path = "/v2/rerank", tag = "text", request_body = RerankRequest,
    responses((status = 200, description = "The documents' scores", body = Ranking))
)]
pub async fn rerank_documents_v2(engine: State, caller: Calling, request: Request) -> ApiResult<Response> {
    rerank_documents(engine, caller, request).await
}
