//! Reads a generated reply as it is streamed.

use anyhow::{Context, Result, anyhow, bail};
use reqwest::{Response, Url};
use serde_json::Value;

use super::http::cause;
use super::{Client, NOT_OURS, Refusal};

/// The chunks of one of OpenAI's streams.
pub struct Chunks {
    response: Response,
    unread: Vec<u8>,
}

impl Chunks {
    pub async fn of(client: &Client, url: &Url, request: &Value) -> Result<Self> {
        Ok(Self { response: client.begin(client.http.post(url.clone()).json(request)).await?, unread: Vec::new() })
    }

    /// `None` at the end of a reply that is whole.
    pub async fn next(&mut self) -> Result<Option<Value>> {
        loop {
            let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') else {
                let more =
                    self.response.chunk().await.map_err(|error| anyhow!("the reply broke off: {}", cause(&error)))?;
                self.unread.extend_from_slice(&more.context("the reply broke off")?);
                continue;
            };
            let line = Vec::from_iter(self.unread.drain(..=end));
            let Some(data) = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) else { continue };
            if data == b"[DONE]" {
                return Ok(None);
            }
            let chunk: Value = serde_json::from_slice(data).context(NOT_OURS)?;
            match Refusal::of(&chunk) {
                Some(refusal) => bail!(refusal),
                None => return Ok(Some(chunk)),
            }
        }
    }
}
