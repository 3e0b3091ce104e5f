
// A linear layer with so few rows that reading its weights takes all the time.
//
// A block takes `TILES` tiles of columns. Its warps take turns along the depth, which is a multiple of 32, and their
// sums are added in a fixed order. So a row's sum does not depend on the other rows, nor on how many there are.
// 16-bit activations are multiplied on tensor cores, for which quantised weights are rounded to their type.
template <class T, class Weights, int TILES> struct $name_layer {
    typedef typename Weights::Chunk Chunk;
    static constexpr int WARPS = THREADS / WARP, PIECES = Weights::PIECES, WIDTH = 8 * TILES;
    // How many steps a lane loads before it multiplies: as many as fit 32 registers.
    static constexpr int IN_FLIGHT = TILES * sizeof(Chunk) < 128 ? 128 / (TILES * sizeof(Chunk)) : 1;
    typedef f32 Partial[WARPS][16][WIDTH];

    const T* __restrict__ x;
    const u8* __restrict__ weights;
    int rows, columns, depth, first_tile;

    // Gives `multiply` each of this warp's runs: where it starts, the tiles' chunks, and its piece of those.
    template <class Multiply> __device__ __forceinline__ void each_run(Multiply multiply) const {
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
                    if (start < depth) multiply(start, chunks[turn], piece);
                }
            }
        }
    }

    template <int ROWS> __device__ __forceinline__ void sum_in_fp32(Partial& partial) const {
        int lane = threadIdx.x % WARP;
        f32 sums[ROWS][TILES] = {};
        each_run([&](int start, const Chunk (&chunks)[TILES], int index) {
            Piece pieces[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) pieces[tile] = Weights::piece(chunks[tile], index);
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const T* from = x + (min(row, rows - 1) * depth + lane % 4 * Weights::LANE_STRIDE + start);
                Quad<T> quads[2] = {*(const Quad<T>*)from, *(const Quad<T>*)(from + Weights::SECOND_QUAD)};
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
        Sums sums[TILES] = {};
        each_run([&](int start, const Chunk (&chunks)[TILES], int index) {
            uint4 top = {}, bottom = {};
            if (row < rows) top = *(const uint4*)(x + (row * depth + lane % 4 * 8 + start));
            if (row + 8 < rows) bottom = *(const uint4*)(x + ((row + 8) * depth + lane % 4 * 8 + start));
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

    // Of the first `MOST_ROWS` rows.
    static constexpr int MOST_ROWS = sizeof(T) == 2 ? 16 : 8;
    __device__ __forceinline__ void sum(Partial& partial) const {
        if constexpr (sizeof(T) == 2) sum_on_tensor_cores(partial);
        else if (rows == 1) sum_in_fp32<1>(partial);
        else if (rows <= 4) sum_in_fp32<4>(partial);
        else sum_in_fp32<MOST_ROWS>(partial);
    }
};

DEVICE void $name_body(
    $T* __restrict__ result, const $T* __restrict__ x, const u8* __restrict__ weights,
    const $T* __restrict__ bias, const $T* __restrict__ residual, int rows, int columns, int depth
) {
    typedef f32 T;
    typedef $name_layer<$T, $Weights, $tiles> Layer;
    static_assert(Layer::MOST_ROWS * Layer::WIDTH <= THREADS, "a thread finishes one sum");
    __shared__ Layer::Partial partial;
    u32 failure = 0;
    // Neighbouring blocks take the same columns for other rows, so that they find the weights in the cache.
    int groups = (rows + Layer::MOST_ROWS - 1) / Layer::MOST_ROWS;
    for (int item = blockIdx.x; item / groups * Layer::WIDTH < columns; item += gridDim.x) {
        int first_row = item % groups * Layer::MOST_ROWS, first_tile = item / groups * $tiles;
        int count = min(rows - first_row, (int)Layer::MOST_ROWS);
        Layer{x + first_row * depth, weights, count, columns, depth, first_tile}.sum(partial);
        __syncthreads();
        int row = threadIdx.x / Layer::WIDTH, within = threadIdx.x % Layer::WIDTH, column = 8 * first_tile + within;
        if (row < count && column < columns) {
            f32 x0 = 0;
#pragma unroll
            for (int warp = 0; warp < Layer::WARPS; warp++) x0 += partial[warp][row][within];
            i64 at = (i64)(first_row + row) * columns + column;
            if (bias) x0 += widen(bias[column]);
            if (residual) x0 += widen(residual[at]);
            result[at] = convert<$T>($activation);
        }
        __syncthreads();
    }
}
