//! Transposes of FP32 and of bytes: a picture's three channels, and those that stay in cache, as of attention's heads.

use millrace_ir::{DType, Element, Op, Result, Threshold};
use millrace_ops::fused::ChannelsLast;
use millrace_ops::strided::{gather, strides_of};
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use super::Operands;
use crate::Cpu;
use crate::simd::vectorized;

const CHANNELS: usize = 3;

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
            DType::F32 => self.permute::<f32>(input.data(), input.shape, results[0].data()?),
            _ => self.permute::<u8>(input.data(), input.shape, results[0].data()?),
        };
        if is_done { Ok(()) } else { millrace_ops::build(&self.op, 1, 1)?.eval(operands, results) }
    }
}

impl Transpose {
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
