namespace sampling {

// Appends the tokens of a thread's that have their bits set. The list's order varies, and nothing depends on it.
DEVICE void list_candidates(u32* list, u32* len, u32 first, u32 bits) {
    __shared__ u32 found, start;
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    u32 at = bits ? atomicAdd(&found, (u32)__popc(bits)) : 0;
    __syncthreads();
    if (threadIdx.x == 0) start = found ? atomicAdd(len, found) : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (bits >> i & 1) list[start + at++] = first + i * THREADS;
    }
}

DEVICE void sift(const Operands& on, i64 row, u32 slice) {
    const Draw draw = *row_of<Draw>(on.draws, row, 1);
    Summary* summary = row_of<Summary>(on.summaries, row, 1);
    if (!is_random(draw) || summary->fault) return;
    u32 first = slice * SLICE + threadIdx.x;
    f32 logits[OWN], best = value_of(summary->best);
    load(logits, adjusted_logits(draw, on, row), first, THREADS, draw.tokens);

    // Buckets before `sure` are kept, and those from `dropped` on are not.
    u32 sure = BUCKETS, dropped = BUCKETS;
    if (has_top_k(draw) || has_top_p(draw)) {
        u64 amounts[OWN];
#pragma unroll
        for (int i = 0; i < OWN; i++) amounts[i] = row_of<u64>(on.histograms, row, BUCKETS)[threadIdx.x * OWN + i];
        Reached cut = reach(amounts, [&](u64 all) { return has_top_k(draw) ? draw.top_k : share_of(draw.top_p, all); });
        // Top-p may yet cut any token that top-k keeps.
        bool has_both = has_top_k(draw) && has_top_p(draw);
        sure = has_both ? 0 : cut.index;
        dropped = cut.index + 1;
        if (slice == 0 && threadIdx.x == 0) summary->wanted = has_both ? draw.top_k : cut.left;
    }

    u64 mass = 0;
    u32 candidates = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        f32 weight = weight_of(draw, logits[i], best);
        u32 bucket = bucket_of(draw, logits[i], best, weight);
        if (bucket < sure && weight >= draw.min_p) mass += mass_of(weight);
        if (bucket >= sure && bucket < dropped && logits[i] > lowest<f32>()) candidates |= 1u << i;
    }
    mass = block_sum(mass);
    if (threadIdx.x == 0) row_of<Survey>(on.surveys, row, on.slices)[slice].mass = mass;
    u32* list = row_of<u32>(on.candidates, row, on.width);
    if (sure < dropped) list_candidates(list, &summary->candidates, first, candidates);
}

}  // namespace sampling

DEVICE void $name_body(const sampling::Operands& on) {
    EACH_BLOCK(item, on.rows * on.slices) {
        i64 row = item, slice = peel(row, on.slices);
        sampling::sift(on, row, (u32)slice);
    }
}
