// A team normalises a contiguous row. Scales and biases repeat every `period` rows, and `span` neighbours share one.
// Moments are summed in FP64 about the row's first element, so one pass neither overflows nor cancels.
DEVICE void $name_body(
    $T* __restrict__ to, f32* means, f32* factors, const $T* __restrict__ from, const $T* __restrict__ scales,
    const $T* __restrict__ biases, i64 count, i64 len, i64 period, i64 span, f32 epsilon, i64 team
) {
    typedef Pair<f64, f64> Sums;
    constexpr bool CENTRES = $centres;
    EACH_TEAM(row, count, team) {
        i64 start = row * len, end = row < count ? len : 0, first = 4 * (threadIdx.x % (int)team);
        f64 origin = CENTRES && end > 0 ? widen(from[start]) : 0;
        if (origin - origin != 0) origin = 0;
        Sums sums = {0, 0};
#pragma unroll 2
        for (i64 at = first; at < end; at += 4 * team) {
            Quad<$T> x = load_quad(from + start + at, 1, (int)least(end - at, 4ll));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                f64 distance = at + i < end ? widen(x.at[i]) - origin : 0;
                sums = {sums.first + distance, sums.second + distance * distance};
            }
        }
        auto add = [](Sums a, Sums b) { return Sums{a.first + b.first, a.second + b.second}; };
        sums = across_team(sums, (int)team, add);
        f64 drift = CENTRES ? sums.first / len : 0, mean = origin + drift;
        f64 factor = rsqrt(greatest(sums.second / len - drift * drift, 0.0) + epsilon);
        if (first == 0 && row < count && means) means[row] = (f32)mean;
        if (first == 0 && row < count && factors) factors[row] = (f32)factor;
        i64 cycle = row, phase = peel(cycle, period) * len;
        for (i64 at = first; at < end; at += 4 * team) {
            int filled = (int)least(end - at, 4ll);
            Quad<$T> x = load_quad(from + start + at, 1, filled), scale, bias = {};
            if (span == 1) {
                scale = load_quad(scales + phase + at, 1, filled);
                if (biases) bias = load_quad(biases + phase + at, 1, filled);
            } else {
                i64 which = phase + at, within = peel(which, span);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    scale.at[i] = scales[which];
                    if (biases) bias.at[i] = biases[which];
                    if (i + 1 < filled && ++within == span) which++, within = 0;
                }
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                f32 normal = (f32)((widen(x.at[i]) - mean) * factor);
                x.at[i] = convert<$T>(normal * widen(scale.at[i]) + widen(bias.at[i]));
            }
            store_quad(to + start + at, 1, filled, x);
        }
    }
}
