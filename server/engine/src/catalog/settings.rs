//! What an upload may choose.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrace_checkpoints::{Choices, Pooling, Task};
use millrace_compiler::{Options, Quantize};
use millrace_ir::Order;
use millrace_store::Content;
use serde::de::value::MapDeserializer;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[cfg(feature = "schema")]
use super::schema::{PoolingName, QuantizeName, TaskName};
use super::{Callees, Reshape, Signature, TensorInfo};
use crate::devices::Precision;
use crate::error::{Error, Result};
use crate::loading::Recipe;
use crate::text::decode_json;

const SEQUENCE_IDLE_MICROSECONDS: u64 = 60_000_000;

/// How steps are ordered. Orders change memory and time, never results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum StepOrder {
    #[default]
    Auto,
    Program,
    Priority,
    Memory,
}

impl From<StepOrder> for Order {
    fn from(order: StepOrder) -> Self {
        match order {
            StepOrder::Auto => Self::Auto,
            StepOrder::Program => Self::Program,
            StepOrder::Priority => Self::Priority,
            StepOrder::Memory => Self::Memory,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct StatePair {
    pub input: String,
    pub output: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schema(nullable = false))]
    pub initial: Option<InitialState>,
}

/// What a sequence starts from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct InitialState {
    /// For zeros, -1 stands for the size that the axis would start with anyway.
    pub shape: Vec<i64>,
    /// The version's file that has the elements, as a binary tensor does. With none, they are zeros.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schema(nullable = false))]
    pub file: Option<String>,
}

/// The axes that classification ranks: the last, or as Triton does, all but the batch axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Classes {
    #[default]
    LastAxis,
    AllAxes,
}

/// A version's settings. Each may be left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "schema", schema(example = json!({"max_batch_requests": 32})))]
pub struct Settings {
    /// Requests that run together; 1 turns batching off.
    #[cfg_attr(feature = "schema", schema(minimum = 1))]
    pub max_batch_requests: u32,
    /// Requests that may wait; the next gets 429.
    #[cfg_attr(feature = "schema", schema(minimum = 1))]
    pub max_queue: u32,
    pub order: StepOrder,
    /// By node name, for the `priority` order: lowest first among the steps that are ready.
    pub priorities: BTreeMap<String, i64>,
    /// By dimension name: the sizes for which the order is chosen.
    pub typical_dims: BTreeMap<String, usize>,
    pub precision: Precision,
    /// Operator types, as the program spells them, that are kept off a GPU.
    pub cpu_ops: Vec<String>,
    /// Outputs that the server keeps, and feeds to these inputs in a sequence's next request.
    pub state: Vec<StatePair>,
    /// How long a sequence is kept with no request.
    #[cfg_attr(feature = "schema", schema(minimum = 1))]
    pub max_sequence_idle_microseconds: u64,
    /// The only outputs that clients get. Empty means all.
    #[cfg_attr(feature = "schema", schema(value_type = Vec<String>))]
    pub outputs: BTreeSet<String>,
    /// By input: from the shape that clients send, to the program's.
    pub reshape_inputs: BTreeMap<String, Reshape>,
    /// By output: from the program's shape, to the one that clients get.
    pub reshape_outputs: BTreeMap<String, Reshape>,
    /// By output: the version's file that has a label on each line.
    pub labels: BTreeMap<String, String>,
    pub classes: Classes,
    /// Whether every tensor's first axis is a batch, in Triton's sense. With null, the program's shapes decide.
    pub batch_axis: Option<bool>,
    /// Devices that run each request together. A node without a GPU is one device.
    #[cfg_attr(feature = "schema", schema(minimum = 1, maximum = 1024))]
    pub ranks: u32,
    /// What the model does with text, pictures or sound. With null, its files decide.
    #[cfg_attr(feature = "schema", schema(value_type = Option<TaskName>))]
    pub task: Option<Task>,
    /// With null, the files decide.
    #[cfg_attr(feature = "schema", schema(value_type = Option<PoolingName>))]
    pub pooling: Option<Pooling>,
    /// Whether embeddings are scaled to a length of 1. With null, the files decide.
    pub normalize: Option<bool>,
    /// The longest input, with its special tokens. With null, the files decide.
    #[cfg_attr(feature = "schema", schema(minimum = 1))]
    pub max_input_tokens: Option<u32>,
    /// Whether longer inputs are cut, in place of being refused, when a request does not say.
    pub truncate: bool,
    /// A Jinja template that turns messages into a prompt. With null, the files' own.
    pub chat_template: Option<String>,
    #[cfg_attr(feature = "schema", schema(value_type = QuantizeName))]
    pub quantize: Quantize,
    /// Whether generation on a CPU drafts tokens by prompt lookup. It changes only the speed.
    pub speculative_decoding: bool,
}

// Stored settings leave out what is default, so changing a default here would change existing versions.
impl Default for Settings {
    fn default() -> Self {
        Self {
            max_batch_requests: 32,
            max_queue: 1024,
            order: StepOrder::default(),
            priorities: BTreeMap::new(),
            typical_dims: BTreeMap::new(),
            precision: Precision::default(),
            cpu_ops: Vec::new(),
            state: Vec::new(),
            max_sequence_idle_microseconds: SEQUENCE_IDLE_MICROSECONDS,
            outputs: BTreeSet::new(),
            reshape_inputs: BTreeMap::new(),
            reshape_outputs: BTreeMap::new(),
            labels: BTreeMap::new(),
            classes: Classes::default(),
            batch_axis: None,
            ranks: 1,
            task: None,
            pooling: None,
            normalize: None,
            max_input_tokens: None,
            truncate: false,
            chat_template: None,
            quantize: Quantize::None,
            speculative_decoding: true,
        }
    }
}

impl Settings {
    /// As a client sends them.
    pub fn parse(json: &[u8]) -> Result<Self> {
        Self::from_stored(&decode_json(json).map_err(|error| error.within("settings"))?)
    }

    pub(super) fn from_stored(json: &str) -> Result<Self> {
        let invalid = |why: &dyn std::fmt::Display| Error::invalid(format!("settings: {why}"));
        let object: BTreeMap<String, &RawValue> = serde_json::from_str(json).map_err(|error| invalid(&error))?;
        let object = MapDeserializer::<_, serde_json::Error>::new(object.into_iter());
        let settings: Self = serde_path_to_error::deserialize(object).map_err(|error| invalid(&error))?;
        let faults = [
            (settings.max_batch_requests == 0, "max_batch_requests must be at least 1"),
            (settings.max_queue == 0, "max_queue must be at least 1"),
            (settings.max_sequence_idle_microseconds == 0, "max_sequence_idle_microseconds must be at least 1"),
            (!(1..=1024).contains(&settings.ranks), "ranks must be from 1 to 1024"),
            (settings.max_input_tokens == Some(0), "max_input_tokens must be at least 1"),
        ];
        match faults.iter().find(|(is_fault, _)| *is_fault) {
            Some((_, why)) => Err(invalid(why)),
            None => Ok(settings),
        }
    }

    /// Only what differs from the defaults, with sorted keys: equal settings give equal text in every release.
    pub fn to_stored(&self) -> String {
        let (mut chosen, defaults) = (serde_json::json!(self), serde_json::json!(Self::default()));
        if let Some(chosen) = chosen.as_object_mut() {
            chosen.retain(|name, value| defaults[name] != *value);
        }
        chosen.sort_all_objects();
        chosen.to_string()
    }

    pub fn sequence_idle_life(&self) -> Duration {
        Duration::from_micros(self.max_sequence_idle_microseconds)
    }

    /// The first setting by which these would answer otherwise than a stored version does.
    pub fn other_answers(&self, stored: &Self, signature: &Signature) -> Option<&'static str> {
        let pairs = |settings: &Self| {
            BTreeMap::from_iter(settings.state.iter().cloned().map(|it| (it.input, (it.output, it.initial))))
        };
        let (idle, stored_idle) = (self.max_sequence_idle_microseconds, stored.max_sequence_idle_microseconds);
        let both_rank_all = (self.classes, stored.classes) == (Classes::AllAxes, Classes::AllAxes);
        let differences = [
            ("state", pairs(self) != pairs(stored)),
            ("outputs", self.outputs != stored.outputs),
            ("reshape_inputs", self.reshape_inputs != stored.reshape_inputs),
            ("reshape_outputs", self.reshape_outputs != stored.reshape_outputs),
            ("labels", self.labels != stored.labels),
            ("batch_axis", both_rank_all && self.has_batch_axis(signature) != stored.has_batch_axis(signature)),
            ("max_sequence_idle_microseconds", idle > stored_idle),
        ];
        differences.into_iter().find_map(|(name, differs)| differs.then_some(name))
    }

    /// Whether these are the stored settings in effect, though perhaps not in their text.
    pub fn amount_to(&self, stored: &Self, signature: &Signature) -> bool {
        let is_batched = self.has_batch_axis(signature);
        let has_one_axis_of_classes =
            |output: &TensorInfo| output.shape.as_ref().is_some_and(|axes| axes.len() == 1 + usize::from(is_batched));
        let ranks_alike = signature.outputs.iter().all(has_one_axis_of_classes)
            || (self.classes, is_batched) == (stored.classes, stored.has_batch_axis(signature));
        ranks_alike && *stored == Self { classes: stored.classes, batch_axis: stored.batch_axis, ..self.clone() }
    }

    pub fn has_batch_axis(&self, signature: &Signature) -> bool {
        self.batch_axis.unwrap_or_else(|| signature.has_batch_axis())
    }

    /// Whether any setting is about a task, so that a version which can have none is refused.
    pub fn asks_for_task(&self) -> bool {
        self.choices() != Choices::default()
            || self.max_input_tokens.is_some()
            || self.truncate
            || self.chat_template.is_some()
    }

    pub fn choices(&self) -> Choices {
        Choices { task: self.task, pooling: self.pooling, normalize: self.normalize }
    }

    /// Of rank 0.
    pub fn recipe(&self, content: &Content, callees: Callees) -> Recipe {
        Recipe {
            content: content.clone(),
            choices: self.choices(),
            options: self.compile_options(),
            callees,
            defers_weights: false,
        }
    }

    pub fn compile_options(&self) -> Options {
        Options {
            order: self.order.into(),
            priorities: self.priorities.clone(),
            typical_dims: self.typical_dims.clone(),
            cpu_ops: self.cpu_ops.iter().cloned().collect(),
            state: self.state.iter().map(|pair| (pair.input.clone(), pair.output.clone())).collect(),
            quantize: self.quantize,
            half: self.precision.half(),
            paged: false,
            samples: false,
            rank: 0,
            ranks: self.ranks,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_canonical() {
        assert_eq!(Settings::default().to_stored(), "{}");
        let settings = Settings::parse(br#"{"order": "memory", "ranks": 1, "cpu_ops": ["Erf"], "max_queue": 1024}"#);
        let settings = settings.unwrap();
        assert_eq!(settings.to_stored(), r#"{"cpu_ops":["Erf"],"order":"memory"}"#);
        assert_eq!(Settings::parse(settings.to_stored().as_bytes()), Ok(settings));
        let json = br#"{"outputs": ["b", "a", "b"], "batch_axis": null, "state": [{"output": "y", "input": "x"}]}"#;
        let stored = r#"{"outputs":["a","b"],"state":[{"input":"x","output":"y"}]}"#;
        assert_eq!(Settings::parse(json).unwrap().to_stored(), stored);
    }
}
