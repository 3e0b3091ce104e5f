//! What a version does with text, and how that follows from its files and settings.

use std::fmt;

use millrace_ir::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Files;
use crate::config::Config;
use crate::modules::Modules;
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
}

impl Task {
    pub const ALL: [Self; 6] = [Self::Embed, Self::Rerank, Self::Classify, Self::Tag, Self::Answer, Self::Generate];

    /// The task that the settings choose, or else the one that the files and the program's `outputs` show.
    pub(crate) fn of(config: &Config, files: &Files, choices: Choices, outputs: &[&str]) -> Result<Option<Self>> {
        if let Some(task) = choices.task()? {
            return Ok(Some(task));
        }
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
