//! What a group asks of a device that holds a collective's tensors.

use std::any::Any;
use std::time::Instant;

use millrace_ir::{DType, Result};

use super::Collective;

/// Asked now and then during a wait, which ends with its error.
pub type Watch<'a> = dyn FnMut() -> Result<()> + 'a;

/// A watch that another thread may ask, for as long as a connection lasts.
pub type ThreadWatch = Box<dyn Fn() -> Result<()> + Send>;

/// One rank's end of a connection between the devices of a group. Dropping it closes it.
pub type Connection = Box<dyn Any + Send>;

/// A device's library for exchanging tensors with other devices, such as NCCL.
pub trait Connector {
    /// The library's name and version, or why it cannot be used.
    fn library(&self) -> Result<String>;

    /// What one rank makes and all pass to [`Self::connect`].
    fn new_id(&self) -> Result<Vec<u8>>;

    /// Joins the other ranks, and checks a trial all-reduce with them. The connection is closed once `lasts` fails.
    fn connect(
        &self,
        id: &[u8],
        rank: usize,
        ranks: usize,
        lasts: ThreadWatch,
        watch: &mut Watch<'_>,
    ) -> Result<Connection>;
}

/// One collective's operands and results, for several requests, which are called *parts* and numbered from 0.
///
/// Devices exchange them directly, or else the group reads and writes them. Every call returns with the device's work
/// done.
pub trait DeviceTensors {
    fn connector(&self) -> &dyn Connector;

    /// All ranks call this with the same parts, and none while its device is in another such call, since two could
    /// each hold up the other. After an error the connection is closed.
    fn exchange(&mut self, connection: &mut Connection, parts: &[usize], watch: &mut Watch<'_>) -> Result<()>;

    fn read_operand(&mut self, part: usize, into: &mut [u8]) -> Result<()>;

    fn write_result(&mut self, part: usize, from: &[u8]) -> Result<()>;
}

/// A stretch of kernels and collectives that a device has made ready, so that nothing can keep it from the collectives.
pub trait DeviceStretch {
    fn connector(&self) -> &dyn Connector;

    fn offer(&self) -> Offer;

    /// As [`DeviceTensors::exchange`], for the whole stretch. Every rank has the same terms.
    fn run(&mut self, connection: &mut Connection, terms: Terms, peers: &mut dyn Peers) -> Result<()>;
}

/// What a rank tells the others of its stretch.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub first: (Collective, DType),
    /// A hash of all the calls to the library, which must be the same on every rank.
    pub schedule: [u8; 32],
    /// Equal for the stretches that one graph can run on this rank.
    pub outline: [u8; 32],
    /// Whether this rank may put collectives in a graph.
    pub may_capture: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// A hash of every rank's outline.
    pub outline: [u8; 32],
    pub may_capture: bool,
}

/// The other ranks, during a stretch.
pub trait Peers {
    /// Fails once one is lost.
    fn check(&mut self) -> Result<()>;

    /// Whether every rank says yes. All must ask.
    fn all_say(&mut self, yes: bool) -> Result<bool>;

    /// When they stop waiting for this one.
    fn deadline(&self) -> Instant;
}

/// What came of offering a stretch. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agreement {
    Ran,
    /// Some request has failed. The stretch can be offered again without it.
    Lost,
    /// The ranks differ, or cannot exchange directly, so each collective must be checked and run alone.
    Apart,
}
