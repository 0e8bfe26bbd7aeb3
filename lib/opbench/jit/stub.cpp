// What every call of an op or a kernel runs, as a CPython extension. dispatch/stub.py, gradient_node.py,
// cpp.py and cuda.py hold the same in Python. The stub serves the usual arguments only: it leaves any other,
// and so the wording of every error, to them.
#include "stub_parts/objects.h"
#include "stub_parts/keys.h"
#include "stub_parts/allocation.h"
#include "stub_parts/autograd_node.h"
#include "stub_parts/launching.h"

namespace {

// Takes four of torch's types; a float64 tensor, the address of its TensorImpl and its dtype; where the
// dual level is; and two functions. Raises ImportError unless the objects are laid out as they are read here.
PyObject* prepare(PyObject*, PyObject* args) {
  PyTypeObject* types[4];
  PyObject *sample, *dtype, *holder, *name, *allocator, *measurer;
  unsigned long long address;
  if (!PyArg_ParseTuple(args, "O!O!O!O!OKO(O!U)OO", &PyType_Type, &types[0], &PyType_Type, &types[1], &PyType_Type,
                        &types[2], &PyType_Type, &types[3], &sample, &address, &dtype, &PyDict_Type, &holder,
                        &name, &allocator, &measurer)) {
    return nullptr;
  }
  for (size_t offset : {sizeof(PyObject), sizeof(PyObject) + sizeof(void*)}) {
    c10::TensorImpl* impl = impl_at(sample, offset);
    if (reinterpret_cast<uintptr_t>(impl) != address) continue;
    if (scalar_type_of(impl) != c10::kDouble || scalar_type_of(dtype) != c10::kDouble) break;
    impl_offset = offset;
    level_holder = Py_NewRef(holder), level_name = Py_NewRef(name);
    python_new_empty = Py_NewRef(allocator), python_measure_rows = Py_NewRef(measurer);
    tensor_type = types[0], parameter_type = types[1], size_type = types[2], device_type = types[3];
    dtype_type = Py_TYPE(dtype);
    Py_RETURN_NONE;
  }
  PyErr_SetString(PyExc_ImportError, "this torch lays out its tensors in a way that the stub does not know");
  return nullptr;
}

template <PyObject* (*Function)(Arguments, Py_ssize_t)> PyMethodDef method(const char* name) {
  auto* wrapper = +[](PyObject*, Arguments given, Py_ssize_t count) { return Function(given, count); };
  return {name, reinterpret_cast<PyCFunction>(wrapper), METH_FASTCALL};
}

PyMethodDef functions[] = {
    {"prepare", prepare, METH_VARARGS},
    {"autograd_node", autograd_node, METH_VARARGS},
    {"cpp_launcher", cpp_launcher, METH_VARARGS},
    method<launch_cuda>("launch_cuda"),
    method<call_key>("call_key"),
    method<kind_key>("kind_key"),
    method<find>("find"),
    method<call>("call"),
    method<are_plain>("are_plain"),
    method<measure_rows>("measure_rows"),
    method<new_empty>("new_empty"),
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "opbench_stub", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit_opbench_stub() { return PyModule_Create(&definition); }
