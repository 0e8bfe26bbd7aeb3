// The keys of the dispatch cache.
#pragma once

#include "objects.h"

namespace {

// Words that differ whenever two calls do: each value starts with a tag, and each list with its length.
class Key {
 public:
  bool has_tensors = false, needs_memory = false;

  void add(uint64_t word) {
    if (size_ < kCapacity) words_[size_] = word;
    ++size_;
  }

  [[gnu::always_inline]] bool add(PyObject* value, bool exact, int depth = 0) {
    if (c10::TensorImpl* impl = dense(value)) {
      if (needs_memory && lacks_memory(impl)) return false;
      add_tensor(Py_TYPE(value) == tensor_type ? 'T' : 'P', impl, exact);
    } else if (value == Py_None) {
      add('N');
    } else if (PyFloat_CheckExact(value)) {
      add('f');
      if (exact) add_bytes(&reinterpret_cast<PyFloatObject*>(value)->ob_fval, sizeof(double));
    } else {
      return add_other(value, exact, depth);
    }
    return true;
  }

  bool add_other(PyObject* value, bool exact, int depth) {
    long long number;
    if (PyLong_CheckExact(value) || PyBool_Check(value)) {
      if (!to_int(value, number)) return false;
      add(PyBool_Check(value) ? 'b' : 'i');
      if (exact) add(number);
    } else if (PyUnicode_CheckExact(value)) {
      add('s');
      if (exact) return add_text(value);
    } else if (is_dtype(value)) {
      add('d');
      if (exact) add(uint64_t(scalar_type_of(value)));
    } else if (Py_TYPE(value) == device_type) {
      add('D');
      if (exact) return add_text(Owned(PyObject_Str(value)));
    } else if (is_sequence(value) && depth < 3) {
      add(PyList_CheckExact(value) ? 'L' : PyTuple_CheckExact(value) ? 'U' : 'S');
      return add_items(value, exact, depth + 1);
    } else {
      return false;
    }
    return true;
  }

  bool add_items(PyObject* sequence, bool exact, int depth) {
    add(PySequence_Fast_GET_SIZE(sequence));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence); ++i) {
      if (size_ > kCapacity || !add(PySequence_Fast_GET_ITEM(sequence, i), exact, depth)) return false;
    }
    return true;
  }

  PyObject* finish() const {
    if (size_ > kCapacity) Py_RETURN_NONE;
    PyObject* key = PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_), size_ * sizeof *words_);
#if PY_VERSION_HEX < 0x030F0000  // Python's own hash would take as long as all the rest
    uint64_t hash = 0;
    for (uint64_t i = 0, factor = 0x9E3779B97F4A7C15; i < size_; ++i, factor += 0xD1B54A32D192ED04) {
      unsigned __int128 product = static_cast<unsigned __int128>(words_[i] ^ 0xA0761D6478BD642F) * factor;
      hash += uint64_t(product) ^ uint64_t(product >> 64);
    }
    if (key) reinterpret_cast<PyBytesObject*>(key)->ob_shash = (hash ^ hash >> 32) >> 1;
#endif
    return key;
  }

 private:
  void add_tensor(uint64_t tag, const c10::TensorImpl* impl, bool exact) {
    has_tensors = true;
    c10::IntArrayRef sizes = exact ? impl->sizes() : c10::IntArrayRef(), strides = impl->strides();
    add(tag | uint8_t(scalar_type_of(impl)) << 8 | uint8_t(impl->device().index()) << 16 |
        impl->requires_grad() << 24 | sizes.size() << 32);
    add(impl->key_set().raw_repr());  // which tells the kind of device too
    for (size_t i = 0; i < sizes.size(); ++i) add(sizes[i]), add(strides[i]);
  }

  bool add_text(PyObject* text) {
    Py_ssize_t size;
    const char* bytes = text ? PyUnicode_AsUTF8AndSize(text, &size) : nullptr;
    if (!bytes) return PyErr_Clear(), false;
    add(size);
    add_bytes(bytes, size);
    return true;
  }

  void add_bytes(const void* bytes, size_t size) {
    for (size_t at = 0; at < size && size_ <= kCapacity; at += 8) {
      uint64_t word = 0;
      std::memcpy(&word, static_cast<const char*>(bytes) + at, std::min<size_t>(8, size - at));
      add(word);
    }
  }

  static constexpr uint32_t kCapacity = 256;
  uint64_t words_[kCapacity];
  uint32_t size_ = 0;  // beyond the capacity for a call that does not fit
};

PyObject* make_key(Arguments given, bool exact) try {
  if (!PyTuple_Check(given[0]) || !PyDict_Check(given[1])) return misused();
  if (is_transformed()) Py_RETURN_NONE;
  Key key;
  key.needs_memory = PyList_CheckExact(given[2]);
  // The thread's dispatch keys tell of autocast and inference mode. They are stored as changes to the default.
  const c10::impl::PODLocalDispatchKeySet& local = c10::impl::raw_local_dispatch_key_set;
  key.add(2 * exact + c10::GradMode::is_enabled());
  key.add(local.included_);
  key.add(local.excluded_);
  if (!key.add(given[2], true) || !key.add_items(given[0], exact, 0)) Py_RETURN_NONE;
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(given[1], &position, &name, &value);) {
    if (!key.add(name, true) || !key.add(value, exact)) Py_RETURN_NONE;
  }
  return key.has_tensors ? key.finish() : Py_NewRef(Py_None);
} catch (const std::exception&) {
  Py_RETURN_NONE;
}

PyObject* call_key(Arguments given, Py_ssize_t count) { return count == 3 ? make_key(given, true) : misused(); }
PyObject* kind_key(Arguments given, Py_ssize_t count) { return count == 3 ? make_key(given, false) : misused(); }

PyObject* find(Arguments given, Py_ssize_t count) {
  if (count != 4 || !PyDict_Check(given[0])) return misused();
  Owned key(make_key(given + 1, true));
  PyObject* found = key ? PyDict_GetItemWithError(given[0], key) : nullptr;
  return found ? Py_NewRef(found) : PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

PyObject* call(Arguments given, Py_ssize_t count) {
  static PyObject* cache_name = PyUnicode_InternFromString("_cache");
  static PyObject* miss_name = PyUnicode_InternFromString("_call_anew");
  PyObject* pinned;
  if (count != 4) return misused();
  if (PyContextVar_Get(given[3], Py_None, &pinned) < 0) return nullptr;
  Owned request(pinned), cache(PyObject_GetAttr(given[0], cache_name));
  if (!cache) return nullptr;
  PyObject* arguments[] = {cache, given[1], given[2], request};
  Owned kernel(find(arguments, 4));
  if (!kernel) return nullptr;
  if (kernel == Py_None) return PyObject_VectorcallMethod(miss_name, given, 3, nullptr);
  return PyObject_Call(kernel, given[1], given[2]);
}

}  // namespace
