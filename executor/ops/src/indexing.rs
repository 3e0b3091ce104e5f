//! Operators that read or write where data tells them to.

mod gather;
mod locate;
mod one_hot;
mod scatter;
mod select;

pub(crate) use gather::take;
pub use locate::position;

use crate::Definition;

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Compress", (2, 2), select::Compress::build),
    Definition::new("Gather", (2, 2), gather::Gather::build),
    Definition::new("GatherElements", (2, 2), gather::GatherElements::build),
    Definition::new("GatherND", (2, 2), gather::GatherNd::build),
    Definition::new("NonZero", (1, 1), select::NonZero::build),
    Definition::new("OneHot", (3, 3), one_hot::OneHot::build),
    Definition::new("ScatterElements", (3, 3), scatter::Scatter::elements),
    Definition::new("ScatterND", (3, 3), scatter::Scatter::slices),
    Definition::new("TensorScatter", (2, 3), scatter::TensorScatter::build),
    Definition::new("Unique", (1, 1), select::Unique::build),
];
