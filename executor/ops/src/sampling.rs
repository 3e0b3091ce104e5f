//! Operators that read an image at places which another tensor gives, and that choose among such places.

mod grid;
mod regions;
pub(crate) mod stencil;
mod suppression;

use crate::Definition;

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("AffineGrid", (2, 2), grid::AffineGrid::build),
    Definition::new("GridSample", (2, 2), grid::GridSample::build),
    Definition::new("MaxRoiPool", (2, 2), regions::MaxRoiPool::build),
    Definition::new("NonMaxSuppression", (2, 5), suppression::NonMaxSuppression::build),
    Definition::new("RoiAlign", (3, 3), regions::RoiAlign::build),
];
