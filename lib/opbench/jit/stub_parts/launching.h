// Launching.
#pragma once

#include "objects.h"

namespace {

// A kernel's arguments, in the slots of signature.py.
class Packed {
 public:
  static constexpr Py_ssize_t kMaxArguments = 128;
  uint64_t slots[kMaxArguments];
  long long device = -1;  // the index of the tensors' GPU

  // `codes` holds a `struct` code for each parameter, and `dtypes` a dtype or None.
  bool pack(PyObject* codes, PyObject* dtypes, Arguments args, Py_ssize_t count, c10::DeviceType where) try {
    if (count != PyBytes_GET_SIZE(codes) || count != PyTuple_GET_SIZE(dtypes) || count > kMaxArguments) return false;
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyObject* value = args[i];
      char code = PyBytes_AS_STRING(codes)[i];
      slots[i] = 0;
      if (!(code == 'P' ? pointer(value, PyTuple_GET_ITEM(dtypes, i), where, slots[i]) : scalar(value, code, slots[i])))
        return false;
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }

 private:
  bool pointer(PyObject* value, PyObject* dtype, c10::DeviceType where, uint64_t& slot) {
    if (value == Py_None) return true;
    c10::TensorImpl* impl = dense(value);
    if (!impl || impl->device().type() != where || lacks_memory(impl)) return false;
    if (dtype != Py_None && !(is_dtype(dtype) && scalar_type_of(dtype) == scalar_type_of(impl))) return false;
    if (device >= 0 && device != impl->device().index()) return false;
    device = impl->device().index();
    slot = reinterpret_cast<uintptr_t>(impl->mutable_data());
    return true;
  }

  template <class T> static bool store(T value, uint64_t& slot) {
    std::memcpy(&slot, &value, sizeof value);
    return true;
  }

  template <class T> static bool integer(long long number, uint64_t& slot) {
    return (std::is_signed_v<T> || number >= 0) && static_cast<long long>(T(number)) == number && store(T(number), slot);
  }

  static bool scalar(PyObject* value, char code, uint64_t& slot) {
    long long number = 0;
    bool is_int = (PyLong_CheckExact(value) || PyBool_Check(value)) && to_int(value, number);
    if (code == 'f' || code == 'd') {
      if (!is_int && !PyFloat_CheckExact(value)) return false;
      double real = is_int ? double(number) : PyFloat_AS_DOUBLE(value);
      if (code == 'd') return store(real, slot);
      return std::isinf(float(real)) == std::isinf(real) && store(float(real), slot);
    }
    switch (is_int ? code : 0) {
      case '?': return store(number != 0, slot);
      case 'b': return integer<int8_t>(number, slot);
      case 'B': return integer<uint8_t>(number, slot);
      case 'h': return integer<int16_t>(number, slot);
      case 'H': return integer<uint16_t>(number, slot);
      case 'i': return integer<int32_t>(number, slot);
      case 'I': return integer<uint32_t>(number, slot);
      case 'q': return integer<int64_t>(number, slot);
      case 'Q': return integer<uint64_t>(number, slot);
      default: return false;
    }
  }
};

// `plan` is the arguments of `cpp_launcher`, and `args` are the kernel's.
PyObject* call_cpp(PyObject* plan, Arguments args, Py_ssize_t count) {
  Arguments given = PySequence_Fast_ITEMS(plan);
  Packed packed;
  if (!packed.pack(given[0], given[1], args, count, c10::kCPU)) return PyObject_Vectorcall(given[4], args, count, nullptr);
  auto entry = reinterpret_cast<const char* (*)(const void*)>(PyLong_AsVoidPtr(given[2]));
  PyThreadState* thread = PyEval_SaveThread();
  const char* message = entry(packed.slots);
  PyEval_RestoreThread(thread);
  return message ? PyErr_Format(PyExc_RuntimeError, "%U: %s", given[3], message) : Py_NewRef(Py_None);
}

// cpp_launcher(codes, dtypes, entry point, the kernel's name, Python's launcher): a function that calls the kernel.
PyObject* cpp_launcher(PyObject*, PyObject* plan) {
  static PyMethodDef method = {"call_cpp", (PyCFunction)call_cpp, METH_FASTCALL};
  PyObject* unused;
  if (!PyArg_ParseTuple(plan, "SO!O!UO", &unused, &PyTuple_Type, &unused, &PyLong_Type, &unused, &unused, &unused)) {
    return nullptr;
  }
  return PyCFunction_New(&method, plan);
}

// A grid or a block that is within `limits` and not empty.
bool to_extent(PyObject* value, const unsigned (&limits)[3], unsigned (&extent)[3]) {
  Py_ssize_t count = is_sequence(value) ? PySequence_Fast_GET_SIZE(value) : 1;
  if (count < 1 || count > 3) return false;
  for (Py_ssize_t i = 0; i < 3; ++i) {
    long long size = 1;
    if (i < count && !to_int(is_sequence(value) ? PySequence_Fast_GET_ITEM(value, i) : value, size)) return false;
    if (size < 1 || size > limits[i]) return false;
    extent[i] = size;
  }
  return true;
}

// What `Device.target` of driver.py packs.
struct Target {
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
  void* context;
  void* function;
  int64_t shared_bytes_allowed;
};

// launch_cuda(codes, dtypes, targets by GPU, the current stream of a GPU, args, grid, block, shared bytes):
// the driver's status, or NotImplemented.
PyObject* launch_cuda(Arguments given, Py_ssize_t count) {
  if (count != 8 || !PyBytes_Check(given[0]) || !PyTuple_Check(given[1]) || !PyDict_Check(given[2]) ||
      !PyTuple_Check(given[4])) {
    return misused();
  }
  Py_ssize_t arguments = PyTuple_GET_SIZE(given[4]);
  Packed packed;
  unsigned grid[3], block[3];
  long long shared_bytes;
  if (!to_extent(given[5], {2147483647, 65535, 65535}, grid) || !to_extent(given[6], {1024, 1024, 64}, block) ||
      block[0] * block[1] * block[2] > 1024 || !to_int(given[7], shared_bytes) ||
      !packed.pack(given[0], given[1], PySequence_Fast_ITEMS(given[4]), arguments, c10::kCUDA)) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  Owned device(PyLong_FromLongLong(packed.device));
  if (!device) return nullptr;
  Target target;
  PyObject* found = PyDict_GetItem(given[2], device);
  if (!found || !PyBytes_Check(found) || PyBytes_GET_SIZE(found) != sizeof target) Py_RETURN_NOTIMPLEMENTED;
  std::memcpy(&target, PyBytes_AS_STRING(found), sizeof target);
  if (shared_bytes < 0 || shared_bytes > target.shared_bytes_allowed) Py_RETURN_NOTIMPLEMENTED;
  Owned current(PyObject_CallOneArg(given[3], device));
  void* stream = current ? PyLong_AsVoidPtr(current) : nullptr;
  if (PyErr_Occurred()) return nullptr;

  void* parameters[Packed::kMaxArguments];
  for (Py_ssize_t i = 0; i < arguments; ++i) parameters[i] = &packed.slots[i];
  int status = 0;
  PyThreadState* thread = PyEval_SaveThread();  // a launch waits when the driver's queue is full
  bool is_current = target.push_context(target.context) == 0;
  if (is_current) {
    status = target.launch(target.function, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared_bytes,
                           stream, parameters, nullptr);
    target.pop_context(&target.context);
  }
  PyEval_RestoreThread(thread);
  return is_current ? PyLong_FromLong(status) : Py_NewRef(Py_NotImplemented);
}

}  // namespace
