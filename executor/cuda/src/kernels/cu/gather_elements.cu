// The walk leaves out the axis whose coordinate each index replaces.
DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, const $I* __restrict__ indices, const Walk<1>& walk, i64 count,
    i64 axis, i64 size, i64 stride, Fault* fault, i64 step
) {
    EACH_THREAD(item, count) {
        i64 position = locate(indices[item], axis, size, fault, step), offset[1] = {0};
        advance(walk, 0, item, offset);
        to[item] = position < 0 ? $T(0) : from[offset[0] + position * stride];
    }
}
