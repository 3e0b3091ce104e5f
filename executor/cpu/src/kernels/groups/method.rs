//! Which inner loop a CPU uses, and the order in which that wants the levels.

use millrace_ops::fused::{BLOCK, Groups};

use super::{Block, Sums, Tile, portable};
use crate::Isa;
use crate::streams::STREAMS;

/// All give the same sums of integers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Vnni,
    #[cfg(target_arch = "aarch64")]
    Dot,
}

impl Method {
    /// This is the only source of a method, so having one proves that the CPU has its instructions.
    pub fn of(isa: Isa) -> Self {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => Self::Vnni,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => Self::Avx2,
            #[cfg(target_arch = "aarch64")]
            _ if std::arch::is_aarch64_feature_detected!("dotprod") => Self::Dot,
            _ => Self::Portable,
        }
    }

    /// Whether it adds up all four bytes of a word, which must then be of one group.
    pub fn parts_groups(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self == Self::Vnni;
        #[cfg(not(target_arch = "x86_64"))]
        return self != Self::Portable;
    }

    /// The most rows of a tile.
    pub fn tile_rows(self) -> usize {
        if self.parts_groups() { 30 } else { super::TILE_ROWS }
    }

    /// How many panels a tile takes when it is not waiting for memory. At most [`STREAMS`].
    pub fn tile_panels(self) -> usize {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Vnni {
            return STREAMS / 2;
        }
        STREAMS / 4
    }

    /// Turns a column's words from the order of [`Groups`] into this method's, or back.
    ///
    /// Parted, an even quad has the first group's levels of itself and the next, and an odd one the second group's.
    pub fn reorder(self, groups: Groups, column: &mut [u32]) {
        if !self.parts_groups() {
            return;
        }
        for span in column[1..].chunks_exact_mut(groups.span_words()) {
            if groups.bits == 8 {
                span[1..].as_chunks_mut().0.iter_mut().for_each(swap_halves);
            } else {
                for word in &mut span[1..] {
                    let differences = (*word >> 16 ^ *word >> 4) & 0x0F0F;
                    *word ^= differences << 16 | differences << 4;
                }
            }
        }
    }

    pub fn quantize(self, values: &[[f32; BLOCK]], zero: i16, into: &mut [Block]) {
        #[cfg(target_arch = "x86_64")]
        if self != Self::Portable {
            // SAFETY: both other methods include AVX2.
            return unsafe { super::avx2::quantize(values, zero, self.parts_groups(), into) };
        }
        portable::quantize(values, zero, into);
        if self.parts_groups() {
            for block in into {
                bytemuck::cast_slice_mut(&mut block.quads).as_chunks_mut().0.iter_mut().for_each(swap_halves);
            }
        }
    }

    /// Adds a tile's products to its sums: those of each row with the first panel, then with the next.
    #[inline(always)]
    pub fn multiply<const BITS: usize>(self, tile: Tile<'_>, sums: &mut [Sums]) {
        match self {
            Self::Portable => portable::multiply::<BITS>(tile, sums),
            // SAFETY: see `of`.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => unsafe { super::avx2::multiply::<BITS>(tile, sums) },
            // SAFETY: see `of`.
            #[cfg(target_arch = "x86_64")]
            Self::Vnni => unsafe { super::vnni::multiply::<BITS>(tile, sums) },
            // SAFETY: see `of`.
            #[cfg(target_arch = "aarch64")]
            Self::Dot => unsafe { super::dot::multiply::<BITS>(tile, sums) },
        }
    }
}

/// Exchanges the first word's upper half with the second's lower.
fn swap_halves([first, second]: &mut [u32; 2]) {
    (*first, *second) = (*first & 0xFFFF | *second << 16, *first >> 16 | *second & 0xFFFF_0000);
}
