//! Turns `Attention`'s mask into an addend of the scores.

use millrace_ir::{DType, Dim, ensure, show_shape};

use crate::Inferred;
use crate::composite::Wire;

/// The addend in the type of `q`. It has the last size of `scores`, and each other or 1.
pub(super) fn addend<'t>(mask: Wire<'t>, q: Wire<'t>, scores: &[Dim; 4]) -> Inferred<Wire<'t>> {
    let (written, keys, closed) = (mask.shape(), &scores[3], q.number(f64::NEG_INFINITY)?);
    let fits = (1..=4).contains(&written.len()) && written.last().is_some_and(|width| !(keys + 1).at_most(width));
    ensure!(fits, "the mask has shape {}, and the scores have {}", show_shape(&written), show_shape(scores));
    let mask = if mask.dtype() == DType::Bool { mask.select(q.number(0)?, closed)? } else { mask.cast(q.dtype())? };
    let mut mask = mask.unsqueezed(&(0..4 - written.len() as i64).collect::<Vec<_>>())?;
    let mut shape = mask.shape();
    if !shape[3].same(keys) {
        shape[3] = keys - &shape[3];
        mask = mask.trace.concat([mask, closed.with("Expand", mask.trace.sizes(&shape))?], 3)?;
    }
    let kept = |axis: usize| if axis < 3 && shape[axis].is(1) { Dim::ONE } else { scores[axis].clone() };
    mask.stretched(&[0, 1, 2, 3].map(kept))
}
