// Copies bytes, or writes zeros if there is no source. A thread takes 16 at a time.
DEVICE void $name_body(u8* __restrict__ to, const u8* __restrict__ from, i64 bytes) {
    bool is_aligned = ((u64)to | (u64)from) % 16 == 0;
    EACH_THREAD(item, (bytes + 15) / 16) {
        if (is_aligned && 16 * item + 16 <= bytes) {
            ((Quad<u32>*)to)[item] = from ? ((const Quad<u32>*)from)[item] : Quad<u32>{};
            continue;
        }
        for (i64 at = 16 * item; at < least(16 * item + 16, bytes); at++) to[at] = from ? from[at] : 0;
    }
}
