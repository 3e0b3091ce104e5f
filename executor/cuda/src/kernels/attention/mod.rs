//! Attention, over whole tensors or over pages. Both work in the same tiles: on tensor cores for 16-bit types, and in
//! true FP32 otherwise.

pub mod dense;
pub mod paged;
#[cfg(test)]
mod tests;

use millrace_ir::DType;
use millrace_ir::step::PAGE_TOKENS;

use super::launch::type_name;
use crate::Source;

/// The deepest heads whose tiles fit in static shared memory.
const MAX_DEPTH: usize = 256;

/// The bytes that a thread loads at once, where addresses allow.
const PIECE_BYTES: usize = 16;

type Blanks = Vec<(&'static str, String)>;

/// What is added to the scores, and what becomes of a row that has no weight left.
#[derive(Clone, Copy, Default)]
struct Masking {
    /// Its type, and whether all queries have the same row of it.
    mask: Option<(DType, bool)>,
    nan_to_zero: bool,
    masked_to_zero: bool,
}

#[derive(Clone, Copy)]
struct Tiling {
    dtype: DType,
    depth: usize,
    value_depth: usize,
    /// Of a row in shared memory.
    width: usize,
    rows: usize,
    keys: usize,
    threads: usize,
    /// As many as leave each thread the registers that it needs.
    resident_blocks: usize,
}

impl Tiling {
    fn new(dtype: DType, depth: usize, value_depth: usize) -> Option<Self> {
        let deepest = depth.max(value_depth);
        let (multiple, rows, keys, threads, resident_blocks) = match (dtype, deepest) {
            _ if depth == 0 || value_depth == 0 || deepest > MAX_DEPTH => return None,
            (DType::F32, ..=64) => (32, 64, 32, 256, 2),
            (DType::F32, ..=128) => (32, 32, 32, 256, 2),
            (DType::F32, _) => (64, 16, 16, 256, 2),
            (_, ..=64) => (16, 64, 64, 128, 3),
            (_, ..=128) => (16, 64, 64, 128, 2),
            _ => (32, 32, 32, 128, 2),
        };
        let width = deepest.next_multiple_of(multiple);
        Some(Self { dtype, depth, value_depth, width, rows, keys, threads, resident_blocks })
    }

    /// What every template of attention may use.
    fn blanks(&self) -> Blanks {
        let sizes = [("depth", self.depth), ("value_depth", self.value_depth), ("page_tokens", PAGE_TOKENS)];
        let sizes = sizes.map(|(key, size)| (key, size.to_string()));
        sizes.into_iter().chain([("T", type_name(self.dtype).to_owned())]).collect()
    }

    /// The kernel whose tiles the template `finder` finds.
    fn source(&self, stem: &str, finder: &str, masking: Masking, mut blanks: Blanks) -> Source {
        let (suffix, arithmetic) = match self.dtype {
            DType::F32 => ("exact", include_str!("../cu/attention_exact.cu")),
            _ => ("mma", include_str!("../cu/attention_mma.cu")),
        };
        let (shift, mask) = match masking.mask {
            None => (self.dtype, "NO_MASK"),
            Some((dtype, true)) => (dtype, "MASK_OF_KEYS"),
            Some((dtype, false)) => (dtype, "MASK_OF_SCORES"),
        };
        blanks.extend(self.blanks());
        blanks.extend([
            ("M", type_name(shift).to_owned()),
            ("width", self.width.to_string()),
            ("block", self.threads.to_string()),
            ("rows", self.rows.to_string()),
            ("keys", self.keys.to_string()),
            ("nan_to_zero", masking.nan_to_zero.to_string()),
            ("masked_to_zero", masking.masked_to_zero.to_string()),
            ("kind_of_mask", mask.to_owned()),
        ]);
        let (stem, template) =
            (format!("{stem}_{suffix}"), [include_str!("../cu/attention_tile.cu"), arithmetic, finder]);
        Source::with_bounds(&stem, &template.concat(), &borrowed(&blanks), self.threads, self.resident_blocks)
    }
}

fn borrowed(blanks: &Blanks) -> Vec<(&str, &str)> {
    blanks.iter().map(|(key, text)| (*key, text.as_str())).collect()
}
