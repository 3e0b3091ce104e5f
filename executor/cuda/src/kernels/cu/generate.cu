// Makes each element from its position and the bits of two numbers.
DEVICE void $name_body($T* to, i64 count, i64 first, i64 delta) {
    EACH_THREAD(item, count) to[item] = convert<$T>($element);
}
