//! Attention with its projections or biases, drawn around the standard operator.

use std::ops::Range;

use millrace_ir::{DType, Dim, Error, Op, Result, bail, ensure, show_shape};

use super::quantized::product;
use crate::attention::rotary::{Rotary, Rotation};
use crate::attention::{join_heads, part_heads, read_heads, swap_heads};
use crate::composite::{Trace, Wire, composite, refuse_attribute, refuse_operands};
use crate::pointwise::Built;
use crate::{Attributes, Inferred, Stop, Types};

pub(super) fn required_heads(attributes: &mut Attributes<'_>, name: &'static str) -> Result<usize> {
    attributes.required(name, read_heads)
}

/// The standard operator with this node's scale, of which 0 asks for the default.
pub(super) fn standard_attention(attributes: &mut Attributes<'_>) -> Result<Op> {
    let scale = attributes.float("scale")?.filter(|&scale| scale != 0.0);
    Ok(scale.into_iter().fold(Op::new("Attention"), |op, scale| op.with("scale", scale)))
}

/// A score that is lowered by no more than this stays far above the lowest finite one.
const LOWEST_FILTER: f32 = -1e30;

struct Settings {
    op: Op,
    heads: usize,
    is_causal: bool,
    /// What a masked score is lowered by. It is finite, so a query with every key masked still attends to them.
    filter: f32,
}

/// The operands of attention, with Q, K and V as `[batch, heads, length, depth]`.
struct Operands<'t> {
    qkv: [Wire<'t>; 3],
    mask: Option<Wire<'t>>,
    bias: Option<Wire<'t>>,
    past: [Option<Wire<'t>>; 2],
}

impl Settings {
    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let op = standard_attention(attributes)?.with("$keeps_nan", true);
        let is_causal = attributes.flag("unidirectional", false)?;
        let filter = attributes.float_or("mask_filter_value", -10000.0)?;
        Ok(Self { op, heads: required_heads(attributes, "num_heads")?, is_causal, filter })
    }

    fn heads<'t>(&self, x: Wire<'t>, what: &str) -> Inferred<Wire<'t>> {
        swap_heads(part_heads(x, self.heads, what)?)
    }

    /// The result, and all keys and values so far.
    fn attend<'t>(&self, Operands { qkv: [q, k, v], mask, bias, past }: Operands<'t>) -> Inferred<[Wire<'t>; 3]> {
        let ([batch, _, queries, _], [_, _, new, _]) = (q.axes("the query")?, k.axes("the key")?);
        let held = past[0].map_or(Ok(Dim::ZERO), |past| past.axes("the past").map(|[_, _, held, _]| held))?;
        let sizes = [batch, queries.clone(), &held + &new];
        let mask = mask.map(|mask| visible(mask, sizes)?.select(q.number(0)?, q.number(self.filter)?));
        let (mut mask, mut op) = (mask.transpose()?, self.op.clone());
        if self.is_causal && !queries.is(1) {
            // ONNX Runtime gives later keys the lowest finite score, which hides them unless the others fall as low.
            let stays_above = bias.is_none() && (mask.is_none() || self.filter > LOWEST_FILTER);
            if stays_above && new.at_most(&queries) {
                op.set("is_causal", true);
            } else {
                let open = mask.map_or_else(|| q.number(0), Ok)?;
                mask = Some(causal(q.trace, &queries, &held, &new)?.select(open, q.number(f32::MIN)?)?);
            }
        }
        let addend = match mask {
            Some(mask) => Some(mask.plus(bias)?),
            None => bias.map(|bias| for_every_key(bias, &held + &new)).transpose()?,
        };
        let [y, keys, values] = q.trace.apply_for(op, [Some(q), Some(k), Some(v), addend, past[0], past[1]])?;
        Ok([join_heads(y)?, keys, values])
    }

    /// `Attention` and `QAttention`, whose weights hold all three projections side by side. `project` gives the
    /// product with some of their columns.
    fn attend_to_self<'t>(
        &self,
        trace: &'t Trace<'t>,
        widths: Option<[usize; 3]>,
        [mask, past, bias]: [Option<Wire<'t>>; 3],
        project: impl Fn(Range<usize>) -> Inferred<Wire<'t>>,
    ) -> Inferred<Vec<Wire<'t>>> {
        trace.operand(1)?.axes::<2>("the weight")?;
        let total = trace.operand(1)?.width()?;
        let [q, k, v] = widths.unwrap_or([total / 3; 3]);
        ensure!(q + k + v == total, "the weights have {total} columns, but the three projections need {}", q + k + v);
        let [q, k, v] = [0..q, q..q + k, q + k..total].map(|columns| {
            let shift = trace.optional_float(2)?.map(|all| all.stretched(&[total.into()])?.sliced(0, columns.clone()));
            self.heads(project(columns)?.plus(shift.transpose()?)?, "a projection")
        });
        let [past_keys, past_values] = [0, 1].map(|which| past.map(|past| past.widened()?.at(0, which)).transpose());
        let operands = Operands { qkv: [q?, k?, v?], mask, bias, past: [past_keys?, past_values?] };
        let [y, keys, values] = self.attend(operands)?;
        // Keys and values of different depths cannot be one tensor, and then a program has no such result.
        let present = (widths.is_none_or(|[_, k, v]| k == v))
            .then(|| trace.concat([keys.unsqueezed(&[0])?, values.unsqueezed(&[0])?], 0));
        Ok([y].into_iter().chain(present.transpose()?).collect())
    }
}

/// Stretches a bias along the keys. The standard operator would hide those that a shorter one leaves out.
fn for_every_key(bias: Wire<'_>, keys: Dim) -> Inferred<Wire<'_>> {
    let mut shape = bias.shape();
    let width = shape.pop().unwrap_or(Dim::ONE);
    ensure!(!width.differs(&keys) || !width.differs(&Dim::ONE), "attention_bias has {width} columns for {keys} keys");
    shape.push(keys);
    bias.stretched(&shape)
}

/// Which keys each query may see, with 4 axes. A mask holds flags, or each sequence's end and then maybe its start.
fn visible(mask: Wire<'_>, [batch, queries, keys]: [Dim; 3]) -> Inferred<Wire<'_>> {
    let shape = mask.shape();
    let bounds =
        |count: i64| mask.cast(DType::I64)?.reshaped(&[count.into(), batch.clone(), Dim::ONE, Dim::ONE, Dim::ONE]);
    let flags = |rows, axes| mask.stretched(rows)?.unsqueezed(axes)?.with_number("Greater", 0);
    match &shape[..] {
        [_, _] => flags(&[batch.clone(), keys], &[1, 2]),
        [_, _, _] => flags(&[batch.clone(), queries, keys], &[1]),
        [count] if count.same(&batch) => mask.trace.counting(&keys)?.with("Less", bounds(1)?.at(0, 0)?),
        [count] if count.same(&(&batch * 2)) => {
            let (key, bounds) = (mask.trace.counting(&keys)?, bounds(2)?);
            key.with("Less", bounds.at(0, 0)?)?.with("And", key.with("GreaterOrEqual", bounds.at(0, 1)?)?)
        }
        [count] if count.known().zip(batch.known()).is_none() => Err(Stop::Unknown),
        _ => Err(Error::unsupported(format!("a mask of shape {} is not supported", show_shape(&shape))).into()),
    }
}

/// Which keys causality lets each query see, with 4 axes. ONNX Runtime counts the queries from the end of the past, and
/// hides nothing from the last one, however many new keys there are.
fn causal<'t>(trace: &'t Trace<'t>, queries: &Dim, held: &Dim, new: &Dim) -> Inferred<Wire<'t>> {
    let query = trace.counting(queries)?.unsqueezed(&[0, 1, 3])?;
    let key = trace.counting(&(held + new))?.unsqueezed(&[0, 1, 2])?;
    let position = query.plus((!held.is(0)).then(|| trace.sizes(std::slice::from_ref(held))))?;
    let earlier = key.with("LessOrEqual", position)?;
    if new.at_most(queries) {
        Ok(earlier)
    } else {
        earlier.with("Or", query.with("Equal", trace.sizes(&[queries - 1]))?)
    }
}

fn refuse_options(attributes: &mut Attributes<'_>) -> Result<()> {
    ["do_rotary", "past_present_share_buffer"].into_iter().try_for_each(|name| refuse_attribute(attributes, name, &[0]))
}

pub(super) fn projected(attributes: &mut Attributes<'_>) -> Built {
    refuse_options(attributes)?;
    refuse_attribute(attributes, "rotary_embedding_dim", &[0])?;
    let settings = Settings::read(attributes)?;
    let widths = match attributes.ints("qkv_hidden_sizes")?.as_deref() {
        None | Some([]) => None,
        Some(&[q, k, v]) if [q, k, v].iter().all(|&width| u32::try_from(width).is_ok()) => {
            Some([q, k, v].map(|it| it as usize))
        }
        Some(_) => bail!("attribute 'qkv_hidden_sizes' must have 3 sizes"),
    };
    let types = move |operands: &Types<'_>| {
        refuse_operands(operands, 6, &["past_sequence_length"])?;
        operands.optional_index(3)?;
        Ok(vec![operands.float(0)?; 1 + usize::from(widths.is_none_or(|[_, k, v]| k == v))])
    };
    composite(types, move |trace| {
        let (x, weights) = (trace.float(0)?, trace.float(1)?);
        let others = [trace.optional(3), trace.optional(4), trace.optional_float(5)?];
        settings.attend_to_self(trace, widths, others, |columns| x.with("MatMul", weights.sliced(1, columns)?))
    })
}

pub(super) fn quantized(attributes: &mut Attributes<'_>) -> Built {
    refuse_options(attributes)?;
    let settings = Settings::read(attributes)?;
    let types =
        |operands: &Types<'_>| operands.optional_index(5).and(operands.exactly(2, DType::F32)).map(|it| vec![it; 2]);
    composite(types, move |trace| {
        settings.attend_to_self(trace, None, [trace.optional(5), trace.optional(8), None], |columns| {
            // A scale or zero point is one for all columns, or one for each.
            let part = |index| -> Inferred<_> {
                let whole = trace.operand(index)?;
                if whole.width()? == 1 { Ok(whole) } else { whole.sliced(-1, columns.clone()) }
            };
            let weights = (part(1)?, trace.optional(7).map(|_| part(7)).transpose()?);
            product([(trace.operand(0)?, trace.optional(6)), weights], None, trace.operand(3)?.with("Mul", part(4)?)?)
        })
    })
}

pub(super) fn multi_head(attributes: &mut Attributes<'_>) -> Built {
    let settings = Settings::read(attributes)?;
    if attributes.results() > 3 {
        return Err(Error::unsupported("output 3 (qk) is not supported"));
    }
    let types = |operands: &Types<'_>| {
        refuse_operands(operands, 8, &["past_sequence_length", "cache_indirection"])?;
        operands.optional_index(4)?;
        Ok(vec![operands.float(0)?; 3])
    };
    composite(types, move |trace| {
        let (mut parts, mut first) = (Vec::new(), 0);
        for (index, what) in ["the query", "the key", "the value"].into_iter().enumerate() {
            let x = unpacked(trace, index)?;
            // With 4 axes, keys and values are from an earlier run, and have their bias already.
            let has_heads = x.rank() == 4 && index > 0;
            let mut shift = None;
            if let Some(bias) = trace.optional_float(3)?.filter(|_| !has_heads) {
                shift = Some(bias.sliced(0, first..first + x.width()?)?.stretched(&[x.width()?.into()])?);
                first += x.width()?;
            }
            parts.push(if has_heads { x } else { settings.heads(x.plus(shift)?, what)? });
        }
        let (mask, bias, past) =
            (trace.optional(4), trace.optional_float(5)?, [trace.optional_float(6)?, trace.optional_float(7)?]);
        Ok(settings.attend(Operands { qkv: [parts[0], parts[1], parts[2]], mask, bias, past })?.into())
    })
}

/// Q, K or V. An operand with 5 axes packs itself and those after it as `[batch, length, heads, which, depth]`.
fn unpacked<'t>(trace: &'t Trace<'t>, index: usize) -> Inferred<Wire<'t>> {
    let Some(holder) = (0..=index.min(1)).find(|&holder| trace.operands.rank(holder) == 5) else {
        return trace.float(index);
    };
    let [batch, length, heads, count, depth] = trace.operand(holder)?.axes("a packed input")?;
    let fits = !count.differs(&Dim::from(3 - holder)) && !(holder + 1..3).any(|later| trace.operands.has(later));
    ensure!(fits, "input {holder} has 5 axes, so it must pack {} tensors that are not given apart", 3 - holder);
    trace.float(holder)?.at(3, (index - holder) as i64)?.reshaped(&[batch, length, heads * depth])
}

pub(super) fn rotary(attributes: &mut Attributes<'_>) -> Built {
    let rotary = Rotary::read(attributes)?;
    refuse_attribute(attributes, "is_packed_batching", &[0])?;
    if attributes.float_or("scale", 1.0)? != 1.0 {
        return Err(Error::unsupported("attribute 'scale' is not supported unless it is 1"));
    }
    let types = |operands: &Types<'_>| operands.exactly(1, DType::I64).and(operands.float(0)).map(|dtype| vec![dtype]);
    composite(types, move |trace| {
        let (x, mut positions, cos) = (trace.float(0)?, trace.operand(1)?, trace.operand(2)?);
        ensure!(matches!(x.rank(), 3 | 4), "the input must have 3 or 4 axes");
        // A single position is that of the first token.
        if positions.rank() < 2 {
            positions =
                positions.reshaped(&[Dim::ONE, Dim::ONE])?.with("Add", trace.counting(&x.shape()[x.rank() - 2])?)?;
        }
        let heads = match rotary.heads {
            None if x.rank() == 3 && rotary.depth.is_none() => {
                x.width()?.checked_div(2 * cos.width()?).filter(|&it| it > 0)
            }
            heads => heads,
        };
        let rotation = Rotation { tables: [cos, trace.operand(3)?], interleaved: rotary.interleaved }.at(positions)?;
        Ok(vec![Rotary { heads, ..rotary }.rotate(x, rotation)?])
    })
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;

    use crate::microsoft::op;
    use crate::testing::{case, check, counting, floats};

    #[test]
    fn each_form_of_mask_chooses_the_keys() {
        // Queries and keys are zero and the values 0, 1 and 2, so each result is the mean of those that are seen.
        let masked = |shape: &[usize], mask: &[i32]| {
            let mask = Tensor::from_vec(shape.to_vec(), mask.to_vec());
            let operands = [Some(counting(&[1, 3, 1])), Some(floats(&[1, 3], &[0.0, 0.0, 1.0])), None, Some(mask)];
            case(op("Attention").with("num_heads", 1), operands)
        };
        let means = |elements: [f32; 3]| [floats(&[1, 3, 1], &elements)];
        check([
            masked(&[1], &[2]).gives(means([0.5; 3])),
            masked(&[2], &[3, 1]).gives(means([1.5; 3])),
            masked(&[1, 3], &[0, 0, 1]).gives(means([2.0; 3])),
            masked(&[1, 3, 3], &[1, 0, 0, 0, 1, 1, 0, 0, 0]).gives(means([0.0, 1.5, 1.0])),
            masked(&[5], &[0; 5]).fails("shape [5] is not supported"),
        ]);
    }

    #[test]
    fn the_last_causal_query_sees_every_key_and_nan_is_kept() {
        let causal = |queries: &[f32]| {
            let operands = [floats(&[1, queries.len(), 1], queries), counting(&[1, 4, 1]), counting(&[1, 4, 1])];
            case(op("MultiHeadAttention").with("num_heads", 1).with("unidirectional", 1), operands)
        };
        let means = |elements: &[f32]| [floats(&[1, elements.len(), 1], elements)];
        check([
            causal(&[0.0]).gives(means(&[1.5])),
            causal(&[0.0; 3]).gives(means(&[0.0, 0.5, 1.5])),
            causal(&[0.0; 5]).gives(means(&[0.0, 0.5, 1.0, 1.5, 1.5])),
            causal(&[f32::NAN, 0.0]).gives(means(&[f32::NAN, 1.5])),
        ]);
    }

    #[test]
    fn a_short_bias_hides_no_key() {
        let biased = |bias: &[f32]| {
            let [q, k, v] = [floats(&[1, 1, 1], &[0.0]), counting(&[1, 3, 1]), counting(&[1, 3, 1])].map(Some);
            let bias = Some(floats(&[1, 1, 1, bias.len()], bias));
            case(op("MultiHeadAttention").with("num_heads", 1), [q, k, v, None, None, bias])
        };
        check([
            biased(&[0.0, 0.0, 2f32.ln()]).gives([floats(&[1, 1, 1], &[1.25])]),
            biased(&[0.0]).gives([floats(&[1, 1, 1], &[1.0])]),
            biased(&[0.0, 0.0]).fails("attention_bias has 2 columns for 3 keys"),
        ]);
    }

    #[test]
    fn packed_inputs_are_parted_and_what_is_missing_is_named() {
        let multi = || op("MultiHeadAttention").with("num_heads", 1);
        let packed = floats(&[1, 2, 1, 3, 1], &[0.0, 1.0, 2.0, 0.0, 3.0, 4.0]);
        let mut shared = vec![Some(packed.clone()); 9];
        shared[1..8].fill(None);
        let rotated = op("Attention").with("num_heads", 1).with("do_rotary", 1);
        check([
            case(multi(), [packed]).gives([floats(&[1, 2, 1], &[3.0, 3.0])]),
            case(multi(), [floats(&[1, 1, 1], &[0.0]), counting(&[1, 2, 1, 2, 1])]).gives([floats(&[1, 1, 1], &[2.0])]),
            case(multi(), shared).fails("input 8 (past_sequence_length) is not supported"),
            case(rotated, [counting(&[1, 1, 1]), counting(&[1, 3])]).fails("'do_rotary' is 1, which is not supported"),
        ]);
    }
}
