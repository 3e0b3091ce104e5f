//! Turns commands into calls on one stream.

use millrace_ir::Result;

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
    dnn: Option<Dnn>,
    /// cuDNN takes long to start, so that waits for the first convolution.
    may_start_dnn: bool,
    workspace: DeviceMemory,
}

impl Issuer {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let workspace = gpu.allocate((gpu.context.limit / 256).min(LARGEST_WORKSPACE).next_multiple_of(256))?;
        Ok(Self { blas: Blas::new()?, dnn: None, may_start_dnn: gpu.has_dnn, workspace })
    }

    /// `stream` is the same every time.
    pub fn issue(&mut self, stream: &Stream, code: Code<'_>, table: Address, commands: &[Command]) -> Result<()> {
        commands.iter().try_for_each(|command| match command {
            // SAFETY: lowering writes a launch together with its kernel, from memory that the run holds.
            Command::Launch(launch) => unsafe { code.module.launch(stream, launch, table) },
            Command::Product(Product { multiplication, fusion, then, instead }) => {
                let Code { precision, .. } = code;
                let mut multiply =
                    |fusion| self.blas.multiply(stream, multiplication, fusion, precision, &self.workspace);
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
                if std::mem::take(&mut self.may_start_dnn) {
                    let warn =
                        |reason: &String| tracing::warn!(reason, "using Millrace's convolution in place of cuDNN's");
                    self.dnn = Dnn::new(stream).inspect_err(warn).ok();
                }
                let taken =
                    self.dnn.as_mut().is_some_and(|dnn| dnn.convolve(convolution, code.precision, &self.workspace));
                self.issue(stream, code, table, if taken { &convolution.then } else { &convolution.instead })
            }
        })
    }
}
