//! Runs a stretch of kernels and collectives, with no wait between them.
//!
//! NCCL wants all ranks or none to capture a call, and each to replay the graph of that same capture. So graphs belong
//! to the communicator, under a hash of every rank's outline. All ranks see the same hashes in the same order, and so
//! make the same choices with no more talk.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use millrace_ir::{Error, Result};
use millrace_ops::collective::{Connection, Connector, DeviceStretch, Offer, Peers, Terms};

use super::communicator::{CONNECTING, Communicator, Operation};
use super::exchange::{Endpoint, communicator_of};
use super::recent::Recent;
use super::stream::Graph;
use crate::{Command, table};

/// Ranks pair their lanes in many ways, so a second run says less here than it does for one GPU.
const CAPTURED_RUN: u32 = 3;
/// Of all a communicator's graphs together. Commands would be a better measure, but ranks may differ in those.
const MOST_COLLECTIVES: usize = 1 << 13;
/// A stretch that has run before is given up after so many times as long, beside the time for its bytes.
const SLOWDOWN: u32 = 20;

/// A failed capture may ruin the communicator, which must not happen again in each new epoch.
static HAS_CAPTURE_FAILED: AtomicBool = AtomicBool::new(false);

pub struct JointStretch {
    commands: Vec<Command>,
    /// Each with the number of commands before it.
    collectives: Vec<(usize, Operation)>,
    pub table: Vec<u64>,
    pub outline: [u8; 32],
    schedule: [u8; 32],
}

impl JointStretch {
    pub fn new(mut commands: Vec<Command>, collectives: Vec<(usize, Operation)>) -> Result<Self> {
        if collectives.is_empty() {
            return Err(Error::internal("a joint stretch has no collective"));
        }
        let (mut schedule, mut outline) = (blake3::Hasher::new(), blake3::Hasher::new());
        for (before, operation @ Operation { collective, dtype, parts }) in &collectives {
            let sizes = Vec::from_iter(parts.iter().map(|part| part.bytes));
            schedule.update(format!("{collective:?} {dtype} {sizes:?}").as_bytes());
            outline.update(format!("{before} {operation:?}").as_bytes());
        }
        let (table, outline) = (table::tabulate(&mut commands, true), table::outline(&mut commands, outline));
        table::leave_room(&mut commands);
        Ok(Self { commands, collectives, table, outline, schedule: schedule.finalize().into() })
    }

    /// The commands before each collective, and those after the last.
    fn pieces(&self) -> impl Iterator<Item = (Range<usize>, Option<&Operation>)> {
        let ends = self.collectives.iter().map(|(end, operation)| (*end, Some(operation)));
        let ends = ends.chain([(self.commands.len(), None)]);
        ends.scan(0, |start, (end, operation)| Some((std::mem::replace(start, end)..end, operation)))
    }
}

enum Graphs {
    Whole(Graph),
    /// Of the kernels between collectives. A piece that has none is launched.
    Pieces(Vec<Option<Graph>>),
}

struct Past {
    runs: u32,
    took: Option<Duration>,
    graphs: Graphs,
}

/// What a communicator remembers of its stretches.
pub struct History {
    recent: Recent<Option<Past>>,
    runs: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { recent: Recent::new(), runs: 0 }
    }
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.runs == 0
    }
}

pub struct JointRun<'a> {
    pub endpoint: Endpoint<'a>,
    pub issue: &'a mut dyn FnMut(&[Command]) -> Result<()>,
    pub stretch: &'a JointStretch,
    pub outline: [u8; 32],
    /// Of a kernel or a library. The collectives still run, so that it fails this batch and not the group.
    pub failure: Option<Error>,
}

impl DeviceStretch for JointRun<'_> {
    fn connector(&self) -> &dyn Connector {
        &self.endpoint
    }

    fn offer(&self) -> Offer {
        let (first, may_capture) = (&self.stretch.collectives[0].1, !HAS_CAPTURE_FAILED.load(Ordering::Relaxed));
        Offer {
            first: (first.collective, first.dtype),
            schedule: self.stretch.schedule,
            outline: self.outline,
            may_capture,
        }
    }

    fn run(&mut self, connection: &mut Connection, terms: Terms, peers: &mut dyn Peers) -> Result<()> {
        let communicator = communicator_of(connection)?;
        let History { recent, runs } = &mut communicator.history;
        *runs += 1;
        let past = recent.touch(&terms.outline, *runs).and_then(|(past, _)| past.take());
        let past = past.unwrap_or(Past { runs: 0, took: None, graphs: Graphs::Pieces(Vec::new()) });
        // An abort waits for the graphs, so those of this run have gone by then.
        let past = self.run_after(past, communicator, terms, peers).map_err(|error| communicator.abort(error))?;
        let size = 1 + if past.runs >= CAPTURED_RUN { self.stretch.collectives.len() } else { 0 };
        let History { recent, runs } = &mut communicator.history;
        recent.insert(terms.outline, size, *runs, Some(past));
        recent.trim(MOST_COLLECTIVES);
        Ok(())
    }
}

impl JointRun<'_> {
    fn run_after(&mut self, past: Past, nccl: &Communicator, terms: Terms, peers: &mut dyn Peers) -> Result<Past> {
        let (stream, runs) = (self.endpoint.stream, past.runs.saturating_add(1));
        let for_bytes = nccl.patience_for(self.stretch.collectives.iter().map(|(_, it)| it.bytes()).sum());
        // Nothing says how long the kernels of a new stretch take, so it has as long as its requests do.
        let for_new = peers.deadline().saturating_duration_since(Instant::now()).max(CONNECTING).max(for_bytes);
        let patience = past.took.map_or(for_new, |took| for_bytes + took * SLOWDOWN);
        let mut graphs = past.graphs;
        if runs == CAPTURED_RUN {
            let _limit = nccl.limit(for_new);
            let whole = if terms.may_capture { self.capture_whole(nccl, peers)? } else { None };
            graphs = whole.map_or_else(|| self.capture_pieces(), Graphs::Whole);
        }
        let (_limit, began) = (nccl.limit(patience), Instant::now());
        match &graphs {
            // SAFETY: the outline names the module, the lane's memory and all that libraries touch.
            Graphs::Whole(graph) => unsafe { stream.replay(graph) }?,
            Graphs::Pieces(graphs) => self.launch(graphs, nccl, peers)?,
        }
        nccl.wait_for(stream, &mut || peers.check())?;
        Ok(Past { runs, took: Some(began.elapsed()), graphs })
    }

    fn launch(&mut self, graphs: &[Option<Graph>], nccl: &Communicator, peers: &mut dyn Peers) -> Result<()> {
        let (stream, stretch) = (self.endpoint.stream, self.stretch);
        for (index, (commands, collective)) in stretch.pieces().enumerate() {
            if self.failure.is_none() {
                self.failure = match graphs.get(index) {
                    // SAFETY: as for the whole.
                    Some(Some(graph)) => unsafe { stream.replay(graph) }.err(),
                    _ => (self.issue)(&stretch.commands[commands]).err(),
                };
            }
            collective.map_or(Ok(()), |operation| nccl.enqueue(stream, operation, &mut || peers.check()))?;
        }
        Ok(())
    }

    /// `None` if it fails on any rank.
    fn capture_whole(&mut self, nccl: &Communicator, peers: &mut dyn Peers) -> Result<Option<Graph>> {
        let (stream, stretch, mut is_peer_lost) = (self.endpoint.stream, self.stretch, false);
        let graph = stream.capture(|| {
            stretch.pieces().try_for_each(|(commands, collective)| {
                (self.issue)(&stretch.commands[commands])?;
                let watch = &mut || peers.check().inspect_err(|_| is_peer_lost = true);
                collective.map_or(Ok(()), |operation| nccl.enqueue(stream, operation, watch))
            })
        });
        if let Some(error) = graph.as_ref().err().filter(|_| !is_peer_lost) {
            tracing::warn!(%error, "leaving collectives out of CUDA graphs from now on");
            HAS_CAPTURE_FAILED.store(true, Ordering::Relaxed);
        }
        let have_all = peers.all_say(graph.is_ok())?;
        Ok(graph.ok().filter(|_| have_all))
    }

    /// All are made before any collective is enqueued, since making one may wait for the GPU.
    fn capture_pieces(&mut self) -> Graphs {
        let (stream, stretch) = (self.endpoint.stream, self.stretch);
        let capture = |(commands, _): (Range<usize>, _)| {
            let commands = Some(&stretch.commands[commands]).filter(|commands| commands.len() > 1)?;
            stream.capture(|| (self.issue)(commands)).ok()
        };
        Graphs::Pieces(stretch.pieces().map(capture).collect())
    }
}
