
// Functions of one or two numbers, as the plain evaluation defines them. Integer arithmetic wraps.

template <class T> DEVICE T plus(T a, T b) {
    if constexpr (IS_FLOAT<T>) return a + b;
    else return (T)((u64)a + (u64)b);
}

template <class T> DEVICE T minus(T a, T b) {
    if constexpr (IS_FLOAT<T>) return a - b;
    else return (T)((u64)a - (u64)b);
}

template <class T> DEVICE T times(T a, T b) {
    if constexpr (IS_FLOAT<T>) return rounded_product(a, b);
    else return (T)((u64)a * (u64)b);
}

// Each gives NaN if either number is.
template <class T> DEVICE T greatest(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T least(T a, T b) { return a < b || a != a ? a : b; }

template <class T> DEVICE T negated(T x) { return times(x, (T)-1); }
template <class T> DEVICE T magnitude(T x) { return x < T(0) ? negated(x) : plus(x, T(0)); }
template <class T> DEVICE T sign_of(T x) { return x > T(0) ? T(1) : x < T(0) ? (T)-1 : plus(x, T(0)); }

template <class T> DEVICE T quotient(T a, T b, u32& failure) {
    if constexpr (IS_FLOAT<T>) {
        return a / b;
    } else {
        if (b == 0) failure = DIVISION_BY_ZERO;
        return b == 0 ? T(0) : IS_SIGNED<T> && b == (T)-1 ? negated(a) : (T)(a / b);
    }
}

template <class T> DEVICE T truncated_remainder(T a, T b, u32& failure) {
    if constexpr (IS_FLOAT<T>) return (T)fmod(a, b);
    else return minus(a, times(quotient(a, b, failure), b));
}

template <class T> DEVICE T floored_remainder(T a, T b, u32& failure) {
    T rest = truncated_remainder(a, b, failure);
    if (rest != T(0) && (rest < T(0)) != (b < T(0))) rest = plus(rest, b);
    if constexpr (IS_FLOAT<T>) return (T)copysign(rest, b);
    else return rest;
}

template <class T> DEVICE T float_power(T base, T exponent) {
    return exponent == T(2) ? times(base, base) : exponent == T(3) ? times(base * base, base) : (T)pow(base, exponent);
}

// A negative power is a division, so it truncates, and fails for zero.
template <class T, class E> DEVICE T integer_power(T base, E exponent, u32& failure) {
    u64 power = 1, factor = (u64)base, left = (u64)exponent;
    if (exponent < E(0)) {
        if (base == 0) failure = NEGATIVE_POWER_OF_ZERO;
        if (base != 1 && !(IS_SIGNED<T> && base == (T)-1)) return 0;
        left &= 1;
    }
    for (; left > 0; left >>= 1, factor *= factor) {
        if (left & 1) power *= factor;
    }
    return (T)power;
}

// A negative distance shifts every bit out, as one beyond the width does.
template <class T> DEVICE T shifted_left(T x, T by) { return (u64)by < 8 * sizeof(T) ? (T)((u64)x << by) : T(0); }
template <class T> DEVICE T shifted_right(T x, T by) {
    return (u64)by < 8 * sizeof(T) ? (T)(x >> by) : x < T(0) ? (T)-1 : T(0);
}

template <class T> DEVICE T leaky(T x, T slope) { return x < T(0) ? times(x, slope) : x; }
template <class T> DEVICE T elu(T x, T alpha) { return x < T(0) ? alpha * (T)expm1(x) : x; }
template <class T> DEVICE T softplus(T x) { return greatest(x, T(0)) + (T)log1p(exp(-fabs(x))); }

template <class T> DEVICE T sigmoid(T x) {
    T small = (T)exp(-fabs(x));
    return (x < T(0) ? small : T(1)) / (T(1) + small);
}

template <class T> DEVICE T hard_sigmoid(T x, T alpha, T beta) {
    return greatest(least(times(alpha, x) + beta, T(1)), T(0));
}

template <class T> DEVICE T exact_gelu(T x) { return x * (T(0.5) * (T)erfc(x * T(-0.70710678118654752))); }
template <class T> DEVICE T tanh_gelu(T x) {
    return x * sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x));
}

template <class T> DEVICE T shrunk(T x, f64 bias, f64 threshold) {
    f64 value = (f64)x;
    if (!(value < -threshold || value > threshold)) return T(0);
    f64 by = value < -threshold ? bias : -bias;
    if constexpr (IS_FLOAT<T>) return (T)(value + by);
    else return by - trunc(by) == 0 ? plus(x, (T)saturate<i64>(by)) : saturate<T>(value + by);
}

// Rounds half to even, adds the zero point and saturates. NaN gives the least level.
template <class Level, class T> DEVICE Level quantized(T x, i32 zero_point) {
    T low = (T)(lowest<Level>() - zero_point), high = (T)(highest<Level>() - zero_point);
    return (Level)((i32)rint(x > low ? least(x, high) : low) + zero_point);
}

// A sum that also adds up what each addition rounds away, which about doubles its precision.
template <class T> struct CompensatedSum {
    T rounded = 0, lost = 0;

    __device__ __forceinline__ void add(T x) {
        T sum = rounded + x, taken = sum - rounded;
        lost += (rounded - (sum - taken)) + (x - taken);
        rounded = sum;
    }
};

// Joins two sums of exponentials, each held as its greatest exponent and the sum relative to that.
template <class T> DEVICE Pair<T, f64> join_exponentials(Pair<T, f64> a, Pair<T, f64> b) {
    f64 ratio = a.first == b.first ? T(1) : exp(-fabs(a.first - b.first));
    return {greatest(a.first, b.first), a.first > b.first ? a.second + b.second * ratio : a.second * ratio + b.second};
}

// Of two numbers with their positions, the more extreme. NaN beats any number, and position -1 stands for none.
template <bool GREATEST, bool LAST, class T> DEVICE Pair<T, i64> more_extreme(Pair<T, i64> a, Pair<T, i64> b) {
    if (a.second < 0 || b.second < 0) return a.second < 0 ? b : a;
    bool a_is_nan = a.first != a.first, b_is_nan = b.first != b.first;
    if (a_is_nan != b_is_nan) return a_is_nan ? a : b;
    if (a_is_nan || a.first == b.first) return (a.second > b.second) == LAST ? a : b;
    return (a.first > b.first) == GREATEST ? a : b;
}
