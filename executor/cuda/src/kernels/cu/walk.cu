
// Strided access, a few elements at a time.

constexpr int MAX_AXES = 8;

// Takes the last digit, in base `size`, off a number that is not negative. Most fit the far faster 32-bit division.
DEVICE i64 peel(i64& number, i64 size) {
    i64 rest = (number | size) >> 32 ? (i64)((u64)number / (u64)size) : (i64)((u32)number / (u32)size);
    i64 digit = number - rest * size;
    number = rest;
    return digit;
}

// A shape, innermost axis first, and the strides of N tensors along it. It has at least one axis.
template <int N> struct Walk {
    i64 rank, sizes[MAX_AXES], strides[N][MAX_AXES];
};

// Adds to each tensor's offset that of an item, counted over the axes from `first` on.
template <int N> DEVICE void advance(const Walk<N>& walk, int first, i64 item, i64 (&offsets)[N]) {
#pragma unroll 1
    for (int axis = first; axis < walk.rank; axis++) {
        i64 digit = axis + 1 < walk.rank ? peel(item, walk.sizes[axis]) : item;
#pragma unroll
        for (int tensor = 0; tensor < N; tensor++) offsets[tensor] += digit * walk.strides[tensor][axis];
    }
}

// A tile of the result of one product in a batch. `offsets` are those of the two factors' matrices.
struct ProductTile { i64 matrix, first_row, first_column, offsets[2]; int rows, columns; };

template <int SIDE> DEVICE ProductTile find_tile(const Walk<2>& batch, i64 rows, i64 columns, i64 number) {
    ProductTile tile = {number};
    tile.first_column = SIDE * peel(tile.matrix, (columns + SIDE - 1) / SIDE);
    tile.first_row = SIDE * peel(tile.matrix, (rows + SIDE - 1) / SIDE);
    advance(batch, 0, tile.matrix, tile.offsets);
    tile.rows = rows - tile.first_row < SIDE ? (int)(rows - tile.first_row) : SIDE;
    tile.columns = columns - tile.first_column < SIDE ? (int)(columns - tile.first_column) : SIDE;
    return tile;
}

// Finds a pack, which is up to WIDTH neighbours along the innermost axis, and gives how many it has.
template <int WIDTH, int N> DEVICE int find_pack(const Walk<N>& walk, i64 pack, i64 (&offsets)[N]) {
    i64 start = WIDTH * (walk.rank > 1 ? peel(pack, (walk.sizes[0] + WIDTH - 1) / WIDTH) : pack);
#pragma unroll
    for (int tensor = 0; tensor < N; tensor++) offsets[tensor] = start * walk.strides[tensor][0];
    advance(walk, 1, pack, offsets);
    return walk.sizes[0] - start < WIDTH ? (int)(walk.sizes[0] - start) : WIDTH;
}

template <class T, int WIDTH> struct alignas(WIDTH * sizeof(T) < 16 ? WIDTH * sizeof(T) : 16) Pack { T at[WIDTH]; };

template <int WIDTH, class T> DEVICE bool is_whole_pack(const T* first, i64 step, int count) {
    return step == 1 && count >= WIDTH && (u64)first % alignof(Pack<T, WIDTH>) == 0;
}

// Places beyond `count` repeat the first element.
template <int WIDTH, class T> DEVICE Pack<T, WIDTH> load_pack(const T* first, i64 step, int count) {
    if (is_whole_pack<WIDTH>(first, step, count)) return *(const Pack<T, WIDTH>*)first;
    Pack<T, WIDTH> pack;
    pack.at[0] = *first;
#pragma unroll
    for (int i = 1; i < WIDTH; i++) pack.at[i] = step != 0 && i < count ? first[i * step] : pack.at[0];
    return pack;
}

// A pack as whole words. Narrow elements would take a register each, and parting them would wait for their load.
template <class T, int WIDTH> using PackWords = Pack<u32, WIDTH * sizeof(T) / 4>;

template <int WIDTH, class T> DEVICE PackWords<T, WIDTH> load_words(const T* first, i64 step, int count) {
    if (is_whole_pack<WIDTH>(first, step, count)) return bits_as<PackWords<T, WIDTH>>(*(const Pack<T, WIDTH>*)first);
    return bits_as<PackWords<T, WIDTH>>(load_pack<WIDTH>(first, step, count));
}

template <int WIDTH, class T> DEVICE void store_pack(T* first, i64 step, int count, const Pack<T, WIDTH>& pack) {
    if (is_whole_pack<WIDTH>(first, step, count)) {
        *(Pack<T, WIDTH>*)first = pack;
        return;
    }
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        if (i < count) first[i * step] = pack.at[i];
    }
}

// Most kernels take packs of four.
template <class T> using Quad = Pack<T, 4>;
template <int N> DEVICE int find_quad(const Walk<N>& walk, i64 quad, i64 (&offsets)[N]) {
    return find_pack<4>(walk, quad, offsets);
}
template <class T> DEVICE Quad<T> load_quad(const T* first, i64 step, int count) {
    return load_pack<4>(first, step, count);
}
template <class T> DEVICE void store_quad(T* first, i64 step, int count, const Quad<T>& quad) {
    store_pack(first, step, count, quad);
}
