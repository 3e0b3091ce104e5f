// NVRTC. Compiling checks the source with g++, and the cubin is the source itself.
#include <cstring>
#include <span>

#include "calls.h"
#include "compile.h"
#include "counting.h"

namespace standin {
namespace {

constexpr int INVALID_INPUT = 3, COMPILATION_FAILED = 6;

struct Program {
  std::string source, log = "", cubin = "";
};

Handles<Program> programs;

int nvrtc_call(const char* name, const std::function<void()>& body) {
  Status status = call(name, body);
  return status == SUCCESS ? 0 : status == INVALID_IMAGE ? COMPILATION_FAILED : INVALID_INPUT;
}

std::string architecture_in(int count, const char* const* options) {
  const std::string prefix = "--gpu-architecture=sm_";
  std::string architecture;
  for (std::string option : std::span(options, count)) {
    if (option.starts_with(prefix)) architecture = option.substr(prefix.size());
    else require(option == "--std=c++17", "the stand-in does not model an option");
  }
  require(!architecture.empty(), "there is no cubin without a real architecture");
  return architecture;
}

}  // namespace

API int nvrtcVersion(int* major, int* minor) {
  return nvrtc_call(__func__, [&] { *major = 13, *minor = 0; });
}

API int nvrtcCreateProgram(void** handle, const char* source, const char*, int headers, const void*, const void*) {
  return nvrtc_call(__func__, [&] {
    require(source && headers == 0, "a program is one source with no headers");
    *handle = programs.add({source});
  });
}

API int nvrtcDestroyProgram(void** handle) {
  return nvrtc_call(__func__, [&] { programs.destroy(*handle), *handle = nullptr; });
}

API int nvrtcCompileProgram(void* handle, int count, const char* const* options) {
  if (only_counts())
    return nvrtc_call(__func__, [&] {
      programs[handle].cubin = compile_with_real_nvrtc(programs[handle].source, std::span(options, count));
    });
  // The slow part runs outside the lock.
  std::string source;
  call("nvrtcCompileProgram:start", [&] { source = programs[handle].source; });
  Built built = build(source);
  return nvrtc_call(__func__, [&] {
    note("source", built.source_path);
    programs[handle].log = built.log;
    if (built.library_path.empty()) throw Refusal{INVALID_IMAGE, built.source_path + ": " + built.log.substr(0, 4000)};
    programs[handle].cubin = CUBIN_MAGIC + architecture_in(count, options) + "\n" + source + '\0';
  });
}

API int nvrtcGetProgramLogSize(void* handle, size_t* bytes) {
  return nvrtc_call(__func__, [&] { *bytes = programs[handle].log.size() + 1; });
}

API int nvrtcGetProgramLog(void* handle, char* log) {
  return nvrtc_call(__func__, [&] { strcpy(log, programs[handle].log.c_str()); });
}

API int nvrtcGetCUBINSize(void* handle, size_t* bytes) {
  return nvrtc_call(__func__, [&] { *bytes = programs[handle].cubin.size(); });
}

API int nvrtcGetCUBIN(void* handle, char* cubin) {
  return nvrtc_call(__func__, [&] { programs[handle].cubin.copy(cubin, std::string::npos); });
}

}  // namespace standin
