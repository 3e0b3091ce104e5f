
// Attention over whole tensors. A tile is neighbouring queries of one head.
namespace $name_parts {

// In elements, and 0 along an axis that broadcasts.
struct Strides {
    u32 sample, head, row, column;

    __device__ __forceinline__ u64 at(u64 of_sample, u64 of_head, u64 of_row) const {
        return of_sample * sample + of_head * head + of_row * row;
    }
};

struct Call {
    // Neighbouring heads of queries share each head of keys.
    u32 heads, heads_of_key, queries, keys;
    u32 offset_step, length_step;
    // Whether the rows of Q, K, V and the result have no gaps, and start at multiples of 16 bytes.
    u32 is_aligned, unused;
    Strides q, k, v, mask, result;
};

struct Layout {
    Matrix of_keys, of_values;
    u32 query_step, mask_step, result_step;
    bool is_aligned;

    DEVICE Matrix from(Matrix all, u64 key) { return {all.first + key * all.row, all.row, all.column}; }
    __device__ __forceinline__ Matrix keys(u32 key) const { return from(of_keys, key); }
    __device__ __forceinline__ Matrix values(u32 key) const { return from(of_values, key); }
};

DEVICE i64 within(i64 number, i64 low, i64 high) { return number < low ? low : least(number, high); }

}

DEVICE void $name_body(
    const $T* q, const $T* k, const $T* v, const $M* mask, $T* to, const i64* offsets, const i64* lengths,
    const $name_parts::Call& call, i64 tiles, f32 scale, i64 before, i64 after
) {
    using namespace $name_parts;
    __shared__ Tile tile;
    __shared__ Layout layout;
    EACH_BLOCK(number, tiles) {
        // Later queries see more keys if attention is causal, so they start first.
        i64 sample = tiles - 1 - number;
        u32 top = ROWS * peel(sample, (call.queries + ROWS - 1) / ROWS), head = peel(sample, call.heads);
        __syncthreads();
        if (threadIdx.x < ROWS) {
            u32 query = least(top + threadIdx.x, call.queries - 1);
            i64 position = query, length = call.keys;
            if (offsets) position += within(offsets[sample * call.offset_step], -(1ll << 60), 1ll << 60);
            if (lengths) length = within(lengths[sample * call.length_step], 0, length);
            tile.rows[threadIdx.x] = {
                q + call.q.at(sample, head, query), mask + call.mask.at(sample, head, query),
                to + call.result.at(sample, head, query),
                (u32)within(position - before, 0, length), (u32)within(position + after + 1, 0, length),
            };
        } else if (threadIdx.x == ROWS) {
            u32 key_head = head / call.heads_of_key;
            tile.count = least(call.queries - top, (u32)ROWS);
            layout = {
                {k + call.k.at(sample, key_head, 0), call.k.row, call.k.column},
                {v + call.v.at(sample, key_head, 0), call.v.row, call.v.column},
                call.q.column, call.mask.column, call.result.column, call.is_aligned != 0,
            };
        }
        __syncthreads();
        stream_keys(tile, layout, scale, nullptr);
        settle(tile, layout, scale);
    }
}
