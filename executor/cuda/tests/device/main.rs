//! Runs programs on a GPU, and compares them with plain evaluation. The GPU is the stand-in, unless `TEST_REAL_GPU` is set.

mod attention;
mod convolutions;
mod copies;
mod harness;
mod narrow;
mod paged;
mod products;
mod projections;
mod replay;
mod sampling;
