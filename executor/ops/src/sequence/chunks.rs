//! A sequence's tensors, as the elements of a `BYTES` tensor.
//!
//! Each element is a chunk: a count, and that many records of one tensor each. A change copies one chunk and shares the
//! others, so appending stays cheap as a sequence grows, and the ledger counts a sequence as it does any strings.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Data, Error, Result, Tensor, Text, View};

use crate::Output;

/// A chunk with more records or more bytes than these is halved, unless it is one record.
const MAX_RECORDS: usize = 256;
const MAX_BYTES: usize = 256 << 10;

/// Numbers are of this many bytes, and everything is padded to it, so that elements stay aligned.
const WORD: usize = 8;

fn damaged() -> Error {
    Error::invalid("the value is not a sequence")
}

fn put_number(to: &mut Vec<u8>, number: usize) {
    to.extend((number as u64).to_le_bytes());
}

fn take_number(from: &mut &[u8]) -> Result<usize> {
    let (word, rest) = from.split_first_chunk().ok_or_else(damaged)?;
    *from = rest;
    Ok(u64::from_le_bytes(*word) as usize)
}

fn put_bytes(to: &mut Vec<u8>, bytes: &[u8]) {
    put_number(to, bytes.len());
    to.extend_from_slice(bytes);
    to.resize(to.len().next_multiple_of(WORD), 0);
}

fn take_bytes<'a>(from: &mut &'a [u8]) -> Result<&'a [u8]> {
    let len = take_number(from)?;
    let padded = len.checked_next_multiple_of(WORD).and_then(|padded| from.split_off(..padded));
    Ok(&padded.ok_or_else(damaged)?[..len])
}

/// A tensor's rank, sizes and elements.
pub(super) fn record(tensor: View<'_>) -> Vec<u8> {
    let elements = match tensor.raw {
        Data::Bytes(bytes) => bytes.len(),
        Data::Texts(texts) => texts.iter().map(|text| WORD + text.len().next_multiple_of(WORD)).sum(),
    };
    let mut record = heap::with_capacity(WORD * (1 + tensor.rank()) + elements);
    [tensor.rank()].iter().chain(tensor.shape).for_each(|&number| put_number(&mut record, number));
    match tensor.raw {
        Data::Bytes(bytes) => record.extend_from_slice(bytes),
        Data::Texts(texts) => texts.iter().for_each(|text| put_bytes(&mut record, text)),
    }
    record
}

/// Numbers share the chunk's memory.
fn tensor(chunk: &Text, mut record: &[u8], dtype: DType) -> Result<Tensor> {
    let shape = (0..take_number(&mut record)?).map(|_| take_number(&mut record)).collect::<Result<_>>()?;
    if dtype != DType::Text {
        return Tensor::from_bytes(dtype, shape, chunk.slice_ref(record));
    }
    let mut texts = Vec::new();
    while !record.is_empty() {
        let text = heap::copied(take_bytes(&mut record)?);
        heap::push(&mut texts, Text::from(text));
    }
    Tensor::from_texts(shape, texts)
}

fn records(mut chunk: &[u8]) -> Result<Vec<&[u8]>> {
    (0..take_number(&mut chunk)?).map(|_| take_bytes(&mut chunk)).collect()
}

fn pack(records: &[impl AsRef<[u8]>], chunks: &mut Vec<Text>) {
    let bytes: usize = records.iter().map(|record| WORD + record.as_ref().len().next_multiple_of(WORD)).sum();
    if records.len() > MAX_RECORDS || (records.len() > 1 && bytes > MAX_BYTES) {
        let (front, back) = records.split_at(records.len() / 2);
        pack(front, chunks);
        pack(back, chunks);
    } else if !records.is_empty() {
        let mut chunk = heap::with_capacity(WORD + bytes);
        put_number(&mut chunk, records.len());
        records.iter().for_each(|record| put_bytes(&mut chunk, record.as_ref()));
        heap::push(chunks, chunk.into());
    }
}

/// Makes a sequence of records, for as long as the memory limit allows.
pub(super) fn collect(records: impl Iterator<Item = Result<Vec<u8>>>, result: &mut Output<'_>) -> Result<()> {
    let (mut chunks, mut pending, mut bytes, mut packed) = (Vec::new(), Vec::new(), 0, 0);
    for record in records {
        let record = record?;
        bytes += WORD + record.len();
        result.check_size(DType::U8, &[bytes])?;
        heap::push(&mut pending, record);
        if bytes - packed > MAX_BYTES {
            pack(&std::mem::take(&mut pending), &mut chunks);
            packed = bytes;
        }
    }
    pack(&pending, &mut chunks);
    result.set(Tensor::vector(chunks))
}

pub(super) struct Chunks<'a> {
    chunks: &'a [Text],
    /// How many records there are up to the end of each chunk.
    ends: Vec<usize>,
}

impl<'a> Chunks<'a> {
    pub fn of(tensor: View<'a>) -> Result<Self> {
        let (chunks, mut total) = (tensor.data::<Text>(), 0);
        let end = |chunk: &Text| {
            total += Some(take_number(&mut &chunk[..])?).filter(|&count| count <= MAX_RECORDS).ok_or_else(damaged)?;
            Ok(total)
        };
        Ok(Self { chunks, ends: chunks.iter().map(end).try_collect_reserved()? })
    }

    pub fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The chunk that holds a record, and its place there. The end of the sequence is in the last chunk.
    fn locate(&self, index: usize) -> (usize, usize) {
        let chunk = self.ends.partition_point(|&end| end <= index).min(self.ends.len().saturating_sub(1));
        (chunk, index - self.ends[..chunk].last().unwrap_or(&0))
    }

    pub fn get(&self, index: usize, dtype: DType) -> Result<Tensor> {
        let (chunk, place) = self.locate(index);
        tensor(&self.chunks[chunk], records(&self.chunks[chunk])?[place], dtype)
    }

    pub fn all(&self, dtype: DType) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        for chunk in self.chunks {
            for record in records(chunk)? {
                tensors.push(tensor(chunk, record, dtype)?);
            }
        }
        Ok(tensors)
    }

    /// The sequence with a record put at `index`, or else with the one there removed.
    pub fn spliced(&self, index: usize, added: Option<&[u8]>) -> Result<Tensor> {
        let (chunk, place) = self.locate(index);
        let mut changed = self.chunks.get(chunk).map_or(Ok(Vec::new()), |chunk| records(chunk))?;
        match added {
            Some(record) => changed.insert(place, record),
            None => _ = changed.remove(place),
        }
        let mut chunks = heap::with_capacity(self.chunks.len() + 2);
        chunks.extend_from_slice(&self.chunks[..chunk]);
        pack(&changed, &mut chunks);
        chunks.extend(self.chunks.iter().skip(chunk + 1).cloned());
        Ok(Tensor::vector(chunks))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_agree_with_a_list_and_leave_few_chunks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut sequence, mut list) = (Tensor::vector::<Text>(Vec::new()), Vec::new());
        for turn in 0..1500 {
            let chunks = Chunks::of(sequence.view()).unwrap();
            let index = [0, list.len(), rng.usize(..=list.len())][turn % 3];
            let added = Tensor::vector(vec![turn as u16; if turn % 500 == 7 { MAX_BYTES } else { turn % 7 }]);
            let removes = index < list.len() && rng.u8(..4) == 0;
            if removes {
                assert_eq!(chunks.get(index, DType::U16).unwrap(), list.remove(index));
            } else {
                list.insert(index, added.clone());
            }
            sequence = chunks.spliced(index, (!removes).then(|| record(added.view())).as_deref()).unwrap();
        }
        assert!(Chunks::of(sequence.view()).unwrap().all(DType::U16).unwrap() == list);
        assert!(sequence.view().len() < list.len() / 20, "{} chunks hold {}", sequence.view().len(), list.len());
    }
}
