//! Checkpoints are imported, compiled and run, in one executable so that it is linked once.

mod against_transformers;
mod files;
mod sharded;
mod speech;
mod steps;

use std::sync::Arc;

use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{Program, Result};
use millrace_runtime::{Model, Prepared};

fn load(program: &Program) -> Result<Model> {
    let plan = compile(program, &Options::default(), &CpuTarget)?;
    Prepared::new(Arc::new(plan), &Cpu::new(1))?.load_in_memory(program)
}
