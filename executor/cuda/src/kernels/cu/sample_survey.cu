namespace sampling {

// Calls `change` on each logit of the slice that the list names, with its index in the list.
template <class Change>
DEVICE void each_listed(f32* slice, u32 start, u32 end, const u32* tokens, u32 count, Change change) {
    for (i64 at = threadIdx.x; at < count; at += THREADS) {
        u32 token = tokens[at];
        if (token >= start && token < end) slice[token - start] = change(slice[token - start], at);
    }
    __syncthreads();
}

DEVICE void shift(f32* slice, u32 start, u32 end, const u32* list, u32 count) {
    auto add = [&](f32 logit, i64 at) { return logit + bits_as<f32>(list[count + at]); };
    each_listed(slice, start, end, list, count, add);
}

DEVICE void adjust(f32 (&logits)[OWN], const Draw& draw, const u32* lists, u32 start) {
    if (draw.bias.words | draw.repeated.words | draw.penalties.words) {
        __shared__ f32 slice[SLICE];
        u32 end = least(start + SLICE, draw.tokens);
#pragma unroll
        for (int i = 0; i < OWN; i++) slice[threadIdx.x + i * THREADS] = logits[i];
        __syncthreads();
        shift(slice, start, end, lists + draw.bias.start, draw.bias.words / 2);
        each_listed(slice, start, end, lists + draw.repeated.start, draw.repeated.words, [&](f32 logit, i64) {
            f32 penalty = draw.repetition_penalty, most = largest_float();
            f32 penalized = logit < 0 ? rounded_product(logit, penalty) : logit / penalty;
            return fabs(logit) <= most ? greatest(least(penalized, most), -most) : logit;
        });
        shift(slice, start, end, lists + draw.penalties.start, draw.penalties.words / 2);
#pragma unroll
        for (int i = 0; i < OWN; i++) logits[i] = slice[threadIdx.x + i * THREADS];
    }
    const u32 *mask = lists + draw.mask.start, *gaps = lists + draw.gaps.start, first = start + threadIdx.x;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        u32 token = first + i * THREADS;
        if (token / 32 < draw.mask.words && !(mask[token / 32] >> token % 32 & 1)) logits[i] = lowest<f32>();
    }
#pragma unroll 1
    for (u32 at = 0; at < draw.gaps.words; at += 2) {
        u32 from = gaps[at], to = gaps[at + 1];
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (first + i * THREADS >= from && first + i * THREADS < to) logits[i] = lowest<f32>();
        }
    }
}

// The slice's largest key below `bound`, of a logit above minus infinity, or else 0.
DEVICE u64 best_below(const f32 (&logits)[OWN], u32 first, u64 bound) {
    u64 best = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        u64 key = key_of(nan_as_infinity(logits[i]), first + i * THREADS);
        if (logits[i] != lowest<f32>() && key < bound) best = greatest(best, key);
    }
    return block_max(best);
}

DEVICE void survey(const Operands& on, i64 row, u32 slice) {
    const Draw draw = *row_of<Draw>(on.draws, row, 1);
    u32 first = slice * SLICE + threadIdx.x;
    f32 logits[OWN];
    load(logits, row_of<f32>(on.logits, row, on.width), first, THREADS, (u32)on.width);
    if (!is_valid(draw, on)) return;

    Survey found = {0, 0, lowest<f32>(), lowest<f32>(), 0, 0};
    if (draw.logprobs) {
#pragma unroll
        for (int i = 0; i < OWN; i++) found.peak = greatest(found.peak, nan_as_infinity(logits[i]));
        found.peak = block_max(found.peak);
#pragma unroll
        for (int i = 0; i < OWN; i++) found.total += exponential(logits[i] - found.peak);
        found.total = block_sum(found.total);
    }
#pragma unroll
    for (int i = 0; i < OWN; i++) logits[i] = first + i * THREADS < draw.tokens ? logits[i] : lowest<f32>();
    found.best = best_below(logits, first, ~0ull);
    if (found.best) found.token_peak = value_of(found.best);

    u64 likeliest = found.best;
#pragma unroll 1
    for (u32 rank = 0; rank + 1 < draw.logprobs; rank++) {
        if (rank > 0) likeliest = best_below(logits, first, likeliest);
        if (threadIdx.x == 0) row_of<u64>(on.tops, row * on.slices + slice, on.top)[rank] = likeliest;
    }

    if (!draw.forced && has_lists(draw)) {
        adjust(logits, draw, pointer_at<u32>(on.lists), slice * SLICE);
        found.best = best_below(logits, first, ~0ull);
        f32* adjusted = row_of<f32>(on.adjusted, row, on.width);
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (is_random(draw) && first + i * THREADS < draw.tokens) adjusted[first + i * THREADS] = logits[i];
        }
    }
    if (slice == 0 && is_random(draw)) {
#pragma unroll
        for (int i = 0; i < OWN; i++) row_of<u64>(on.histograms, row, BUCKETS)[threadIdx.x + i * THREADS] = 0;
    }
    if (threadIdx.x == 0) row_of<Survey>(on.surveys, row, on.slices)[slice] = found;
}

}  // namespace sampling

DEVICE void $name_body(const sampling::Operands& on) {
    EACH_BLOCK(item, on.rows * on.slices) {
        i64 row = item, slice = peel(row, on.slices);
        sampling::survey(on, row, (u32)slice);
    }
}
