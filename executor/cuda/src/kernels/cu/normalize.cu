// A team normalises a contiguous row. Scales and biases repeat every `period` rows, and `span` neighbours share one.
// It works in FP32: one pass finds the mean, and a second the moments about that, which also mend the mean's rounding.

// A thread's packs of a row. It keeps the first few in registers for all passes, and reads any others again.
struct $name_share {
    static constexpr int WIDTH = 16 / sizeof($T), HELD = $held;
    PackWords<$T, WIDTH> held[HELD];
    const $T* row;
    int first, stride;
    i64 end;

    __device__ __forceinline__ int filled(i64 at) const { return (int)least(end - at, (i64)WIDTH); }

    __device__ __forceinline__ void load(const $T* its_row, int its_first, int its_stride, i64 its_end) {
        row = its_row, first = its_first, stride = its_stride, end = its_end;
#pragma unroll
        for (int turn = 0; turn < HELD; turn++) {
            int at = first + turn * stride;
            held[turn] = at < end ? load_words<WIDTH>(row + at, 1, filled(at)) : PackWords<$T, WIDTH>{};
        }
    }

    template <class Visit> __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
        for (int turn = 0; turn < HELD; turn++) {
            int at = first + turn * stride;
            if (at < end) visit(at, filled(at), bits_as<Pack<$T, WIDTH>>(held[turn]));
        }
#pragma unroll 1
        for (i64 at = first + HELD * stride; at < end; at += stride) {
            visit(at, filled(at), load_pack<WIDTH>(row + at, 1, filled(at)));
        }
    }
};

// For a row whose FP32 moments overflow, vanish or cancel. About its first element, FP64 sums do none of those.
// The whole block must call it, with an `end` of 0 for the other rows.
DEVICE Pair<f64, f64> $name_exact_moments(const $T* row, i64 end, i64 len, f32 epsilon, int team) {
    typedef Pair<f64, f64> Sums;
    f64 origin = $centres && end > 0 ? widen(row[0]) : 0;
    if (origin - origin != 0) origin = 0;
    Sums sums = {0, 0};
#pragma unroll 1
    for (i64 at = threadIdx.x % team; at < end; at += team) {
        f64 distance = widen(row[at]) - origin;
        sums = {sums.first + distance, sums.second + distance * distance};
    }
    sums = across_team(sums, team, [](Sums a, Sums b) { return Sums{a.first + b.first, a.second + b.second}; });
    f64 drift = $centres ? sums.first / len : 0;
    return {origin + drift, rsqrt(greatest(sums.second / len - drift * drift, 0.0) + epsilon)};
}

DEVICE void $name_body(
    $T* __restrict__ to, f32* means, f32* factors, const $T* __restrict__ from, const $T* __restrict__ scales,
    const $T* __restrict__ biases, i64 count, i64 len, i64 period, i64 span, f32 epsilon, i64 team
) {
    constexpr bool CENTRES = $centres;
    constexpr int WIDTH = $name_share::WIDTH;
    typedef Pack<$T, WIDTH> Elements;
    typedef Pair<f32, f32> Sums;
    int member = threadIdx.x % (int)team;
    EACH_TEAM(row, count, team) {
        i64 start = row * len, end = row < count ? len : 0;
        $name_share share;
        share.load(from + start, WIDTH * member, WIDTH * (int)team, end);

        f32 centre = 0;
        if (CENTRES) {
            share.each([&](i64, int filled, Elements x) {
                f32 sum = 0;
#pragma unroll
                for (int i = 0; i < WIDTH; i++) sum += i < filled ? widen(x.at[i]) : 0.f;
                centre += sum;
            });
            centre = across_team(centre, (int)team, [](f32 a, f32 b) { return a + b; }) / (f32)len;
        }
        Sums sums = {0, 0};
        share.each([&](i64, int filled, Elements x) {
            Sums more = {0, 0};
#pragma unroll
            for (int i = 0; i < WIDTH; i++) {
                f32 distance = i < filled ? widen(x.at[i]) - centre : 0.f;
                more = {CENTRES ? more.first + distance : 0.f, more.second + distance * distance};
            }
            sums = {sums.first + more.first, sums.second + more.second};
        });
        auto add = [](Sums a, Sums b) { return Sums{a.first + b.first, a.second + b.second}; };
        sums = across_team(sums, (int)team, add);
        f32 drift = CENTRES ? sums.first / (f32)len : 0.f, variance = sums.second / (f32)len - drift * drift;
        f32 spread = variance + epsilon, mean = centre + drift, factor = rsqrtf(spread);
        bool is_odd = row < count && !(spread >= 1e-30f && spread <= 1e37f && drift * drift <= variance);

        i64 cycle = row, phase = peel(cycle, period) * len;
        if (!is_odd) {
            share.each([&](i64 at, int filled, Elements x) {
                Elements scale, bias = {};
                if ($by_element || span == 1) {
                    scale = load_pack<WIDTH>(scales + phase + at, 1, filled);
                    if (biases) bias = load_pack<WIDTH>(biases + phase + at, 1, filled);
                } else {
                    i64 which = phase + at, within = peel(which, span);
#pragma unroll
                    for (int i = 0; i < WIDTH; i++) {
                        scale.at[i] = scales[which];
                        if (biases) bias.at[i] = biases[which];
                        if (i + 1 < filled && ++within == span) which++, within = 0;
                    }
                }
#pragma unroll
                for (int i = 0; i < WIDTH; i++) {
                    f32 normal = (widen(x.at[i]) - centre - drift) * factor;
                    x.at[i] = convert<$T>(normal * widen(scale.at[i]) + widen(bias.at[i]));
                }
                store_pack(to + start + at, 1, filled, x);
            });
        }
        // A team is within a warp or is the block, so all who must meet below agree.
        if (__any_sync(0xffffffffu, is_odd)) {
            if (!is_odd) end = 0;
            Pair<f64, f64> exact = $name_exact_moments(from + start, end, len, epsilon, (int)team);
            if (is_odd) mean = (f32)exact.first, factor = (f32)exact.second;
#pragma unroll 1
            for (i64 at = member; at < end; at += team) {
                i64 which = phase + at;
                if (!$by_element) peel(which, span);
                f32 normal = (f32)((widen(from[start + at]) - exact.first) * exact.second);
                to[start + at] = convert<$T>(normal * widen(scales[which]) + (biases ? widen(biases[which]) : 0.f));
            }
        }
        if (member == 0 && row < count && means) means[row] = mean;
        if (member == 0 && row < count && factors) factors[row] = factor;
    }
}
