//! Whole programs through the importer, the compiler, the runtime and the CPU back end.

mod attention;
mod calls;
mod collectives;
mod composites;
mod edges;
mod encodings;
mod halves;
mod integers;
mod limits;
mod paging;
mod patterns;
mod precision;
mod quantize;
mod rewritten;
mod sharding;
mod transformers;
