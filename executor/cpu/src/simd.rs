//! Chooses an instruction set at run time.
//!
//! Code that is generic over [`Simd`] gets that set's instructions only if it is inlined into [`vectorized`], so
//! such functions, and closures within them, are `#[inline(always)]`.

use fearless_simd::Level;
pub(crate) use fearless_simd::prelude::*;

/// The most FP32 lanes in any set's vector.
pub const MAX_LANES: usize = 16;

/// Sixteen lanes, in as many registers as that takes. A long chain of dependent instructions keeps more units busy so.
pub type Wide<S> = fearless_simd::f32x16<S>;

/// A vector of FP32, native or [`Wide`].
pub trait Floats<S: Simd>: SimdFloat<S, Element = f32> {}

impl<S: Simd, V: SimdFloat<S, Element = f32>> Floats<S> for V {}

/// Proof that this CPU has an instruction set.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    Baseline(Baseline),
}

#[cfg(target_arch = "x86_64")]
pub type Baseline = fearless_simd::Sse2;
#[cfg(target_arch = "aarch64")]
pub type Baseline = fearless_simd::Neon;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub type Baseline = fearless_simd::Fallback;

impl Isa {
    /// Every set that this CPU has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let level = Level::new();
        #[cfg(target_arch = "x86_64")]
        let sets =
            [level.as_avx512().map(Self::Avx512), level.as_avx2().map(Self::Avx2), level.as_sse2().map(Self::Baseline)];
        #[cfg(target_arch = "aarch64")]
        let sets = [level.as_neon().map(Self::Baseline)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let sets = [level.is_fallback().then(|| Self::Baseline(Baseline::new()))];
        sets.into_iter().flatten()
    }

    pub fn best() -> Self {
        Self::available().next().expect("every CPU has its architecture's baseline")
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            Self::Baseline(_) if cfg!(target_arch = "x86_64") => "SSE2",
            Self::Baseline(_) if cfg!(target_arch = "aarch64") => "NEON",
            Self::Baseline(_) => "portable",
        }
    }

    pub(crate) fn lanes(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::f32s::LEN
        }
        with_isa!(self, simd => of(simd))
    }

    pub(crate) fn tile_vectors(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            tile_vectors::<S>()
        }
        with_isa!(self, simd => of(simd))
    }
}

/// The most vectors across a register tile: four with 32 registers, three with AVX2's 16, and two with SSE2's, which
/// needs a spare one for want of a fused multiply-add.
pub const fn tile_vectors<S: Simd>() -> usize {
    match S::f32s::LEN {
        8 => 3,
        4 if !cfg!(target_arch = "aarch64") => 2,
        _ => 4,
    }
}

/// Runs `$body` with `$simd` as the token of an [`Isa`].
macro_rules! with_isa {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2($simd) => $body,
            $crate::Isa::Baseline($simd) => $body,
        }
    };
}

/// [`with_isa`], with the body compiled for that instruction set.
macro_rules! vectorized {
    ($isa:expr, $simd:ident => $body:expr) => {
        $crate::simd::with_isa!($isa, $simd => fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body))
    };
}

pub(crate) use {vectorized, with_isa};

#[inline(always)]
pub fn splat<S: Simd>(simd: S, value: f32) -> S::f32s {
    S::f32s::splat(simd, value)
}

#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32], at: usize, padding: f32) -> S::f32s {
    load_as(simd, values, at, padding)
}

/// The vector at `values[at..]`, with `padding` in lanes past the end.
#[inline(always)]
pub fn load_as<S: Simd, V: Floats<S>>(simd: S, values: &[f32], at: usize, padding: f32) -> V {
    match values.get(at..at + V::LEN) {
        Some(whole) => V::from_slice(simd, whole),
        None => V::from_slice(simd, &padded(&values[at..], padding)[..V::LEN]),
    }
}

#[cold]
fn padded(values: &[f32], padding: f32) -> [f32; MAX_LANES] {
    let mut lanes = [padding; MAX_LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

/// Writes as much of a vector to `values[at..]` as fits.
#[inline(always)]
pub fn store<S: Simd, V: Floats<S>>(vector: V, values: &mut [f32], at: usize) {
    match values.get_mut(at..at + V::LEN) {
        Some(whole) => vector.store_slice(whole),
        None => {
            let mut lanes = [0.0; MAX_LANES];
            vector.store_slice(&mut lanes[..V::LEN]);
            let count = values.len() - at;
            values[at..].copy_from_slice(&lanes[..count]);
        }
    }
}

/// # Safety
/// A whole vector must be readable there.
#[inline(always)]
pub unsafe fn read<S: Simd, V: Floats<S>>(simd: S, from: *const f32) -> V {
    // SAFETY: the caller's duty.
    V::from_slice(simd, unsafe { std::slice::from_raw_parts(from, V::LEN) })
}

/// # Safety
/// A whole vector must be writable there, and nothing else may be using it.
#[inline(always)]
pub unsafe fn write<S: Simd, V: Floats<S>>(vector: V, to: *mut f32) {
    // SAFETY: the caller's duty.
    vector.store_slice(unsafe { std::slice::from_raw_parts_mut(to, V::LEN) });
}

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of the baseline.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Asks for a cache line that will be read once, so that it displaces little else. Any address will do.
#[inline(always)]
pub fn prefetch_once<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of the baseline.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_NTA }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// Emits nothing, but keeps the compiler from moving loads and stores past it.
#[inline(always)]
pub fn keep_order() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("", options(nostack, preserves_flags));
    }
}

/// Asks for a cache line in order to write it, which also takes it from other cores. Any address will do.
#[inline(always)]
pub fn prefetch_to_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}
