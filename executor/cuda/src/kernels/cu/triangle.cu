// Keeps the elements on one side of a diagonal, and clears the rest.
DEVICE void $name_body(
    $T* __restrict__ to, const $T* __restrict__ from, i64 count, i64 rows, i64 columns, i64 diagonal, i64 upper
) {
    EACH_THREAD(item, count) {
        i64 rest = item, column = peel(rest, columns), row = peel(rest, rows);
        to[item] = (upper ? column - row >= diagonal : column - row <= diagonal) ? from[item] : $T(0);
    }
}
