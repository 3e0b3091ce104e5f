// Writes each FP32 number as three BF16 terms that add up to it, `count` elements apart. They are cut and not rounded,
// so the first has the number's sign, and is finite if that is.
DEVICE void $name_body(bf16* __restrict__ terms, const f32* __restrict__ from, i64 count) {
    EACH_THREAD(quad, (count + 3) / 4) {
        int filled = (int)least(count - 4 * quad, 4ll);
        Quad<f32> rest = load_quad(from + 4 * quad, 1, filled);
#pragma unroll
        for (int term = 0; term < 3; term++) {
            Quad<bf16> cut;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                f32 x = rest.at[i];
                cut.at[i] = x != x ? to_bf16(x) : bf16{(u16)(bits_as<u32>(x) >> 16)};
                rest.at[i] = x - widen(cut.at[i]);
            }
            store_quad(terms + term * count + 4 * quad, 1, filled, cut);
        }
    }
}
