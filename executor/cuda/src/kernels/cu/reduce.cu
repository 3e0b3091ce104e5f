// A thread's quads of a row.
struct $name_share {
    const $T* row;
    const Walk<1>& along;
    i64 first, end, stride;

    // Visits each element, and its place in the row.
    template <class Visit> __device__ __forceinline__ void each(Visit visit) const {
        for (i64 quad = first; quad < end; quad += stride) {
            i64 offset[1];
            int filled = find_quad(along, quad, offset);
            Quad<$T> elements = load_quad(row + offset[0], along.strides[0][0], filled);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (i < filled) visit(widen(elements.at[i]), 4 * quad + i);
            }
        }
    }
};

// A team sums up one of the `parts` of a row. With several parts, a first launch writes their states to `partial`,
// and a second, with `joins` set, reads those in place of the row's quads.
DEVICE void $name_body(
    $R* __restrict__ result, const $T* __restrict__ from, void* partial, const Walk<1>& rows, const Walk<1>& along,
    i64 count, i64 len, i64 quads, i64 parts, i64 joins, i64 team
) {
    typedef Wide<$T> T;
    typedef $State State;
    auto combine = [](State a, State b) -> State { return $combine; };
    int member = threadIdx.x % (int)team;
    EACH_TEAM(item, count * parts, team) {
        i64 row = item, part = parts > 1 ? peel(row, parts) : 0, start[1] = {0};
        advance(rows, 0, row, start);
        i64 first = part * team + member, end = row < count ? quads : 0;
        $name_share share = {from + start[0], along, first, end, parts * team};
        State state = $identity;
        bool is_done = joins;
        for (i64 quad = first; quad < end && joins; quad += parts * team) {
            state = combine(state, ((const State*)partial)[row * quads + quad]);
        }
#if $is_quick
        // Most GPUs are slow in FP64. A thread turns to that only if its own share overflows or may have underflowed.
        if (!joins) {
            typedef f32 State;
            CompensatedSum<f32> sum;
            bool is_zero = true;
            share.each([&](T x, i64) { sum.add($term), is_zero &= x == 0; });
            is_done = is_zero || (fabs(sum.rounded) >= 1e-25f && fabs(sum.rounded + sum.lost) < highest<f32>());
            if (is_done) state = (f64)sum.rounded + sum.lost;
        }
#endif
        if (!is_done) share.each([&](T x, [[maybe_unused]] i64 place) { state = combine(state, $term); });
        state = across_team(state, (int)team, combine);
        if (member != 0 || row >= count) continue;
        if (parts > 1) ((State*)partial)[item] = state;
        else result[row] = convert<$R>($finish);
    }
}
