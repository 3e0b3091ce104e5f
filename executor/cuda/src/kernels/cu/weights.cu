#ifndef WEIGHTS
#define WEIGHTS
// The two layouts of a matrix of weights, which `product/weights.rs` writes.
//
// A *piece* is 8 weights of one column. A warp reads 8 columns at a time, a *tile*, with four lanes to each. In one
// *step* along the depth, a lane reads a *chunk*: its piece of each of `PIECES` runs of 32 weights.

struct Piece { f32 at[8]; };

// Reads 16 bytes that will not be wanted again, and leaves the first cache to the activations.
DEVICE uint4 read_once(const void* from) {
#ifdef __CUDA_ARCH__
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(__cvta_generic_to_global(from)));
    return words;
#else
    return *(const uint4*)from;
#endif
}

// With two constants, the compiler would make this two instructions.
DEVICE u32 masked_into(u32 word, u32 mask, u32 rest) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(rest));
    return word;
#else
    return (word & mask) | rest;
#endif
}

DEVICE u32 word_of(const uint4& words, int at) { return at == 0 ? words.x : at == 1 ? words.y : at == 2 ? words.z : words.w; }

// Floats, as `[columns, depth]`.
template <class W> struct Floats {
    static constexpr int PIECES = 1;
    // Where a lane's two quads are in a run. Four lanes' loads must be neighbours, so FP32 quads lie apart.
    static constexpr int LANE_STRIDE = sizeof(W) == 4 ? 4 : 8, SECOND_QUAD = sizeof(W) == 4 ? 16 : 4;
    struct Chunk { uint4 words[sizeof(W) / 2]; };

    DEVICE Chunk load(const u8* weights, int tile, int step, int lane, int columns, int depth) {
        const W* from = (const W*)weights + (i64)min(8 * tile + lane / 4, columns - 1) * depth + lane % 4 * LANE_STRIDE;
        Chunk chunk;
#pragma unroll
        for (int i = 0; i < sizeof(W) / 2; i++) chunk.words[i] = read_once(from + 32 * step + i * SECOND_QUAD);
        return chunk;
    }

    DEVICE Piece piece(const Chunk& chunk, int) {
        Piece piece;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if constexpr (sizeof(W) == 4) piece.at[i] = bits_as<f32>(word_of(chunk.words[i / 4], i % 4));
            else piece.at[i] = widen(W{(u16)(word_of(chunk.words[0], i / 2) >> 16 * (i % 2))});
        }
        return piece;
    }

    // Up to 8 neighbours, from a multiple of 8.
    DEVICE Piece read(const u8* weights, i64 column, i64 start, i64 depth) {
        Piece piece = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            i64 first = start + 4 * half;
            if (first >= depth) break;
            Quad<W> quad = load_quad((const W*)weights + column * depth + first, 1, (int)least(depth - first, 4ll));
#pragma unroll
            for (int i = 0; i < 4; i++) piece.at[4 * half + i] = widen(quad.at[i]);
        }
        return piece;
    }
};

// Levels in blocks. Each step of each tile has its 32 lanes' levels, then their scales, and then any zero points.
template <int BITS, int BLOCK, bool HAS_ZERO_POINTS> struct Levels {
    static constexpr int PIECES = 16 / BITS, LANE_STRIDE = 8, SECOND_QUAD = 4;
    // How many scales a lane has in a step, and how many neighbouring lanes have the same ones.
    static constexpr int SCALES = BLOCK <= 32 ? PIECES : BLOCK < 32 * PIECES ? 32 * PIECES / BLOCK : 1;
    static constexpr int SHARERS = BLOCK == 16 ? 2 : 4;
    static constexpr int SCALE_BYTES = WARP / SHARERS * SCALES * 4;
    static constexpr int STEP_BYTES = 16 * WARP + (1 + HAS_ZERO_POINTS) * SCALE_BYTES;
    struct alignas(SCALES < 4 ? 4 * SCALES : 16) Parameters { f32 at[SCALES]; };
    struct Chunk { uint4 words; Parameters parameters[1 + HAS_ZERO_POINTS]; };

    DEVICE const u8* step_at(const u8* weights, i64 tile, i64 step, i64 depth) {
        return weights + (tile * (i64)((u64)(depth + 32 * PIECES - 1) / (32 * PIECES)) + step) * STEP_BYTES;
    }

    DEVICE const Parameters& parameters_at(const u8* step, int lane, int kind) {
        return ((const Parameters*)(step + 16 * WARP + kind * SCALE_BYTES))[lane / SHARERS];
    }

    DEVICE Chunk load(const u8* weights, int tile, int step, int lane, int, int depth) {
        const u8* from = step_at(weights, tile, step, depth);
        Chunk chunk;
        chunk.words = read_once(from + 16 * lane);
#pragma unroll
        for (int kind = 0; kind <= HAS_ZERO_POINTS; kind++) chunk.parameters[kind] = parameters_at(from, lane, kind);
        return chunk;
    }

    // The level at a bit of a word. Converting an integer is slow, so its bits become the mantissa of a float in
    // which they count as units.
    DEVICE f32 weight(u32 word, int bit, f32 scale, f32 zero_point) {
        u32 base = (u32)(150 - bit % 16) << 23;
        f32 raised = bits_as<f32>(masked_into(word >> bit / 16 * 16, ((1u << BITS) - 1) << bit % 16, base));
        if constexpr (HAS_ZERO_POINTS) return (raised - bits_as<f32>(base) - zero_point) * scale;
        else return (raised - (bits_as<f32>(base) + (1 << (BITS - 1)))) * scale;
    }

    DEVICE Piece piece(const Chunk& chunk, int index) {
        int at = index * SCALES / PIECES;
        f32 scale = chunk.parameters[0].at[at], zero_point = chunk.parameters[HAS_ZERO_POINTS].at[at];
        Piece piece;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int bit = (8 * index + i) * BITS;
            piece.at[i] = weight(word_of(chunk.words, bit / 32), bit % 32, scale, zero_point);
        }
        return piece;
    }

    DEVICE Piece read(const u8* weights, i64 column, i64 start, i64 depth) {
        const u8* from = step_at(weights, (u64)column / 8, (u64)start / (32 * PIECES), depth);
        int lane = (u32)column % 8 * 4 + (u32)start / 8 % 4, index = (u32)start / 32 % PIECES, at = index * SCALES / PIECES;
        f32 scale = parameters_at(from, lane, 0).at[at], zero_point = parameters_at(from, lane, HAS_ZERO_POINTS).at[at];
        const u32* words = (const u32*)(from + 16 * lane) + index * BITS / 4;
        u32 first = words[0] >> index * BITS % 4 * 8, last = words[BITS / 8];
        Piece piece;
#pragma unroll
        for (int i = 0; i < 8; i++) piece.at[i] = weight(i * BITS < 32 ? first : last, i * BITS % 32, scale, zero_point);
        return piece;
    }
};
#endif
