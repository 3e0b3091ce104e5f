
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
    // Addresses.
    u64 q, k, v, mask, result, offsets, lengths;
    i64 tiles, before, after;
    // Neighbouring heads of queries share each head of keys.
    u32 heads, heads_of_key, queries, keys;
    u32 offset_step, length_step;
    // Whether the rows of Q, K, V and the result have no gaps, and start at multiples of 16 bytes.
    u32 is_aligned, unused;
    Strides of_q, of_k, of_v, of_mask, of_result;
};

struct Layout {
    Matrix of_keys, of_values;
    u32 query_step, result_step, last_of_mask;
    f32 scale;
    bool is_aligned;

    DEVICE Matrix from(Matrix all, u64 key) { return {all.first + key * all.row, all.row, all.column}; }
    __device__ __forceinline__ Matrix keys(u32 key) const { return from(of_keys, key); }
    __device__ __forceinline__ Matrix values(u32 key) const { return from(of_values, key); }
};

DEVICE i64 within(i64 number, i64 low, i64 high) { return number < low ? low : least(number, high); }

}

DEVICE void $name_body(const $name_parts::Call& call, f32 scale) {
    using namespace $name_parts;
    __shared__ Tile tile;
    __shared__ Layout layout;
    EACH_BLOCK(number, call.tiles) {
        // Later queries see more keys if attention is causal, so they start first.
        i64 sample = call.tiles - 1 - number;
        u32 top = ROWS * peel(sample, (call.queries + ROWS - 1) / ROWS), head = peel(sample, call.heads);
        __syncthreads();
        if (threadIdx.x < ROWS) {
            u32 query = least(top + threadIdx.x, call.queries - 1);
            i64 position = query, length = call.keys, far = 1ll << 60;
            if (call.offsets) position += within(generic_at<i64>(call.offsets)[sample * call.offset_step], -far, far);
            if (call.lengths) length = within(generic_at<i64>(call.lengths)[sample * call.length_step], 0, length);
            tile.rows[threadIdx.x] = {
                generic_at<T>(call.q) + call.of_q.at(sample, head, query),
                generic_at<Shift>(call.mask) + call.of_mask.at(sample, head, query),
                generic_at<T>(call.result) + call.of_result.at(sample, head, query),
                (u32)within(position - call.before, 0, length),
                (u32)within(position + call.after + 1, 0, length),
            };
        } else if (threadIdx.x == ROWS) {
            auto matrix = [&](u64 address, const Strides& strides) {
                const T* first = generic_at<T>(address) + strides.at(sample, head / call.heads_of_key, 0);
                return Matrix{first, strides.row, strides.column};
            };
            tile.count = least(call.queries - top, (u32)ROWS);
            layout = {
                matrix(call.k, call.of_k), matrix(call.v, call.of_v), call.of_q.column, call.of_result.column,
                (call.keys - 1) * call.of_mask.column, scale, call.is_aligned != 0,
            };
        }
        __syncthreads();
        stream_keys(tile, layout, nullptr);
        settle(tile, layout);
    }
}
