//! How compiled programs run: alone, in batches, in blocks and across devices.

mod batches;
mod blocks;
mod constant_steps;
mod devices;
mod interrupts;
mod poison;
mod resident;
mod semantics;
mod stages;
