#ifndef DOT_OF_BYTES
#define DOT_OF_BYTES
// Adds the products of two words' signed bytes, and wraps.
DEVICE u32 dot_of_bytes(u32 a, u32 b, u32 sum) {
#ifdef __CUDA_ARCH__
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    for (int bit = 0; bit < 32; bit += 8) sum += (u32)((i8)(a >> bit) * (i8)(b >> bit));
#endif
    return sum;
}
#endif

// Products of matrices of bytes, less their zero points, summed exactly. A block computes a tile of 64 by 64, and a
// thread 4 by 4. `batch` walks over the matrices of `a` and `b`. A parameter's step is 1 if each line has its own.
struct $name_shape { i64 rows, columns, depth, b_column, b_depth, a_zero_step, b_zero_step, a_scale_step, b_scale_step; };

DEVICE void $name_body(
    $R* __restrict__ result, const u8* __restrict__ a, const u8* __restrict__ b, const $A* a_zeros, const $B* b_zeros,
    const $S* a_scales, const $S* b_scales, const $S* result_scale, const $R* result_zero,
    const f32* bias, const f32* residual, const $name_shape& shape, const Walk<2>& batch, i64 tiles
) {
    typedef f32 T;
    constexpr int TILE = 64, WORDS = 16;
    // Unsigned bytes and their zero points are both lowered by 128.
    constexpr u32 A_SHIFT = IS_SIGNED<$A> ? 0 : 128, B_SHIFT = IS_SIGNED<$B> ? 0 : 128;
    __shared__ u32 left[WORDS][TILE + 1], right[WORDS][TILE + 1], line_sums[2 * TILE];
    int down = threadIdx.x / 16, across = threadIdx.x % 16;
    [[maybe_unused]] u32 failure = 0;
    EACH_BLOCK(tile, tiles) {
        auto [matrix, first_row, first_column, offsets, rows, columns] = find_tile<TILE>(batch, shape.rows, shape.columns, tile);
        u32 sums[4][4] = {}, line_sum = 0;
        for (i64 start = 0; start < shape.depth; start += 4 * WORDS) {
            int depth = (int)least(shape.depth - start, 4ll * WORDS);
            auto stage = [&](u32 (&to)[WORDS][TILE + 1], const u8* from, int lines, i64 line_stride, i64 depth_stride, u32 shift) {
#pragma unroll
                for (int turn = 0; turn < WORDS * TILE / THREADS; turn++) {
                    int at = turn * THREADS + threadIdx.x;
                    int line = depth_stride == 1 ? at / WORDS : at % TILE, k = depth_stride == 1 ? at % WORDS : at / TILE;
                    int count = min(depth - 4 * k, 4);
                    u32 word = 0;
                    if (line < lines && count > 0) {
                        word = bits_as<u32>(load_quad(from + line * line_stride + (start + 4 * k) * depth_stride, depth_stride, count));
                        word = (word ^ shift * 0x01010101u) & ~0u >> (32 - 8 * count);
                    }
                    to[k][line] = word;
                }
            };
            stage(left, a + offsets[0] + first_row * shape.depth, rows, shape.depth, 1, A_SHIFT);
            stage(right, b + offsets[1] + first_column * shape.b_column, columns, shape.b_column, shape.b_depth, B_SHIFT);
            __syncthreads();
#pragma unroll 4
            for (int k = 0; k < WORDS; k++) {
                if (threadIdx.x < 2 * TILE) line_sum = dot_of_bytes((threadIdx.x < TILE ? left : right)[k][threadIdx.x % TILE], 0x01010101u, line_sum);
                if (down >= rows || across >= columns) continue;
#pragma unroll
                for (int i = 0; i < 16; i++) {
                    sums[i / 4][i % 4] = dot_of_bytes(left[k][down + i / 4 * 16], right[k][across + i % 4 * 16], sums[i / 4][i % 4]);
                }
            }
            __syncthreads();
        }
        if (threadIdx.x < 2 * TILE) line_sums[threadIdx.x] = line_sum;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 16; i++) {
            int y = down + i / 4 * 16, x = across + i % 4 * 16;
            if (y >= rows || x >= columns) continue;
            i64 row = first_row + y, column = first_column + x, at = (matrix * shape.rows + row) * shape.columns + column;
            u32 a_zero = (a_zeros ? (u32)a_zeros[row * shape.a_zero_step] : 0) - A_SHIFT;
            u32 b_zero = (b_zeros ? (u32)b_zeros[column * shape.b_zero_step] : 0) - B_SHIFT;
            i32 sum = (i32)(sums[i / 4][i % 4] - b_zero * line_sums[y] - a_zero * (line_sums[TILE + x] - (u32)shape.depth * b_zero));
            $finish
        }
        __syncthreads();
    }
}
