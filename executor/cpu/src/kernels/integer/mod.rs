//! Products and convolutions of bytes with constant weights. Sums are exact, and wrap at 32 bits.
//!
//! A product is a convolution with one tap. Its rows are windows, which tiles read where they lie in a strip of pixels.

#[cfg(target_arch = "aarch64")]
mod arm;
mod depthwise;
mod finish;
mod launch;
pub mod nibbles;
pub mod stacked;
mod strip;
#[cfg(test)]
mod tests;
mod tile;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::Arc;

use millrace_ir::{DType, Op, Result};
use millrace_ops::fused::{Ending, QuantizedProduct};
use millrace_ops::window::Window;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use self::tile::{Method, WIDTH};
use self::weights::Layout;
use super::image::MAX_TAPS;
use super::{Operands, is_single, packing, weights_shape};
use crate::Cpu;
use crate::formula::Program;

/// Bounds the pixels of padding that are written out around one pixel.
const MOST_PADDING: usize = 1 << 16;

struct IntegerProduct {
    cpu: Cpu,
    method: Method,
    step: QuantizedProduct,
    window: Window,
    kernel: Vec<usize>,
    layout: Layout,
    /// Whether each channel has one filter. The weights are then left as they are given.
    is_depthwise: bool,
    /// Unsigned weights are stored 128 lower, so that all are signed.
    weights_flip: u8,
    /// The positions of the two zero points.
    zero_points: [usize; 2],
    activation: Option<Program>,
}

/// For `MatMulInteger` and for a [`QuantizedProduct`].
pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let method = Method::best(cpu.isa);
    let kernel = IntegerProduct::new(cpu, method, op, &weights_shape(operands)?, operands[1]?.fact.dtype)?;
    operands.get(kernel.zero_points[0]).copied().flatten().is_none_or(is_single).then(|| Box::new(kernel) as _)
}

impl IntegerProduct {
    fn new(cpu: Cpu, method: Method, op: &Op, weights: &[usize], dtype: DType) -> Option<Self> {
        let (step, zero_points) = match QuantizedProduct::of(op) {
            Some(step) => (step, QuantizedProduct::ZERO_POINTS),
            None => (QuantizedProduct { ending: Ending::Sums, ..QuantizedProduct::default() }, [2, 3]),
        };
        let sliding = step.convolution.as_ref().unwrap_or(op);
        let groups = usize::try_from(sliding.int("group").unwrap_or(1)).ok()?;
        let (filters, channels, kernel) = match (weights, &step.convolution) {
            (&[depth, columns], None) => (columns, depth, vec![1]),
            (&[filters, channels, ref kernel @ ..], Some(_)) if matches!(kernel.len(), 1 | 2) => {
                (filters, channels, kernel.to_vec())
            }
            _ => return None,
        };
        let (taps, window) = (kernel.iter().product::<usize>(), Window::of(sliding).ok()?);
        let usable = !step.channels_first
            && filters.is_multiple_of(groups)
            && taps <= MAX_TAPS
            && padding(sliding, &kernel) <= MOST_PADDING
            && i32::try_from(taps * channels).is_ok();
        if !usable {
            return None;
        }

        let filters = filters / groups;
        let merged = (1..=WIDTH / filters).rfind(|&count| groups.is_multiple_of(count)).unwrap_or(1);
        let is_dilated = sliding.ints("dilations").and_then(<[i64]>::last).is_some_and(|&across| across > 1);
        let is_depthwise = groups > 1 && channels == 1 && filters == 1;
        let is_joined = merged == groups && !is_dilated && !is_depthwise;
        let layout = Layout {
            is_matrix: step.convolution.is_none(),
            groups: groups / merged,
            merged,
            channels,
            filters,
            taps,
            segments: if is_joined { taps / kernel.last()? } else { taps },
            can_saturate: method.saturates(),
        };
        let weights_flip = if dtype == DType::U8 { 128 } else { 0 };
        let activation = Program::of_activation(step.activation.as_ref())?;
        Some(Self { cpu, method, step, window, kernel, layout, is_depthwise, weights_flip, zero_points, activation })
    }
}

/// At least the pixels that an image of one pixel has when it is padded.
fn padding(op: &Op, kernel: &[usize]) -> usize {
    let setting = |name, index: usize| op.ints(name).and_then(|it| it.get(index)).map_or(1, |&value| value as usize);
    let sizes = kernel.iter().enumerate().map(|(axis, taps)| {
        taps * setting("dilations", axis) + setting("pads", axis) + setting("pads", kernel.len() + axis)
    });
    sizes.fold(1, usize::saturating_mul)
}

impl Kernel for IntegerProduct {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        let (layout, flip) = (self.layout, self.weights_flip);
        if self.is_depthwise {
            let (taps, channels) = (layout.taps, layout.groups * layout.merged);
            return packing(
                "signed taps, then channels".to_owned(),
                taps * channels,
                move |weights, into: &mut [u8]| {
                    millrace_ops::strided::gather(weights.bytes(), 0, &[1, taps as isize], &[taps, channels], into);
                    into.iter_mut().for_each(|byte| *byte ^= flip);
                },
            );
        }
        let name = format!("byte quads in panels of {WIDTH}, and a mask: {layout:?}");
        packing(name, layout.len(), move |weights, into| layout.pack(weights.bytes(), flip, into))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        launch::run(self, operands, &mut results[0])
    }
}
