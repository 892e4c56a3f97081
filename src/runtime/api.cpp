// The C boundary: each function finds its back end, and turns an exception into a status and a message.
#include <cstdlib>
#include <string_view>

#include "core/call.h"
#include "ridgeline/ridgeline.h"
#include "runtime/backends.h"
#include "runtime/pool.h"

namespace rl {
namespace {

thread_local std::string last_error;

rl_status guarded(const char* name, auto body) noexcept {
  const auto report = [&](rl_status status, const char* message) {
    last_error = std::string(name) + ": " + message;
    return status;
  };
  try {
    body();
    return RL_OK;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(RL_ERROR_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(RL_ERROR_DEVICE, error.what());
  }
}

bool logging() {
  static const bool enabled = [] {
    const char* value = std::getenv("RIDGELINE_LOG");
    return value != nullptr && std::string_view(value) == "1";
  }();
  return enabled;
}

// The operator checks that its other tensors are there too.
rl_device device_of_first_tensor(auto first, auto... rest) {
  if constexpr (std::is_same_v<decltype(first), const rl_tensor*>)
    if (first != nullptr) return first->device;
  if constexpr (sizeof...(rest) > 0) return device_of_first_tensor(rest...);
  return {RL_CPU, 0};
}

rl_context completed(const rl_context* lent, rl_device device) {
  rl_context context = lent != nullptr ? *lent : rl_context{};
  if (device.type != RL_CPU) return context;
  require(context.threads >= 0, "the context's thread count is ", context.threads);
  if (context.parallel_for == nullptr) context.parallel_for = default_parallel_for;
  if (context.threads == 0) context.threads = default_thread_count();
  return context;
}

template <Operator kOperator, class... Arguments>
rl_status dispatch(const rl_context* context, Arguments... arguments) {
  constexpr int kIndex = static_cast<int>(kOperator);
  return guarded(kOperatorNames[kIndex], [&] {
    const rl_device device = device_of_first_tensor(arguments...);
    const Backend& backend = backend_for(device.type);
    using Entry = typename EntryOf<rl_status(const rl_context*, Arguments...)>::Type;
    const auto* entry = static_cast<const Entry*>(backend.entries[kIndex]);
    if (entry == nullptr) fail(RL_ERROR_UNSUPPORTED, "the back end ", backend.name, " lacks this operator");
    (*entry)({kOperatorNames[kIndex], backend.name, device, completed(context, device), logging()}, arguments...);
  });
}

}  // namespace
}  // namespace rl

// An indirect function takes its parameters from the public declaration, so that no signature is written twice.
#define RL_OPERATOR(name)                                                                          \
  extern "C" decltype(&rl_##name) rl_resolve_##name() { return rl::dispatch<rl::Operator::name>; } \
  extern "C" decltype(rl_##name) rl_##name __attribute__((ifunc("rl_resolve_" #name)));
#include "ridgeline/operators.def"
#undef RL_OPERATOR

const char* rl_last_error(void) { return rl::last_error.c_str(); }

const char* rl_version(void) { return RL_VERSION; }

bool rl_is_logging(void) { return rl::logging(); }

const char* rl_cpu_backends(void) {
  const char* names = "";
  rl::guarded("cpu_backends", [&] { names = rl::cpu_backend_names().c_str(); });
  return names;
}

rl_status rl_select_cpu_backend(const char* name) {
  return rl::guarded("select_cpu_backend", [&] {
    rl::require(name != nullptr, "name must not be null");
    rl::select_cpu_backend(name);
  });
}

rl_status rl_backend_name(rl_device_type type, const char** name) {
  return rl::guarded("backend_name", [&] {
    rl::require(name != nullptr, "name must not be null");
    *name = rl::backend_for(type).name;
  });
}
