// The part of CUDA C++ that the kernels use, for g++. Like NVRTC, it offers no standard header.
#pragma once
#include "kernel.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so they can share one copy. It is in .bss, which each launch fills with NaN.
#define __shared__ static

typedef decltype(sizeof 0) size_t;
constexpr int warpSize = 32;

#define STANDIN_VECTORS(name, T)                                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STANDIN_VECTORS(float, float)
STANDIN_VECTORS(double, double)
STANDIN_VECTORS(int, int)
STANDIN_VECTORS(uint, unsigned)
STANDIN_VECTORS(ushort, unsigned short)
STANDIN_VECTORS(uchar, unsigned char)

#define STANDIN_UNARY(name)        \
  extern "C" float name##f(float); \
  extern "C" double name(double);  \
  inline float name(float x) { return name##f(x); }
#define STANDIN_BINARY(name)              \
  extern "C" float name##f(float, float); \
  extern "C" double name(double, double); \
  inline float name(float x, float y) { return name##f(x, y); }
// clang-format off
STANDIN_UNARY(acos) STANDIN_UNARY(acosh) STANDIN_UNARY(asin) STANDIN_UNARY(asinh) STANDIN_UNARY(atan)
STANDIN_UNARY(atanh) STANDIN_UNARY(cbrt) STANDIN_UNARY(ceil) STANDIN_UNARY(cos) STANDIN_UNARY(cosh)
STANDIN_UNARY(erf) STANDIN_UNARY(erfc) STANDIN_UNARY(exp) STANDIN_UNARY(exp2) STANDIN_UNARY(expm1)
STANDIN_UNARY(fabs) STANDIN_UNARY(floor) STANDIN_UNARY(log) STANDIN_UNARY(log1p) STANDIN_UNARY(log2)
STANDIN_UNARY(nearbyint) STANDIN_UNARY(rint) STANDIN_UNARY(round) STANDIN_UNARY(sin) STANDIN_UNARY(sinh)
STANDIN_UNARY(sqrt) STANDIN_UNARY(tan) STANDIN_UNARY(tanh) STANDIN_UNARY(trunc)
STANDIN_BINARY(atan2) STANDIN_BINARY(copysign) STANDIN_BINARY(fmax) STANDIN_BINARY(fmin) STANDIN_BINARY(fmod)
STANDIN_BINARY(pow)
// clang-format on
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
extern "C" void* memcpy(void*, const void*, size_t);

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdividef(float x, float y) { return x / y; }
#define __expf expf
#define __logf logf
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }

// Only one thread runs at a time, so every update is atomic.
template <class T, class U> T atomicExch(T* at, U value) {
  T old = *at;
  *at = value;
  return old;
}
template <class T, class U> T atomicAdd(T* at, U value) { return atomicExch(at, *at + T(value)); }
template <class T, class U> T atomicOr(T* at, U value) { return atomicExch(at, *at | T(value)); }
template <class T, class U> T atomicMin(T* at, U value) { return atomicExch(at, min(*at, T(value))); }
template <class T, class U> T atomicMax(T* at, U value) { return atomicExch(at, max(*at, T(value))); }
template <class T, class U, class V> T atomicCAS(T* at, U expected, V value) {
  return atomicExch(at, *at == T(expected) ? T(value) : *at);
}
inline void __threadfence() {}

#define __syncthreads() ((void)standin::barrier(__LINE__, false))
#define __syncthreads_or(vote) int(standin::barrier(__LINE__, vote) != 0)
inline void __syncwarp(unsigned mask = ~0u) { standin::ballot(mask, false); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return standin::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return standin::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return standin::ballot(mask, !vote) == 0; }

namespace standin {

template <class T> T shuffle(unsigned mask, T value, unsigned source) {
  static_assert(sizeof(T) <= 8);
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = exchange(mask, bits, source);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;

template <auto kernel> struct Entry;
template <class... T, void (*kernel)(T...)> struct Entry<kernel> {
  static constexpr Parameter parameters[] = {{sizeof(T), alignof(T), is_pointer<T>}..., {}};
  template <int... i> struct Indexed {
    static void run_thread(void* const* arguments) { kernel(*static_cast<T*>(arguments[i])...); }
  };
  static constexpr Kernel describe(const char* name, unsigned max_threads = 1024, unsigned = 1) {
    return {name, max_threads, sizeof...(T), parameters, Indexed<__integer_pack(int(sizeof...(T)))...>::run_thread};
  }
};

}  // namespace standin

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return standin::shuffle(mask, value, (standin::lane() & -width) | (source & (width - 1)));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  unsigned lane = standin::lane(), source = lane ^ flip;
  return standin::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  unsigned lane = standin::lane();
  return standin::shuffle(mask, value, lane % width + delta < unsigned(width) ? lane + delta : lane);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  unsigned lane = standin::lane();
  return standin::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}

extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
