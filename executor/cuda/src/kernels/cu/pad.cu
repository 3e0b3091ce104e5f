// Innermost axis first. Along each, `from` starts at the first of the slices that are kept.
struct $name_margins { i64 rank; struct { i64 size, before, kept, stride; } axes[MAX_AXES]; };

DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, const $name_margins& margins, i64 count, i64 value
) {
    EACH_THREAD(item, count) {
        i64 rest = item, offset = 0;
        bool inside = true;
#pragma unroll 1
        for (int axis = 0; axis < margins.rank; axis++) {
            i64 at = peel(rest, margins.axes[axis].size) - margins.axes[axis].before, kept = margins.axes[axis].kept;
            if (at < 0 || at >= kept) $outside;
            offset += at * margins.axes[axis].stride;
        }
        to[item] = inside ? from[offset] : ($T)value;
    }
}
