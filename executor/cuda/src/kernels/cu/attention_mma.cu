
// A tile in FP16 or BF16, on tensor cores. A warp keeps 16 queries and their sums in registers. Values arrive while it
// multiplies by the keys, and the next keys while it multiplies by the values.
namespace $name_parts {

constexpr int WARPS = BLOCK / WARP;
// The sums of deep heads would not fit in registers, so two warps share each row, and take half of its columns each.
constexpr int SHARERS = WARPS * 16 / ROWS;
constexpr int STEPS = (DEPTH + 15) / 16, VALUE_STEPS = (VALUE_DEPTH + 16 * SHARERS - 1) / (16 * SHARERS);
// The rows that one warp moves, and the pieces of 16 bytes in each.
constexpr int STRIP = ROWS / WARPS, PIECES = WIDTH / 8;
static_assert(KEYS == ROWS && PAGE_TOKENS % STRIP == 0 && STRIP * PIECES % WARP == 0);

// Rows are an odd number of pieces apart, so any eight neighbours lie in different banks.
struct alignas(16) Buffer { T at[ROWS][WIDTH + 8]; };

DEVICE f32 quick_exp(f32 x) {
#ifdef __CUDA_ARCH__
    f32 y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504f));
    return y;
#else
    return exp2(x * 1.44269504f);
#endif
}

// Starts to fill this warp's strip. `row_at` gives each row's address, and whether it is wanted in place of zeros.
template <int COLUMNS, class RowAt> DEVICE void start_strip(Buffer& buffer, bool is_aligned, u32 step, RowAt row_at) {
    auto strip = buffer.at + threadIdx.x / WARP * STRIP;
    u32 lane = threadIdx.x % WARP;
    if (COLUMNS % 8 == 0 && is_aligned) {
        // So many lanes share a row. Any eight that write together take rows as far apart, and so other banks.
        constexpr int LANES = PIECES % 8 == 0 ? 8 : PIECES % 4 == 0 ? 4 : 2;
        u32 first_row = lane % 8 / LANES * LANES + lane / 8 % LANES + lane / (8 * LANES) * 8, left = lane % LANES * 8;
#pragma unroll
        for (int down = 0; down < STRIP; down += WARP / LANES) {
            Pair<const T*, bool> row = row_at(first_row + down);
#pragma unroll
            for (int across = 0; across < WIDTH; across += 8 * LANES) {
                bool is_inside = across + 8 * LANES <= COLUMNS || left + across < COLUMNS;
                const T* from = is_inside ? row.first + left + across : row.first;
                start_copy(&strip[first_row][left] + down * (WIDTH + 8) + across, from, row.second && is_inside);
            }
        }
    } else {
#pragma unroll 1
        for (u32 at = lane; at < STRIP * WIDTH; at += WARP) {
            u32 column = at % WIDTH;
            Pair<const T*, bool> row = row_at(at / WIDTH);
            strip[at / WIDTH][column] = row.second && column < COLUMNS ? row.first[(u64)column * step] : T{};
        }
    }
    group_copies();
}

template <bool VALUES, class Layout>
DEVICE void start_keys(Buffer& buffer, const Tile& tile, const Layout& layout, u32 first_key) {
    u32 start = tile.start(), end = tile.end(), top = first_key + threadIdx.x / WARP * STRIP;
    u32 nearest = min(max(top, start), end - 1);
    Matrix matrix = VALUES ? layout.values(nearest) : layout.keys(nearest);
    start_strip<VALUES ? VALUE_DEPTH : DEPTH>(buffer, layout.is_aligned, matrix.column, [&](u32 row) {
        bool is_seen = top + row - start < end - start;
        return Pair<const T*, bool>{matrix.first + (u64)(is_seen ? top + row - nearest : 0) * matrix.row, is_seen};
    });
}

template <class Layout> DEVICE void write_results(const Buffer& buffer, const Tile& tile, const Layout& layout) {
    if (VALUE_DEPTH % 8 == 0 && layout.is_aligned) {
        for (int at = threadIdx.x * 8; at < tile.count * VALUE_DEPTH; at += BLOCK * 8) {
            int row = at / VALUE_DEPTH, column = at % VALUE_DEPTH;
            *(Bytes16*)(tile.rows[row].result + column) = *(const Bytes16*)&buffer.at[row][column];
        }
        return;
    }
#pragma unroll 1
    for (int at = threadIdx.x; at < tile.count * VALUE_DEPTH; at += BLOCK) {
        int row = at / VALUE_DEPTH, column = at % VALUE_DEPTH;
        tile.rows[row].result[(u64)column * layout.result_step] = buffer.at[row][column];
    }
}

// Writes the rows' results, or their partial results if there is a place for those.
template <class Layout> DEVICE void stream_keys(Tile& tile, const Layout& layout, f32* partials) {
    __shared__ Buffer keys, values;
    __shared__ float2 shifts[KEYS / 2];
    // If tiles have few rows, as in decoding, this spreads their busy warps over a multiprocessor's four schedulers.
    int lane = threadIdx.x % WARP, role = (threadIdx.x / WARP + blockIdx.x) % WARPS;
    int top = role / SHARERS * 16, left = role % SHARERS * VALUE_STEPS * 16;
    // The lane's two rows are this and the eighth after it.
    Row* own = tile.rows + top + lane / 4;
    bool has_rows = top < tile.count;

    u32 end = tile.end(), first_key = tile.start() < end ? tile.start() / PAGE_TOKENS * PAGE_TOKENS : end;
    start_strip<DEPTH>(values, layout.is_aligned, layout.query_step, [&](u32 row) {
        row += threadIdx.x / WARP * STRIP;
        return Pair<const T*, bool>{tile.rows[row].query, (int)row < tile.count};
    });
    if (first_key < end) start_keys<false>(keys, tile, layout, first_key);
    await_copies<0>();
    __syncthreads();
    Blocks queries[STEPS] = {};
    if (has_rows) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            queries[step] = load_blocks<false>(&values.at[top + lane % 16][step * 16 + lane / 16 * 8]);
        }
    }

    Sums sums[2 * VALUE_STEPS] = {};
    f32 peaks[2] = {lowest<f32>(), lowest<f32>()}, totals[2] = {};
#pragma unroll 1
    for (; first_key < end; first_key += KEYS) {
        await_copies<0>();
        __syncthreads();
        start_keys<true>(values, tile, layout, first_key);
        Shift shift = {};
        if (MASK == MASK_OF_KEYS && threadIdx.x < KEYS) shift = tile.rows[0].shift(first_key + threadIdx.x, layout);
        bool is_busy = has_rows && first_key < tile.rows[top + 15].end && first_key + KEYS > tile.rows[top].start;
        Sums scores[KEYS / 8] = {};
        if (is_busy) {
#pragma unroll
            for (int at = 0; at < STEPS * KEYS / 16; at++) {
                int step = at / (KEYS / 16), part = at % (KEYS / 16);
                int key = part * 16 + lane / 16 * 8 + lane % 8;
                Blocks b = load_blocks<false>(&keys.at[key][step * 16 + lane / 8 % 2 * 8]);
                multiply_add<T>(scores[2 * part], queries[step], b.at[0], b.at[1]);
                multiply_add<T>(scores[2 * part + 1], queries[step], b.at[2], b.at[3]);
            }
        }
        if (MASK == MASK_OF_KEYS && threadIdx.x < KEYS) ((f32*)shifts)[threadIdx.x] = widen(shift);
        await_copies<0>();
        __syncthreads();
        if (first_key + KEYS < end) start_keys<false>(keys, tile, layout, first_key + KEYS);
        if (!is_busy) continue;

        bool sees_all = first_key >= tile.rows[top + 15].start && first_key + KEYS <= tile.rows[top].end;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Row row = own[8 * half];
            auto score = [&](int i) -> f32& { return scores[i / 2].at[2 * half + i % 2]; };
            auto key_of = [&](int i) { return first_key + i / 2 * 8 + lane % 4 * 2 + i % 2; };
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                score(i) *= layout.scale;
                if (MASK == MASK_OF_KEYS) {
                    float2 pair = shifts[i / 2 * 4 + lane % 4];
                    score(i) += i % 2 ? pair.y : pair.x;
                } else if (MASK == MASK_OF_SCORES) {
                    score(i) += widen(row.shift(key_of(i), layout));
                }
            }
            if (!sees_all) {
#pragma unroll
                for (int i = 0; i < KEYS / 4; i++) score(i) = row.sees(key_of(i)) ? score(i) : lowest<f32>();
            }
            f32 peak = peaks[half];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) peak = fmax(peak, score(i));
            peak = across_team(peak, 4, [](f32 a, f32 b) { return fmax(a, b); });
            f32 shift = shift_for(peak), decay = quick_exp(peaks[half] - shift);
            peaks[half] = peak;
            totals[half] *= decay;
#pragma unroll
            for (int i = 0; i < 4 * VALUE_STEPS; i++) sums[i / 2].at[2 * half + i % 2] *= decay;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) totals[half] += score(i) = quick_exp(score(i) - shift);
        }
#pragma unroll
        for (int part = 0; part < KEYS / 16; part++) {
            Blocks weights;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Sums& from = scores[2 * part + i / 2];
                weights.at[i] = pack_pair<T>(from.at[i % 2 * 2], from.at[i % 2 * 2 + 1]);
            }
#pragma unroll
            for (int step = 0; step < VALUE_STEPS; step++) {
                Blocks b = load_blocks<true>(&values.at[part * 16 + lane % 16][left + step * 16 + lane / 16 * 8]);
                multiply_add<T>(sums[2 * step], weights, b.at[0], b.at[1]);
                multiply_add<T>(sums[2 * step + 1], weights, b.at[2], b.at[3]);
            }
        }
    }

    // No warp reads the keys after the last barrier, so the results can pass through their buffer.
#pragma unroll
    for (int half = 0; half < 2; half++) {
        f32 total = across_team(totals[half], 4, [](f32 a, f32 b) { return a + b; }), probe = 0;
        int row = top + lane / 4 + 8 * half, column = left + lane % 4 * 2;
        if (row >= tile.count) continue;
        if (partials) {
            f32* to = partials + row * PARTIAL;
            if (column == 0) *(Quad<f32>*)(to + PARTIAL_SUMS) = {{peaks[half], total}};
#pragma unroll
            for (int i = 0; i < 2 * VALUE_STEPS; i++) {
                if (column + 8 * i >= PARTIAL_SUMS) continue;
                *(float2*)(to + column + 8 * i) = make_float2(sums[i].at[2 * half], sums[i].at[2 * half + 1]);
            }
            continue;
        }
#pragma unroll
        for (int i = 0; i < 4 * VALUE_STEPS; i++) probe += sums[i / 2].at[2 * half + i % 2] * 0;
        f32 factor = conclude(tile.rows[row], total, probe);
#pragma unroll
        for (int i = 0; i < 2 * VALUE_STEPS; i++) {
            u32 pair = pack_pair<T>(sums[i].at[2 * half] * factor, sums[i].at[2 * half + 1] * factor);
            *(u32*)&keys.at[row][column + 8 * i] = pair;
        }
    }
    __syncthreads();
    if (!partials) write_results(keys, tile, layout);
}

}
