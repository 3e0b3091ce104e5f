//! The links of a step. The thread that computes also reads and writes them, straight from and to its tensors.

use std::io::{self, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_ir::Result;
use prost::Message;

use super::Group;
use super::circuit::Circuit;
use crate::proto::Round;
use crate::unavailable;

/// A wait that is shorter is not worth giving up the device for.
const BRIEF_MILLIS: libc::c_int = 1;
/// How often a longer wait looks at the epoch and the time.
const TICK_MILLIS: libc::c_int = 100;
/// Fewer than any system allows in one write.
const MAX_SLICES: usize = 64;
/// Far more than a batch's shapes, errors and inline operands take.
const MAX_ROUND_BYTES: usize = 64 << 20;

/// Lets others use a rank's device while it waits for its peers. Without that, steps could wait in a circle.
pub trait Waiter: Send {
    fn step_aside(&mut self) {}

    /// Called now and then while it is aside.
    fn still_waiting(&mut self, _waited: Duration) {}

    /// Blocks until the rank may compute again.
    fn come_back(&mut self) {}

    /// Takes room for a collective's scratch memory, without waiting.
    fn hold(&mut self, _bytes: usize) -> Result<super::Hold> {
        Ok(Box::new(()))
    }
}

impl Waiter for () {}

pub(super) struct Wire {
    /// At the other end.
    pub rank: usize,
    socket: TcpStream,
    /// What it has found that it must wait for, as `poll` spells it.
    awaits: libc::c_short,
    has_moved: bool,
    is_broken: bool,
    /// The next round's message as far as it has come: first its length, and then itself.
    frame: Vec<u8>,
    filled: usize,
    pub next_round: Option<Round>,
    /// Bytes that are lent, and that the socket has yet to take.
    #[cfg(target_os = "linux")]
    pipe: Option<crate::pipe::Pipe>,
}

impl Wire {
    pub fn new(rank: usize, link: tokio::net::TcpStream) -> io::Result<Self> {
        let (socket, frame) = (link.into_std()?, vec![0; 4]);
        Ok(Self {
            rank,
            socket,
            awaits: 0,
            has_moved: false,
            is_broken: false,
            frame,
            filled: 0,
            next_round: None,
            #[cfg(target_os = "linux")]
            pipe: None,
        })
    }

    pub fn into_link(self) -> io::Result<tokio::net::TcpStream> {
        tokio::net::TcpStream::from_std(self.socket)
    }

    /// Whether it is open, with nothing to read.
    pub fn is_quiet(&self) -> bool {
        self.socket.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    fn note(&mut self, outcome: io::Result<usize>, event: libc::c_short) -> usize {
        match outcome {
            Ok(count @ 1..) => {
                self.has_moved = true;
                return count;
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                self.awaits |= event;
            }
            _ => self.is_broken = true,
        }
        0
    }

    /// Writes what the socket takes now.
    pub fn send(&mut self, bytes: &[u8]) -> usize {
        let outcome = self.socket.write(bytes);
        self.note(outcome, libc::POLLOUT)
    }

    /// As [`Self::send`] with no copy, so the bytes must not change until the other rank says that it has them.
    ///
    /// The next call must start with those that this one has not sent.
    pub fn lend(&mut self, bytes: &[u8]) -> usize {
        #[cfg(target_os = "linux")]
        if let Some(mut pipe) = self.pipe.take().or_else(|| crate::pipe::Pipe::from_memory(bytes).ok()) {
            let outcome = pipe.drain(&self.socket);
            self.pipe = Some(pipe).filter(|pipe| !pipe.is_empty());
            return self.note(outcome, libc::POLLOUT);
        }
        self.send(bytes)
    }

    /// Goes on with slices of which `sent` bytes have gone, and says whether all have.
    pub fn send_all(&mut self, slices: &[&[u8]], sent: &mut usize) -> bool {
        let mut skipped = *sent;
        let rest = slices.iter().filter_map(|slice| {
            let start = skipped.min(slice.len());
            skipped -= start;
            (start < slice.len()).then(|| IoSlice::new(&slice[start..]))
        });
        let rest: Vec<_> = rest.take(MAX_SLICES).collect();
        if !rest.is_empty() {
            let outcome = self.socket.write_vectored(&rest);
            *sent += self.note(outcome, libc::POLLOUT);
        }
        *sent == slices.iter().map(|slice| slice.len()).sum::<usize>()
    }

    /// Reads what has come.
    pub fn receive(&mut self, into: &mut [u8]) -> usize {
        let outcome = self.socket.read(into);
        self.note(outcome, libc::POLLIN)
    }

    /// Goes on reading the next round's message, and says whether it is here.
    pub fn receive_round(&mut self) -> bool {
        while self.next_round.is_none() {
            let outcome = self.socket.read(&mut self.frame[self.filled..]);
            match self.note(outcome, libc::POLLIN) {
                0 => return false,
                count => self.filled += count,
            }
            if let [a, b, c, d] = self.frame[..self.filled] {
                let len = u32::from_le_bytes([a, b, c, d]) as usize;
                if len > MAX_ROUND_BYTES {
                    self.is_broken = true;
                    return false;
                }
                self.frame.resize(4 + len, 0);
            }
            if self.filled == self.frame.len() {
                let frame = Bytes::from(std::mem::replace(&mut self.frame, vec![0; 4]));
                self.filled = 0;
                let round = Round::decode(frame.slice(4..));
                self.is_broken |= round.is_err();
                self.next_round = Some(round.unwrap_or_default());
            }
        }
        true
    }
}

/// Goes on sending the same slices on every wire, each with its own count in `sent`, and says whether all have gone.
pub(super) fn send_to_all(wires: &mut [Wire], slices: &[&[u8]], sent: &mut [usize]) -> bool {
    wires.iter_mut().zip(sent).fold(true, |all, (wire, sent)| wire.send_all(slices, sent) && all)
}

/// A circuit while a step has it.
pub(super) struct Wires {
    pub group: Arc<Group>,
    pub circuit: Circuit,
    pub deadline: Instant,
    pub waiter: Box<dyn Waiter>,
    /// Since when the waiter has been aside.
    pub aside: Option<Instant>,
}

impl Wires {
    /// Fails if a link has closed, which ends the epoch, or if that is over anyway.
    pub fn check(&self) -> Result<()> {
        match self.circuit.iter().find(|wire| wire.is_broken) {
            _ if self.group.has_ended() => Err(self.group.why_ended()),
            // Rank 0 also closes a circuit to give up one step. It alone ends the epoch, so that all agree on that.
            Some(wire) if self.circuit[0].rank == 0 => Err(self.group.lost_link(wire.rank)),
            Some(wire) => Err(self.group.end(self.group.lost_link(wire.rank))),
            None => Ok(()),
        }
    }

    /// Calls `advance` until it says that it is done, and sleeps whenever it has moved nothing.
    pub fn drive(&mut self, mut advance: impl FnMut(&mut [Wire]) -> bool) -> Result<()> {
        loop {
            self.circuit.iter_mut().for_each(|wire| (wire.awaits, wire.has_moved) = (0, false));
            let is_done = advance(&mut self.circuit);
            self.check()?;
            if is_done {
                return Ok(());
            }
            if !self.circuit.iter().any(|wire| wire.has_moved) {
                self.wait()?;
            }
        }
    }

    fn wait(&mut self) -> Result<()> {
        let awaited = || self.circuit.iter().filter(|wire| wire.awaits != 0);
        let mut polled: Vec<_> = awaited()
            .map(|wire| libc::pollfd { fd: wire.socket.as_raw_fd(), events: wire.awaits, revents: 0 })
            .collect();
        let millis = if self.aside.is_some() { TICK_MILLIS } else { BRIEF_MILLIS };
        // SAFETY: the pointer and the length are those of one live vector.
        if unsafe { libc::poll(polled.as_mut_ptr(), polled.len() as libc::nfds_t, millis) } > 0 {
            return Ok(());
        }
        // Every wait has a deadline, and its error names the ranks that are missing.
        if Instant::now() > self.deadline {
            let missing = self.group.table.name_ranks(awaited().map(|wire| wire.rank));
            tracing::warn!(group = self.group.key(), missing, "gave up a step");
            return Err(unavailable(format!("{missing} did not answer in time")));
        }
        match self.aside {
            Some(since) => self.waiter.still_waiting(since.elapsed()),
            None => self.step_aside(),
        }
        Ok(())
    }

    pub fn step_aside(&mut self) {
        if self.aside.is_none() {
            self.aside = Some(Instant::now());
            self.waiter.step_aside();
        }
    }

    pub fn come_back(&mut self) {
        if self.aside.take().is_some() {
            self.waiter.come_back();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_round_that_is_too_long_breaks_its_link_and_takes_no_memory() {
        let (near, mut far) = crate::socket::pair().unwrap();
        far.write_u32_le(MAX_ROUND_BYTES as u32 + 1).await.unwrap();
        let mut wire = Wire::new(1, near).unwrap();
        assert!(!wire.receive_round() && wire.is_broken);
        assert_eq!(wire.frame.len(), 4);
    }
}
