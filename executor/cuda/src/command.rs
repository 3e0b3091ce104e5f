//! Work for a stream, as plain data. It depends only on shapes, addresses and host operands, so it can be replayed.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use millrace_ir::DType;

/// An address in device memory. A kernel takes 0 for a tensor that is left out.
pub type Address = u64;

/// No command has a size of zero. Its hash leaves out what a table can hold, so lists with equal hashes share a graph.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Command {
    Launch(Launch),
    Product(Product),
    Convolution(Convolution),
}

impl Command {
    /// Visits its launches, also those that run only if a library refuses.
    pub fn each_launch(&mut self, visit: &mut dyn FnMut(&mut Launch)) {
        match self {
            Self::Launch(launch) => visit(launch),
            Self::Product(Product { then, instead, .. }) | Self::Convolution(Convolution { then, instead, .. }) => {
                then.iter_mut().chain(instead).for_each(|command| command.each_launch(visit));
            }
        }
    }
}

/// One kernel, for one call or several. Shared memory is all static, so a launch asks for none.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    /// The name of one of the step's [`crate::Source`]s.
    pub kernel: Arc<str>,
    pub threads: u32,
    /// The most that one call can keep busy.
    pub blocks: u32,
    pub calls: usize,
    /// Each call's arguments in turn.
    pub words: Vec<u64>,
    /// Its place in a table, once one holds its arguments.
    pub entry: Option<u32>,
}

impl Hash for Launch {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.kernel.hash(state);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    Pointer(Address),
    Int(i64),
    Float(f32),
    /// A struct of 64-bit integers. A kernel reads an address in one with `pointer_at`.
    Words(Vec<i64>),
}

impl Argument {
    pub(crate) fn append_to(self, words: &mut Vec<u64>) {
        match self {
            Self::Pointer(address) => words.push(address),
            Self::Int(number) => words.push(number as u64),
            Self::Float(number) => words.push(number.to_bits().into()),
            Self::Words(more) => words.extend(more.into_iter().map(|word| word as u64)),
        }
    }
}

/// A scale, which hashes as its bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Factor(pub f32);

impl Hash for Factor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// A multiplication for cuBLASLt, and what takes over from the library where it refuses.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Product {
    pub multiplication: Multiplication,
    /// What the library may do in the same call, in place of `then`.
    pub fusion: Option<ProductFusion>,
    /// What follows the bare multiplication.
    pub then: Vec<Command>,
    /// What replaces the bare multiplication.
    pub instead: Vec<Command>,
}

/// `result = alpha * a * b` for each of `batch` row-major matrices, summed in FP32.
///
/// Addresses and strides are aligned only to an element.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Multiplication {
    /// Of both factors: FP32, FP16 or BF16.
    pub dtype: DType,
    /// That of the factors, or FP32.
    pub result_dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub batch: usize,
    /// `[rows, depth]`.
    pub a: Matrix,
    /// `[depth, columns]`.
    pub b: Matrix,
    /// `[batch, rows, columns]`.
    pub result: Address,
    /// Elements from one row of the result to the next.
    pub result_stride: usize,
    pub alpha: Factor,
}

/// `result = activation(result + beta * addend + bias)`, on tensors of the result's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct ProductFusion {
    /// `beta`, and a tensor that is laid out as the result.
    pub addend: Option<(Factor, Address)>,
    /// `[columns]`. Only with a batch of one.
    pub bias: Option<Address>,
    pub activation: Option<Activation>,
}

/// Neither is exact: the library's ReLU need not keep NaN, and its GELU is the approximation by `tanh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Relu,
    Gelu,
}

/// Matrices with no gaps between their rows.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Matrix {
    pub address: Address,
    /// Whether memory holds the transpose.
    pub transposed: bool,
    /// Elements from one matrix of the batch to the next. With 0, all share one.
    pub batch_stride: usize,
}

/// A two-dimensional cross-correlation, summed in FP32.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Convolution {
    pub shape: ConvolutionShape,
    pub input: Address,
    pub weights: Address,
    pub result: Address,
    /// The work of `then`, if cuDNN could do it in the same call.
    pub fusion: Option<Fusion>,
    /// What follows cuDNN's work: the bias, the residual and the activation.
    pub then: Vec<Command>,
    /// What replaces both cuDNN's work and `then`, when cuDNN is absent or refuses.
    pub instead: Vec<Command>,
}

/// What is added to a convolution's sums, before any ReLU.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Fusion {
    /// One for each filter.
    pub bias: Address,
    /// Laid out as the result.
    pub residual: Option<Address>,
    pub relu: bool,
}

/// Sizes are in the order N, C, H, W whatever the layout. Every tensor has fewer than 2^31 elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvolutionShape {
    /// FP32, FP16 or BF16.
    pub dtype: DType,
    /// Whether the input, the weights and the result are all NHWC, and not all NCHW.
    pub channels_last: bool,
    pub input: [i32; 4],
    /// Filters, channels of a group, height and width.
    pub weights: [i32; 4],
    pub result: [i32; 4],
    /// On both sides of each axis.
    pub pads: [i32; 2],
    pub strides: [i32; 2],
    pub dilations: [i32; 2],
    pub groups: i32,
}
