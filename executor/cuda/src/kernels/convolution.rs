//! Convolutions: on cuDNN or cuBLASLt where those fit, and on kernels of our own for the rest.

use std::sync::Arc;

use millrace_ir::{DType, Formula, Result, Term, View};
use millrace_ops::fused::{BIAS, RESIDUAL};
use millrace_ops::strided::gather;
use millrace_ops::window::WindowAxis;
use millrace_runtime::Packing;

use super::launch::{arguments, type_name};
use super::map::Epilogue;
use super::product::Multiplier;
use super::window::{Placed, Sliding};
use super::{Node, expression};
use crate::command::{Convolution, ConvolutionShape, Fusion};
use crate::lowered::Stream;
use crate::{Call, Command, Lowered, Source};

/// Pixels and filters in a tile of `convolve_tiled.cu`.
const TILE: usize = 64;

/// With fewer filters in a group, as in a depthwise convolution, a thread for each element does better than a tile.
const FEWEST_TILED: usize = 8;

struct Convolver {
    sliding: Sliding,
    groups: usize,
    transposed: bool,
    tiled: bool,
    own: Source,
    multiplier: Multiplier,
    /// `None` if no library is ever asked.
    epilogue: Option<Epilogue>,
    has_relu: bool,
}

pub fn lower(node: &Node<'_>) -> Option<Lowered> {
    let dtype = Some(node.result).filter(|dtype| matches!(dtype, DType::F32 | DType::F16 | DType::BF16))?;
    let activation = node.wrapper.and_then(|step| step.activation.as_ref());
    let (sliding, transposed) = (Sliding::new(node, node.rank(1)?)?, node.op.is("ConvTranspose"));
    let groups = usize::try_from(node.int_or("group", 1)).ok().filter(|&groups| groups > 0)?;
    let packing = match node.operand(1) {
        Some(weights) if sliding.channels_last && !transposed => {
            Some(Arc::new(ChannelsLastFilters { dtype, shape: weights.constant.and(weights.fact.sizes())? })
                as Arc<dyn Packing>)
        }
        _ => None,
    };
    let filters = if transposed { node.size(1, 1) } else { node.size(1, 0).map(|maps| maps / groups) };
    let tiled = filters.is_none_or(|filters| filters >= FEWEST_TILED);
    let template = if tiled { include_str!("cu/convolve_tiled.cu") } else { include_str!("cu/convolve_direct.cu") };
    let blanks = [
        ("T", type_name(dtype)),
        ("transposed", &transposed.to_string()),
        ("activation", &expression::of_activation(activation)?),
    ];
    let own = Source::new("convolve", template, &blanks);
    let epilogue = if !transposed && (tiled || groups == 1) { Some(Epilogue::new(node, activation)?) } else { None };
    let multiplier = Multiplier::new(dtype, dtype);
    let sources = epilogue.iter().flat_map(Epilogue::sources).chain([own.clone(), multiplier.source.clone()]).collect();
    let has_relu = activation.is_some_and(is_relu);
    let convolver = Convolver { sliding, groups, transposed, tiled, own, multiplier, epilogue, has_relu };
    let mut lowered = Lowered::new(sources, move |call, stream| convolver.launch(call, stream));
    lowered.packing = packing;
    Some(lowered)
}

fn is_relu(formula: &Formula) -> bool {
    matches!(&formula.terms[..], [Term::Operand(0), Term::Apply(op, operands)] if op.is("Relu") && *operands == [0])
}

impl Convolver {
    fn launch(&self, call: &Call<'_>, stream: &mut Stream) -> Result<()> {
        let (x, weights, result) = (call.tensor(0)?, call.tensor(1)?, &call.results[0]);
        let window = self.sliding.place(x, result, &weights.shape[2..])?;
        let Some(epilogue) = &self.epilogue else { return self.launch_own(call, &window, stream) };
        let keeps_pixels = |axis: &WindowAxis| (axis.kernel, axis.stride, axis.output) == (1, 1, axis.input);
        if self.sliding.channels_last && self.groups == 1 && window.axes.iter().all(keeps_pixels) {
            return self.multiplier.launch_linear(stream, call, weights, epilogue);
        }
        let addressable = [x, weights, result].iter().all(|tensor| (1..1 << 31).contains(&tensor.len()));
        let Some(shape) = self.library_shape(result.dtype, &window).filter(|_| addressable) else {
            return self.launch_own(call, &window, stream);
        };
        let trailing = if self.sliding.channels_last { 0 } else { result.shape.len() - 2 };
        let then = stream.aside(|stream| epilogue.launch(stream, call, trailing))?;
        let instead = stream.aside(|stream| self.launch_own(call, &window, stream))?;
        let residual = call.optional(RESIDUAL).map(|residual| residual.address);
        let bias = call.optional(BIAS).filter(|_| self.has_relu || !epilogue.activates);
        let fusion = bias.map(|bias| Fusion { bias: bias.address, residual, relu: self.has_relu });
        let (input, weights, result) = (x.address, weights.address, result.address);
        stream.commands.push(Command::Convolution(Convolution {
            shape,
            input,
            weights,
            result,
            fusion,
            then,
            instead,
        }));
        Ok(())
    }

    /// `None` unless the window is flat, and padding both sides as the first gives the same result.
    fn library_shape(&self, dtype: DType, window: &Placed) -> Option<ConvolutionShape> {
        let [deep, high, wide] = window.axes;
        let is_even = |axis: &WindowAxis| {
            let slack = (axis.input + 2 * axis.pad_before).checked_sub((axis.kernel - 1) * axis.dilation + 1);
            slack.is_some_and(|slack| slack / axis.stride + 1 == axis.output)
        };
        if [deep.input, deep.output, deep.kernel, deep.pad_before + 1] != [1; 4] || !is_even(&high) || !is_even(&wide) {
            return None;
        }
        let [channels, maps] = window.channels;
        Some(ConvolutionShape {
            dtype,
            channels_last: self.sliding.channels_last,
            input: narrowed([window.batch, channels, high.input, wide.input])?,
            weights: narrowed([maps, channels / self.groups, high.kernel, wide.kernel])?,
            result: narrowed([window.batch, maps, high.output, wide.output])?,
            pads: narrowed([high.pad_before, wide.pad_before])?,
            strides: narrowed([high.stride, wide.stride])?,
            dilations: narrowed([high.dilation, wide.dilation])?,
            groups: self.groups.try_into().ok()?,
        })
    }

    fn launch_own(&self, call: &Call<'_>, window: &Placed, stream: &mut Stream) -> Result<()> {
        let [channels, filters] = window.channels.map(|all| all / self.groups);
        let (result, taps) = (&call.results[0], window.volume(|axis| axis.kernel));
        // Along filters, channels and taps.
        let strides = match (self.transposed, self.sliding.channels_last) {
            (true, _) => [taps, filters * taps, 1],
            (false, true) => [channels * taps, 1, channels],
            (false, false) => [channels * taps, taps, 1],
        };
        let bank = [self.groups, channels, filters, filters * channels * taps].into_iter().chain(strides);
        let bank: Vec<_> = bank.map(|word| word as i64).collect();
        let pixels = result.len() / window.channels[1];
        let items =
            if self.tiled { pixels.div_ceil(TILE) * self.groups * filters.div_ceil(TILE) } else { result.len() };
        let (x, weights, bias, residual) =
            (call.tensor(0)?, call.tensor(1)?, call.optional(BIAS), call.optional(RESIDUAL));
        let launch = if self.tiled { Stream::launch_blocks } else { Stream::launch };
        launch(stream, &self.own, items, arguments![result, x, weights, bias, residual, window.words(), bank, items]);
        Ok(())
    }
}

fn narrowed<const N: usize>(sizes: [usize; N]) -> Option<[i32; N]> {
    sizes.iter().all(|&size| i32::try_from(size).is_ok()).then(|| sizes.map(|size| size as i32))
}

/// Moves the channels of weights behind their taps.
struct ChannelsLastFilters {
    dtype: DType,
    shape: Vec<usize>,
}

impl Packing for ChannelsLastFilters {
    fn operand(&self) -> usize {
        1
    }

    fn layout(&self) -> String {
        "cuda-filters-channels-last".to_owned()
    }

    fn size_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    fn pack(&self, weights: View<'_>, into: &mut [u8]) {
        let (maps, channels, taps) = (self.shape[0], self.shape[1], self.shape[2..].iter().product::<usize>());
        let strides = [(channels * taps) as isize, 1, taps as isize];
        let (from, shape) = (weights.bytes(), [maps, taps, channels]);
        match self.dtype {
            DType::F16 | DType::BF16 => {
                gather::<[u8; 2]>(from.as_chunks().0, 0, &strides, &shape, into.as_chunks_mut().0)
            }
            _ => gather::<[u8; 4]>(from.as_chunks().0, 0, &strides, &shape, into.as_chunks_mut().0),
        }
    }
}
