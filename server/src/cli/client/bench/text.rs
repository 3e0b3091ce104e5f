//! Requests of text for a model's task.

use std::cell::Cell;

use anyhow::{Context, Result};
use millrace_checkpoints::{Medium, Task};
use millrace_ir::Tensor;
use millrace_ir::step::{self, PAGE_TOKENS};
use reqwest::Url;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::load::Sample;
use crate::api::route_of;
use crate::cli::client::events::Chunks;
use crate::cli::client::request::RequestBody;
use crate::cli::client::{Client, NOT_OURS, Target, typed};

pub const DEFAULT_TEXT: &str = "The river rose in the night, and the miller went out with a lamp to shut the sluice before \
    the wheel broke.";
const QUESTION: &str = "Who went out?";

pub struct TextRequests<'a> {
    pub client: &'a Client,
    pub model: &'a Target,
    pub task: Task,
    pub text: &'a str,
    /// In each request.
    pub texts: usize,
    /// To generate for each.
    pub tokens: u32,
    pub sent: Cell<u64>,
}

impl TextRequests<'_> {
    fn url(&self) -> Url {
        let path = route_of(self.task, Medium::Text, &self.model.in_a_body()).replace("/chat/", "/");
        self.client.path(&path)
    }

    pub async fn send(&self) -> Result<Sample> {
        let (model, texts) = (self.model.in_a_body(), vec![self.text; self.texts]);
        let request = match self.task {
            Task::Embed => json!({"model": model, "input": texts, "encoding_format": "base64"}),
            Task::Rerank => json!({"model": model, "query": QUESTION, "documents": texts}),
            Task::Classify | Task::Tag => json!({"inputs": texts}),
            Task::Answer => json!({"inputs": vec![json!({"question": QUESTION, "context": self.text}); self.texts]}),
            Task::Generate => return self.generate().await,
            Task::Transcribe => anyhow::bail!("{model} takes sound, and not text"),
        };
        Sample::of(&self.client.send(self.client.http.post(self.url()).json(&request)).await?)
    }

    async fn generate(&self) -> Result<Sample> {
        // Each prompt starts with a number of its own, or the cache would answer for it.
        let prompt = || format!("{} {}", self.sent.replace(self.sent.get() + 1), self.text);
        let request = json!({
            "model": self.model.in_a_body(), "prompt": Vec::from_iter(std::iter::repeat_with(prompt).take(self.texts)),
            "max_tokens": self.tokens, "temperature": 0, "ignore_eos": true,
            "stream": true, "stream_options": {"include_usage": true},
        });
        let sent = Instant::now();
        // The reply's head comes with its first token.
        let mut chunks = Chunks::of(self.client, &self.url(), &request).await?;
        let (first_token, mut tokens) = (sent.elapsed(), None);
        while let Some(chunk) = chunks.next().await? {
            tokens = chunk["usage"]["completion_tokens"].as_u64();
        }
        Ok(Sample::Generated { tokens: tokens.context(NOT_OURS)?, first_token })
    }

    /// The step that follows the text in each of its sequences, to be profiled.
    pub async fn step(&self) -> Result<RequestBody> {
        let url = self.client.route(&["v1", "models", &self.model.in_a_body(), "tokenize"]);
        let reply: Value =
            self.client.send(self.client.http.post(url).json(&json!({"text": self.text}))).await?.json()?;
        let tokens: Vec<i64> = typed(&reply["tokens"])?;
        let (count, rows) = (self.texts, Vec::from_iter(0..self.texts as i64));
        let pages = tokens.len() / PAGE_TOKENS + 1;
        let tensors = [
            (step::TOKENS, Tensor::vector(vec![tokens.last().copied().unwrap_or(0); count])),
            (step::POSITIONS, Tensor::vector(vec![tokens.len() as i64; count])),
            (step::SEQUENCES, Tensor::vector(rows.clone())),
            (step::PAGES, Tensor::from_vec(vec![count, pages], Vec::from_iter(0..(count * pages) as i64))),
            (step::ROWS, Tensor::vector(rows)),
        ];
        RequestBody::of(&tensors.map(|(name, tensor)| (name.to_owned(), tensor)), true)
    }
}
