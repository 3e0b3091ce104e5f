//! The signature of a step plan, which computes some tokens of many sequences against a cache in pages.
//!
//! All sequences lie on one flat axis of `T` tokens. Their lengths and page tables are data, not shapes.
//!
//! An encoder-decoder's plan also has [`SOURCE`] and [`ENCODED`]. The keys and values that its encoder makes are the
//! first of a sequence, and the sequence's tokens start at [`first_position`]. A run asks for one of the two outputs.

use crate::{Axis, DType, TensorSpec};

/// INT64 `[T]`.
pub const TOKENS: &str = "tokens";
/// INT64 `[T]`: each token's place in its sequence.
pub const POSITIONS: &str = "positions";
/// INT64 `[T]`: each token's row in [`PAGES`]. One sequence's tokens are adjacent, with rising consecutive positions.
pub const SEQUENCES: &str = "sequences";
/// INT64 `[S, P]`: each sequence's page numbers. Entries past its length are never read.
pub const PAGES: &str = "pages";
/// INT64 `[R]`: the tokens whose logits are wanted. There may be none.
pub const ROWS: &str = "rows";
/// The output, FP32 `[R, vocabulary]`.
pub const LOGITS: &str = "logits";

/// What the encoder reads, for one sequence.
pub const SOURCE: &str = "source";
/// An output that says nothing. A run that asks for it encodes [`SOURCE`] into the pages. It takes the encoder's
/// [`POSITIONS`], from 0, with their [`SEQUENCES`] and [`PAGES`], and needs no other input.
pub const ENCODED: &str = "encoded";

/// UINT32 `[R, 20]`: how each row's token is chosen. Only a plan that [samples](crate::Plan::sampled_logits) has
/// this input and the next two. The crate `millrace-sampling` says what their words mean.
pub const DRAWS: &str = "draws";
/// UINT32 `[L]`: the biases, penalties and masks of the draws that have any.
pub const LISTS: &str = "lists";
/// UINT32 `[K, 0]`, which has no bytes to copy: each result has room for `K` of the likeliest tokens.
pub const TOP: &str = "top";
/// The output in place of [`LOGITS`], UINT32 `[R, 4 + 2 K]`: each row's token, or its fault.
pub const DRAWN: &str = "drawn";

/// How many neighbouring tokens of a sequence have their keys and values in one page.
pub const PAGE_TOKENS: usize = 16;

/// Where a sequence's tokens start, after so many of its encoder's. No page has both, so sequences can share a source.
pub fn first_position(encoded: usize) -> usize {
    encoded.next_multiple_of(PAGE_TOKENS)
}

/// In the order tokens, positions, sequences, pages and rows.
pub fn inputs() -> Vec<TensorSpec> {
    let input = |name: &str, axes: &[&str]| TensorSpec {
        name: name.to_owned(),
        dtype: DType::I64,
        shape: Some(axes.iter().map(|&axis| Axis::Named(axis.to_owned())).collect()),
        default: None,
    };
    vec![
        input(TOKENS, &[TOKENS]),
        input(POSITIONS, &[TOKENS]),
        input(SEQUENCES, &[TOKENS]),
        input(PAGES, &[SEQUENCES, PAGES]),
        input(ROWS, &[ROWS]),
    ]
}
