//! The values that a version carries from one request of a sequence to the next.

use std::collections::HashSet;

use millrace_ir::{Axis, OwnedData, Plan, Tensor, TensorSpec, byte_size, element_count, show_shape};

use crate::error::{Error, Result};
use crate::models::StatePair;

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
            _ => continue,
        };
        return Err(Error::invalid(format!("settings: state: input {:?} {fault}", input.name)));
    }
    Ok(())
}

fn could_agree(taken: &[Axis], given: &[Axis]) -> bool {
    let differ = |pair| matches!(pair, (&Axis::Fixed(one), &Axis::Fixed(other)) if one != other);
    taken.len() == given.len() && !taken.iter().zip(given).any(differ)
}

/// The zeros that a sequence starts from, which are sized before they are made.
pub struct Zeros<'a>(Vec<(&'a TensorSpec, Vec<usize>)>);

impl<'a> Zeros<'a> {
    /// A named dimension takes its size from the request's inputs, or is 0.
    pub fn new(pairs: &[StatePair], plan: &'a Plan, inputs: &[(String, Tensor)]) -> Result<Self> {
        let sent = plan.inputs.iter().filter_map(|spec| {
            let (_, tensor) = inputs.iter().find(|(name, _)| *name == spec.name)?;
            Some(spec.shape.as_ref()?.iter().zip(tensor.shape()))
        });
        let sent: Vec<(&Axis, &usize)> = sent.flatten().collect();
        let size = |axis: &Axis| match axis {
            Axis::Fixed(size) => *size,
            Axis::Named(_) => sent.iter().find(|(other, _)| *other == axis).map_or(0, |(_, size)| **size),
            Axis::Free => 0,
        };
        let shaped = |spec: &'a TensorSpec| (spec, spec.shape.iter().flatten().map(size).collect());
        pairs.iter().map(|pair| named(&plan.inputs, &pair.input, "input").map(shaped)).collect::<Result<_>>().map(Self)
    }

    pub fn size_bytes(&self) -> usize {
        let sizes = self.0.iter().map(|(spec, shape)| byte_size(spec.dtype, shape).unwrap_or(usize::MAX));
        sizes.fold(0, usize::saturating_add)
    }

    pub fn make(self) -> Result<Vec<Tensor>> {
        let make = |(spec, shape): (&TensorSpec, Vec<usize>)| {
            Ok(OwnedData::zeroed(spec.dtype, element_count(&shape)?).into_tensor(spec.dtype, shape))
        };
        self.0.into_iter().map(make).collect()
    }
}
