// A thread folds one window, visiting only the taps that are inside the image.
DEVICE void $name_body(
    $T* __restrict__ to, i64* indices, const $T* __restrict__ from, const Window& window, i64 channels, i64 count,
    i64 counts_padding, i64 column_major
) {
    typedef Wide<$T> T;
    constexpr bool AVERAGES = $averages;
    EACH_THREAD(item, count) {
        i64 sample = item, channel, pixel;
        split_offset(window, channels, sample, channel, pixel);
        Point output = output_point(window, pixel), first, end;
        T divisor = 1;
#pragma unroll
        for (int i = 0; i < 3; i++) {
            const WindowAxis& axis = window.axes[i];
            i64 start = output.at[i] * axis.stride - axis.before;
            i64 skipped = first_tap_at(axis, start, 0), reached = first_tap_at(axis, start, axis.input);
            first.at[i] = start + skipped * axis.dilation;
            end.at[i] = start + reached * axis.dilation;
            i64 taps = counts_padding ? first_tap_at(axis, start, axis.input + axis.after) : reached - skipped;
            divisor *= (T)greatest(taps, 1ll);
        }
        const $T* plane = from + sample * window.from.batch + channel * window.from.channel;
        const WindowAxis &deep = window.axes[0], &high = window.axes[1], &wide = window.axes[2];
        // In FP64, since a sum can overflow where its mean does not.
        f64 sum = 0;
        T value = lowest<T>();
        i64 best = -1;
#pragma unroll 1
        for (i64 z = first.at[0]; z < end.at[0]; z += deep.dilation) {
#pragma unroll 1
            for (i64 y = first.at[1]; y < end.at[1]; y += high.dilation) {
#pragma unroll 1
                for (i64 x = first.at[2]; x < end.at[2]; x += wide.dilation) {
                    i64 at = (z * high.input + y) * wide.input + x;
                    T next = widen(plane[at * window.from.pixel]);
                    if (AVERAGES) {
                        sum += next;
                    } else if (best < 0 || next > value || (next != next && value == value)) {
                        value = next;
                        best = column_major ? (x * high.input + y) * deep.input + z : at;
                    }
                }
            }
        }
        to[item] = convert<$T>(AVERAGES ? (T)(sum / divisor) : value);
        if (indices) indices[item] = best < 0 ? -1 : (sample * channels + channel) * window.input_pixels + best;
    }
}
