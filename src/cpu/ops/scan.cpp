#include "ops/scan.h"

#include "cpu/scan/scan.h"
#include "ops/entry.h"

RL_IMPLEMENT(rl::cpu::Device, cumsum);
