// Tells in one call from Python whether an operator may bypass PyTorch's dispatcher.
#pragma once

#include <Python.h>

#include <cstdint>

namespace rl::python {

enum class Path : uint8_t {
  kDirect,    // plain tensors, and nothing is watching
  kAutograd,  // the same, but a gradient is needed
  kGeneral    // anything else
};

// set_probes(is_grad_enabled, is_neg, probes): each probe is a pair of a function without arguments
// and what it returns while no mode, transform or tracer is active.
PyObject* set_probes(PyObject* module, PyObject* args);

// classify(arguments) gives the Path for a tuple of tensors and other values.
PyObject* classify(PyObject* module, PyObject* arguments);

}  // namespace rl::python
