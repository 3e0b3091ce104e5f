// Runs a kernel's grid on the calling thread, with a fiber for each CUDA thread.
#pragma once
#include <string>

#include "devices.h"
#include "kernel.h"

namespace standin {

// Gives what went wrong, or nothing. One grid runs at a time.
std::string run_grid(const Device& device, const Kernel& kernel, uint3 grid, uint3 block, void* const* arguments,
                     bool reversed);

// Waits for all 32 lanes, and calls `work` once, with the `operands` of each.
void as_warp(void (*work)(void* const* lanes), void* operands);

unsigned thread_in_block();

// Forgets a thread's asynchronous copies, and says whether it had any. It is in ptx.cpp.
bool abandon_copies(unsigned thread);

}  // namespace standin
