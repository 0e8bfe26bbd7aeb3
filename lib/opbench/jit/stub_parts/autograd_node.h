// The autograd node of a kernel that saves its arguments: `GradientNode` of gradient_node.py.
#pragma once

#include "allocation.h"

namespace {

// The arguments of `autograd_node`. The last four are the node's methods.
enum { kNode, kGap, kKernel, kRule, kForward, kSave, kBackward, kChecked, kNodeParts };
constexpr Py_ssize_t kMaxSaved = 32;
PyObject* const tuple_type = reinterpret_cast<PyObject*>(&PyTuple_Type);
PyObject* const state_name = PyUnicode_InternFromString("state");

bool is_tuple_of_tensors(PyObject* value) {
  if (!PyTuple_CheckExact(value) || !PyTuple_GET_SIZE(value)) return false;
  Arguments items = PySequence_Fast_ITEMS(value);
  return std::all_of(items, items + PyTuple_GET_SIZE(value), [](PyObject* x) { return Py_TYPE(x) == tensor_type; });
}

// `given` is ctx and the op's arguments.
PyObject* node_forward(PyObject* plan, Arguments given, Py_ssize_t count) {
  static PyObject* to_save_name = PyUnicode_InternFromString("to_save");
  Arguments parts = PySequence_Fast_ITEMS(plan), args = given + 1;
  bool autocasts = !c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(c10::default_excluded_set);
  auto is_list = [](PyObject* x) { return PyList_CheckExact(x); };
  if (autocasts || count < 1 || std::any_of(args, given + count, is_list)) {
    return PyObject_Vectorcall(parts[kForward], given, count, nullptr);
  }
  Owned result(PyObject_Vectorcall(parts[kKernel], args, --count, nullptr));
  if (!result) return nullptr;
  PyObject* nesting = Py_TYPE(result.get()) == tensor_type ? Py_None : is_tuple_of_tensors(result) ? tuple_type : nullptr;
  // Without a nesting, Python takes all the arguments and parts them itself.
  auto is_saved = [&](PyObject* x) { return nesting && PyObject_TypeCheck(x, tensor_type); };
  Owned tensors(PyTuple_New(std::count_if(args, args + count, is_saved))), others(PyTuple_New(count));
  if (!tensors || !others) return nullptr;
  for (Py_ssize_t i = 0, next = 0; i < count; ++i) {
    if (is_saved(args[i])) PyTuple_SET_ITEM(tensors.get(), next++, Py_NewRef(args[i]));
    PyTuple_SET_ITEM(others.get(), i, Py_NewRef(is_saved(args[i]) ? parts[kGap] : args[i]));
  }
  if (!nesting) return PyObject_CallFunctionObjArgs(parts[kSave], given[0], result.get(), others.get(), nullptr);
  Owned state(PyTuple_Pack(5, parts[kNode], others.get(), nesting, Py_None, Py_None));
  if (!state || PyObject_SetAttr(given[0], to_save_name, tensors) || PyObject_SetAttr(given[0], state_name, state)) {
    return nullptr;
  }
  return Py_NewRef(result);
}

// `given` is ctx and the upstream gradients.
PyObject* node_backward(PyObject* plan, Arguments given, Py_ssize_t count) {
  static PyObject* saved_name = PyUnicode_InternFromString("saved_tensors");
  static PyObject* needed_name = PyUnicode_InternFromString("needs_input_grad");
  if (count < 2) return misused();
  Arguments parts = PySequence_Fast_ITEMS(plan);
  Owned state(PyObject_GetAttr(given[0], state_name));
  PyObject *node, *others, *nesting, *unsaved, *autocast;
  if (!state || !PyArg_UnpackTuple(state, "state", 5, 5, &node, &others, &nesting, &unsaved, &autocast)) return nullptr;
  Py_ssize_t size = PyTuple_Size(others);
  if (size < 0) return nullptr;
  if ((nesting != Py_None && nesting != tuple_type) || size > kMaxSaved || c10::GradMode::is_enabled() ||
      !all_plain(given + 1, count - 1, nullptr)) {
    return PyObject_Vectorcall(parts[kBackward], given, count, nullptr);
  }
  Owned upstream(nesting == Py_None ? Py_NewRef(given[1]) : PyTuple_New(count - 1));
  if (!upstream) return nullptr;
  for (Py_ssize_t i = 1; nesting != Py_None && i < count; ++i) PyTuple_SET_ITEM(upstream.get(), i - 1, Py_NewRef(given[i]));
  Owned tensors(PyObject_GetAttr(given[0], saved_name));
  if (!tensors) return nullptr;
  PyObject* args[1 + kMaxSaved] = {upstream};
  for (Py_ssize_t i = 0, next = 0; i < size; ++i) {
    PyObject* other = PyTuple_GET_ITEM(others, i);
    if (!(args[1 + i] = other == parts[kGap] ? PyTuple_GetItem(tensors, next++) : other)) return nullptr;
  }
  Owned found(PyObject_Vectorcall(parts[kRule], args, 1 + size, nullptr));
  if (!found) return nullptr;
  if (PyTuple_CheckExact(found.get()) && PyTuple_GET_SIZE(found.get()) == size) return Py_NewRef(found);
  Owned needed(PyObject_GetAttr(given[0], needed_name));
  return needed ? PyObject_CallFunctionObjArgs(parts[kChecked], found.get(), needed.get(), nullptr) : nullptr;
}

// Returns the forward function, and the backward one as a method of ctx.
PyObject* autograd_node(PyObject*, PyObject* plan) {
  static PyMethodDef forward = {"forward", (PyCFunction)node_forward, METH_FASTCALL};
  static PyMethodDef backward = {"backward", (PyCFunction)node_backward, METH_FASTCALL};
  if (PyTuple_GET_SIZE(plan) != kNodeParts) return misused();
  Owned function(PyCFunction_New(&backward, plan));
  return function ? Py_BuildValue("NN", PyCFunction_New(&forward, plan), PyInstanceMethod_New(function)) : nullptr;
}

}  // namespace
