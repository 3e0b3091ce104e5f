//! `GroupQueryAttention`, whose sequences each have their own length in the cache.

use millrace_ir::{DType, Dim, Error, Op, Result, Shape, Tensor, ensure};

use super::attention::{required_heads, standard_attention};
use crate::attention::rotary::Rotation;
use crate::attention::{join_heads, part_heads, swap_heads};
use crate::composite::{Trace, Wire, composite, refuse_attribute, refuse_operands};
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

const PAST: usize = 3;
const LAST_POSITIONS: usize = 5;
const TOTAL_LENGTH: usize = 6;
const ANGLES: usize = 7;
const POSITIONS: usize = 9;
const BIAS: usize = 10;
const NORM_WEIGHTS: usize = 14;

struct GroupQuery {
    op: Op,
    heads: usize,
    key_heads: usize,
    /// Whether pairs are interleaved, if queries and keys are rotated.
    rotary: Option<bool>,
    /// For normalising the heads of queries, and of keys.
    epsilons: [f32; 2],
}

pub(super) fn build(attributes: &mut Attributes<'_>) -> Built {
    for name in ["sliding_window_cache", "qk_output", "kv_cache_bit_width", "smooth_softmax"] {
        refuse_attribute(attributes, name, &[0, -1])?;
    }
    for name in ["k_quant_type", "v_quant_type"] {
        if attributes.text(name)?.is_some_and(|kind| kind != "NONE") {
            return Err(Error::unsupported(format!("attribute '{name}' is not supported unless it is NONE")));
        }
    }
    let (is_causal, window) = (attributes.flag("causal", true)?, attributes.int_or("local_window_size", -1)?);
    ensure!(
        window == -1 || (window > 0 && is_causal),
        "attribute 'local_window_size' is {window}, which does not apply"
    );
    let op = standard_attention(attributes)?.with("softcap", attributes.float_or("softcap", 0.0)?);
    let (interleaved, epsilon) =
        (attributes.flag("rotary_interleaved", false)?, attributes.float_or("qk_norm_epsilon", 1e-6)?);
    let this = GroupQuery {
        // This window counts the query's own position.
        op: op.with("is_causal", is_causal).with("left_window_size", (window - 1).max(-1)).with("$pads_right", true),
        heads: required_heads(attributes, "num_heads")?,
        key_heads: required_heads(attributes, "kv_num_heads")?,
        rotary: attributes.flag("do_rotary", false)?.then_some(interleaved),
        epsilons: [attributes.float_or("q_norm_epsilon", epsilon)?, attributes.float_or("k_norm_epsilon", epsilon)?],
    };
    composite(types, move |trace| this.draw(trace))
}

fn types(operands: &Types<'_>) -> Result<Vec<DType>> {
    refuse_operands(operands, 11, &["head_sink", "k_scale", "v_scale"])?;
    refuse_operands(operands, 16, &["query_seqlens"])?;
    let dtype = operands.float(0)?;
    (1..LAST_POSITIONS).try_for_each(|index| operands.optional_exactly(index, dtype))?;
    for first in [1, PAST, ANGLES, NORM_WEIGHTS] {
        let paired = operands.optional(first).is_some() == operands.optional(first + 1).is_some();
        ensure!(paired, "inputs {first} and {} must be given together", first + 1);
    }
    Ok(vec![dtype; 3])
}

impl GroupQuery {
    /// Q, K or V as `[batch, length, heads, depth]`. Without K and V, the first operand has all their heads.
    fn operand<'t>(&self, trace: &'t Trace<'t>, index: usize) -> Inferred<Wire<'t>> {
        let ends = [0, self.heads, self.heads + self.key_heads, self.heads + 2 * self.key_heads];
        match trace.operands.has(1) {
            true => part_heads(
                trace.float(index)?,
                ends[index + 1] - ends[index],
                ["the query", "the key", "the value"][index],
            ),
            false => part_heads(trace.float(0)?, ends[3], "the packed query")?.sliced(2, ends[index]..ends[index + 1]),
        }
    }

    fn draw<'t>(&self, trace: &'t Trace<'t>) -> Inferred<Vec<Wire<'t>>> {
        let [batch, length, _] = trace.operand(0)?.axes("the query")?;
        let held = trace.optional(PAST).map(|past| past.axes::<4>("past_key")).transpose()?;
        let sizes = trace.sizes(&[length.clone(), held.map_or(Dim::ZERO, |[_, _, held, _]| held)]);
        let last = trace.operand(LAST_POSITIONS)?.reshaped(std::slice::from_ref(&batch))?;
        let given = trace.optional(POSITIONS).map(|given| given.stretched(&[batch.clone(), length.clone()]));
        let operands = [Some(last), trace.optional(TOTAL_LENGTH), Some(sizes), given.transpose()?];
        let [rows, positions] = trace.apply_for(Op::fused("CacheRows"), operands)?;
        let rotation = self.rotary.map(|interleaved| {
            let tables = [trace.operand(ANGLES)?, trace.operand(ANGLES + 1)?];
            Rotation { tables, interleaved }.at(positions)
        });
        let rotation = rotation.transpose()?;
        let [q, k] = [0, 1].map(|index| {
            let mut x = self.operand(trace, index)?;
            if let Some(weights) = trace.optional_float(NORM_WEIGHTS + index)? {
                x = trace.apply(Op::new("RMSNormalization").with("epsilon", self.epsilons[index]), [x, weights])?;
            }
            swap_heads(rotation.map_or(Ok(x), |rotation| rotation.apply(x, 2))?)
        });

        let rows = rows.unsqueezed(&[1, 3])?.with("Expand", trace.list(&[1, self.key_heads as i64, 1, 1]))?;
        let [keys, values] = [(k?, PAST), (swap_heads(self.operand(trace, 2)?)?, PAST + 1)].map(|(new, past)| {
            let [_, heads, _, depth] = new.axes("the key")?;
            let new = new.stretched(&[batch.clone(), heads.clone(), length.clone(), depth.clone()])?;
            let zeros = new.number(0)?.stretched(&[batch.clone(), heads, Dim::ONE, depth])?;
            let all = trace.concat(trace.optional_float(past)?.into_iter().chain([new, zeros]), 2)?;
            trace.apply(Op::new("GatherND").with("batch_dims", 2), [all, rows])
        });
        let (keys, values) = (keys?, values?);
        let ends = last.cast(DType::I64)?.with("Add", trace.constant(Tensor::scalar(1i64)))?;
        let operands = [Some(q?), Some(keys), Some(values), trace.optional(BIAS), None, None, Some(ends)];
        let y = join_heads(trace.apply(self.op.clone(), operands)?)?;
        Ok(vec![y, keys, values])
    }
}

/// Says where each sequence's new tokens go in the cache.
///
/// The operands are each sequence's last position, the longest sequence's length, a list of the lengths of the new
/// tokens and of the old cache, and optionally the new tokens' positions. The results are, by sequence: the source of
/// each row of the new cache, among the old rows, the new ones and one of zeros; and the positions by which the new
/// tokens are rotated.
pub(super) struct CacheRows;

impl Operator for CacheRows {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional_index(3)?;
        (0..3).try_for_each(|index| operands.index(index).map(drop)).map(|()| vec![DType::I64; 2])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (batch, total, sizes) = (Dim::product(operands.shape(0)?), operands.dim(1)?, operands.dims(2)?);
        let [new, held] = &sizes[..] else { return Err(Error::invalid("CacheRows takes two lengths").into()) };
        let fits = !(&total + 1).at_most(new) && !(held + new + 1).at_most(&total);
        ensure!(fits, "total_sequence_length is {total}, but there are {new} new tokens and at most {held} old ones");
        let rows = if total.is_unknown() { Dim::Unknown } else { held.greater(&total) };
        Ok(vec![vec![batch.clone(), rows], vec![batch, new.clone()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (total, sizes) = (operands.scalar::<i64>(1)?, operands.numbers::<i64>(2)?);
        let (new, held, given) = (sizes[0], sizes[1], operands.optional_numbers::<i64>(3));
        for (sequence, &last) in operands.numbers::<i64>(0)?.iter().enumerate() {
            // A first prompt is padded on the right, and later tokens are not padded.
            let start = if new == total { 0 } else { last.saturating_add(1).saturating_sub(new) };
            let fits = (0..total).contains(&last) && (0..=held).contains(&start);
            ensure!(fits, "seqlens_k holds {last}, which does not fit {new} new tokens in a total length of {total}");
            let source = |row: i64| if row < start { row } else { held + new.min(row - start) };
            let position = |token: i64| match &given {
                // A first prompt counts on from the very first, whatever the others are.
                Some(given) if new == total => given[0].saturating_add(token),
                Some(given) => given[sequence * new as usize + token as usize],
                None => start + token,
            };
            let rules: [&dyn Fn(i64) -> i64; 2] = [&source, &position];
            for ((result, rule), len) in results.iter_mut().zip(rules).zip([held.max(total), new]) {
                result.data()?[sequence * len as usize..].iter_mut().zip(0..len).for_each(|(to, at)| *to = rule(at));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;

    use crate::microsoft::op;
    use crate::testing::{case, check, floats};

    #[test]
    fn each_sequence_appends_at_its_own_length() {
        let step = |last: [i32; 2], total: i32| {
            let (new, past) = (|| floats(&[2, 1, 1], &[5.0, 7.0]), || floats(&[2, 1, 2, 1], &[1.0, 3.0, 2.0, 9.0]));
            let lengths = [Tensor::vector(last.to_vec()), Tensor::scalar(total)];
            let operands = [floats(&[2, 1, 2], &[0.0; 4]), new(), new(), past(), past()].into_iter().chain(lengths);
            case(op("GroupQueryAttention").with("num_heads", 2).with("kv_num_heads", 1), operands)
        };
        let cache = || floats(&[2, 1, 3, 1], &[1.0, 3.0, 5.0, 2.0, 7.0, 0.0]);
        check([
            step([2, 1], 3).gives([floats(&[2, 1, 2], &[3.0, 3.0, 4.5, 4.5]), cache(), cache()]),
            step([2, 3], 3).fails("seqlens_k holds 3"),
            step([2, 1], 4).fails("total_sequence_length is 4"),
        ]);
    }
}
