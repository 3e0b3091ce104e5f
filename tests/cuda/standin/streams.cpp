#include "streams.h"

#include <fstream>
#include <memory>
#include <utility>

#include "counting.h"

namespace standin {
namespace {

constexpr unsigned NON_BLOCKING = 1, DISABLE_TIMING = 2;

struct Event {
  Device& device;
  // Of its last record.
  void* stream = nullptr;
  std::shared_ptr<bool> has_passed = std::make_shared<bool>(true);
};

Handles<Stream> streams;
Handles<Event> events;

// Runs as much as is ready, and says whether that was all. It stops early once `is_enough` is set.
bool advance(Stream& stream, const bool& is_enough = false) {
  Device& device = stream.device;
  if (!stream.waiting.empty() && injected("fatal-" + std::to_string(device.ordinal))) device.fatal = ECC_UNCORRECTABLE;
  std::vector<Work> all = std::exchange(stream.waiting, {});
  auto next = all.begin();
  try {
    for (; next != all.end() && !device.fatal && !is_enough; next++) (*next)();
    if (!device.fatal) stream.waiting.assign(next, all.end());
  } catch (const Refusal& refusal) {
    if (refusal.status == NOT_READY) return stream.waiting.assign(next, all.end()), false;
    report_violation(refusal.broken_rule);
    device.fatal = ILLEGAL_ADDRESS;
  }
  device.check_alive();
  return true;
}

void finish(Stream& stream) { require(advance(stream), "it waits for other ranks, which may never come"); }

// The file `wrong-N` spoils the results of each call on device N whose line in the log starts with the file's text.
bool must_be_wrong(const Device& device) {
  std::string fault = "wrong-" + std::to_string(device.ordinal), start;
  if (!injected(fault)) return false;
  std::getline(std::ifstream(setting("STANDIN_FAULTS", "") + "/" + fault), start);
  return current_line().starts_with(start);
}

}  // namespace

void Stream::enqueue(Work work) {
  if (must_be_wrong(device)) work = made_wrong(device, std::move(work));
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

void break_captures(const Device& device) {
  for (auto& [handle, stream] : streams.live)
    if (stream.capture && &stream.device == &device) stream.capture->invalidated = true;
}

API Status cuEventCreate(void** handle, unsigned flags) {
  return call(__func__, [&] {
    require(flags == DISABLE_TIMING, "the stand-in models only events with no timing");
    *handle = events.add({current_device()});
  });
}

API Status cuEventDestroy_v2(void* handle) {
  return call(__func__, [&] { events.destroy(handle); });
}

API Status cuEventRecord(void* handle, void* stream_handle) {
  return call(__func__, [&] {
    Stream& stream = stream_of(stream_handle);
    Event& event = events[handle];
    require(&event.device == &stream.device, "the event is of another context", INVALID_HANDLE);
    stream.forbid_in_capture("the stand-in models no events in a capture");
    event.stream = stream_handle, event.has_passed = std::make_shared<bool>(false);
    stream.enqueue([has_passed = event.has_passed] { *has_passed = true; });
  });
}

// It runs nothing that follows the event.
API Status cuEventSynchronize(void* handle) {
  return call(__func__, [&] {
    Event& event = events[handle];
    forbid_unsafe_call_in_capture();
    event.device.check_alive();
    if (*event.has_passed) return;
    require(advance(streams[event.stream], *event.has_passed), "it waits for other ranks, which may never come");
  });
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
