//! Shares the heads of paged attention among ranks, each of which then caches only what its own queries read.

use millrace_ir::{Op, ValueId};
use millrace_ops::fused::PagedAttention;

use super::builder::Builder;
use super::cut::Cut;

/// Ranks take equal runs of the heads of queries. They fall into teams, each with whole heads of keys of its own.
#[derive(Clone, Copy, PartialEq)]
pub struct Heads {
    whole: PagedAttention,
    ranks: usize,
    teams: usize,
}

impl Heads {
    pub fn new(whole: PagedAttention, ranks: usize) -> Option<Self> {
        let divides = |teams: &usize| ranks.is_multiple_of(*teams) && whole.key_heads.is_multiple_of(*teams);
        let teams = (1..=ranks).rev().find(divides)?;
        whole.heads.is_multiple_of(ranks).then_some(Self { whole, ranks, teams })
    }

    /// What each rank computes.
    pub fn layer(self) -> PagedAttention {
        PagedAttention {
            heads: self.whole.heads / self.ranks,
            key_heads: self.whole.key_heads / self.teams,
            ..self.whole
        }
    }

    /// Of Q, K or V, whose last axis this is.
    pub fn cut(self, operand: usize, axis: usize) -> Option<Cut> {
        let PagedAttention { heads, key_heads, .. } = self.whole;
        let (heads, shares) = if operand == 0 { (heads, self.ranks) } else { (key_heads, self.teams) };
        Cut::even(axis, heads * self.depth(operand), shares).map(|cut| Cut { sharers: self.ranks / shares, ..cut })
    }

    /// Makes a rank's K or V of its team's. Where its queries use the team's heads unevenly, some are repeated, so that
    /// each serves the same number.
    pub fn arrange(self, builder: &mut Builder<'_, '_>, operand: usize, of_team: ValueId) -> ValueId {
        let (PagedAttention { heads, key_heads, .. }, sharers) = (self.layer(), self.ranks / self.teams);
        if sharers == 1 || key_heads == 1 {
            return of_team;
        }
        let (group, depth) = (self.whole.heads / self.whole.key_heads, self.depth(operand));
        let first_query = builder.rank % sharers * heads;
        let used = (0..key_heads).map(|head| (first_query + head * (heads / key_heads)) / group);
        let columns = builder.list(used.flat_map(|head| head * depth..(head + 1) * depth));
        let gather = Op::new("Gather").with("axis", builder.shape(of_team).len() as i64 - 1);
        builder.add(gather, &[of_team, columns], builder.fact(of_team))
    }

    fn depth(self, operand: usize) -> usize {
        if operand == 2 { self.whole.value_depth } else { self.whole.depth }
    }
}
