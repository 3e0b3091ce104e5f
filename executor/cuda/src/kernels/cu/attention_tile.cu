// Attention whose scores are never written out: a block takes a tile of queries and streams keys past them, rescaling
// its sums whenever a row's greatest score grows. Keys that none of the tile's queries sees are never read.
//
// A kernel is this file, then one that defines `stream_keys` for its type, and then one that finds the tiles. That one
// has a `Layout`, which says where the keys and values are, how far apart the elements of a row lie, and the scale.
// Both lie in shared memory, as arguments are read only when needed, to leave the registers for sums.
namespace $name_parts {

typedef $T T;
typedef $M Shift;
constexpr int DEPTH = $depth, VALUE_DEPTH = $value_depth, WIDTH = $width;
constexpr int BLOCK = $block, ROWS = $rows, KEYS = $keys;
enum Mask { NO_MASK, MASK_OF_KEYS, MASK_OF_SCORES };
constexpr Mask MASK = $kind_of_mask;
constexpr bool NAN_TO_ZERO = $nan_to_zero, ZEROES = NAN_TO_ZERO || ($masked_to_zero && MASK != NO_MASK);
// A `Matrix` of keys or values holds up to the next multiple of this many.
[[maybe_unused]] constexpr int PAGE_TOKENS = $page_tokens;
// A row's result over some of its keys is its sums, and then a quad that starts with its peak and its total.
constexpr int PARTIAL_SUMS = (VALUE_DEPTH + 3) / 4 * 4, PARTIAL = PARTIAL_SUMS + 4;

struct Matrix {
    const T* first;
    u32 row, column;
};

enum Doubt : u32 { SUM_IS_NOT_FINITE = 1, MAY_BE_MASKED = 2 };

struct Row {
    const T* query;
    const Shift* mask;
    T* result;
    // The keys that it sees. Neither end falls from one row to the next.
    u32 start, end;
    u32 doubts;

    __device__ __forceinline__ bool sees(u32 key) const { return key - start < end - start; }
    // Any key may be asked for, also where the mask has one column.
    template <class Layout> __device__ __forceinline__ Shift shift(u32 key, const Layout& layout) const {
        return mask[min(key, layout.last_of_mask)];
    }
};

// In shared memory. The rows from `count` on repeat the last one, and are not written.
struct Tile {
    Row rows[ROWS];
    int count;

    __device__ __forceinline__ u32 start() const { return rows[0].start; }
    __device__ __forceinline__ u32 end() const { return rows[ROWS - 1].end; }
};

// What to subtract from scores. While all is masked there is no peak.
DEVICE f32 shift_for(f32 peak) { return peak == lowest<f32>() ? 0 : peak; }

// Gives the factor for some of a row's sums, and notes if `settle` must look at the row. `probe` is those sums times 0.
DEVICE f32 conclude(Row& row, f32 total, f32 probe) {
    if (probe != 0 && (ZEROES || total == total)) atomicOr(&row.doubts, (u32)SUM_IS_NOT_FINITE);
    else if (ZEROES && !NAN_TO_ZERO && total == 0) atomicOr(&row.doubts, (u32)MAY_BE_MASKED);
    return total == 0 && (ZEROES || row.start >= row.end) ? 0 : 1 / total;
}

// Writes a row's result as the operator defines it, from only the keys that the row sees. It takes a warp.
template <class Layout> DEVICE void attend_plainly(const Row& row, const Layout& layout) {
    int lane = threadIdx.x % WARP;
    auto shift = [&](u32 key) { return MASK == NO_MASK ? 0 : widen(row.shift(key, layout)); };
    bool is_masked = ZEROES;
#pragma unroll 1
    for (u32 key = row.start + lane; is_masked && key < row.end; key += WARP) is_masked = shift(key) == lowest<f32>();
    is_masked = __all_sync(0xffffffffu, is_masked);
    if (is_masked && row.doubts == MAY_BE_MASKED) return;

    constexpr int COLUMNS = (VALUE_DEPTH + WARP - 1) / WARP;
    f32 peak = lowest<f32>(), total = 0, sums[COLUMNS] = {};
    // The passes find the peak, the total and the sums.
#pragma unroll 1
    for (int pass = 0; pass < 3; pass++) {
#pragma unroll 1
        for (u32 first = row.start; first < row.end; first += WARP) {
            f32 weight = 0;
            if (first + lane < row.end) {
                Matrix key = layout.keys(first + lane);
                f32 score = 0;
#pragma unroll 1
                for (u64 i = 0; i < DEPTH; i++) {
                    score += widen(row.query[i * layout.query_step]) * widen(key.first[i * key.column]);
                }
                score = times(score, layout.scale) + shift(first + lane);
                if (pass == 0) peak = fmax(peak, score);
                weight = exp(score - peak);
            }
            if (pass == 1) total += weight;
            if (pass < 2) continue;
            weight = total != total && (NAN_TO_ZERO || is_masked) ? 0 : weight / total;
#pragma unroll 1
            for (u32 key = first; key < least(first + WARP, row.end); key++) {
                f32 factor = __shfl_sync(0xffffffffu, weight, key - first);
                Matrix value = layout.values(key);
#pragma unroll
                for (int i = 0; i < COLUMNS; i++) {
                    u64 column = i * WARP + lane;
                    if (column < VALUE_DEPTH) sums[i] += factor * widen(value.first[column * value.column]);
                }
            }
        }
        if (pass == 0) peak = across_team(peak, WARP, [](f32 a, f32 b) { return fmax(a, b); });
        if (pass == 1) total = across_team(total, WARP, [](f32 a, f32 b) { return a + b; });
    }
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
        u64 column = i * WARP + lane;
        if (column < VALUE_DEPTH) row.result[column * layout.result_step] = convert<T>(sums[i]);
    }
}

// Writes the doubtful rows again. A weight of 0 does not hide a value that is not finite, and sums can overflow.
template <class Layout> DEVICE void settle(const Tile& tile, const Layout& layout) {
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x / WARP; row < tile.count; row += BLOCK / WARP) {
        if (tile.rows[row].doubts) attend_plainly(tile.rows[row], layout);
    }
}

}
