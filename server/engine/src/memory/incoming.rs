//! Owns a request's body from its first byte until it is decoded.
//!
//! A body never waits for room while it arrives. It would hold what it had received, and over HTTP/2 what it left
//! unread would fill the window of every call on its connection. It moves to a file instead, when there is no room or
//! when others need its memory, and once it is whole it waits there for all that it needs.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;

use super::{InputAdmission, InputCharge};
use crate::error::{Code, Error, Result};
use crate::tensors::Admit;

/// A body of up to this size is not worth a file, and a few of them may wait uncounted.
const TINY_BYTES: usize = 16 << 10;
/// Address space is set aside on a client's word for up to this many times what it has sent.
const TRUSTED_GROWTH: usize = 16;

/// What decoding a body gives.
pub struct Decoded<T> {
    pub made: T,
    /// How much of the body, and of what was admitted, `made` does not keep.
    pub freed: usize,
}

pub struct IncomingBody {
    admission: Arc<InputAdmission>,
    /// The padding and then the body, unless it is in the file.
    buffer: Vec<u8>,
    charge: InputCharge,
    uncounted: Option<OwnedSemaphorePermit>,
    file: Option<BodyFile>,
    padding: usize,
    len: usize,
    declared_len: usize,
}

/// It has no name, so it vanishes however the process ends.
struct BodyFile {
    file: File,
    space: OwnedSemaphorePermit,
    _descriptor: OwnedSemaphorePermit,
}

impl IncomingBody {
    /// The body will start `padding` bytes into its allocation. What it declares is only a hint, and takes no memory.
    pub fn new(admission: &Arc<InputAdmission>, padding: usize, declared_len: usize) -> Self {
        let (admission, charge) = (admission.clone(), admission.nothing());
        Self { admission, buffer: vec![0; padding], charge, uncounted: None, file: None, padding, len: 0, declared_len }
    }

    pub fn received(&self) -> usize {
        self.len
    }

    /// Waits for the disk at most.
    pub async fn append(&mut self, chunk: Bytes) -> Result<()> {
        let len = self.len + chunk.len();
        self.admission.check_could_fit(len)?;
        if self.file.is_none() && (self.charge.try_grow_to(len) || self.may_be_uncounted(len)) {
            if self.buffer.capacity() < self.padding + len && len <= self.declared_len {
                self.buffer.reserve_exact(self.declared_len.min(TRUSTED_GROWTH * len) - self.len);
            }
            self.buffer.extend_from_slice(&chunk);
        } else {
            Box::pin(self.write_to_file(chunk)).await?;
        }
        self.len = len;
        Ok(())
    }

    fn may_be_uncounted(&mut self, len: usize) -> bool {
        self.uncounted = None;
        self.uncounted = (len <= TINY_BYTES).then(|| self.admission.take_uncounted(len)).flatten();
        self.uncounted.is_some()
    }

    /// Awaits the client. Meanwhile the body gives up its memory if others need it.
    pub async fn await_client<T>(&mut self, client: impl Future<Output = T>) -> Result<T> {
        let mut client = pin!(client);
        if self.file.is_none() && self.len > 0 {
            tokio::select! {
                biased;
                sent = &mut client => return Ok(sent),
                () = self.admission.evicted() => {}
            }
            Box::pin(self.give_up_memory()).await?;
        }
        Ok(client.await)
    }

    /// Gives what `work` makes of the whole body, and the memory of that. Heavy work runs on a thread that may block.
    ///
    /// If `work` asks for more than is free, it is stopped, and begun again once there is room for everything so far.
    pub async fn decode<T: Send + 'static>(
        mut self,
        is_heavy: bool,
        work: impl Fn(Bytes, &mut Admit<'_>) -> Result<Decoded<T>> + Send + 'static,
    ) -> Result<(T, InputCharge)> {
        let (mut work, mut wanted) = (work, self.len);
        let mut is_admitted = self.file.is_none() && self.charge.try_grow_to(wanted);
        loop {
            if !is_admitted {
                self = Box::pin(self.wait_for_room(wanted)).await?;
            }
            let attempt = move || (self.attempt(&work), self, work);
            let attempted;
            (attempted, self, work) = if is_heavy { spawn_blocking(attempt).await? } else { attempt() };
            match attempted {
                Attempt::Done(made) => return Ok((made?, self.charge)),
                Attempt::Lacks(total) if wanted == self.len => wanted = total,
                // From then on, asking for more than is known to be needed keeps the attempts few.
                Attempt::Lacks(total) => wanted = total.max((2 * total).min(self.admission.share_bytes())),
            }
            is_admitted = false;
        }
    }

    fn attempt<T>(&mut self, work: &impl Fn(Bytes, &mut Admit<'_>) -> Result<Decoded<T>>) -> Attempt<T> {
        let whole = Bytes::from(std::mem::take(&mut self.buffer));
        let (mut total, mut lacks_room) = (self.len, false);
        let decoded = work(whole.slice(self.padding..), &mut |bytes| {
            self.admission.check_could_fit(total.saturating_add(bytes))?;
            total += bytes;
            lacks_room |= !self.charge.try_grow_to(total);
            if lacks_room { Err(Code::Overloaded.error("there is no room yet")) } else { Ok(()) }
        });
        if lacks_room {
            // With nothing else left that points into the body, this takes it back without a copy.
            drop(decoded);
            self.buffer = whole.into();
            return Attempt::Lacks(total);
        }
        drop(whole);
        Attempt::Done(decoded.map(|Decoded { made, freed }| {
            self.charge.shrink_to(total.saturating_sub(freed));
            made
        }))
    }

    async fn wait_for_room(mut self, bytes: usize) -> Result<Self> {
        self.give_up_memory().await?;
        self.charge = self.admission.admit(bytes).await?;
        self.uncounted = None;
        let Some(stored) = self.file.take() else { return Ok(self) };
        let read = move || {
            self.buffer = vec![0; self.padding + self.len];
            let read = stored.file.read_exact_at(&mut self.buffer[self.padding..], 0);
            drop(stored);
            read.map(|()| self)
        };
        spawn_blocking(read).await?.map_err(Error::disk)
    }

    async fn give_up_memory(&mut self) -> Result<()> {
        if self.file.is_none() && !self.may_be_uncounted(self.len) {
            self.write_to_file(Bytes::new()).await?;
        }
        self.charge.shrink_to(0);
        Ok(())
    }

    /// Writes what is in memory, if anything, and then `chunk`.
    async fn write_to_file(&mut self, chunk: Bytes) -> Result<()> {
        let earlier = Bytes::from(std::mem::take(&mut self.buffer));
        let earlier = earlier.slice(self.padding.min(earlier.len())..);
        let mut space = self.admission.take_disk(earlier.len() + chunk.len())?;
        let (file, _descriptor) = match self.file.take() {
            Some(so_far) => {
                space.merge(so_far.space);
                (Some(so_far.file), so_far._descriptor)
            }
            None => (None, self.admission.take_file()?),
        };
        let (admission, charge) =
            (self.admission.clone(), std::mem::replace(&mut self.charge, self.admission.nothing()));
        let write = move || {
            let create =
                || fs::create_dir_all(&admission.folder).and_then(|()| tempfile::tempfile_in(&admission.folder));
            let mut file = file.map_or_else(create, Ok).map_err(Error::disk)?;
            admission.check_free_space(&file)?;
            file.write_all(&earlier).map_err(Error::disk)?;
            drop((earlier, charge));
            file.write_all(&chunk).map(|()| BodyFile { file, space, _descriptor }).map_err(Error::disk)
        };
        self.file = Some(spawn_blocking(write).await??);
        Ok(())
    }
}

enum Attempt<T> {
    Done(Result<T>),
    /// It needs at least this much in all.
    Lacks(usize),
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures_util::future::join_all;
    use futures_util::poll;

    use super::*;
    use crate::memory::Ledger;

    const MIB: usize = 1 << 20;

    async fn received(admission: &Arc<InputAdmission>, fill: u8, mib: usize) -> IncomingBody {
        let mut body = IncomingBody::new(admission, 3, 0);
        for _ in 0..mib {
            body.append(vec![fill; MIB].into()).await.unwrap();
        }
        body
    }

    fn keep(body: Bytes, _: &mut Admit<'_>) -> Result<Decoded<Bytes>> {
        Ok(Decoded { made: body, freed: 0 })
    }

    #[tokio::test]
    async fn a_body_without_room_arrives_whole_and_waits_holding_nothing() {
        let (ledger, folder) = (Ledger::of(16 * MIB), tempfile::tempdir().unwrap());
        let admission = InputAdmission::new(ledger.clone(), &folder.path().join("deleted"));
        let first = admission.admit(8 * MIB).await.unwrap();
        let mut waiting = pin!(received(&admission, 7, 5).await.decode(false, keep));
        assert!(poll!(&mut waiting).is_pending());
        assert_eq!(ledger.used(), 8 * MIB);
        admission.admit(64 << 10).await.unwrap();
        drop(first);
        let (body, charge) = waiting.await.unwrap();
        assert!(body == vec![7; 5 * MIB] && charge.bytes() == 5 * MIB);
    }

    #[tokio::test]
    async fn a_stalled_body_gives_way_to_inputs_and_to_runs() {
        let (ledger, folder) = (Ledger::of(16 * MIB), tempfile::tempdir().unwrap());
        let admission = InputAdmission::new(ledger.clone(), folder.path());
        for is_input in [true, false] {
            let mut stalled = received(&admission, 1, 9).await;
            assert_eq!(ledger.used(), 9 * MIB);
            let other = async {
                if is_input {
                    admission.admit(4 * MIB).await.map(drop)
                } else {
                    ledger.take(12 * MIB, "").await.map(drop)
                }
            };
            tokio::select! {
                biased;
                _ = stalled.await_client(pending::<()>()) => unreachable!(),
                taken = other => taken.unwrap(),
            }
        }
    }

    #[tokio::test]
    async fn bodies_that_grow_when_decoded_take_turns() {
        let (ledger, folder) = (Ledger::of(16 * MIB), tempfile::tempdir().unwrap());
        let admission = InputAdmission::new(ledger.clone(), folder.path());
        let mut bodies = Vec::new();
        for fill in 0..6 {
            bodies.push(received(&admission, fill, 1).await);
        }
        let grow = |body: Bytes, admit: &mut Admit<'_>| {
            (0..14).try_for_each(|_| admit(MIB)).map(|()| Decoded { made: body[MIB - 1], freed: MIB })
        };
        let decode =
            async |body: IncomingBody| body.decode(true, grow).await.map(|(made, charge)| (made, charge.bytes()));
        let outcomes = join_all(bodies.into_iter().map(decode)).await;
        assert_eq!(outcomes, Vec::from_iter((0..6).map(|fill| Ok((fill, 14 * MIB)))));
        assert_eq!(ledger.used(), 0);
    }
}
