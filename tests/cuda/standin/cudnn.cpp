// cuDNN's forward convolution in two dimensions. As on an sm_80, FP32 is rounded unless FMA maths is asked for.
#include <cstring>

#include "gemm.h"
#include "memory.h"
#include "streams.h"

namespace standin {
namespace {

// The numbers of cudnn_graph.h and cudnn_ops.h.
enum { DATA_FLOAT = 0, DATA_HALF = 2, DATA_BFLOAT16 = 9 };
enum { NCHW = 0, NHWC = 1 };
enum { CROSS_CORRELATION = 1 };
enum { RELU = 1, IDENTITY = 5 };
enum { DEFAULT_MATH = 0, FMA_MATH = 3 };
enum { IMPLICIT_GEMM = 0, IMPLICIT_PRECOMP_GEMM = 1, GEMM = 2, DIRECT = 3, FFT = 4, WINOGRAD = 6, NONFUSED = 7 };
enum { BAD_PARAM = 2000, UNSUPPORTED = 3000, INTERNAL_ERROR = 4000, EXECUTION_FAILED = 5000 };

// Three spread a NaN, one cannot run and one needs too much room, so a caller must look past them all.
constexpr struct {
  int algorithm, status;
  size_t workspace;
} RANKING[] = {{WINOGRAD, 0, 0},         {NONFUSED, 0, 0},      {FFT, 0, 0},
               {DIRECT, UNSUPPORTED, 0}, {GEMM, 0, 1ull << 40}, {IMPLICIT_PRECOMP_GEMM, 0, 4096},
               {IMPLICIT_GEMM, 0, 0}};

// cudnnConvolutionFwdAlgoPerf_t.
struct Performance {
  int algorithm, status;
  float time;
  size_t workspace;
  int determinism, math, reserved[3];
};
static_assert(sizeof(Performance) == 48);

struct Library {
  Device& device;
  void* stream = nullptr;
};

// Also a filter, whose `n` counts the results' channels.
struct Tensor {
  Element element;
  int format;
  int64_t n = 0, c, h, w;

  size_t bytes() const { return n * c * h * w * size_of(element); }
  int64_t at(int64_t item, int64_t channel, int64_t y, int64_t x) const {
    return format == NHWC ? ((item * h + y) * w + x) * c + channel : ((item * c + channel) * h + y) * w + x;
  }
};

struct Axis {
  int pad, stride = 0, dilation;

  int64_t results(int64_t size, int64_t taps) const {
    int64_t room = size + 2 * pad - ((taps - 1) * dilation + 1);
    return room < 0 ? 0 : room / stride + 1;
  }
  int64_t source(int64_t result, int64_t tap) const { return result * stride + tap * dilation - pad; }
};

struct Operation {
  Axis down, across;
  int groups = 1, math = DEFAULT_MATH;
};

struct Activation {
  int mode = -1;
  bool keeps_nan = false;
};

Handles<Library> libraries;
Handles<Activation> activations;
Handles<Tensor> tensors, filters;
Handles<Operation> operations;

struct Problem {
  Tensor x, w, y;
  Operation operation;
};

// What the fused call adds. The plain call has none of it.
struct Epilogue {
  const void *bias = nullptr, *residual = nullptr;
  bool relu = false;
};

struct Convolution : Problem {
  Device& device;
  const void *x_data, *w_data, *y_data, *workspace;
  size_t workspace_used;
  Epilogue epilogue;

  // Its ReLU turns NaN to zero.
  float finished(float sum, int64_t channel, int64_t at) const {
    if (epilogue.residual) sum += load(resolve(device, epilogue.residual, y.bytes()), y.element, at);
    if (epilogue.bias) sum += load(resolve(device, epilogue.bias, y.c * size_of(y.element)), y.element, channel);
    return epilogue.relu && !(sum > 0) ? 0 : sum;
  }

  // One row for each place in the result, with its elements in the filter's own order.
  std::vector<float> patches(const char* input, int64_t item, int64_t group) const {
    int64_t depth = w.c * w.h * w.w;
    std::vector<float> rows(y.h * y.w * depth);
    for (int64_t place = 0; place < y.h * y.w; place++)
      for (int64_t tap = 0; tap < w.h * w.w; tap++) {
        int64_t row = operation.down.source(place / y.w, tap / w.w);
        int64_t column = operation.across.source(place % y.w, tap % w.w);
        if (row < 0 || row >= x.h || column < 0 || column >= x.w) continue;
        for (int64_t channel = 0, down = tap / w.w, across = tap % w.w; channel < w.c; channel++)
          rows[place * depth + w.at(0, channel, down, across)] =
              load(input, x.element, x.at(item, group * w.c + channel, row, column));
      }
    return rows;
  }

  void operator()() const {
    if (workspace_used) memset(resolve(device, workspace, workspace_used), 0xff, workspace_used);
    const char *input = resolve(device, x_data, x.bytes()), *weights = resolve(device, w_data, w.bytes());
    char* result = resolve(device, y_data, y.bytes());
    int64_t depth = w.c * w.h * w.w, channels = w.n / operation.groups;
    for (int64_t item = 0; item < x.n; item++)
      for (int64_t group = 0; group < operation.groups; group++) {
        std::vector<float> rows = patches(input, item, group);
        Matrix filter = {weights + group * channels * depth * size_of(w.element), w.element, 1, depth};
        auto sums = multiply({rows.data(), Element::F32, depth, 1}, filter, y.h * y.w, channels, depth,
                             operation.math != FMA_MATH);
        for (int64_t row = 0, next = 0; row < y.h; row++)
          for (int64_t column = 0; column < y.w; column++)
            for (int64_t channel = group * channels; channel < (group + 1) * channels; channel++) {
              int64_t at = y.at(item, channel, row, column);
              store(result, y.element, at, finished(sums[next++], channel, at));
            }
      }
  }
};

int dnn_call(const char* name, const std::function<void()>& body) {
  switch (call(name, body)) {
    case SUCCESS: return 0;
    case OUT_OF_MEMORY: return INTERNAL_ERROR;
    case NOT_SUPPORTED: return UNSUPPORTED;
    case INVALID_VALUE:
    case INVALID_HANDLE: return BAD_PARAM;
    default: return EXECUTION_FAILED;
  }
}

Tensor describe(int type, int format, int n, int c, int h, int w) {
  require(type == DATA_FLOAT || type == DATA_HALF || type == DATA_BFLOAT16, "the stand-in models only floats");
  require(format == NCHW || format == NHWC, "the stand-in models only NCHW and NHWC");
  require(n > 0 && c > 0 && h > 0 && w > 0, "a size is not positive");
  require(double(n) * c * h * w <= INT32_MAX, "a tensor has 2^31 elements or more");
  return {type == DATA_FLOAT ? Element::F32 : type == DATA_HALF ? Element::F16 : Element::BF16, format, n, c, h, w};
}

Problem problem_of(void* library, void* input, void* filter, void* operation, void* result) {
  require(&libraries[library].device == &current_device(), "the handle was made in another context");
  Problem problem = {tensors[input], filters[filter], tensors[result], operations[operation]};
  auto& [x, w, y, how] = problem;
  require(x.n && w.n && y.n && how.down.stride, "a descriptor was never set");
  require(x.element == w.element && x.element == y.element, "the types differ");
  require(x.format == w.format && x.format == y.format, "the stand-in does not model mixed layouts");
  require(x.c == w.c * how.groups && y.c == w.n && w.n % how.groups == 0, "the channels do not agree");
  require(y.n == x.n && y.h == how.down.results(x.h, w.h) && y.w == how.across.results(x.w, w.w),
          "the result is not of the size that cudnnGetConvolution2dForwardOutputDim gives");
  return problem;
}

size_t workspace_of(int algorithm) {
  for (auto ranked : RANKING)
    if (ranked.algorithm == algorithm && !ranked.status) return ranked.workspace;
  throw Refusal{NOT_SUPPORTED};
}

}  // namespace

API size_t cudnnGetVersion() { return 91900; }

API int cudnnCreate(void** handle) {
  return dnn_call(__func__, [&] {
    forbid_unsafe_call_in_capture();
    if (injected("out-of-memory")) throw Refusal{OUT_OF_MEMORY};
    *handle = libraries.add({current_device()});
  });
}

API int cudnnSetStream(void* handle, void* stream) {
  return dnn_call(__func__, [&] {
    require(&stream_of(stream).device == &libraries[handle].device, "the stream is of another context");
    libraries[handle].stream = stream;
  });
}

API int cudnnCreateTensorDescriptor(void** handle) {
  return dnn_call(__func__, [&] { *handle = tensors.add({}); });
}

API int cudnnCreateFilterDescriptor(void** handle) {
  return dnn_call(__func__, [&] { *handle = filters.add({}); });
}

API int cudnnCreateConvolutionDescriptor(void** handle) {
  return dnn_call(__func__, [&] { *handle = operations.add({}); });
}

API int cudnnSetTensor4dDescriptor(void* handle, int format, int type, int n, int c, int h, int w) {
  return dnn_call(__func__, [&] { tensors[handle] = describe(type, format, n, c, h, w); });
}

API int cudnnSetFilter4dDescriptor(void* handle, int type, int format, int k, int c, int h, int w) {
  return dnn_call(__func__, [&] { filters[handle] = describe(type, format, k, c, h, w); });
}

API int cudnnSetConvolution2dDescriptor(void* handle, int pad_h, int pad_w, int stride_h, int stride_w, int dilation_h,
                                        int dilation_w, int mode, int compute) {
  return dnn_call(__func__, [&] {
    require(pad_h >= 0 && pad_w >= 0, "a pad is negative");
    require(stride_h > 0 && stride_w > 0 && dilation_h > 0 && dilation_w > 0, "a stride or dilation is not positive");
    require(mode == CROSS_CORRELATION && compute == DATA_FLOAT, "the stand-in models only cross-correlation in FP32");
    operations[handle].down = {pad_h, stride_h, dilation_h};
    operations[handle].across = {pad_w, stride_w, dilation_w};
  });
}

API int cudnnSetConvolutionGroupCount(void* handle, int groups) {
  return dnn_call(__func__, [&] {
    require(groups > 0, "the count is not positive");
    operations[handle].groups = groups;
  });
}

API int cudnnSetConvolutionMathType(void* handle, int math) {
  return dnn_call(__func__, [&] {
    require(unsigned(math) <= FMA_MATH, "unknown type");
    operations[handle].math = math;
  });
}

API int cudnnGetConvolutionForwardAlgorithm_v7(void* library, void* x, void* w, void* operation, void* y, int wanted,
                                               int* found, Performance* results) {
  return dnn_call(__func__, [&] {
    int math = problem_of(library, x, w, operation, y).operation.math;
    require(wanted > 0, "no results are asked for");
    *found = 0;
    for (auto [algorithm, status, workspace] : RANKING)
      if (*found < wanted) results[(*found)++] = {algorithm, status, -1, workspace, 1, math, {}};
  });
}

API int cudnnGetConvolutionForwardWorkspaceSize(void* library, void* x, void* w, void* operation, void* y,
                                                int algorithm, size_t* bytes) {
  return dnn_call(__func__, [&] { problem_of(library, x, w, operation, y), *bytes = workspace_of(algorithm); });
}

// Both forward calls.
static int convolve(const char* name, void* library, const float* alpha, void* x, const void* x_data, void* w,
                    const void* w_data, void* operation, int algorithm, void* workspace, size_t workspace_bytes,
                    const float* beta, void* y, void* y_data,
                    const std::function<Epilogue(const Problem&)>& read_epilogue) {
  return dnn_call(name, [&] {
    Problem problem = problem_of(library, x, w, operation, y);
    Stream& stream = stream_of(libraries[library].stream);
    int math = problem.operation.math;
    note("math", math == FMA_MATH || problem.x.element != Element::F32 ? "exact" : "tf32");
    if (injected("cudnn-refuses")) throw Refusal{NOT_SUPPORTED};
    require(algorithm < FFT, "the algorithm spreads a NaN to windows that do not hold it");
    note("bits", 8 * size_of(problem.x.element));
    require(*alpha == 1 && *beta == 0, "the stand-in models no scaling");
    require(workspace_bytes >= workspace_of(algorithm), "the workspace is too small for the algorithm");
    if (workspace_bytes) resolve(stream.device, workspace, workspace_bytes);
    for (const void* data : {x_data, w_data, static_cast<const void*>(y_data)})
      require(is_aligned(data, 16), "a tensor is not aligned to 16 bytes");
    require(!overlap(x_data, problem.x.bytes(), y_data, problem.y.bytes()), "the input overlaps the result");
    if (injected("cudnn-fails")) throw Refusal{ILLEGAL_STATE};
    if (stream.capture && injected("cudnn-refuses-captures")) throw Refusal{NOT_SUPPORTED};
    Epilogue epilogue = read_epilogue(problem);
    stream.enqueue(
        Convolution{problem, stream.device, x_data, w_data, y_data, workspace, workspace_of(algorithm), epilogue});
  });
}

API int cudnnConvolutionForward(void* library, const float* alpha, void* x, const void* x_data, void* w,
                                const void* w_data, void* operation, int algorithm, void* workspace,
                                size_t workspace_bytes, const float* beta, void* y, void* y_data) {
  return convolve(__func__, library, alpha, x, x_data, w, w_data, operation, algorithm, workspace, workspace_bytes,
                  beta, y, y_data, [](const Problem&) { return Epilogue{}; });
}

API int cudnnConvolutionBiasActivationForward(void* library, const float* alpha, void* x, const void* x_data, void* w,
                                              const void* w_data, void* operation, int algorithm, void* workspace,
                                              size_t workspace_bytes, const float* z_scale, void* z, const void* z_data,
                                              void* bias, const void* bias_data, void* activation, void* y,
                                              void* y_data) {
  auto read = [&](const Problem& problem) {
    auto [mode, keeps_nan] = activations[activation];
    const Tensor &b = tensors[bias], &result = problem.y;
    note("relu", mode == RELU), note("residual", *z_scale != 0);
    if (injected("cudnn-refuses-fusion")) throw Refusal{NOT_SUPPORTED};
    require(mode == RELU || mode == IDENTITY, "the activation is neither ReLU nor the identity");
    require(mode == RELU || algorithm == IMPLICIT_PRECOMP_GEMM, "this algorithm needs an activation");
    require(!keeps_nan, "the activation must be CUDNN_NOT_PROPAGATE_NAN");
    require(b.n == 1 && b.c == result.c && b.h == 1 && b.w == 1, "the bias is not one number for each filter");
    require(b.element == result.element && z == y, "the bias or z is not described as the result is");
    require(*z_scale == 0 || *z_scale == 1, "the stand-in models no scaling");
    require(z_data && is_aligned(z_data, 16) && is_aligned(bias_data, 16), "z or the bias is null or misaligned");
    require(z_data != x_data, "z is the input");
    require(z_data == y_data || !overlap(z_data, result.bytes(), y_data, result.bytes()), "z overlaps the result");
    return Epilogue{bias_data, *z_scale == 0 ? nullptr : z_data, mode == RELU};
  };
  const float beta = 0;
  return convolve(__func__, library, alpha, x, x_data, w, w_data, operation, algorithm, workspace, workspace_bytes,
                  &beta, y, y_data, read);
}

API int cudnnCreateActivationDescriptor(void** handle) {
  return dnn_call(__func__, [&] { *handle = activations.add({}); });
}

API int cudnnSetActivationDescriptor(void* handle, int mode, int keeps_nan, double) {
  return dnn_call(__func__, [&] { activations[handle] = {mode, keeps_nan != 0}; });
}

API int cudnnDestroyActivationDescriptor(void* handle) {
  return dnn_call(__func__, [&] { activations.destroy(handle); });
}

API int cudnnDestroy(void* handle) {
  return dnn_call(__func__, [&] { break_captures(libraries[handle].device), libraries.destroy(handle); });
}

API int cudnnDestroyTensorDescriptor(void* handle) {
  return dnn_call(__func__, [&] { tensors.destroy(handle); });
}

API int cudnnDestroyFilterDescriptor(void* handle) {
  return dnn_call(__func__, [&] { filters.destroy(handle); });
}

API int cudnnDestroyConvolutionDescriptor(void* handle) {
  return dnn_call(__func__, [&] { operations.destroy(handle); });
}

}  // namespace standin
