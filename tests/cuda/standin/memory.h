// Device memory and pinned host memory.
#pragma once
#include "devices.h"

namespace standin {

// The host cannot dereference one: it is not canonical.
using Address = unsigned long long;

// Where the host finds these bytes. They must lie within one live allocation that the device can reach.
char* resolve(const Device& device, Address address, size_t bytes);

// The same for a kernel, which may name the end of an allocation. Null if the device has no such address.
char* find_on(const Device& device, Address address);

inline char* resolve(const Device& device, const void* address, size_t bytes) {
  return resolve(device, reinterpret_cast<Address>(address), bytes);
}

inline bool is_aligned(const void* address, size_t bytes) { return reinterpret_cast<Address>(address) % bytes == 0; }

inline bool overlap(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  Address first = reinterpret_cast<Address>(a), second = reinterpret_cast<Address>(b);
  return first < second + b_bytes && second < first + a_bytes;
}

}  // namespace standin
