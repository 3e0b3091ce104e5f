#include "counting.h"

#include <dlfcn.h>
#include <elf.h>

#include <cstring>

namespace standin {
namespace {

template <class... Arguments> int call_real(const char* name, Arguments... arguments) {
  static void* library = dlopen(setting("STANDIN_NVRTC", "/").c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, name) : nullptr;
  require(function, "STANDIN_NVRTC does not name NVIDIA's libnvrtc");
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

std::string fetch(void* program, const std::string& getter) {
  size_t bytes = 0;
  call_real((getter + "Size").c_str(), program, &bytes);
  std::string fetched(bytes, '\0');
  if (bytes) call_real(getter.c_str(), program, fetched.data());
  return fetched;
}

}  // namespace

bool only_counts() { return injected("count-only"); }

Work counted(Work work) {
  std::string line = current_line();
  bool touches_device = false;
  for (const char* start : {"cuLaunchKernel", "cublasLt", "cudnn", "cuMemset", "cuMemcpy"})
    touches_device |= line.starts_with(start);
  if (!touches_device || !only_counts()) return work;
  if (line.starts_with("cuMemcpyDtoH")) return [=] { log("ran " + line), work(); };
  return [=] { log("ran " + line); };
}

std::string compile_with_real_nvrtc(const std::string& source, std::span<const char* const> options) {
  void* program = nullptr;
  require(!call_real("nvrtcCreateProgram", &program, source.c_str(), "plan.cu", 0, nullptr, nullptr),
          "the real NVRTC made no program");
  bool failed = call_real("nvrtcCompileProgram", program, int(options.size()), options.data());
  std::string made = fetch(program, failed ? "nvrtcGetProgramLog" : "nvrtcGetCUBIN");
  call_real("nvrtcDestroyProgram", &program);
  if (failed) throw Refusal{INVALID_IMAGE, "the real NVRTC says: " + made.substr(0, 4000)};
  return made;
}

const ModuleTable* kernels_of_real_cubin(const char* image) {
  if (!image || strncmp(image, ELFMAG "\2", SELFMAG + 1)) return nullptr;
  Elf64_Ehdr header;
  memcpy(&header, image, sizeof header);
  require(header.e_machine == EM_CUDA, "the image is not for a GPU", INVALID_IMAGE);
  std::vector<Elf64_Shdr> sections(header.e_shnum);
  memcpy(sections.data(), image + header.e_shoff, sections.size() * sizeof(Elf64_Shdr));

  // Each function's code is in a section that is named after it. Like a library of g++'s, the table is never freed.
  constexpr std::string_view CODE = ".text.";
  auto& kernels = *new std::vector<Kernel>;
  for (const Elf64_Shdr& section : sections) {
    std::string_view name = image + sections.at(header.e_shstrndx).sh_offset + section.sh_name;
    if (!name.starts_with(CODE)) continue;
    Kernel& kernel = kernels.emplace_back();
    kernel.name = strdup(name.data() + CODE.size());
    kernel.max_threads = 1024;
    kernel.run_thread = [](void* const*) { expect(false, "is machine code, which can only be counted"); };
  }
  kernels.emplace_back();
  auto* table = new ModuleTable();
  table->kernels = kernels.data();
  return table;
}

}  // namespace standin
