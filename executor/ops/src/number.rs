//! The types that plain evaluation computes in, and the macros that choose one for an element type.
//!
//! 16-bit floats are never computed in: they are widened to `f32`, and results are rounded once.

use std::borrow::Cow;
use std::fmt::Display;

use half::{bf16, f16};
use millrace_ir::heap;
use millrace_ir::{DType, DataMut, Element, View};

/// Integer arithmetic wraps, as it does in other runtimes.
pub trait Number: Element + Copy + PartialOrd + Display {
    const ZERO: Self;
    const ONE: Self;
    /// The infinities, for floats.
    const LOWEST: Self;
    const HIGHEST: Self;

    /// Conversions are Rust's `as`.
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn from_u64(value: u64) -> Self;
    fn as_f64(self) -> f64;
    fn as_i64(self) -> i64;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    fn is_not_a_number(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The greater of two, or NaN if either is.
    fn greatest(self, other: Self) -> Self {
        if self > other || self.is_not_a_number() { self } else { other }
    }

    /// The lesser of two, or NaN if either is.
    fn least(self, other: Self) -> Self {
        if self < other || self.is_not_a_number() { self } else { other }
    }
}

/// `f32` or `f64`.
pub trait Float: Number + num_traits::Float + num_traits::NumAssign + std::iter::Sum {}

impl Float for f32 {}
impl Float for f64 {}

macro_rules! number {
    ($rust:ty, $lowest:expr, $highest:expr, $plus:path, $minus:path, $times:path) => {
        impl Number for $rust {
            const ZERO: Self = 0 as $rust;
            const ONE: Self = 1 as $rust;
            const LOWEST: Self = $lowest;
            const HIGHEST: Self = $highest;

            number!(@cast from_f64(f64) -> $rust, from_i64(i64) -> $rust, from_u64(u64) -> $rust);

            #[inline(always)]
            fn as_f64(self) -> f64 {
                self as f64
            }

            #[inline(always)]
            fn as_i64(self) -> i64 {
                self as i64
            }

            number!(@binary plus $plus, minus $minus, times $times);
        }
    };
    (@cast $($name:ident($from:ty) -> $to:ty),*) => {$(
        #[inline(always)]
        fn $name(value: $from) -> Self {
            value as $to
        }
    )*};
    (@binary $($name:ident $function:path),*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            $function(self, other)
        }
    )*};
    (integers $($rust:ty),*) => {$(
        number!($rust, <$rust>::MIN, <$rust>::MAX, Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul);
    )*};
    (floats $($rust:ty),*) => {$(
        number!($rust, <$rust>::NEG_INFINITY, <$rust>::INFINITY, std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);
    )*};
}

number!(integers u8, u16, u32, u64, i8, i16, i32, i64);
number!(floats f32, f64);

#[doc(hidden)]
#[macro_export]
macro_rules! choose_type {
    ($dtype:expr, $T:ident => $body:expr; $($pattern:pat => $rust:ty),*) => {{
        use ::millrace_ir::DType::*;
        match $dtype {
            $($pattern => {
                type $T = $rust;
                $body
            })*
        }
    }};
}

/// Runs `$body` with `$T` as `f64` for FP64, and `f32` for anything else.
#[macro_export]
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::choose_type!($dtype, $T => $body; F64 => f64, _ => f32)
    };
}

/// Runs `$body` with `$T` as the type of an integer or `BOOL` element.
#[macro_export]
macro_rules! with_integer {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::choose_type!($dtype, $T => $body;
            Bool | U8 => u8, U16 => u16, U32 => u32, U64 => u64, I8 => i8, I16 => i16, I32 => i32, _ => i64)
    };
}

/// Runs `$body` with `$T` as the [`Number`] in which an element type other than `BYTES` is computed.
#[macro_export]
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::choose_type!($dtype, $T => $body;
            Bool | U8 => u8, U16 => u16, U32 => u32, U64 => u64, I8 => i8, I16 => i16, I32 => i32, I64 => i64,
            F64 => f64, _ => f32)
    };
}

/// Runs `$body` with `$T` as an [`Element`] of the right width, for operators that only move elements.
#[macro_export]
macro_rules! with_width {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::choose_type!($dtype, $T => $body;
            Bool | U8 | I8 => u8, U16 | I16 | F16 | BF16 => u16, U32 | I32 | F32 => u32, U64 | I64 | F64 => u64,
            Text => ::millrace_ir::Text)
    };
}

/// An integer that sorts as the number does, with both zeros equal and all NaNs equal and last.
pub(crate) fn sort_key<T: Number>(x: T) -> u64 {
    const SIGN: u64 = 1 << 63;
    match T::DTYPE {
        dtype if dtype.is_unsigned_integer() => x.as_i64() as u64,
        dtype if dtype.is_signed_integer() => x.as_i64() as u64 ^ SIGN,
        _ if x.is_not_a_number() => u64::MAX,
        _ if x < T::ZERO => !x.as_f64().to_bits(),
        _ => x.as_f64().to_bits() | SIGN,
    }
}

/// A tensor's elements as `T`, borrowed if that is their type. Panics for `BYTES`.
pub fn converted<T: Number>(tensor: View<'_>) -> Cow<'_, [T]> {
    if tensor.dtype == T::DTYPE || (tensor.dtype, T::DTYPE) == (DType::Bool, DType::U8) {
        return Cow::Borrowed(tensor.data());
    }
    let mut elements = heap::filled(T::ZERO, tensor.len());
    convert_into(tensor, &mut elements);
    Cow::Owned(elements)
}

fn convert_into<T: Number>(from: View<'_>, to: &mut [T]) {
    fn map<S: Copy, T>(from: &[S], to: &mut [T], convert: impl Fn(S) -> T) {
        to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
    }
    // Through `i64`, so that a negative float wraps into an unsigned type as it does in C.
    let from_float = |value: f64| match T::DTYPE {
        DType::F32 | DType::F64 | DType::I64 => T::from_f64(value),
        DType::U64 if value >= 0.0 => T::from_f64(value),
        _ => T::from_i64(value as i64),
    };
    match from.dtype {
        DType::F16 => map(from.data::<f16>(), to, |value| from_float(value.to_f64())),
        DType::BF16 => map(from.data::<bf16>(), to, |value| from_float(value.to_f64())),
        DType::F32 => map(from.data::<f32>(), to, |value| from_float(value.into())),
        DType::F64 => map(from.data::<f64>(), to, from_float),
        DType::U64 => map(from.data::<u64>(), to, T::from_u64),
        dtype => with_integer!(dtype, S => map(from.data::<S>(), to, |value| T::from_i64(value.as_i64()))),
    }
}

/// Converts between any two element types other than `BYTES`, as ONNX's `Cast` does.
pub fn convert(from: View<'_>, dtype: DType, to: DataMut<'_>) {
    fn narrow<S: Number, T: Element>(from: View<'_>, to: DataMut<'_>, round: impl Fn(S) -> T) {
        T::write(to).iter_mut().zip(converted::<S>(from).iter()).for_each(|(to, &from)| *to = round(from));
    }
    match dtype {
        DType::Bool => with_number!(from.dtype, S => narrow(from, to, |value: S| u8::from(value != S::ZERO))),
        DType::F16 if from.dtype == DType::F32 => narrow(from, to, f16::from_f32),
        DType::BF16 if from.dtype == DType::F32 => narrow(from, to, bf16::from_f32),
        DType::F16 => narrow(from, to, rounded_once(f16::from_f32)),
        DType::BF16 => narrow(from, to, rounded_once(bf16::from_f32)),
        _ => with_number!(dtype, T => convert_into(from, T::write(to))),
    }
}

/// Rounds a double to the nearest 16-bit number, which `half`'s own `from_f64` can miss, in ways that differ by CPU.
///
/// The FP32 number in between is cut off, and made odd if that lost anything, so that it is never a false tie.
#[inline]
pub fn rounded_once<T>(from_f32: impl Fn(f32) -> T) -> impl Fn(f64) -> T {
    move |wide| {
        let nearest = wide as f32;
        let cut = nearest.to_bits() - u32::from(f64::from(nearest).abs() > wide.abs());
        from_f32(f32::from_bits(cut | u32::from(f64::from(nearest) != wide)))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;

    use super::*;
    use crate::fused::cast;

    #[test]
    fn a_double_near_a_midpoint_is_cast_to_the_nearer_16_bit_number() {
        for (dtype, step) in [(DType::F16, 1.0 / 1024.0), (DType::BF16, 1.0 / 128.0)] {
            let doubles = [1.0 + step / 2.0 + 1e-12, 1.0 + step / 2.0, -1.0 - 1.5 * step + 1e-12, 1e300, 1e-300];
            let narrow = cast(Tensor::vector(doubles.to_vec()).view(), dtype).unwrap();
            assert_eq!(*converted::<f64>(narrow.view()), [1.0 + step, 1.0, -1.0 - step, f64::INFINITY, 0.0]);
        }
    }
}
