// Copies between any two strided layouts.
DEVICE void $name_body($T* __restrict__ to, const $T* __restrict__ from, const Walk<2>& walk, i64 quads) {
    EACH_THREAD(quad, quads) {
        i64 offsets[2];
        int count = find_quad(walk, quad, offsets);
        Quad<$T> elements = load_quad(from + offsets[1], walk.strides[1][0], count);
        store_quad(to + offsets[0], walk.strides[0][0], count, elements);
    }
}
