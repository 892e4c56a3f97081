// Finds and loads the back ends, which are shared libraries beside this one.
#pragma once

#include <string>

#include "ridgeline/core.h"

namespace rl {

enum class Operator {
#define RL_OPERATOR(name) name,
#include "ridgeline/operators.def"
#undef RL_OPERATOR
  kCount
};

inline constexpr const char* kOperatorNames[] = {
#define RL_OPERATOR(name) #name,
#include "ridgeline/operators.def"
#undef RL_OPERATOR
};

struct Backend {
  const char* name;
  const void* entries[static_cast<int>(Operator::kCount)];  // each points to an EntryOf<...>::Type, or is null
};

// Loads on first use. Throws if there is none for this device.
const Backend& backend_for(rl_device_type type);

const std::string& cpu_backend_names();
void select_cpu_backend(const std::string& name);

}  // namespace rl
