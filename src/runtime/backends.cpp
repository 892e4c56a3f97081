#include "runtime/backends.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <vector>

#include "core/error.h"

namespace rl {
namespace {

// Resolved at load time, since the path may be relative to a directory that the program later leaves.
const std::filesystem::path kDirectory = [] {
  Dl_info self{};
  dladdr(kOperatorNames, &self);
  std::error_code ignored;
  return std::filesystem::absolute(self.dli_fname, ignored).parent_path();
}();

std::filesystem::path path_of(const std::string& library) { return kDirectory / ("libridgeline_" + library + ".so"); }

const Backend& load(const std::string& library) {
  static std::mutex mutex;
  static std::map<std::string, Backend> loaded;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find(library); found != loaded.end()) return found->second;
  void* handle = dlopen(path_of(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) fail(RL_ERROR_UNSUPPORTED, "could not load a back end: ", dlerror());
  Backend backend{static_cast<const char*>(dlsym(handle, "rl_entry_backend_name")), {}};
  std::ranges::transform(kOperatorNames, backend.entries,
                         [&](const char* name) { return dlsym(handle, ("rl_entry_" + std::string(name)).c_str()); });
  return loaded[library] = backend;
}

// Fastest first. cmake/CpuBackends.cmake has the compiler flags that these features must cover.
std::vector<std::string> runnable_instruction_sets() {
#if defined(__x86_64__)
  std::vector<std::string> names;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2") &&
                    __builtin_cpu_supports("aes");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512cd");
  if (avx512) names.emplace_back("avx512");
  if (avx2) names.emplace_back("avx2");
  if (__builtin_cpu_supports("sse4.2")) names.emplace_back("baseline");
  return names;
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {"baseline"};
#endif
}

const std::vector<std::string>& cpu_backends() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> built = runnable_instruction_sets();
    std::erase_if(built, [](const std::string& name) { return !std::filesystem::exists(path_of("cpu_" + name)); });
    return built;
  }();
  return names;
}

std::atomic<const Backend*> selected_cpu = nullptr;

const Backend& cpu_backend() {
  if (selected_cpu == nullptr) {
    if (cpu_backends().empty()) fail(RL_ERROR_UNSUPPORTED, "no CPU back end for this processor is in ", kDirectory);
    const char* wanted = std::getenv("RIDGELINE_CPU");
    select_cpu_backend(wanted != nullptr && *wanted != '\0' ? wanted : cpu_backends().front());
  }
  return *selected_cpu;
}

const Backend& cuda_backend() {
  static const Backend& backend = []() -> const Backend& {
    if (!std::filesystem::exists(path_of("cuda")))
      fail(RL_ERROR_UNSUPPORTED,
           "this build of Ridgeline has no CUDA back end. Reinstall it on a machine with a GPU and nvcc, or name the "
           "architectures, as in CMAKE_ARGS=-DRIDGELINE_CUDA_ARCHITECTURES=90a pip install .");
    return load("cuda");
  }();
  return backend;
}

}  // namespace

const Backend& backend_for(rl_device_type type) {
  require(type == RL_CPU || type == RL_CUDA, "the device type ", type, " is unknown");
  return type == RL_CPU ? cpu_backend() : cuda_backend();
}

const std::string& cpu_backend_names() {
  static const std::string joined = [] {
    std::string names;
    for (const std::string& name : cpu_backends()) names += (names.empty() ? "" : ",") + name;
    return names;
  }();
  return joined;
}

void select_cpu_backend(const std::string& name) {
  require(std::ranges::count(cpu_backends(), name) != 0, "the CPU back end '", name,
          "' is not one that this machine can run: ", cpu_backend_names());
  selected_cpu = &load("cpu_" + name);
}

}  // namespace rl
