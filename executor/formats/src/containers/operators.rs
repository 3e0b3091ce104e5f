//! The operators that make and read sequences and optionals.

use std::ops::RangeInclusive;

use millrace_ir::{DType, Node, Op, Result, Tensor, ValueId, bail, ensure};
use millrace_ops::Attributes;
use millrace_ops::number::converted;

use super::{Held, Kind, Lowering, Source};

/// The longest sequence whose elements are followed one by one.
const MAX_ITEMS: usize = 256;

type Lower = fn(&mut Lowering<'_, '_>, &Node) -> Result<Held>;

/// Each operator's name, number of operands and attributes.
const OPERATORS: &[(&str, RangeInclusive<usize>, &[&str], Lower)] = &[
    ("ConcatFromSequence", 1..=1, &["axis", "new_axis"], join),
    ("Optional", 0..=1, &["type"], optional),
    ("OptionalGetElement", 1..=1, &[], |lowering, node| {
        let is_sequence = node.input(0).is_some_and(|input| lowering.get(input).kind().sequence);
        lowering.required(node, 0, is_sequence)
    }),
    ("OptionalHasElement", 0..=1, &[], |lowering, node| {
        let present = node.input(0).and_then(|input| lowering.get(input).present);
        present.map_or_else(|| lowering.flag(node.input(0).is_some()), Ok).map(Held::tensor)
    }),
    ("SequenceAt", 2..=2, &[], at),
    ("SequenceConstruct", 1..=usize::MAX, &[], construct),
    ("SequenceEmpty", 0..=0, &["dtype"], |lowering, node| {
        empty(lowering, Attributes::new(&node.op, 1).dtype("dtype")?.unwrap_or(DType::F32))
    }),
    ("SequenceErase", 1..=2, &[], erase),
    ("SequenceInsert", 2..=3, &[], insert),
    ("SequenceLength", 1..=1, &[], length),
    ("SplitToSequence", 1..=2, &["axis", "keepdims"], split),
];

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    OPERATORS.iter().map(|operator| operator.0).chain(["SequenceMap"])
}

impl Lowering<'_, '_> {
    /// The node's one result, or `None` if it has nothing to do with containers.
    pub(super) fn operator(&mut self, node: &Node) -> Result<Option<Held>> {
        if let ("Identity", [Some(input)], [_]) = (node.op.standard_name(), &node.inputs[..], &node.outputs[..]) {
            return Ok(Some(self.get(*input)).filter(|held| held.parts().count() > 1));
        }
        let Some((name, operands, attributes, lower)) = OPERATORS.iter().find(|it| node.op.is(it.0)) else {
            return Ok(None);
        };
        ensure!(operands.contains(&node.inputs.len()), "{name} cannot take {} inputs", node.inputs.len());
        ensure!(node.outputs.len() == 1, "{name} gives 1 output, but has {}", node.outputs.len());
        if let Some(stray) = node.op.attributes.keys().find(|name| !attributes.contains(&name.as_str())) {
            bail!("{name} has no attribute '{stray}'");
        }
        lower(self, node).map(Some)
    }

    fn optional_tensor(&mut self, node: &Node, index: usize) -> Result<Option<ValueId>> {
        node.input(index).map(|input| self.tensor(input)).transpose()
    }

    /// A sequence's elements and a constant position among them, if both are known. `extra` is 1 if the end will do.
    fn known_place(&self, sequence: &Held, position: Option<ValueId>, extra: usize) -> Option<(Vec<ValueId>, usize)> {
        let Source::Items(items) = &sequence.source else { return None };
        let end = items.len() + extra;
        let index = match position {
            None => end as i64 - 1,
            Some(position) => {
                let literal = &self.import.literals[self.graph.value(position).constant?.index()];
                let is_index = matches!((literal.dtype(), literal.shape()), (DType::I64 | DType::I32, [] | [1]));
                let position = converted::<i64>(is_index.then(|| literal.to_tensor().ok())??.view())[0];
                if position < 0 { position + items.len() as i64 } else { position }
            }
        };
        (0..end as i64).contains(&index).then(|| (items.clone(), index as usize))
    }

    fn source(&mut self, items: Option<Vec<ValueId>>) -> Result<Source> {
        let Some(items) = items.filter(|items| items.len() <= MAX_ITEMS) else { return Ok(Source::Unknown) };
        self.import.allowance.spend_bytes(size_of_val(&items[..]))?;
        Ok(Source::Items(items))
    }
}

/// The operator that takes this one's operands in their lowered form.
fn lowered(node: &Node, name: &str) -> Op {
    Op { attributes: node.op.attributes.clone(), ..Op::fused(name) }
}

fn empty(lowering: &mut Lowering<'_, '_>, dtype: DType) -> Result<Held> {
    let (chunks, like) = (lowering.empty(DType::Text)?, Some(lowering.empty(dtype)?));
    Ok(Held { like, source: Source::Items(Vec::new()), ..Held::tensor(chunks) })
}

fn construct(lowering: &mut Lowering<'_, '_>, node: &Node) -> Result<Held> {
    let items = (0..node.inputs.len()).map(|index| Ok(lowering.required(node, index, false)?.value));
    let items = items.collect::<Result<Vec<_>>>()?;
    let chunks = lowering.emit(Op::fused("SequenceConstruct"), items.iter().copied().map(Some).collect())?;
    let like = Some(lowering.empty_like(items[0])?);
    Ok(Held { like, source: lowering.source(Some(items))?, ..Held::tensor(chunks) })
}

fn split(lowering: &mut Lowering<'_, '_>, node: &Node) -> Result<Held> {
    let (data, sizes) = (lowering.required(node, 0, false)?.value, lowering.optional_tensor(node, 1)?);
    let chunks = lowering.emit(lowered(node, "SplitToSequence"), vec![Some(data), sizes])?;
    let source = Source::Split(lowered(node, "SplitPart"), data, sizes);
    Ok(Held { like: Some(lowering.empty_like(data)?), source, ..Held::tensor(chunks) })
}

fn insert(lowering: &mut Lowering<'_, '_>, node: &Node) -> Result<Held> {
    let (sequence, item) = (lowering.required(node, 0, true)?, lowering.required(node, 1, false)?.value);
    let position = lowering.optional_tensor(node, 2)?;
    let items = lowering.known_place(&sequence, position, 1).map(|(mut items, index)| {
        items.insert(index, item);
        items
    });
    let value =
        lowering.emit(Op::fused("SequenceInsert"), vec![Some(sequence.value), sequence.like, Some(item), position])?;
    Ok(Held { value, source: lowering.source(items)?, ..sequence })
}

fn erase(lowering: &mut Lowering<'_, '_>, node: &Node) -> Result<Held> {
    let (sequence, position) = (lowering.required(node, 0, true)?, lowering.optional_tensor(node, 1)?);
    let items = lowering.known_place(&sequence, position, 0).map(|(mut items, index)| {
        items.remove(index);
        items
    });
    let value = lowering.emit(Op::fused("SequenceErase"), vec![Some(sequence.value), position])?;
    Ok(Held { value, source: lowering.source(items)?, ..sequence })
}

fn at(lowering: &mut Lowering<'_, '_>, node: &Node) -> Result<Held> {
    let (sequence, position) = (lowering.required(node, 0, true)?, Some(lowering.required(node, 1, false)?.value));
    Ok(Held::tensor(match (lowering.known_place(&sequence, position, 0), sequence.source) {
        (Some((items, index)), _) => items[index],
        (_, Source::Split(part, data, sizes)) => lowering.emit(part, vec![Some(data), sizes, position])?,
        _ => lowering.emit(Op::fused("SequenceAt"), vec![Some(sequence.value), sequence.like, position])?,
    }))
}

fn length(lowering: &mut Lowering<'_, '_>, node: &Node) -> Result<Held> {
    let sequence = lowering.required(node, 0, true)?;
    Ok(Held::tensor(match sequence.source {
        Source::Items(items) => lowering.constant(Tensor::scalar(items.len() as i64))?,
        _ => lowering.emit(Op::fused("SequenceLength"), vec![Some(sequence.value)])?,
    }))
}

fn join(lowering: &mut Lowering<'_, '_>, node: &Node) -> Result<Held> {
    let (sequence, mut attributes) = (lowering.required(node, 0, true)?, Attributes::new(&node.op, 1));
    let (axis, new_axis) = (attributes.required("axis", Attributes::int)?, attributes.flag("new_axis", false)?);
    let (op, inputs) = match sequence.source {
        Source::Items(mut items) if !items.is_empty() => {
            if new_axis {
                let axes = lowering.constant(Tensor::vector(vec![axis]))?;
                for item in &mut items {
                    *item = lowering.emit(Op::new("Unsqueeze"), vec![Some(*item), Some(axes)])?;
                }
            }
            (Op::new("Concat").with("axis", axis), items.into_iter().map(Some).collect())
        }
        _ => (lowered(node, "ConcatFromSequence"), vec![Some(sequence.value), sequence.like]),
    };
    lowering.emit(op, inputs).map(Held::tensor)
}

fn optional(lowering: &mut Lowering<'_, '_>, node: &Node) -> Result<Held> {
    if let Some(held) = node.input(0).map(|input| lowering.get(input)) {
        let kind = Kind { optional: true, ..held.kind() };
        return lowering.coerce(held, kind);
    }
    let spelling = Attributes::new(&node.op, 1).required("type", Attributes::text)?;
    let item = spelling.strip_prefix("sequence(").and_then(|rest| rest.strip_suffix(')'));
    let Some(dtype) = DType::from_name(item.unwrap_or(spelling)) else {
        bail!("attribute 'type' is '{spelling}', but must be a type such as FP32 or sequence(FP32)");
    };
    let stand_in = if item.is_some() { empty(lowering, dtype)? } else { Held::tensor(lowering.empty(dtype)?) };
    Ok(Held { present: Some(lowering.flag(false)?), ..stand_in })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::testing::{check_refusals, import, op, plain, program, show};

    #[test]
    fn known_elements_are_read_where_they_were_made() {
        let zero = || op("i = Constant()", json!({"value_int": 0}));
        let table = [
            (
                vec![plain("s = SequenceConstruct(a,b)"), plain("t = SequenceAt(s,i)"), plain("y = Neg(t)")],
                "y = Neg(a)",
            ),
            (vec![plain("s = SplitToSequence(x)"), plain("y = SequenceAt(s,i)")], "y = SplitPart(x, _, INT64 [] [0])"),
            (
                vec![
                    plain("r = SequenceConstruct(a,b)"),
                    plain("s = SequenceInsert(r,x,i)"),
                    plain("t = SequenceErase(s)"),
                    op("y = ConcatFromSequence(t)", json!({"axis": 1})),
                ],
                "y = Concat<axis=1>(x, a)",
            ),
        ];
        for (nodes, last) in table {
            let shown = show(&import(program(21, nodes.into_iter().chain([zero()]))).unwrap());
            assert!(shown.ends_with(last), "{shown}");
        }
    }

    #[test]
    fn kinds_are_checked_at_import() {
        let after_sequence = |node| program(21, [plain("s = SequenceEmpty()"), node]);
        let giving = |name| json!({"ops": [], "outputs": [name]});
        check_refusals([
            (after_sequence(plain("y = Neg(s)")), "node 'y' (Neg): input 's': it is a sequence, but must be a tensor"),
            (after_sequence(plain("y = SequenceLength(x)")), "input 'x': it is a tensor, but must be a sequence"),
            (after_sequence(plain("y = Identity(s)")), "output 'y': it is a sequence"),
            (after_sequence(plain("y = SequenceAt(s)")), "cannot take 1 inputs"),
            (after_sequence(op("y = SequenceLength(s)", json!({"axis": 0}))), "has no attribute 'axis'"),
            (after_sequence(op("y = Optional()", json!({"type": "map"}))), "such as FP32 or sequence(FP32)"),
            (
                after_sequence(op("y = If(x)", json!({"then_branch": giving("s"), "else_branch": giving("a")}))),
                "else_branch: output 'a': it is a tensor, but must be a sequence",
            ),
        ]);
    }
}
