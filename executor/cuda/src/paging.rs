//! Describes a step of generation to the kernels of paged attention, as words in device memory.
//!
//! For `S` sequences of up to `P` pages and `T` tokens, there are `S * P` addresses of pages, and then a word for each
//! token: its sequence above its position. What changes least comes first, since only changes are sent.

use millrace_ir::{Error, Result, View};
use millrace_ops::fused::Chunk;

use crate::command::Address;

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
        Ok(Self { chunks, pages, tables: [tables.shape[0], tables.shape[1]] })
    }

    /// All that a kernel may touch.
    pub fn pages(&self) -> impl Iterator<Item = usize> {
        self.pages.iter().flatten().copied()
    }

    pub fn words(&self, address_of: impl Fn(usize) -> Address) -> Vec<u64> {
        let [rows, columns] = self.tables;
        let mut words = vec![0; rows * columns];
        for (chunk, pages) in self.chunks.iter().zip(&self.pages) {
            let row = &mut words[chunk.sequence * columns..];
            row.iter_mut().zip(pages).for_each(|(word, &page)| *word = address_of(page));
        }
        for chunk in &self.chunks {
            words.extend(chunk.tokens.clone().map(|token| (chunk.sequence << 32 | chunk.position(token)) as u64));
        }
        words
    }
}
