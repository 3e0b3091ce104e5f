// NCCL, with non-blocking communicators only. Ranks may be threads or processes: they pass files through a folder that
// the id names.
#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>
#include <utility>

#include "memory.h"
#include "streams.h"

namespace standin {
namespace {

enum Result { DONE = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6, IN_PROGRESS = 7 };

struct UniqueId {
  char folder[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking, cga_cluster_size;
};

struct Message {
  int peer;
  const void* address;
  size_t bytes;
};

// One call. Its label must be the same on both sides of each message.
struct Operation {
  std::string label;
  std::vector<Message> sends, receives;
  // For a reduction, which combines each message with those before it.
  std::function<void(char* total, const char* more, size_t bytes)> reduce = {};
};

struct Communicator {
  Device* device;
  std::string folder;
  int rank, ranks;
  std::vector<int> sent = std::vector<int>(ranks), received = sent;
  bool joined = false;
  AbortFlag aborted = std::make_shared<std::atomic<bool>>(false);
  // How many of its groups have been captured.
  int captured = 0;
  // The launch that the last call left for the background.
  Work pending = {};

  std::string file(int from, int to, int number) const {
    return folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
  }
};

using Shared = std::shared_ptr<Communicator>;

Handles<Shared> communicators;
// By device, the communicator whose kernel has not ended.
auto& running = *new std::map<Device*, Communicator*>;

thread_local struct {
  int depth = 0;
  Shared communicator;
  Stream* stream = nullptr;
  std::vector<Operation> operations;
} group;

Result nccl_call(const char* name, const std::function<void()>& body, Result success = DONE) {
  return call(name, body) == SUCCESS ? success : INVALID_USAGE;
}

void post(const std::string& path, const std::string& bytes) {
  std::error_code peer_has_gone;
  std::ofstream(path + ".part", std::ios::binary) << bytes;
  std::filesystem::rename(path + ".part", path, peer_has_gone);
}

template <class T> void combine(int op, char* total, const char* more, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(T)) {
    T a, b;
    memcpy(&a, total + at, sizeof a), memcpy(&b, more + at, sizeof b);
    a = op == 0 ? T(a + b) : op == 1 ? T(a * b) : op == 2 ? std::max(a, b) : std::min(a, b);
    memcpy(total + at, &a, sizeof a);
  }
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

struct Type {
  size_t size;
  void (*combine)(int, char*, const char*, size_t);
};

template <class... T> Type nth_type(int code) {
  require(size_t(code) < sizeof...(T), "the stand-in does not model this data type");
  return std::vector<Type>{{sizeof(T), combine<T>}...}[code];
}

Type type_of(int code) {
  return nth_type<int8_t, uint8_t, int32_t, uint32_t, int64_t, uint64_t, _Float16, float, double, BFloat16>(code);
}

// The work of one group. It sends once, and is tried again until all its messages have come.
void run(Communicator& own, const std::vector<Operation>& operations, bool& has_begun, bool& has_sent) {
  if (*own.aborted) return;
  if (!std::exchange(has_begun, true))
    require(running.emplace(own.device, &own).second, "two NCCL kernels at once on a device can deadlock");
  if (injected("nccl-hang") || injected("nccl-error")) throw Refusal{NOT_READY};
  for (auto& operation : operations)
    for (auto [peer, address, bytes] : has_sent ? std::vector<Message>() : operation.sends)
      post(own.file(own.rank, peer, own.sent[peer]++),
           operation.label + std::string(resolve(*own.device, address, bytes), bytes));
  has_sent = true;
  auto next = own.received;
  for (auto& operation : operations)
    for (auto& message : operation.receives)
      if (!std::filesystem::exists(own.file(message.peer, own.rank, next[message.peer]++))) throw Refusal{NOT_READY};
  for (auto& [label, _, receives, reduce] : operations)
    for (auto [peer, address, bytes] : receives) {
      std::string path = own.file(peer, own.rank, own.received[peer]++);
      std::string message = (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
      std::filesystem::remove(path);
      require(message.starts_with(label) && message.size() == label.size() + bytes, "the ranks' NCCL calls differ");
      char *to = resolve(*own.device, address, bytes), *from = message.data() + label.size();
      if (reduce && peer > 0) reduce(to, from, bytes);
      else memcpy(to, from, bytes);
      if (injected("nccl-wrong-sum")) to[0] ^= 1;
    }
  running.erase(own.device);
}

// Adds a call to the group. `describe` is given the rank, each peer and the bytes of `count` elements.
template <class Describe>
Result add(const char* name, size_t count, int code, int op, void* handle, void* stream, Describe describe) {
  return nccl_call(name, [&] {
    Shared own = communicators[handle];
    note("count", count);
    require(own->joined && !own->pending, "the communicator's last call is still in progress");
    require(group.depth > 0, "the stand-in models only calls within a group");
    require(!group.communicator || group.communicator == own, "the stand-in models one communicator a group");
    group.communicator = own, group.stream = &stream_of(stream);
    require(&group.stream->device == own->device, "the stream is not on the communicator's device");
    require(op < 4, "the stand-in does not model this reduction");
    // All ranks must capture a call or none, and replay the graphs of the same capture.
    std::string capture = group.stream->capture ? std::to_string(own->captured) : "-";
    note("captured", group.stream->capture.has_value());
    Operation operation{capture + " " + std::to_string(code) + " " + std::to_string(op) + ":", {}, {}};
    if (op >= 0) operation.reduce = std::bind_front(type_of(code).combine, op);
    for (int peer = 0; peer < own->ranks; peer++) describe(operation, own->rank, peer, count * type_of(code).size);
    for (auto& messages : {operation.sends, operation.receives})
      for (auto& message : messages) resolve(*own->device, message.address, message.bytes);
    group.operations.push_back(operation);
  });
}

}  // namespace

API Result ncclGetVersion(int* version) { return *version = 22800, DONE; }

API const char* ncclGetErrorString(Result) { return "from the stand-in"; }

API Result ncclGetUniqueId(UniqueId* id) {
  return nccl_call(__func__, [&] {
    snprintf(id->folder, sizeof id->folder, "%s/nccl-XXXXXX", setting("STANDIN_FAULTS", "/tmp").c_str());
    require(mkdtemp(id->folder), "the stand-in cannot make a folder for the id");
  });
}

API Result ncclCommInitRankConfig(void** handle, int ranks, UniqueId id, int rank, Config* config) {
  auto body = [&] {
    require(config && config->size == sizeof *config && config->magic == 0xcafebeef && config->version >= 21400 &&
                config->cga_cluster_size == INT_MIN,
            "the configuration is not initialised");
    require(config->blocking == 0, "a blocking communicator cannot be aborted while it connects");
    require(rank >= 0 && rank < ranks, "the rank is out of range");
    Communicator own{&current_device(), id.folder, rank, ranks};
    note("rank", rank);
    require(!std::filesystem::exists(own.file(rank, rank, -1)), "this rank has joined this id before");
    if (!injected("nccl-init")) post(own.file(rank, rank, -1), "");
    *handle = communicators.add(std::make_shared<Communicator>(own));
  };
  return nccl_call(__func__, body, IN_PROGRESS);
}

API Result ncclCommGetAsyncError(void* handle, Result* state) {
  return nccl_call(__func__, [&] {
    Communicator& own = *communicators[handle];
    *state = own.joined && !own.pending ? DONE : IN_PROGRESS;
    if (own.pending) std::exchange(own.pending, {})();
    if (injected(own.joined ? "nccl-error" : "nccl-init")) *state = own.joined ? REMOTE_ERROR : SYSTEM_ERROR;
    int present = 0;
    for (int rank = 0; rank < own.ranks; rank++) present += std::filesystem::exists(own.file(rank, rank, -1));
    own.joined |= present == own.ranks;
  });
}

// It ends the kernels at once, and returns only when every graph that has its calls is destroyed.
API Result ncclCommAbort(void* handle) {
  Shared held;
  Result result = nccl_call(__func__, [&] {
    Communicator& own = *communicators[handle];
    *own.aborted = true, own.pending = {}, held = communicators[handle];
    if (running.contains(own.device) && running[own.device] == &own) running.erase(own.device);
    communicators.destroy(handle);
  });
  auto has_graphs = [&] { return held && held->aborted.use_count() > 1; };
  for (int tries = 0; tries < 2000 && has_graphs(); tries++) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  call("ncclCommAborted", [&] { require(!has_graphs(), "an abort waits for ever for the communicator's graphs"); });
  return result;
}

API Result ncclGroupStart() { return group.depth++, DONE; }

API Result ncclGroupEnd() {
  auto body = [&] {
    require(group.depth == 1 && group.communicator, "the stand-in models only single groups that have calls");
    auto [_, own, stream, operations] = std::exchange(group, {});
    Work work = [own = own, operations = operations, has_begun = false, has_sent = false]() mutable {
      run(*own, operations, has_begun, has_sent);
    };
    bool is_captured = stream->capture.has_value();
    if (is_captured) own->captured++, stream->capture->aborted = own->aborted;
    own->pending = [stream = stream, work, is_captured] {
      require(stream->capture.has_value() == is_captured, "a capture began or ended before NCCL had launched");
      stream->enqueue(work);
    };
  };
  return nccl_call(__func__, body, IN_PROGRESS);
}

API Result ncclAllReduce(const char* from, char* to, size_t count, int type, int op, void* comm, void* stream) {
  return add(__func__, count, type, op, comm, stream, [&](Operation& it, int, int peer, size_t bytes) {
    it.sends.push_back({peer, from, bytes}), it.receives.push_back({peer, to, bytes});
  });
}

API Result ncclReduceScatter(const char* from, char* to, size_t count, int type, int op, void* comm, void* stream) {
  return add(__func__, count, type, op, comm, stream, [&](Operation& it, int, int peer, size_t bytes) {
    it.sends.push_back({peer, from + peer * bytes, bytes}), it.receives.push_back({peer, to, bytes});
  });
}

API Result ncclAllGather(const char* from, char* to, size_t count, int type, void* comm, void* stream) {
  return add(__func__, count, type, -1, comm, stream, [&](Operation& it, int, int peer, size_t bytes) {
    it.sends.push_back({peer, from, bytes}), it.receives.push_back({peer, to + peer * bytes, bytes});
  });
}

API Result ncclBroadcast(const char* from, char* to, size_t count, int type, int root, void* comm, void* stream) {
  return add(__func__, count, type, -1, comm, stream, [&](Operation& it, int rank, int peer, size_t bytes) {
    if (rank == root) it.sends.push_back({peer, from, bytes});
    if (peer == root) it.receives.push_back({peer, to, bytes});
  });
}

API Result ncclSend(const char* from, size_t count, int type, int receiver, void* comm, void* stream) {
  return add(__func__, count, type, -1, comm, stream, [&](Operation& it, int, int peer, size_t bytes) {
    if (peer == receiver) it.sends.push_back({peer, from, bytes});
  });
}

API Result ncclRecv(char* to, size_t count, int type, int sender, void* comm, void* stream) {
  return add(__func__, count, type, -1, comm, stream, [&](Operation& it, int, int peer, size_t bytes) {
    if (peer == sender) it.receives.push_back({peer, to, bytes});
  });
}

}  // namespace standin
