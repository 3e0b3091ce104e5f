namespace sampling {

// A key, and an amount.
typedef Pair<u64, u64> Entry;

// The key at which the candidates' amounts, from the largest key down, reach `wanted`, or if that is 0 a `share` of their
// total. It is a radix selection, whose digit is the first 8 bits of the range of the keys that are left.
template <class EntryOf> DEVICE u64 select(const u32* candidates, u32 count, u64 wanted, f32 share, EntryOf entry_of) {
    __shared__ Tally bins[THREADS];
    for (u64 low = 0, high = ~0ull;;) {
        auto is_left = [&](Entry entry) { return entry.second && entry.first >= low && entry.first <= high; };
        u64 smallest = ~0ull, largest = 0;
#pragma unroll 2
        for (u32 at = threadIdx.x; at < count; at += THREADS) {
            Entry entry = entry_of(candidates[at]);
            if (is_left(entry)) smallest = least(smallest, entry.first), largest = greatest(largest, entry.first);
        }
        low = ~block_max(~smallest), high = block_max(largest);
        if (low >= high) return high;

        int shift = greatest(56 - __clzll((i64)(high - low)), 0);
        bins[threadIdx.x] = {0, 0};
        __syncthreads();
#pragma unroll 2
        for (u32 at = threadIdx.x; at < count; at += THREADS) {
            Entry entry = entry_of(candidates[at]);
            if (is_left(entry)) bins[(high - entry.first) >> shift].add(entry.second);
        }
        __syncthreads();
        u64 own[] = {bins[threadIdx.x].sum()};
        Reached reached = reach(own, [&](u64 total) { return wanted ? wanted : share_of(share, total); });
        wanted = reached.left;
        high -= (u64)reached.index << shift;
        low = high - least(high - low, (1ull << shift) - 1);
    }
}

DEVICE u32 draw_token(const Draw& draw, const Summary& summary, const Operands& on, i64 row) {
    const f32 *logits = adjusted_logits(draw, on, row), best = value_of(summary.best);
    const u32* candidates = row_of<u32>(on.candidates, row, on.width);
    // The keys of the last tokens that top-k and top-p keep. As on the CPU, top-p ranks them by weight.
    u64 by_logit = 0, by_weight = 0;
    if (has_top_k(draw)) {
        auto entry_of = [&](u32 token) { return Entry{key_of(logits[token], token), 1}; };
        by_logit = select(candidates, summary.candidates, summary.wanted, 0, entry_of);
    }
    if (has_top_p(draw)) {
        u64 wanted = has_top_k(draw) ? 0 : summary.wanted;
        by_weight = select(candidates, summary.candidates, wanted, draw.top_p, [&](u32 token) {
            f32 logit = logits[token], weight = weight_of(draw, logit, best);
            return Entry{key_of(weight, token), key_of(logit, token) >= by_logit ? mass_of(weight) : 0};
        });
    }
    auto kept_mass = [&](f32 logit, u32 token) {
        f32 weight = weight_of(draw, logit, best);
        bool is_kept = key_of(logit, token) >= by_logit && key_of(weight, token) >= by_weight && weight >= draw.min_p;
        return is_kept ? mass_of(weight) : 0;
    };

    __shared__ Tally of_slices[THREADS];
    u64 sure = threadIdx.x < on.slices ? row_of<Survey>(on.surveys, row, on.slices)[threadIdx.x].mass : 0;
    of_slices[threadIdx.x] = {0, 0};
    __syncthreads();
    for (u32 at = threadIdx.x; at < summary.candidates; at += THREADS) {
        u32 token = candidates[at];
        if (u64 mass = kept_mass(logits[token], token)) of_slices[token / SLICE].add(mass);
    }
    __syncthreads();
    u64 of_slice[] = {sure + of_slices[threadIdx.x].sum()};
    Reached slice = reach(of_slice, [&](u64 total) { return (u64)(fraction_of(draw) * (f64)total) + 1; });

    u32 start = slice.index * SLICE, first = start + threadIdx.x * OWN;
    f32 own[OWN];
    u64 masses[OWN];
    load(own, logits, first, 1, draw.tokens);
#pragma unroll
    for (int i = 0; i < OWN; i++) masses[i] = kept_mass(own[i], first + i);
    return start + reach(masses, [&](u64) { return slice.left; }).index;
}

DEVICE u32 logprob_bits(const Summary& summary, f32 logit) {
    return bits_as<u32>(logit - summary.peak - summary.log_total);
}

// Merges the slices' lists, a thread holding the head of each, and gives how many tokens there are.
DEVICE u32 list_likeliest(u32* pairs, u32 wanted, const Summary& summary, const Operands& on, i64 row) {
    const u64* own = row_of<u64>(on.tops, row * on.slices + threadIdx.x, on.top);
    u32 listed = 0;
#pragma unroll 1
    for (u32 taken = 0; listed < wanted; listed++) {
        u64 head = threadIdx.x < on.slices ? own[taken] : 0, best = block_max(head);
        if (!best) break;
        if (head != best) continue;
        taken++;
        pairs[2 * listed] = place_of(best);
        pairs[2 * listed + 1] = logprob_bits(summary, value_of(best));
    }
    return listed;
}

DEVICE void pick(const Operands& on, i64 row) {
    const Draw draw = *row_of<Draw>(on.draws, row, 1);
    const Summary summary = *row_of<Summary>(on.summaries, row, 1);
    u32 *drawn = row_of<u32>(on.drawn, row, DRAWN_WORDS + 2 * on.top), token = 0, logprob = 0, listed = 0;
    if (!summary.fault) {
        token = draw.forced ? draw.forced - 1 : place_of(summary.best);
        if (is_random(draw)) token = draw_token(draw, summary, on, row);
        if (draw.logprobs) {
            logprob = logprob_bits(summary, row_of<f32>(on.logits, row, on.width)[token]);
            listed = list_likeliest(drawn + DRAWN_WORDS, draw.logprobs - 1, summary, on, row);
        }
    }
    if (threadIdx.x == 0) drawn[0] = summary.fault, drawn[1] = token, drawn[2] = logprob, drawn[3] = listed;
    for (i64 at = 2 * listed + threadIdx.x; at < 2 * on.top; at += THREADS) drawn[DRAWN_WORDS + at] = 0;
}

}  // namespace sampling

DEVICE void $name_body(const sampling::Operands& on) {
    EACH_BLOCK(row, on.rows) sampling::pick(on, row);
}
