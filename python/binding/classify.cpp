#include "classify.h"

#include <vector>

#include "torch.h"

namespace rl::python {
namespace {

struct Probe {
  PyObject* function;
  PyObject* idle_value;
};

PyObject* is_grad_enabled;
PyObject* is_neg;
PyObject* is_conj_name;
PyObject* requires_grad_name;
std::vector<Probe> probes;

bool is_plain(PyObject* tensor) {
  if (!is_ordinary(tensor)) return false;
  rl_tensor view;
  if (!view_tensor("classify", tensor, view)) return false;
  // DLPack does not show that a view is conjugated or negated.
  if (view.dtype == RL_COMPLEX64 && !is(PyObject_CallMethodObjArgs(tensor, is_conj_name, nullptr), Py_False))
    return false;
  return is(PyObject_CallFunctionObjArgs(is_neg, tensor, nullptr), Py_False);
}

Path choose_path(PyObject* arguments) {
  for (const auto& [function, idle_value] : probes) {
    if (!is(PyObject_CallNoArgs(function), idle_value)) return Path::kGeneral;
  }
  const bool grad_enabled = is(PyObject_CallNoArgs(is_grad_enabled), Py_True);
  bool has_tensor = false;
  bool needs_grad = false;
  for (Py_ssize_t index = 0, count = PyTuple_Size(arguments); index < count; ++index) {
    PyObject* argument = PyTuple_GetItem(arguments, index);
    if (!is_tensor(argument)) continue;
    if (!is_plain(argument)) return Path::kGeneral;
    has_tensor = true;
    needs_grad = needs_grad || (grad_enabled && is(PyObject_GetAttr(argument, requires_grad_name), Py_True));
  }
  if (!has_tensor) return Path::kGeneral;  // such as the proxies of torch.fx
  return needs_grad ? Path::kAutograd : Path::kDirect;
}

}  // namespace

PyObject* set_probes(PyObject* /*module*/, PyObject* args) {
  PyObject* pairs = nullptr;
  if (!PyArg_ParseTuple(args, "OOO!", &is_grad_enabled, &is_neg, &PyTuple_Type, &pairs)) {
    return nullptr;
  }
  Py_INCREF(args);  // keeps all the borrowed objects alive
  probes.clear();
  for (Py_ssize_t index = 0; index < PyTuple_Size(pairs); ++index) {
    Probe probe{};
    if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, index), "OO", &probe.function, &probe.idle_value)) return nullptr;
    probes.push_back(probe);
  }
  is_conj_name = PyUnicode_InternFromString("is_conj");
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  return is_conj_name && requires_grad_name ? Py_NewRef(Py_None) : nullptr;
}

PyObject* classify(PyObject* /*module*/, PyObject* arguments) {
  const Path path = choose_path(arguments);
  // A tensor that cannot be viewed is no error here: the general path either handles it or explains.
  if (path == Path::kGeneral) PyErr_Clear();
  return PyLong_FromLong(static_cast<long>(path));
}

}  // namespace rl::python
