// While the file `count-only` is in STANDIN_FAULTS, nothing is computed: device memory is never touched, and reads as
// zeros. Programs go to the real NVRTC, which STANDIN_NVRTC names. So a model of any size costs only its calls.
#pragma once
#include <span>

#include "kernel.h"
#include "streams.h"

namespace standin {

bool only_counts();

// What a stream does for the current call. When it only counts, a kernel, product or copy just logs `ran` and the
// call's line, each time that its turn comes. So the log shows what a graph holds.
Work counted(Work work);

std::string compile_with_real_nvrtc(const std::string& source, std::span<const char* const> options);

// The kernels of a cubin that the real NVRTC made, which can be launched but not run. Null for any other image.
const ModuleTable* kernels_of_real_cubin(const char* image);

}  // namespace standin
