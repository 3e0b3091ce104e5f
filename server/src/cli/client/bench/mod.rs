//! `millrace bench`.

mod load;
mod media;
mod text;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::builder::BoolishValueParser;
use clap::{Args, value_parser};
use millrace_checkpoints::{Medium, Task};
use reqwest::Url;
use serde_json::{Value, json};
use tokio::time::timeout;

pub(super) use self::load::percentile;
use self::load::{Measurement, PATIENCE, Sample, TOO_SLOW};
use self::text::{DEFAULT_TEXT, TextRequests};
use super::made_up::{self, Shapes, parse_shape};
use super::media::MediaRequest;
use super::request::{InputFile, RequestBody};
use super::{Client, Refusal, Remote, Target, parse_dim, profile, typed};
use crate::api::{Profile, VersionInfo};
use crate::cli::positive_duration;
use crate::cli::terminal::{line, list};

const DEFAULT_TOKENS: u32 = 64;

#[derive(Args)]
#[command(after_help = "Examples:
  millrace bench embed --texts 32
  millrace bench chat --tokens 128 --concurrency 1,8
  millrace bench embed --dims batch:8,sequence:128 --concurrency 1,4,16
  millrace bench resnet --shape pixels:1,3,224,224 --profile
  millrace bench whisper --input talk.mp3 --duration 20s --json")]
pub struct Arguments {
    /// The model, and by default its newest version
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    /// The text to send to a model that takes text [default: a sentence]
    #[arg(long, env = "MILLRACE_TEXT", value_name = "TEXT", conflicts_with_all = ["dims", "shape", "input"])]
    text: Option<String>,

    /// How many times the text is in each request [default: 1]
    #[arg(long, env = "MILLRACE_TEXTS", value_name = "COUNT", conflicts_with_all = ["dims", "shape", "input"])]
    #[arg(value_parser = value_parser!(u16).range(1..=2048))]
    texts: Option<u16>,

    /// How many tokens to generate for each text [default: 64]
    #[arg(long, env = "MILLRACE_TOKENS", value_name = "COUNT", conflicts_with_all = ["dims", "shape", "input"])]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    tokens: Option<u32>,

    /// Sends tensors, with these sizes of named dimensions [default: the version's typical_dims; else 1 for a leading one, and 128]
    #[arg(long, env = "MILLRACE_DIMS", value_name = "NAME:SIZE", value_delimiter = ',', value_parser = parse_dim)]
    dims: Vec<(String, usize)>,

    /// One input's whole shape, as in pixels:1,3,224,224; repeat it for more
    #[arg(long, env = "MILLRACE_SHAPE", value_name = "INPUT:SIZES", value_parser = parse_shape)]
    shape: Vec<(String, Vec<usize>)>,

    /// A file to send, as infer takes it, in place of made-up inputs; repeat it for more
    #[arg(long, env = "MILLRACE_INPUT", value_name = "[INPUT=]FILE", conflicts_with_all = ["dims", "shape"])]
    input: Vec<PathBuf>,

    /// Requests in flight. Each number in a list is measured in turn
    #[arg(long, env = "MILLRACE_CONCURRENCY", value_name = "COUNT", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = value_parser!(u16).range(1..=4096))]
    concurrency: Vec<u16>,

    /// How long each measurement sends requests
    #[arg(long, env = "MILLRACE_DURATION", value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    duration: Duration,

    /// Also show each step's time, GFLOP/s and bytes a second, and their sums by operator
    #[arg(long, env = "MILLRACE_PROFILE", value_parser = BoolishValueParser::new())]
    profile: bool,

    #[command(flatten)]
    remote: Remote,
}

/// What was sent, in words and as JSON, and how it fared.
struct Report {
    sent: (String, Value),
    measurements: Vec<Measurement>,
    profile: Option<Profile>,
}

impl Arguments {
    pub async fn run(mut self) -> Result<()> {
        let client = self.remote.connect()?;
        let version: VersionInfo = typed(&self.model.pin(&client).await?)?;
        let asks_for_text = self.text.is_some() || self.texts.is_some() || self.tokens.is_some();
        let files = InputFile::read_all(&self.input)?;
        let own_file = InputFile::lone(&files).filter(|_| version.takes.is_some_and(|medium| !medium.is_text()));
        // Only a step of generation has tensors that follow from its text.
        let asks_for_tensors = (!files.is_empty() && own_file.is_none())
            || !self.dims.is_empty()
            || !self.shape.is_empty()
            || (self.profile && version.task != Some(Task::Generate));
        ensure!(!asks_for_text || version.takes == Some(Medium::Text), "{} takes no text", self.model);
        ensure!(
            !((asks_for_text || own_file.is_some()) && asks_for_tensors),
            "--profile takes tensors for this model; choose --dims"
        );
        ensure!(
            self.tokens.is_none() || version.task == Some(Task::Generate),
            "--tokens is for a model that generates"
        );
        let Report { sent: (sent, inputs), measurements, profile } =
            match version.task.zip(version.takes).filter(|_| !asks_for_tensors) {
                Some((task, Medium::Text)) => self.with_text(&client, task).await?,
                Some((task, medium)) => self.with_media(&client, task, medium, own_file).await?,
                None => self.with_tensors(&client, &version, files).await?,
            };
        let json = json!({
            "name": self.model.name, "version": version.version, "inputs": inputs,
            "measurements": measurements, "profile": profile,
        });
        self.remote.show(&json, || {
            let profile = profile.as_ref().map(profile::describe).unwrap_or_default();
            Ok(line(format!("{}, on {sent}", self.model)) + "\n" + &load::describe(&measurements) + &profile)
        })
    }

    async fn with_text(&self, client: &Client, task: Task) -> Result<Report> {
        let (text, texts) = (self.text.as_deref().unwrap_or(DEFAULT_TEXT), self.texts.unwrap_or(1).into());
        let (tokens, sent) = (self.tokens.unwrap_or(DEFAULT_TOKENS), Cell::new(fastrand::u64(..1 << 20)));
        let requests = TextRequests { client, model: &self.model, task, text, texts, tokens, sent };
        timeout(self.duration.max(PATIENCE), requests.send()).await.context(TOO_SLOW)??;
        let measurements = self.measure(async || requests.send().await).await?;
        let profile = if self.profile { self.profile(client, &requests.step().await?).await? } else { None };
        let reply = if task == Task::Generate { format!(", with {tokens} tokens for each") } else { String::new() };
        let sent =
            format!("{texts} text{} of {} characters{reply}", if texts == 1 { "" } else { "s" }, text.chars().count());
        Ok(Report { sent: (sent, json!([{"name": "text", "shape": [texts]}])), measurements, profile })
    }

    async fn with_media(&self, client: &Client, task: Task, medium: Medium, file: Option<Bytes>) -> Result<Report> {
        let (file, sent) = file.map_or_else(|| media::made_up(medium), |file| (file, self.files()));
        let inputs = json!([{"name": medium, "shape": [file.len()]}]);
        let request = MediaRequest { model: &self.model, task, medium, file, fields: Vec::new() };
        let send = async || Sample::of(&request.send(client).await?);
        timeout(self.duration.max(PATIENCE), send()).await.context(TOO_SLOW)??;
        Ok(Report { sent: (sent, inputs), measurements: self.measure(send).await?, profile: None })
    }

    fn files(&self) -> String {
        list(self.input.iter().map(|path| path.display()), 6)
    }

    async fn with_tensors(&self, client: &Client, version: &VersionInfo, files: Vec<InputFile>) -> Result<Report> {
        let url = client.route(&self.model.served(&["infer"]));
        let warm_up = timeout(self.duration.max(PATIENCE), self.warm_up(client, &url, version, files));
        let (body, shapes) = warm_up.await.context(TOO_SLOW)??;
        let measurements = self.measure(async || Sample::of(&body.post(client, &url).await?)).await?;
        let profile = if self.profile { self.profile(client, &body).await? } else { None };
        let made_up = list(shapes.iter().map(|(name, shape)| format!("{name} {shape:?}")), 6);
        let sent = if self.input.is_empty() { made_up } else { self.files() };
        let inputs = shapes.iter().map(|(name, shape)| json!({"name": name, "shape": shape})).collect();
        Ok(Report { sent: (sent, inputs), measurements, profile })
    }

    async fn measure(&self, send: impl AsyncFn() -> Result<Sample>) -> Result<Vec<Measurement>> {
        let mut measurements = Vec::new();
        for &concurrency in &self.concurrency {
            measurements.push(load::measure(self.duration, concurrency, &send).await?);
        }
        Ok(measurements)
    }

    async fn profile(&self, client: &Client, body: &RequestBody) -> Result<Option<Profile>> {
        let (url, median) = (client.route(&self.model.stored(&["profile"])), RefCell::new(profile::Median::default()));
        let send = async || body.post(client, &url).await?.json().map(|profile| median.borrow_mut().add(profile));
        load::repeat(self.duration, 1, send).await?;
        Ok(median.into_inner().finish())
    }

    /// Finds a request that the model takes. That loads it, which is then no part of any measurement.
    async fn warm_up(
        &self,
        client: &Client,
        url: &Url,
        version: &VersionInfo,
        files: Vec<InputFile>,
    ) -> Result<(RequestBody, Shapes)> {
        if !files.is_empty() {
            let body = RequestBody::read(files, &version.inputs, true)?;
            return body.post(client, url).await.map(|_| (body, Shapes::new()));
        }
        let shapes = made_up::choose_shapes(version, &self.dims, &self.shape)?;
        let attempt = async |whole| {
            let body = RequestBody::of(&made_up::tensors(version, &shapes, whole)?, true)?;
            body.post(client, url).await.map(|_| body)
        };
        let advice =
            "the made-up inputs do not suit the model; choose --dims or --shape, or give real ones with --input";
        let body = match attempt(1).await {
            // Only 0 is an index into everything.
            Err(error) if Refusal::is(&error, "execution_failed") => {
                attempt(0).await.map_err(|_| error.context(advice))
            }
            outcome => outcome,
        };
        Ok((body?, shapes))
    }
}
