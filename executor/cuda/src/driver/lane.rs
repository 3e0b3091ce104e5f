//! One stream with all that it keeps between runs: arenas, scratch memory, staging and graphs.

use millrace_ir::{Error, ErrorKind, Result};
use millrace_runtime::poison;

use super::gpu::Gpu;
use super::graphs::{Advice, Graphs};
use super::issuer::{Code, Issuer};
use super::memory::DeviceMemory;
use super::staging::Staging;
use super::stream::{Graph, Stream};
use crate::Command;
use crate::command::Address;

const SMALLEST_BLOCK: usize = 64 << 10;

/// Fewer commands than this are launched as quickly as a graph of them.
const SMALLEST_GRAPH: usize = 2;

/// Launches that may be replayed.
struct Stretch {
    key: Vec<u64>,
    /// The commands so far, if they are held back to be captured.
    held: Option<Vec<Command>>,
}

/// One thread uses it at a time, with its context bound.
pub struct Lane {
    graphs: Graphs<Graph>,
    stretch: Option<Stretch>,
    /// Set when work that had been accepted was lost. The next wait reports it, in place of any result.
    spoiled: Option<Error>,
    lent: Vec<DeviceMemory>,
    /// Only this stream has used these, so they can be lent again without waiting for it.
    spare: Vec<DeviceMemory>,
    scratch: Option<DeviceMemory>,
    pub staging: Staging,
    issuer: Issuer,
    stream: Stream,
}

impl Lane {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self {
            graphs: Graphs::new(),
            stretch: None,
            spoiled: None,
            lent: Vec::new(),
            spare: Vec::new(),
            scratch: None,
            staging: Staging::default(),
            issuer: Issuer::new(gpu)?,
            stream: Stream::new(&gpu.context)?,
        })
    }

    /// Puts weights on the GPU, ready for any stream.
    pub fn load(&mut self, gpu: &Gpu, weights: &[u8]) -> Result<DeviceMemory> {
        let memory = self.obtain(gpu, weights.len())?;
        self.stream.write(weights, memory.address).map(|()| memory)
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

    /// Memory that is free again after the next commands.
    pub fn scratch(&mut self, gpu: &Gpu, code: Code<'_>, bytes: usize) -> Result<Address> {
        if bytes > self.scratch.as_ref().map_or(0, |scratch| scratch.len) {
            if let Some(held) = self.stretch.as_mut().and_then(|stretch| stretch.held.take()) {
                let issued = self.issue(code, &held);
                self.vital(issued)?;
            }
            if self.scratch.is_some() {
                self.forget_addresses()?;
                self.scratch = None;
            }
            self.scratch = Some(self.obtain_with_headroom(gpu, bytes)?);
        }
        Ok(self.scratch.as_ref().map_or(0, |scratch| scratch.address))
    }

    /// While memory is plentiful, slowly growing requests are spared an allocation each, and keep their graphs.
    fn obtain_with_headroom(&mut self, gpu: &Gpu, bytes: usize) -> Result<DeviceMemory> {
        let roomy = bytes.saturating_add(bytes / 4).max(SMALLEST_BLOCK);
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

    pub fn zero(&mut self, address: Address, bytes: usize) -> Result<()> {
        self.flush()?;
        self.stream.fill(address, 0, bytes)
    }

    pub fn upload(&mut self, gpu: &Gpu, from: &[u8], to: Address) -> Result<()> {
        self.staging.reserve(gpu, from.len())?;
        let added = self.staging.upload(&self.stream, from, to);
        self.vital(added)
    }

    pub fn download(&mut self, gpu: &Gpu, from: Address, bytes: usize) -> Result<()> {
        self.staging.reserve(gpu, bytes)?;
        let added = self.staging.download(&self.stream, from, bytes);
        self.vital(added)
    }

    /// `key` must tell apart all stretches with different commands, for as long as this lane frees no memory.
    pub fn replay(&mut self, key: Vec<u64>) -> Result<bool> {
        self.flush()?;
        let held = match self.graphs.advise(&key) {
            // SAFETY: the key names the module and the weights, and graphs go before any of this lane's memory does.
            Advice::Replay(graph) => return unsafe { self.stream.replay(graph) }.map(|()| true),
            Advice::Capture => Some(Vec::new()),
            Advice::Launch => None,
        };
        self.stretch = Some(Stretch { key, held });
        Ok(false)
    }

    pub fn enqueue(&mut self, code: Code<'_>, commands: Vec<Command>) -> Result<()> {
        match &mut self.stretch {
            Some(Stretch { held: Some(held), .. }) => held.extend(commands),
            _ => self.issue(code, &commands)?,
        }
        Ok(())
    }

    pub fn submit(&mut self, code: Code<'_>, is_whole: bool) -> Result<()> {
        let stretch = self.stretch.take();
        self.flush()?;
        match stretch {
            Some(Stretch { key, held: Some(held) }) if is_whole => return self.capture(code, key, &held),
            Some(Stretch { held: Some(held), .. }) => return self.issue(code, &held),
            Some(Stretch { key, held: None }) if is_whole => self.graphs.note_launch(key),
            _ => {}
        }
        Ok(())
    }

    /// Runs the commands: as a graph if one can be made, which is kept.
    fn capture(&mut self, code: Code<'_>, key: Vec<u64>, commands: &[Command]) -> Result<()> {
        let Self { stream, issuer, .. } = self;
        let graph = (commands.len() >= SMALLEST_GRAPH).then(|| stream.capture(|| issuer.issue(stream, code, commands)));
        let warn = |error: &Error| tracing::warn!(%error, "launching kernels one by one in place of a CUDA graph");
        let graph = graph.and_then(|graph| graph.inspect_err(warn).ok());
        let outcome = match &graph {
            // SAFETY: it was captured just now.
            Some(graph) => unsafe { self.stream.replay(graph) },
            None => self.issue(code, commands),
        };
        self.graphs.note_capture(key, graph);
        outcome
    }

    fn issue(&mut self, code: Code<'_>, commands: &[Command]) -> Result<()> {
        self.flush()?;
        // A library does not say whether it failed because the GPU has, but the stream does.
        self.issuer.issue(&self.stream, code, commands).or_else(|error| self.stream.wait().and(Err(error)))
    }

    pub fn wait(&mut self, deliver: &mut dyn FnMut(&[u8])) -> Result<()> {
        let so_far = self.spoiled.take().map_or(Ok(()), Err);
        let outcome = self.staging.finish(&self.stream, so_far, deliver);
        self.graphs.prune();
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
