//! Checks a version's `state` setting against its program, and reads the states that start from a file.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use millrace_ir::{Axis, DType, Plan, Tensor, TensorSpec, byte_size, show_shape};

use super::{Files, InitialState, StatePair};
use crate::error::{Error, Result};
use crate::memory::{Charge, Ledger};
use crate::tensors::{Layout, binary};

pub fn state_tensor<'a>(specs: &'a [TensorSpec], name: &str, side: &str) -> Result<&'a TensorSpec> {
    let missing = || Error::invalid(format!("settings: state: the program has no {side} {name:?}"));
    specs.iter().find(|spec| spec.name == name).ok_or_else(missing)
}

/// Checks the `state` setting against the program.
pub fn check_state(pairs: &[StatePair], plan: &Plan) -> Result<()> {
    let mut inputs = HashSet::new();
    for pair in pairs {
        let (input, output) =
            (state_tensor(&plan.inputs, &pair.input, "input")?, state_tensor(&plan.outputs, &pair.output, "output")?);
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
pub(crate) struct InitialValues {
    pub tensors: HashMap<String, Tensor>,
    _memory: Charge,
}

impl InitialValues {
    pub async fn read(pairs: &[StatePair], plan: &Plan, files: Files<'_>, ledger: &Arc<Ledger>) -> Result<Self> {
        let (mut tensors, mut charge) = (HashMap::new(), ledger.nothing());
        for pair in pairs {
            let Some(InitialState { shape, file: Some(file) }) = &pair.initial else { continue };
            let dtype = state_tensor(&plan.inputs, &pair.input, "input")?.dtype;
            let blame = |error: Error| error.within(format_args!("the initial state of {:?}, in {file:?}", pair.input));
            let (layout, blob) = (Layout::new(dtype.name(), shape).map_err(blame)?, files.blob(file).map_err(blame)?);
            let (size, file_size) = (byte_size(dtype, &layout.shape)?, blob.size_bytes as usize);
            charge.grow(file_size + size.min(file_size.saturating_mul(dtype.size())), "the initial state").await?;
            let mut bytes = files.read(blob).await?;
            // As in Triton, a file of numbers may be longer than the state.
            if dtype != DType::Text {
                bytes.truncate(size);
            }
            tensors.insert(pair.input.clone(), binary::decode(layout, bytes, &mut |_| Ok(())).map_err(blame)?);
        }
        Ok(Self { tensors, _memory: charge.held() })
    }
}
