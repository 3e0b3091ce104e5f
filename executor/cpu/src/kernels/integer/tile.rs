//! Exact sums of a few rows of bytes times a few panels, written once over an instruction set's [`Dot`].

use bytemuck::{Pod, Zeroable};
use fearless_simd::{i16x32, i32x16};

#[cfg(target_arch = "aarch64")]
use super::arm;
#[cfg(target_arch = "x86_64")]
use super::x86;
use crate::Isa;
use crate::memory::parts;
use crate::simd::{Bytes, Simd, SimdBase, SimdIntWiden, keep_order, prefetch, with_isa};

/// Columns in a panel. For each four depths, a panel holds each column's four weights side by side.
pub const WIDTH: usize = 16;
/// The most panels in a band, which is what is multiplied and finished together.
pub const BAND: usize = 4;

/// One row's sums across a panel.
pub type Line = [i32; WIDTH];

/// How bytes are multiplied. Only [`Method::available`] makes one, so each is proof of its instructions.
#[derive(Clone, Copy, Debug)]
pub enum Method {
    #[cfg(target_arch = "x86_64")]
    Vnni512(x86::Vnni512),
    #[cfg(target_arch = "x86_64")]
    Vnni256(x86::Vnni256),
    #[cfg(target_arch = "x86_64")]
    Octets(x86::Octets),
    #[cfg(target_arch = "aarch64")]
    Sdot(arm::Sdot),
    /// Both factors have 16 bits, from [`widen_row`] and [`widen_panel`].
    Widened(Isa),
}

impl Method {
    /// Those that go with an instruction set on this CPU, fastest first.
    pub fn available(isa: Isa) -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let direct = [
            x86::Vnni512::of(isa).map(Self::Vnni512),
            x86::Vnni256::of(isa).map(Self::Vnni256),
            x86::Octets::of(isa).map(Self::Octets),
        ];
        #[cfg(target_arch = "aarch64")]
        let direct = [arm::Sdot::detect().map(Self::Sdot)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let direct = [None];
        direct.into_iter().flatten().chain([Self::Widened(isa)])
    }

    /// A set that is not the CPU's best stands for the CPUs that have no more than that set.
    pub fn best(isa: Isa) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let (Some(octets), Isa::Avx512(_)) = (x86::Octets::of(isa), Isa::best()) {
            return Self::Octets(octets);
        }
        Self::available(isa).next().unwrap_or(Self::Widened(isa))
    }

    /// Whether some weights could saturate its sums.
    pub fn saturates(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self, Self::Octets(_));
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// Whether it takes the left factor signed. The weights always are.
    pub fn is_signed(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        return matches!(self, Self::Sdot(_));
        #[cfg(not(target_arch = "aarch64"))]
        false
    }

    /// Writes each row's line for each panel. `stride` lines part one row's from the next one's.
    pub fn multiply(self, rows: Rows<'_>, panels: Panels<'_>, sums: &mut [Line], stride: usize) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Vnni512(dot) => multiply(dot, rows, panels, sums, stride),
            #[cfg(target_arch = "x86_64")]
            Self::Vnni256(dot) => multiply(dot, rows, panels, sums, stride),
            #[cfg(target_arch = "x86_64")]
            Self::Octets(dot) => multiply(dot, rows, panels, sums, stride),
            #[cfg(target_arch = "aarch64")]
            Self::Sdot(dot) => multiply(dot, rows, panels, sums, stride),
            Self::Widened(isa) => with_isa!(isa, simd => multiply(Pairs(simd), rows, panels, sums, stride)),
        }
    }
}

/// A row is `len` elements at each of the `segments` past its start. Both lists ascend.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub bytes: &'a [u8],
    pub starts: &'a [usize],
    pub segments: &'a [usize],
    pub len: usize,
}

#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub bytes: &'a [u8],
    pub count: usize,
    pub stride: usize,
    /// Weights that are needed later, which the tiles share out prefetching.
    pub ahead: &'a [u8],
}

/// One turn of a tile's inner loop, for one row and one panel.
pub trait Dot: Copy {
    /// The most rows and panels whose sums fit in registers.
    const ROWS: usize;
    const PANELS: usize = 1;
    /// The depths of one turn, and the bytes of each element.
    const DEPTH: usize = 4;
    const SIZE: usize = 1;

    type Left: Pod;
    type Weights: Pod;
    type Sums: Pod;

    fn add(self, sums: Self::Sums, left: Self::Left, weights: Self::Weights) -> Self::Sums;

    /// [`sum`], compiled for these instructions.
    ///
    /// # Safety
    /// As for that.
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(self, tile: &mut Tile<'_>);
}

pub struct Tile<'a> {
    rows: Rows<'a>,
    weights: *const u8,
    panel_stride: usize,
    sums: &'a mut [Line],
    sums_stride: usize,
    ahead: *const u8,
    ahead_step: usize,
}

fn multiply<D: Dot>(dot: D, rows: Rows<'_>, panels: Panels<'_>, sums: &mut [Line], stride: usize) {
    let reach = rows.starts.iter().max().zip(rows.segments.iter().max()).map_or(0, |(a, b)| a + b + rows.len);
    let (depth, count) = (rows.segments.len() * rows.len, rows.starts.len());
    assert!(reach * D::SIZE <= rows.bytes.len() && rows.len.is_multiple_of(D::DEPTH));
    assert!((panels.count - 1) * panels.stride + depth * WIDTH * D::SIZE <= panels.bytes.len());
    let turns = count.div_ceil(D::ROWS) * panels.count.div_ceil(D::PANELS) * depth / D::DEPTH;
    let (mut ahead, ahead_step) = (panels.ahead.as_ptr(), panels.ahead.len().div_ceil(turns).min(64));
    for first in (0..panels.count).step_by(D::PANELS) {
        for own in parts(count, D::ROWS) {
            let tile = &mut Tile {
                rows: Rows { starts: &rows.starts[own.clone()], ..rows },
                weights: panels.bytes[first * panels.stride..].as_ptr(),
                panel_stride: panels.stride,
                sums: &mut sums[own.start * stride + first..],
                sums_stride: stride,
                ahead,
                ahead_step,
            };
            // SAFETY: the rows and the panels were found to be inside their slices.
            unsafe {
                match panels.count - first {
                    4.. if const { D::PANELS >= 4 } => of_height::<D, 4>(dot, tile),
                    3.. if const { D::PANELS >= 3 } => of_height::<D, 3>(dot, tile),
                    2.. if const { D::PANELS >= 2 } => of_height::<D, 2>(dot, tile),
                    _ => of_height::<D, 1>(dot, tile),
                }
            }
            ahead = tile.ahead;
        }
    }
}

/// # Safety
/// As for [`sum`].
#[inline(always)]
unsafe fn of_height<D: Dot, const PANELS: usize>(dot: D, tile: &mut Tile<'_>) {
    // SAFETY: the caller's duty.
    unsafe {
        match tile.rows.starts.len() {
            6 if const { D::ROWS >= 6 } => dot.tile::<6, PANELS>(tile),
            5 if const { D::ROWS >= 5 } => dot.tile::<5, PANELS>(tile),
            4 if const { D::ROWS >= 4 } => dot.tile::<4, PANELS>(tile),
            3 => dot.tile::<3, PANELS>(tile),
            2 => dot.tile::<2, PANELS>(tile),
            _ => dot.tile::<1, PANELS>(tile),
        }
    }
}

/// # Safety
/// Every segment of the rows, and as many depths of `PANELS` panels, must be readable.
#[inline(always)]
pub unsafe fn sum<D: Dot, const ROWS: usize, const PANELS: usize>(dot: D, tile: &mut Tile<'_>) {
    let Tile { rows, mut weights, panel_stride, mut ahead, ahead_step, .. } = *tile;
    let mut starts = [rows.bytes.as_ptr(); ROWS];
    for (start, offset) in starts.iter_mut().zip(&rows.starts[..ROWS]) {
        *start = start.wrapping_add(offset * D::SIZE);
    }
    let mut sums = [[D::Sums::zeroed(); PANELS]; ROWS];
    for &segment in rows.segments {
        let (mut at, end) = (segment * D::SIZE, (segment + rows.len) * D::SIZE);
        while at < end {
            let mut across = [D::Weights::zeroed(); PANELS];
            for (panel, own) in across.iter_mut().enumerate() {
                // SAFETY: the caller's duty.
                *own = unsafe { read(weights.wrapping_add(panel.wrapping_mul(panel_stride))) };
            }
            prefetch(ahead);
            for (sums, start) in sums.iter_mut().zip(&starts) {
                // SAFETY: the caller's duty.
                let left = unsafe { read(start.wrapping_add(at)) };
                for (sums, weights) in sums.iter_mut().zip(&across) {
                    *sums = dot.add(*sums, left, *weights);
                }
                keep_order();
            }
            (weights, ahead) = (weights.wrapping_add(size_of::<D::Weights>()), ahead.wrapping_add(ahead_step));
            at = at.wrapping_add(size_of::<D::Left>());
        }
    }
    tile.ahead = ahead;
    let out = &mut tile.sums[..(ROWS - 1) * tile.sums_stride + PANELS];
    for (row, sums) in sums.iter().enumerate() {
        for (panel, sums) in sums.iter().enumerate() {
            let line = out.as_mut_ptr().wrapping_add(row.wrapping_mul(tile.sums_stride).wrapping_add(panel));
            // SAFETY: it is inside `out`.
            unsafe { *line = bytemuck::cast(*sums) };
        }
    }
}

/// # Safety
/// A whole `T` must be readable there, at any alignment.
#[inline(always)]
pub unsafe fn read<T: Pod>(from: *const u8) -> T {
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    // SAFETY: the caller's duty.
    unsafe { (*from.cast::<Unaligned<T>>()).0 }
}

/// Pairs of 16-bit factors, on any instruction set.
#[derive(Clone, Copy)]
struct Pairs<S>(S);

impl<S: Simd> Dot for Pairs<S> {
    const ROWS: usize = if S::f32s::LEN == 4 && !cfg!(target_arch = "aarch64") { 3 } else { 5 };
    const DEPTH: usize = 2;
    const SIZE: usize = 2;

    type Left = i32;
    type Weights = [i16; 2 * WIDTH];
    type Sums = Line;

    #[inline(always)]
    fn add(self, sums: Line, left: i32, weights: Self::Weights) -> Line {
        let left: i16x32<S> = i32x16::splat(self.0, left).bitcast();
        (i32x16::load_array(self.0, sums) + left.pairwise_dot_product(i16x32::load_array(self.0, weights))).to_array()
    }

    unsafe fn tile<const ROWS: usize, const PANELS: usize>(self, tile: &mut Tile<'_>) {
        self.0.vectorize(
            #[inline(always)]
            // SAFETY: the caller's duty.
            || unsafe { sum::<Self, ROWS, PANELS>(self, tile) },
        );
    }
}

#[inline(always)]
pub fn widen_row(bytes: &[u8], into: &mut [u16]) {
    into.iter_mut().zip(bytes).for_each(|(wide, &byte)| *wide = byte.into());
}

/// Parts each line of quads into two lines of pairs.
#[inline(always)]
pub fn widen_panel<S: Simd>(simd: S, quads: &[Line], into: &mut [[Line; 2]]) {
    for (&quads, pairs) in quads.iter().zip(into) {
        let bytes: i16x32<S> = i32x16::load_array(simd, quads).bitcast();
        let (even, odd): (i32x16<S>, i32x16<S>) = (((bytes << 8) >> 8).bitcast(), (bytes >> 8).bitcast());
        let (early, late) = ((even & 0xFFFF) | (odd << 16), ((even >> 16) & 0xFFFF) | (odd & !0xFFFF));
        *pairs = [early.to_array(), late.to_array()];
    }
}
