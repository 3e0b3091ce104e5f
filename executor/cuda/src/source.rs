//! CUDA source. Nothing that a user wrote reaches it, other than numbers as their bits.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

const PRELUDE: &str = concat!(
    include_str!("kernels/cu/prelude.cu"),
    include_str!("kernels/cu/entry.cu"),
    include_str!("kernels/cu/walk.cu"),
    include_str!("kernels/cu/scalar.cu"),
    include_str!("kernels/cu/mma.cu"),
    include_str!("kernels/cu/window.cu")
);

const ENTRY: &str = r#"
extern "C" __global__ void $bounds$name(
    const __grid_constant__ Signature<decltype($name_body)>::Own own, const u64* table, u32 entry, u32 words
) {
    Signature<decltype($name_body)>::run<$name_body>(own, table, entry, words);
}
"#;

/// Threads in a block, unless a kernel asks for another number. `THREADS` in the prelude is the same.
pub(crate) const THREADS: usize = 256;

/// Copies or zeroes memory for any step, so every program has it.
pub(crate) static BYTES: LazyLock<Source> =
    LazyLock::new(|| Source::new("bytes", include_str!("kernels/cu/bytes.cu"), &[]));

/// One `extern "C" __global__` function. Its name ends in a hash of its text, so equal names mean equal kernels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub name: Arc<str>,
    pub text: String,
    /// Of each block.
    pub threads: usize,
}

impl Source {
    /// Replaces each `$key` of a template by its text, and `$name` by the kernel's name.
    ///
    /// The template defines the function `$name_body`. Its parameters are pointers, numbers, and references to structs
    /// of 64-bit words. It must be right for any number of blocks along x, and no thread may leave it before a barrier
    /// that others reach.
    pub(crate) fn new(stem: &str, template: &str, blanks: &[(&str, &str)]) -> Self {
        Self::filled(stem, template, blanks, THREADS, "")
    }

    /// For blocks of `threads`, of which `resident_blocks` must fit a multiprocessor together.
    pub(crate) fn with_bounds(
        stem: &str,
        template: &str,
        blanks: &[(&str, &str)],
        threads: usize,
        resident_blocks: usize,
    ) -> Self {
        Self::filled(stem, template, blanks, threads, &format!("__launch_bounds__({threads}, {resident_blocks}) "))
    }

    fn filled(stem: &str, template: &str, blanks: &[(&str, &str)], threads: usize, bounds: &str) -> Self {
        let fill = |text: String, (key, value): &(&str, &str)| text.replace(&format!("${key}"), value);
        let text = blanks.iter().fold(template.to_owned(), fill) + &ENTRY.replace("$bounds", bounds);
        let name = format!("{stem}_{}", &blake3::hash(text.as_bytes()).to_hex()[..24]);
        Self { text: text.replace("$name", &name), name: name.into(), threads }
    }
}

/// One program for NVRTC: the prelude, and each distinct kernel in the order of their names. It needs C++17.
pub fn program<'a>(sources: impl IntoIterator<Item = &'a Source>) -> String {
    let distinct: BTreeMap<_, _> =
        sources.into_iter().chain([&*BYTES]).map(|source| (&source.name, source.text.as_str())).collect();
    [PRELUDE].into_iter().chain(distinct.into_values()).collect::<Vec<_>>().join("\n")
}
