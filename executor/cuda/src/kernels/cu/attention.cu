// Attention whose scores are never written out: a block takes a tile of queries and streams tiles of keys past them,
// rescaling its sums whenever a row's greatest score grows. One launch serves calls of different sizes.
// If queries see only some keys, the tiles that none of the block's queries sees are skipped.
namespace $name_parts {

constexpr int DEPTH = $depth, VALUE_DEPTH = $value_depth, WIDTH = $width, QUERIES = $queries, KEYS = 32;
// Threads form 16 teams. A team has ROWS queries, and each of its threads two keys and COLUMNS of the result.
constexpr int TEAM = 16, ROWS = QUERIES / TEAM, COLUMNS = WIDTH / TEAM, QUADS = WIDTH / 4;

struct Call {
    // Of Q, K, V, the mask, the result, the first positions and the lengths, in elements from the kernel's pointers.
    i64 offsets[7];
    u32 batch, heads, queries, keys;
    // Four bits for each tensor, set for the axes along which it broadcasts.
    u32 broadcasts;
    // Neighbouring heads of queries share each.
    u32 key_heads;
};

struct Calls { Call at[$calls]; };

struct alignas(COLUMNS % 4 == 0 ? 16 : 8) Columns { f32 at[COLUMNS]; };

// One head of a tensor.
struct Matrix { i64 start, row, column; };

// The template's arguments say where batch, heads, rows and columns stand among the tensor's own axes.
template <int... PLACES>
DEVICE Matrix matrix_of(const Call& call, int tensor, i64 sample, i64 head, i64 rows, i64 columns) {
    constexpr int places[4] = {PLACES...};
    i64 heads = tensor == 1 || tensor == 2 ? call.key_heads : call.heads;
    i64 sizes[4] = {call.batch, heads, rows, columns}, strides[4];
    u32 broadcasts = call.broadcasts >> 4 * tensor;
#pragma unroll
    for (int axis = 0; axis < 4; axis++) {
        strides[axis] = broadcasts >> axis & 1 ? 0 : 1;
#pragma unroll
        for (int other = 0; other < 4; other++) {
            if (places[other] > places[axis] && !(broadcasts >> other & 1)) strides[axis] *= sizes[other];
        }
    }
    return {call.offsets[tensor] + sample * strides[0] + head * strides[1], strides[2], strides[3]};
}

// One sequence's element of a list, within these limits.
DEVICE i64 element_of(const i64* list, const Call& call, int tensor, i64 sample, i64 low, i64 high) {
    i64 element = list[call.offsets[tensor] + (call.broadcasts >> 4 * tensor & 1 ? 0 : sample)];
    return element < low ? low : least(element, high);
}

// The keys that a query sees. Neither end falls as the query rises.
struct Seen {
    u32 start, end;

    __device__ __forceinline__ bool has(i64 key) const { return key >= start && key < end; }
};

// A thread's share of a tile, on its way from global to shared memory. What lies outside the matrix is zero.
template <int HEIGHT> struct Share {
    static constexpr int COUNT = HEIGHT * QUADS / THREADS;
    Quad<$T> quads[COUNT];

    __device__ __forceinline__ void fetch(const $T* from, const Matrix& matrix, i64 top, i64 rows, int columns) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int number = i * THREADS + threadIdx.x, column = number % QUADS * 4;
            i64 row = top + number / QUADS;
            quads[i] = {};
            if (row >= rows || column >= columns) continue;
            int filled = columns % 4 == 0 ? 4 : least(columns - column, 4);
            const $T* first = from + matrix.start + row * matrix.row + column * matrix.column;
            quads[i] = load_quad(first, matrix.column, filled);
#pragma unroll
            for (int j = 1; j < 4; j++) quads[i].at[j] = j < filled ? quads[i].at[j] : $T{};
        }
    }

    __device__ __forceinline__ void stash(Quad<f32> (*tile)[QUADS + 1]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int number = i * THREADS + threadIdx.x;
            const $T* x = quads[i].at;
            tile[number / QUADS][number % QUADS] = {{widen(x[0]), widen(x[1]), widen(x[2]), widen(x[3])}};
        }
    }
};

}

DEVICE void $name_body(
    const $T* __restrict__ q, const $T* __restrict__ k, const $T* __restrict__ v, const $T* __restrict__ mask,
    $T* __restrict__ to, const i64* __restrict__ positions, const i64* __restrict__ lengths,
    const $name_parts::Calls& calls, i64 tiles, f32 scale, i64 before, i64 after
) {
    using namespace $name_parts;
    constexpr bool NAN_TO_ZERO = $nan_to_zero, MASKED_TO_ZERO = $masked_to_zero;
    constexpr bool ZEROES = NAN_TO_ZERO || MASKED_TO_ZERO, BOUNDED = $bounded;
    // The spare quads spread rows over the banks. Keys and values take turns in one tile.
    __shared__ Quad<f32> queries[QUERIES][QUADS + 1], streamed[KEYS][QUADS + 1], weights[QUERIES][KEYS / 4 + 1];
    // In registers, these would leave room for only one block at a time.
    __shared__ Matrix of_keys, of_values, of_mask, result;
    __shared__ Seen seen[QUERIES];
    int member = threadIdx.x % TEAM, first_row = threadIdx.x / TEAM * ROWS;
    EACH_BLOCK(tile, tiles) {
        i64 sample = tile, tiles_of_head;
        int which = 0;
        for (;; which++) {
            tiles_of_head = ((i64)calls.at[which].queries + QUERIES - 1) / QUERIES;
            i64 tiles_of_call = tiles_of_head * calls.at[which].heads * calls.at[which].batch;
            if (sample < tiles_of_call) break;
            sample -= tiles_of_call;
        }
        Call call = calls.at[which];
        i64 top = QUERIES * peel(sample, tiles_of_head), head = peel(sample, call.heads);
        __syncthreads();
        if (threadIdx.x == 0) {
            i64 key_head = (u32)head / (call.heads / call.key_heads);
            of_keys = matrix_of<$k_places>(call, 1, sample, key_head, call.keys, DEPTH);
            of_values = matrix_of<$v_places>(call, 2, sample, key_head, call.keys, VALUE_DEPTH);
            of_mask = matrix_of<0, 1, 2, 3>(call, 3, sample, head, call.queries, call.keys);
            result = matrix_of<$out_places>(call, 4, sample, head, call.queries, VALUE_DEPTH);
        }
        if (BOUNDED && threadIdx.x < QUERIES) {
            i64 position = least(top + threadIdx.x, (i64)call.queries - 1), length = call.keys;
            if (positions) position += element_of(positions, call, 5, sample, -(1ll << 60), 1ll << 60);
            if (lengths) length = element_of(lengths, call, 6, sample, 0, length);
            auto within = [&](i64 key) { return (u32)(key < 0 ? 0 : least(key, length)); };
            seen[threadIdx.x] = {within(position - before), within(position + after + 1)};
        }
        Share<QUERIES> own;
        Share<KEYS> next;
        own.fetch(q, matrix_of<$q_places>(call, 0, sample, head, call.queries, DEPTH), top, call.queries, DEPTH);
        __syncthreads();
        i64 first_key = BOUNDED ? seen[0].start / KEYS * KEYS : 0;
        next.fetch(k, of_keys, first_key, call.keys, DEPTH);
        own.stash(queries);
        f32 peaks[ROWS], totals[ROWS] = {}, sums[ROWS][COLUMNS] = {};
#pragma unroll
        for (int row = 0; row < ROWS; row++) peaks[row] = lowest<f32>();

        for (; first_key < (BOUNDED ? seen[QUERIES - 1].end : call.keys); first_key += KEYS) {
            __syncthreads();
            next.stash(streamed);
            __syncthreads();
            next.fetch(v, of_values, first_key, call.keys, VALUE_DEPTH);
            f32 scores[ROWS][2] = {};
#pragma unroll 4
            for (int quad = 0; quad < (DEPTH + 3) / 4; quad++) {
                Quad<f32> keys[2] = {streamed[member][quad], streamed[member + TEAM][quad]};
#pragma unroll
                for (int row = 0; row < ROWS; row++) {
                    Quad<f32> query = queries[first_row + row][quad];
#pragma unroll
                    for (int i = 0; i < 8; i++) scores[row][i % 2] += query.at[i / 2] * keys[i % 2].at[i / 2];
                }
            }
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                i64 masks = of_mask.start + least(top + first_row + row, (i64)call.queries - 1) * of_mask.row;
                f32 peak = peaks[row];
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    i64 key = first_key + half * TEAM + member;
                    bool is_seen = BOUNDED ? seen[first_row + row].has(key) : key < call.keys;
                    f32 score = is_seen ? times(scores[row][half], scale) : lowest<f32>();
                    if (mask && is_seen) score += widen(mask[masks + key * of_mask.column]);
                    scores[row][half] = score;
                    peak = fmax(peak, score);
                }
                peak = across_team(peak, TEAM, [](f32 a, f32 b) { return fmax(a, b); });
                // While all is masked there is no peak to subtract. A NaN reaches the total through its weight.
                f32 shift = peak == lowest<f32>() ? 0 : peak, decay = peak == peaks[row] ? 1 : exp(peaks[row] - shift);
                peaks[row] = peak;
                totals[row] *= decay;
#pragma unroll
                for (int column = 0; column < COLUMNS; column++) sums[row][column] *= decay;
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    f32 weight = exp(scores[row][half] - shift);
                    totals[row] += weight;
                    int key = half * TEAM + member;
                    weights[first_row + row][key / 4].at[key % 4] = ZEROES && weight != weight ? 0 : weight;
                }
            }
            __syncthreads();
            next.stash(streamed);
            __syncthreads();
            next.fetch(k, of_keys, first_key + KEYS, call.keys, DEPTH);
            // A weight of 0 would not hide a value that is not finite.
            if (BOUNDED && (first_key < seen[QUERIES - 1].start || first_key + KEYS > seen[0].end)) {
#pragma unroll 1
                for (int key = 0; key < KEYS; key++) {
                    Columns values = ((const Columns*)streamed[key])[member];
#pragma unroll
                    for (int row = 0; row < ROWS; row++) {
                        if (!seen[first_row + row].has(first_key + key)) continue;
                        f32 weight = weights[first_row + row][key / 4].at[key % 4];
#pragma unroll
                        for (int column = 0; column < COLUMNS; column++) sums[row][column] += weight * values.at[column];
                    }
                }
                continue;
            }
#pragma unroll 2
            for (int quad = 0; quad < KEYS / 4; quad++) {
                Quad<f32> weight[ROWS];
#pragma unroll
                for (int row = 0; row < ROWS; row++) weight[row] = weights[first_row + row][quad];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    Columns values = ((const Columns*)streamed[4 * quad + i])[member];
#pragma unroll
                    for (int at = 0; at < ROWS * COLUMNS; at++) {
                        sums[at / COLUMNS][at % COLUMNS] += weight[at / COLUMNS].at[i] * values.at[at % COLUMNS];
                    }
                }
            }
        }

#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            f32 total = across_team(totals[row], TEAM, [](f32 a, f32 b) { return a + b; });
            i64 query = top + first_row + row;
            Seen keys = BOUNDED ? seen[first_row + row] : Seen{0, call.keys};
            bool is_zero = (NAN_TO_ZERO || (MASKED_TO_ZERO && mask)) && !(total > 0);
            if (!NAN_TO_ZERO && is_zero && query < call.queries) {
#pragma unroll 1
                for (i64 key = keys.start; key < keys.end; key++) {
                    is_zero &= widen(mask[of_mask.start + query * of_mask.row + key * of_mask.column]) == lowest<f32>();
                }
            }
            f32 factor = is_zero || keys.start == keys.end ? 0 : 1 / total;
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) {
                int column = member * COLUMNS + i;
                if (query >= call.queries || column >= VALUE_DEPTH) continue;
                to[result.start + query * result.row + column * result.column] = convert<$T>(sums[row][i] * factor);
            }
        }
    }
}
