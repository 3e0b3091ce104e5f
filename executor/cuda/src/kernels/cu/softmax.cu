// A team takes a row whose elements lie `inner` apart. Its second and third passes find the row in the cache.
DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, i64 count, i64 len, i64 inner, i64 team
) {
    typedef Wide<$T> T;
    constexpr bool LOGARITHM = $logarithm;
    EACH_TEAM(row, count, team) {
        i64 outer = row, start = peel(outer, inner), end = row < count ? len : 0, first = 4 * (threadIdx.x % (int)team);
        start += outer * len * inner;
        T peak = lowest<T>();
        for (i64 at = first; at < end; at += 4 * team) {
            Quad<$T> x = load_quad(from + start + at * inner, inner, (int)least(end - at, 4ll));
#pragma unroll
            for (int i = 0; i < 4; i++) peak = greatest(peak, widen(x.at[i]));
        }
        peak = across_team(peak, (int)team, [](T a, T b) { return greatest(a, b); });
        CompensatedSum<T> share;
        for (i64 at = first; at < end; at += 4 * team) {
            Quad<$T> x = load_quad(from + start + at * inner, inner, (int)least(end - at, 4ll));
            T sum = 0;
#pragma unroll
            for (int i = 0; i < 4; i++) sum += at + i < end ? exp(widen(x.at[i]) - peak) : T(0);
            share.add(sum);
        }
        T total = across_team(share.rounded + share.lost, (int)team, [](T a, T b) { return a + b; });
        T summary = LOGARITHM ? log(total) : 1 / total;
        for (i64 at = first; at < end; at += 4 * team) {
            int filled = (int)least(end - at, 4ll);
            Quad<$T> x = load_quad(from + start + at * inner, inner, filled);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                T shifted = widen(x.at[i]) - peak;
                x.at[i] = convert<$T>(LOGARITHM ? shifted - summary : exp(shifted) * summary);
            }
            store_quad(to + start + at * inner, inner, filled, x);
        }
    }
}
