// Running totals along rows whose elements lie `inner` apart. Each thread of a team takes one stretch of the row.
DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, i64 count, i64 len, i64 inner, i64 team,
    i64 exclusive, i64 reverse
) {
    typedef $State State;
    __shared__ State of_stretches[THREADS];
    int member = threadIdx.x % (int)team;
    i64 stretch = (len + team - 1) / team, step = reverse ? -inner : inner;
    EACH_TEAM(row, count, team) {
        i64 outer = row, start = peel(outer, inner);
        start += (outer * len + (reverse ? len - 1 : 0)) * inner;
        i64 first = member * stretch, end = row < count ? least(first + stretch, len) : 0;
        State total = $identity;
        if (team > 1) {
            for (i64 at = first; at < end; at++) total = $combine(total, (State)widen(from[start + at * step]));
            __syncthreads();
            of_stretches[threadIdx.x] = total;
            __syncthreads();
            total = $identity;
            for (int back = member; back > 0; back--) total = $combine(total, of_stretches[threadIdx.x - back]);
        }
        for (i64 at = first; at < end; at++) {
            State before = total;
            total = $combine(total, (State)widen(from[start + at * step]));
            to[start + at * step] = convert<$T>(exclusive ? before : total);
        }
    }
}
