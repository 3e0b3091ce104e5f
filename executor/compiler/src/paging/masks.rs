//! Shows by probing that attention's masks are causal, and finds their window.

use std::ops::Range;

use millrace_ir::{Op, Result, Tensor, ValueId, heap};
use millrace_ops::broadcast::broadcast_strides;
use millrace_ops::fused::Attention;
use millrace_ops::number::converted;

use super::probes::Span;
use super::refuse;
use super::translate::Translator;

/// A score that is lowered to this, or by this, counts as hidden. It is the least that exporters use.
pub const HIDDEN: f64 = -1e4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Mask {
    Added(ValueId),
    /// Scores stay where the flags are this, and are hidden elsewhere.
    Flags(ValueId, bool),
    /// The window of a fused step, with its offsets and lengths.
    Window(Op, [Option<ValueId>; 2]),
}

/// A key is hidden if any of them hides it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Masks(pub Vec<Mask>);

impl Translator<'_, '_> {
    /// How many keys before its own each token sees, if the masks hide nothing else and all that is later.
    pub fn reach(&mut self, masks: Masks) -> Result<Option<usize>> {
        if let Some(&reach) = self.reaches.get(&masks) {
            return Ok(reach);
        }
        // A prompt that can be probed is shorter than most windows, so there the later tokens' is only checked.
        let mut reach = self.known.and_then(|known| known.layers.get(self.layers.len())).map(|layer| layer.reach);
        for probe in self.probes.all().rev() {
            let lengths = self.probes.lengths(probe);
            for (seen, position) in self.seen_keys(probe, &masks)?.into_iter().zip(lengths.positions(Span::New)).rev() {
                let found = (seen.start > 0).then(|| position.saturating_sub(seen.start));
                let first = reach.get_or_insert(found).map_or(0, |reach| position.saturating_sub(reach));
                if seen != (first..position + 1) {
                    return refuse(format!(
                        "its mask is not causal with one window: of {} tokens, the one at {position} sees {seen:?}",
                        lengths.total()
                    ));
                }
            }
        }
        self.reaches.insert(masks, reach.flatten());
        Ok(reach.flatten())
    }

    /// For each new token of a probe, the keys that every head of it sees. They must be neighbours.
    fn seen_keys(&mut self, probe: usize, masks: &Masks) -> Result<Vec<Range<usize>>> {
        let lengths = self.probes.lengths(probe);
        let (queries, keys) = (lengths.new, lengths.total());
        let mut visible = heap::filled(true, queries * keys);
        for mask in &masks.0 {
            match mask {
                Mask::Added(addend) => {
                    let shows = |addend: f64| (addend == 0.0 || addend <= HIDDEN).then_some(addend == 0.0);
                    hide(&mut visible, keys, &self.mask(probe, *addend)?, shows)?;
                }
                Mask::Flags(flags, kept) => {
                    hide(&mut visible, keys, &self.mask(probe, *flags)?, |flag| Some((flag != 0.0) == *kept))?;
                }
                Mask::Window(op, bounds) => {
                    let [offsets, ends] = bounds.map(|bound| bound.map(|id| self.mask(probe, id)).transpose());
                    let (offsets, ends, mut operands) = (offsets?, ends?, [None; Attention::LENGTHS + 1]);
                    operands[Attention::OFFSETS] = offsets.as_ref().map(Tensor::view);
                    operands[Attention::LENGTHS] = ends.as_ref().map(Tensor::view);
                    let visibility = Attention::of(op).unwrap_or_default().visibility(&operands, 0, keys);
                    for (query, row) in visible.chunks_mut(keys).enumerate() {
                        let seen = visibility.keys(query);
                        row[..seen.start].fill(false);
                        row[seen.end..].fill(false);
                    }
                }
            }
        }
        let neighbours = |row: &[bool]| {
            let seen = row.iter().position(|&it| it)?..row.iter().rposition(|&it| it)? + 1;
            (!row[seen.clone()].contains(&false)).then_some(seen)
        };
        let seen = visible.chunks(keys).map(neighbours).collect::<Option<_>>();
        seen.map_or_else(|| refuse("its mask is not causal with one window: it leaves gaps among the keys"), Ok)
    }

    fn mask(&mut self, probe: usize, value: ValueId) -> Result<Tensor> {
        self.probes.tensor(probe, value).map_err(|error| error.within("its mask"))
    }
}

/// Applies a mask to a matrix of flags. `shows` says what an element does, unless that is neither to show nor to hide.
fn hide(visible: &mut [bool], keys: usize, mask: &Tensor, shows: impl Fn(f64) -> Option<bool>) -> Result<()> {
    let (elements, rank) = (converted::<f64>(mask.view()), mask.shape().len().max(2));
    let len = mask.shape().iter().rev().take(2).product::<usize>().max(1);
    let strides = broadcast_strides(mask.shape(), rank);
    let mut matrices =
        elements.chunks(len).map(|matrix| matrix.iter().map(|&it| shows(it)).collect::<Option<Vec<_>>>());
    let Some(Some(first)) = matrices.next() else {
        return refuse("it adds a bias to its scores, as ALiBi does, and not only a mask");
    };
    if !matrices.all(|other| other.as_ref() == Some(&first)) {
        return refuse("its heads have different masks or biases");
    }
    for (query, row) in visible.chunks_mut(keys).enumerate() {
        let at = |key: usize| query * strides[rank - 2] as usize + key * strides[rank - 1] as usize;
        row.iter_mut().enumerate().for_each(|(key, flag)| *flag &= first[at(key)]);
    }
    Ok(())
}
