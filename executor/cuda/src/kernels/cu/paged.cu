
// Attention over the pages of a cache. The rows of a chunk are its tokens, each with the heads that share one head of
// keys, so a tile reads a key once for all of them.
//
// A single token has too few rows to fill the GPU, so its keys are split over blocks. The pages that all such tokens
// read are cut into at most `parts` spans, and a token has a split for each span that ends among its own.
namespace $name_parts {

using namespace $name_step;

constexpr u32 GROUP = $group, HEADS = GROUP * KEY_HEADS, TILES_OF_TOKEN = (GROUP + ROWS - 1) / ROWS;

struct Call {
    Step step;
    // Addresses. The last two have a place for each part and each head.
    u64 q, result, partials, counters;
    i64 q_row, parts, reach, first_key, last_key, is_aligned;

    // The keys that the token at a position sees. There is at least one.
    __device__ __forceinline__ u32 end(u32 position) const { return least(position, (u32)last_key) + 1; }
    __device__ __forceinline__ u32 start(u32 position) const {
        return least(max(position - least(position, (u32)reach), (u32)first_key), end(position) - 1);
    }
};

struct Layout {
    const u64* pages;
    u64 offset;
    f32 scale;
    bool is_aligned;
    static constexpr u32 query_step = 1, result_step = 1, last_of_mask = 0;

    __device__ __forceinline__ const T* head(u32 key) const { return generic_at<T>(pages[key / SLOTS] + offset); }
    __device__ __forceinline__ Matrix keys(u32 key) const { return {head(key) + key % SLOTS * DEPTH, DEPTH, 1}; }
    __device__ __forceinline__ Matrix values(u32 key) const {
        return {head(key) + KEYS_LEN + key % SLOTS * VALUE_DEPTH, VALUE_DEPTH, 1};
    }
};

// One block's work. It has none if `count` is 0.
struct Item {
    u32 first_token, top, count;
    // The keys that it takes, if there are several splits.
    u32 start, end;
    u32 splits, split;
    // Of its first split and its first row, among the partial results and the counters.
    u32 place;
};

// Items are numbered so that a chunk's first number follows from its own word. That leaves a few numbers unused.
struct Numbering {
    const Step& step;
    u32 span;

    __device__ __forceinline__ Numbering(const Step& step, u32 parts)
        : step(step), span(max((step.decoded_pages() + parts - 1) / parts, KEYS / SLOTS)) {}

    __device__ __forceinline__ u32 items() const {
        return (u32)step.tokens * GROUP / ROWS + step.chunks() + TILES_OF_TOKEN * (step.decoded_pages() / span);
    }
    __device__ __forceinline__ u32 first_part(u32 chunk) const { return step.decoded_before(chunk) / span; }
    __device__ __forceinline__ u32 first_item(u32 chunk) const {
        return step.first_token(chunk) * GROUP / ROWS + chunk + TILES_OF_TOKEN * first_part(chunk);
    }

    __device__ __forceinline__ Item item(u32 chunk, u32 number, u32 key_head, const Call& call) const {
        u32 token = step.first_token(chunk), rows = (step.first_token(chunk + 1) - token) * GROUP;
        u32 parts = max(first_part(chunk + 1) - first_part(chunk), 1u), own = number - first_item(chunk);
        u32 top = own / parts * ROWS, split = own % parts;
        u32 position = step.position(token), start = call.start(position), end = call.end(position);
        u32 base = start / SLOTS * SLOTS, keys = end - base;
        u32 share = ((keys + parts - 1) / parts + KEYS - 1) / KEYS * KEYS, splits = (keys + share - 1) / share;
        u32 count = top < rows && split < splits ? least(rows - top, (u32)ROWS) : 0;
        base += split * share;
        u32 place = first_part(chunk) * HEADS + key_head * GROUP + top;
        return {token, top, count, max(base, start), least(base + share, end), splits, split, place};
    }
};

// Joins the splits in their own order, whichever block came last. They are read past this multiprocessor's cache.
DEVICE void join(Tile& tile, const f32* partials, u32 splits) {
    for (int at = threadIdx.x * 4; at < tile.count * PARTIAL_SUMS; at += BLOCK * 4) {
        int row = at / PARTIAL_SUMS, column = at % PARTIAL_SUMS;
        f32 peak = lowest<f32>(), total = 0, sums[4] = {}, probe = 0;
#pragma unroll 8
        for (u32 split = 0; split < splits; split++) {
            const f32* from = partials + ((u64)split * HEADS + row) * PARTIAL;
            float4 more = __ldcg((const float4*)(from + column));
            float2 scales = __ldcg((const float2*)(from + PARTIAL_SUMS));
            f32 shift = shift_for(fmax(peak, scales.x)), decay = exp(peak - shift), weight = exp(scales.x - shift);
            f32 terms[4] = {more.x, more.y, more.z, more.w};
            peak = fmax(peak, scales.x);
            total = total * decay + scales.y * weight;
#pragma unroll
            for (int i = 0; i < 4; i++) sums[i] = sums[i] * decay + terms[i] * weight;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) probe += sums[i] * 0;
        f32 factor = conclude(tile.rows[row], total, probe);
        Quad<T> result;
#pragma unroll
        for (int i = 0; i < 4; i++) result.at[i] = convert<T>(sums[i] * factor);
        store_quad(tile.rows[row].result + column, 1, VALUE_DEPTH - column, result);
    }
}

}

DEVICE void $name_body(const $name_parts::Call& call, f32 scale) {
    using namespace $name_parts;
    __shared__ Tile tile;
    __shared__ Layout layout;
    __shared__ Item item;
    for (u32 turn = blockIdx.x;; turn += gridDim.x) {
        const Step& step = call.step;
        Numbering numbering(step, call.parts);
        if (turn / KEY_HEADS >= numbering.items()) break;
        // The later tokens of a prompt see more keys, so they start first.
        u32 key_head = turn % KEY_HEADS, number = numbering.items() - 1 - turn / KEY_HEADS;
        __syncthreads();
#pragma unroll 1
        for (u32 chunk = threadIdx.x; chunk < step.chunks(); chunk += BLOCK) {
            if (number < numbering.first_item(chunk) || number >= numbering.first_item(chunk + 1)) continue;
            item = numbering.item(chunk, number, key_head, call);
            tile.count = item.count;
            layout = {step.pages(item.first_token), step.head_offset(key_head), scale, call.is_aligned != 0};
        }
        __syncthreads();
        if (item.count == 0) continue;
        auto describe_rows = [&](bool is_split) {
            if (threadIdx.x >= ROWS) return;
            u32 row = item.top + least((u32)threadIdx.x, item.count - 1);
            u32 token = item.first_token + row / GROUP, head = key_head * GROUP + row % GROUP;
            u32 position = step.position(token);
            tile.rows[threadIdx.x] = {
                generic_at<T>(call.q) + token * call.q_row + head * DEPTH,
                nullptr,
                generic_at<T>(call.result) + (u64)(token * HEADS + head) * VALUE_DEPTH,
                is_split ? item.start : call.start(position),
                is_split ? item.end : call.end(position),
            };
        };
        auto partials = [&](u32 split) {
            return generic_at<f32>(call.partials) + (u64)(item.place + split * HEADS) * PARTIAL;
        };
        describe_rows(item.splits > 1);
        __syncthreads();
        stream_keys(tile, layout, item.splits > 1 ? partials(item.split) : nullptr);
        if (item.splits > 1) {
            // The block that counts last finds all the partial results written.
            __threadfence();
            __syncthreads();
            describe_rows(false);
            u32* counter = generic_at<u32>(call.counters) + item.place;
            bool is_last = threadIdx.x == 0 && atomicAdd(counter, 1u) == item.splits - 1;
            __threadfence();
            if (!__syncthreads_or(is_last)) continue;
            join(tile, partials(0), item.splits);
        }
        settle(tile, layout);
    }
}
