//! Checks indices and turns them into offsets, for gathering and scattering alike.

use millrace_ir::heap::Collect;
use millrace_ir::{Dim, Error, Result, Shape, View, bail, ensure, show_shape};

use crate::number::converted;
use crate::strided::{Walk, strides_of};
use crate::{Facts, Inferred, Stop, axis_index};

/// The position that an index names, where negative ones count from the end.
#[inline]
pub fn position(index: i64, axis: usize, size: usize) -> Result<usize> {
    #[cold]
    fn out_of_range(index: i64, axis: usize, size: usize) -> Error {
        Error::invalid(format!("index {index} is out of range for axis {axis} of size {size}"))
    }
    let position = (if index < 0 { index + size as i64 } else { index }) as usize;
    if position < size { Ok(position) } else { Err(out_of_range(index, axis, size)) }
}

/// Checks data and indices that each replace their own coordinate along `axis`.
pub fn check_elements(operands: &Facts<'_>, axis: i64) -> Result<()> {
    let (data, indices) = (operands.shape(0)?, operands.shape(1)?);
    let axis = axis_index(axis, data.len())?;
    let exceeds = |at: usize| at != axis && (&data[at] + 1).at_most(&indices[at]);
    let fits = data.len() == indices.len() && !(0..data.len()).any(exceeds);
    ensure!(fits, "indices of shape {} do not fit data of shape {}", show_shape(indices), show_shape(data));
    Ok(())
}

/// The offset of the element that each index names.
pub fn element_offsets(shape: &[usize], indices: View<'_>, axis: i64) -> Result<Vec<usize>> {
    let axis = axis_index(axis, shape.len())?;
    let mut strides = strides_of(shape);
    let stride = std::mem::take(&mut strides[axis]) as usize;
    let (walk, indices) = (Walk::new(indices.shape, &[&strides]), converted::<i64>(indices));
    let positions = indices.iter().map(|&index| Ok(position(index, axis, shape[axis])? * stride));
    let mut offsets = positions.try_collect_reserved()?;
    let (len, step) = (walk.run_len(), walk.step(0) as usize);
    walk.for_each_run(&mut |run, first| {
        offsets[run * len..][..len]
            .iter_mut()
            .zip(0..)
            .for_each(|(offset, at)| *offset += first[0] as usize + at * step);
    });
    Ok(offsets)
}

/// Checks data and indices whose last axis holds tuples of coordinates, and gives the shape of all that they name.
pub fn check_tuples(operands: &Facts<'_>, batch_axes: usize) -> Inferred<Shape> {
    let (data, indices) = (operands.shape(0)?, operands.shape(1)?);
    let mut shape = indices.to_vec();
    let shared = data.iter().zip(indices).take(batch_axes).map(|(size, other)| other.unify(size));
    let batch = shared.collect::<Option<Vec<Dim>>>().filter(|_| batch_axes < data.len().min(indices.len()));
    let Some((batch, length)) = batch.zip(shape.pop()) else {
        let (data, indices) = (show_shape(data), show_shape(indices));
        bail!("data of shape {data} and indices of shape {indices} must share {batch_axes} batch axes and have more");
    };
    let (length, free) = (length.size().ok_or(Stop::Unknown)?, &data[batch_axes..]);
    ensure!(length <= free.len(), "tuples of {length} indices are too long for {} axes", free.len());
    Ok([&batch, &shape[batch_axes..], &free[length..]].concat())
}

/// The number of the slice that each tuple names, and how many elements a slice has.
pub fn slice_numbers(shape: &[usize], indices: View<'_>, batch_axes: usize) -> Result<(Vec<usize>, usize)> {
    let (length, listing) = (indices.shape[indices.rank() - 1], &indices.shape[..indices.rank() - 1]);
    let (count, per_batch): (usize, usize) = (listing.iter().product(), listing[batch_axes..].iter().product());
    let indices = converted::<i64>(indices);
    let number = |tuple: usize| {
        let mut coordinates = indices[tuple * length..][..length].iter().zip(batch_axes..);
        coordinates.try_fold(tuple / per_batch, |number, (&index, axis)| {
            Ok(number * shape[axis] + position(index, axis, shape[axis])?)
        })
    };
    Ok(((0..count).map(number).try_collect_reserved()?, shape[batch_axes + length..].iter().product()))
}
