//! Lays weights in groups out in panels, and quantises them on the way there if they are still floats.

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use millrace_ir::{Op, Threshold, Value, View, heap};
use millrace_ops::fused::{Groups, QuantizeWeights, SPAN};
use millrace_runtime::Packing;

use super::method::Method;
use super::{Line, WIDTH};
use crate::Cpu;
use crate::memory::with_scratch;
use crate::simd::vectorized;

/// How much of the matrix is read before its pages may be dropped.
const STRIP_BYTES: Threshold = Threshold::new(heap::MAPPED_BYTES, 300);
/// The multiply-adds that take as long as quantising one weight.
const WORK: usize = 64;

/// A matrix in panels of [`WIDTH`] columns, each a [`Line`] for each word of a column.
#[derive(Clone)]
pub struct Weights {
    pub cpu: Cpu,
    pub method: Method,
    pub groups: Groups,
    pub columns: usize,
}

impl Weights {
    /// `None` unless the matrix is a constant that is not empty.
    pub fn new(cpu: &Cpu, groups: Groups, matrix: &Value) -> Option<Self> {
        let [columns @ (1..), _] = matrix.constant.and(matrix.fact.sizes())?[..] else { return None };
        Some(Self { cpu: cpu.clone(), method: Method::of(cpu.isa), groups, columns })
    }

    /// For a kernel that has the matrix as this operand.
    pub fn packing(&self, operand: usize) -> Arc<dyn Packing> {
        Arc::new(Packer { weights: self.clone(), operand, recipe: None })
    }

    pub fn panels(&self) -> usize {
        self.columns.div_ceil(WIDTH)
    }

    #[inline(always)]
    pub fn panel<'a>(&self, packed: &'a [Line], index: usize) -> &'a [Line] {
        &packed[index * self.groups.row_words()..][..self.groups.row_words()]
    }
}

#[derive(Clone)]
struct Packer {
    weights: Weights,
    operand: usize,
    /// `None` if the matrix comes quantised.
    recipe: Option<QuantizeWeights>,
}

impl Packer {
    fn pack_panel(&self, matrix: View<'_>, index: usize, panel: &mut [Line]) {
        let Weights { cpu, method, groups, columns } = &self.weights;
        with_scratch(groups.spans() * SPAN + panel.len(), |scratch| {
            let (floats, words) = scratch.split_at_mut(groups.spans() * SPAN);
            let words: &mut [u32] = cast_slice_mut(words);
            for (lane, column) in (index * WIDTH..*columns).take(WIDTH).enumerate() {
                match self.recipe {
                    Some(recipe) => vectorized!(cpu.isa, _simd => recipe.encode(matrix, column, floats, words)),
                    None => {
                        let bytes = &matrix.bytes()[column * size_of_val(words)..][..size_of_val(words)];
                        cast_slice_mut(words).copy_from_slice(bytes);
                    }
                }
                method.reorder(*groups, words);
                panel.iter_mut().zip(&*words).for_each(|(line, &word)| line[lane] = word);
            }
        });
    }
}

impl Packing for Packer {
    fn operand(&self) -> usize {
        self.operand
    }

    fn layout(&self) -> String {
        format!("{} words in panels of {WIDTH}", if self.weights.method.parts_groups() { "parted" } else { "mixed" })
    }

    fn size_bytes(&self) -> usize {
        self.weights.panels() * self.weights.groups.row_words() * size_of::<Line>()
    }

    fn reads_in_place(&self) -> bool {
        true
    }

    fn absorb(&self, op: &Op) -> Option<Arc<dyn Packing>> {
        Some(Arc::new(Self { recipe: Some(QuantizeWeights::of(op)?), ..self.clone() }))
    }

    fn pack(&self, matrix: View<'_>, into: &mut [u8]) {
        let Weights { cpu, groups, columns, .. } = &self.weights;
        let (lines, panel_bytes) = (groups.row_words(), WIDTH * (matrix.bytes().len() / columns));
        let strip_panels = (STRIP_BYTES.get() / panel_bytes).max(cpu.threads());
        // Each thread widens one column at a time.
        heap::reserve_for::<f32>(cpu.threads().min(self.weights.panels()) * (groups.spans() * SPAN + lines));
        for (strip, into) in cast_slice_mut::<_, Line>(into).chunks_mut(strip_panels * lines).enumerate() {
            let count = into.len() / lines;
            cpu.pool.split(into, lines, WORK * count * WIDTH * groups.depth, &|first, panels| {
                for (index, panel) in (strip * strip_panels + first..).zip(panels.chunks_exact_mut(lines)) {
                    self.pack_panel(matrix, index, panel);
                }
            });
            heap::has_read_mapped(count * panel_bytes);
        }
    }
}
