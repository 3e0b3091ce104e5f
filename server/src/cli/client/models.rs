//! `millrace models`.

use anyhow::{Result, ensure};
use clap::Args;
use millrace_engine::catalog::{Dimension, Settings, TensorInfo};
use serde_json::{Map, Value, json};

use super::{Client, NOT_OURS, Remote, Target, typed};
use crate::api::{Model, VersionInfo, route_of};
use crate::cli::sample;
use crate::cli::terminal::{line, list, size, table};

#[derive(Args)]
#[command(after_help = "Examples:
  millrace models
  millrace models embed      # its newest version's inputs, outputs and settings
  millrace models embed:2 --json")]
pub struct Arguments {
    /// A model to describe, in place of the list
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Option<Target>,

    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let client = self.remote.connect()?;
        if let Some(model) = &self.model {
            let version = client.get(&model.stored(&[])).await?;
            return self.remote.show(&version, || Ok(describe(&typed(&version)?)));
        }
        let all = json!({"models": all_pages(&client).await?});
        self.remote.show(&all, || {
            Ok(match &typed::<Vec<Model>>(&all["models"])?[..] {
                [] => line("There are no models. Add one with `millrace push model.onnx`."),
                models => table(["NAME", "VERSIONS", "TRAFFIC"], models.iter().map(row)),
            })
        })
    }
}

async fn all_pages(client: &Client) -> Result<Vec<Value>> {
    let (mut models, mut after) = (Vec::new(), String::new());
    loop {
        let mut url = client.route(&["v1", "models"]);
        url.query_pairs_mut().append_pair("after", &after);
        let page = client.get_url(url).await?;
        models.extend(typed::<Vec<Value>>(&page["models"])?);
        let Some(next) = page["next"].as_str() else { return Ok(models) };
        ensure!(*next > *after, NOT_OURS);
        after = next.into();
    }
}

fn row(model: &Model) -> [String; 3] {
    let total: f64 = model.weights.values().copied().map(f64::from).sum();
    let share = |(version, &weight): (&u64, &u32)| format!("{:.0}% to {version}", 100.0 * f64::from(weight) / total);
    let traffic = if model.weights.is_empty() { "newest".into() } else { list(model.weights.iter().map(share), 8) };
    [model.name.clone(), list(model.versions.iter().rev(), 8), traffic]
}

/// Those that are not the defaults.
pub fn chosen_settings(info: &VersionInfo) -> Map<String, Value> {
    let defaults = json!(Settings::default());
    info.settings.clone().into_iter().filter(|(name, value)| defaults[name] != *value).collect()
}

pub fn describe(info: &VersionInfo) -> String {
    let VersionInfo { name, version, created_at, digest, .. } = info;
    let bytes = info.size_bytes + info.files.iter().map(|file| file.size_bytes).sum::<u64>();
    let mut text = line(format!("{name} version {version}: {}, stored {created_at}, {digest}", size(bytes)));
    if let Some(task) = info.task {
        text += &line(format!("Task: {task}, at POST {}", route_of(task, info.takes.unwrap_or_default(), name)));
    }
    if !info.calls.is_empty() {
        text += &line(format!("Calls: {}", list(&info.calls, 16)));
    }
    let chosen = chosen_settings(info);
    if !chosen.is_empty() {
        text += &line(format!("Settings: {}", list(chosen.iter().map(|(name, to)| format!("{name}={to}")), 99)));
    }
    if !info.files.is_empty() {
        text += &line(format!("Files: {}", list(info.files.iter().map(|file| &file.name), 8)));
    }
    let sides = [("input", &info.inputs), ("output", &info.outputs)];
    let rows = sides.into_iter().flat_map(|(side, tensors)| {
        tensors.iter().map(move |it| {
            [
                if it.optional { format!("optional {side}") } else { side.into() },
                it.name.clone(),
                it.datatype.clone(),
                shape(it),
            ]
        })
    });
    if let Some(file) = info.takes.and_then(sample::file_name) {
        text += &line(format!("Try: millrace infer {name} {file}"));
    }
    text + "\n" + &table(["TENSOR", "NAME", "DATATYPE", "SHAPE"], rows)
}

fn shape(tensor: &TensorInfo) -> String {
    let axis = |axis: &Dimension| match axis {
        Dimension::Size(size) => size.to_string(),
        Dimension::Name(name) => name.clone(),
    };
    tensor.shape.as_ref().map_or("any".into(), |axes| format!("[{}]", list(axes.iter().map(axis), usize::MAX)))
}
