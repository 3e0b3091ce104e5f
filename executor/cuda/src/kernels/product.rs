//! Matrix products. cuBLASLt computes the large ones, and our own kernels those that it is poor at or refuses.

mod few_rows;
mod integer;
mod library;
mod linear;
mod matmul;
#[cfg(test)]
pub mod tests;
mod weights;

pub use self::integer::{matmul_integer, quantize_dynamically, quantized_linear, quantized_matmul};
pub use self::library::Multiplier;
pub use self::linear::{linear, lookup};
pub use self::matmul::{gemm, matmul};
