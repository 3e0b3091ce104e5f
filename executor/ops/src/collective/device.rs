//! What a group asks of a device that holds a collective's tensors.

use std::any::Any;

use millrace_ir::Result;

/// Asked now and then during a wait, which ends with its error.
pub type Watch<'a> = dyn FnMut() -> Result<()> + 'a;

/// One rank's end of a connection between the devices of a group. Dropping it closes it.
pub type Connection = Box<dyn Any + Send>;

/// One collective's operands and results, for several requests, which are called *parts* and numbered from 0.
///
/// Devices exchange them directly, through a library such as NCCL, or else the group reads and writes them. Every call
/// returns with the device's work done.
pub trait DeviceTensors {
    /// The library's name and version, or why it cannot be used.
    fn library(&self) -> Result<String>;

    /// What one rank makes and all pass to [`Self::connect`].
    fn new_id(&self) -> Result<Vec<u8>>;

    /// Joins the other ranks, and checks a trial all-reduce with them.
    fn connect(&mut self, id: &[u8], rank: usize, ranks: usize, watch: &mut Watch<'_>) -> Result<Connection>;

    /// All ranks call this with the same parts, and none while its device is in another such call, since two could
    /// each hold up the other. After an error the connection is closed.
    fn exchange(&mut self, connection: &mut Connection, parts: &[usize], watch: &mut Watch<'_>) -> Result<()>;

    fn read_operand(&mut self, part: usize, into: &mut [u8]) -> Result<()>;

    fn write_result(&mut self, part: usize, from: &[u8]) -> Result<()>;
}
