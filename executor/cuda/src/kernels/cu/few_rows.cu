
// A linear layer with so few rows that reading its weights takes all the time.
//
// A block takes `TILES` tiles of columns. Its warps take turns along the depth, which is a multiple of 32, and their
// sums are added in a fixed order. So a row's sum does not depend on the other rows, nor on how many there are.
// 16-bit activations are multiplied on tensor cores, for which quantised weights are rounded to their type.
template <class T, class Weights, int TILES> struct $name_layer {
    typedef typename Weights::Chunk Chunk;
    static constexpr int WARPS = THREADS / WARP, PIECES = Weights::PIECES, WIDTH = 8 * TILES;
    typedef f32 Partial[WARPS][16][WIDTH];

    const T* __restrict__ x;
    const u8* __restrict__ weights;
    int rows, columns, depth, first_tile;

    // Gives `multiply` each of this warp's runs: where it starts, the tiles' chunks, and its piece of those. A lane
    // loads up to `BYTES` before it multiplies, since only many loads in flight keep the memory busy.
    // Unless it `SKIPS` them, a few runs beyond the depth come too, as zeros: between branches, activations load early.
    template <int BYTES, bool SKIPS, class Multiply> __device__ __forceinline__ void each_run(Multiply multiply) const {
        constexpr int IN_FLIGHT = TILES * sizeof(Chunk) < BYTES ? BYTES / (TILES * sizeof(Chunk)) : 1;
        int lane = threadIdx.x % WARP, last_tile = (columns - 1) / 8;
#pragma unroll 1
        for (int first = threadIdx.x / WARP; 32 * PIECES * first < depth; first += IN_FLIGHT * WARPS) {
            Chunk chunks[IN_FLIGHT][TILES] = {};
#pragma unroll
            for (int turn = 0; turn < IN_FLIGHT; turn++) {
                int step = first + turn * WARPS;
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    int clamped = min(first_tile + tile, last_tile);
                    if (32 * PIECES * step < depth) chunks[turn][tile] = Weights::load(weights, clamped, step, lane, columns, depth);
                }
            }
#pragma unroll
            for (int turn = 0; turn < IN_FLIGHT; turn++) {
#pragma unroll
                for (int piece = 0; piece < PIECES; piece++) {
                    int start = 32 * (PIECES * (first + turn * WARPS) + piece);
                    if ((SKIPS || (PIECES > 1 && piece % 4 == 0)) && start >= depth) break;
                    multiply(start, chunks[turn], piece);
                }
            }
        }
    }

    template <int ROWS> __device__ __forceinline__ void sum_in_fp32(Partial& partial) const {
        int lane = threadIdx.x % WARP;
        f32 sums[ROWS][TILES] = {};
        each_run<ROWS == 1 ? 128 : 96, ROWS != 1>([&](int start, const Chunk (&chunks)[TILES], int index) {
            const T* from = x + lane % 4 * Weights::LANE_STRIDE + start;
            Piece pieces[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) pieces[tile] = Weights::piece(chunks[tile], index);
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                // Rows go in pairs, which bounds the registers. A last row that has no other is taken twice.
                if (row > 0 && row % 2 == 0 && row >= rows) break;
                if (row > 0 && row < rows) from += depth;
                Quad<T> quads[2] = {};
                if (start < depth) quads[0] = *(const Quad<T>*)from, quads[1] = *(const Quad<T>*)(from + Weights::SECOND_QUAD);
#pragma unroll
                for (int i = 0; i < 8 * TILES; i++) {
                    f32& sum = sums[row][i / 8];
                    sum = fmaf(quads[i / 4 % 2].at[i % 4], pieces[i / 8].at[i % 8], sum);
                }
            }
        });
#pragma unroll
        for (int i = 0; i < ROWS * TILES; i++) {
            f32 sum = sums[i / TILES][i % TILES];
            sum += exchange(sum, 1);
            sum += exchange(sum, 2);
            if (lane % 4 == 0) partial[threadIdx.x / WARP][i / TILES][i % TILES * 8 + lane / 4] = sum;
        }
    }

    // The order of a run's weights does not matter as long as the activations have the same. So each lane's piece
    // goes into two products just as it was loaded.
    __device__ __forceinline__ void sum_on_tensor_cores(Partial& partial) const {
        int lane = threadIdx.x % WARP, row = lane / 4;
        const T *of_top = x + row * depth + lane % 4 * 8, *of_bottom = of_top + 8 * depth;
        Sums sums[TILES] = {};
        each_run<128, false>([&](int start, const Chunk (&chunks)[TILES], int index) {
            uint4 top = {}, bottom = {};
            if (start < depth && row < rows) top = *(const uint4*)(of_top + start);
            if (start < depth && row + 8 < rows) bottom = *(const uint4*)(of_bottom + start);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                uint4 pairs;
                if constexpr (Same<Weights, Floats<T>>::value) {
                    pairs = chunks[tile].words[0];
                } else {
                    Piece piece = Weights::piece(chunks[tile], index);
                    auto pair = [&](int at) { return pack_pair<T>(piece.at[at], piece.at[at + 1]); };
                    pairs = {pair(0), pair(2), pair(4), pair(6)};
                }
                multiply_add<T>(sums[tile], {{top.x, bottom.x, top.y, bottom.y}}, pairs.x, pairs.y);
                multiply_add<T>(sums[tile], {{top.z, bottom.z, top.w, bottom.w}}, pairs.z, pairs.w);
            }
        });
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) {
            partial[threadIdx.x / WARP][row + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i / 4].at[i % 4];
        }
    }
};

// A block takes `ROWS` rows at a time. Its neighbours take the same columns for other rows, and find them in the cache.
template <int ROWS, class Layer> DEVICE void $name_run(
    typename Layer::Partial& partial, $T* __restrict__ result, const $T* __restrict__ x, const u8* __restrict__ weights,
    const $T* __restrict__ bias, const $T* __restrict__ residual, int rows, int columns, int depth
) {
    static_assert(ROWS * Layer::WIDTH <= THREADS, "a thread finishes one sum");
    typedef f32 T;
    [[maybe_unused]] u32 failure = 0;
    int groups = ROWS == 1 ? 1 : (rows + ROWS - 1) / ROWS;
#pragma unroll 1
    for (int item = blockIdx.x; item / groups * Layer::WIDTH < columns; item += gridDim.x) {
        int first_row = item % groups * ROWS, first_tile = item / groups * $tiles, count = min(rows - first_row, ROWS);
        Layer layer = {x + first_row * depth, weights, count, columns, depth, first_tile};
        int row = threadIdx.x / Layer::WIDTH, within = threadIdx.x % Layer::WIDTH, column = 8 * first_tile + within;
        bool finishes = row < count && column < columns;
        // The addends are asked for first, so that nothing waits for them.
        $T own_bias = {}, own_residual = {};
        if (finishes && bias) own_bias = bias[column];
        if (finishes && residual) own_residual = residual[(first_row + row) * columns + column];
        if constexpr (ROWS == 16) layer.sum_on_tensor_cores(partial);
        else layer.template sum_in_fp32<ROWS>(partial);
        __syncthreads();
        if (finishes) {
            f32 x0 = 0;
#pragma unroll
            for (int warp = 0; warp < Layer::WARPS; warp++) x0 += partial[warp][row][within];
            x0 = x0 + widen(own_bias) + widen(own_residual);
            result[(first_row + row) * columns + column] = convert<$T>($activation);
        }
        __syncthreads();
    }
}

template <class T, class... Arguments> DEVICE void $name_choose(int rows, Arguments... arguments) {
    typedef $name_layer<T, $Weights, $tiles> Layer;
    __shared__ typename Layer::Partial partial;
    if constexpr (sizeof(T) == 2) $name_run<16, Layer>(partial, arguments...);
    else if (rows == 1) $name_run<1, Layer>(partial, arguments...);
    else $name_run<8, Layer>(partial, arguments...);
}

DEVICE void $name_body(
    $T* result, const $T* x, const u8* weights, const $T* bias, const $T* residual, int rows, int columns, int depth
) {
    $name_choose<$T>(rows, result, x, weights, bias, residual, rows, columns, depth);
}
