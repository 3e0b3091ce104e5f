// What every entry point shares: one lock, the log, refusals, injected faults and handles.
#pragma once
#include <cstdint>
#include <functional>
#include <map>
#include <string>

#define API extern "C" __attribute__((visibility("default")))

namespace standin {

// The driver's CUresult. The libraries translate it to their own codes.
enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  ECC_UNCORRECTABLE = 214,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
  CAPTURE_WRONG_THREAD = 908,
};

// Thrown to end a call. With a `broken_rule` it is the caller's bug, which is logged and fails the tests.
struct Refusal {
  Status status;
  std::string broken_rule = "";
};

inline void require(bool kept, const char* rule, Status status = INVALID_VALUE) {
  if (!kept) throw Refusal{status, rule};
}

// Runs an entry point under the lock, logs it, and gives its status.
Status call(const char* name, const std::function<void()>& body);

// Adds `key=value` to the current call's line in the log.
void note(const char* key, const std::string& value);
inline void note(const char* key, int64_t value) { note(key, std::to_string(value)); }

// The current call's name, and its notes so far.
std::string current_line();

void log(const std::string& line);
void report_violation(const std::string& what);

// Whether the file of this name is in STANDIN_FAULTS.
bool injected(const std::string& fault);

std::string setting(const char* variable, const char* otherwise);

// No handle is given out twice, so a stale one is always caught.
void* new_handle();

template <class T> struct Handles {
  // Never freed, since other threads may still call while the process exits.
  std::map<const void*, T>& live = *new std::map<const void*, T>;

  void* add(T object) { return const_cast<void*>(live.emplace(new_handle(), std::move(object)).first->first); }
  T& operator[](const void* handle) {
    require(live.contains(handle), "a handle is null, destroyed or of another kind", INVALID_HANDLE);
    return live.at(handle);
  }
  void destroy(const void* handle) {
    (*this)[handle];
    live.erase(handle);
  }
};

}  // namespace standin
