//! `millrace chat`.

use std::io::{IsTerminal, stdin};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::events::Chunks;
use super::request::read_file;
use super::{Client, Remote, Target};
use crate::cli::terminal::{self, prose, warn};
use crate::wire::decode_text;

#[derive(Args)]
#[command(after_help = "Examples:
  millrace chat assistant                   # a line for each turn; Ctrl+D ends it
  millrace chat assistant Hello --temperature 0
  millrace chat assistant:2 --system Summarise   # with a file on standard input")]
pub struct Arguments {
    /// A model that generates
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    /// One message to answer [default: standard input, all of it unless it is a terminal]
    message: Option<String>,

    /// The system message
    #[arg(long, env = "MILLRACE_SYSTEM", value_name = "TEXT")]
    system: Option<String>,

    /// From 0, which takes the likeliest tokens, to 2 [default: the checkpoint's]
    #[arg(long, env = "MILLRACE_TEMPERATURE", value_name = "NUMBER")]
    temperature: Option<f32>,

    /// The longest reply [default: as long as the context allows]
    #[arg(long, env = "MILLRACE_MAX_TOKENS", value_name = "COUNT")]
    max_tokens: Option<u32>,

    /// Makes the replies repeatable
    #[arg(long, env = "MILLRACE_SEED", value_name = "NUMBER")]
    seed: Option<u64>,

    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        // JSON would turn it into null.
        ensure!(self.temperature.is_none_or(f32::is_finite), "--temperature must be from 0 to 2");
        let client = self.remote.connect()?;
        let mut messages = Vec::from_iter(self.system.iter().map(|text| message("system", text)));
        if self.message.is_some() || !stdin().is_terminal() {
            let piped = || anyhow::Ok(decode_text(&read_file("-".as_ref())?)?.trim_end().to_owned());
            let text = self.message.clone().map_or_else(piped, Ok).context("standard input")?;
            ensure!(self.message.is_some() || !text.is_empty(), "standard input is empty; give a message");
            messages.push(message("user", &text));
            return self.reply(&client, &messages).await.map(drop);
        }
        // A wrong model shows before anything is typed.
        let version = client.get(&self.model.stored(&[])).await?;
        // With no task, it may be a version that the traffic does not reach.
        ensure!(version["task"] == "generate" || version["task"].is_null(), "{} does not generate", self.model);
        loop {
            terminal::print("> ")?;
            let Some(line) = stdin().lines().next().transpose().context("standard input")? else {
                return terminal::print("\n");
            };
            if line.trim().is_empty() {
                continue;
            }
            messages.push(message("user", &line));
            match self.reply(&client, &messages).await {
                Ok(reply) => messages.push(message("assistant", &reply)),
                // The conversation so far is kept.
                Err(error) => {
                    messages.pop();
                    warn(format_args!("{error:#}"));
                }
            }
        }
    }

    /// Prints the reply as it comes, and gives it without its reasoning.
    async fn reply(&self, client: &Client, messages: &[Value]) -> Result<String> {
        let request = json!({
            "model": self.model.in_a_body(), "messages": messages, "stream": true,
            "temperature": self.temperature, "max_tokens": self.max_tokens, "seed": self.seed,
        });
        let mut chunks = Chunks::of(client, &client.route(&["v1", "chat", "completions"]), &request).await?;
        let (mut reply, mut is_cut, mut thinking) = (String::new(), false, None);
        while let Some(chunk) = chunks.next().await? {
            let choice = &chunk["choices"][0];
            let text = choice["delta"]["content"].as_str().unwrap_or_default();
            match choice["delta"]["reasoning_content"].is_string() {
                true => _ = thinking.get_or_insert_with(|| terminal::notice("Thinking")),
                false => thinking = None,
            }
            reply += text;
            is_cut |= choice["finish_reason"] == "length";
            self.remote.show(&chunk, || Ok(prose(text)))?;
            if terminal::reader_has_left() {
                return Ok(reply);
            }
        }
        if !self.remote.json {
            terminal::print("\n")?;
        }
        if is_cut {
            warn("the reply was cut at its limit of tokens");
        }
        Ok(reply)
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}
