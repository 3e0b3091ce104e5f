// What the stand-in and a module of kernels know of each other. It includes nothing, so modules build quickly.
#pragma once

struct uint3 {
  unsigned x, y, z;
};
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

struct Parameter {
  unsigned size, alignment;
  bool is_pointer;
};

struct Kernel {
  const char* name;
  unsigned max_threads;
  unsigned parameter_count;
  const Parameter* parameters;
  void (*run_thread)(void* const* arguments);
};

struct ModuleTable {
  const Kernel* kernels;  // ends at one with no name
  char *shared_begin, *shared_end;
};

// Waits for the block, and counts the threads that vote. All must come from the same line.
int barrier(int line, bool vote);

// Waits for the lanes in `mask`, and gives the `bits` that lane `source` brought.
unsigned long long exchange(unsigned mask, unsigned long long bits, unsigned source);

// Waits for the lanes in `mask`, and gives those that vote.
unsigned ballot(unsigned mask, bool vote);

unsigned lane();

// PTX instructions, with the manual's operands. The whole warp must call the first two.
void mma_m16n8k16(bool is_bf16, float* c, const unsigned* a, const unsigned* b);
void ldmatrix_x4(bool trans, unsigned* r, const void* p);
void cp_async_16(void* dst, const void* src, unsigned src_size);
void cp_async_commit_group();
void cp_async_wait_group(int n);

// Where the host finds a device address that a kernel has read from memory.
void* translate(unsigned long long address);

// Fails the launch unless it holds.
void expect(bool holds, const char* otherwise);

}  // namespace standin
