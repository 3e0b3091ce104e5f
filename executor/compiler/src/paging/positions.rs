//! Finds the values that are tokens' positions, and the rows of tables that those select.

use millrace_ir::{DType, Node, Op, Result, Tensor, ValueId, heap};
use millrace_ops::axis_index;
use millrace_ops::number::converted;

use super::builder::Derivation;
use super::probes::{Layout, Span};
use super::refuse;
use super::translate::{Kind, Rows, Translator};

impl Translator<'_, '_> {
    /// For a node that follows from the lengths. Its results need no kind until something that has tokens reads them.
    pub fn of_positions(&mut self, index: usize, node: &Node) -> Vec<Option<Kind>> {
        // Probes see only some positions, so what was computed from one by a table or a test is never taken for one.
        let is_table = |id| self.graph.value(id).constant.is_some();
        let reads_table =
            (node.op.name.starts_with("Gather") || node.op.is("Slice")) && node.input(0).is_some_and(is_table);
        let is_opaque = |id| self.rows(id).is_some_and(|rows| self.offset(rows.value).is_none());
        if !reads_table && !node.operands().any(is_opaque) {
            let found: Vec<_> = node.outputs.iter().map(|&output| self.as_positions(output)).collect();
            if found.iter().any(Option::is_some) {
                return found;
            }
        }
        self.tokenwise(index, node).unwrap_or_default().into_iter().map(Some).collect()
    }

    fn offset(&self, value: ValueId) -> Option<i64> {
        if let Some(Derivation::Position(offset)) = self.builder.derivations.get(&value) { Some(*offset) } else { None }
    }

    /// If in every probe a value is its tokens' positions, plus one number.
    fn as_positions(&mut self, value: ValueId) -> Option<Kind> {
        let dtype = self.dtype(value);
        let layout = self.probes.layout(value).filter(|layout| layout.elements() == 1 && dtype.is_number())?;
        let mut offset = None;
        for probe in self.probes.all() {
            let tensor = self.probes.tensor(probe, value).ok()?;
            let positions = self.probes.lengths(probe).positions(layout.span);
            for (&number, position) in converted::<f64>(tensor.view()).iter().zip(positions) {
                let difference = number - position as f64;
                (*offset.get_or_insert(difference) == difference).then_some(())?;
            }
        }
        let offset = offset.filter(|offset| f64::from(*offset as i32) == *offset)? as i64;
        let mut value = self.builder.positions;
        if offset != 0 {
            let addend = self.builder.tensor(Tensor::scalar(offset));
            value = self.builder.add(Op::new("Add"), [value, addend], Vec::new());
        }
        let value = self.builder.cast(value, DType::I64, dtype);
        self.builder.derivations.insert(value, Derivation::Position(offset));
        Some(Kind::Rows(Rows { value, layout }))
    }

    /// For a `Gather` or `Slice` that takes rows of a table, or some of a value's tokens. `None` for any other node.
    pub fn selection(&mut self, index: usize, node: &Node) -> Result<Option<Kind>> {
        let (Some(data), Some(axis)) = (node.input(0), self.selected_axis(node)) else { return Ok(None) };
        let (result, is_table) = (node.outputs[0], self.graph.value(data).constant.is_some());
        if is_table && let Some(indices) = node.input(1).filter(|_| node.op.is("Gather")).and_then(|it| self.rows(it)) {
            let Rows { value: indices, layout } = indices.clone();
            let value = self.look_up(data, axis, indices)?;
            return self.rows_for(result, value, layout.span).map(Some);
        }
        let rows = self.rows(data).filter(|rows| rows.layout.axis == Some(axis)).cloned();
        if rows.is_none() && !is_table {
            return Ok(None);
        }
        let layout = self.check_selects_tokens(index, node, axis, rows.as_ref().map(|rows| &rows.layout))?;
        let value = rows.map_or_else(|| self.look_up(data, axis, self.builder.positions), |rows| Ok(rows.value))?;
        Ok(Some(Kind::Rows(Rows { value, layout })))
    }

    fn selected_axis(&mut self, node: &Node) -> Option<usize> {
        let axis = match node.op.standard_name() {
            "Gather" => node.op.int("axis").unwrap_or(0),
            "Slice" if self.probes.shape(0, node.input(1)?) == [1] => match node.input(3) {
                Some(axes) => *converted::<i64>(self.probes.fixed(axes)?.view()).first()?,
                None => 0,
            },
            _ => return None,
        };
        axis_index(axis, self.probes.shape(0, node.input(0)?).len()).ok()
    }

    fn look_up(&mut self, table: ValueId, axis: usize, indices: ValueId) -> Result<ValueId> {
        let shape = self.probes.shape(0, table).to_vec();
        if shape[..axis].iter().any(|&size| size != 1) {
            return refuse("it looks its tokens up in several tables at once");
        }
        let mut table = self.fixed(table)?;
        if axis > 0 {
            table = self.builder.reshaped_constant(table, &shape[axis..]);
        }
        if let Some(offset) = self.offset(indices) {
            let positions = usize::try_from(shape[axis] as i64 - offset).unwrap_or(0);
            self.builder.context = self.builder.context.min(positions);
        }
        // A batch axis of 1 spares the layers that follow a change of shape.
        let count = self.builder.shape(indices).iter().product();
        let indices = self.builder.reshaped(indices, &[count])?;
        Ok(self.builder.add(Op::new("Gather"), [table, indices], [&[count], &shape[axis + 1..]].concat()))
    }

    /// Runs the node on the positions of its operand's rows, which must give those of the result's tokens. A table has
    /// no layout, and a row for every position.
    fn check_selects_tokens(
        &mut self,
        index: usize,
        node: &Node,
        axis: usize,
        from: Option<&Layout>,
    ) -> Result<Layout> {
        let refused = || refuse("it mixes tokens: it selects others than the new ones or the last");
        let (Some(data), Some(layout)) = (node.input(0), self.probes.layout(node.outputs[0])) else { return refused() };
        if layout.elements() == 0 || from.is_some_and(|from| from.shape[axis] != 1) {
            return refused();
        }
        for probe in self.probes.all() {
            let (lengths, size) = (self.probes.lengths(probe), self.probes.shape(probe, data)[axis]);
            let mut shape = vec![1; self.probes.shape(probe, data).len()];
            shape[axis] = size;
            let first = lengths.positions(from.map_or(Span::All, |from| from.span)).start as i64;
            heap::reserve_for::<i64>(size);
            let positions = Tensor::from_vec(shape, (first..first + size as i64).collect());
            let taken = self.probes.applied_to(probe, index, &positions)?;
            if !taken.data::<i64>().iter().map(|&position| position as usize).eq(lengths.positions(layout.span)) {
                return refused();
            }
        }
        Ok(layout)
    }
}
