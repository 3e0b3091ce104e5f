// Capture and replay. A graph keeps nothing alive: its addresses and kernels are looked up again at each replay.
#include "streams.h"

namespace standin {
namespace {

constexpr int THREAD_LOCAL_MODE = 1;

struct Graph {
  Device& device;
  std::vector<Work> work;
  AbortFlag aborted;
};

Handles<Graph> graphs, executables;

}  // namespace

API Status cuStreamBeginCapture_v2(void* handle, int mode) {
  return call(__func__, [&] {
    require(mode == THREAD_LOCAL_MODE, "the stand-in models only thread-local capture");
    Stream& stream = stream_of(handle);
    require(!stream.capture, "the stream is already being captured", ILLEGAL_STATE);
    stream.capture = Capture{};
  });
}

API Status cuStreamEndCapture(void* handle, void** graph) {
  return call(__func__, [&] {
    *graph = nullptr;
    Stream& stream = stream_of(handle);
    require(stream.capture.has_value(), "the stream is not being captured", ILLEGAL_STATE);
    require(stream.capture->thread == std::this_thread::get_id(), "another thread began the capture",
            CAPTURE_WRONG_THREAD);
    Capture capture = std::move(*stream.capture);
    stream.capture.reset();
    if (capture.invalidated || injected("capture")) throw Refusal{CAPTURE_INVALIDATED};
    *graph = graphs.add(Graph{stream.device, std::move(capture.work), capture.aborted});
  });
}

API Status cuGraphInstantiateWithFlags(void** handle, void* graph, unsigned long long flags) {
  return call(__func__, [&] {
    require(&current_device() == &graphs[graph].device, "the graph is of another context");
    require(flags == 0, "the stand-in models no flags");
    if (injected("out-of-memory")) throw Refusal{OUT_OF_MEMORY};
    *handle = executables.add(graphs[graph]);
  });
}

API Status cuGraphLaunch(void* handle, void* stream_handle) {
  AbortFlag aborted;
  Status status = call(__func__, [&] {
    Stream& stream = stream_of(stream_handle);
    Graph& graph = executables[handle];
    require(&graph.device == &stream.device, "the graph is of another context");
    stream.forbid_in_capture("the stream is being captured");
    for (const Work& work : graph.work) stream.enqueue(work);
    note("nodes", graph.work.size());
    aborted = graph.aborted;
  });
  // NVIDIA says that launching a graph may wait for the NCCL kernels in it.
  while (aborted && !*aborted && injected("launch-blocks")) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return status;
}

API Status cuGraphDestroy(void* handle) {
  return call(__func__, [&] { graphs.destroy(handle); });
}

API Status cuGraphExecDestroy(void* handle) {
  return call(__func__, [&] { executables.destroy(handle); });
}

}  // namespace standin
