//! A step as the GPU runs it.

use std::sync::Arc;

use millrace_ir::{DType, Error, Result, View};
use millrace_ops::collective::Collective;
use millrace_ops::number::{Number, converted};
use millrace_runtime::Packing;

use crate::command::{Address, Argument, Launch};
use crate::source::BYTES;
use crate::{Command, Source};

/// Row-major, and aligned at least to an element. A packed operand has its own shape and the packed bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceTensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Never read if the tensor is empty.
    pub address: Address,
}

impl DeviceTensor {
    pub(crate) fn len(&self) -> usize {
        if self.shape.contains(&0) { 0 } else { self.shape.iter().product() }
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    pub(crate) fn reshaped(&self, shape: Vec<usize>) -> Self {
        Self { shape, ..*self }
    }

    /// The address of the element at this offset.
    pub(crate) fn at(&self, offset: usize) -> Address {
        self.address + (offset * self.dtype.size()) as Address
    }
}

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    Device(DeviceTensor),
    /// One of [`millrace_ir::Target::host_operands`].
    Host(View<'a>),
}

/// One run of a step: for one request, or for the rows of a merged group.
///
/// The operator's inference has accepted the operands and given the results' shapes. No result overlaps an operand.
#[derive(Clone, Debug)]
pub struct Call<'a> {
    pub operands: Vec<Option<Operand<'a>>>,
    pub results: Vec<DeviceTensor>,
    /// The request's [`crate::Fault`] record. A merged step never writes it.
    pub fault: Address,
    /// As [`millrace_runtime::DeviceCall::padded_rows`].
    pub padded_rows: Option<usize>,
    /// For a step that writes a resident value.
    pub cache: Option<Address>,
}

impl<'a> Call<'a> {
    pub(crate) fn optional(&self, index: usize) -> Option<&DeviceTensor> {
        if let Some(Some(Operand::Device(tensor))) = self.operands.get(index) { Some(tensor) } else { None }
    }

    pub(crate) fn tensor(&self, index: usize) -> Result<&DeviceTensor> {
        self.optional(index).ok_or_else(|| Error::internal(format!("input {index} is not on the GPU")))
    }

    pub(crate) fn integers(&self, index: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.host(index)?.map(|view| converted::<i64>(view).into_owned()))
    }

    /// The one element of a host operand, or zero if it is left out.
    pub(crate) fn scalar<T: Number>(&self, index: usize) -> Result<T> {
        Ok(self.host(index)?.and_then(|view| converted::<T>(view).first().copied()).unwrap_or(T::ZERO))
    }

    pub(crate) fn host(&self, index: usize) -> Result<Option<View<'a>>> {
        match self.operands.get(index) {
            Some(Some(Operand::Host(view))) => Ok(Some(*view)),
            Some(Some(Operand::Device(_))) => Err(Error::internal(format!("input {index} is not on the host"))),
            _ => Ok(None),
        }
    }
}

type Emit = dyn Fn(&Call<'_>, &mut Stream) -> Result<()> + Send + Sync;

pub struct Lowered {
    sources: Vec<Source>,
    pub(crate) packing: Option<Arc<dyn Packing>>,
    pub(crate) pads_rows: bool,
    /// For a step that launches nothing, and whose tensors its group exchanges.
    pub(crate) collective: Option<Collective>,
    emit: Box<Emit>,
}

impl Lowered {
    /// `emit` gives the commands of one call.
    pub(crate) fn new(
        sources: Vec<Source>,
        emit: impl Fn(&Call<'_>, &mut Stream) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { sources, packing: None, pads_rows: false, collective: None, emit: Box::new(emit) }
    }

    pub(crate) fn exchanging(collective: Collective) -> Self {
        let alone = |_: &Call<'_>, _: &mut Stream| Err(Error::internal("a collective was launched without its group"));
        Self { collective: Some(collective), ..Self::new(Vec::new(), alone) }
    }

    /// For a step that gives a library [`Call::padded_rows`], so that batches of other shapes make the same call.
    pub(crate) fn padding_rows(self) -> Self {
        Self { pads_rows: true, ..self }
    }

    /// Every kernel that [`Self::commands`] may launch, for [`crate::program`].
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// How one constant operand must be laid out on the device.
    pub fn packing(&self) -> Option<Arc<dyn Packing>> {
        self.packing.clone()
    }

    /// The work of these calls, to be run in order on one stream, and the bytes of scratch memory that it needs.
    /// Calls share a launch wherever they have the same kernel at the same stage.
    ///
    /// `step` is what a fault will name. `scratch` is aligned to 256 bytes, and is free again after the last command.
    pub fn commands(&self, calls: &[Call<'_>], step: u32, scratch: Address) -> Result<(Vec<Command>, usize)> {
        let mut stream = Stream { commands: Vec::new(), step, scratch, scratch_used: 0 };
        let (mut stages, mut scratch_bytes) = (Vec::<Vec<Command>>::new(), 0);
        let mut apart = Vec::new();
        for call in calls.iter().filter(|call| call.results.iter().any(|result| result.len() > 0)) {
            let start = stream.scratch_used;
            (self.emit)(call, &mut stream)?;
            scratch_bytes = scratch_bytes.max(stream.scratch_used);
            if stream.commands.iter().any(|command| !matches!(command, Command::Launch(_))) {
                // A library takes one call at a time, so these run whole, before the others, and can reuse scratch.
                apart.append(&mut stream.commands);
                stream.scratch_used = start;
            }
            stages.resize_with(stages.len().max(stream.commands.len()), Vec::new);
            stages.iter_mut().zip(stream.commands.drain(..)).for_each(|(stage, command)| join(stage, command));
        }
        apart.extend(stages.into_iter().flatten());
        Ok((apart, scratch_bytes))
    }
}

fn join(stage: &mut Vec<Command>, command: Command) {
    for known in stage.iter_mut() {
        if let (Command::Launch(known), Command::Launch(launch)) = (known, &command)
            && known.kernel == launch.kernel
        {
            (known.calls, known.blocks) = (known.calls + launch.calls, known.blocks.max(launch.blocks));
            return known.words.extend(&launch.words);
        }
    }
    stage.push(command);
}

/// Enough to fill any device many times over. Kernels stride over the work that is left.
pub(crate) const MAX_BLOCKS: usize = 1 << 20;

/// Collects a step's commands.
pub(crate) struct Stream {
    pub commands: Vec<Command>,
    pub step: u32,
    scratch: Address,
    scratch_used: usize,
}

impl Stream {
    pub fn scratch(&mut self, dtype: DType, shape: Vec<usize>) -> Result<DeviceTensor> {
        let start = self.scratch_used.next_multiple_of(256);
        self.scratch_used = start + millrace_ir::byte_size(dtype, &shape)?;
        Ok(DeviceTensor { dtype, shape, address: self.scratch + start as Address })
    }

    /// Launches a kernel in which a block takes one of `items` at a time.
    pub fn launch_blocks(&mut self, kernel: &Source, items: usize, arguments: Vec<Argument>) {
        if items > 0 {
            let mut words = Vec::with_capacity(arguments.len());
            arguments.into_iter().for_each(|argument| argument.append_to(&mut words));
            let (threads, blocks) = (kernel.threads as u32, items.min(MAX_BLOCKS) as u32);
            let launch = Launch { kernel: kernel.name.clone(), threads, blocks, calls: 1, words, entry: None };
            self.commands.push(Command::Launch(launch));
        }
    }

    /// Launches a kernel in which a thread takes one of `items` at a time.
    pub fn launch(&mut self, kernel: &Source, items: usize, arguments: Vec<Argument>) {
        self.launch_blocks(kernel, items.div_ceil(kernel.threads), arguments);
    }

    /// Launches a kernel in which a team of threads takes one of `rows` at a time.
    pub fn launch_teams(&mut self, kernel: &Source, rows: usize, team: usize, arguments: Vec<Argument>) {
        self.launch_blocks(kernel, rows.div_ceil(kernel.threads / team), arguments);
    }

    pub fn copy(&mut self, from: Address, to: Address, bytes: usize) {
        let arguments = vec![Argument::Pointer(to), Argument::Pointer(from), Argument::Int(bytes as i64)];
        self.launch(&BYTES, bytes.div_ceil(16), arguments);
    }

    pub fn zero(&mut self, tensor: &DeviceTensor) {
        self.copy(0, tensor.address, tensor.size_bytes());
    }

    /// The commands that `emit` gives, kept out of this stream.
    pub fn aside(&mut self, emit: impl FnOnce(&mut Self) -> Result<()>) -> Result<Vec<Command>> {
        let start = self.commands.len();
        emit(self)?;
        Ok(self.commands.split_off(start))
    }
}
