//! Rotary position embedding.

use millrace_ir::{DType, Result, bail, ensure};

use super::{part_heads, read_heads};
use crate::composite::{Wire, composite};
use crate::fused::RotaryEmbedding;
use crate::pointwise::Built;
use crate::{Attributes, Inferred, Types};

/// The cosines and sines of the angle of each pair, as `[batch, length, pairs]`.
#[derive(Clone, Copy)]
pub(crate) struct Rotation<'t> {
    pub tables: [Wire<'t>; 2],
    /// Whether a pair is two neighbours, and not one element from each half.
    pub interleaved: bool,
}

impl<'t> Rotation<'t> {
    /// Takes the rows at these positions from tables that have one for each position.
    pub fn at(self, positions: Wire<'t>) -> Inferred<Self> {
        positions.axes::<2>("position_ids")?;
        let [cos, sin] = self.tables.map(|table| {
            table.axes::<2>("a cache of angles")?;
            table.gathered(0, positions)
        });
        Ok(Self { tables: [cos?, sin?], ..self })
    }

    /// Rotates the first elements of each head of an operand with 4 axes, whose heads are on axis 1 or 2.
    pub fn apply(self, x: Wire<'t>, heads_axis: usize) -> Inferred<Wire<'t>> {
        let [cos, sin] = self.tables.map(|table| table.cast(x.dtype()));
        let step = RotaryEmbedding { heads_first: heads_axis == 1, interleaved: self.interleaved };
        x.trace.apply(step.op(), [x, cos?, sin?])
    }
}

/// The attributes that both domains' `RotaryEmbedding` have.
#[derive(Clone, Copy)]
pub(crate) struct Rotary {
    pub heads: Option<usize>,
    /// How many elements of a head are rotated, if not all.
    pub depth: Option<usize>,
    pub interleaved: bool,
}

impl Rotary {
    pub fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let depth = attributes.int_or("rotary_embedding_dim", 0)?;
        ensure!(depth >= 0 && depth % 2 == 0, "attribute 'rotary_embedding_dim' is {depth}, but must be even");
        Ok(Self {
            heads: read_heads(attributes, "num_heads")?,
            depth: (depth > 0).then_some(depth as usize),
            interleaved: attributes.flag("interleaved", false)?,
        })
    }

    pub fn rotate<'t>(self, x: Wire<'t>, rotation: Rotation<'t>) -> Inferred<Wire<'t>> {
        let (parted, heads_axis) = match (x.rank(), self.heads) {
            (3, Some(heads)) => (part_heads(x, heads, "the input")?, 2),
            (3, None) => bail!("an input with 3 axes needs attribute 'num_heads'"),
            _ => (x, 1),
        };
        let (depth, pairs) = (self.depth.map_or_else(|| parted.width(), Ok)?, rotation.tables[0].width()?);
        ensure!(
            depth == 2 * pairs,
            "{depth} elements of each head are to be rotated, but the caches have {pairs} angles"
        );
        rotation.apply(parted, heads_axis)?.reshaped(&x.shape())
    }
}

pub(super) fn build(attributes: &mut Attributes<'_>) -> Built {
    let rotary = Rotary::read(attributes)?;
    let types = |operands: &Types<'_>| {
        let dtype = operands.exactly(2, operands.exactly(1, operands.float(0)?)?)?;
        operands.optional_exactly(3, DType::I64).map(|()| vec![dtype])
    };
    composite(types, move |trace| {
        let rotation = Rotation { tables: [trace.operand(1)?, trace.operand(2)?], interleaved: rotary.interleaved };
        let rotation = trace.optional(3).map_or(Ok(rotation), |positions| rotation.at(positions))?;
        Ok(vec![rotary.rotate(trace.float(0)?, rotation)?])
    })
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::{case, check, counting, floats, ints};

    #[test]
    fn pairs_turn_by_the_angles_of_their_position() {
        // At position 1, the first pair turns by a quarter and the second by a half.
        let operands = |x, position| {
            let [cos, sin] = [[1.0, 1.0, 0.0, -1.0], [0.0, 0.0, 1.0, 0.0]].map(|table| floats(&[2, 2], &table));
            [x, cos, sin, ints(&[1, 1], &[position])]
        };
        let op = || Op::new("RotaryEmbedding");
        let partial = op().with("num_heads", 1).with("rotary_embedding_dim", 4);
        let head = |elements: [f32; 4]| [floats(&[1, 1, 1, 4], &elements)];
        check([
            case(op(), operands(counting(&[1, 1, 1, 4]), 1)).gives(head([-2.0, -1.0, 0.0, -3.0])),
            case(op().with("interleaved", 1), operands(counting(&[1, 1, 1, 4]), 1))
                .gives(head([-1.0, 0.0, -2.0, -3.0])),
            case(partial, operands(counting(&[1, 1, 5]), 1)).gives([floats(&[1, 1, 5], &[-2.0, -1.0, 0.0, -3.0, 4.0])]),
            case(op(), operands(counting(&[1, 1, 1, 4]), 2)).fails("out of range"),
            case(op(), operands(counting(&[1, 1, 1, 6]), 0)).fails("2 angles"),
            case(op(), operands(counting(&[1, 1, 4]), 0)).fails("num_heads"),
        ]);
    }
}
