//! What all lowerings share: the spelling of types and numbers, and the packing of arguments.

use millrace_ir::{DType, Error, Result, View};
use millrace_ops::strided::Walk;

use crate::DeviceTensor;
use crate::command::{Address, Argument};
use crate::source::THREADS;

/// The most axes of a `Walk` in a kernel. `MAX_AXES` in `walk.cu` is the same.
pub const MAX_AXES: usize = 8;

pub const WARP: usize = 32;

/// The prelude's name for an element type other than `BYTES`.
pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::I8 => "i8",
        DType::I16 => "i16",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "f32",
        DType::F64 => "f64",
        unsigned => bits_name(unsigned),
    }
}

/// The unsigned type of the same width, which lets types share the kernels that only move elements.
pub fn bits_name(dtype: DType) -> &'static str {
    ["u8", "u16", "u32", "u64"][dtype.size().ilog2().min(3) as usize]
}

/// An exact spelling of any float, NaN and the infinities included.
pub fn literal(value: f32) -> String {
    format!("bits_as<f32>({:#x}u)", value.to_bits())
}

/// The bits of a tensor's first element, or zero if it has none.
pub fn first_bits(tensor: View<'_>) -> i64 {
    tensor.bytes().iter().take(tensor.dtype.size()).rev().fold(0, |bits, &byte| bits << 8 | i64::from(byte))
}

/// Makes a list of [`Argument`]s.
macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { vec![$($crate::command::Argument::from($argument)),*] };
}
pub(super) use arguments;

macro_rules! argument_from {
    ($($rust:ty => $make:expr),* $(,)?) => {$(
        impl From<$rust> for Argument {
            fn from(value: $rust) -> Self {
                $make(value)
            }
        }
    )*};
}

argument_from! {
    Address => Self::Pointer,
    &DeviceTensor => |tensor: &DeviceTensor| Self::Pointer(if tensor.len() > 0 { tensor.address } else { 0 }),
    Option<&DeviceTensor> => |tensor: Option<&DeviceTensor>| tensor.map_or(Self::Pointer(0), Self::from),
    i64 => Self::Int,
    usize => |count: usize| Self::Int(count as i64),
    u32 => |step: u32| Self::Int(step.into()),
    bool => |flag: bool| Self::Int(flag.into()),
    f32 => Self::Float,
    Vec<i64> => Self::Words,
}

/// An array with `width` words for each axis, filled up with zeros.
pub fn per_axis(words: impl IntoIterator<Item = i64>, width: usize) -> Result<Vec<i64>> {
    let mut words: Vec<_> = words.into_iter().collect();
    if words.len() > width * MAX_AXES {
        return Err(Error::internal("a tensor has more axes than its plan says"));
    }
    words.resize(width * MAX_AXES, 0);
    Ok(words)
}

/// A `Walk` as kernels take it, with its axes in this order.
pub fn ordered_walk(walk: &Walk, order: &[usize]) -> Result<Vec<i64>> {
    let mut words = vec![order.len() as i64];
    words.extend(per_axis(order.iter().map(|&axis| walk.sizes()[axis] as i64), 1)?);
    for strides in walk.strides() {
        words.extend(per_axis(order.iter().map(|&axis| strides[axis] as i64), 1)?);
    }
    Ok(words)
}

/// A `Walk` as kernels take it, innermost axis first.
pub fn walk_words(walk: &Walk) -> Result<Vec<i64>> {
    ordered_walk(walk, &(0..walk.sizes().len()).rev().collect::<Vec<_>>())
}

/// How many groups of up to four neighbours a walk has.
pub fn quads(walk: &Walk) -> usize {
    walk.run_len().div_ceil(4) * walk.run_count()
}

/// How many threads share a row of this many quads.
pub fn team_for(quads: usize) -> usize {
    if quads > 8 * WARP { THREADS } else { quads.next_power_of_two().min(WARP) }
}
