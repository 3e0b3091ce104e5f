// The matrix product behind cuBLASLt and cuDNN, and the element types that they take.
#pragma once
#include <cstdint>
#include <vector>

namespace standin {

enum class Element { F16, F32, BF16 };

int size_of(Element element);
float load(const void* data, Element element, int64_t index);
void store(void* data, Element element, int64_t index, float value);

struct Matrix {
  const void* data;
  Element element;
  int64_t row_stride, column_stride;
};

// The m by n product, row-major. With `rounded`, operands keep 10 bits of mantissa, as on tensor cores.
std::vector<float> multiply(const Matrix& a, const Matrix& b, int64_t m, int64_t n, int64_t k, bool rounded);

}  // namespace standin
