// What every kernel builds on. It needs no header, and each use of PTX or of an intrinsic has a plain twin.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define DEVICE [[maybe_unused]] static __device__ __forceinline__
// Of a block, unless a kernel asks for another number.
constexpr int THREADS = 256;
constexpr int WARP = 32;

// Loops over `count` items, a thread or a block taking one at a time.
#define EACH_THREAD(item, count) \
    for (i64 item = (i64)blockIdx.x * THREADS + threadIdx.x; item < (count); item += (i64)gridDim.x * THREADS)
#define EACH_BLOCK(item, count) for (i64 item = blockIdx.x; item < (count); item += gridDim.x)

template <class A, class B> struct Same { static constexpr bool value = false; };
template <class A> struct Same<A, A> { static constexpr bool value = true; };
template <class T> constexpr bool IS_FLOAT = Same<T, f32>::value || Same<T, f64>::value;
template <class T> constexpr bool IS_SIGNED = T(-1) < T(0);

// The type that an element is computed in.
template <class T> struct Widened { typedef T type; };
template <> struct Widened<f16> { typedef f32 type; };
template <> struct Widened<bf16> { typedef f32 type; };
template <class T> using Wide = typename Widened<T>::type;

template <class To, class From> DEVICE To bits_as(From from) {
    union { From from; To to; } both;
    both.from = from;
    return both.to;
}

// The rounded operations keep a product and a sum from being contracted into one.
#ifdef __CUDA_ARCH__
DEVICE f32 widen(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
DEVICE f16 to_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
DEVICE f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }
DEVICE f64 rounded_product(f64 a, f64 b) { return __dmul_rn(a, b); }
// An address that was stored as a number. Saying that it is global spares each load a test of its address space.
template <class T> DEVICE T* pointer_at(u64 address) { return (T*)__cvta_global_to_generic(address); }
#else
DEVICE f32 widen(f16 x) { return (f32)bits_as<_Float16>(x.bits); }
DEVICE f16 to_f16(f32 x) { return {bits_as<u16>((_Float16)x)}; }
DEVICE f32 rounded_product(f32 a, f32 b) { return a * b; }
DEVICE f64 rounded_product(f64 a, f64 b) { return a * b; }
template <class T> DEVICE T* pointer_at(u64 address) { return (T*)standin::translate(address); }
#endif

// As `pointer_at`, for an address that a kernel keeps in shared memory. With that hint there, NVRTC 13.0 may never end.
template <class T> DEVICE T* generic_at(u64 address) {
#ifdef __CUDA_ARCH__
    return (T*)address;
#else
    return pointer_at<T>(address);
#endif
}

DEVICE f32 widen(bf16 x) { return bits_as<f32>((u32)x.bits << 16); }
template <class T> DEVICE T widen(T x) { return x; }

#if __CUDA_ARCH__ >= 800
DEVICE bf16 to_bf16(f32 x) { bf16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
#else
DEVICE bf16 to_bf16(f32 x) {
    u32 bits = bits_as<u32>(x);
    return {(u16)(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
#endif

// Rounds to odd, so that rounding again to 16 bits gives what rounding once would.
DEVICE f32 to_odd_f32(f64 x) {
    f32 near = (f32)x;
    if (x != x || (f64)near == x) return near;
    return bits_as<f32>((bits_as<u32>(near) - (fabs((f64)near) > fabs(x))) | 1);
}

template <class T> DEVICE T highest() {
    if constexpr (IS_FLOAT<T>) return (T)bits_as<f32>(0x7f800000u);
    else return (T)(~0ull >> (64 - 8 * sizeof(T) + IS_SIGNED<T>));
}

template <class T> DEVICE T lowest() {
    if constexpr (IS_FLOAT<T>) return -highest<T>();
    else return (T)~highest<T>();
}

// A float as an integer, held at the ends of the range, with NaN as 0.
template <class To, class From> DEVICE To saturate(From x) {
    return x != x ? To(0) : x >= (From)highest<To>() ? highest<To>() : x <= (From)lowest<To>() ? lowest<To>() : (To)x;
}

// Converts as `Cast` does: floats become integers by way of i64, and then wrap.
template <class To, class From> DEVICE To convert(From x) {
    if constexpr (Same<To, From>::value) return x;
    else if constexpr (!Same<From, Wide<From>>::value) return convert<To>(widen(x));
    else if constexpr (!Same<To, Wide<To>>::value && !Same<From, f32>::value) return convert<To>(to_odd_f32((f64)x));
    else if constexpr (Same<To, f16>::value) return to_f16(x);
    else if constexpr (Same<To, bf16>::value) return to_bf16(x);
    else if constexpr (IS_FLOAT<To> || !IS_FLOAT<From>) return (To)x;
    else if constexpr (Same<To, u64>::value) return x >= 0 ? saturate<u64>(x) : (u64)saturate<i64>(x);
    else return (To)saturate<i64>(x);
}

// The value that the thread whose lane differs in these bits holds. The whole warp must call it.
template <class T> DEVICE T exchange(T x, int lanes) {
    if constexpr (sizeof(T) < 4) return (T)__shfl_xor_sync(0xffffffffu, (i32)x, lanes);
    else return __shfl_xor_sync(0xffffffffu, x, lanes);
}

template <class A, class B> struct Pair { A first; B second; };
template <class A, class B> DEVICE Pair<A, B> exchange(Pair<A, B> x, int lanes) {
    return {exchange(x.first, lanes), exchange(x.second, lanes)};
}

// Loops over `count` rows, a team taking one at a time. Spare teams get rows beyond the last, and must keep in step.
#define EACH_TEAM(row, count, team)                                                              \
    for (i64 teams = THREADS / (int)(team), own = threadIdx.x / (int)(team), row = blockIdx.x * teams + own; \
         row - own < (count); row += gridDim.x * teams)

// Combines the values of each team, and gives all its threads the result. The whole block must call it.
// A team is a power of two of neighbouring threads: at most a warp, or else the block.
template <class T, class Combine> DEVICE T across_team(T x, int team, Combine combine) {
    for (int lanes = (team < WARP ? team : WARP) / 2; lanes > 0; lanes /= 2) x = combine(x, exchange(x, lanes));
    if (team <= WARP) return x;
    __shared__ T of_warps[THREADS / WARP];
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = x;
    __syncthreads();
    x = of_warps[0];
    for (int warp = 1; warp < THREADS / WARP; warp++) x = combine(x, of_warps[warp]);
    return x;
}

struct Fault { u32 kind, step; i64 axis, index, size; };
enum { BAD_INDEX = 1, DIVISION_BY_ZERO, NEGATIVE_POWER_OF_ZERO };

// Only a request's first fault is kept.
DEVICE void report(Fault* fault, i64 step, u32 kind, i64 axis = 0, i64 index = 0, i64 size = 0) {
    if (atomicCAS(&fault->kind, 0u, kind) != 0) return;
    fault->step = (u32)step;
    fault->axis = axis;
    fault->index = index;
    fault->size = size;
}

// The position that an index names, where negative ones count from the end. Out of range, it reports and gives -1.
DEVICE i64 locate(i64 index, i64 axis, i64 size, Fault* fault, i64 step) {
    i64 position = index < 0 ? index + size : index;
    if ((u64)position < (u64)size) return position;
    report(fault, step, BAD_INDEX, axis, index, size);
    return -1;
}
