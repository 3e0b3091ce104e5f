//! How elements travel and are combined (C19).
//!
//! Each request's tensor is cut into a share for each rank. Share `i` is reduced in one order, from rank `i + 1` round
//! to rank `i`. So its bits depend neither on the batch nor on whether it went round the ring or came with the round.

use std::ops::Range;

use millrace_ir::{DType, Result};
use millrace_ops::collective::{Kind, Reduction};

use super::step::Part;
use super::wire::{Wire, Wires};

/// So much is received, reduced and passed on while it is in the cache.
const CHUNK_BYTES: usize = 256 << 10;
/// From this size, sending with no copy is worth the hop that it takes to hear that the bytes have been read.
const LENT_BYTES: usize = 1 << 20;

/// Share `index`, counted round the ring, of `len` bytes.
fn share(index: usize, ranks: usize, len: usize, dtype: DType) -> Range<usize> {
    let start = |index: usize| len / dtype.size() * index / ranks * dtype.size();
    start(index % ranks)..start(index % ranks + 1)
}

/// For a rank that has every rank's operand.
pub(super) fn combine(rank: usize, kind: Kind, dtype: DType, operands: &[&[u8]], result: &mut [u8]) {
    let ranks = operands.len();
    let share = |index| share(index, ranks, operands[0].len(), dtype);
    let reduce = |reduction: Reduction, index: usize, total: &mut [u8]| {
        let of = |hops: usize| &operands[(index + hops) % ranks][share(index)];
        total.copy_from_slice(of(1));
        (2..=ranks).for_each(|hops| reduction.apply(dtype, total, of(hops)));
    };
    let mut join = |pieces: &mut dyn Iterator<Item = &[u8]>| {
        pieces.fold(0, |start, piece| {
            result[start..][..piece.len()].copy_from_slice(piece);
            start + piece.len()
        });
    };
    match kind {
        Kind::AllGather { .. } => join(&mut operands.iter().copied()),
        Kind::AllToAll { .. } => join(&mut operands.iter().map(|operand| &operand[share(rank)])),
        Kind::Broadcast { root } => result.copy_from_slice(operands[root]),
        Kind::ReduceScatter { reduction, .. } => reduce(reduction, rank, result),
        Kind::AllReduce { reduction } => (0..ranks).for_each(|it| reduce(reduction, it, &mut result[share(it)])),
    }
}

/// How many results' worth of scratch memory [`run`] needs: a rank's result has no room for the shares that only pass
/// through it.
pub(super) fn passing_shares(kind: Kind, ranks: usize) -> usize {
    if matches!(kind, Kind::ReduceScatter { .. }) { ranks.saturating_sub(2) } else { 0 }
}

/// Gives the bytes that this rank sent.
pub(super) fn run(wires: &mut Wires, rank: usize, kind: Kind, dtype: DType, parts: Vec<Part<'_>>) -> Result<usize> {
    let ranks = wires.circuit.len() + 1;
    if ranks == 1 {
        parts.into_iter().for_each(|part| part.result.copy_from_slice(part.operand));
        return Ok(0);
    }
    if matches!(kind, Kind::AllToAll { .. }) {
        return all_to_all(wires, rank, dtype, parts);
    }
    let operands: Vec<_> = parts.iter().map(|part| part.operand).collect();
    let passing = passing_shares(kind, ranks);
    let mut scratch: Vec<_> = parts.iter().map(|part| vec![0; passing * part.result.len()]).collect();
    let mut buffers: Vec<&mut [u8]> = parts.into_iter().map(|part| part.result).collect();
    buffers.extend(scratch.iter_mut().map(Vec::as_mut_slice));
    let lends = operands.iter().map(|operand| operand.len()).sum::<usize>() >= LENT_BYTES;
    let mut relay = Relay { lends, dtype, reduction: kind.reduction(), buffers, own: Vec::new(), pieces: Vec::new() };

    let (passes, sends_own) = match kind {
        Kind::AllReduce { .. } => (2 * (ranks - 1), true),
        Kind::Broadcast { root } => (usize::from(rank != root), rank == root),
        _ => (ranks - 1, true),
    };
    let behind = |hops: usize| rank + 2 * ranks - hops;
    for (part, operand) in operands.iter().enumerate().filter(|_| sends_own) {
        let result = &mut *relay.buffers[part];
        match kind {
            Kind::AllGather { .. } => result[rank * operand.len()..][..operand.len()].copy_from_slice(operand),
            Kind::Broadcast { .. } => result.copy_from_slice(operand),
            _ => {}
        }
        let first = kind.reduction().map_or(0..operand.len(), |_| share(behind(1), ranks, operand.len(), dtype));
        relay.own.extend(Some(&operand[first]).filter(|bytes| !bytes.is_empty()));
    }
    for pass in 0..passes {
        for (part, operand) in operands.iter().enumerate() {
            let (len, is_last) = (relay.buffers[part].len(), pass + 1 == passes);
            let reduced = share(behind(2 + pass), ranks, operand.len(), dtype);
            let with = (kind.reduction().is_some() && pass < ranks - 1).then(|| &operand[reduced.clone()]);
            let (buffer, range, goes_on) = match kind {
                Kind::AllReduce { .. } => (part, reduced, !is_last),
                Kind::ReduceScatter { .. } if is_last => (part, 0..len, false),
                Kind::ReduceScatter { .. } => (operands.len() + part, pass * len..(pass + 1) * len, true),
                Kind::Broadcast { root } => (part, 0..len, (rank + 1) % ranks != root),
                _ => (part, share(behind(1 + pass), ranks, len, dtype), !is_last),
            };
            relay.pieces.extend((!range.is_empty()).then_some(Piece { buffer, range, with, goes_on }));
        }
    }
    relay.run(wires, rank)
}

/// Bytes that come from the rank before.
struct Piece<'a> {
    buffer: usize,
    range: Range<usize>,
    /// This rank's elements, with which it is reduced.
    with: Option<&'a [u8]>,
    /// Whether it is then sent to the next rank. Those that are come first.
    goes_on: bool,
}

struct Relay<'a> {
    /// Alike on every rank.
    lends: bool,
    dtype: DType,
    reduction: Option<Reduction>,
    buffers: Vec<&'a mut [u8]>,
    /// What this rank sends before it passes anything on.
    own: Vec<&'a [u8]>,
    pieces: Vec<Piece<'a>>,
}

/// A piece, and how many of its bytes.
#[derive(Clone, Copy, Default)]
struct Cursor(usize, usize);

impl Cursor {
    fn advance(&mut self, bytes: usize, len: usize) {
        *self = if self.1 + bytes == len { Self(self.0 + 1, 0) } else { Self(self.0, self.1 + bytes) };
    }
}

impl Relay<'_> {
    /// Bytes go on as soon as they have been reduced, so all the passes overlap. Receiving never waits for sending.
    fn run(mut self, wires: &mut Wires, rank: usize) -> Result<usize> {
        // A rank has no wire to itself.
        let peers = wires.circuit.len();
        let (previous, next) = ((rank + peers - 1) % peers, rank % peers);
        let [mut received, mut own_sent, mut passed_on] = [Cursor::default(); 3];
        wires.drive(|wires| {
            let is_received = self.receive(&mut wires[previous], &mut received);
            self.send_own(&mut wires[next], &mut own_sent)
                && self.pass_on(&mut wires[next], received, &mut passed_on)
                && is_received
        })?;
        // A piece is written again only after it has been round the ring, but the caller may reuse any of them.
        let (mut has_thanked, mut is_thanked) = (!self.lends, !self.lends);
        wires.drive(|wires| {
            has_thanked = has_thanked || wires[previous].send(&[0]) > 0;
            is_thanked = is_thanked || wires[next].receive(&mut [0]) > 0;
            has_thanked && is_thanked
        })?;
        let passed_on = self.pieces[..passed_on.0].iter().map(|piece| piece.range.len());
        Ok(self.own.iter().map(|bytes| bytes.len()).chain(passed_on).sum())
    }

    fn send(&self, wire: &mut Wire, bytes: &[u8]) -> usize {
        if self.lends { wire.lend(bytes) } else { wire.send(bytes) }
    }

    fn send_own(&self, wire: &mut Wire, sent: &mut Cursor) -> bool {
        if let Some(bytes) = self.own.get(sent.0) {
            sent.advance(self.send(wire, &bytes[sent.1..]), bytes.len());
        }
        sent.0 == self.own.len()
    }

    /// Of the bytes of a piece that have come, those that make whole elements.
    fn whole(&self, bytes: usize) -> usize {
        bytes - bytes % self.dtype.size()
    }

    fn receive(&mut self, wire: &mut Wire, received: &mut Cursor) -> bool {
        if let Some(piece) = self.pieces.get(received.0) {
            let (start, len) = (received.1, piece.range.len());
            let count =
                wire.receive(&mut self.buffers[piece.buffer][piece.range.clone()][start..len.min(start + CHUNK_BYTES)]);
            let fresh = self.whole(start)..self.whole(start + count);
            if let Some((reduction, with)) = self.reduction.zip(piece.with) {
                reduction.apply(
                    self.dtype,
                    &mut self.buffers[piece.buffer][piece.range.clone()][fresh.clone()],
                    &with[fresh],
                );
            }
            received.advance(count, len);
        }
        received.0 == self.pieces.len()
    }

    fn pass_on(&self, wire: &mut Wire, received: Cursor, sent: &mut Cursor) -> bool {
        let next = |sent: &Cursor| self.pieces.get(sent.0).filter(|piece| piece.goes_on);
        if let Some(piece) = next(sent) {
            let ready = if received.0 > sent.0 { piece.range.len() } else { self.whole(received.1) };
            if ready > sent.1 {
                sent.advance(
                    self.send(wire, &self.buffers[piece.buffer][piece.range.clone()][sent.1..ready]),
                    piece.range.len(),
                );
            }
        }
        next(sent).is_none()
    }
}

/// Each share has one destination, so it goes straight there.
fn all_to_all(wires: &mut Wires, rank: usize, dtype: DType, mut parts: Vec<Part<'_>>) -> Result<usize> {
    parts.retain(|part| !part.operand.is_empty());
    let ranks = wires.circuit.len() + 1;
    let share = |index: usize, part: &Part<'_>| share(index, ranks, part.operand.len(), dtype);
    for part in &mut parts {
        let own = share(rank, part);
        part.result[own.clone()].copy_from_slice(&part.operand[own]);
    }
    let outgoing = |wire: &Wire| parts.iter().map(|part| &part.operand[share(wire.rank, part)]).collect::<Vec<_>>();
    let mut flows: Vec<_> = wires.circuit.iter().map(|wire| (outgoing(wire), 0, Cursor::default())).collect();
    wires.drive(|wires| {
        wires.iter_mut().zip(&mut flows).fold(true, |all, (wire, (slices, sent, received))| {
            if let Some(part) = parts.get_mut(received.0) {
                let theirs = share(wire.rank, part);
                received.advance(wire.receive(&mut part.result[theirs.clone()][received.1..]), theirs.len());
            }
            wire.send_all(slices, sent) && received.0 == parts.len() && all
        })
    })?;
    Ok(flows.iter().map(|(_, sent, _)| sent).sum())
}
