// Exports an operator from a back end.
#pragma once

#include "core/call.h"

namespace rl {

inline Tensor from_c(const rl_tensor* view) { return Tensor(view); }
template <class Attribute>
Attribute from_c(Attribute attribute) {
  return attribute;
}

}  // namespace rl

#define RL_EXPORT extern "C" __attribute__((visibility("default")))

// rl::name takes the Device, then the arguments of rl_name with a Tensor for each rl_tensor.
#define RL_IMPLEMENT(Device, name)                                        \
  static void run_##name(const rl::Request& request, auto... arguments) { \
    Device device(request);                                               \
    rl::name(device, rl::from_c(arguments)...);                           \
  }                                                                       \
  RL_EXPORT const rl::EntryOf<decltype(rl_##name)>::Type rl_entry_##name = run_##name
