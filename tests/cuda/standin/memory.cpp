// New memory is full of NaN and ends at a guard page. No address is used twice, so a stale one is always caught.
#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "counting.h"
#include "streams.h"

namespace standin {
namespace {

constexpr size_t PAGE = 4096, ALIGNMENT = 256, ADDRESS_SPACE = 1ull << 42;
// One offset for all, so that the distance between two allocations is the same in both kinds of address.
constexpr Address DEVICE_OFFSET = 1ull << 56;
constexpr char UNWRITTEN = '\xff';

struct Allocation {
  char* data;
  size_t bytes;
  Device* device;
  bool pinned;
};

auto& allocations = *new std::map<Address, Allocation>;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

Address allocate(Device& device, size_t bytes, bool pinned) {
  static char* space =
      static_cast<char*>(mmap(nullptr, ADDRESS_SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  static size_t used = PAGE;
  note("bytes", bytes);
  forbid_unsafe_call_in_capture();
  require(bytes > 0, "the size is zero");
  if (bytes > (pinned ? device.capacity : device.capacity - device.allocated)) throw Refusal{OUT_OF_MEMORY};
  if (injected(pinned ? "out-of-pinned-memory" : "out-of-memory")) throw Refusal{OUT_OF_MEMORY};

  size_t mapped = round_up(bytes, PAGE);
  char* pages = space + used;
  if (used + mapped >= ADDRESS_SPACE || mprotect(pages, mapped, PROT_READ | PROT_WRITE)) throw Refusal{OUT_OF_MEMORY};
  used += mapped + PAGE;
  if (!only_counts()) memset(pages, UNWRITTEN, mapped);
  char* data = pages + mapped - round_up(bytes, ALIGNMENT);
  Address address = reinterpret_cast<Address>(data) + (pinned ? 0 : DEVICE_OFFSET);
  allocations[address] = {data, bytes, &device, pinned};
  if (!pinned) device.allocated += bytes;
  return address;
}

// NVIDIA does not promise that freeing waits for the work that uses the memory, so here it does not.
void release(Address address, bool pinned) {
  current_device();
  forbid_unsafe_call_in_capture();
  auto found = allocations.find(address);
  require(found != allocations.end() && found->second.pinned == pinned, "this is not a live allocation of that kind");
  Allocation freed = found->second;
  note("bytes", freed.bytes);
  allocations.erase(found);
  if (!pinned) freed.device->allocated -= freed.bytes;

  char *pages = freed.data - address % PAGE, *end = pages + round_up(freed.bytes, PAGE);
  auto unwritten = [](char byte) { return byte == UNWRITTEN; };
  bool intact = std::all_of(pages, freed.data, unwritten) && std::all_of(freed.data + freed.bytes, end, unwritten);
  mmap(pages, end - pages, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(intact || only_counts(), "something wrote just outside this allocation");
}

// The allocation that holds the address, or that ends at it.
auto find(Address address) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return allocations.end();
  --found;
  return address - found->first <= found->second.bytes ? found : allocations.end();
}

bool is_pinned(const void* host) {
  require(reinterpret_cast<Address>(host) < DEVICE_OFFSET, "a device address is given as a host address");
  return find(reinterpret_cast<Address>(host)) != allocations.end();
}

void check_on_device(const Device& device, Address address, size_t bytes) {
  require(address >= DEVICE_OFFSET, "a host address is given as a device address");
  resolve(device, address, bytes);
}

void copy_later(Stream& stream, Address to, Address from, size_t bytes) {
  Device& device = stream.device;
  resolve(device, to, bytes), resolve(device, from, bytes);
  require(to + bytes <= from || from + bytes <= to, "the ranges overlap");
  stream.enqueue([=, &device] { memcpy(resolve(device, to, bytes), resolve(device, from, bytes), bytes); });
}

// Pageable memory is staged before the call returns, but reaches the device only in the stream's order.
void upload(Stream& stream, Address to, const void* from, size_t bytes) {
  note("bytes", bytes);
  check_on_device(stream.device, to, bytes);
  if (is_pinned(from)) return copy_later(stream, to, reinterpret_cast<Address>(from), bytes);
  note("pageable", 1);
  stream.forbid_in_capture("a copy from pageable memory is captured");
  std::string staged(static_cast<const char*>(from), only_counts() ? 0 : bytes);
  stream.enqueue([=, &device = stream.device] { memcpy(resolve(device, to, bytes), staged.data(), bytes); });
}

}  // namespace

char* resolve(const Device& device, Address address, size_t bytes) {
  auto found = find(address);
  require(found != allocations.end(), "an address is in no live allocation");
  auto& [start, allocation] = *found;
  require(allocation.pinned || allocation.device == &device, "an address is another device's");
  require(bytes <= allocation.bytes - (address - start), "a range runs past the end of its allocation");
  return allocation.data + (address - start);
}

char* find_on(const Device& device, Address address) {
  auto found = find(address);
  if (found == allocations.end() || found->second.device != &device) return nullptr;
  return found->second.data + (address - found->first);
}

Work made_wrong(const Device& device, Work work) {
  return [=, &device] {
    std::vector<std::pair<char*, std::string>> before;
    for (auto& [address, it] : allocations)
      if (it.device == &device && !it.pinned && it.bytes <= 1 << 20)
        before.emplace_back(it.data, std::string(it.data, it.bytes));
    work();
    for (auto& [data, old] : before)
      for (size_t at = 0; at + 2 <= old.size(); at += 2)
        if (memcmp(data + at, &old[at], 2)) data[at + 1] ^= 0x80;
  };
}

API Status cuMemAlloc_v2(Address* address, size_t bytes) {
  return call(__func__, [&] { *address = allocate(current_device(), bytes, false); });
}

API Status cuMemFree_v2(Address address) {
  return call(__func__, [&] { release(address, false); });
}

API Status cuMemHostAlloc(void** host, size_t bytes, unsigned flags) {
  return call(__func__, [&] {
    require(flags <= 7, "unknown flags");
    *host = reinterpret_cast<void*>(allocate(current_device(), bytes, true));
  });
}

API Status cuMemFreeHost(void* host) {
  return call(__func__, [&] { release(reinterpret_cast<Address>(host), true); });
}

API Status cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, void* stream) {
  return call(__func__, [&] { upload(stream_of(stream), to, from, bytes); });
}

API Status cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, void* handle) {
  return call(__func__, [&] {
    Stream& stream = stream_of(handle);
    note("bytes", bytes);
    check_on_device(stream.device, from, bytes);
    if (only_counts()) return stream.enqueue([=] { memset(to, 0, bytes); });
    if (is_pinned(to)) return copy_later(stream, reinterpret_cast<Address>(to), from, bytes);
    // The documentation allows such a copy to be synchronous, and does not promise it.
    note("pageable", 1);
    stream.forbid_in_capture("a copy to pageable memory is captured");
    stream.enqueue([=, &device = stream.device] { memcpy(to, resolve(device, from, bytes), bytes); });
  });
}

API Status cuMemsetD8Async(Address to, unsigned char byte, size_t bytes, void* handle) {
  return call(__func__, [&] {
    Stream& stream = stream_of(handle);
    note("byte", byte);
    check_on_device(stream.device, to, bytes);
    stream.enqueue([=, &device = stream.device] { memset(resolve(device, to, bytes), byte, bytes); });
  });
}

}  // namespace standin
