
// Products of 16-bit matrices on tensor cores, and the loads that feed them.
//
// A warp holds a matrix as blocks of 8 by 8, with a register of each lane for each block. Lane `l` has row `l / 4`,
// and columns `l % 4 * 2` and the next, the first of them in the low bits.

// A `[16, 16]` factor has its blocks in the order top left, bottom left, top right, bottom right.
struct Blocks { u32 at[4]; };
// A `[16, 8]` result: the lane's two columns of its row in the top block, and then those in the bottom one.
struct Sums { f32 at[4]; };
struct alignas(16) Bytes16 { u32 at[4]; };

template <class T> DEVICE u32 pack_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    if constexpr (Same<T, f16>::value) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return convert<T>(low).bits | (u32)convert<T>(high).bits << 16;
#endif
}

template <class T> DEVICE f32 half_of(u32 pair, int half) { return widen(T{(u16)(pair >> 16 * half)}); }

// What `multiply_add` does, on a GPU that has no tensor cores for the type.
template <class T> DEVICE void multiply_add_by_shuffles(Sums& sums, const Blocks& a, u32 b_left, u32 b_right) {
    int lane = threadIdx.x % WARP;
#pragma unroll 1
    for (int turn = 0; turn < 8; turn++) {
        bool is_left = turn < 4;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            u32 x = __shfl_sync(0xffffffffu, is_left ? a.at[i / 2] : a.at[2 + i / 2], lane / 4 * 4 + turn % 4);
            u32 y = __shfl_sync(0xffffffffu, is_left ? b_left : b_right, (lane % 4 * 2 + i % 2) * 4 + turn % 4);
            sums.at[i] += half_of<T>(x, 0) * half_of<T>(y, 0) + half_of<T>(x, 1) * half_of<T>(y, 1);
        }
    }
}

// Adds `a` times the transpose of `b`, which is `[8, 16]`. The whole warp must call it.
template <class T> DEVICE void multiply_add(Sums& sums, const Blocks& a, u32 b_left, u32 b_right) {
#define SUMS "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])
#if __CUDA_ARCH__ >= 800
#define MMA(type)                                                                       \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "         \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
                 : SUMS : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b_left), "r"(b_right))
    if constexpr (Same<T, f16>::value) MMA("f16");
    else MMA("bf16");
#elif __CUDA_ARCH__ >= 750
#define MMA(top, bottom, b)                                             \
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "    \
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"  \
                 : SUMS : "r"(top), "r"(bottom), "r"(b))
    if constexpr (Same<T, f16>::value) {
        MMA(a.at[0], a.at[1], b_left);
        MMA(a.at[2], a.at[3], b_right);
    } else {
        multiply_add_by_shuffles<T>(sums, a, b_left, b_right);
    }
#elif defined(__CUDA_ARCH__)
    multiply_add_by_shuffles<T>(sums, a, b_left, b_right);
#else
    u32 b[2] = {b_left, b_right};
    standin::mma_m16n8k16(Same<T, bf16>::value, sums.at, a.at, b);
#endif
#undef MMA
#undef SUMS
}

// What `load_blocks` does, on a GPU that has no instruction for it.
template <bool TRANSPOSES> DEVICE Blocks load_blocks_by_shuffles(const void* row) {
    int lane = threadIdx.x % WARP;
    Blocks blocks;
#pragma unroll
    for (int block = 0; block < 4; block++) {
        auto row_of = [&](int number) { return (const u16*)__shfl_sync(0xffffffffu, (u64)row, 8 * block + number); };
        auto transposed = [&](int half) { return (u32)row_of(lane % 4 * 2 + half)[lane / 4] << 16 * half; };
        if (TRANSPOSES) blocks.at[block] = transposed(0) | transposed(1);
        else blocks.at[block] = ((const u32*)row_of(lane / 4))[lane % 4];
    }
    return blocks;
}

// Loads four blocks from shared memory, or their transposes. Lane `l` gives row `l % 8` of block `l / 8`, which is
// aligned to 16 bytes. The whole warp must call it.
template <bool TRANSPOSES> DEVICE Blocks load_blocks(const void* row) {
    Blocks blocks;
#if __CUDA_ARCH__ >= 750
#define LDMATRIX(option)                                                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"      \
                 : "=r"(blocks.at[0]), "=r"(blocks.at[1]), "=r"(blocks.at[2]), "=r"(blocks.at[3])  \
                 : "r"((u32)__cvta_generic_to_shared(row)) : "memory")
    if constexpr (TRANSPOSES) LDMATRIX(".trans");
    else LDMATRIX("");
#undef LDMATRIX
#elif defined(__CUDA_ARCH__)
    blocks = load_blocks_by_shuffles<TRANSPOSES>(row);
#else
    standin::ldmatrix_x4(TRANSPOSES, blocks.at, row);
#endif
    return blocks;
}

// Starts to copy 16 aligned bytes from global to shared memory, or zeros unless `is_wanted`. Either way, `from` must
// be an address that could be read.
DEVICE void start_copy(void* to, const void* from, bool is_wanted = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)), "r"(is_wanted ? 16 : 0)
                 : "memory");
#elif defined(__CUDA_ARCH__)
    *(Bytes16*)to = is_wanted ? *(const Bytes16*)from : Bytes16{};
#else
    standin::cp_async_16(to, from, is_wanted ? 16 : 0);
#endif
}

// Makes a group of the copies that this thread has started since the last group.
DEVICE void group_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#elif !defined(__CUDA_ARCH__)
    standin::cp_async_commit_group();
#endif
}

// Waits for all but this thread's `LATEST` groups. Other threads see the bytes only after a barrier.
template <int LATEST> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(LATEST) : "memory");
#elif !defined(__CUDA_ARCH__)
    standin::cp_async_wait_group(LATEST);
#endif
}
