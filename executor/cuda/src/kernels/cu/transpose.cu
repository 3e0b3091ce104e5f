// The walk's first axis is contiguous in `to` and its second in `from`. Tiles keep both sides coalesced.
DEVICE void $name_body($T* __restrict__ to, const $T* __restrict__ from, const Walk<2>& walk, i64 tiles) {
    // The spare column spreads a column over all banks.
    __shared__ $T tile[WARP][WARP + 1];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    i64 columns = walk.sizes[0], rows = walk.sizes[1];
    EACH_BLOCK(item, tiles) {
        i64 matrix = item, offsets[2] = {0, 0};
        i64 left = WARP * peel(matrix, (columns + WARP - 1) / WARP);
        i64 top = WARP * peel(matrix, (rows + WARP - 1) / WARP);
        advance(walk, 2, matrix, offsets);
#pragma unroll
        for (int pass = 0; pass < WARP; pass += THREADS / WARP) {
            i64 column = left + pass + warp, row = top + lane;
            if (column >= columns || row >= rows) continue;
            tile[pass + warp][lane] = from[offsets[1] + column * walk.strides[1][0] + row];
        }
        __syncthreads();
#pragma unroll
        for (int pass = 0; pass < WARP; pass += THREADS / WARP) {
            i64 column = left + lane, row = top + pass + warp;
            if (column >= columns || row >= rows) continue;
            to[offsets[0] + row * walk.strides[0][1] + column] = tile[lane][pass + warp];
        }
        __syncthreads();
    }
}
