//! `NonMaxSuppression`.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Result, Shape, Tensor, ensure};

use crate::number::Number;
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::shape::{check_shape, ranked};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// The least and greatest coordinate along each axis.
#[derive(Clone, Copy)]
struct Bounds([(f32, f32); 2]);

impl Bounds {
    fn area(self) -> f32 {
        self.0.iter().map(|(low, high)| (high - low).max(0.0)).product()
    }

    /// Intersection over union. It is NaN, and so above no threshold, for two empty boxes.
    fn overlap(self, other: Self) -> f32 {
        let along = |axis: usize| (self.0[axis].0.max(other.0[axis].0), self.0[axis].1.min(other.0[axis].1));
        let shared = Self([along(0), along(1)]).area();
        shared / (self.area() + other.area() - shared)
    }
}

pub(super) struct NonMaxSuppression {
    /// Whether a box is a centre and two sizes, not two opposite corners.
    centred: bool,
}

impl NonMaxSuppression {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let form = attributes.int_or("center_point_box", 0)?;
        ensure!(matches!(form, 0 | 1), "attribute 'center_point_box' is {form}, but must be 0 or 1");
        Ok(Box::new(Self { centred: form == 1 }))
    }

    fn bounds(&self, [a, b, c, d]: [f32; 4]) -> Bounds {
        Bounds([(a, c), (b, d)].map(|(first, second)| match self.centred {
            true => (first - second / 2.0, first + second / 2.0),
            false => (first.min(second), first.max(second)),
        }))
    }
}

/// An empty tensor counts as left out.
fn setting<T: Number>(operands: &Inputs<'_>, index: usize) -> Result<Option<T>> {
    operands.optional(index).filter(|it| !it.is_empty()).map(|_| operands.scalar(index)).transpose()
}

impl Operator for NonMaxSuppression {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(1, operands.exactly(0, DType::F32)?)?;
        operands.optional_exactly(2, DType::I64)?;
        (3..5).try_for_each(|index| operands.optional_exactly(index, DType::F32))?;
        Ok(vec![DType::I64])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let [batch, _, boxes] = ranked(operands, 1)?;
        check_shape(operands, 0, &[batch, boxes, 4.into()])?;
        Ok(vec![vec![Dim::Unknown, 3.into()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (boxes, scores) = (operands.get(0)?.data::<f32>().as_chunks().0, operands.get(1)?);
        let (classes, count) = (scores.shape[1], scores.shape[2]);
        let most = setting::<i64>(operands, 2)?.unwrap_or(0).max(0) as usize;
        let (most_overlap, least_score) = (setting::<f32>(operands, 3)?.unwrap_or(0.0), setting::<f32>(operands, 4)?);
        ensure!((0.0..=1.0).contains(&most_overlap), "iou_threshold is {most_overlap}, but must be from 0 to 1");
        let (mut selected, mut pace) = (Vec::new(), Pace::new(operands));
        for (row, scores) in scores.data::<f32>().chunks_exact(count.max(1)).enumerate() {
            let passes = |&index: &usize| least_score.is_none_or(|least| scores[index] > least);
            let mut candidates: Vec<_> = (0..count).filter(passes).collect_reserved();
            // Adding zero makes the two zeros one. Ties go to the earlier box.
            candidates.sort_unstable_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b)));
            pace.spend(count)?;
            let mut kept = Vec::new();
            for index in candidates {
                if kept.len() == most {
                    break;
                }
                pace.spend(8 * kept.len())?;
                let bounds = self.bounds(boxes[row / classes * count + index]);
                if !kept.iter().any(|&other| bounds.overlap(other) > most_overlap) {
                    heap::push(&mut kept, bounds);
                    [row / classes, row % classes, index]
                        .into_iter()
                        .for_each(|it| heap::push(&mut selected, it as i64));
                }
            }
            results[0].check_size(DType::I64, &[selected.len()])?;
        }
        results[0].set(Tensor::from_vec(vec![selected.len() / 3, 3], selected))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::*;

    #[test]
    fn the_best_of_overlapping_boxes_is_kept() {
        // As corners, the first two overlap by a half. As centres and sizes, the second is empty.
        let boxes = || floats(&[1, 3, 4], &[0., 0., 2., 2., 2., 1., 0., 0., 5., 5., 6., 6.]);
        let select = |form: i64, most: i64, overlap: f32, least: &[f32]| {
            let scores = floats(&[1, 2, 3], &[0.5, 0.9, 0.1, 0.3, 0.3, 0.3]);
            let operands = [boxes(), scores, list(&[most]), Tensor::scalar(overlap), Tensor::vector(least.to_vec())];
            case(Op::new("NonMaxSuppression").with("center_point_box", form), operands)
        };
        let rows = |rows: &[[i64; 3]]| [ints(&[rows.len(), 3], rows.as_flattened())];
        check([
            select(0, 9, 0.4, &[]).gives(rows(&[[0, 0, 1], [0, 0, 2], [0, 1, 0], [0, 1, 2]])),
            select(0, 9, 0.5, &[0.3]).gives(rows(&[[0, 0, 1], [0, 0, 0]])),
            select(1, 9, 0., &[0.3]).gives(rows(&[[0, 0, 1], [0, 0, 0]])),
            select(0, 1, 1., &[]).gives(rows(&[[0, 0, 1], [0, 1, 0]])),
            select(0, -1, 1., &[]).gives(rows(&[])),
            select(0, 1, 2., &[]).fails("from 0 to 1"),
            case(Op::new("NonMaxSuppression"), [boxes(), counting(&[1, 1, 2])]).fails("must have [1, 2, 4]"),
        ]);
    }
}
