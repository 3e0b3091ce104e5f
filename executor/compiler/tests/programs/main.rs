//! Whole programs through the importer, the compiler, the runtime and the CPU back end.

mod batches;
mod blocks;
mod caches;
mod collectives;
mod composites;
mod constant_steps;
mod devices;
mod edges;
mod group;
mod harness;
mod interrupts;
mod limits;
mod mock_device;
mod patterns;
mod poison;
mod rewritten;
mod semantics;
mod sharding;
mod transformers;
