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
        State state = $identity;
        for (i64 quad = part * team + member; quad < quads && row < count; quad += parts * team) {
            if (joins) {
                state = combine(state, ((const State*)partial)[row * quads + quad]);
                continue;
            }
            i64 offset[1];
            int filled = find_quad(along, quad, offset);
            Quad<$T> elements = load_quad(from + start[0] + offset[0], along.strides[0][0], filled);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                T x = widen(elements.at[i]);
                if (i < filled) state = combine(state, $term);
            }
        }
        state = across_team(state, (int)team, combine);
        if (member != 0 || row >= count) continue;
        if (parts > 1) ((State*)partial)[item] = state;
        else result[row] = convert<$R>($finish);
    }
}
