// Puts a step's keys and values into their pages, a quad for each thread, and zeroes the counters that attention uses.
DEVICE void $name_body(
    const $T* __restrict__ k, const $T* __restrict__ v, i64 k_row, i64 v_row, const $name_step::Step& step,
    u32* counters, i64 counter_count
) {
    using namespace $name_step;
    constexpr int KEY_QUADS = ($depth + 3) / 4, QUADS = KEY_QUADS + ($value_depth + 3) / 4;
    EACH_THREAD(counter, counter_count) counters[counter] = 0;
    EACH_THREAD(item, step.tokens * KEY_HEADS * QUADS) {
        i64 token = item;
        int quad = peel(token, QUADS), key_head = peel(token, KEY_HEADS);
        bool is_key = quad < KEY_QUADS;
        int depth = is_key ? $depth : $value_depth, column = 4 * (is_key ? quad : quad - KEY_QUADS);
        const $T* from = (is_key ? k + token * k_row : v + token * v_row) + key_head * depth + column;
        Quad<$T> elements = load_quad(from, 1, depth - column);
        u32 position = step.position(token);
        $T* head = generic_at<$T>(step.pages(token)[position / SLOTS] + step.head_offset(key_head));
        store_quad(head + (is_key ? 0 : KEYS_LEN) + position % SLOTS * depth + column, 1, depth - column, elements);
    }
}
