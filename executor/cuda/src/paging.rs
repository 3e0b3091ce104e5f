//! Describes a step of generation as words in device memory, which paged attention reads through `paged_step.cu`.
//!
//! | words | hold |
//! |---|---|
//! | one for each resident value, last first | where it starts in a page. Kernels get the address after these |
//! | [`table_columns`] for each sequence | the addresses of its pages |
//! | one for each token | its sequence, above its position |
//! | one | the number of chunks, above the pages that those of a single token read |
//! | one for each chunk, and one for their end | its first token, above that count of pages for the chunks before it |
//!
//! Only changes are sent, and in most steps of decoding only the tokens' words change.

use millrace_ir::{Error, ResidentValue, Result, View};
use millrace_ops::fused::Chunk;

use crate::command::Address;

/// Rows have room to grow, so that they seldom move.
pub fn table_columns(pages: usize) -> usize {
    pages.next_power_of_two()
}

/// A step's positions, sequences and page tables, which have been checked.
pub struct Paging<'a> {
    chunks: Vec<Chunk<'a>>,
    /// By chunk, its sequence's pages up to its last token.
    pages: Vec<Vec<usize>>,
    tables: [usize; 2],
}

impl<'a> Paging<'a> {
    pub fn new(operands: &[View<'a>], max_pages: usize) -> Result<Self> {
        let &[positions, sequences, tables] = operands else { return Err(Error::internal("a step has no tables")) };
        let chunks = Chunk::all(positions, sequences, tables)?;
        let pages = |chunk: &Chunk<'_>| Ok(chunk.pages_from(0, max_pages)?.iter().map(|&it| it as usize).collect());
        let pages = chunks.iter().map(pages).collect::<Result<_>>()?;
        // With no tokens, a table may have any number of empty rows.
        let rows = if chunks.is_empty() { 0 } else { tables.shape[0] };
        Ok(Self { chunks, pages, tables: [rows, table_columns(tables.shape[1])] })
    }

    /// All that a kernel may touch.
    pub fn pages(&self) -> impl Iterator<Item = usize> {
        self.pages.iter().flatten().copied()
    }

    /// The bytes from the first word to the address that kernels get.
    pub fn origin(values: &[ResidentValue]) -> Address {
        (values.len() * size_of::<u64>()) as Address
    }

    pub fn words(&self, values: &[ResidentValue], address_of: impl Fn(usize) -> Address) -> Vec<u64> {
        let halves = |high: usize, low: usize| (high << 32 | low) as u64;
        let starts = values.iter().scan(0, |end, value| Some(std::mem::replace(end, *end + value.page_bytes()) as u64));
        let mut words = Vec::from_iter(starts);
        words.reverse();
        let [rows, columns] = self.tables;
        words.resize(values.len() + rows * columns, 0);
        for (chunk, pages) in self.chunks.iter().zip(&self.pages) {
            let row = &mut words[values.len() + chunk.sequence * columns..];
            row.iter_mut().zip(pages).for_each(|(word, &page)| *word = address_of(page));
        }
        for chunk in &self.chunks {
            words.extend(chunk.tokens.clone().map(|token| halves(chunk.sequence, chunk.position(token))));
        }
        let (header, mut decoded) = (words.len(), 0);
        words.extend([0, 0]);
        for (chunk, pages) in self.chunks.iter().zip(&self.pages) {
            decoded += if chunk.tokens.len() == 1 { pages.len() } else { 0 };
            words.push(halves(chunk.tokens.end, decoded));
        }
        words[header] = halves(self.chunks.len(), decoded);
        words
    }
}
