//! Attention as separate products and a softmax, for the options and the targets that the fused step does not serve.

use millrace_ir::{DType, Dim, Op, Tensor, ensure};

use crate::composite::{Expansion, Wire, composite};
use crate::fused::{Attention, Window};
use crate::{Facts, Inferred, Stop, Types};

/// The operands of the fused step, with Q, K and V as `[batch, heads, length, depth]` and a mask of 4 axes.
#[derive(Clone, Copy)]
pub(super) struct Operands<'t> {
    pub qkv: [Wire<'t>; 3],
    pub mask: Option<Wire<'t>>,
    pub offsets: Option<Wire<'t>>,
    pub lengths: Option<Wire<'t>>,
}

pub(super) struct Unfused {
    pub scale: f64,
    pub window: Window,
    /// Applies if it is above 0.
    pub softcap: f32,
    pub softmax_in_fp64: bool,
    /// Whether a query whose keys are all masked gives zeros, and not NaN.
    pub masked_to_zero: bool,
}

/// The parts of a fused step as ONNX's `Attention` draws it. A pass makes any other only where it has a kernel.
pub(crate) fn expansion(fused: Attention, operands: &Facts<'_>, keeps_halves: bool) -> Option<Expansion> {
    let Attention { scale, window, shares_heads, masked_to_zero, .. } = fused;
    (fused == Attention { scale, window, shares_heads, masked_to_zero, ..Attention::default() }).then_some(())?;
    let unfused = Unfused { scale: scale.into(), window, softcap: 0.0, softmax_in_fp64: false, masked_to_zero };
    let types = |operands: &Types<'_>| Ok(vec![operands.get(0)?]);
    let parts = composite(types, move |trace| {
        let qkv = [trace.operand(0)?, trace.operand(1)?, trace.operand(2)?];
        let [mask, offsets, lengths] =
            [Attention::MASK, Attention::OFFSETS, Attention::LENGTHS].map(|index| trace.optional(index));
        Ok(vec![unfused.draw(Operands { qkv, mask, offsets, lengths }, 0)?[0]])
    });
    parts.ok()?.expand(operands, keeps_halves)
}

impl Unfused {
    /// The result, and the scores at one stage: as multiplied, capped, masked or normalised.
    pub fn draw<'t>(&self, operands: Operands<'t>, stage: usize) -> Inferred<[Wire<'t>; 2]> {
        let [q, k, v] = operands.qkv;
        let ([_, heads, queries, _], [_, key_heads, keys, _]) = (q.axes("Q")?, k.axes("K")?);
        let groups = Groups::new(&heads, &key_heads, &queries)?;
        let mask = self.dense_mask(operands, &queries, &keys)?.map(|mask| groups.fold_mask(mask)).transpose()?;

        let scaled = groups.fold(q)?.with_number("Mul", self.scale)?;
        let scores = scaled.with("MatMul", k.transposed(&[0, 1, 3, 2])?)?;
        let capped = match self.softcap {
            cap if cap > 0.0 => scores.with_number("Div", cap)?.then(Op::new("Tanh"))?.with_number("Mul", cap)?,
            _ => scores,
        };
        let logits = capped.plus(mask)?;
        let precision = if self.softmax_in_fp64 { DType::F64 } else { q.dtype() };
        let mut weights = logits.cast(precision)?.then(Op::new("Softmax"))?.cast(q.dtype())?;
        if let Some(mask) = mask.filter(|_| self.masked_to_zero) {
            let hidden = mask.reduced("ReduceMax", 3)?.then(Op::new("IsInf").with("detect_positive", false))?;
            weights = hidden.select(weights.number(0)?, weights)?;
        }
        Ok([groups.unfold(weights.with("MatMul", v)?)?, groups.unfold([scores, capped, logits, weights][stage])?])
    }

    /// The mask, with −∞ for the keys outside a query's window or beyond its sequence's length.
    fn dense_mask<'t>(&self, operands: Operands<'t>, queries: &Dim, keys: &Dim) -> Inferred<Option<Wire<'t>>> {
        let Operands { qkv: [q, ..], mask, offsets, lengths } = operands;
        if self.window.is_open() && lengths.is_none() {
            return Ok(mask);
        }
        let by_sequence = |list: Option<Wire<'t>>| list.map(|list| list.unsqueezed(&[1, 2, 3])).transpose();
        let query = q.trace.counting(queries)?.unsqueezed(&[0, 1, 3])?.plus(by_sequence(offsets)?)?;
        let key = q.trace.counting(keys)?.unsqueezed(&[0, 1, 2])?;
        let bound = |test, offset: i64| key.with(test, query.with("Add", q.trace.constant(Tensor::scalar(offset)))?);
        let tests = [
            self.window.before.map(|before| bound("GreaterOrEqual", -(before as i64))),
            self.window.after.map(|after| bound("LessOrEqual", after as i64)),
            by_sequence(lengths)?.map(|lengths| key.with("Less", lengths)),
        ];
        let visible = tests.into_iter().flatten().reduce(|all, next| all?.with("And", next?)).transpose()?;
        let (open, closed) = (mask.map_or_else(|| q.number(0), Ok)?, q.number(f64::NEG_INFINITY)?);
        visible.map(|visible| visible.select(open, closed)).transpose()
    }
}

/// Heads of queries that share a head of keys. Each group runs as one head with all their queries, so that keys and
/// values are never repeated.
struct Groups {
    /// How many heads a group has.
    size: usize,
    count: Dim,
    queries: Dim,
}

impl Groups {
    fn new(heads: &Dim, key_heads: &Dim, queries: &Dim) -> Inferred<Self> {
        let size = match heads.size().zip(key_heads.size()) {
            _ if heads.same(key_heads) => 1,
            Some((heads, count)) => {
                ensure!(count > 0 && heads % count == 0, "{heads} heads of queries cannot share {count} of keys");
                heads / count
            }
            None => return Err(Stop::Unknown),
        };
        Ok(Self { size, count: key_heads.clone(), queries: queries.clone() })
    }

    fn regroup<'t>(&self, x: Wire<'t>, heads: Dim, rows: Dim) -> Inferred<Wire<'t>> {
        let [batch, _, _, width] = x.axes("an operand")?;
        if self.size == 1 { Ok(x) } else { x.reshaped(&[batch, heads, rows, width]) }
    }

    fn fold<'t>(&self, x: Wire<'t>) -> Inferred<Wire<'t>> {
        self.regroup(x, self.count.clone(), &self.queries * Dim::from(self.size))
    }

    fn unfold<'t>(&self, x: Wire<'t>) -> Inferred<Wire<'t>> {
        self.regroup(x, &self.count * Dim::from(self.size), self.queries.clone())
    }

    fn fold_mask<'t>(&self, mask: Wire<'t>) -> Inferred<Wire<'t>> {
        let [batch, heads, rows, keys] = mask.axes("the mask")?;
        if self.size == 1 || (heads.is(1) && rows.is(1)) {
            return Ok(mask);
        }
        let count = if heads.is(1) { Dim::ONE } else { self.count.clone() };
        let whole = mask.stretched(&[batch, &count * Dim::from(self.size), self.queries.clone(), keys])?;
        self.regroup(whole, count, &self.queries * Dim::from(self.size))
    }
}
