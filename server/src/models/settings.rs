//! What an upload may choose.

use std::collections::BTreeMap;

use millrace_compiler::Options;
use millrace_ir::Order;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::wire::decode_text;

/// How steps are ordered. Orders change memory and time, never results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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

/// How much a GPU may round. The CPU is always exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Exact,
    Tf32,
    Fp16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StatePair {
    pub input: String,
    pub output: String,
}

/// A version's settings. Each may be left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"max_batch_requests": 32}))]
pub struct Settings {
    /// Requests that run together; 1 turns batching off.
    #[schema(minimum = 1)]
    pub max_batch_requests: u32,
    /// Requests that may wait; the next gets 429.
    #[schema(minimum = 1)]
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
    /// Devices that run each request together. A node without a GPU is one device.
    #[schema(minimum = 1, maximum = 1024)]
    pub ranks: u32,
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
            ranks: 1,
        }
    }
}

impl Settings {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let invalid = |why: &dyn std::fmt::Display| Error::invalid(format!("settings: {why}"));
        let json = decode_text(json).map_err(|error| invalid(&error))?;
        let object: Map<String, Value> = serde_json::from_str(&json).map_err(|error| invalid(&error))?;
        let settings: Self = serde_path_to_error::deserialize(object).map_err(|error| invalid(&error))?;
        let faults = [
            (settings.max_batch_requests == 0, "max_batch_requests must be at least 1"),
            (settings.max_queue == 0, "max_queue must be at least 1"),
            (!(1..=1024).contains(&settings.ranks), "ranks must be from 1 to 1024"),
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

    pub fn compile_options(&self) -> Options {
        Options {
            order: self.order.into(),
            priorities: self.priorities.clone(),
            typical_dims: self.typical_dims.clone(),
            cpu_ops: self.cpu_ops.iter().cloned().collect(),
            state: self.state.iter().map(|pair| (pair.input.clone(), pair.output.clone())).collect(),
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
    }
}
