// Checking and allocating.
#pragma once

#include "objects.h"

namespace {

bool is_among(c10::ScalarType type, PyObject* dtypes) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(dtypes); ++i) {
    PyObject* dtype = PyTuple_GET_ITEM(dtypes, i);
    if (is_dtype(dtype) && scalar_type_of(dtype) == type) return true;
  }
  return false;
}

bool all_plain(Arguments tensors, Py_ssize_t count, PyObject* dtypes) try {
  const c10::TensorImpl* previous = nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const c10::TensorImpl* impl = dense(tensors[i]);
    if (!impl || impl->is_neg() || lacks_memory(impl)) return false;
    if (dtypes && !is_among(scalar_type_of(impl), dtypes)) return false;
    if (previous && previous->device() != impl->device()) return false;
    previous = impl;
  }
  return !is_transformed();
} catch (const std::exception&) {
  return false;
}

PyObject* are_plain(Arguments given, Py_ssize_t count) {
  if (count != 2) return misused();
  return PyBool_FromLong(PyTuple_Check(given[0]) && PyTuple_Check(given[1]) &&
                         all_plain(PySequence_Fast_ITEMS(given[0]), PyTuple_GET_SIZE(given[0]), given[1]));
}

PyObject* measure_rows(Arguments given, Py_ssize_t count) try {
  bool is_contiguous = true;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const c10::TensorImpl* impl = dense(given[i]);
    if (impl) is_contiguous &= impl->is_contiguous();
    else if (i == 0 || given[i] != Py_None) return PyObject_Vectorcall(python_measure_rows, given, count, nullptr);
  }
  if (!count) return misused();
  const c10::TensorImpl* first = dense(given[0]);
  int64_t cols = first->dim() ? first->sizes().back() : 1;
  Owned row_count(PyLong_FromLongLong(cols ? first->numel() / cols : 0)), col_count(PyLong_FromLongLong(cols));
  if (!row_count || !col_count) return nullptr;
  return PyTuple_Pack(3, row_count.get(), col_count.get(), is_contiguous ? Py_True : Py_False);
} catch (const std::exception&) {
  return PyObject_Vectorcall(python_measure_rows, given, count, nullptr);
}

// Null, with no error set, if Python is to do it.
PyObject* allocate(PyObject* like, PyObject* shape, PyObject* dtype) {
  const c10::TensorImpl* impl = dense(like);
  if (!impl || (dtype != Py_None && !is_dtype(dtype))) return nullptr;
  if (under_a_mode() || at::impl::torch_function_mode_enabled()) return nullptr;
  int64_t sizes[8];
  c10::IntArrayRef wanted = impl->sizes();
  if (shape != Py_None) {
    if (!is_sequence(shape) || size_t(PySequence_Fast_GET_SIZE(shape)) > std::size(sizes)) return nullptr;
    wanted = {sizes, size_t(PySequence_Fast_GET_SIZE(shape))};
    for (size_t i = 0; i < wanted.size(); ++i) {
      long long size;
      if (!to_int(PySequence_Fast_GET_ITEM(shape, i), size) || size < 0) return nullptr;
      sizes[i] = size;
    }
  }
  c10::ScalarType type = dtype == Py_None ? scalar_type_of(impl) : scalar_type_of(dtype);
  // Through the dispatcher, so that profilers and deterministic mode see it.
  return THPVariable_Wrap(at::_ops::empty_memory_format::call(c10::fromIntArrayRefKnownNonNegative(wanted), type,
                                                              c10::kStrided, impl->device(), {}, {}));
}

PyObject* new_empty(Arguments given, Py_ssize_t count) {
  if (count < 1 || count > 3) return misused();
  try {
    PyObject* made = allocate(given[0], count > 1 ? given[1] : Py_None, count > 2 ? given[2] : Py_None);
    if (made || PyErr_Occurred()) return made;
  } catch (...) {  // Python tries again, and raises torch's own error, such as OutOfMemoryError
    PyErr_Clear();
  }
  return PyObject_Vectorcall(python_new_empty, given, count, nullptr);
}

}  // namespace
