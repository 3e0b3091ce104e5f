//! Joins `Attention`'s mask, causality, windows and lengths into one addend of the scores.

use millrace_ir::{DType, Dim, Result, Tensor, ensure, show_shape};

use crate::composite::Wire;
use crate::{Attributes, Inferred};

/// Wider than any tensor, and narrow enough to add to a position.
const WIDEST: i64 = 1 << 60;

/// How far before and after its own position a query may see.
#[derive(Clone, Copy)]
pub(super) struct Band {
    before: Option<i64>,
    after: Option<i64>,
    /// Whether queries that outnumber a sequence's length are padded on the right.
    pads_right: bool,
}

impl Band {
    pub fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let is_causal = attributes.flag("is_causal", false)?;
        let mut window = |name| -> Result<Option<i64>> {
            let size = attributes.int_or(name, -1)?;
            ensure!(size >= -1, "attribute '{name}' is {size}, but must be at least -1");
            Ok((size >= 0).then_some(size.min(WIDEST)))
        };
        let (before, after) = (window("left_window_size")?, window("right_window_size")?);
        let pads_right = attributes.flag("$pads_right", false)?;
        Ok(Self { before, after: if is_causal { Some(0) } else { after }, pads_right })
    }
}

/// The addend in the type of `q`. It has the last size of `scores`, and each other or 1.
pub(super) fn draw<'t>(q: Wire<'t>, scores: &[Dim; 4], band: Band) -> Inferred<Option<Wire<'t>>> {
    let (open, closed) = (q.number(0)?, q.number(f64::NEG_INFINITY)?);
    let given = q.trace.optional(3).map(|mask| match mask.dtype() {
        DType::Bool => fitted(mask.select(open, closed)?, scores),
        _ => fitted(mask.cast(q.dtype())?, scores),
    });
    let given = given.transpose()?;
    match visible(q, scores, band)? {
        Some(visible) => visible.select(given.unwrap_or(open), closed).map(Some),
        None => Ok(given),
    }
}

fn fitted<'t>(mask: Wire<'t>, scores: &[Dim; 4]) -> Inferred<Wire<'t>> {
    let (written, keys) = (mask.shape(), &scores[3]);
    let fits = (1..=4).contains(&written.len()) && written.last().is_some_and(|width| !(keys + 1).at_most(width));
    ensure!(fits, "the mask has shape {}, and the scores have {}", show_shape(&written), show_shape(scores));
    let mut mask = mask.unsqueezed(&(0..4 - written.len() as i64).collect::<Vec<_>>())?;
    let mut shape = mask.shape();
    if !shape[3].same(keys) {
        shape[3] = keys - &shape[3];
        let padding = mask.number(f64::NEG_INFINITY)?.with("Expand", mask.trace.sizes(&shape))?;
        mask = mask.trace.concat([mask, padding], 3)?;
    }
    let kept = |axis: usize| if axis < 3 && shape[axis].is(1) { Dim::ONE } else { scores[axis].clone() };
    mask.stretched(&[0, 1, 2, 3].map(kept))
}

/// Whether each query may see each key, by their positions. `None` if all may.
fn visible<'t>(q: Wire<'t>, [batch, _, queries, keys]: &[Dim; 4], band: Band) -> Inferred<Option<Wire<'t>>> {
    let trace = q.trace;
    if band.before.or(band.after).is_none() && trace.optional(6).is_none() {
        return Ok(None);
    }
    let lengths = trace.optional(6).map(|lengths| lengths.reshaped(&[batch.clone(), Dim::ONE, Dim::ONE, Dim::ONE]));
    let lengths = lengths.transpose()?;
    let first = match (lengths, trace.optional(4)) {
        (Some(lengths), _) => {
            let first = lengths.with("Sub", trace.sizes(std::slice::from_ref(queries)))?;
            Some(if band.pads_right { first.with_number("Max", 0)? } else { first })
        }
        (_, Some(past)) => Some(trace.sizes(&past.axes::<4>("past_key")?[2..3])),
        _ => None,
    };
    let query = trace.counting(queries)?.unsqueezed(&[0, 1, 3])?.plus(first)?;
    let key = trace.counting(keys)?.unsqueezed(&[0, 1, 2])?;
    let bound = |test, offset: i64| key.with(test, query.with("Add", trace.constant(Tensor::scalar(offset)))?);
    let tests = [
        band.before.map(|before| bound("GreaterOrEqual", -before)),
        band.after.map(|after| bound("LessOrEqual", after)),
        lengths.map(|lengths| key.with("Less", lengths)),
    ];
    tests.into_iter().flatten().reduce(|all, next| all?.with("And", next?)).transpose()
}
