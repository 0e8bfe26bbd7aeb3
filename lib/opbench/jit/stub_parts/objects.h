// Reading torch's Python objects.
#pragma once

#include <Python.h>

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/TensorBase.h>
#include <ATen/ops/empty_ops.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#ifdef Py_GIL_DISABLED
#error "the stub relies on the GIL"
#endif

// The headers that declare these two would take several times as long to compile as all the rest.
class at::Tensor : public at::TensorBase {};
__attribute__((visibility("default"))) PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace {

using c10::DispatchKey;
using Arguments = PyObject* const*;

PyTypeObject *tensor_type, *parameter_type, *size_type, *device_type, *dtype_type;
PyObject *level_holder, *level_name;  // a module's variables, and the one that is the level of forward-mode autograd
PyObject *python_new_empty, *python_measure_rows;
size_t impl_offset;  // within a tensor's object; it differs between releases

struct Dtype {
  PyObject_HEAD
  c10::ScalarType scalar_type;
};

class Owned {
 public:
  explicit Owned(PyObject* object) : object_(object) {}
  Owned(const Owned&) = delete;
  ~Owned() { Py_XDECREF(object_); }
  PyObject* get() const { return object_; }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

c10::TensorImpl* impl_at(PyObject* tensor, size_t offset) {
  return *reinterpret_cast<c10::TensorImpl**>(reinterpret_cast<char*>(tensor) + offset);
}

bool is_dtype(PyObject* value) { return Py_TYPE(value) == dtype_type; }
c10::ScalarType scalar_type_of(PyObject* dtype) { return reinterpret_cast<Dtype*>(dtype)->scalar_type; }
c10::ScalarType scalar_type_of(const c10::TensorImpl* impl) { return c10::typeMetaToScalarType(impl->dtype()); }

bool is_sequence(PyObject* value) {
  return PyTuple_CheckExact(value) || PyList_CheckExact(value) || Py_TYPE(value) == size_type;
}

// A Tensor or Parameter that is no wrapper and has strides, or else null.
inline c10::TensorImpl* dense(PyObject* value) {
  if (Py_TYPE(value) != tensor_type && Py_TYPE(value) != parameter_type) return nullptr;
  c10::TensorImpl* impl = impl_at(value, impl_offset);
  constexpr c10::DispatchKeySet kWrappers({DispatchKey::Python, DispatchKey::Functionalize, DispatchKey::Batched,
                                           DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper});
  bool is_dense = impl && impl->key_set().has(DispatchKey::Dense) && !impl->key_set().has_any(kWrappers) &&
                  !impl->has_symbolic_sizes_strides();
  return is_dense ? impl : nullptr;
}

// Such as a tensor whose storage FSDP has freed. Throws for a storage that forbids access.
bool lacks_memory(const c10::TensorImpl* impl) {
  return !impl->has_storage() || (impl->numel() && !impl->storage().data());
}

bool to_int(PyObject* value, long long& result) {
  if (!PyLong_Check(value)) return false;
  int overflow;
  result = PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow;
}

bool under_a_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

bool in_forward_mode() {
  long long level;
  PyObject* found = PyDict_GetItemWithError(level_holder, level_name);
  return !found || !to_int(found, level) || level >= 0;
}

bool is_transformed() {
  constexpr c10::DispatchKeySet kTransforms(
      {DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::Tracer, DispatchKey::PreDispatch});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kTransforms) || under_a_mode() ||
         in_forward_mode();
}

PyObject* misused() {
  PyErr_SetString(PyExc_TypeError, "a function of the stub was given the wrong arguments");
  return nullptr;
}

}  // namespace
