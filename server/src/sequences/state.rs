//! The values that a version carries from one request of a sequence to the next.

use std::collections::{HashMap, HashSet};

use millrace_ir::{Axis, DType, OwnedData, Plan, Tensor, TensorSpec, byte_size, element_count, show_shape};

use crate::error::{Error, Result};
use crate::memory::{Charge, Tied};
use crate::models::{Files, InitialState, StatePair};
use crate::service::Service;
use crate::wire::{Layout, binary};

fn named<'a>(specs: &'a [TensorSpec], name: &str, side: &str) -> Result<&'a TensorSpec> {
    let missing = || Error::invalid(format!("settings: state: the program has no {side} {name:?}"));
    specs.iter().find(|spec| spec.name == name).ok_or_else(missing)
}

/// Checks the `state` setting against the program.
pub fn check_state(pairs: &[StatePair], plan: &Plan) -> Result<()> {
    let mut inputs = HashSet::new();
    for pair in pairs {
        let (input, output) =
            (named(&plan.inputs, &pair.input, "input")?, named(&plan.outputs, &plan.carrier(&pair.output), "output")?);
        let fault = match (&input.shape, &output.shape) {
            _ if !inputs.insert(&pair.input) => "is named twice".into(),
            _ if input.dtype != output.dtype => {
                format!("is {}, but output {:?} is {}", input.dtype, output.name, output.dtype)
            }
            (None, _) => "has no declared number of axes, so it cannot start as zeros".into(),
            (Some(taken), Some(given)) if !could_agree(taken, given) => {
                format!("is {}, but output {:?} is {}", show_shape(taken), output.name, show_shape(given))
            }
            (Some(taken), _) => match &pair.initial {
                Some(initial) if !could_start(taken, initial) => {
                    format!("is {}, so its initial state cannot be {:?}", show_shape(taken), initial.shape)
                }
                _ => continue,
            },
        };
        return Err(Error::invalid(format!("settings: state: input {:?} {fault}", input.name)));
    }
    Ok(())
}

fn could_agree(taken: &[Axis], given: &[Axis]) -> bool {
    let differ = |pair| matches!(pair, (&Axis::Fixed(one), &Axis::Fixed(other)) if one != other);
    taken.len() == given.len() && !taken.iter().zip(given).any(differ)
}

fn could_start(taken: &[Axis], InitialState { shape, file }: &InitialState) -> bool {
    let fits = |(axis, &size): (&Axis, &i64)| match axis {
        _ if size < 0 => size == -1 && file.is_none(),
        Axis::Fixed(fixed) => *fixed as i64 == size,
        _ => true,
    };
    taken.len() == shape.len() && taken.iter().zip(shape).all(fits)
}

/// The states that start from a file, by input. Every sequence of a version shares them.
pub struct InitialValues {
    tensors: HashMap<String, Tensor>,
    _memory: (Charge, Tied),
}

impl Service {
    pub async fn read_initial_state(
        &self,
        pairs: &[StatePair],
        plan: &Plan,
        files: Files<'_>,
    ) -> Result<InitialValues> {
        let (mut tensors, mut charge) = (HashMap::new(), self.cpu.ledger.nothing());
        for pair in pairs {
            let Some(InitialState { shape, file: Some(file) }) = &pair.initial else { continue };
            let dtype = named(&plan.inputs, &pair.input, "input")?.dtype;
            let blame = |error: Error| error.within(format_args!("the initial state of {:?}, in {file:?}", pair.input));
            let (layout, blob) = (Layout::new(dtype.name(), shape).map_err(blame)?, files.blob(file).map_err(blame)?);
            let (size, file_size) = (byte_size(dtype, &layout.shape)?, blob.size_bytes as usize);
            charge.grow(file_size + size.min(file_size.saturating_mul(dtype.size())), "the initial state").await?;
            let mut bytes = self.read_file(files, blob).await?;
            // As in Triton, a file of numbers may be longer than the state.
            if dtype != DType::Text {
                bytes.truncate(size);
            }
            tensors.insert(pair.input.clone(), binary::decode(layout, bytes, &mut |_| Ok(())).map_err(blame)?);
        }
        let tied = self.cpu.ledger.tie(charge.bytes());
        Ok(InitialValues { tensors, _memory: (charge, tied) })
    }
}

/// What a sequence starts from. Zeros are sized before they are made.
pub struct FirstState<'a> {
    shapes: Vec<(&'a TensorSpec, Vec<usize>)>,
    values: &'a InitialValues,
}

impl<'a> FirstState<'a> {
    /// Unless the settings give its size, a named dimension takes it from the request's inputs, or is 0.
    pub fn new(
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
            let spec = named(&plan.inputs, &pair.input, "input")?;
            let chosen = |index: usize| usize::try_from(*pair.initial.as_ref()?.shape.get(index)?).ok();
            let size = |(index, axis)| chosen(index).unwrap_or_else(|| usual_size(axis));
            Ok((spec, spec.shape.iter().flatten().enumerate().map(size).collect()))
        };
        Ok(Self { shapes: pairs.iter().map(shaped).collect::<Result<_>>()?, values })
    }

    /// What [`Self::make`] allocates.
    pub fn size_bytes(&self) -> usize {
        let zeros = self.shapes.iter().filter(|(spec, _)| !self.values.tensors.contains_key(&spec.name));
        zeros.map(|(spec, shape)| byte_size(spec.dtype, shape).unwrap_or(usize::MAX)).fold(0, usize::saturating_add)
    }

    pub fn make(self) -> Result<Vec<Tensor>> {
        let make = |(spec, shape): (&TensorSpec, Vec<usize>)| match self.values.tensors.get(&spec.name) {
            Some(value) => Ok(value.clone()),
            None => Ok(OwnedData::zeroed(spec.dtype, element_count(&shape)?).into_tensor(spec.dtype, shape)),
        };
        self.shapes.into_iter().map(make).collect()
    }
}
