// The instructions behind tensor cores, from the PTX manual. Its names and formulas are kept, to be read beside it.
#include <cstdint>
#include <cstring>
#include <vector>

#include "fibers.h"

namespace standin {
namespace {

struct Mma {
  bool is_bf16;
  float* c;
  const unsigned *a, *b;
};

// Elements fill a vector of registers from the low bits up.
float element(const unsigned* registers, int i, bool is_bf16) {
  uint16_t bits = registers[i / 2] >> 16 * (i % 2);
  return is_bf16 ? __builtin_bit_cast(float, uint32_t(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

// "Matrix Fragments for mma.m16n8k16 with floating point type".
void multiply(void* const* lanes) {
  float a[16][16], b[16][8], product[16][8] = {};
  for (int laneid = 0; laneid < 32; laneid++) {
    const Mma& own = *static_cast<Mma*>(lanes[laneid]);
    int group_id = laneid >> 2, thread_id_in_group = laneid % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      int row = i < 2 || (4 <= i && i < 6) ? group_id : group_id + 8;
      int col = thread_id_in_group * 2 + (i & 1) + (i < 4 ? 0 : 8);
      a[row][col] = element(own.a, i, own.is_bf16);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      int row = thread_id_in_group * 2 + (i & 1) + (i < 2 ? 0 : 8), col = group_id;
      b[row][col] = element(own.b, i, own.is_bf16);
    }
  }
  for (int k = 0; k < 16; k++)
    for (int row = 0; row < 16; row++)
      for (int col = 0; col < 8; col++) product[row][col] += a[row][k] * b[k][col];
  for (int laneid = 0; laneid < 32; laneid++) {
    int group_id = laneid >> 2, thread_id_in_group = laneid % 4;
    for (int i = 0; i < 4; i++) {
      int row = i < 2 ? group_id : group_id + 8, col = thread_id_in_group * 2 + (i & 1);
      static_cast<Mma*>(lanes[laneid])->c[i] += product[row][col];
    }
  }
}

struct Ldmatrix {
  bool trans;
  unsigned* r;
  const uint16_t* p;
};

// Threads 0 to 7 give the rows of the first matrix, and so on. Four threads receive each row, or column if .trans.
void load(void* const* lanes) {
  auto of = [&](int thread) -> Ldmatrix& { return *static_cast<Ldmatrix*>(lanes[thread]); };
  for (int thread = 0; thread < 32; thread++) {
    for (int matrix = 0; matrix < 4; matrix++) {
      auto at = [&](int row, int col) {
        return of(thread).trans ? of(8 * matrix + col).p[row] : of(8 * matrix + row).p[col];
      };
      of(thread).r[matrix] = at(thread / 4, thread % 4 * 2) | unsigned(at(thread / 4, thread % 4 * 2 + 1)) << 16;
    }
  }
}

// One with no destination ends a group.
struct Copy {
  void* to;
  char bytes[16];
};

std::vector<Copy> copies[1024];

bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

}  // namespace

void mma_m16n8k16(bool is_bf16, float* c, const unsigned* a, const unsigned* b) {
  Mma own = {is_bf16, c, a, b};
  as_warp(multiply, &own);
}

void ldmatrix_x4(bool trans, unsigned* r, const void* p) {
  expect(is_aligned(p), "gave ldmatrix a misaligned row");
  Ldmatrix own = {trans, r, static_cast<const uint16_t*>(p)};
  as_warp(load, &own);
}

// The destination may change at any time up to the wait, so it is NaN until then.
void cp_async_16(void* dst, const void* src, unsigned src_size) {
  expect(is_aligned(dst) && is_aligned(src), "gave cp.async a misaligned address");
  Copy copy = {dst, {}};
  (void)*static_cast<const volatile char*>(src);
  memcpy(copy.bytes, src, src_size);
  memset(dst, 0xff, 16);
  copies[thread_in_block()].push_back(copy);
}

void cp_async_commit_group() { copies[thread_in_block()].push_back({}); }

void cp_async_wait_group(int n) {
  std::vector<Copy>& own = copies[thread_in_block()];
  auto end = own.end();
  while (end != own.begin() && (end[-1].to || n-- > 0)) --end;
  for (auto copy = own.begin(); copy != end; ++copy)
    if (copy->to) memcpy(copy->to, copy->bytes, 16);
  own.erase(own.begin(), end);
}

bool abandon_copies(unsigned thread) {
  bool had_any = false;
  for (const Copy& copy : copies[thread]) had_any |= copy.to != nullptr;
  copies[thread].clear();
  return had_any;
}

}  // namespace standin
