// A convolution as a product that is never written out: a block takes 64 pixels by 64 filters, and a thread 4 by 4.
// The sum runs over taps and then channels, 16 terms at a time.
DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, const $T* __restrict__ weights, const $T* __restrict__ bias,
    const $T* __restrict__ residual, const Window& window, const Filters& bank, i64 tiles
) {
    typedef f32 T;
    constexpr int SIDE = 64, TERMS = 16;
    // A transposed convolution has no padding, so a tap that brings no pixel adds nothing even if its weight is not
    // finite. Minus zero marks such a tap, and adding 0 to the pixels leaves none of them so.
    constexpr u32 NO_PIXEL = 1u << 31;
    // The spare quad spreads the terms over the banks.
    __shared__ Quad<f32> seen[TERMS][SIDE / 4 + 1], weighed[TERMS][SIDE / 4 + 1];
    int across = threadIdx.x % TERMS, down = threadIdx.x / TERMS;
    i64 pixels = window.batch * window.output_pixels, depth = window.taps * bank.channels;
    [[maybe_unused]] u32 failure = 0;
    EACH_BLOCK(tile, tiles) {
        i64 rest = tile, first_filter = SIDE * peel(rest, (bank.filters + SIDE - 1) / SIDE);
        i64 group = peel(rest, bank.groups), first_pixel = SIDE * rest + 4 * down;
        Point outputs[4];
        i64 images[4], results[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            i64 sample = least(first_pixel + i, pixels - 1), pixel = peel(sample, window.output_pixels);
            outputs[i] = output_point(window, pixel);
            images[i] = sample * window.from.batch + group * bank.channels * window.from.channel;
            results[i] = sample * window.to.batch + pixel * window.to.pixel;
        }
        f32 sums[4][4] = {};
        for (i64 first_term = 0; first_term < depth; first_term += TERMS) {
            Quad<f32> x = {}, w = {};
            if (first_term + across < depth) {
                i64 number = first_term + across, channel = peel(number, bank.channels);
                i64 weight = group * bank.group_stride + channel * bank.channel_stride + number * bank.tap_stride;
                i64 column = peel(number, window.axes[2].kernel), line = peel(number, window.axes[1].kernel);
                Point tap = {{number, line, column}};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    i64 source = tapped_pixel<$transposed>(window, outputs[i], tap);
                    i64 plane = images[i] + channel * window.from.channel, filter = first_filter + 4 * down + i;
                    if (source >= 0) x.at[i] = widen(from[plane + source * window.from.pixel]);
                    if ($transposed) x.at[i] = source < 0 ? bits_as<f32>(NO_PIXEL) : x.at[i] + 0.f;
                    if (filter < bank.filters) w.at[i] = widen(weights[weight + filter * bank.filter_stride]);
                }
            }
            __syncthreads();
            seen[across][down] = x;
            weighed[across][down] = w;
            __syncthreads();
#pragma unroll
            for (int term = 0; term < TERMS; term++) {
                x = seen[term][down];
                w = weighed[term][across];
#pragma unroll
                for (int i = 0; i < 16; i++) {
                    if ($transposed && bits_as<u32>(x.at[i / 4]) == NO_PIXEL) continue;
                    sums[i / 4][i % 4] += x.at[i / 4] * w.at[i % 4];
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            i64 filter = first_filter + 4 * across + i % 4, map = group * bank.filters + filter;
            if (first_pixel + i / 4 >= pixels || filter >= bank.filters) continue;
            i64 at = results[i / 4] + map * window.to.channel;
            f32 x0 = sums[i / 4][i % 4];
            if (bias) x0 += widen(bias[map]);
            if (residual) x0 += widen(residual[at]);
            to[at] = convert<$T>($activation);
        }
    }
}
