//! What the batcher hands to the engine.

/// One sequence of a [`Batcher`](crate::Batcher). Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(crate) u64);

/// The most that one step may hold. Each counts as at least 1.
#[derive(Clone, Copy, Debug)]
pub struct StepBudget {
    pub tokens: usize,
    /// Rows of logits, each of 4 bytes for every token of the vocabulary. This also bounds how many sequences decode
    /// at once, so keep it below `tokens`.
    pub rows: usize,
    /// Whether a source may be encoded while other sequences could go on.
    pub may_encode: bool,
}

#[derive(Debug)]
pub enum Schedule {
    Step(Step),
    /// There is nothing to do until a sequence is added, resumed or given its next token.
    Idle,
    /// Nothing can run, because the oldest sequence lacks memory. Room for so many more pages lets it run.
    Starved {
        sequence: SequenceId,
        pages: usize,
    },
}

/// The inputs of one run of the model, for T tokens of S sequences. It returns R rows of logits.
///
/// A step that [encodes](Self::encodes) has one member, the positions of its source, and neither tokens nor rows.
#[derive(Debug, Default)]
pub struct Step {
    /// `[T]`. One sequence's tokens are adjacent, and in order.
    pub tokens: Vec<i64>,
    /// `[T]`: each token's place in its sequence.
    pub positions: Vec<i64>,
    /// `[T]`: each token's row of `pages`.
    pub sequences: Vec<i64>,
    /// `[S, P]`, padded with 0.
    pub pages: Vec<i64>,
    /// `[S, P]`. P is a power of two, so that shapes repeat.
    pub pages_shape: [usize; 2],
    /// `[R]`: the tokens whose logits are wanted. It is empty if the step only takes long prompts further.
    pub rows: Vec<i64>,
    /// `[R]`: whose each row of logits is. Over its completed steps, a sequence gets each of its rows once, in order,
    /// and those of rejected drafts besides.
    pub row_sequences: Vec<SequenceId>,
    /// `[S]`: whose each row of `pages` is.
    pub members: Vec<SequenceId>,
    /// How many of the tokens are drafts. Each has a row.
    pub drafted: usize,
    pub(crate) serial: u64,
}

impl Step {
    /// Whether it fills its one member's first pages from that sequence's source.
    pub fn encodes(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Whether each member has one token and its row, beside any draft.
    pub fn only_decodes(&self) -> bool {
        self.tokens.len() == self.members.len() + self.drafted && self.rows.len() == self.tokens.len()
    }

    /// The token whose logits a row has.
    pub fn row_token(&self, row: usize) -> u32 {
        self.tokens[self.rows[row] as usize] as u32
    }
}
