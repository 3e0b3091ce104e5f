// Rotates pairs among the first elements of each head, and copies the rest. A thread makes one element.
// A table of angles has one row for all sequences or one for each, and likewise for tokens.
// The operand has `given_inner` on its third axis, of which the first `inner` are read.
struct $name_sizes { i64 outer, inner, depth, given_inner, cos_batch, cos_length, pairs, sin_batch, sin_length; };

DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, const $T* __restrict__ cosines, const $T* __restrict__ sines,
    const $name_sizes& sizes, i64 count
) {
    EACH_THREAD(item, count) {
        i64 sample = item, at = peel(sample, sizes.depth);
        i64 inner = peel(sample, sizes.inner);
        const $T* own = from + (sample * sizes.given_inner + inner) * sizes.depth + at;
        i64 outer = peel(sample, sizes.outer), token = $heads_first ? inner : outer;
        if (at >= 2 * sizes.pairs) {
            to[item] = *own;
            continue;
        }
        bool is_second = $interleaved ? at % 2 == 1 : at >= sizes.pairs;
        i64 gap = $interleaved ? 1 : sizes.pairs, pair = $interleaved ? at / 2 : at - is_second * gap;
        auto angle = [&](i64 batch, i64 length) {
            return ((batch > 1 ? sample : 0) * length + (length > 1 ? token : 0)) * sizes.pairs + pair;
        };
        auto kept = rounded_product(widen(*own), widen(cosines[angle(sizes.cos_batch, sizes.cos_length)]));
        auto partner = widen(own[is_second ? -gap : gap]);
        auto crossed = rounded_product(partner, widen(sines[angle(sizes.sin_batch, sizes.sin_length)]));
        to[item] = convert<$T>(is_second ? kept + crossed : kept - crossed);
    }
}
