
// A tile in true FP32. Threads form 16 teams. A team has some of the queries, and each of its threads some of the keys
// and some columns of the result.
namespace $name_parts {

constexpr int TEAM = 16, OWN_ROWS = ROWS / TEAM, OWN_KEYS = KEYS / TEAM, COLUMNS = WIDTH / TEAM, QUADS = WIDTH / 4;

struct alignas(COLUMNS % 4 == 0 ? 16 : 8) Columns { f32 at[COLUMNS]; };

// A thread's share of a matrix, on its way from global to shared memory.
template <int HEIGHT> struct Share {
    static constexpr int COUNT = HEIGHT * QUADS / BLOCK;
    static_assert(HEIGHT * QUADS % BLOCK == 0);
    Quad<f32> quads[COUNT];

    // `row_at` gives each row, or null for one of zeros.
    template <class RowAt> __device__ __forceinline__ void fetch(int columns, RowAt row_at) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            u32 number = i * BLOCK + threadIdx.x;
            int column = number % QUADS * 4, filled = columns % 4 == 0 ? 4 : least(columns - column, 4);
            Matrix row = row_at(number / QUADS);
            quads[i] = {};
            if (!row.first || column >= columns) continue;
            quads[i] = load_quad(row.first + (u64)column * row.column, row.column, filled);
#pragma unroll
            for (int j = 1; j < 4; j++) quads[i].at[j] = j < filled ? quads[i].at[j] : 0;
        }
    }

    __device__ __forceinline__ void stash(Quad<f32> (*to)[QUADS + 1]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            u32 number = i * BLOCK + threadIdx.x;
            to[number / QUADS][number % QUADS] = quads[i];
        }
    }
};

// Writes the rows' results, or their partial results if there is a place for those.
template <class Layout> DEVICE void stream_keys(Tile& tile, const Layout& layout, f32* partials) {
    // The spare quads spread rows over the banks. Keys and values take turns in one buffer.
    __shared__ Quad<f32> queries[ROWS][QUADS + 1], streamed[KEYS][QUADS + 1], weights[ROWS][KEYS / 4 + 1];
    int member = threadIdx.x % TEAM, top = threadIdx.x / TEAM * OWN_ROWS;
    bool has_rows = threadIdx.x / WARP * (WARP / TEAM) * OWN_ROWS < tile.count;

    Share<ROWS> own;
    Share<KEYS> next;
    auto fetch = [&](bool values, u32 first_key) {
        next.fetch(values ? VALUE_DEPTH : DEPTH, [&](u32 row) {
            u32 key = first_key + row;
            return key < tile.start() || key >= tile.end() ? Matrix{} : values ? layout.values(key) : layout.keys(key);
        });
    };
    u32 first_key = tile.start() / KEYS * KEYS;
    own.fetch(DEPTH, [&](u32 row) { return Matrix{tile.rows[row].query, 0, layout.query_step}; });
    fetch(false, first_key);
    own.stash(queries);
    f32 peaks[OWN_ROWS], totals[OWN_ROWS] = {}, sums[OWN_ROWS][COLUMNS] = {};
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++) peaks[row] = lowest<f32>();

    for (; first_key < tile.end(); first_key += KEYS) {
        __syncthreads();
        next.stash(streamed);
        __syncthreads();
        fetch(true, first_key);
        if (has_rows) {
            f32 scores[OWN_ROWS][OWN_KEYS] = {};
#pragma unroll 4
            for (int quad = 0; quad < (DEPTH + 3) / 4; quad++) {
                Quad<f32> keys[OWN_KEYS];
#pragma unroll
                for (int i = 0; i < OWN_KEYS; i++) keys[i] = streamed[i * TEAM + member][quad];
#pragma unroll
                for (int row = 0; row < OWN_ROWS; row++) {
                    Quad<f32> query = queries[top + row][quad];
#pragma unroll
                    for (int i = 0; i < 4 * OWN_KEYS; i++) {
                        scores[row][i % OWN_KEYS] += query.at[i / OWN_KEYS] * keys[i % OWN_KEYS].at[i / OWN_KEYS];
                    }
                }
            }
#pragma unroll
            for (int row = 0; row < OWN_ROWS; row++) {
                f32 peak = peaks[row];
#pragma unroll
                for (int i = 0; i < OWN_KEYS; i++) {
                    u32 key = first_key + i * TEAM + member;
                    bool is_seen = tile.rows[top + row].sees(key);
                    f32 score = is_seen ? times(scores[row][i], layout.scale) : lowest<f32>();
                    if (MASK != NO_MASK && is_seen) score += tile.rows[top + row].shift(key, layout);
                    scores[row][i] = score;
                    peak = fmax(peak, score);
                }
                peak = across_team(peak, TEAM, [](f32 a, f32 b) { return fmax(a, b); });
                // A NaN reaches the total through its weight.
                f32 shift = shift_for(peak), decay = exp(peaks[row] - shift);
                peaks[row] = peak;
                totals[row] *= decay;
#pragma unroll
                for (int column = 0; column < COLUMNS; column++) sums[row][column] *= decay;
#pragma unroll
                for (int i = 0; i < OWN_KEYS; i++) {
                    int key = i * TEAM + member;
                    totals[row] += weights[top + row][key / 4].at[key % 4] = exp(scores[row][i] - shift);
                }
            }
        }
        __syncthreads();
        next.stash(streamed);
        __syncthreads();
        fetch(false, first_key + KEYS);
        if (!has_rows) continue;
#pragma unroll 2
        for (int quad = 0; quad < KEYS / 4; quad++) {
            Quad<f32> weight[OWN_ROWS];
#pragma unroll
            for (int row = 0; row < OWN_ROWS; row++) weight[row] = weights[top + row][quad];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                Columns values = ((const Columns*)streamed[4 * quad + i])[member];
#pragma unroll
                for (int at = 0; at < OWN_ROWS * COLUMNS; at++) {
                    sums[at / COLUMNS][at % COLUMNS] += weight[at / COLUMNS].at[i] * values.at[at % COLUMNS];
                }
            }
        }
    }

#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++) {
        f32 total = across_team(totals[row], TEAM, [](f32 a, f32 b) { return a + b; }), probe = 0;
        if (top + row >= tile.count) continue;
        if (partials) {
            f32* to = partials + (top + row) * PARTIAL;
            if (member == 0) *(Quad<f32>*)(to + PARTIAL_SUMS) = {{peaks[row], total}};
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) {
                if (member * COLUMNS + i < PARTIAL_SUMS) to[member * COLUMNS + i] = sums[row][i];
            }
            continue;
        }
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) probe += sums[row][i] * 0;
        f32 factor = conclude(tile.rows[top + row], total, probe);
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            u64 column = member * COLUMNS + i;
            if (column < VALUE_DEPTH) tile.rows[top + row].result[column * layout.result_step] = sums[row][i] * factor;
        }
    }
}

}
