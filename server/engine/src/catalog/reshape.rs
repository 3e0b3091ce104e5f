//! Tensors that clients see in another shape than the program does.

use std::collections::BTreeMap;

use millrace_ir::{MAX_RANK, Tensor};
use serde::{Deserialize, Serialize};

use super::Dimension;
use crate::error::{Code, Result};

/// A change of shape that keeps the elements in order. Each -1 in `to` takes the size of the next -1 in `from`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Reshape {
    pub from: Vec<i64>,
    pub to: Vec<i64>,
}

/// By the tensor's name.
pub type Reshapes = BTreeMap<String, Reshape>;

impl Reshape {
    pub(super) fn is_sound(&self) -> bool {
        let measure = |shape: &[i64]| {
            let mut fixed = shape.iter().filter(|&&size| size != -1);
            let elements = fixed.try_fold(1u64, |product, &size| product.checked_mul(size.try_into().ok()?))?;
            (shape.len() <= MAX_RANK).then(|| (elements, shape.iter().filter(|&&size| size == -1).count()))
        };
        measure(&self.from).is_some_and(|from| Some(from) == measure(&self.to))
    }
}

/// Turns `axes`, which have the form `from`, into the form `to`. None if they do not have that form.
pub(super) fn convert(axes: &[Dimension], from: &[i64], to: &[i64]) -> Option<Vec<Dimension>> {
    let fits = |(axis, &size): (&Dimension, &i64)| size == -1 || axis.fixed_size().is_none_or(|it| it as i64 == size);
    if axes.len() != from.len() || !axes.iter().zip(from).all(fits) {
        return None;
    }
    let mut free = axes.iter().zip(from).filter(|(_, size)| **size == -1).map(|(axis, _)| axis.clone());
    to.iter().map(|&size| if size == -1 { free.next() } else { Some(Dimension::Size(size)) }).collect()
}

/// A tensor that does not have the shape `from` fails with `code`.
pub fn reshape_all(reshapes: &Reshapes, tensors: &mut [(String, Tensor)], side: &str, code: Code) -> Result<()> {
    for (name, tensor) in tensors {
        let Some(Reshape { from, to }) = reshapes.get(name) else { continue };
        let axes: Vec<_> = tensor.shape().iter().map(|&size| Dimension::Size(size as i64)).collect();
        let misfit = || code.error(format!("{side} {name:?} has shape {:?}, but must have {from:?}", tensor.shape()));
        let shape = convert(&axes, from, to).ok_or_else(misfit)?.iter().filter_map(Dimension::fixed_size).collect();
        *tensor = tensor.clone().reshaped(shape)?;
    }
    Ok(())
}
