//! `Linear` and `Lookup`, with weights in any encoding.

use millrace_ir::{DType, Formula, Result, Threshold};
use millrace_ops::fused::{BIAS, Encoding, Linear, Lookup, RESIDUAL};

use super::few_rows::FewRows;
use super::library::{Multiplier, filling, of_linear};
use super::weights::Weights;
use crate::command::Multiplication;
use crate::kernels::Node;
use crate::kernels::launch::{arguments, type_name};
use crate::kernels::map::{Epilogue, Map};
use crate::lowered::Stream;
use crate::{Call, DeviceTensor, Lowered, Source};

/// About the most scratch memory for one product. A larger one is done in strips.
const SCRATCH_BYTES: Threshold = Threshold::new(128 << 20, 1);
/// A strip has a multiple of this many lines, so that each is aligned as the whole is.
const STRIP_UNIT: usize = 64;

/// How many of `lines` to take at a time, in strips of about equal size.
fn strip_len(lines: usize, line_bytes: usize) -> usize {
    let strips = lines.saturating_mul(line_bytes).div_ceil(SCRATCH_BYTES.get()).max(1);
    lines.div_ceil(strips).next_multiple_of(STRIP_UNIT).min(lines)
}

pub fn linear(node: &Node<'_>, step: &Linear) -> Option<Lowered> {
    let (dtype, activation) = (node.result, step.activation.as_ref());
    let weights = Weights::of(node.operand(1)?, step)?;
    let (few, many) = (FewRows::new(dtype, weights, activation), ManyRows::new(node, weights, activation)?);
    let sources = many.sources().into_iter().chain(few.iter().map(|few| few.source.clone())).collect();
    let mut lowered = Lowered::new(sources, move |call, stream| match &few {
        Some(few) if few.launch(stream, call)? => Ok(()),
        _ => many.launch(stream, call),
    });
    lowered.packing = weights.packing(1, step.transposed);
    Some(lowered.padding_rows())
}

pub fn lookup(node: &Node<'_>, step: Lookup) -> Option<Lowered> {
    let table = Weights::of(node.operand(0)?, &Linear { transposed: true, blocks: step.blocks, activation: None })?;
    let source = widening(table, node.result, node.dtype(1)?);
    let mut lowered = Lowered::new(vec![source.clone()], move |call, stream| {
        let (rows, indices, Weights { columns, depth, .. }) = (&call.results[0], call.tensor(1)?, table);
        let (from, count) = (call.tensor(0)?, indices.len());
        let arguments = arguments![rows, from, indices, 0usize, count, columns, depth, call.fault, stream.step];
        stream.launch(&source, count * depth.div_ceil(8), arguments);
        Ok(())
    });
    lowered.packing = table.packing(0, true);
    Some(lowered)
}

fn widening(weights: Weights, result: DType, indices: DType) -> Source {
    let blanks = [("R", type_name(result)), ("I", type_name(indices)), ("Weights", &weights.type_name())];
    Source::new("widen", concat!(include_str!("../cu/weights.cu"), include_str!("../cu/widen.cu")), &blanks)
}

/// How the factors come to have one type, as the library needs.
enum Matching {
    Alike(Epilogue),
    /// The weights are widened into scratch memory.
    Widened {
        widen: Source,
        epilogue: Epilogue,
    },
    /// Each FP32 activation becomes three BF16 terms. That is exact, and lets tensor cores do the work.
    Split {
        split: Source,
        finish: Map,
    },
}

struct ManyRows {
    multiplier: Multiplier,
    matching: Matching,
}

impl ManyRows {
    fn new(node: &Node<'_>, weights: Weights, activation: Option<&Formula>) -> Option<Self> {
        let (dtype, epilogue) = (node.result, Epilogue::new(node, activation)?);
        let (factors, matching) = if node.dtype(1) == Some(dtype) {
            (dtype, Matching::Alike(epilogue))
        } else if weights.encoding == Encoding::BF16 {
            // An infinite weight or activation makes NaN of the lesser terms, and then the first has the answer.
            let finish = Epilogue::after(node, activation, 3, "x0 += x0 - x0 == 0 ? x1 + x2 : 0, ")?;
            (DType::BF16, Matching::Split { split: Source::new("split", include_str!("../cu/split.cu"), &[]), finish })
        } else {
            (dtype, Matching::Widened { widen: widening(weights, dtype, DType::I64), epilogue })
        };
        Some(Self { multiplier: Multiplier::new(factors, dtype), matching })
    }

    fn sources(&self) -> Vec<Source> {
        let mut sources = match &self.matching {
            Matching::Alike(epilogue) => epilogue.sources(),
            Matching::Widened { widen, epilogue } => [epilogue.sources(), vec![widen.clone()]].concat(),
            Matching::Split { split, finish } => vec![split.clone(), finish.source.clone()],
        };
        sources.push(self.multiplier.source.clone());
        sources
    }

    fn launch(&self, stream: &mut Stream, call: &Call<'_>) -> Result<()> {
        match &self.matching {
            Matching::Alike(epilogue) => self.multiplier.launch_linear(stream, call, call.tensor(1)?, epilogue),
            Matching::Widened { widen, epilogue } => self.launch_widened(stream, call, widen, epilogue),
            Matching::Split { split, finish } => self.launch_split(stream, call, split, finish),
        }
    }

    fn launch_widened(&self, stream: &mut Stream, call: &Call<'_>, widen: &Source, epilogue: &Epilogue) -> Result<()> {
        let (weights, result) = (call.tensor(1)?, &call.results[0]);
        let Multiplication { dtype, columns, depth, .. } = of_linear(call, weights)?;
        let len = strip_len(columns, depth * dtype.size());
        let strip = stream.scratch(dtype, vec![len, depth])?;
        for first in (0..columns).step_by(len) {
            let count = len.min(columns - first);
            let arguments = arguments![&strip, weights, 0u64, first, count, columns, depth, 0u64, 0u32];
            stream.launch(widen, count * depth.div_ceil(8), arguments);
            if count == columns {
                return self.multiplier.launch_linear(stream, call, &strip, epilogue);
            }
            let part = Multiplication { columns: count, result: result.at(first), ..of_linear(call, &strip)? };
            self.multiplier.launch(stream, part)?;
        }
        epilogue.launch(stream, call, 0)
    }

    /// The terms are rows of one product, so each is summed apart, and the weights are read once for all three.
    fn launch_split(&self, stream: &mut Stream, call: &Call<'_>, split: &Source, finish: &Map) -> Result<()> {
        let (x, weights, result) = (call.tensor(0)?, call.tensor(1)?, &call.results[0]);
        let Multiplication { rows, columns, depth, .. } = of_linear(call, weights)?;
        let len = strip_len(rows, 3 * (2 * depth + 4 * columns));
        let terms = stream.scratch(DType::BF16, vec![3 * len, depth])?;
        let sums = stream.scratch(DType::F32, vec![3 * len, columns])?;
        for first in (0..rows).step_by(len) {
            let count = len.min(rows - first);
            stream.launch(split, (count * depth).div_ceil(4), arguments![&terms, x.at(first * depth), count * depth]);
            let mut product = Multiplication { rows: 3 * count, ..filling(&sums, [&terms, weights], depth, columns) };
            product.b.transposed = true;
            self.multiplier.launch(stream, product)?;
            let rows_of = |tensor: &DeviceTensor, first: usize| DeviceTensor {
                dtype: DType::F32,
                shape: vec![count, columns],
                address: tensor.at(first * columns),
            };
            let sums = [0, 1, 2].map(|term| rows_of(&sums, term * count));
            let residual = call.optional(RESIDUAL).map(|residual| rows_of(residual, first));
            let operands = Vec::from_iter(sums.iter().chain(call.optional(BIAS)).chain(&residual));
            finish.launch(stream, &rows_of(result, first), &operands, 0)?;
        }
        Ok(())
    }
}
