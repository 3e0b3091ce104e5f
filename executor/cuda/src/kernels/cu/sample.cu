// What the kernels of sampling share. A row is cut into slices, a block each, so that one row keeps many
// multiprocessors busy. Nothing is sorted:
//
// 1. `survey` applies the draw's lists, and finds each slice's largest logits.
// 2. `count` sums up the row, and makes a histogram for top-k or top-p.
// 3. `sift` finds the bucket in which the cut falls, weighs the tokens before it, and lists those in it as candidates.
// 4. `pick` finds the cut among the candidates, and then the token.
//
// A row leaves a kernel at once if its draw has no use for it. Weights are summed as integers, so no result depends on
// the order in which threads arrive.
//
// NVRTC 13.0 may never finish compiling a struct that is carried round a loop, or returned from two places. So such
// values are kept as separate numbers.
#ifndef SAMPLING
#define SAMPLING
namespace sampling {

constexpr int OWN = 8, SLICE = OWN * THREADS, BUCKETS = OWN * THREADS, DRAWN_WORDS = 4;
enum { NOT_FINITE = 1, NOTHING_ALLOWED, BAD_DRAW };

struct List { u32 start, words; };

// As the crate millrace-sampling packs it.
struct Draw {
    u32 tokens, forced, logprobs;
    f32 repetition_penalty, temperature;
    u32 top_k;
    f32 top_p, min_p;
    u32 fraction[2];
    List bias, repeated, penalties, mask, gaps;
};

// Of a slice. Its peaks are the model's own, among tokens and among all logits, and count NaN as infinity.
struct Survey {
    u64 best;
    // Of the tokens that `sift` keeps.
    u64 mass;
    f32 token_peak, peak, total;
    u32 unused;
};

// Of a row.
struct Summary {
    u64 best;
    // What the candidates must make up: a count for top-k, and else a mass.
    u64 wanted;
    f32 peak, log_total;
    u32 fault, candidates;
};

static_assert(sizeof(Draw) == 80 && sizeof(Survey) == 32 && sizeof(Summary) == 32, "the host has these sizes");

// Addresses, and then sizes. From `adjusted` on it is scratch memory.
struct Operands {
    u64 drawn, logits, draws, lists, adjusted, candidates, summaries, surveys, histograms, tops;
    i64 rows, width, slices, list_words, top;
};

template <class T> DEVICE T* row_of(u64 address, i64 row, i64 len) { return pointer_at<T>(address) + row * len; }

DEVICE f64 fraction_of(const Draw& draw) { return bits_as<f64>((u64)draw.fraction[1] << 32 | draw.fraction[0]); }

DEVICE bool fits(List list, u32 width, i64 words) {
    return (i64)list.start + list.words <= words && list.words % width == 0;
}

DEVICE bool is_within(f32 x, f32 most) { return x >= 0 && x <= most; }

DEVICE f32 largest_float() { return bits_as<f32>(0x7f7fffffu); }

// Nothing else of a draw may be used unless this holds.
DEVICE bool is_valid(const Draw& draw, const Operands& on) {
    return draw.tokens >= 1 && draw.tokens <= on.width && draw.forced <= on.width && draw.logprobs <= on.top + 1 &&
           fits(draw.bias, 2, on.list_words) && fits(draw.repeated, 1, on.list_words) &&
           fits(draw.penalties, 2, on.list_words) && fits(draw.mask, 1, on.list_words) &&
           fits(draw.gaps, 2, on.list_words) && (!draw.mask.words || draw.mask.words >= (draw.tokens + 31) / 32) &&
           draw.repetition_penalty > 0 && is_within(draw.repetition_penalty, largest_float()) &&
           is_within(draw.temperature, largest_float()) && is_within(draw.top_p, 1) && is_within(draw.min_p, 1) &&
           fraction_of(draw) >= 0 && fraction_of(draw) < 1;
}

DEVICE bool is_random(const Draw& draw) { return !draw.forced && draw.temperature > 0; }
DEVICE bool has_top_k(const Draw& draw) { return draw.top_k > 0 && draw.top_k < draw.tokens; }
DEVICE bool has_top_p(const Draw& draw) { return draw.top_p < 1; }

DEVICE bool has_lists(const Draw& draw) {
    return (draw.bias.words | draw.repeated.words | draw.penalties.words | draw.mask.words | draw.gaps.words) != 0;
}

// A random row's logits after its lists. Only those of tokens may be read.
DEVICE const f32* adjusted_logits(const Draw& draw, const Operands& on, i64 row) {
    return row_of<f32>(has_lists(draw) ? on.adjusted : on.logits, row, on.width);
}

// A thread's logits of a slice, `step` apart. Those from `end` on are minus infinity.
DEVICE void load(f32 (&logits)[OWN], const f32* row, u32 first, u32 step, u32 end) {
#pragma unroll
    for (int i = 0; i < OWN; i++) logits[i] = first + i * step < end ? row[first + i * step] : lowest<f32>();
}

// A key is larger for a larger value, and among equal values for the lower place. No two are equal, and none is 0.
DEVICE u64 key_of(f32 value, u32 place) {
    u32 bits = value == 0 ? 0 : bits_as<u32>(value);
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~place;
}

DEVICE f32 value_of(u64 key) { return bits_as<f32>(key >> 63 ? (u32)(key >> 32) ^ 1u << 31 : ~(u32)(key >> 32)); }
DEVICE u32 place_of(u64 key) { return ~(u32)key; }

DEVICE f32 nan_as_infinity(f32 x) { return x != x ? highest<f32>() : x; }

// For x up to 0. It takes the CPU's steps, so ties and thresholds of weights fall alike.
DEVICE f32 exponential(f32 x) {
    constexpr f32 ROUND = 3 << 22, LN_2_HEAD = 355.0 / 512, LN_2_TAIL = 0.693147180559945309 - 355.0 / 512;
    f32 shifted = rounded_product(x, 1.44269504088896341f) + ROUND, n = shifted - ROUND;
    f32 r = x - rounded_product(n, LN_2_HEAD) - rounded_product(n, LN_2_TAIL);
    f32 series = 1.0f / 720 + rounded_product(r, 1.0f / 5040);
    series = 1.0f / 120 + rounded_product(r, series);
    series = 1.0f / 24 + rounded_product(r, series);
    series = 1.0f / 6 + rounded_product(r, series);
    series = 0.5f + rounded_product(r, series);
    series = 1 + rounded_product(r, series);
    series = 1 + rounded_product(r, series);
    return x >= -87 ? rounded_product(series, bits_as<f32>((bits_as<u32>(shifted) + 127) << 23)) : 0;
}

// The best token's is 1.
DEVICE f32 weight_of(const Draw& draw, f32 logit, f32 best) { return exponential((logit - best) / draw.temperature); }

// A weight in units of 2^-44, so that the sum of the longest row fits.
DEVICE u64 mass_of(f32 weight) {
    u32 bits = bits_as<u32>(weight), shift = 127 - (bits >> 23);
    return shift < 64 ? (u64)((bits & 0x7fffff) | 0x800000) << 21 >> shift : 0;
}

// A better token never has a later bucket. For top-k there are 64 to each doubling of the distance from the best, and
// for top-p 16 to each halving of the weight.
DEVICE u32 bucket_of(const Draw& draw, f32 logit, f32 best, f32 weight) {
    i32 by_distance = (i32)(bits_as<u32>(fabs(best - logit)) >> 17) - (119 << 6);
    i32 bucket = has_top_k(draw) ? by_distance : (127 << 4) - (i32)(bits_as<u32>(weight) >> 19);
    return greatest(least(bucket, BUCKETS - 1), 0);
}

// A sum in shared memory, where only atomics of 32 bits are single instructions.
struct Tally {
    u32 low, high;

    __device__ __forceinline__ void add(u64 amount) {
        u32 part = (u32)amount, carried = (u32)(amount >> 32) + (atomicAdd(&low, part) + part < part);
        if (carried) atomicAdd(&high, carried);
    }

    __device__ __forceinline__ u64 sum() const { return (u64)high << 32 | low; }
};

// The whole block must call these.
template <class T> DEVICE T block_sum(T x) { return across_team(x, THREADS, [](T a, T b) { return a + b; }); }
template <class T> DEVICE T block_max(T x) { return across_team(x, THREADS, [](T a, T b) { return a > b ? a : b; }); }

DEVICE u64 share_of(f32 share, u64 total) { return (u64)ceil((f64)share * (f64)total); }

// `left` is what the item at `index` had to make up.
struct Reached { u64 left; u32 index; };

// Where the running sum of all threads' amounts first reaches `wanted(total)`, which is held between 1 and the total.
template <int COUNT, class Want> DEVICE Reached reach(const u64 (&amounts)[COUNT], Want wanted) {
    __shared__ u64 of_warps[THREADS / WARP];
    __shared__ Reached reached;
    u64 own = 0, total = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) own += amounts[i];
    u64 running = own;
#pragma unroll
    for (int lanes = 1; lanes < WARP; lanes *= 2) {
        u64 earlier = __shfl_up_sync(0xffffffffu, running, lanes);
        if (threadIdx.x % WARP >= lanes) running += earlier;
    }
    __syncthreads();
    if (threadIdx.x % WARP == WARP - 1) of_warps[threadIdx.x / WARP] = running;
    if (threadIdx.x == 0) reached = {0, 0};
    __syncthreads();
    running -= own;
#pragma unroll
    for (int warp = 0; warp < THREADS / WARP; warp++) {
        if (warp < threadIdx.x / WARP) running += of_warps[warp];
        total += of_warps[warp];
    }
    u64 goal = greatest(least(wanted(total), total), 1ull);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        if (running < goal && goal <= running + amounts[i]) reached = {goal - running, threadIdx.x * COUNT + i};
        running += amounts[i];
    }
    __syncthreads();
    return reached;
}

}  // namespace sampling
#endif

