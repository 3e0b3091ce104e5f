//! Which elements of a value each rank takes.

use std::ops::Range;

use millrace_ir::{Dim, Fact};

/// Along `axis`, rank `r` takes `len` indices from `first + r / sharers * len` on, in each run of `period`.
///
/// The period divides the axis. It is less than the whole where heads share an axis with something outer, as in
/// `batch * heads`, and `first` is above 0 where a value is one of several that were made side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cut {
    pub axis: usize,
    pub period: usize,
    pub first: usize,
    pub len: usize,
    /// How many neighbouring ranks take the same part, as those do whose queries share a head of keys.
    pub sharers: usize,
}

impl Cut {
    /// Equal shares of a whole axis.
    pub fn even(axis: usize, size: usize, ranks: usize) -> Option<Self> {
        let cut = Self { axis, period: size, first: 0, len: size / ranks, sharers: 1 };
        (size > 0 && size.is_multiple_of(ranks)).then_some(cut)
    }

    /// Whether the ranks' parts, joined in order, are the whole value.
    pub fn is_even(self, fact: &Fact, ranks: usize) -> bool {
        fact.shape.as_ref().and_then(|shape| Self::even(self.axis, shape[self.axis].size()?, ranks)) == Some(self)
    }

    pub fn on(self, axis: usize) -> Self {
        Self { axis, ..self }
    }

    /// The same fractions of another period, if they are whole numbers.
    pub fn rescaled(self, period: usize) -> Option<Self> {
        let scale = |count: usize| count.checked_mul(period).filter(|it| it.is_multiple_of(self.period));
        let (first, len) = (scale(self.first)? / self.period, scale(self.len)? / self.period);
        (len > 0).then_some(Self { period, first, len, ..self })
    }

    /// The cut of an axis of size `outer`, within which this one's, of size `inner`, starts at `offset`.
    pub fn within(self, inner: &Dim, offset: usize, outer: &Dim) -> Option<Self> {
        (inner.size()? == self.period).then_some(Self { period: outer.size()?, first: self.first + offset, ..self })
    }

    pub fn range(self, rank: usize) -> Range<usize> {
        let start = self.first + rank / self.sharers * self.len;
        start..start + self.len
    }

    /// What is left of an axis of this size.
    pub fn size(self, whole: &Dim) -> Dim {
        whole.div_floor(&self.period.into()) * self.len
    }

    pub fn fact(self, whole: &Fact) -> Fact {
        resized(whole, self.axis, |size| self.size(size))
    }
}

pub fn resized(fact: &Fact, axis: usize, size: impl Fn(&Dim) -> Dim) -> Fact {
    let mut fact = fact.clone();
    fact.shape.iter_mut().for_each(|shape| shape[axis] = size(&shape[axis]));
    fact
}
