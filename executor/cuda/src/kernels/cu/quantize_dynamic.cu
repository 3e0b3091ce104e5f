// `DynamicQuantizeLinear`, in two launches. The first writes the range of each of `parts` parts of the tensor. The
// second, with `quantizes` set, joins those in every block.
DEVICE void $name_body(
    u8* __restrict__ levels, f32* scale_result, u8* zero_point_result, const f32* __restrict__ from,
    Pair<f32, f32>* ranges, i64 count, i64 parts, i64 quantizes
) {
    typedef Pair<f32, f32> Range;
    // A range holds 0, and never NaN.
    auto join = [](Range a, Range b) -> Range { return {b.first < a.first ? b.first : a.first, b.second > a.second ? b.second : a.second}; };
    i64 quads = (count + 3) / 4;
    if (!quantizes) {
        EACH_BLOCK(part, parts) {
            Range range = {0, 0};
            for (i64 quad = part * THREADS + threadIdx.x; quad < quads; quad += parts * THREADS) {
                Quad<f32> values = load_quad(from + 4 * quad, 1, (int)least(count - 4 * quad, 4ll));
#pragma unroll
                for (int i = 0; i < 4; i++) range = join(range, {values.at[i], values.at[i]});
            }
            range = across_team(range, THREADS, join);
            if (threadIdx.x == 0) ranges[part] = range;
        }
        return;
    }
    Range range = across_team(threadIdx.x < parts ? ranges[threadIdx.x] : Range{0, 0}, THREADS, join);
    f32 scale = range.first == range.second ? 1 : (range.second - range.first) / 255;
    u8 zero_point = quantized<u8>(fminf(-range.first / scale, 255.0f), 0);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        if (scale_result) *scale_result = scale;
        if (zero_point_result) *zero_point_result = zero_point;
    }
    EACH_THREAD(quad, quads) {
        int filled = (int)least(count - 4 * quad, 4ll);
        Quad<f32> values = load_quad(from + 4 * quad, 1, filled);
        Quad<u8> rounded;
#pragma unroll
        for (int i = 0; i < 4; i++) rounded.at[i] = quantized<u8>(values.at[i] / scale, zero_point);
        store_quad(levels + 4 * quad, 1, filled, rounded);
    }
}
