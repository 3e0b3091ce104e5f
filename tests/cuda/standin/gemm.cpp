#include "gemm.h"

#include <algorithm>
#include <bit>

namespace standin {
namespace {

typedef float Vector __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int TILE_ROWS = 6, TILE_COLUMNS = 16, DROPPED_BITS = 13;

float round_mantissa(float value) {
  if (value != value) return value;
  uint32_t bits = std::bit_cast<uint32_t>(value), unit = 1u << DROPPED_BITS;
  return std::bit_cast<float>((bits + unit / 2 - 1 + (bits >> DROPPED_BITS & 1)) & -unit);
}

uint16_t to_bf16(float value) {
  uint32_t bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Copies up to WIDTH rows from `first`, column by column, padded with zeros.
template <int WIDTH>
void pack(float* panel, const Matrix& matrix, int64_t first, int64_t rows, int64_t depth, bool rounded) {
  int64_t present = std::min<int64_t>(WIDTH, rows - first);
  if (present < WIDTH) std::fill_n(panel, depth * WIDTH, 0.f);
  for (int64_t column = 0; column < depth; column++)
    for (int64_t row = 0; row < present; row++) {
      int64_t index = (first + row) * matrix.row_stride + column * matrix.column_stride;
      panel[column * WIDTH + row] = load(matrix.data, matrix.element, index);
    }
  if (rounded) std::transform(panel, panel + depth * WIDTH, panel, round_mantissa);
}

}  // namespace

int size_of(Element element) { return element == Element::F32 ? 4 : 2; }

float load(const void* data, Element element, int64_t index) {
  if (element == Element::F32) return static_cast<const float*>(data)[index];
  if (element == Element::BF16) return std::bit_cast<float>(uint32_t(static_cast<const uint16_t*>(data)[index]) << 16);
  return static_cast<const _Float16*>(data)[index];
}

void store(void* data, Element element, int64_t index, float value) {
  if (element == Element::F32) static_cast<float*>(data)[index] = value;
  else if (element == Element::BF16) static_cast<uint16_t*>(data)[index] = to_bf16(value);
  else static_cast<_Float16*>(data)[index] = _Float16(value);
}

std::vector<float> multiply(const Matrix& a, const Matrix& b, int64_t m, int64_t n, int64_t k, bool rounded) {
  std::vector<float> product(m * n);
  std::vector<float> left((m + TILE_ROWS) * k), right(TILE_COLUMNS * k);
  for (int64_t i = 0; i < m; i += TILE_ROWS) pack<TILE_ROWS>(left.data() + i * k, a, i, m, k, rounded);
  for (int64_t j = 0; j < n; j += TILE_COLUMNS) {
    pack<TILE_COLUMNS>(right.data(), {b.data, b.element, b.column_stride, b.row_stride}, j, n, k, rounded);
    for (int64_t i = 0; i < m; i += TILE_ROWS) {
      Vector sums[TILE_ROWS][2] = {};
      const float* rows = left.data() + i * k;
      const Vector* columns = reinterpret_cast<const Vector*>(right.data());
      for (int64_t p = 0; p < k; p++, rows += TILE_ROWS, columns += 2)
#pragma GCC unroll 6
        for (int row = 0; row < TILE_ROWS; row++) {
          sums[row][0] += rows[row] * columns[0];
          sums[row][1] += rows[row] * columns[1];
        }
      float tile[TILE_ROWS][TILE_COLUMNS];
#pragma GCC unroll 6
      for (int row = 0; row < TILE_ROWS; row++)
        for (int half = 0; half < 2; half++) reinterpret_cast<Vector*>(tile[row])[half] = sums[row][half];
      for (int64_t row = 0; row < std::min<int64_t>(TILE_ROWS, m - i); row++)
        std::copy_n(tile[row], std::min<int64_t>(TILE_COLUMNS, n - j), &product[(i + row) * n + j]);
    }
  }
  return product;
}

}  // namespace standin
