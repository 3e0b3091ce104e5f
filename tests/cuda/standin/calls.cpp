#include "calls.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <mutex>

namespace standin {
namespace {

std::mutex lock;
thread_local std::string notes;
thread_local const char* current_name = "";

}  // namespace

void log(const std::string& line) {
  static int file = open(setting("STANDIN_LOG", "").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  if (file >= 0 && write(file, (line + "\n").data(), line.size() + 1) < 0) perror("STANDIN_LOG");
}

std::string current_line() { return current_name + notes; }

std::string setting(const char* variable, const char* otherwise) {
  const char* value = getenv(variable);
  return value && *value ? value : otherwise;
}

bool injected(const std::string& fault) {
  std::string folder = setting("STANDIN_FAULTS", "");
  return !folder.empty() && access((folder + "/" + fault).c_str(), F_OK) == 0;
}

void note(const char* key, const std::string& value) { notes += std::string(" ") + key + "=" + value; }

void report_violation(const std::string& what) {
  log("violation " + what);
  fprintf(stderr, "CUDA stand-in: %s\n", what.c_str());
}

void* new_handle() {
  static uintptr_t last = 0x5000'0000'0000;
  return reinterpret_cast<void*>(last += 16);
}

Status call(const char* name, const std::function<void()>& body) {
  std::lock_guard held(lock);
  Status status = SUCCESS;
  notes.clear();
  current_name = name;
  try {
    body();
  } catch (const Refusal& refusal) {
    status = refusal.status;
    if (!refusal.broken_rule.empty()) report_violation(name + (": " + refusal.broken_rule));
  }
  log(name + notes + " status=" + std::to_string(status));
  return status;
}

}  // namespace standin
