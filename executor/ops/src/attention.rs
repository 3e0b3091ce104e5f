//! `Attention` and `RotaryEmbedding`, drawn around their fused steps.

mod mask;
pub(crate) mod rotary;
pub(crate) mod unfused;

use millrace_ir::{DType, Dim, Result, ensure};

use self::unfused::{Operands, Unfused};
use crate::composite::{Trace, Wire, composite};
use crate::fused::{self, Window};
use crate::pointwise::Built;
use crate::{Attributes, Definition, Inferred, Stop, Types};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Attention", (3, 7), Attention::build),
    Definition::new("RotaryEmbedding", (3, 4), rotary::build),
];

/// More heads than any model has. It keeps arithmetic on their number from overflowing.
const MAX_HEADS: i64 = 1 << 20;

pub(crate) fn read_heads(attributes: &mut Attributes<'_>, name: &'static str) -> Result<Option<usize>> {
    let heads = attributes.int(name)?.filter(|&heads| heads != 0);
    ensure!(heads.is_none_or(|heads| (1..=MAX_HEADS).contains(&heads)), "attribute '{name}' must be 1 to {MAX_HEADS}");
    Ok(heads.map(|heads| heads as usize))
}

/// `[batch, length, heads * depth]` as `[batch, length, heads, depth]`.
pub(crate) fn part_heads<'t>(x: Wire<'t>, heads: usize, what: &str) -> Inferred<Wire<'t>> {
    let [batch, length, width] = x.axes(what)?;
    ensure!(width.size().is_none_or(|width| width % heads == 0), "{what} of width {width} cannot have {heads} heads");
    x.reshaped(&[batch, length, heads.into(), width.div_floor(&heads.into())])
}

/// Between `[batch, length, heads, depth]` and `[batch, heads, length, depth]`.
pub(crate) fn swap_heads(x: Wire<'_>) -> Inferred<Wire<'_>> {
    x.transposed(&[0, 2, 1, 3])
}

/// `[batch, heads, length, depth]` as `[batch, length, heads * depth]`.
pub(crate) fn join_heads(x: Wire<'_>) -> Inferred<Wire<'_>> {
    let [batch, heads, length, depth] = x.axes("the result")?;
    swap_heads(x)?.reshaped(&[batch, length, heads * depth])
}

struct Attention {
    /// Of the queries, and of the keys and values.
    heads: [Option<usize>; 2],
    scale: Option<f32>,
    softcap: f32,
    softmax_in_fp64: bool,
    window: Window,
    /// Whether queries that outnumber a sequence's length are padded on the right.
    pads_right: bool,
    /// Whether a query whose keys are all masked gives NaN, and not zeros.
    keeps_nan: bool,
    /// Which stage of the scores is the fourth result, if the node has one.
    stage: Option<usize>,
}

impl Attention {
    fn build(attributes: &mut Attributes<'_>) -> Built {
        let stage = attributes.int_or("qk_matmul_output_mode", 0)?;
        ensure!((0..4).contains(&stage), "attribute 'qk_matmul_output_mode' is {stage}, but must be 0 to 3");
        let precision = attributes.dtype("softmax_precision")?;
        ensure!(precision.is_none_or(DType::is_float), "attribute 'softmax_precision' must be a float type");
        let this = Self {
            heads: [read_heads(attributes, "q_num_heads")?, read_heads(attributes, "kv_num_heads")?],
            scale: attributes.float("scale")?,
            softcap: attributes.float_or("softcap", 0.0)?,
            softmax_in_fp64: precision == Some(DType::F64),
            window: Window::read(attributes)?,
            pads_right: attributes.flag("$pads_right", false)?,
            keeps_nan: attributes.flag("$keeps_nan", false)?,
            stage: (attributes.results() > 3).then_some(stage as usize),
        };
        composite(Self::types, move |trace| this.draw(trace))
    }

    fn types(operands: &Types<'_>) -> Result<Vec<DType>> {
        let (keys, values) = (operands.float(0)?, operands.float(2)?);
        operands.exactly(1, keys)?;
        ensure!(operands.optional(3) != Some(DType::Text), "the mask cannot be BYTES");
        operands.optional_exactly(4, keys)?;
        operands.optional_exactly(5, values)?;
        operands.optional_exactly(6, DType::I64)?;
        let [past_key, past_value, lengths] = [4, 5, 6].map(|index| operands.optional(index).is_some());
        ensure!(past_key == past_value, "past_key and past_value must be given together");
        ensure!(!(past_key && lengths), "nonpad_kv_seqlen cannot be given with past_key");
        Ok(vec![keys, keys, values, keys])
    }

    /// Q, K or V as `[batch, heads, length, depth]`, with its past before it.
    fn operand<'t>(&self, trace: &'t Trace<'t>, index: usize) -> Inferred<Wire<'t>> {
        let (x, what) = (trace.operand(index)?, ["Q", "K", "V"][index]);
        let x = match (trace.operands.rank(0), self.heads[index.min(1)]) {
            (3, Some(heads)) => swap_heads(part_heads(x, heads, what)?)?,
            (3, None) => millrace_ir::bail!("inputs with 3 axes need attributes 'q_num_heads' and 'kv_num_heads'"),
            (_, stated) => {
                let [_, heads, ..] = x.axes::<4>(what)?;
                let agrees = stated.is_none_or(|stated| !heads.differs(&stated.into()));
                ensure!(agrees, "{what} has {heads} heads, which is not what the attributes say");
                x
            }
        };
        trace.optional(index + 3).filter(|_| index > 0).map_or(Ok(x), |past| trace.concat([past, x], 2))
    }

    /// Where each sequence's first query stands among the keys, if that matters and is not at 0.
    fn offsets<'t>(&self, q: Wire<'t>, lengths: Option<Wire<'t>>) -> Inferred<Option<Wire<'t>>> {
        let trace = q.trace;
        Ok(match (lengths, trace.optional(4)) {
            _ if self.window.is_open() => None,
            (Some(lengths), _) => {
                let offsets = lengths.with("Sub", trace.sizes(&q.axes::<4>("Q")?[2..3]))?;
                Some(if self.pads_right { offsets.with_number("Max", 0)? } else { offsets })
            }
            (_, Some(past)) => Some(trace.sizes(&past.axes::<4>("past_key")?[2..3])),
            _ => None,
        })
    }

    fn draw<'t>(&self, trace: &'t Trace<'t>) -> Inferred<Vec<Wire<'t>>> {
        let (q, k, v) = (self.operand(trace, 0)?.widened()?, self.operand(trace, 1)?, self.operand(trace, 2)?);
        let ([batch, heads, queries, depth], [_, key_heads, keys, _]) = (q.axes("Q")?, k.axes("K")?);
        let scale = match self.scale {
            Some(scale) => f64::from(scale),
            None => (depth.size().ok_or(Stop::Unknown)? as f64).sqrt().recip(),
        };
        let shares_heads = !heads.same(&key_heads);
        let lengths = trace.optional(6).map(|lengths| lengths.reshaped(std::slice::from_ref(&batch))).transpose()?;
        let scores: [Dim; 4] = [batch, heads, queries, keys];
        let mask = trace.optional(3).map(|mask| mask::addend(mask, q, &scores)).transpose()?;
        let (qkv, offsets) = ([q, k.cast(q.dtype())?, v.cast(q.dtype())?], self.offsets(q, lengths)?);

        let Self { window, softcap, softmax_in_fp64, .. } = *self;
        let masked_to_zero = !self.keeps_nan;
        let unfused = Unfused { scale, window, softcap, softmax_in_fp64, masked_to_zero };
        let apart = |stage| unfused.draw(Operands { qkv, mask, offsets, lengths }, stage);
        let scale = scale as f32;
        let y = if softcap > 0.0 || softmax_in_fp64 || !fused::takes(q.dtype()) || !scale.is_normal() {
            apart(0)?[0]
        } else {
            let step = fused::Attention { scale, window, shares_heads, masked_to_zero, ..Default::default() };
            trace.apply(step.op(), qkv.map(Some).into_iter().chain([mask, offsets, lengths]))?
        };
        let y = if trace.operands.rank(0) == 3 { join_heads(y)? } else { y };
        // Exporters name the scores and never read them, so the result does not wait for them.
        let scores = self.stage.map(apart).transpose()?.map(|[_, scores]| scores);
        Ok([y, k, v].into_iter().chain(scores).collect())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::{bools, case, check, counting, floats, list};

    /// With queries of zero, each result is the mean of the values that its query may see.
    fn uniform(heads: usize, queries: usize, keys: usize, more: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
        let q = floats(&[1, heads, queries, 1], &vec![0.0; heads * queries]);
        [&[Some(q), Some(counting(&[1, 1, keys, 1])), Some(counting(&[1, 1, keys, 1]))], more].concat()
    }

    fn column(elements: &[f32]) -> [Tensor; 1] {
        [floats(&[1, 1, elements.len(), 1], elements)]
    }

    #[test]
    fn masks_windows_and_lengths_choose_the_keys() {
        let (plain, causal) = (|| Op::new("Attention"), || Op::new("Attention").with("is_causal", 1));
        let window = plain().with("left_window_size", 1).with("right_window_size", 1);
        check([
            case(plain(), uniform(1, 2, 3, &[])).gives(column(&[1.0, 1.0])),
            case(causal(), uniform(1, 3, 3, &[])).gives(column(&[0.0, 0.5, 1.0])),
            case(window, uniform(1, 3, 4, &[])).gives(column(&[0.5, 1.0, 2.0])),
            case(causal(), uniform(1, 2, 5, &[None, None, None, Some(list(&[4]))])).gives(column(&[1.0, 1.5])),
            case(plain(), uniform(1, 2, 3, &[Some(bools(&[2, 2], &[0, 1, 0, 0]))])).gives(column(&[1.0, 0.0])),
            case(causal(), uniform(2, 2, 2, &[])).gives([floats(&[1, 2, 2, 1], &[0.0, 0.5, 0.0, 0.5])]),
            case(plain(), uniform(1, 2, 3, &[Some(counting(&[2, 4]))])).fails("the mask"),
            case(plain(), uniform(1, 2, 3, &[Some(counting(&[3, 3]))])).fails("does not broadcast"),
            case(plain().with("left_window_size", -2), uniform(1, 1, 1, &[])).fails("left_window_size"),
        ]);
    }

    #[test]
    fn only_a_query_with_no_key_turns_nan_into_zeros() {
        let mut operands = uniform(1, 3, 2, &[Some(bools(&[3, 2], &[1, 0, 0, 0, 1, 1]))]);
        operands[0] = Some(floats(&[1, 1, 3, 1], &[f32::NAN, f32::NAN, 0.0]));
        check([case(Op::new("Attention"), operands).gives(column(&[f32::NAN, 0.0, 0.5]))]);
    }

    #[test]
    fn the_past_comes_first_and_scores_are_scaled_and_capped() {
        let one = |value| Some(floats(&[1, 1, 1], &[value]));
        let past = |value| Some(floats(&[1, 1, 1, 1], &[value]));
        let op = || Op::new("Attention").with("q_num_heads", 1).with("kv_num_heads", 1).with("scale", 0.5);
        let operands = || [one(2.0), one(3f32.ln()), one(8.0), None, past(0.0), past(4.0)];
        let results = |y, scores: [f32; 2]| {
            let pair = |elements: [f32; 2]| floats(&[1, 1, 2, 1], &elements);
            [floats(&[1, 1, 1], &[y]), pair([0.0, 3f32.ln()]), pair([4.0, 8.0]), floats(&[1, 1, 1, 2], &scores)]
        };
        check([
            case(op().with("qk_matmul_output_mode", 3), operands()).gives(results(7.0, [0.25, 0.75])),
            case(op().with("softcap", 1).with("qk_matmul_output_mode", 1), operands())
                .gives(results(6.7599, [0.0, 0.8])),
            case(Op::new("Attention"), operands()).fails("q_num_heads"),
            case(Op::new("Attention"), [3, 2, 2].map(|heads| counting(&[1, heads, 1, 1]))).fails("cannot share"),
        ]);
    }
}
