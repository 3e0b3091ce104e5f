//! The account that a GPU charges its memory to. The GPU evicts nothing by itself.

use std::sync::Arc;

use millrace_ir::ErrorKind;

/// Memory that is accounted for until this is dropped.
pub type Hold = Box<dyn Send + Sync>;

/// One GPU's account, called on the thread of the run that wants memory.
///
/// A refusal is [`ErrorKind::NoRoom`] if the run might fit later, and otherwise [`ErrorKind::TooLarge`].
pub trait Budget: Send + Sync {
    /// Evicts if it must, and never waits.
    fn take(&self, bytes: usize) -> Result<Hold, ErrorKind>;

    /// As [`Self::take`], for the host's memory that copies pass through.
    fn take_on_host(&self, bytes: usize) -> millrace_ir::Result<Hold>;

    /// How much of the host's memory each stream should pin, at most.
    fn staging_bytes(&self) -> usize;

    /// Announces work outside any run. Until the result is dropped, a run that lacks room may wait for its memory.
    fn begin_work(self: Arc<Self>) -> Hold;

    /// Evicts something, since the driver has refused `bytes` that were within the limit.
    fn make_room(&self, bytes: usize) -> Result<(), ErrorKind>;
}
