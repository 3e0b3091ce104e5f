//! Sums, extremes and running totals along axes. Floats are summed as precisely as on the CPU, which uses FP64.

use millrace_ir::{DType, Result};
use millrace_ops::shape::extents;
use millrace_ops::strided::{Walk, strides_of};
use millrace_ops::{axis_index, axis_indices};

use super::Node;
use super::launch::{WARP, arguments, quads, team_for, type_name, walk_words};
use crate::lowered::Stream;
use crate::source::THREADS;
use crate::{Call, Lowered, Source};

/// The threads that keep a large device busy.
const BUSY: usize = 1 << 17;

/// The quads that make it worth a block's while to take a part of a row.
const QUADS_OF_PART: usize = 4 * THREADS;

/// The blanks of `reduce.cu`. A state has at most 16 bytes.
#[derive(Clone, Copy)]
struct Summary<'a> {
    state: &'a str,
    identity: &'a str,
    /// The state of the one element `x`.
    term: &'a str,
    /// The state of `a` and `b` together.
    combine: &'a str,
    finish: &'a str,
    /// Whether it is a sum whose terms a thread may first try to add up in FP32.
    is_quick: bool,
}

impl Summary<'static> {
    fn named(name: &str, dtype: DType) -> Option<Self> {
        let state = if dtype.is_float() { "f64" } else { "T" };
        let is_quick = dtype.is_float() && dtype != DType::F64;
        let sum = Self { state, identity: "0", term: "(State)x", combine: "plus(a, b)", finish: "state", is_quick };
        let other = Self { is_quick: false, ..sum };
        let squares = Self { term: "times((State)x, (State)x)", ..sum };
        Some(match name {
            "ReduceSum" => sum,
            "ReduceProd" => Self { identity: "1", combine: "times(a, b)", ..other },
            "ReduceMin" => Self { state: "T", identity: "highest<T>()", combine: "least(a, b)", ..other },
            "ReduceMax" => Self { state: "T", identity: "lowest<T>()", combine: "greatest(a, b)", ..other },
            "ReduceL1" => Self { term: "(State)magnitude(x)", ..sum },
            "ReduceSumSquare" => squares,
            _ if !dtype.is_float() => return None,
            "ReduceLogSum" => Self { finish: "log(state)", ..sum },
            "ReduceLogSumExp" => Self {
                state: "Pair<T, f64>",
                identity: "{lowest<T>(), 0}",
                term: "State{x, 1}",
                combine: "join_exponentials(a, b)",
                finish: "state.first - state.first == 0 ? state.first + log(state.second) : state.first",
                is_quick: false,
            },
            // In FP64 these sums can overflow where the result does not.
            _ if dtype == DType::F64 => return None,
            "ReduceMean" => Self { finish: "state / len", ..sum },
            "ReduceL2" => Self { finish: "sqrt(state)", ..squares },
            _ => return None,
        })
    }
}

impl Summary<'_> {
    fn lowered(
        self,
        node: &Node<'_>,
        axes: impl Fn(&Call<'_>) -> Result<Vec<usize>> + Send + Sync + 'static,
    ) -> Option<Lowered> {
        let blanks = [
            ("R", type_name(node.result)),
            ("T", type_name(node.dtype(0)?)),
            ("State", self.state),
            ("identity", self.identity),
            ("term", self.term),
            ("combine", self.combine),
            ("finish", self.finish),
            ("is_quick", if self.is_quick { "1" } else { "0" }),
        ];
        let source = Source::new("reduce", include_str!("cu/reduce.cu"), &blanks);
        Some(Lowered::new(vec![source.clone()], move |call, stream| launch(&source, call, &axes(call)?, stream)))
    }
}

fn launch(source: &Source, call: &Call<'_>, axes: &[usize], stream: &mut Stream) -> Result<()> {
    let (x, result) = (call.tensor(0)?, &call.results[0]);
    let [rows, along] = [false, true].map(|reduced| {
        let all = x.shape.iter().copied().zip(strides_of(&x.shape)).enumerate();
        let (sizes, strides): (Vec<_>, Vec<_>) =
            all.filter(|(axis, _)| axes.contains(axis) == reduced).map(|(_, axis)| axis).unzip();
        Walk::new(&sizes, &[&strides])
    });
    let (count, quads) = (result.len(), quads(&along));
    // Where rows lie side by side, a thread for each reads best, if there are enough of them.
    let team = match (along.step(0), BUSY.div_ceil(count).next_power_of_two()) {
        (2.., needed @ ..=WARP) => team_for(quads).min(needed),
        _ => team_for(quads),
    };
    let parts = (BUSY / (count * team)).min(quads / QUADS_OF_PART).max(1);
    let partial = (parts > 1).then(|| stream.scratch(DType::U64, vec![count, parts, 2])).transpose()?;
    let (rows, along, len) = (walk_words(&rows)?, walk_words(&along)?, x.len() / count);
    let mut pass = |quads: usize, parts: usize, joins: bool, team: usize| {
        let (partial, rows, along) = (partial.as_ref(), rows.clone(), along.clone());
        let arguments = arguments![result, x, partial, rows, along, count, len, quads, parts, joins, team];
        stream.launch_teams(source, count * parts, team, arguments);
    };
    pass(quads, parts, false, team);
    if parts > 1 {
        pass(parts, 1, true, team_for(parts));
    }
    Ok(())
}

pub fn reduce(node: &Node<'_>) -> Option<Lowered> {
    let (rank, none_by_default) = (node.rank(0)?, node.op.flag("noop_with_empty_axes"));
    let mut summary = Summary::named(node.name(), node.result)?;
    if node.result == DType::Bool {
        summary.finish = "state != 0";
    }
    summary.lowered(node, move |call| match call.integers(1)?.unwrap_or_default() {
        axes if axes.is_empty() && !none_by_default => Ok((0..rank).collect()),
        axes => axis_indices(&axes, rank),
    })
}

pub fn global_pool(node: &Node<'_>) -> Option<Lowered> {
    let (rank, channels_last) = (node.rank(0)?, node.wrapper.is_some());
    let summary = Summary::named(if node.op.is("GlobalMaxPool") { "ReduceMax" } else { "ReduceMean" }, node.result)?;
    summary.lowered(node, move |_| Ok((2..rank).map(|axis| axis - usize::from(channels_last)).collect()))
}

/// `ArgMax` and `ArgMin`.
pub fn position(node: &Node<'_>) -> Option<Lowered> {
    let axis = node.int_or("axis", 0);
    let combine = &format!("more_extreme<{}, {}>(a, b)", node.op.is("ArgMax"), node.op.flag("select_last_index"));
    let term = "State{x, place}";
    let summary =
        Summary { state: "Pair<T, i64>", identity: "{0, -1}", term, combine, finish: "state.second", is_quick: false };
    summary.lowered(node, move |call| Ok(vec![axis_index(axis, call.tensor(0)?.shape.len())?]))
}

/// `CumSum` and `CumProd`.
pub fn cumulative(node: &Node<'_>) -> Option<Lowered> {
    let (exclusive, reverse, dtype) = (node.op.flag("exclusive"), node.op.flag("reverse"), type_name(node.result));
    let (identity, combine) = if node.op.is("CumSum") { ("0", "plus") } else { ("1", "times") };
    let state = if node.result.is_float() { "f64" } else { dtype };
    let blanks = [("T", dtype), ("State", state), ("identity", identity), ("combine", combine)];
    let source = Source::new("scan", include_str!("cu/scan.cu"), &blanks);
    Some(Lowered::new(vec![source.clone()], move |call, stream| {
        let x = call.tensor(0)?;
        let (outer, len, inner) = extents(&x.shape, axis_index(call.scalar(1)?, x.shape.len())?);
        let count = outer * inner;
        let team = if inner > 1 && count >= BUSY / WARP { 1 } else { team_for(len.div_ceil(4)) };
        let arguments = arguments![&call.results[0], x, count, len, inner, team, exclusive, reverse];
        stream.launch_teams(&source, count, team, arguments);
        Ok(())
    }))
}
