// Products of matrices with any strides, summed in FP32. A block computes a tile of 64 by 64, and a thread 4 by 4.
// `batch` walks over the matrices of `a` and `b`, in elements.
struct $name_shape { i64 rows, columns, depth, a_row, a_depth, b_column, b_depth, result_row; };

DEVICE void $name_body(
    $R* __restrict__ result, const $T* __restrict__ a, const $T* __restrict__ b, const $name_shape& shape,
    const Walk<2>& batch, i64 tiles, f32 alpha
) {
    constexpr int TILE = 64, DEPTH = 32;
    __shared__ f32 left[DEPTH][TILE + 1], right[DEPTH][TILE + 1];
    int down = threadIdx.x / 16, across = threadIdx.x % 16;
    EACH_BLOCK(tile, tiles) {
        auto [matrix, first_row, first_column, offsets, rows, columns] = find_tile<TILE>(batch, shape.rows, shape.columns, tile);
        const $T *from_a = a + offsets[0] + first_row * shape.a_row, *from_b = b + offsets[1] + first_column * shape.b_column;
        f32 sums[4][4] = {};
        for (i64 start = 0; start < shape.depth; start += DEPTH) {
            int depth = (int)least(shape.depth - start, (i64)DEPTH);
            // Neighbouring threads read neighbouring elements, whichever way round the matrix lies.
            auto stage = [&](f32 (&to)[DEPTH][TILE + 1], const $T* from, int lines, i64 line_stride, i64 depth_stride) {
#pragma unroll
                for (int turn = 0; turn < DEPTH * TILE / THREADS; turn++) {
                    int at = turn * THREADS + threadIdx.x;
                    int line = depth_stride == 1 ? at / DEPTH : at % TILE, k = depth_stride == 1 ? at % DEPTH : at / TILE;
                    to[k][line] = line < lines && k < depth ? widen(from[line * line_stride + (start + k) * depth_stride]) : 0;
                }
            };
            stage(left, from_a, rows, shape.a_row, shape.a_depth);
            stage(right, from_b, columns, shape.b_column, shape.b_depth);
            __syncthreads();
#pragma unroll 4
            for (int k = 0; k < (down < rows && across < columns ? depth : 0); k++) {
#pragma unroll
                for (int i = 0; i < 16; i++) sums[i / 4][i % 4] += left[k][down + i / 4 * 16] * right[k][across + i % 4 * 16];
            }
            __syncthreads();
        }
        $R* to = result + (matrix * shape.rows + first_row) * shape.result_row + first_column;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            int row = down + i / 4 * 16, column = across + i % 4 * 16;
            if (row < rows && column < columns) to[row * shape.result_row + column] = convert<$R>(alpha * sums[i / 4][i % 4]);
        }
    }
}
