// Runs a kernel's grid on the calling thread, with a fiber for each CUDA thread.
#pragma once
#include <string>

#include "devices.h"
#include "kernel.h"

namespace standin {

// Gives what went wrong, or nothing. One grid runs at a time.
std::string run_grid(const Device& device, const Kernel& kernel, uint3 grid, uint3 block, void* const* arguments,
                     bool reversed);

}  // namespace standin
