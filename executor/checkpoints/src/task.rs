//! What a version does with what it is sent, and how that follows from its files and settings.

use std::fmt;

use millrace_ir::{Result, TensorSpec, ensure};
use serde::{Deserialize, Serialize};

use crate::Files;
use crate::config::Config;
use crate::modules::Modules;
use crate::picture_pooling;
use crate::pooling::{EMBEDDING, pooled_output};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Embed,
    Rerank,
    Classify,
    Tag,
    Answer,
    Generate,
    Transcribe,
}

impl Task {
    pub const ALL: [Self; 7] =
        [Self::Embed, Self::Rerank, Self::Classify, Self::Tag, Self::Answer, Self::Generate, Self::Transcribe];

    /// Whether it runs on a [step plan](millrace_ir::step).
    pub fn has_steps(self) -> bool {
        matches!(self, Self::Generate | Self::Transcribe)
    }

    /// The task that the settings choose, or else the one that the files and the program's `outputs` show.
    pub(crate) fn of(
        config: &Config,
        files: &Files,
        choices: Choices,
        medium: Medium,
        outputs: &[&str],
    ) -> Result<Option<Self>> {
        if let Some(task) = choices.task()? {
            ensure!(
                medium.tasks().contains(&task),
                "settings: task is {task}, but the model takes {}",
                medium.plural()
            );
            return Ok(Some(task));
        }
        match medium {
            Medium::Text => Self::of_text(config, files, outputs),
            Medium::Picture => Self::of_pictures(config, outputs),
            Medium::Sound => Ok(Some(Self::Transcribe)),
        }
    }

    fn of_pictures(config: &Config, outputs: &[&str]) -> Result<Option<Self>> {
        if !outputs.contains(&"logits") && picture_pooling::source(outputs).is_some() {
            return Ok(Some(Self::Embed));
        }
        // Detectors and segmenters have logits too, and an output of another name may be an embedding.
        let classifies = match config.architecture()? {
            Some(name) => name.to_lowercase().contains("imageclassification"),
            None => outputs == ["logits"] || (outputs.len() == 1 && config.has("id2label")),
        };
        Ok(classifies.then_some(Self::Classify))
    }

    fn of_text(config: &Config, files: &Files, outputs: &[&str]) -> Result<Option<Self>> {
        let has = |name| outputs.contains(&name);
        let modules = Modules::read(files)?;
        if has("start_logits") && has("end_logits") {
            return Ok(Some(Self::Answer));
        }
        if has(EMBEDDING) || (pooled_output(outputs).is_some() && (modules.is_pooled() || !has("logits"))) {
            return Ok(Some(if modules.is_cross_encoder { Self::Rerank } else { Self::Embed }));
        }
        if has("logits") && outputs.iter().any(|name| name.starts_with("present")) {
            return Ok(Some(Self::Generate));
        }
        let architecture = config.architecture()?.filter(|_| has("logits")).unwrap_or_default();
        let is = |ending| architecture.ends_with(ending);
        Ok(match () {
            () if is("ForSequenceClassification") && config.label_count()? == 1 => Some(Self::Rerank),
            () if is("ForSequenceClassification") => Some(Self::Classify),
            () if is("ForTokenClassification") => Some(Self::Tag),
            () if is("ForCausalLM") || is("LMHeadModel") => Some(Self::Generate),
            () => None,
        })
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a model's task is done on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Medium {
    #[default]
    Text,
    Picture,
    Sound,
}

impl Medium {
    pub const ALL: [Self; 3] = [Self::Text, Self::Picture, Self::Sound];

    pub fn of(inputs: &[TensorSpec]) -> Self {
        let has = |name| inputs.iter().any(|input| input.name == name);
        match inputs {
            _ if has("input_ids") => Self::Text,
            _ if has("input_features") => Self::Sound,
            _ if has("pixel_values") => Self::Picture,
            [TensorSpec { shape: Some(axes), .. }] if axes.len() == 4 => Self::Picture,
            _ => Self::Text,
        }
    }

    pub fn is_text(&self) -> bool {
        *self == Self::Text
    }

    /// As in "it takes pictures".
    pub fn plural(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Picture => "pictures",
            Self::Sound => "sound",
        }
    }

    fn tasks(self) -> &'static [Task] {
        match self {
            Self::Text => &[Task::Embed, Task::Rerank, Task::Classify, Task::Tag, Task::Answer, Task::Generate],
            Self::Picture => &[Task::Embed, Task::Classify],
            Self::Sound => &[Task::Transcribe],
        }
    }
}

/// How the tokens' hidden states become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Mean,
    Cls,
    Last,
    Max,
}

impl Pooling {
    pub const ALL: [Self; 4] = [Self::Mean, Self::Cls, Self::Last, Self::Max];
}

/// The settings that change a program. Each that is absent follows the files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Choices {
    pub task: Option<Task>,
    pub pooling: Option<Pooling>,
    pub normalize: Option<bool>,
}

impl Choices {
    /// To choose how a model embeds is to choose that it does.
    pub fn task(self) -> Result<Option<Task>> {
        if self.pooling.is_none() && self.normalize.is_none() {
            return Ok(self.task);
        }
        let task = self.task.unwrap_or(Task::Embed);
        ensure!(task == Task::Embed, "settings: pooling and normalize are for the task embed, and task is {task}");
        Ok(Some(task))
    }
}
