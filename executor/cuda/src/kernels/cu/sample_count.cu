namespace sampling {

DEVICE u32 fault_of(f32 peak) {
    return peak == highest<f32>() ? NOT_FINITE : peak == lowest<f32>() ? NOTHING_ALLOWED : 0;
}

// A row with several faults gets the one that the CPU would find first.
DEVICE void summarise(Summary& summary, const Draw& draw, const Operands& on, i64 row) {
    Survey own = {0, 0, lowest<f32>(), lowest<f32>(), 0, 0};
    if (threadIdx.x < on.slices) own = row_of<Survey>(on.surveys, row, on.slices)[threadIdx.x];
    summary.fault = 0;
    if (!draw.forced) {
        summary.best = block_max(own.best);
        if (has_lists(draw)) summary.fault = fault_of(block_max(own.token_peak));
        if (!summary.fault) summary.fault = summary.best ? fault_of(value_of(summary.best)) : NOTHING_ALLOWED;
    }
    if (draw.logprobs && !summary.fault) {
        summary.peak = block_max(own.peak);
        summary.fault = fault_of(summary.peak);
        summary.log_total = log(block_sum(own.total * exponential(own.peak - summary.peak)));
    }
}

DEVICE void count(const Operands& on, i64 row, u32 slice) {
    const Draw draw = *row_of<Draw>(on.draws, row, 1);
    bool has_cut = is_random(draw) && (has_top_k(draw) || has_top_p(draw));
    if (slice > 0 && !has_cut) return;
    Summary summary = {0, 0, 0, 0, BAD_DRAW, 0};
    if (is_valid(draw, on)) summarise(summary, draw, on, row);
    if (slice == 0 && threadIdx.x == 0) *row_of<Summary>(on.summaries, row, 1) = summary;
    if (summary.fault || !has_cut) return;

    __shared__ Tally buckets[BUCKETS];
    f32 logits[OWN], best = value_of(summary.best);
    load(logits, adjusted_logits(draw, on, row), slice * SLICE + threadIdx.x, THREADS, draw.tokens);
#pragma unroll
    for (int i = 0; i < OWN; i++) buckets[threadIdx.x + i * THREADS] = {0, 0};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        f32 weight = has_top_k(draw) ? 0 : weight_of(draw, logits[i], best);
        u64 amount = has_top_k(draw) ? logits[i] > lowest<f32>() : mass_of(weight);
        if (amount) buckets[bucket_of(draw, logits[i], best, weight)].add(amount);
    }
    __syncthreads();
    u64* histogram = row_of<u64>(on.histograms, row, BUCKETS);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        u64 amount = buckets[threadIdx.x + i * THREADS].sum();
        if (amount) atomicAdd(histogram + threadIdx.x + i * THREADS, amount);
    }
}

}  // namespace sampling

DEVICE void $name_body(const sampling::Operands& on) {
    EACH_BLOCK(item, on.rows * on.slices) {
        i64 row = item, slice = peel(row, on.slices);
        sampling::count(on, row, (u32)slice);
    }
}
