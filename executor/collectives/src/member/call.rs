//! Passing a request to rank 0 from the node that took it, and asking ranks to load.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use millrace_ir::Result;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::net::TcpStream;

use super::activity::Busy;
use super::tensors::{MESSAGE_BYTES, Pieces, bodies, body_bytes, memory_bytes, skip};
use super::{Done, Group, Hold, Host, Session, Work};
use crate::proto::{Call, Reply, RequestHead, TensorHead};
use crate::{frame, unavailable};

const MAX_IDLE_LINKS: usize = 64;

impl Group {
    /// Has rank 0 run a request. `None` if the epoch turns out to be over, and nothing was run.
    ///
    /// `admit` gives room for the outputs before they are read. Dropping the future closes the link, which stops the
    /// request.
    pub async fn pass_on<F>(&self, work: &Work, admit: impl FnOnce(usize) -> F) -> Result<Option<Done>>
    where
        F: Future<Output = Result<Hold>>,
    {
        let _busy = Busy::new(self);
        let idle = self.idle_links.lock().pop();
        let is_open =
            |link: &TcpStream| link.try_read(&mut [0]).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
        let mut link = match idle.filter(is_open) {
            Some(link) => link,
            None => self.open_link(0, None).await?,
        };
        let done = self.call(&mut link, 0, Some(work), admit).await;
        let mut idle = self.idle_links.lock();
        if idle.len() < MAX_IDLE_LINKS && !self.is_retired() {
            idle.push(link);
        }
        done
    }

    /// Has every rank load its share.
    pub async fn prepare(&self) -> Result<()> {
        let no_outputs = |_| std::future::ready(Ok(Box::new(()) as Hold));
        let prepare = async |rank| {
            let done = self.call(&mut self.open_link(rank, None).await?, rank, None, no_outputs).await;
            done.map_err(|error| error.within(self.table.name_ranks([rank])))?.ok_or_else(|| self.why_ended())
        };
        let outcome = try_join_all((0..self.size()).map(prepare).collect::<Vec<_>>()).await.map(drop);
        self.note_load(outcome.is_ok());
        outcome
    }

    async fn call<F>(
        &self,
        link: &mut TcpStream,
        rank: usize,
        work: Option<&Work>,
        admit: impl FnOnce(usize) -> F,
    ) -> Result<Option<Done>>
    where
        F: Future<Output = Result<Hold>>,
    {
        let call = Call { group: self.table.id.clone(), rank: rank as u32, request: work.map(RequestHead::new) };
        let exchange = async {
            send(link, &call, work.map_or_else(|| bodies([]), Work::bodies)).await?;
            let mut reply: Reply = frame::read(link, MESSAGE_BYTES).await?;
            let (bytes, mut outputs) = (body_bytes(&reply.outputs)?, Vec::new());
            let memory = admit(reply.encoded_len() + memory_bytes(&reply.outputs)?).await;
            if memory.is_ok() {
                for output in std::mem::take(&mut reply.outputs) {
                    outputs.push(output.read(link).await?.1);
                }
            } else {
                skip(link, bytes).await?;
            }
            Ok::<_, io::Error>((reply, outputs, memory))
        };
        let broke = |_| self.end(self.lost_link(rank));
        let (reply, outputs, memory) = self.while_alive(async { exchange.await.map_err(broke) }).await?;
        if reply.is_late {
            self.end(unavailable(format!("{} has left this epoch", self.table.name_ranks([rank]))));
            return Ok(None);
        }
        if reply.has_ended {
            self.retire();
        }
        if work.is_some() {
            self.note_backlog(reply.backlog as usize);
        }
        let ran = Duration::from_micros(reply.ran_micros);
        match reply.failure {
            Some(failure) => Err(failure.into()),
            None => Ok(Some(Done { outputs, ran, memory: Some(memory?) })),
        }
    }
}

async fn send(link: &mut TcpStream, message: &impl Message, bodies: Pieces<'_>) -> io::Result<()> {
    let mut link = BufWriter::new(link);
    link.write_all(&frame::encode(message)).await?;
    for body in bodies {
        link.write_all(&body).await?;
    }
    link.flush().await
}

impl Session {
    pub(super) async fn answer_calls(&self, mut link: TcpStream, host: &dyn Host) -> io::Result<()> {
        loop {
            let Call { group, rank, request } = frame::read(&mut link, MESSAGE_BYTES).await?;
            let group = self.current(group.as_ref(), rank);
            let _busy = group.as_deref().map(Busy::new);
            let outcome = match (&group, request) {
                (Some(group), Some(request)) => Some(lead(&mut link, host, group, request).await?),
                (Some(group), None) => Some(host.prepare(group, rank as usize).await.map(|()| Done::default())),
                (None, request) => request.unwrap_or_default().skip(&mut link).await.map(|_| None)?,
            };
            let backlog = group.as_ref().map_or(0, |group| group.calls.in_flight().saturating_sub(1) as u32);
            let has_ended = group.is_some_and(|group| group.is_retired());
            let mut reply = Reply { is_late: outcome.is_none(), has_ended, backlog, ..Reply::default() };
            let done = outcome.transpose().map_err(|error| reply.failure = Some(error.into()));
            let done = done.ok().flatten().unwrap_or_default();
            reply.outputs = done.outputs.iter().map(|output| TensorHead::new("", output)).collect();
            reply.ran_micros = done.ran.as_micros() as u64;
            send(&mut link, &reply, bodies(&done.outputs)).await?;
        }
    }
}

async fn lead(
    link: &mut TcpStream,
    host: &dyn Host,
    group: &Arc<Group>,
    head: RequestHead,
) -> io::Result<Result<Done>> {
    let memory = match host.admit(head.encoded_len() + head.memory_bytes()?).await {
        Ok(memory) => memory,
        Err(error) => return head.skip(link).await.map(|_| Err(error)),
    };
    let work = head.read(link).await?;
    tokio::select! {
        done = host.lead(group, work, memory) => Ok(done),
        // A caller says nothing while it waits, so this is the link closing.
        _ = link.read_u8() => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}
