//! A link between each two ranks, for one step at a time. Rank 0 opens as many circuits as it has steps in flight.

use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;

use futures_util::future::{try_join, try_join_all};
use millrace_ir::Result;
use prost::Message;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::tensors::{MESSAGE_BYTES, total};
use super::wire::{Waiter, Wire};
use super::{Group, Host, Step, Work};
use crate::proto::{Begin, CircuitEnd, RequestHead};
use crate::{frame, unavailable};

const PIECES_A_SEND: usize = 1024;

/// One rank's ends, in the order of the other ranks.
pub(super) type Circuit = Vec<Wire>;

impl Group {
    /// As rank 0, sends a batch to the other ranks. This blocks, so it is for the thread that will run the step.
    pub fn begin(self: &Arc<Self>, batch: &[Work], mut waiter: Box<dyn Waiter>) -> Result<Arc<Step>> {
        if self.has_ended() {
            return Err(self.why_ended());
        }
        let idle = self.idle_circuits.lock().pop();
        let circuit = match idle.filter(|circuit| circuit.iter().all(Wire::is_quiet)) {
            Some(circuit) => circuit,
            None => {
                waiter.step_aside();
                let opened = self.contact.runtime.block_on(async {
                    self.first_step().await?;
                    self.open_upwards(fastrand::u64(..), 0).await
                });
                waiter.come_back();
                opened?
            }
        };
        let begin = Begin { step: self.next_step(), requests: batch.iter().map(RequestHead::new).collect() };
        let step = Step::new(self.clone(), 0, begin.step, circuit, batch);
        step.set_waiter(waiter);
        let mut pieces =
            [frame::encode(&begin).into()].into_iter().chain(batch.iter().flat_map(Work::bodies)).peekable();
        while pieces.peek().is_some() {
            let some: Vec<_> = pieces.by_ref().take(PIECES_A_SEND).collect();
            step.send_to_all(&some.iter().map(|piece| &piece[..]).collect::<Vec<_>>())?;
        }
        Ok(step)
    }

    /// Of each two ranks, the lower opens their link.
    async fn open_upwards(&self, circuit: u64, rank: usize) -> Result<Circuit> {
        let open = async |other: usize| {
            let end =
                CircuitEnd { group: self.table.id.clone(), circuit, from_rank: rank as u32, to_rank: other as u32 };
            Wire::new(other, self.open_link(other, Some(end)).await?).map_err(|error| self.lost(other, error))
        };
        try_join_all((rank + 1..self.size()).map(open).collect::<Vec<_>>()).await
    }

    /// The first link of a circuit to arrive starts this rank's work on it.
    pub(super) fn add_to_circuit(self: &Arc<Self>, end: &CircuitEnd, link: TcpStream, host: Arc<dyn Host>) {
        let (circuit, rank, mut assemblies) = (end.circuit, end.to_rank as usize, self.assemblies.lock());
        let assembly = match assemblies.entry((circuit, rank)) {
            Entry::Occupied(assembly) => assembly.into_mut(),
            Entry::Vacant(place) => {
                let (group, (assembly, arrivals)) = (self.clone(), mpsc::unbounded_channel());
                self.contact.spawn(async move {
                    let assembled = group.assemble(circuit, rank, arrivals).await;
                    group.assemblies.lock().remove(&(circuit, rank));
                    // An error closes the links, from which the other ranks learn of it.
                    let _ = group.follow(rank, assembled.ok()?, &*host).await;
                    Some(())
                });
                place.insert(assembly)
            }
        };
        let _ = assembly.send((end.from_rank as usize, link));
    }

    async fn assemble(
        &self,
        circuit: u64,
        rank: usize,
        mut arrivals: mpsc::UnboundedReceiver<(usize, TcpStream)>,
    ) -> Result<Circuit> {
        let from_below = async {
            let mut wires = Vec::new();
            while wires.len() < rank {
                let arrival = timeout(self.contact.patience, arrivals.recv()).await.ok().flatten();
                let (other, link) = arrival.ok_or_else(|| unavailable("a lower rank did not open its link"))?;
                wires.push(Wire::new(other, link).map_err(|error| self.lost(other, error))?);
            }
            wires.sort_by_key(|wire| wire.rank);
            Ok(wires)
        };
        let (mut wires, upwards) = try_join(from_below, self.open_upwards(circuit, rank)).await?;
        wires.extend(upwards);
        Ok(wires)
    }

    /// Runs the steps that rank 0 begins, until it closes the circuit or a step breaks it.
    async fn follow(self: &Arc<Self>, rank: usize, mut circuit: Circuit, host: &dyn Host) -> io::Result<()> {
        let mut least_step = self.first_step().await.map_err(io::Error::other)?;
        loop {
            // A link is known to tokio only while it is idle, so that a step's traffic wakes no other thread.
            let mut link = circuit.remove(0).into_link()?;
            let next = self.ended.run_until_cancelled(async {
                let (begin, mut batch) = (frame::read::<Begin>(&mut link, MESSAGE_BYTES).await?, Vec::new());
                let bodies = total(begin.requests.iter().map(RequestHead::memory_bytes))?;
                let memory = host.admit_step(begin.encoded_len() + bodies);
                for request in begin.requests {
                    batch.push(if memory.is_ok() {
                        request.read(&mut link).await?
                    } else {
                        request.skip(&mut link).await?
                    });
                }
                Ok::<_, io::Error>((begin.step, batch, memory))
            });
            let Some((id, batch, memory)) = next.await.transpose()? else { return Ok(()) };
            // A step's number only rises, so none is run twice.
            if id < std::mem::replace(&mut least_step, id + 1) {
                return Err(io::Error::other(self.end(unavailable(format!("step {id} is out of sequence")))));
            }
            circuit.insert(0, Wire::new(0, link)?);
            let step = Step::new(self.clone(), rank, id, circuit, &batch);
            host.follow(self, step.clone(), batch, memory).await;
            let Some(whole) = step.take_circuit() else { return Ok(()) };
            circuit = whole;
        }
    }
}
