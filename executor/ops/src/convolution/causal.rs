//! `CausalConvWithState`: a depthwise convolution over time that hands on the samples which the next call needs.

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape, ensure};

use super::{add_scaled, check_bias, float_types};
use crate::activation::sigmoid;
use crate::number::Float;
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::shape::{batch_rows, check_shape, ranked};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

const PAST: usize = 3;

pub(super) struct CausalConv {
    dilation: i64,
    silu: bool,
}

impl CausalConv {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let dilation = attributes.int_or("dilation", 1)?;
        ensure!(dilation > 0, "attribute 'dilation' is {dilation}, but must be positive");
        let silu = attributes.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
        Ok(Box::new(Self { dilation, silu }))
    }

    fn convolve<T: Float>(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (shape, taps, dilation) = (operands.get(0)?.shape, operands.get(1)?.shape[2], self.dilation as usize);
        let (channels, length, history) = (shape[1], shape[2], (taps - 1) * dilation);
        let (input, weights) = (operands.numbers::<T>(0)?, operands.numbers::<T>(1)?);
        let (biases, past) = (operands.optional_numbers::<T>(2), operands.optional_numbers::<T>(PAST));
        results[0].admit(T::DTYPE, &[history])?;
        // One channel's history and input, end to end.
        let join = |row: usize, joined: &mut Vec<T>| {
            joined.clear();
            past.iter().for_each(|past| joined.extend_from_slice(&past[row * history..][..history]));
            joined.resize(history, T::ZERO);
            joined.extend_from_slice(&input[row * length..][..length]);
        };
        let (mut joined, mut pace) = (heap::with_capacity(history + length), Pace::new(operands));
        results[0].compute(|to: &mut [T]| {
            for (row, to) in to.chunks_exact_mut(length.max(1)).enumerate() {
                join(row, &mut joined);
                to.fill(biases.as_ref().map_or(T::ZERO, |biases| biases[row % channels]));
                for (tap, &weight) in weights[row % channels * taps..][..taps].iter().enumerate() {
                    add_scaled(to, &joined[tap * dilation..], weight);
                    pace.spend(length + dilation)?;
                }
                if self.silu {
                    to.iter_mut().for_each(|to| *to *= sigmoid(*to));
                }
            }
            Ok(())
        })?;
        let Some(present) = results.get_mut(1) else { return Ok(()) };
        present.compute(|to: &mut [T]| {
            for (row, to) in to.chunks_exact_mut(history.max(1)).enumerate() {
                join(row, &mut joined);
                to.copy_from_slice(&joined[length..]);
            }
            Ok(())
        })
    }
}

impl Operator for CausalConv {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = float_types(operands)?[0];
        operands.optional_exactly(PAST, dtype).map(|()| vec![dtype; 2])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let ([batch, channels, _], [.., taps]) = (ranked(operands, 0)?, ranked::<3>(operands, 1)?);
        check_shape(operands, 1, &[channels.clone(), Dim::ONE, Dim::Unknown])?;
        check_bias(operands, 2, &channels)?;
        let history = (&taps - 1) * self.dilation;
        let fits = taps.known().is_none() || history.size().is_some();
        ensure!(fits, "a kernel of {taps} taps, {} apart, is empty or too long", self.dilation);
        let state = vec![batch, channels, history];
        if operands.has(PAST) {
            check_shape(operands, PAST, &state)?;
        }
        Ok(vec![operands.shape(0)?.to_vec(), state])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.convolve::<T>(operands, results))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        batch_rows(operands, &[0, PAST])
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn history_is_read_and_handed_on() {
        let (op, row) = (|| Op::new("CausalConvWithState"), |samples: &[f32]| floats(&[1, 1, samples.len()], samples));
        let resumed = |op, input, past| case(op, [row(input), row(&[10., 1.]), floats(&[1], &[0.5]), row(past)]);
        check([
            case(op(), [row(&[1., 2., 3.]), row(&[10., 1.])]).gives([row(&[1., 12., 23.]), row(&[3.])]),
            resumed(op().with("dilation", 2), &[1.], &[4., 5.]).gives([row(&[41.5]), row(&[5., 1.])]),
            resumed(op(), &[], &[4.]).gives([row(&[]), row(&[4.])]),
            case(op().with("activation", "silu"), [row(&[2.]), row(&[1.])]).gives([row(&[1.76159]), row(&[])]),
            resumed(op(), &[1.], &[4., 5.]).fails("must have [1, 1, 1]"),
            case(op(), [row(&[1.]), row(&[])]).fails("is empty or too long"),
        ]);
    }
}
