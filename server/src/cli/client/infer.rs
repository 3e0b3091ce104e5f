//! `millrace infer`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use millrace_checkpoints::Task;
use millrace_engine::catalog::TensorInfo;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::media::MediaRequest;
use super::request::{InputFile, JSON_LENGTH, RequestBody};
use super::{Client, NOT_OURS, Remote, Target, typed};
use crate::cli::terminal::{line, list, notice, prose, table};

const SHOWN_ELEMENTS: usize = 10;
const SEE_JSON: &str = "\n--json prints every element.\n";

#[derive(Args)]
#[command(after_help = r#"Examples:
  millrace infer resnet cat.jpg          # its classes, or its embedding
  millrace infer whisper talk.mp3 --format srt
  millrace infer captions image=cat.jpg sizes=sizes.npy
  millrace infer digits request.json     # {"inputs": [{"name", "datatype", "shape", "data"}]}
  millrace infer embed inputs.npz        # numpy.savez("inputs.npz", input_ids=..., attention_mask=...)
  millrace infer resnet:2 image.npy --json"#)]
pub struct Arguments {
    /// The model. With no version, the request follows its traffic weights
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    /// A picture or a sound for the model's task, a JSON request, an .npz of arrays named as the inputs are, an .npy,
    /// or any other file as a BYTES or UINT8 input; - is standard input
    #[arg(value_name = "[INPUT=]FILE", required = true)]
    files: Vec<PathBuf>,

    /// How to write a transcript; --json gives its language and segments [default: text]
    #[arg(long, env = "MILLRACE_FORMAT", value_parser = ["text", "srt", "vtt"])]
    format: Option<String>,

    /// The language of a recording, as in en [default: detected]
    #[arg(long, env = "MILLRACE_LANGUAGE", value_name = "CODE")]
    language: Option<String>,

    #[command(flatten)]
    remote: Remote,
}

#[derive(Deserialize)]
struct Response<'a> {
    model_name: String,
    model_version: String,
    #[serde(borrow)]
    outputs: Vec<Output<'a>>,
}

#[derive(Deserialize)]
struct Output<'a> {
    name: String,
    datatype: String,
    shape: Vec<usize>,
    #[serde(borrow)]
    data: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
struct Class {
    label: String,
    score: f64,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let client = self.remote.connect()?;
        let metadata = client.get(&self.model.served(&[])).await?;
        let files = InputFile::read_all(&self.files)?;
        let media = match InputFile::lone(&files) {
            Some(file) => MediaRequest::new(&self.model, &typed(&client.get(&self.model.stored(&[])).await?)?, file),
            None => None,
        };
        ensure!(
            media.as_ref().is_some_and(|it| it.task == Task::Transcribe)
                || (self.format.is_none() && self.language.is_none()),
            "--format and --language are for a recording, and a model that transcribes"
        );
        match media {
            Some(request) if request.task == Task::Transcribe => self.transcribe(&client, request).await,
            Some(request) => self.predict(&client, &request).await,
            None => {
                let inputs: Vec<TensorInfo> = typed(&metadata["inputs"])?;
                self.infer(&client, &RequestBody::read(files, &inputs, false)?).await
            }
        }
    }

    async fn infer(&self, client: &Client, request: &RequestBody) -> Result<()> {
        let reply = request.post(client, &client.route(&self.model.served(&["infer"]))).await?;
        ensure!(
            !reply.headers.contains_key(JSON_LENGTH),
            "the request asks for binary outputs, which cannot be printed"
        );
        // As it came, so that no digit changes.
        let json = str::from_utf8(&reply.body).context(NOT_OURS)?;
        self.remote.show(&json, || Ok(serde_json::from_str::<Response<'_>>(json).context(NOT_OURS)?.describe()))
    }

    async fn predict(&self, client: &Client, request: &MediaRequest<'_>) -> Result<()> {
        let reply = request.send(client).await?;
        let json = str::from_utf8(&reply.body).context(NOT_OURS)?;
        self.remote.show(&json, || {
            if request.task == Task::Embed {
                let [vector]: [Vec<&RawValue>; 1] = serde_json::from_str(json).context(NOT_OURS)?;
                let numbers = line(format!("{} dimensions: {}", vector.len(), list(&vector, SHOWN_ELEMENTS)));
                return Ok(numbers + if vector.len() > SHOWN_ELEMENTS { SEE_JSON } else { "" });
            }
            let row = |Class { label, score }| [format!("{score:.4}"), label];
            Ok(table([">SCORE", "LABEL"], reply.json::<Vec<Class>>()?.into_iter().map(row)))
        })
    }

    async fn transcribe(&self, client: &Client, mut request: MediaRequest<'_>) -> Result<()> {
        ensure!(!self.remote.json || self.format.is_none(), "choose --format or --json");
        let format = self.format.as_deref().unwrap_or(if self.remote.json { "verbose_json" } else { "text" });
        request.fields.push(("response_format", format.into()));
        request.fields.extend(self.language.clone().map(|language| ("language", language)));
        let notice = notice("Transcribing");
        let reply = request.send(client).await?;
        drop(notice);
        let text = str::from_utf8(&reply.body).context(NOT_OURS)?;
        self.remote.show(&text, || Ok(prose(text) + if text.ends_with('\n') { "" } else { "\n" }))
    }
}

impl Response<'_> {
    fn describe(&self) -> String {
        let row = |Output { name, datatype, shape, data }: &Output<'_>| {
            [name.clone(), datatype.clone(), format!("{shape:?}"), list(data, SHOWN_ELEMENTS)]
        };
        let mut text = line(format!("{} version {}", self.model_name, self.model_version)) + "\n";
        text += &table(["OUTPUT", "DATATYPE", "SHAPE", "DATA"], self.outputs.iter().map(row));
        if self.outputs.iter().any(|output| output.data.len() > SHOWN_ELEMENTS) {
            text += SEE_JSON;
        }
        text
    }
}
