//! Turns commands into calls on one stream.

use millrace_ir::{Error, Result};

use super::Precision;
use super::blas::Blas;
use super::dnn::Dnn;
use super::gpu::Gpu;
use super::memory::DeviceMemory;
use super::module::Module;
use super::stream::Stream;
use crate::Command;
use crate::command::{Address, Product, ProductFusion};

/// More than cuBLASLt asks for on any GPU, and enough for cuDNN's quick algorithms at usual sizes.
const LARGEST_WORKSPACE: usize = 128 << 20;

/// What commands need from the plan that they belong to.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    pub module: &'a Module,
    pub precision: Precision,
    /// Of the program and of its weights' upload.
    pub serials: [u64; 2],
}

impl Code<'_> {
    /// The start of every key of a graph, so that none outlives what it names.
    pub fn hasher(&self) -> blake3::Hasher {
        let mut hasher = blake3::Hasher::new();
        hasher.update(bytemuck::bytes_of(&self.serials)).update(&[self.precision as u8]);
        hasher
    }
}

/// The libraries' handles for one stream, and the memory that they work in.
pub struct Issuer {
    blas: Blas,
    dnn: Dnn,
    workspace: Option<DeviceMemory>,
}

impl Issuer {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { blas: Blas::new()?, dnn: Dnn::new(gpu.has_dnn), workspace: None })
    }

    /// It has the same size every time, so the algorithms that were chosen for it stay good.
    pub fn obtain_workspace(&mut self, gpu: &Gpu) -> Result<()> {
        if self.workspace.is_none() {
            let bytes = (gpu.context.limit / 256).min(LARGEST_WORKSPACE).next_multiple_of(256);
            self.workspace = Some(gpu.allocate(bytes)?);
        }
        Ok(())
    }

    pub fn has_workspace(&self) -> bool {
        self.workspace.is_some()
    }

    /// No work or graph that names it may be left.
    pub fn free_workspace(&mut self) {
        self.workspace = None;
    }

    /// `stream` is the same every time.
    pub fn issue(&mut self, stream: &Stream, code: Code<'_>, table: Address, commands: &[Command]) -> Result<()> {
        commands.iter().try_for_each(|command| match command {
            // SAFETY: lowering writes a launch together with its kernel, from memory that the run holds.
            Command::Launch(launch) => unsafe { code.module.launch(stream, launch, table) },
            Command::Product(Product { multiplication, fusion, then, instead }) => {
                let (precision, workspace) = (code.precision, lent(&self.workspace)?);
                let mut multiply = |fusion| self.blas.multiply(stream, multiplication, fusion, precision, workspace);
                let allowed = fusion.filter(|fusion| fusion.activation.is_none() || precision != Precision::Exact);
                if allowed.map_or(Ok(false), &mut multiply)? {
                    return Ok(());
                }
                if !multiply(ProductFusion::default())? {
                    self.issue(stream, code, table, instead)?;
                }
                self.issue(stream, code, table, then)
            }
            Command::Convolution(convolution) => {
                let left = self.dnn.convolve(stream, convolution, code.precision, lent(&self.workspace)?)?;
                self.issue(stream, code, table, left)
            }
        })
    }
}

fn lent(workspace: &Option<DeviceMemory>) -> Result<&DeviceMemory> {
    workspace.as_ref().ok_or_else(|| Error::internal("a lane was used before it was prepared"))
}
