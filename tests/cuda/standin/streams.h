// Work runs as late as it may: only when the host waits for it. So a missing wait gives a wrong answer every time.
#pragma once
#include <atomic>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "devices.h"

namespace standin {

// One that waits for other ranks throws NOT_READY, and is tried again.
using Work = std::function<void()>;

// A communicator's, which each graph that has its calls shares.
using AbortFlag = std::shared_ptr<std::atomic<bool>>;

// A capture in thread-local mode.
struct Capture {
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  std::vector<Work> work = {};
  AbortFlag aborted = {};
};

// A non-blocking stream.
struct Stream {
  Device& device;
  std::vector<Work> waiting = {};
  std::optional<Capture> capture = {};

  void enqueue(Work work);
  // Breaks the capture in progress, if there is one.
  void forbid_in_capture(const char* rule);
};

// Follows the work by negating the floats that it changed, of 16 or 32 bits, in the device's smaller allocations.
Work made_wrong(const Device& device, Work work);

// The stream must belong to the current context.
Stream& stream_of(void* handle);

// For calls such as cuMemAlloc, which a thread may not make while it captures.
void forbid_unsafe_call_in_capture();

// For calls that wait for the whole device, such as cudnnDestroy. They break every thread's capture there.
void break_captures(const Device& device);

}  // namespace standin
