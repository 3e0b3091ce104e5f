
// Writes `count` columns of a matrix of weights as rows of floats: those that `indices` name, or else those from `first`.
DEVICE void $name_body(
    $R* __restrict__ to, const u8* __restrict__ weights, const $I* __restrict__ indices,
    i64 first, i64 count, i64 columns, i64 depth, Fault* fault, i64 step
) {
    i64 pieces = (depth + 7) / 8;
    EACH_THREAD(item, count * pieces) {
        i64 row = item, start = 8 * peel(row, pieces);
        i64 column = indices ? locate(indices[row], 0, columns, fault, step) : first + row;
        Piece piece = {};
        if (column >= 0) piece = $Weights::read(weights, column, start, depth);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Quad<$R> quad;
#pragma unroll
            for (int i = 0; i < 4; i++) quad.at[i] = convert<$R>(piece.at[4 * half + i]);
            store_quad(to + row * depth + start + 4 * half, 1, (int)least(depth - start - 4 * half, 4ll), quad);
        }
    }
}
