// Loading modules and launching their kernels.
#include <dlfcn.h>

#include <cstring>

#include "compile.h"
#include "counting.h"
#include "fibers.h"
#include "memory.h"
#include "streams.h"

namespace standin {
namespace {

constexpr size_t MAX_PARAMETER_BYTES = 4096;

struct Module {
  Device& device;
  const ModuleTable* table;
};

struct Function {
  void* module;
  const Kernel& kernel;
};

Handles<Module> modules;
Handles<Function> functions;

struct Launch {
  Function function;
  uint3 grid, block;
  std::string parameters = "";
  std::vector<size_t> offsets = {};

  void operator()() const {
    static bool reversed = setting("STANDIN_ORDER", "forward") == "reverse";
    const Kernel& kernel = function.kernel;
    alignas(64) char translated[MAX_PARAMETER_BYTES];
    std::vector<void*> arguments;
    memcpy(translated, parameters.data(), parameters.size());
    try {
      Module& module = modules[function.module];
      for (size_t index = 0; index < offsets.size(); index++) {
        auto* argument = static_cast<void**>(arguments.emplace_back(translated + offsets[index]));
        if (kernel.parameters[index].is_pointer && *argument) *argument = resolve(module.device, *argument, 0);
      }
      memset(module.table->shared_begin, 0xff, module.table->shared_end - module.table->shared_begin);
    } catch (const Refusal& refusal) {
      throw Refusal{ILLEGAL_ADDRESS, kernel.name + (": " + refusal.broken_rule)};
    }
    std::string failure = run_grid(modules[function.module].device, kernel, grid, block, arguments.data(), reversed);
    require(failure.empty(), failure.c_str());
  }
};

}  // namespace

API Status cuModuleLoadData(void** handle, const char* image) {
  return call(__func__, [&] {
    Device& device = current_device();
    forbid_unsafe_call_in_capture();
    if (auto* table = kernels_of_real_cubin(image)) return void(*handle = modules.add(Module{device, table}));
    require(image && !strncmp(image, CUBIN_MAGIC, strlen(CUBIN_MAGIC)), "the image is not a cubin", INVALID_IMAGE);
    char* source;
    long architecture = strtol(image + strlen(CUBIN_MAGIC), &source, 10);
    require(architecture / 10 == COMPUTE_MAJOR && architecture % 10 <= COMPUTE_MINOR,
            "the cubin is for another architecture", NO_BINARY_FOR_GPU);
    if (injected("out-of-memory")) throw Refusal{OUT_OF_MEMORY};
    Built built = build(source + 1);
    require(!built.library_path.empty(), "the cubin is damaged", INVALID_IMAGE);
    void* library = dlopen(built.library_path.c_str(), RTLD_NOW);
    if (!library) throw Refusal{INVALID_IMAGE, dlerror()};
    *handle = modules.add(Module{device, static_cast<const ModuleTable*>(dlsym(library, "standin_module"))});
  });
}

API Status cuModuleUnload(void* handle) {
  return call(__func__, [&] {
    require(&current_device() == &modules[handle].device, "the module is of another context");
    forbid_unsafe_call_in_capture();
    modules.destroy(handle);
  });
}

API Status cuModuleGetFunction(void** handle, void* module, const char* name) {
  return call(__func__, [&] {
    require(&current_device() == &modules[module].device, "the module is of another context");
    const Kernel* kernel = modules[module].table->kernels;
    while (kernel->name && strcmp(kernel->name, name)) kernel++;
    require(kernel->name, "the module has no such kernel", NOT_FOUND);
    *handle = functions.add(Function{module, *kernel});
  });
}

API Status cuLaunchKernel(void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream_handle,
                          void** arguments, void** extra) {
  return call(__func__, [&] {
    Stream& stream = stream_of(stream_handle);
    if (injected("launch")) throw Refusal{INVALID_VALUE};
    Launch launch = {functions[handle], {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}};
    const Kernel& kernel = launch.function.kernel;
    note("kernel", kernel.name);
    require(&modules[launch.function.module].device == &stream.device, "the kernel is of another context",
            INVALID_HANDLE);
    require(grid_x && grid_y && grid_z && block_x && block_y && block_z, "a size of the grid or the block is zero");
    require(grid_x < 1u << 31 && grid_y <= 65535 && grid_z <= 65535, "the grid is too large");
    require(block_x <= 1024 && block_y <= 1024 && block_z <= 64, "the block is too large");
    require(block_x * block_y * block_z <= kernel.max_threads, "the block has more threads than the kernel allows");
    require(!shared_bytes && !extra, "the stand-in models neither dynamic shared memory nor `extra`");
    require(arguments || !kernel.parameter_count, "the kernel's arguments are missing");

    for (unsigned index = 0; index < kernel.parameter_count; index++) {
      auto [size, alignment, is_pointer] = kernel.parameters[index];
      launch.parameters.append(-launch.parameters.size() % alignment, '\0');
      launch.offsets.push_back(launch.parameters.size());
      launch.parameters.append(static_cast<const char*>(arguments[index]), size);
    }
    require(launch.parameters.size() <= MAX_PARAMETER_BYTES, "the arguments take more than 4 KiB");
    stream.enqueue(std::move(launch));
  });
}

}  // namespace standin
