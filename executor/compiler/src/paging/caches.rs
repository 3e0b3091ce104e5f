//! Shows that each present tensor is its past one and then the new tokens, and that nothing else reads the past.

use millrace_ir::{Node, Result, ValueId};
use millrace_ops::axis_index;
use millrace_ops::number::converted;

use super::probes::{Calls, Span};
use super::refuse;
use super::translate::{Kind, Rows, Translator};

impl Translator<'_, '_> {
    /// For a node that reads a past tensor.
    pub fn extend_cache(&mut self, node: &Node) -> Result<Kind> {
        let kinds: Vec<_> = node.operands().map(|operand| self.kind(operand).cloned()).collect();
        let result = node.outputs[0];
        let joins = |new: &Rows| {
            let axis = axis_index(node.op.int("axis").unwrap_or(0), new.layout.shape.len()).ok();
            new.layout.span == Span::New && axis.is_some() && new.layout.axis.or(axis) == axis
        };
        match (node.op.standard_name(), &kinds[..]) {
            ("Cast", &[Some(Kind::Past(past))]) if self.dtype(result).is_float() => Ok(Kind::Past(past)),
            ("Concat", [Some(Kind::Past(past)), Some(Kind::Rows(new))]) if joins(new) => self.join(*past, new, result),
            ("Concat", [Some(Kind::Past(past)), Some(Kind::Rows(new)), None])
                if joins(new) && node.op.int("axis") == Some(2) =>
            {
                Ok(Kind::Padded(*past, new.clone()))
            }
            ("GatherND", [Some(Kind::Padded(past, new)), _]) if node.op.int("batch_dims") == Some(2) => {
                node.operands().skip(1).try_for_each(|indices| self.check_appends(indices))?;
                self.join(*past, new, result)
            }
            _ => refuse("it reads a past tensor, and does not put the new tokens after it"),
        }
    }

    fn check_appends(&mut self, indices: ValueId) -> Result<()> {
        for probe in self.probes.all().filter(|_| !self.appending.contains(&indices)) {
            let (tensor, total) = (self.probes.tensor(probe, indices)?, self.probes.lengths(probe).total());
            let counts = |rows: &[i64]| rows.iter().copied().eq(0..total as i64);
            if !tensor.shape().ends_with(&[total, 1]) || !converted::<i64>(tensor.view()).chunks(total).all(counts) {
                return refuse("it does not put the new tokens right after the past ones");
            }
        }
        self.appending.insert(indices);
        Ok(())
    }

    fn join(&mut self, past: usize, new: &Rows, result: ValueId) -> Result<Kind> {
        let layout = self.layout(result, self.span_of_keys())?;
        if layout.shape != new.layout.shape || self.joined.insert(past, result).is_some() {
            return refuse("it is not the only node to put one row for each new token after this past tensor");
        }
        Ok(Kind::Rows(Rows { value: new.value, layout }))
    }

    /// What a present output keeps of each token, in the step's graph.
    pub fn present(&self, past: usize, output: ValueId) -> Result<ValueId> {
        let is_joined = |value: &ValueId| self.probes.calls == Calls::First || self.joined.get(&past) == Some(value);
        let uncast = |&value: &ValueId| {
            self.probes.maker(value).filter(|node| node.op.is("Cast") && self.dtype(value).is_float())?.input(0)
        };
        let kept = std::iter::successors(Some(output), uncast).find(is_joined).and_then(|_| self.rows(output));
        kept.map(|rows| rows.value).map_or_else(
            || {
                let name = &self.graph.value(self.graph.inputs[past + 1]).name;
                refuse(format!("the present tensor for '{name}' is not all of that and then the new tokens"))
            },
            Ok,
        )
    }
}
