// Copies slices of `len` elements. Each `per_block` of them come from one block of `from`, in which a tuple of indices
// along the axes from `first_axis` on names the slice. Blocks have the same tuples if `shared`, and else their own.
struct $name_axes { i64 count, sizes[MAX_AXES]; };

DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, const $I* __restrict__ indices,
    const $name_axes& axes, i64 first_axis, i64 quads, i64 len, i64 per_block, i64 shared,
    Fault* fault, i64 step
) {
    EACH_THREAD(quad, quads) {
        i64 slice = quad, start = 4 * peel(slice, (len + 3) / 4);
        i64 number = slice, within = peel(number, per_block);
        const $I* tuple = indices + (shared ? within : slice) * axes.count;
#pragma unroll 1
        for (int axis = 0; axis < axes.count && number >= 0; axis++) {
            i64 position = locate(tuple[axis], first_axis + axis, axes.sizes[axis], fault, step);
            number = position < 0 ? -1 : number * axes.sizes[axis] + position;
        }
        int count = (int)least(len - start, 4ll);
        Quad<$T> elements = {};
        if (number >= 0) elements = load_quad(from + number * len + start, 1, count);
        store_quad(to + slice * len + start, 1, count, elements);
    }
}
