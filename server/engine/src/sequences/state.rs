//! The values that a version carries from one request of a sequence to the next.

use std::sync::Arc;

use millrace_ir::{Axis, OwnedData, Plan, Tensor, TensorSpec, byte_size, element_count};

use crate::catalog::{InitialValues, StatePair, Version, state_tensor};
use crate::error::{Error, Result};
use crate::memory::{Charge, Ledger};

/// Adds the state to a request's inputs: what is `carried`, or else the first. Gives the memory of any zeros it made.
pub(crate) async fn feed_state(
    version: &Version,
    plan: &Plan,
    carried: Option<&[Tensor]>,
    inputs: &mut Vec<(String, Tensor)>,
    ledger: &Arc<Ledger>,
) -> Result<Charge> {
    let pairs = &version.settings.state;
    if let Some((name, _)) = inputs.iter().find(|(name, _)| pairs.iter().any(|pair| pair.input == *name)) {
        return Err(Error::invalid(format!("input {name:?} is state, which the server holds; leave it out")));
    }
    let (state, zeros) = match carried {
        Some(state) => (state.to_vec(), ledger.nothing()),
        None => {
            let first = FirstState::new(pairs, plan, version.initial_state(plan).await?, inputs)?;
            let zeros = ledger.take(first.size_bytes(), "the sequence's state").await?;
            (first.make()?, zeros)
        }
    };
    inputs.extend(pairs.iter().map(|pair| pair.input.clone()).zip(state));
    Ok(zeros)
}

/// Adds the state's outputs after those that the client is to see, unless the sequence `ends`. Says how many
/// the client is to see.
pub(crate) fn fetch_state_too(version: &Version, outputs: &mut Vec<String>, ends: bool) -> usize {
    if outputs.is_empty() {
        outputs.extend(version.signature.outputs.iter().map(|output| output.name.clone()));
    }
    let shown = outputs.len();
    for pair in &version.settings.state {
        if !ends && !outputs.contains(&pair.output) {
            outputs.push(pair.output.clone());
        }
    }
    shown
}

/// The state among a run's outputs, in the order of the version's `state` setting.
pub(crate) fn next_state(version: &Version, outputs: &[(String, Tensor)]) -> Vec<Tensor> {
    let state = version.settings.state.iter().filter_map(|pair| outputs.iter().find(|(name, _)| *name == pair.output));
    state.map(|(_, tensor)| tensor.clone()).collect()
}

/// What a sequence starts from. Zeros are sized before they are made.
struct FirstState<'a> {
    shapes: Vec<(&'a TensorSpec, Vec<usize>)>,
    values: &'a InitialValues,
}

impl<'a> FirstState<'a> {
    /// Unless the settings give its size, a named dimension takes it from the request's inputs, or is 0.
    fn new(
        pairs: &[StatePair],
        plan: &'a Plan,
        values: &'a InitialValues,
        inputs: &[(String, Tensor)],
    ) -> Result<Self> {
        let sent = plan.inputs.iter().filter_map(|spec| {
            let (_, tensor) = inputs.iter().find(|(name, _)| *name == spec.name)?;
            Some(spec.shape.as_ref()?.iter().zip(tensor.shape()))
        });
        let sent: Vec<(&Axis, &usize)> = sent.flatten().collect();
        let usual_size = |axis: &Axis| match axis {
            Axis::Fixed(size) => *size,
            Axis::Named(_) => sent.iter().find(|(other, _)| *other == axis).map_or(0, |(_, size)| **size),
            Axis::Free => 0,
        };
        let shaped = |pair: &StatePair| {
            let spec = state_tensor(&plan.inputs, &pair.input, "input")?;
            let chosen = |index: usize| usize::try_from(*pair.initial.as_ref()?.shape.get(index)?).ok();
            let size = |(index, axis)| chosen(index).unwrap_or_else(|| usual_size(axis));
            Ok((spec, spec.shape.iter().flatten().enumerate().map(size).collect()))
        };
        Ok(Self { shapes: pairs.iter().map(shaped).collect::<Result<_>>()?, values })
    }

    /// What [`Self::make`] allocates.
    fn size_bytes(&self) -> usize {
        let zeros = self.shapes.iter().filter(|(spec, _)| !self.values.tensors.contains_key(&spec.name));
        zeros.map(|(spec, shape)| byte_size(spec.dtype, shape).unwrap_or(usize::MAX)).fold(0, usize::saturating_add)
    }

    fn make(self) -> Result<Vec<Tensor>> {
        let make = |(spec, shape): (&TensorSpec, Vec<usize>)| match self.values.tensors.get(&spec.name) {
            Some(value) => Ok(value.clone()),
            None => Ok(OwnedData::zeroed(spec.dtype, element_count(&shape)?).into_tensor(spec.dtype, shape)),
        };
        self.shapes.into_iter().map(make).collect()
    }
}
