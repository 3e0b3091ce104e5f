//! The `Transpose` that puts a picture's three channels last.

use millrace_ir::{DType, Element, Op, Result};
use millrace_ops::fused::ChannelsLast;
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use super::Operands;
use crate::Cpu;
use crate::simd::vectorized;

const CHANNELS: usize = 3;

struct Interleave(Cpu);

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let fact = &operands[0]?.fact;
    let shape = fact.shape.as_ref().filter(|shape| shape.len() > 2)?;
    let usable = matches!(fact.dtype, DType::U8 | DType::I8 | DType::F32)
        && shape[1].size() == Some(CHANNELS)
        && op.ints("perm")? == ChannelsLast::entering(shape.len());
    usable.then(|| Box::new(Interleave(cpu)) as _)
}

impl Kernel for Interleave {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let plane = input.shape[2..].iter().product();
        match input.dtype {
            DType::F32 => self.run::<f32>(input.data(), plane, results[0].data()?),
            _ => self.run::<u8>(input.data(), plane, results[0].data()?),
        }
        Ok(())
    }
}

impl Interleave {
    fn run<T: Element + Copy + Send + Sync>(&self, planes: &[T], plane: usize, out: &mut [T]) {
        self.0.pool.split(out, CHANNELS, 2 * size_of_val(planes), &|mut first, out| {
            let mut pixels = out.as_chunks_mut::<CHANNELS>().0;
            while let count @ 1.. = pixels.len().min(plane - first % plane) {
                let own = pixels.split_off_mut(..count).unwrap_or_default();
                let image = &planes[first / plane * plane * CHANNELS + first % plane..];
                vectorized!(self.0.isa, _simd => interleave([0, 1, 2].map(|at| &image[at * plane..][..count]), own));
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
