#include "streams.h"

#include <utility>

#include "counting.h"

namespace standin {
namespace {

constexpr unsigned NON_BLOCKING = 1;

Handles<Stream> streams;

// Runs as much as is ready, and says whether that was all.
bool advance(Stream& stream) {
  Device& device = stream.device;
  if (!stream.waiting.empty() && injected("fatal-" + std::to_string(device.ordinal))) device.fatal = ECC_UNCORRECTABLE;
  std::vector<Work> all = std::exchange(stream.waiting, {});
  auto next = all.begin();
  try {
    for (; next != all.end() && !device.fatal; next++) (*next)();
  } catch (const Refusal& refusal) {
    if (refusal.status == NOT_READY) return stream.waiting.assign(next, all.end()), false;
    report_violation(refusal.broken_rule);
    device.fatal = ILLEGAL_ADDRESS;
  }
  device.check_alive();
  return true;
}

void finish(Stream& stream) { require(advance(stream), "it waits for other ranks, which may never come"); }

}  // namespace

void Stream::enqueue(Work work) {
  if (capture && capture->invalidated) throw Refusal{CAPTURE_INVALIDATED};
  (capture ? capture->work : waiting).push_back(counted(std::move(work)));
}

void Stream::forbid_in_capture(const char* rule) {
  if (capture) capture->invalidated = true;
  require(!capture, rule, CAPTURE_UNSUPPORTED);
}

Stream& stream_of(void* handle) {
  Device& device = current_device();
  require(handle, "the stand-in does not model the default stream");
  require(&streams[handle].device == &device, "the stream is not of the current context", INVALID_HANDLE);
  return streams[handle];
}

void forbid_unsafe_call_in_capture() {
  for (auto& [handle, stream] : streams.live)
    if (stream.capture && stream.capture->thread == std::this_thread::get_id())
      stream.forbid_in_capture("a thread may not make this call while it captures");
}

API Status cuStreamCreate(void** handle, unsigned flags) {
  return call(__func__, [&] {
    require(flags == NON_BLOCKING, "the stand-in models only non-blocking streams");
    *handle = streams.add({current_device()});
  });
}

API Status cuStreamDestroy_v2(void* handle) {
  return call(__func__, [&] {
    streams[handle].forbid_in_capture("the stream is being captured");
    finish(streams[handle]);
    streams.destroy(handle);
  });
}

API Status cuStreamQuery(void* handle) {
  return call(__func__, [&] {
    stream_of(handle).forbid_in_capture("the stream is being captured");
    if (!advance(stream_of(handle))) throw Refusal{NOT_READY};
  });
}

API Status cuStreamSynchronize(void* handle) {
  return call(__func__, [&] {
    Stream& stream = stream_of(handle);
    stream.forbid_in_capture("the stream is being captured");
    forbid_unsafe_call_in_capture();
    finish(stream);
  });
}

}  // namespace standin
