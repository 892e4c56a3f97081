/* The C API of Ridgeline. core.h states the rules that hold for every operator. */
#ifndef RIDGELINE_RIDGELINE_H
#define RIDGELINE_RIDGELINE_H

#include "ridgeline/activations.h"
#include "ridgeline/attention.h"
#include "ridgeline/core.h"
#include "ridgeline/dropout.h"
#include "ridgeline/fft.h"
#include "ridgeline/group_norm.h"
#include "ridgeline/hyper_connections.h"
#include "ridgeline/linear.h"
#include "ridgeline/losses.h"
#include "ridgeline/mx.h"
#include "ridgeline/norms.h"
#include "ridgeline/rope.h"
#include "ridgeline/scan.h"
#include "ridgeline/softmax.h"
#include "ridgeline/sparse.h"
#include "ridgeline/topk.h"

/* Whether calls print their schedules: $RIDGELINE_LOG was "1" at the first call of this or of an operator. */
RL_API bool rl_is_logging(void);

#endif
