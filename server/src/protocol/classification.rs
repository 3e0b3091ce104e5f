//! Turns an output into its highest elements, each as `VALUE:INDEX` or `VALUE:INDEX:LABEL`.

use std::cmp::Ordering;
use std::fmt::Display;

use half::{bf16, f16};
use millrace_engine::catalog::Classes;
use millrace_engine::error::{Error, Result};
use millrace_engine::inference::Answer;
use millrace_ir::{DType, Element, Tensor, Text};

/// At most what an entry takes before its label, unless it is FP64, whose whole part can have 309 digits.
const ENTRY_BYTES: usize = 2 * size_of::<Text>() + 128;
const FP64_DIGITS: usize = 309;

/// A request for an output's best classes.
pub struct Ranking {
    /// Its place among the outputs that the request names.
    pub output: usize,
    pub classes: usize,
}

pub async fn classify(answer: &mut Answer, rankings: Vec<Ranking>) -> Result<()> {
    let version = answer.version.clone();
    let labels = version.labels().await?;
    for Ranking { output, classes } in rankings {
        let (name, scores) = answer.outputs[output].clone();
        let shape = rows_of_classes(scores.shape(), version.settings.classes, version.has_batch_axis);
        let (width, scores) = (shape[shape.len() - 1], scores.reshaped(shape)?);
        let labels = labels.of(&version.settings, &name, width);
        let entries = scores.view().len() / width.max(1) * classes.min(width);
        let longest = labels.lines().map(str::len).max().unwrap_or(0);
        let text_bytes = longest + if scores.dtype() == DType::F64 { FP64_DIGITS } else { 0 };
        let bytes = entries
            .saturating_mul(ENTRY_BYTES + text_bytes)
            .saturating_add(width.min(scores.view().len().max(labels.len())) * size_of::<(usize, &str)>());
        answer.charge.grow(bytes, "the classes").await?;
        // The thread goes on if the client leaves, so it holds the charge.
        let charge = answer.charge.split(usize::MAX);
        let (ranked, charge) = tokio::task::spawn_blocking(move || (rank(&scores, classes, &labels), charge)).await?;
        answer.charge.absorb(charge);
        answer.outputs[output].1 = ranked.map_err(|error| error.within(format_args!("output {name:?}")))?;
    }
    Ok(())
}

/// The shape that has each ranking's classes on its last axis.
fn rows_of_classes(shape: &[usize], classes: Classes, has_batch_axis: bool) -> Vec<usize> {
    let batch = usize::from(has_batch_axis).min(shape.len());
    let (start, end) = match classes {
        Classes::AllAxes => (0, batch),
        // An image model's classes are followed by a height and a width of 1.
        Classes::LastAxis if shape.len() > 2 && shape.ends_with(&[1]) => {
            let end = shape.iter().rposition(|&size| size != 1).unwrap_or(0).max(batch);
            (usize::from(!has_batch_axis && end > 0 && shape[0] == 1), end)
        }
        Classes::LastAxis => (0, shape.len().saturating_sub(1)),
    };
    let width = shape[end..].iter().fold(1, |width: usize, &size| width.saturating_mul(size));
    [&shape[start..end], &[width]].concat()
}

fn rank(scores: &Tensor, classes: usize, labels: &str) -> Result<Tensor> {
    let (width, rows) = scores.shape().split_last().unwrap_or((&1, &[]));
    let labels = labels.lines().take(*width).collect();
    let top = Top { scores, width: *width, classes: classes.min(*width), labels };
    let entries = match scores.dtype() {
        DType::U8 => top.entries::<u8>(),
        DType::U16 => top.entries::<u16>(),
        DType::U32 => top.entries::<u32>(),
        DType::U64 => top.entries::<u64>(),
        DType::I8 => top.entries::<i8>(),
        DType::I16 => top.entries::<i16>(),
        DType::I32 => top.entries::<i32>(),
        DType::I64 => top.entries::<i64>(),
        DType::F16 => top.entries::<f16>(),
        DType::BF16 => top.entries::<bf16>(),
        DType::F32 => top.entries::<f32>(),
        DType::F64 => top.entries::<f64>(),
        other => return Err(Error::invalid(format!("classification ranks numbers, and this is {other}"))),
    };
    Ok(Tensor::from_texts([rows, &[top.classes]].concat(), entries)?)
}

struct Top<'a> {
    scores: &'a Tensor,
    width: usize,
    classes: usize,
    labels: Vec<&'a str>,
}

impl Top<'_> {
    fn entries<T: Element + PartialOrd + Display>(&self) -> Vec<Text> {
        let is_number = |score: &T| score.partial_cmp(score).is_some();
        let (mut entries, mut order) = (Vec::new(), Vec::new());
        for row in self.scores.data::<T>().chunks(self.width.max(1)) {
            // Highest first, NaN last, and of equals the earlier.
            let compare = |&a: &usize, &b: &usize| -> Ordering {
                let by_score = row[b].partial_cmp(&row[a]);
                by_score.unwrap_or_else(|| is_number(&row[b]).cmp(&is_number(&row[a]))).then(a.cmp(&b))
            };
            order.clear();
            order.extend(0..row.len());
            if self.classes < row.len() {
                order.select_nth_unstable_by(self.classes, compare);
                order.truncate(self.classes);
            }
            order.sort_unstable_by(compare);
            // Integers ignore the precision.
            entries.extend(order.iter().map(|&index| match self.labels.get(index).filter(|it| !it.is_empty()) {
                Some(label) => Text::from(format!("{:.6}:{index}:{label}", row[index])),
                None => Text::from(format!("{:.6}:{index}", row[index])),
            }));
        }
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_told_from_rows() {
        type Shape = &'static [usize];
        let cases: [(Shape, bool, Shape, Shape); 11] = [
            (&[2, 3, 1, 1], true, &[2, 3], &[2, 3]),
            (&[1, 3, 1, 1], true, &[1, 3], &[1, 3]),
            (&[2, 1, 1, 1], true, &[2, 1], &[2, 1]),
            (&[1, 3, 1, 1], false, &[3], &[3]),
            (&[3, 1, 1], false, &[3], &[3]),
            (&[2, 3, 1, 1], false, &[2, 3], &[6]),
            (&[2, 3, 4], true, &[2, 3, 4], &[2, 12]),
            (&[1, 3], false, &[1, 3], &[3]),
            (&[2, 1], true, &[2, 1], &[2, 1]),
            (&[2], true, &[2], &[2, 1]),
            (&[], true, &[1], &[1]),
        ];
        for (shape, is_batched, by_last_axis, by_all_axes) in cases {
            assert_eq!(rows_of_classes(shape, Classes::LastAxis, is_batched), by_last_axis, "{shape:?}");
            assert_eq!(rows_of_classes(shape, Classes::AllAxes, is_batched), by_all_axes, "{shape:?}");
        }
    }

    #[test]
    fn the_last_axis_is_ranked() {
        let floats = Tensor::from_vec(vec![2, 3], vec![f32::NAN, -1.0, 0.5, 2.0, 2.0, f32::INFINITY]);
        let cases = [
            (floats.clone(), 2, "", &[2, 2][..], &["0.500000:2", "-1.000000:1", "inf:2", "2.000000:0"][..]),
            (floats, 1, "a\r\nb\nc: d", &[2, 1], &["0.500000:2:c: d", "inf:2:c: d"]),
            (Tensor::vector(vec![1, u64::MAX]), 9, "", &[2], &["18446744073709551615:1", "1:0"]),
            (Tensor::scalar(f16::from_f32(1.5)), 3, "", &[1], &["1.500000:0"]),
            (Tensor::from_vec(vec![4, 0], Vec::<i8>::new()), 1, "", &[4, 0], &[]),
            (Tensor::from_vec(vec![0, 4], Vec::<i8>::new()), 1, "", &[0, 1], &[]),
        ];
        for (scores, classes, labels, shape, entries) in cases {
            let ranked = rank(&scores, classes, labels).unwrap();
            assert_eq!(ranked.shape(), shape);
            assert_eq!(ranked.data::<Text>(), entries);
        }
        assert!(rank(&Tensor::from_bools(vec![1], [true]), 1, "").unwrap_err().message.contains("BOOL"));
    }
}
