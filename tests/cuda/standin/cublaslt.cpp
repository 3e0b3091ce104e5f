// cuBLASLt, for column-major FP32, FP16 and BF16 products. An algorithm needs all the alignment that it was promised.
#include <cmath>
#include <cstring>

#include "gemm.h"
#include "memory.h"
#include "streams.h"

namespace standin {
namespace {

// The numbers of cublasLt.h and library_types.h.
enum { R_32F = 0, R_16F = 2, R_16BF = 14 };
enum { COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77 };
enum { TRANSA = 3, TRANSB = 4, EPILOGUE = 7, BIAS_POINTER = 8 };
enum { EPILOGUE_DEFAULT = 1, EPILOGUE_RELU = 2, EPILOGUE_BIAS = 4, EPILOGUE_GELU = 32 };
enum { BATCH_COUNT = 5, STRIDED_BATCH_OFFSET = 6 };
enum { MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3, MIN_ALIGNMENT_A = 5, MIN_ALIGNMENT_D = 8 };
enum { ALLOC_FAILED = 3, BAD_VALUE = 7, EXECUTION_FAILED = 13, UNSUPPORTED = 15 };

constexpr size_t WORKSPACE_USED = 4096;

struct Layout {
  Element element;
  int64_t rows, columns, leading, batch_stride = 0;
  int32_t batch = 1;

  bool operator==(const Layout&) const = default;
  size_t bytes() const { return ((batch - 1) * batch_stride + (columns - 1) * leading + rows) * size_of(element); }
  Matrix matrix(const char* data, int index, bool transposed) const {
    return {data + index * batch_stride * size_of(element), element, transposed ? leading : 1,
            transposed ? 1 : leading};
  }
};

struct Operation {
  int compute;
  int32_t transpose_a = 0, transpose_b = 0;
  uint32_t epilogue = EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = 7, alignments[4] = {256, 256, 256, 256};
};

// cublasLtMatmulAlgo_t.
struct Algorithm {
  uint64_t problem, workspace;
  uint32_t alignments[4], bias_alignment, unused[7];
};

// cublasLtMatmulHeuristicResult_t.
struct Heuristic {
  Algorithm algorithm;
  size_t workspace;
  int state;
  float waves;
  int reserved[4];
};
static_assert(sizeof(Algorithm) == 64 && sizeof(Heuristic) == 96);

Handles<Device*> libraries;
Handles<Layout> layouts;
Handles<Operation> operations;
Handles<Preference> preferences;

struct Problem {
  Operation operation;
  Layout a, b, c, d;

  int64_t depth() const { return operation.transpose_a ? a.rows : a.columns; }
  bool has_bias() const { return operation.epilogue & EPILOGUE_BIAS; }

  // The fault `STAGE-refuses` refuses every problem, and `STAGE-refuses-epilogues` those that have an epilogue.
  bool is_refused(const std::string& stage) const {
    return injected(stage + "-refuses") ||
           (operation.epilogue != EPILOGUE_DEFAULT && injected(stage + "-refuses-epilogues"));
  }

  void check() const {
    require((operation.transpose_a ? a.columns : a.rows) == d.rows, "op(A) and D differ in rows");
    require((operation.transpose_b ? b.rows : b.columns) == d.columns, "op(B) and D differ in columns");
    require((operation.transpose_b ? b.columns : b.rows) == depth(), "op(A) and op(B) differ in depth");
    require(c.rows == d.rows && c.columns == d.columns, "C and D differ in shape");
    for (const Layout& layout : {a, b, c}) require(layout.batch == d.batch, "the matrices differ in batch count");
    require(a.element == b.element && c.element == d.element, "A and B, or C and D, differ in type");
    require(d.element == a.element || d.element == Element::F32, "D has neither the type of A and B nor FP32");
    require(a.element == Element::F32 || operation.compute == COMPUTE_32F, "the fast compute types are for FP32 data");
    require(d.batch == 1 || d.batch_stride >= d.leading * d.columns, "the matrices of D overlap");
  }

  uint64_t fingerprint() const {
    uint64_t hash = 0;
    auto mix = [&](int64_t value) { hash = (hash ^ value) * 0x100000001b3; };
    mix(operation.compute), mix(operation.transpose_a), mix(operation.transpose_b), mix(operation.epilogue);
    for (const Layout& it : {a, b, c, d})
      mix(int(it.element)), mix(it.rows), mix(it.columns), mix(it.leading), mix(it.batch), mix(it.batch_stride);
    return hash;
  }
};

struct Product : Problem {
  Device& device;
  float alpha, beta;
  const void *a_data, *b_data, *c_data, *d_data, *workspace;
  size_t workspace_used;

  void operator()() const {
    if (workspace_used) memset(resolve(device, workspace, workspace_used), 0xff, workspace_used);
    const char *left = resolve(device, a_data, a.bytes()), *right = resolve(device, b_data, b.bytes());
    const char* addend = beta ? resolve(device, c_data, c.bytes()) : nullptr;
    const char* bias = has_bias() ? resolve(device, operation.bias, d.rows * size_of(d.element)) : nullptr;
    char* result = resolve(device, d_data, d.bytes());
    for (int index = 0; index < d.batch; index++) {
      // The transpose of D, row-major, is D as it is stored.
      auto sums =
          multiply(b.matrix(right, index, !operation.transpose_b), a.matrix(left, index, !operation.transpose_a),
                   d.columns, d.rows, depth(), operation.compute != COMPUTE_32F);
      for (int64_t column = 0; column < d.columns; column++)
        for (int64_t row = 0; row < d.rows; row++) {
          float value = alpha * sums[column * d.rows + row];
          if (addend) value += beta * load(addend, c.element, index * c.batch_stride + column * c.leading + row);
          if (bias) value += load(bias, d.element, row);
          if (operation.epilogue & EPILOGUE_RELU) value = value > 0 ? value : 0;
          if (operation.epilogue & EPILOGUE_GELU)
            value *= 0.5f * (1 + std::tanh(0.7978845608f * (value + 0.044715f * value * value * value)));
          store(result, d.element, index * d.batch_stride + column * d.leading + row, value);
        }
    }
  }
};

int blas_call(const char* name, const std::function<void()>& body) {
  switch (call(name, body)) {
    case SUCCESS: return 0;
    case OUT_OF_MEMORY: return ALLOC_FAILED;
    case NOT_SUPPORTED: return UNSUPPORTED;
    case INVALID_VALUE:
    case INVALID_HANDLE: return BAD_VALUE;
    default: return EXECUTION_FAILED;
  }
}

template <class T> void assign(T& attribute, const void* value, size_t bytes) {
  require(value && bytes == sizeof(T), "the size is not that of the attribute");
  memcpy(&attribute, value, bytes);
}

Problem problem_of(void* library, void* operation, void* a, void* b, void* c, void* d) {
  require(libraries[library] == &current_device(), "the handle was made in another context");
  Problem problem = {operations[operation], layouts[a], layouts[b], layouts[c], layouts[d]};
  problem.check();
  return problem;
}

}  // namespace

API int cublasLtCreate(void** handle) {
  return blas_call(__func__, [&] {
    forbid_unsafe_call_in_capture();
    if (injected("out-of-memory")) throw Refusal{OUT_OF_MEMORY};
    *handle = libraries.add(&current_device());
  });
}

API int cublasLtMatrixLayoutCreate(void** handle, int type, uint64_t rows, uint64_t columns, int64_t leading) {
  return blas_call(__func__, [&] {
    require(type == R_32F || type == R_16F || type == R_16BF, "the stand-in models only FP32, FP16 and BF16");
    require(rows && columns && rows <= INT32_MAX && columns <= INT32_MAX, "a size is zero, or over 32 bits");
    require(leading >= int64_t(rows), "the leading dimension is less than the rows");
    Element element = type == R_32F ? Element::F32 : type == R_16F ? Element::F16 : Element::BF16;
    *handle = layouts.add({element, int64_t(rows), int64_t(columns), leading});
  });
}

API int cublasLtMatrixLayoutSetAttribute(void* handle, int attribute, const void* value, size_t bytes) {
  return blas_call(__func__, [&] {
    Layout& layout = layouts[handle];
    if (attribute == BATCH_COUNT) assign(layout.batch, value, bytes);
    else if (attribute == STRIDED_BATCH_OFFSET) assign(layout.batch_stride, value, bytes);
    else require(false, "the stand-in does not model this attribute");
    require(layout.batch > 0 && layout.batch_stride >= 0, "the value is out of range");
  });
}

API int cublasLtMatmulDescCreate(void** handle, int compute, int scale_type) {
  return blas_call(__func__, [&] {
    require(compute == COMPUTE_32F || compute == COMPUTE_32F_FAST_TF32, "the stand-in models only sums in FP32");
    require(scale_type == R_32F, "these compute types take FP32 scales");
    *handle = operations.add({compute});
  });
}

API int cublasLtMatmulDescSetAttribute(void* handle, int attribute, const void* value, size_t bytes) {
  return blas_call(__func__, [&] {
    Operation& operation = operations[handle];
    if (attribute == TRANSA) assign(operation.transpose_a, value, bytes);
    else if (attribute == TRANSB) assign(operation.transpose_b, value, bytes);
    else if (attribute == EPILOGUE) assign(operation.epilogue, value, bytes);
    else if (attribute == BIAS_POINTER) assign(operation.bias, value, bytes);
    else require(false, "the stand-in does not model this attribute");
    require(unsigned(operation.transpose_a | operation.transpose_b) <= 1, "the value is not N or T");
    uint32_t activation = operation.epilogue & ~EPILOGUE_BIAS;
    require(operation.epilogue == EPILOGUE_DEFAULT || operation.epilogue == EPILOGUE_BIAS ||
                activation == EPILOGUE_RELU || activation == EPILOGUE_GELU,
            "the stand-in does not model this epilogue");
  });
}

API int cublasLtMatmulPreferenceCreate(void** handle) {
  return blas_call(__func__, [&] { *handle = preferences.add({}); });
}

API int cublasLtMatmulPreferenceSetAttribute(void* handle, int attribute, const void* value, size_t bytes) {
  return blas_call(__func__, [&] {
    Preference& preference = preferences[handle];
    if (attribute == MAX_WORKSPACE_BYTES) return assign(preference.workspace, value, bytes);
    if (attribute == REDUCTION_SCHEME_MASK) return assign(preference.reductions, value, bytes);
    require(attribute >= MIN_ALIGNMENT_A && attribute <= MIN_ALIGNMENT_D, "the stand-in does not model this attribute");
    uint32_t& alignment = preference.alignments[attribute - MIN_ALIGNMENT_A];
    assign(alignment, value, bytes);
    require(__builtin_popcount(alignment) == 1, "an alignment is not a power of two");
  });
}

API int cublasLtMatmulAlgoGetHeuristic(void* library, void* operation, void* a, void* b, void* c, void* d, void* wishes,
                                       int wanted, Heuristic* results, int* found) {
  return blas_call(__func__, [&] {
    Problem problem = problem_of(library, operation, a, b, c, d);
    Preference& preference = preferences[wishes];
    require(wanted > 0, "no results are asked for");
    *results = {}, *found = !problem.is_refused("heuristic");
    if (!*found) return;
    Algorithm& algorithm = results->algorithm;
    algorithm.problem = problem.fingerprint();
    algorithm.workspace = results->workspace = std::min(preference.workspace, WORKSPACE_USED);
    memcpy(algorithm.alignments, preference.alignments, sizeof algorithm.alignments);
    // The heuristic takes the bias's alignment from the pointer that is set when it runs.
    algorithm.bias_alignment =
        1 << __builtin_ctzll(reinterpret_cast<Address>(problem.operation.bias) | algorithm.alignments[3]);
  });
}

API int cublasLtMatmul(void* library, void* operation, const float* alpha, const void* a_data, void* a,
                       const void* b_data, void* b, const float* beta, const void* c_data, void* c, void* d_data,
                       void* d, const Algorithm* algorithm, void* workspace, size_t workspace_bytes,
                       void* stream_handle) {
  return blas_call(__func__, [&] {
    Problem problem = problem_of(library, operation, a, b, c, d);
    Stream& stream = stream_of(stream_handle);
    note("math", problem.operation.compute == COMPUTE_32F ? "exact" : "tf32");
    note("epilogue", problem.operation.epilogue);
    if (problem.is_refused("matmul")) throw Refusal{NOT_SUPPORTED};
    require(algorithm && algorithm->problem == problem.fingerprint(), "the algorithm was chosen for another problem");
    note("bits", 8 * size_of(problem.a.element));
    require(workspace_bytes >= algorithm->workspace, "the workspace is too small for the algorithm");
    require(is_aligned(workspace, 256), "the workspace is not aligned to 256 bytes");
    if (workspace_bytes) resolve(stream.device, workspace, workspace_bytes);
    require(!problem.has_bias() ||
                (problem.operation.bias && is_aligned(problem.operation.bias, algorithm->bias_alignment)),
            "the bias is missing, or less aligned than the algorithm needs");

    const void* data[] = {a_data, b_data, c_data, d_data};
    const Layout* layout[] = {&problem.a, &problem.b, &problem.c, &problem.d};
    for (int i = 0; i < 4; i++) {
      require(is_aligned(data[i], algorithm->alignments[i]), "a matrix is less aligned than the heuristic was told");
      resolve(stream.device, data[i], layout[i]->bytes());
      bool may_be_d = i >= 2 && data[i] == d_data && *layout[i] == problem.d;
      require(may_be_d || !overlap(data[i], layout[i]->bytes(), d_data, problem.d.bytes()), "an operand overlaps D");
    }
    stream.enqueue(Product{problem, stream.device, *alpha, *beta, a_data, b_data, c_data, d_data, workspace,
                           algorithm->workspace});
  });
}

API int cublasLtDestroy(void* handle) {
  return blas_call(__func__, [&] { break_captures(*libraries[handle]), libraries.destroy(handle); });
}

API int cublasLtMatrixLayoutDestroy(void* handle) {
  return blas_call(__func__, [&] { layouts.destroy(handle); });
}

API int cublasLtMatmulDescDestroy(void* handle) {
  return blas_call(__func__, [&] { operations.destroy(handle); });
}

API int cublasLtMatmulPreferenceDestroy(void* handle) {
  return blas_call(__func__, [&] { preferences.destroy(handle); });
}

}  // namespace standin
