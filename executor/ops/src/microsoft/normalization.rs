//! Normalisations, with the sums and look-ups before them.

use millrace_ir::{DType, Op, Result, ensure};

use super::products::{channels_first, channels_last};
use super::quantized::dequantized;
use crate::composite::{Trace, Wire, alike_floats, composite, forwarded};
use crate::pointwise::Built;
use crate::{Attributes, Inferred, Types, axis_index};

const EPSILON: f32 = 1e-12;

/// The inverse of the root mean square over the axes from `first` on. Few programs use it, so it is mostly dropped.
fn inverse_deviation(x: Wire<'_>, first: usize, epsilon: f32) -> Inferred<Wire<'_>> {
    let squares = x.with("Mul", x)?.reduced("ReduceMean", first)?;
    squares.with_number("Add", epsilon)?.then(Op::new("Sqrt"))?.then(Op::new("Reciprocal"))
}

pub(super) fn simplified(attributes: &mut Attributes<'_>) -> Built {
    let op = forwarded(attributes, "RMSNormalization", 2, &[])?;
    let (axis, epsilon) = (attributes.int_or("axis", -1)?, attributes.float_or("epsilon", 1e-5)?);
    let statistics = attributes.dtype("stash_type")?.unwrap_or(DType::F32);
    let types = move |operands: &Types<'_>| Ok(vec![operands.float(0).and(operands.float(1))?, statistics]);
    composite(types, move |trace| {
        let x = trace.float(0)?;
        let y = trace.apply(op.clone(), [x, trace.float(1)?])?;
        Ok(vec![y, inverse_deviation(x.cast(statistics)?, axis_index(axis, x.rank())?, epsilon)?])
    })
}

/// The operands are the input, the residual, the scale, the shift if it `centres`, and a bias of the input.
pub(super) fn skip(attributes: &mut Attributes<'_>, centres: bool) -> Built {
    let epsilon = attributes.float_or("epsilon", EPSILON)?;
    let types = |operands: &Types<'_>| alike_floats(operands).map(|it| vec![it[0], DType::F32, DType::F32, it[0]]);
    composite(types, move |trace| {
        let biased = trace.float(0)?.plus(trace.optional_float(3 + usize::from(centres))?)?;
        let sum = biased.with("Add", trace.float(1)?)?;
        let (name, shift) =
            if centres { ("LayerNormalization", trace.optional_float(3)?) } else { ("RMSNormalization", None) };
        let y = trace.apply(Op::new(name).with("epsilon", epsilon), [Some(sum), Some(trace.float(2)?), shift])?;
        let (wide, last) = (sum.cast(DType::F32)?, axis_index(-1, sum.rank())?);
        let mean = wide.reduced("ReduceMean", last)?;
        let mean = if centres { mean } else { wide.number(0)?.stretched(&mean.shape())? };
        Ok(vec![y, mean, inverse_deviation(wide.with("Sub", mean)?, last, epsilon)?, sum])
    })
}

fn embedding_types(operands: &Types<'_>, dtype: DType) -> Result<Vec<DType>> {
    operands.index(0)?;
    [1, 7].into_iter().try_for_each(|index| operands.optional_index(index))?;
    let paired = operands.optional(1).is_some() == operands.optional(4).is_some();
    ensure!(paired, "segment_ids and segment_embedding must be given together");
    Ok(vec![dtype, DType::I32, dtype])
}

/// `real` is given a part of a table or a whole vector, and the position of that operand.
fn embed_with<'t>(
    trace: &'t Trace<'t>,
    positions: Option<Wire<'t>>,
    epsilon: f32,
    real: impl Fn(Wire<'t>, usize) -> Inferred<Wire<'t>>,
) -> Inferred<Vec<Wire<'t>>> {
    let shape = trace.operand(0)?.axes::<2>("input_ids")?;
    let look_up = |table: usize, ids: Wire<'t>| {
        trace.operand(table)?.axes::<2>("an embedding")?;
        real(trace.operand(table)?.gathered(0, ids)?, table)
    };
    let positions = positions.map_or_else(|| trace.counting(&shape[1]), |given| given.stretched(&shape))?;
    let segments = trace.optional(1).map(|ids| look_up(4, ids.stretched(&shape)?)).transpose()?;
    let sum = look_up(2, trace.operand(0)?)?.with("Add", look_up(3, positions)?)?.plus(segments)?;
    let [scale, shift] = [5, 6].map(|index| real(trace.operand(index)?, index));
    let y = trace.apply(Op::new("LayerNormalization").with("epsilon", epsilon), [sum, scale?, shift?])?;
    let lengths = match trace.optional(7) {
        Some(mask) => mask.stretched(&shape)?.with_number("Equal", 1)?.cast(DType::I32)?.reduced("ReduceSum", 1)?,
        None => trace.list(&[0]).stretched(&shape[..1])?,
    };
    Ok(vec![y, lengths.reshaped(&shape[..1])?, sum])
}

pub(super) fn embed(attributes: &mut Attributes<'_>) -> Built {
    let epsilon = attributes.float_or("epsilon", EPSILON)?;
    // It says whether anything reads the lengths.
    attributes.int("mask_index_type")?;
    composite(
        |operands| embedding_types(operands, operands.float(2)?),
        move |trace| embed_with(trace, trace.optional(8), epsilon, |part, _| part.widened()),
    )
}

pub(super) fn quantized_embed(attributes: &mut Attributes<'_>) -> Built {
    let epsilon = attributes.float_or("epsilon", EPSILON)?;
    composite(
        |operands| embedding_types(operands, DType::F32),
        move |trace| embed_with(trace, None, epsilon, |part, index| dequantized(part, index + 6, index + 11)),
    )
}

/// `GroupNorm`, and `SkipGroupNorm`, which adds a residual and a bias first.
pub(super) fn group(attributes: &mut Attributes<'_>) -> Built {
    let op = Op::new("GroupNormalization").with("num_groups", attributes.required("groups", Attributes::int)?);
    let op = op.with("epsilon", attributes.float_or("epsilon", 1e-5)?);
    let activation = attributes.required("activation", Attributes::int)?;
    ensure!(matches!(activation, 0 | 1), "attribute 'activation' is {activation}, but must be 0 or 1");
    let is_last = attributes.flag("channels_last", true)?;
    composite(
        |operands| Ok(vec![operands.float(0)?; 2]),
        move |trace| {
            let x = trace.float(0)?;
            x.axes::<4>("the input")?;
            // A bias is by channel, and a residual may be by image and channel.
            let addend = |index| {
                let Some(addend) = trace.optional_float(index)? else { return Ok(None) };
                let axes: &[i64] = match (addend.rank(), is_last) {
                    (2, true) | (1, false) => &[1, 2],
                    (2, false) => &[2, 3],
                    _ => &[],
                };
                addend.unsqueezed(axes).map(Some)
            };
            let sum = x.plus(addend(4)?)?.plus(addend(3)?)?.stretched(&x.shape())?;
            let [scale, shift] = [1, 2].map(|index| trace.operand(index)?.cast(x.dtype()));
            let y = trace.apply(op.clone(), [if is_last { channels_first(sum)? } else { sum }, scale?, shift?])?;
            let y = if is_last { channels_last(y)? } else { y };
            Ok(vec![if activation == 1 { y.then(Op::new("Swish"))? } else { y }, sum])
        },
    )
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::microsoft::op;
    use crate::testing::{case, check, counting, floats};

    #[test]
    fn sums_are_normalised() {
        let (row, pair) = (|a, b| floats(&[1, 2], &[a, b]), |a, b| floats(&[2], &[a, b]));
        let one = |value| floats(&[1, 1], &[value]);
        let pixel = |a, b| floats(&[1, 1, 1, 2], &[a, b]);
        let group = op("SkipGroupNorm").with("groups", 1).with("activation", 1);
        check([
            case(
                op("SkipLayerNormalization"),
                [row(0.0, 1.0), row(1.0, 2.0), pair(2.0, 3.0), pair(0.0, 1.0), pair(0.0, 2.0)],
            )
            .gives([row(-2.0, 4.0), one(3.0), one(0.5), row(1.0, 5.0)]),
            case(
                op("SkipSimplifiedLayerNormalization"),
                [row(0.0, 1.0), row(1.0, 2.0), pair(5.0, 5.0), pair(0.0, 4.0)],
            )
            .gives([row(1.0, 7.0), one(0.0), one(0.2), row(1.0, 7.0)]),
            case(Op::new("SimplifiedLayerNormalization"), [row(1.0, 7.0), pair(5.0, 10.0)])
                .gives([row(1.0, 14.0), one(0.2)]),
            case(group, [pixel(0.0, 1.0), pair(1.0, 1.0), pair(1.0, 0.0), row(0.0, 2.0), pair(0.0, 1.0)])
                .gives([pixel(0.0, 0.731_059), pixel(0.0, 4.0)]),
        ]);
    }

    #[test]
    fn tokens_and_positions_are_looked_up() {
        let operands = |ids: &[i32]| {
            let ids = || Some(Tensor::from_vec(vec![1, ids.len()], ids.to_vec()));
            let (tables, vector) = (|| Some(counting(&[2, 2])), || Some(counting(&[2])));
            [ids(), None, tables(), tables(), None, vector(), vector(), ids()]
        };
        let rows = |elements: [f32; 4]| floats(&[1, 2, 2], &elements);
        let results = [rows([0.0, 2.0, 0.0, 2.0]), Tensor::vector(vec![1i32]), rows([2.0, 4.0, 2.0, 4.0])];
        check([
            case(op("EmbedLayerNormalization"), operands(&[1, 0])).gives(results),
            case(op("EmbedLayerNormalization"), operands(&[2])).fails("out of range"),
            case(op("EmbedLayerNormalization"), operands(&[0; 3])).fails("out of range"),
        ]);
    }
}
