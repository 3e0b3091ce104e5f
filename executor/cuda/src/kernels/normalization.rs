//! Softmax, and the normalisations of rows and of groups of channels.

use millrace_ir::DType;
use millrace_ops::shape::extents;
use millrace_ops::{Attributes, axis_index};

use super::Node;
use super::launch::{WARP, arguments, team_for, type_name};
use super::strided::Copier;
use crate::lowered::Stream;
use crate::source::THREADS;
use crate::{Call, DeviceTensor, Lowered, Source};

pub fn softmax(node: &Node<'_>) -> Option<Lowered> {
    let flattens = node.op.flag("$flatten");
    let axis = node.int_or("axis", if flattens { 1 } else { -1 });
    let blanks = [("T", type_name(node.result)), ("logarithm", &node.op.is("LogSoftmax").to_string())];
    let source = Source::new("softmax", include_str!("cu/softmax.cu"), &blanks);
    Some(Lowered::new(vec![source.clone()], move |call, stream| {
        let x = call.tensor(0)?;
        let (outer, len, inner) = extents(&x.shape, axis_index(axis, x.shape.len())?);
        let (len, inner) = if flattens { (len * inner, 1) } else { (len, inner) };
        // Short rows that lie side by side are read best by a thread each.
        let team = if inner > 1 && len <= THREADS { 1 } else { team_for(len.div_ceil(4)) };
        let count = outer * inner;
        stream.launch_teams(&source, count, team, arguments![&call.results[0], x, count, len, inner, team]);
        Ok(())
    }))
}

/// The packs of 16 bytes that a thread of a normalisation keeps in registers.
const HELD_PACKS: usize = 4;

struct Normalizer {
    source: Source,
    epsilon: f32,
}

/// The sizes that `normalize.cu` takes.
struct Rows {
    count: usize,
    len: usize,
    period: usize,
    span: usize,
}

impl Normalizer {
    /// `by_element` promises that no neighbours share a scale.
    fn new(node: &Node<'_>, by_element: bool) -> Option<Self> {
        // The kernel's slow path relies on FP64 being wider than its elements.
        let dtype = node.dtype(0).filter(|&dtype| dtype == node.result && dtype != DType::F64)?;
        let blanks = [
            ("T", type_name(dtype)),
            ("centres", &(!node.op.is("RMSNormalization")).to_string()),
            ("by_element", &by_element.to_string()),
            ("held", &HELD_PACKS.to_string()),
        ];
        let source = Source::new("normalize", include_str!("cu/normalize.cu"), &blanks);
        Some(Self { source, epsilon: node.op.float("epsilon").unwrap_or(1e-5) })
    }

    fn launch(&self, stream: &mut Stream, call: &Call<'_>, [scale, bias]: [Option<&DeviceTensor>; 2], rows: Rows) {
        let (Rows { count, len, period, span }, x) = (rows, call.optional(0));
        let [to, means, factors] = [0, 1, 2].map(|index| call.results.get(index));
        let packs = (len * call.results[0].dtype.size()).div_ceil(16);
        let team = if packs > HELD_PACKS * WARP { THREADS } else { team_for(packs) };
        let arguments = arguments![to, means, factors, x, scale, bias, count, len, period, span, self.epsilon, team];
        stream.launch_teams(&self.source, count, team, arguments);
    }
}

/// `LayerNormalization` and `RMSNormalization`.
pub fn layer(node: &Node<'_>) -> Option<Lowered> {
    let statistics = Attributes::new(&node.op, 1).dtype("stash_type").ok()?;
    statistics.is_none_or(|dtype| dtype == DType::F32).then_some(())?;
    let axis = axis_index(node.int_or("axis", -1), node.rank(0)?).ok()?;
    let (normalizer, copier) = (Normalizer::new(node, true)?, Copier::new(node.result));
    Some(Lowered::new(vec![normalizer.source.clone(), copier.source.clone()], move |call, stream| {
        let (shape, given) = (&call.tensor(0)?.shape, [1, 2].map(|index| call.optional(index)));
        let (count, len) = (shape[..axis].iter().product(), shape[axis..].iter().product());
        let varies = |tensor: &&DeviceTensor| tensor.shape.iter().rev().skip(shape.len() - axis).any(|&size| size != 1);
        let (stretched, period) = match given.iter().flatten().any(varies) {
            true => (shape.clone(), count),
            false => ([&vec![1; axis], &shape[axis..]].concat(), 1),
        };
        let [scale, bias] = given.map(|tensor| tensor.map(|it| copier.expanded(stream, it, stretched.clone())));
        let (scale, bias) = (scale.transpose()?, bias.transpose()?);
        normalizer.launch(stream, call, [scale.as_ref(), bias.as_ref()], Rows { count, len, period, span: 1 });
        Ok(())
    }))
}

/// `GroupNormalization` and `InstanceNormalization`.
pub fn group(node: &Node<'_>) -> Option<Lowered> {
    let (normalizer, groups) = (Normalizer::new(node, false)?, node.op.int("num_groups"));
    Some(Lowered::new(vec![normalizer.source.clone()], move |call, stream| {
        let (x, scale) = (call.tensor(0)?, call.tensor(1)?);
        let (period, sample) = (groups.map_or(x.shape[1], |groups| groups as usize), x.len() / x.shape[0]);
        let rows = Rows { count: x.shape[0] * period, len: sample / period, period, span: sample / scale.len() };
        normalizer.launch(stream, call, [Some(scale), call.optional(2)], rows);
        Ok(())
    }))
}
