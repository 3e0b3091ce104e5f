// A thread computes one element. This suits groups with few filters, which share too little to fill a tile.
DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, const $T* __restrict__ weights, const $T* __restrict__ bias,
    const $T* __restrict__ residual, const Window& window, const Filters& bank, i64 count
) {
    typedef f32 T;
    [[maybe_unused]] u32 failure = 0;
    EACH_THREAD(item, count) {
        i64 sample = item, map, pixel;
        split_offset(window, bank.groups * bank.filters, sample, map, pixel);
        i64 group = map, filter = peel(group, bank.filters);
        const $T* image = from + sample * window.from.batch + group * bank.channels * window.from.channel;
        const $T* filter_weights = weights + group * bank.group_stride + filter * bank.filter_stride;
        Point output = output_point(window, pixel), tap = {{0, 0, 0}};
        f32 x0 = 0;
        for (i64 number = 0; number < window.taps && bank.channels > 0; number++) {
            i64 source = tapped_pixel<$transposed>(window, output, tap);
            for (i64 channel = 0; channel < bank.channels && (source >= 0 || !$transposed); channel++) {
                f32 x = source < 0 ? 0 : widen(image[channel * window.from.channel + source * window.from.pixel]);
                x0 += x * widen(filter_weights[channel * bank.channel_stride + number * bank.tap_stride]);
            }
            if (++tap.at[2] == window.axes[2].kernel) tap.at[2] = 0, tap.at[1]++;
            if (tap.at[1] == window.axes[1].kernel) tap.at[1] = 0, tap.at[0]++;
        }
        if (bias) x0 += widen(bias[map]);
        if (residual) x0 += widen(residual[item]);
        to[item] = convert<$T>($activation);
    }
}
