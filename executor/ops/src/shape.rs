//! Operators that give a tensor another shape, or report the one that it has.

mod measure;
mod view;

use millrace_ir::{DType, Dim, Result, ensure, show_shape};

pub use self::view::{COMPUTED_AXES, axes_in_doubt};
use crate::{Definition, Facts, Inferred, Stop, Types};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Constant", (0, 0), measure::Constant::build),
    Definition::new("Flatten", (1, 1), view::flatten),
    Definition::new("Identity", (1, 1), view::identity),
    Definition::new("Reshape", (2, 2), view::reshape),
    Definition::new("Shape", (1, 1), measure::ShapeOf::build),
    Definition::new("Size", (1, 1), measure::Size::build),
    Definition::new("Squeeze", (1, 2), view::squeeze),
    Definition::new("Unsqueeze", (2, 2), view::unsqueeze),
];

/// Turns [`Stop::Unknown`] into `None`, for operators that know their rank regardless.
pub(crate) fn if_known<T>(inferred: Inferred<T>) -> Result<Option<T>> {
    match inferred {
        Ok(value) => Ok(Some(value)),
        Err(Stop::Unknown) => Ok(None),
        Err(Stop::Failed(error)) => Err(error),
    }
}

/// The elements of an operand that must be a vector or a scalar.
pub(crate) fn listed(operands: &Facts<'_>, index: usize) -> Inferred<Vec<Dim>> {
    let rank = operands.rank(index);
    ensure!(rank <= 1, "input {index} has rank {rank}, but must be a list");
    operands.dims(index)
}

/// The elements of an operand that lists sizes or counts, which cannot be negative.
pub(crate) fn listed_sizes(operands: &Facts<'_>, index: usize) -> Inferred<Vec<Dim>> {
    let sizes = listed(operands, index)?;
    for size in sizes.iter().filter_map(Dim::known) {
        ensure!(size >= 0, "input {index} holds {size}, but its elements cannot be negative");
    }
    Ok(sizes)
}

/// The number of elements before an axis, along it and after it.
pub fn extents(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product())
}

/// The type of an operator's result where it is that of its data, and a second operand holds indices or sizes.
pub(crate) fn data_and_indices(operands: &Types<'_>) -> Result<Vec<DType>> {
    operands.index(1)?;
    Ok(vec![operands.get(0)?])
}

/// The sizes of an operand that must have `RANK` axes.
pub(crate) fn ranked<const RANK: usize>(operands: &Facts<'_>, index: usize) -> Result<[Dim; RANK]> {
    let shape = operands.shape(index)?;
    ensure!(shape.len() == RANK, "input {index} has shape {}, but must have {RANK} axes", show_shape(shape));
    Ok(std::array::from_fn(|axis| shape[axis].clone()))
}

/// The one element of an integer operand that must be above 0.
pub(crate) fn positive_dim(operands: &Facts<'_>, index: usize, name: &str) -> Inferred<Dim> {
    let dim = operands.dim(index)?;
    ensure!(dim.known().is_none_or(|value| value > 0), "{name} is {dim}, but must be positive");
    Ok(dim)
}

/// [`crate::Operator::row_axes`] where these operands start with the batch axis, and the others are parameters.
pub(crate) fn batch_rows(operands: &Facts<'_>, batched: &[usize]) -> usize {
    let in_place = |index| operands.optional(index).is_none_or(|it| it.constant != batched.contains(&index));
    (0..operands.count()).all(in_place).into()
}

/// Whether two shapes are equal for all that is known of them.
pub(crate) fn may_be_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && !a.iter().zip(b).any(|(a, b)| a.differs(b))
}

/// Refuses an operand that cannot have this shape.
pub(crate) fn check_shape(operands: &Facts<'_>, index: usize, expected: &[Dim]) -> Result<()> {
    let shape = operands.shape(index)?;
    let fits = may_be_equal(shape, expected);
    ensure!(fits, "input {index} has shape {}, but must have {}", show_shape(shape), show_shape(expected));
    Ok(())
}
