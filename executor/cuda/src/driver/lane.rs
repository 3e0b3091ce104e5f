//! One stream with all that it keeps between runs: arenas, scratch memory, staging and graphs.

mod drafts;

use std::sync::Arc;

use millrace_ir::{Error, ErrorKind, Result};
use millrace_runtime::{Model, StretchKey, poison};

use super::gpu::Gpu;
use super::graphs::{Advice, Graphs, Recalled};
use super::issuer::{Code, Issuer};
use super::memory::DeviceMemory;
use super::mirror::Mirror;
use super::staging::Staging;
use super::stream::{Graph, Stream};
use crate::command::Address;
use crate::{Call, Command, Lowered, table};

const SMALLEST_BLOCK: usize = 64 << 10;

/// Fewer commands than this are launched as quickly as a graph of them.
const SMALLEST_GRAPH: usize = 2;

/// Launches that are held back, to be replayed or captured together.
struct Stretch {
    /// `None` once some have gone ahead of the others.
    key: Option<StretchKey>,
    is_frequent: bool,
    commands: Vec<Command>,
}

struct Captured {
    graph: Graph,
    /// For the graph of one set of shapes, the arguments of its launches that serve several calls.
    table: Arc<[u64]>,
}

/// One thread uses it at a time, with its context bound.
pub struct Lane {
    graphs: Graphs<Captured>,
    stretch: Option<Stretch>,
    drafts: drafts::Drafts,
    /// Set when work that had been accepted was lost. The next wait reports it, in place of any result.
    spoiled: Option<Error>,
    lent: Vec<DeviceMemory>,
    /// Only this stream has used these, so they can be lent again without waiting for it.
    spare: Vec<DeviceMemory>,
    scratch: Option<DeviceMemory>,
    /// The arguments of the launches that were enqueued last.
    table: Mirror,
    pub staging: Staging,
    issuer: Issuer,
    stream: Stream,
}

impl Lane {
    /// It holds no memory until it is [prepared](Self::prepare).
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let stream = Stream::new(&gpu.context)?;
        Ok(Self {
            graphs: Graphs::new(),
            stretch: None,
            drafts: drafts::Drafts::new(),
            spoiled: None,
            lent: Vec::new(),
            spare: Vec::new(),
            scratch: None,
            table: Mirror::default(),
            staging: Staging::default(),
            issuer: Issuer::new(gpu).or_else(|error| blame(&stream, error))?,
            stream,
        })
    }

    /// Comes before each use.
    pub fn prepare(&mut self, gpu: &Gpu) -> Result<()> {
        self.issuer.obtain_workspace(gpu)
    }

    /// On the GPU.
    pub fn holds_memory(&self) -> bool {
        self.issuer.has_workspace()
    }

    /// For an idle lane. It keeps the libraries' handles, since destroying one breaks other threads' captures.
    pub fn free_memory(&mut self) {
        // A GPU that cannot be bound runs nothing, and its memory is still taken off the account.
        let _ = self.stream.context.bind();
        self.graphs = Graphs::new();
        (self.spare, self.scratch, self.table) = Default::default();
        self.issuer.free_workspace();
    }

    /// Puts a model's weights on the GPU, ready for any stream.
    pub fn load(&mut self, gpu: &Gpu, model: &Model) -> Result<DeviceMemory> {
        let memory = self.obtain(gpu, model.device_weights().len())?;
        let sent = model.read_device_weights(|offset, part| self.upload(gpu, part, memory.address + offset as Address));
        self.staging.finish(gpu, &self.stream, sent, &mut |_| {}).map(|()| memory)
    }

    /// For work that bypasses the lane, after all that it has been given.
    pub fn stream(&mut self) -> Result<&Stream> {
        self.flush().map(|()| &self.stream)
    }

    pub fn allocate(&mut self, gpu: &Gpu, bytes: usize) -> Result<Address> {
        // With a byte to spare, no copy that continues another can span two blocks.
        let bytes = bytes.saturating_add(1);
        let fitting = self.spare.iter().enumerate().filter(|(_, block)| block.len >= bytes);
        let block = match fitting.min_by_key(|(_, block)| (block.len, block.address)) {
            Some((best, _)) => self.spare.swap_remove(best),
            None => {
                if !self.spare.is_empty() {
                    self.forget_addresses()?;
                    self.spare.clear();
                }
                self.obtain_with_headroom(gpu, bytes)?
            }
        };
        let address = block.address;
        self.lent.push(block);
        self.poison(address, bytes).inspect_err(|_| self.free(address))?;
        Ok(address)
    }

    /// In a debug build, hides what earlier runs left in a block and in the scratch memory.
    fn poison(&mut self, address: Address, bytes: usize) -> Result<()> {
        if !poison::IS_ON {
            return Ok(());
        }
        self.flush()?;
        self.stream.fill(address, poison::BYTE, bytes)?;
        self.scratch.iter().try_for_each(|scratch| self.stream.fill(scratch.address, poison::BYTE, scratch.len))
    }

    pub fn free(&mut self, address: Address) {
        self.spare.extend(self.lent.extract_if(.., |block| block.address == address));
    }

    fn scratch(&self) -> (Address, usize) {
        self.scratch.as_ref().map_or((0, 0), |scratch| (scratch.address, scratch.len))
    }

    fn grow_scratch(&mut self, gpu: &Gpu, code: Code<'_>, bytes: usize) -> Result<()> {
        if self.scratch.is_some() {
            if let Some(stretch) = &mut self.stretch {
                stretch.key = None;
                let commands = std::mem::take(&mut stretch.commands);
                let issued = self.issue(gpu, code, commands);
                self.vital(issued)?;
            }
            self.forget_addresses()?;
            self.scratch = None;
        }
        self.scratch = Some(self.obtain_with_headroom(gpu, bytes)?);
        Ok(())
    }

    /// While memory is plentiful, slowly growing requests are spared an allocation each, and keep their graphs.
    fn obtain_with_headroom(&mut self, gpu: &Gpu, bytes: usize) -> Result<DeviceMemory> {
        let roomy = bytes.saturating_add(bytes / 2).max(SMALLEST_BLOCK);
        let is_plentiful = gpu.context.used().saturating_add(roomy) <= gpu.context.limit / 2;
        self.obtain(gpu, if is_plentiful { roomy } else { bytes })
    }

    /// Gives up this lane's idle memory before anybody else's.
    fn obtain(&mut self, gpu: &Gpu, bytes: usize) -> Result<DeviceMemory> {
        let has_idle = !self.spare.is_empty() || self.scratch.is_some();
        if has_idle && bytes <= gpu.context.limit {
            if gpu.context.used() + bytes <= gpu.context.limit {
                match gpu.allocate(bytes) {
                    Err(error) if matches!(error.kind, ErrorKind::TooLarge | ErrorKind::NoRoom) => {}
                    outcome => return outcome,
                }
            }
            self.forget_addresses()?;
            (self.spare, self.scratch) = (Vec::new(), None);
        }
        gpu.allocate(bytes)
    }

    /// Comes before freeing memory that enqueued work or a graph may name.
    fn forget_addresses(&mut self) -> Result<()> {
        self.flush()?;
        self.stream.wait()?;
        self.graphs = Graphs::new();
        Ok(())
    }

    pub fn fill(&mut self, address: Address, byte: u8, bytes: usize) -> Result<()> {
        self.flush()?;
        self.stream.fill(address, byte, bytes)
    }

    /// For a mirror that no work in flight reads.
    pub fn write_mirror(&mut self, gpu: &Gpu, mirror: &mut Mirror, words: &[u64]) -> Result<()> {
        self.flush()?;
        mirror.write(gpu, &mut self.staging, &self.stream, words)
    }

    pub fn upload(&mut self, gpu: &Gpu, from: &[u8], to: Address) -> Result<()> {
        self.staging.upload(gpu, &self.stream, from, to)
    }

    pub fn download(&mut self, gpu: &Gpu, from: Address, bytes: usize) -> Result<()> {
        self.staging.download(gpu, &self.stream, from, bytes)
    }

    /// `key` must tell apart all stretches with different commands, for as long as this lane frees no memory.
    pub fn replay(&mut self, gpu: &Gpu, key: StretchKey) -> Result<bool> {
        self.flush()?;
        let recalled = self.graphs.recall(&key);
        let (graph, table) = match &recalled {
            Recalled::Own(own) => (&own.graph, &own.table),
            Recalled::Shared(shared, table) => (&shared.graph, table),
            Recalled::Frequent | Recalled::Unknown => {
                let is_frequent = matches!(recalled, Recalled::Frequent);
                self.stretch = Some(Stretch { key: Some(key), is_frequent, commands: Vec::new() });
                return Ok(false);
            }
        };
        // The table has been written before, so it fits.
        self.table.write(gpu, &mut self.staging, &self.stream, table)?;
        // SAFETY: the key names the module and the weights, and graphs go before any of this lane's memory does.
        unsafe { self.stream.replay(graph) }.map(|()| true)
    }

    pub fn launch(&mut self, gpu: &Gpu, code: Code<'_>, kernel: &Lowered, step: u32, calls: &[Call<'_>]) -> Result<()> {
        let (mut commands, scratch_bytes) = kernel.commands(calls, step, self.scratch().0)?;
        if scratch_bytes > self.scratch().1 {
            self.grow_scratch(gpu, code, scratch_bytes)?;
            commands = kernel.commands(calls, step, self.scratch().0)?.0;
        }
        match &mut self.stretch {
            Some(stretch) => stretch.commands.extend(commands),
            None => self.issue(gpu, code, commands)?,
        }
        Ok(())
    }

    pub fn submit(&mut self, gpu: &Gpu, code: Code<'_>, is_whole: bool) -> Result<()> {
        let stretch = self.stretch.take();
        self.flush()?;
        let Some(Stretch { key, is_frequent, mut commands }) = stretch else { return Ok(()) };
        let Some(key) = key.filter(|_| is_whole && commands.len() >= SMALLEST_GRAPH) else {
            return self.issue(gpu, code, commands);
        };
        let table = table::tabulate(&mut commands, !is_frequent);
        self.write_table(gpu, &table)?;
        if is_frequent {
            return self.capture(code, key, &commands, table.into());
        }
        let outline = table::outline(&mut commands, code.hasher());
        match self.graphs.advise(key, outline, table.into()) {
            // SAFETY: the outline names the module and all that libraries touch, and the table has the rest.
            Advice::Replay(graph) => unsafe { self.stream.replay(&graph.graph) },
            Advice::Launch => self.issue_listed(code, &commands),
            Advice::Capture => {
                table::leave_room(&mut commands);
                self.capture(code, outline, &commands, Arc::default())
            }
        }
    }

    /// Runs the commands: as a graph if one can be made, which is kept.
    fn capture(&mut self, code: Code<'_>, key: StretchKey, commands: &[Command], table: Arc<[u64]>) -> Result<()> {
        let (address, Self { stream, issuer, .. }) = (self.table.address(), &mut *self);
        let graph = stream.capture(|| issuer.issue(stream, code, address, commands));
        let warn = |error: &Error| tracing::warn!(%error, "launching kernels one by one in place of a CUDA graph");
        let graph = graph.inspect_err(warn).ok();
        let outcome = match &graph {
            // SAFETY: it was captured just now.
            Some(graph) => unsafe { self.stream.replay(graph) },
            None => self.issue_listed(code, commands),
        };
        self.graphs.note_capture(key, graph.map(|graph| Captured { graph, table }), commands.len());
        outcome
    }

    fn write_table(&mut self, gpu: &Gpu, table: &[u64]) -> Result<()> {
        if self.table.must_grow(table.len()) && self.table.address() != 0 {
            self.forget_addresses()?;
        }
        self.flush()?;
        self.table.write(gpu, &mut self.staging, &self.stream, table)
    }

    fn issue(&mut self, gpu: &Gpu, code: Code<'_>, mut commands: Vec<Command>) -> Result<()> {
        self.write_table(gpu, &table::tabulate(&mut commands, false))?;
        self.issue_listed(code, &commands)
    }

    /// For commands whose table has been written.
    fn issue_listed(&mut self, code: Code<'_>, commands: &[Command]) -> Result<()> {
        let issued = self.issuer.issue(&self.stream, code, self.table.address(), commands);
        issued.or_else(|error| blame(&self.stream, error))
    }

    pub fn wait(&mut self, gpu: &Gpu, deliver: &mut dyn FnMut(&[u8])) -> Result<()> {
        let so_far = self.spoiled.take().map_or(Ok(()), Err);
        let outcome = self.staging.finish(gpu, &self.stream, so_far, deliver);
        self.graphs.end_run();
        outcome
    }

    fn flush(&mut self) -> Result<()> {
        let flushed = self.staging.flush(&self.stream);
        self.vital(flushed)
    }

    /// For the outcome of work that other requests than the caller's depend on.
    fn vital(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| self.spoiled = Some(error.clone()))
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // After a panic, work may be in flight. A GPU that cannot be waited for runs none.
        let _ = self.stream.context.bind().and_then(|()| self.stream.wait());
    }
}

/// A library does not say whether it failed because the GPU has, but the stream does.
fn blame<T>(stream: &Stream, error: Error) -> Result<T> {
    stream.wait().and(Err(error))
}
