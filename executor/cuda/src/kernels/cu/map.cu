// Computes each element from the same element of operands that broadcast. The result may be one of them.
DEVICE void $name_body($R* result, $parameters const Walk<$tensors>& walk, i64 quads, Fault* fault, i64 step) {
    typedef $R R;
    typedef Wide<$T> T;
    u32 failure = 0;
    EACH_THREAD(quad, quads) {
        i64 offsets[$tensors];
        int count = find_quad(walk, quad, offsets);
        $loads
        Quad<R> results;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            $elements
            results.at[i] = convert<R>($expression);
        }
        store_quad(result + offsets[0], 1, count, results);
    }
    if (failure != 0) report(fault, step, failure);
}
