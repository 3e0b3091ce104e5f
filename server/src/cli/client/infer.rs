//! `millrace infer`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use millrace_engine::catalog::TensorInfo;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::request::{JSON_LENGTH, RequestBody};
use super::{NOT_OURS, Remote, Target, typed};
use crate::cli::terminal::{line, list, table};

const SHOWN_ELEMENTS: usize = 10;

#[derive(Args)]
#[command(after_help = r#"Examples:
  millrace infer digits request.json     # {"inputs": [{"name", "datatype", "shape", "data"}]}
  millrace infer embed inputs.npz        # numpy.savez("inputs.npz", input_ids=..., attention_mask=...)
  millrace infer resnet:2 image.npy --json"#)]
pub struct Arguments {
    /// The model. With no version, the request follows its traffic weights
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    /// A JSON request, an .npz of arrays named as the inputs are, or an .npy; - is standard input
    file: PathBuf,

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

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let client = self.remote.connect()?;
        let inputs: Vec<TensorInfo> = typed(&client.get(&self.model.served(&[])).await?["inputs"])?;
        let request = RequestBody::read(&self.file, &inputs, false)?;
        let reply = request.post(&client, &client.route(&self.model.served(&["infer"]))).await?;
        ensure!(
            !reply.headers.contains_key(JSON_LENGTH),
            "the request asks for binary outputs, which cannot be printed"
        );
        // As it came, so that no digit changes.
        let json = str::from_utf8(&reply.body).context(NOT_OURS)?;
        self.remote.show(&json, || Ok(serde_json::from_str::<Response<'_>>(json).context(NOT_OURS)?.describe()))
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
            text += "\n--json prints every element.\n";
        }
        text
    }
}
