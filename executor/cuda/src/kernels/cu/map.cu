// Computes each element from the same element of operands that broadcast. The result may be one of them.
DEVICE void $name_body($R* result, $parameters const Walk<$tensors>& walk, i64 packs, Fault* fault, i64 step) {
    typedef $R R;
    typedef Wide<$T> T;
    constexpr int WIDTH = $width;
    u32 failure = 0;
    EACH_THREAD(pack, packs) {
        i64 offsets[$tensors];
        int count = find_pack<WIDTH>(walk, pack, offsets);
        $loads
        Pack<R, WIDTH> results;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            $elements
            results.at[i] = convert<R>($expression);
        }
        store_pack(result + offsets[0], 1, count, results);
    }
    if (failure != 0) report(fault, step, failure);
}
