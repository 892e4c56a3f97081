// One call of an operator: what the runtime hands to a back end, and the scratch memory that the call may use.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "core/error.h"
#include "core/tensor.h"

namespace rl {

struct Request {
  const char* name;
  const char* backend;
  rl_device device;
  rl_context context;  // on the CPU, with a pool and a thread count filled in
  bool logging;
};

// A back end exports one of these for each operator, as rl_entry_<name>. It throws rl::Error.
template <class CFunction>
struct EntryOf;
template <class... Arguments>
struct EntryOf<rl_status(const rl_context*, Arguments...)> {
  using Type = void (*)(const Request&, Arguments...);
};

// The base of each back end's Device.
class Call {
 public:
  explicit Call(const Request& request) : request_(request) {}

  const rl_context& context() const { return request_.context; }

  // Uninitialised memory on the call's device, 256-byte aligned, that lasts as long as the call's work.
  void* allocate(size_t bytes);
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
  Tensor temporary(rl_dtype dtype, Shape shape);

  // Prints a schedule under RIDGELINE_LOG=1.
  void log(const auto&... parts) const {
    if (request_.logging) print(parts...);
  }

 protected:
  const Request& request_;

 private:
  [[gnu::cold, gnu::noinline]] void print(const auto&... parts) const {
    std::fputs(text("ridgeline: ", request_.name, " on ", request_.backend, ": ", parts..., '\n').c_str(), stderr);
  }

  size_t workspace_used_ = 0;
  std::vector<std::unique_ptr<void, decltype(&std::free)>> heap_;
};

}  // namespace rl
