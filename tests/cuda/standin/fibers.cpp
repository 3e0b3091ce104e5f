// A warp runs as far as it can before the next one starts, and a lane as far as it can before the next lane.
// So a missing barrier shows in one of the two thread orders.
#include "fibers.h"

#include <sys/mman.h>

#include <csetjmp>
#include <csignal>
#include <cstdint>
#include <mutex>

#include "memory.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" __attribute__((visibility("hidden"))) void standin_switch(void** save, void* resume);
#if defined(__x86_64__)
constexpr int SAVED_WORDS = 8, RETURN_WORD = 6;
asm(R"(.text
standin_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");
#else
#error "the stand-in switches fibers on x86-64 only"
#endif

namespace standin {
namespace {

constexpr unsigned MAX_THREADS = 1024, WARP = 32;
// Not a multiple of the page size, so that the stacks' tops do not compete for one cache set.
constexpr size_t STACK_BYTES = 64 * 1024 + 320;
constexpr uint64_t UNDEFINED = ~0ull;

struct Thread {
  void* stack;  // null until it first waits
  uint3 index;
  unsigned mask, source, votes;
  uint64_t brought, received;
};

// Sets of lanes. A live lane that is not ready, meeting or arrived is at the block's barrier.
struct Warp {
  unsigned live, ready, meeting;
  // Those that have come to an instruction of the whole warp, and what they brought.
  unsigned arrived = 0;
  void (*work)(void* const*) = nullptr;
  void* operands[WARP] = {};
};

struct Block {
  const Device* device;
  const Kernel* kernel;
  void* const* arguments;
  bool reversed;
  unsigned warp_count, warps_passed, current;
  int barrier_line, barrier_votes, last_votes;
  unsigned stacks_used;
  Warp warps[MAX_THREADS / WARP];
  Thread threads[MAX_THREADS];
  void* launcher;
} block;

// Every thread of a launch asks for the same few addresses.
struct Translation {
  Address address;
  void* host;
} translations[256];

char* stacks;
sigjmp_buf escape;
const char* failure;
__attribute__((tls_model("initial-exec"))) thread_local bool in_kernel;
struct sigaction earlier_handlers[NSIG];

[[noreturn]] void fail(const char* why) {
  failure = why;
  siglongjmp(escape, 1);
}

void on_signal(int signal, siginfo_t*, void*) {
  if (!in_kernel) {
    sigaction(signal, &earlier_handlers[signal], nullptr);  // the fault recurs, and goes to its owner
    return;
  }
  fail(signal == SIGFPE   ? "divided an integer by zero"
       : signal == SIGILL ? "made a misaligned access, or indexed past an array"
                          : "touched memory outside every allocation");
}

void prepare() {
  stacks = static_cast<char*>(mmap(nullptr, (MAX_THREADS + 1) * STACK_BYTES, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigaction(signal, &action, &earlier_handlers[signal]);
}

// Lets the lanes of `mask` go on, if all that have not exited are there.
void end_meeting(unsigned warp_index, unsigned mask) {
  Warp& warp = block.warps[warp_index];
  unsigned present = mask & warp.live, votes = 0;
  if ((warp.meeting & present) != present) return;
  Thread* lanes = block.threads + warp_index * WARP;
  for (unsigned rest = present; rest; rest &= rest - 1) {
    Thread& lane = lanes[__builtin_ctz(rest)];
    if (lane.mask != mask) return;
    lane.received = present >> lane.source & 1 ? lanes[lane.source].brought : UNDEFINED;
    if (lane.brought) votes |= rest & -rest;
  }
  for (unsigned rest = present; rest; rest &= rest - 1) lanes[__builtin_ctz(rest)].votes = votes;
  warp.meeting &= ~present;
  warp.ready |= present;
}

// Makes the next thread current. False when the block has ended.
bool choose_thread() {
  for (;;) {
    for (; block.warps_passed < block.warp_count; block.warps_passed++) {
      unsigned index = block.reversed ? block.warp_count - 1 - block.warps_passed : block.warps_passed;
      Warp& warp = block.warps[index];
      for (unsigned rest = warp.meeting; rest && !warp.ready; rest &= rest - 1)
        end_meeting(index, block.threads[index * WARP + __builtin_ctz(rest)].mask);
      if (warp.ready) {
        unsigned lane = block.reversed ? 31 - __builtin_clz(warp.ready) : __builtin_ctz(warp.ready);
        warp.ready &= ~(1u << lane);
        block.current = index * WARP + lane;
        threadIdx = block.threads[block.current].index;
        return true;
      }
      if (warp.meeting | warp.arrived) fail("waited for lanes of its warp that never came");
    }
    if (!block.barrier_line) return false;
    for (unsigned index = 0; index < block.warp_count; index++) block.warps[index].ready = block.warps[index].live;
    block.last_votes = block.barrier_votes;
    block.warps_passed = block.barrier_line = block.barrier_votes = 0;
  }
}

// One fiber serves thread after thread for as long as none of them waits.
[[noreturn]] void fiber_main() {
  void* finished;
  for (;;) {
    block.kernel->run_thread(block.arguments);
    if (abandon_copies(block.current)) fail("ended before it had waited for its copies");
    block.warps[block.current / WARP].live &= ~(1u << lane());
    if (!choose_thread()) standin_switch(&finished, block.launcher);
    if (void* stack = block.threads[block.current].stack) standin_switch(&finished, stack);
  }
}

void* new_fiber() {
  void** frame = reinterpret_cast<void**>(stacks + ++block.stacks_used * STACK_BYTES) - SAVED_WORDS;
  frame[RETURN_WORD] = reinterpret_cast<void*>(fiber_main);
  return frame;
}

void yield() {
  Thread& self = block.threads[block.current];
  choose_thread();
  Thread& next = block.threads[block.current];
  if (&next != &self) standin_switch(&self.stack, next.stack ? next.stack : new_fiber());
}

const Thread& meet(unsigned mask, uint64_t bits, unsigned source) {
  if (!(mask >> lane() & 1)) fail("left its own lane out of a warp's mask");
  Thread& self = block.threads[block.current];
  self.mask = mask, self.brought = bits, self.source = source % WARP;
  block.warps[block.current / WARP].meeting |= 1u << lane();
  yield();
  return self;
}

uint3 unflatten(uint64_t flat, uint3 size) {
  return {unsigned(flat % size.x), unsigned(flat / size.x % size.y), unsigned(flat / size.x / size.y)};
}

void run_blocks() {
  unsigned threads = blockDim.x * blockDim.y * blockDim.z;
  uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
  block.warp_count = (threads + WARP - 1) / WARP;
  for (unsigned thread = 0; thread < threads; thread++) block.threads[thread].index = unflatten(thread, blockDim);
  for (uint64_t turn = 0; turn < blocks; turn++) {
    blockIdx = unflatten(block.reversed ? blocks - 1 - turn : turn, gridDim);
    for (unsigned thread = 0; thread < threads; thread++) block.threads[thread].stack = nullptr;
    for (unsigned index = 0; index < block.warp_count; index++) {
      unsigned rest = threads - index * WARP, lanes = rest >= WARP ? ~0u : (1u << rest) - 1;
      block.warps[index] = {lanes, lanes, 0};
    }
    block.warps_passed = block.stacks_used = block.barrier_line = block.barrier_votes = 0;
    choose_thread();
    standin_switch(&block.launcher, new_fiber());
  }
}

}  // namespace

unsigned lane() { return block.current % WARP; }

unsigned thread_in_block() { return block.current; }

void as_warp(void (*work)(void* const* lanes), void* operands) {
  Warp& warp = block.warps[block.current / WARP];
  expect(!warp.arrived || warp.work == work, "came to another instruction than its warp");
  warp.work = work, warp.operands[lane()] = operands;
  if ((warp.arrived |= 1u << lane()) == ~0u) {
    work(warp.operands);
    warp.arrived = 0, warp.ready = ~0u;
  }
  yield();
}

void* translate(unsigned long long address) {
  Translation& known = translations[address * 0x9e3779b97f4a7c15 >> 56];
  if (!address || known.address == address) return address ? known.host : nullptr;
  void* host = find_on(*block.device, address);
  expect(host, "was given an address that is in no live allocation of its device");
  return (known = {address, host}).host;
}

void expect(bool holds, const char* otherwise) {
  if (!holds) fail(otherwise);
}

unsigned long long exchange(unsigned mask, unsigned long long bits, unsigned source) {
  return meet(mask, bits, source).received;
}

unsigned ballot(unsigned mask, bool vote) { return meet(mask, vote, 0).votes; }

int barrier(int line, bool vote) {
  if (block.barrier_line && block.barrier_line != line) fail("waited at another __syncthreads than its block");
  block.barrier_line = line;
  block.barrier_votes += vote;
  yield();
  return block.last_votes;
}

std::string run_grid(const Device& device, const Kernel& kernel, uint3 grid, uint3 threads, void* const* arguments,
                     bool reversed) {
  static std::once_flag prepared;
  std::call_once(prepared, prepare);
  for (Translation& known : translations) known = {};
  block.device = &device, block.kernel = &kernel, block.arguments = arguments, block.reversed = reversed;
  gridDim = grid, blockDim = threads;
  failure = nullptr;
  in_kernel = true;
  if (!sigsetjmp(escape, 1)) run_blocks();
  in_kernel = false;
  if (!failure) return "";
  for (unsigned thread = 0; thread < MAX_THREADS; thread++) abandon_copies(thread);
  return std::string(kernel.name) + ": thread " + std::to_string(block.current) + " of block " +
         std::to_string(blockIdx.x) + "," + std::to_string(blockIdx.y) + "," + std::to_string(blockIdx.z) + " " +
         failure;
}

}  // namespace standin
