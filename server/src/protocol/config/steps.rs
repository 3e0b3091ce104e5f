//! The steps of an ensemble, and how its tensors flow between them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use millrace_engine::catalog::check_model_name;

use super::pbtxt::Field;
use super::{Config, integer, text};
use crate::dependencies::dependency_order;
use crate::protocol::messages::EnsembleStep;

/// The `model_version` that follows the model.
const NEWEST: i64 = -1;

impl EnsembleStep {
    pub(super) fn read(message: &Field) -> Result<Self> {
        let model_name = text(message, "model_name");
        check_model_name(model_name).context("model_name")?;
        let model_version = message.get("model_version").map_or(Ok(NEWEST), |it| integer("model_version", it))?;
        ensure!(model_version >= NEWEST, "model_version cannot be {model_version}");
        // As in any of protobuf's maps, a key's last value holds.
        let map = |side: &'static str| -> Result<BTreeMap<String, String>> {
            let entry = |entry| {
                let (key, value) = (text(entry, "key"), text(entry, "value"));
                ensure!(!key.is_empty() && !value.is_empty(), "each entry of {side} needs a key and a value");
                Ok((key.into(), value.into()))
            };
            message.list(side).map(entry).collect()
        };
        Ok(Self {
            model_name: model_name.into(),
            model_version,
            input_map: map("input_map")?,
            output_map: map("output_map")?,
        })
    }

    /// None if it follows the model.
    pub fn version(&self) -> Option<u64> {
        self.model_version.try_into().ok()
    }
}

impl Config {
    /// Each comes after those that write its inputs. Fails unless every input is read and every output is written.
    pub fn steps_in_order(&self) -> Result<Vec<&EnsembleStep>> {
        ensure!(!self.steps.is_empty(), "an ensemble needs ensemble_scheduling with a step");
        ensure!(!self.outputs.is_empty(), "an ensemble needs an output");
        let step = |index: usize| format!("step {} ({:?})", index + 1, self.steps[index].model_name);
        // The ensemble's own inputs have none.
        let mut writers = BTreeMap::from_iter(self.inputs.iter().map(|input| (&input.name, None)));
        for (index, EnsembleStep { output_map, .. }) in self.steps.iter().enumerate() {
            ensure!(!output_map.is_empty(), "{} has no output_map", step(index));
            for tensor in output_map.values() {
                match writers.insert(tensor, Some(index)) {
                    Some(Some(other)) => bail!("{tensor:?} is written by {} and by {}", step(other), step(index)),
                    Some(None) => bail!("{tensor:?} is an input of the ensemble, but {} writes it", step(index)),
                    None => {}
                }
            }
        }
        if let Some(output) = self.outputs.iter().find(|output| !writers.contains_key(&output.name)) {
            bail!("output {:?} is in no step's output_map", output.name);
        }
        let mut needs = vec![Vec::new(); self.steps.len()];
        let mut read = BTreeSet::from_iter(self.outputs.iter().map(|output| &output.name));
        for (index, EnsembleStep { input_map, .. }) in self.steps.iter().enumerate() {
            for tensor in input_map.values() {
                let unwritten = || format!("{} reads {tensor:?}, which is no input and in no output_map", step(index));
                needs[index].extend(*writers.get(tensor).with_context(unwritten)?);
                read.insert(tensor);
            }
        }
        if let Some(input) = self.inputs.iter().find(|input| !read.contains(&input.name)) {
            bail!("input {:?} is in no step's input_map", input.name);
        }
        let cycle = |cycle: Vec<usize>| {
            anyhow!("the steps form a cycle: {}", Vec::from_iter(cycle.into_iter().map(step)).join(" waits for "))
        };
        Ok(dependency_order(&needs).map_err(cycle)?.into_iter().map(|index| &self.steps[index]).collect())
    }
}
