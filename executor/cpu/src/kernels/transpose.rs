//! Transposes of FP32, and of bytes if they move a picture's three channels or stay in cache, as attention's heads do.

use millrace_ir::{DType, Element, Op, Result, Threshold};
use millrace_ops::fused::ChannelsLast;
use millrace_ops::strided::{Walk, gather, strides_of};
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use super::Operands;
use crate::Cpu;
use crate::gemm::{Strided, copy_rows};
use crate::simd::vectorized;

const CHANNELS: usize = 3;
/// Rows of the result that are written together. They use up each line that is read.
const STRIP_ROWS: usize = 16;

/// The most elements that are gathered one by one, with no tiles.
const MOST_SCATTERED: Threshold = Threshold::new(1 << 13, 40);

struct Transpose {
    cpu: Cpu,
    op: Op,
    order: Vec<usize>,
}

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let order = op.ints("perm")?.iter().map(|&axis| axis as usize).collect();
    let usable = matches!(operands[0]?.fact.dtype, DType::U8 | DType::I8 | DType::F32);
    usable.then(|| Box::new(Transpose { cpu, op: op.clone(), order }) as _)
}

impl Kernel for Transpose {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let is_done = match input.dtype {
            DType::F32 => {
                let (from, out) = (input.data(), results[0].data()?);
                self.swap(from, input.shape, out) || self.permute::<f32>(from, input.shape, out)
            }
            _ => self.permute::<u8>(input.data(), input.shape, results[0].data()?),
        };
        if is_done { Ok(()) } else { millrace_ops::build(&self.op, 1, 1)?.eval(operands, results) }
    }
}

impl Transpose {
    /// Takes the transposes that only swap the two sides of some matrices, and says whether this is one.
    fn swap(&self, from: &[f32], shape: &[usize], out: &mut [f32]) -> bool {
        let given = strides_of(shape);
        let (sizes, strides): (Vec<_>, Vec<_>) = self.order.iter().map(|&axis| (shape[axis], given[axis])).unzip();
        let walk = Walk::new(&sizes, &[&strides]);
        let ([.., rows @ (4..), columns @ (4..)], [.., 1, column_stride]) = (walk.sizes(), &walk.strides()[0][..])
        else {
            return false;
        };
        let (rows, columns, column_stride) = (*rows, *columns, *column_stride as usize);
        self.cpu.pool.split(out, columns, 8 * from.len(), &|mut first, mut out| {
            while let count @ 1.. = (out.len() / columns).min(rows - first % rows).min(STRIP_ROWS) {
                let matrix =
                    Strided { elements: &from[walk.offset(0, first) as usize..], row_stride: 1, column_stride };
                let strip = out.split_off_mut(..count * columns).unwrap_or_default();
                vectorized!(self.cpu.isa, simd => copy_rows(simd, matrix, columns, columns, strip));
                first += count;
            }
        });
        true
    }

    /// Does nothing, and says so, where plain evaluation's tiles are faster.
    fn permute<T: Element + Copy + Send + Sync>(&self, from: &[T], shape: &[usize], out: &mut [T]) -> bool {
        let entering = || ChannelsLast::entering(shape.len()).into_iter().map(|axis| axis as usize);
        if shape.len() > 2 && shape[1] == CHANNELS && entering().eq(self.order.iter().copied()) {
            self.interleave(from, shape[2..].iter().product(), out);
            return true;
        }
        let (given, axes) = (strides_of(shape), self.order.iter().filter(|&&axis| shape[axis] > 1));
        let (sizes, strides): (Vec<_>, Vec<_>) = axes.map(|&axis| (shape[axis], given[axis])).unzip();
        let [.., rows, columns] = sizes[..] else { return false };
        let is_near = strides[sizes.len() - 2] == 1 && rows * columns <= MOST_SCATTERED.get();
        if strides[sizes.len() - 1] != 1 && !is_near {
            return false;
        }
        let slab = out.len() / sizes[0];
        self.cpu.pool.split(out, slab, 8 * from.len(), &|first, out| {
            gather(from, first * strides[0] as usize, &strides, &[&[out.len() / slab], &sizes[1..]].concat(), out);
        });
        true
    }

    fn interleave<T: Element + Copy + Send + Sync>(&self, planes: &[T], plane: usize, out: &mut [T]) {
        self.cpu.pool.split(out, CHANNELS, 2 * size_of_val(planes), &|mut first, out| {
            let mut pixels = out.as_chunks_mut::<CHANNELS>().0;
            while let count @ 1.. = pixels.len().min(plane - first % plane) {
                let own = pixels.split_off_mut(..count).unwrap_or_default();
                let image = &planes[first / plane * plane * CHANNELS + first % plane..];
                vectorized!(self.cpu.isa, _simd => interleave([0, 1, 2].map(|at| &image[at * plane..][..count]), own));
                first += count;
            }
        });
    }
}

#[inline(always)]
fn interleave<T: Copy>([red, green, blue]: [&[T]; CHANNELS], pixels: &mut [[T; CHANNELS]]) {
    for (((pixel, &red), &green), &blue) in pixels.iter_mut().zip(red).zip(green).zip(blue) {
        *pixel = [red, green, blue];
    }
}
