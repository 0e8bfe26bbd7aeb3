// Appended to every kernel: checks the signature stated in Python, and unpacks arguments on the host.
#pragma once

#ifdef __CUDACC_RTC__
#define OPBENCH_ABI_FUNCTION __host__ __device__
#else
#define OPBENCH_ABI_FUNCTION
#endif

namespace opbench_abi {

// The codes of signature.py.
template <class T> struct Code { static constexpr char value = 'x'; };
template <class T> struct Code<T*> { static constexpr char value = 'P'; };
template <> struct Code<bool> { static constexpr char value = '?'; };
template <> struct Code<char> { static constexpr char value = 'b'; };
template <> struct Code<signed char> { static constexpr char value = 'b'; };
template <> struct Code<unsigned char> { static constexpr char value = 'B'; };
template <> struct Code<short> { static constexpr char value = 'h'; };
template <> struct Code<unsigned short> { static constexpr char value = 'H'; };
template <> struct Code<int> { static constexpr char value = 'i'; };
template <> struct Code<unsigned> { static constexpr char value = 'I'; };
template <> struct Code<long> { static constexpr char value = sizeof(long) == 8 ? 'q' : 'i'; };
template <> struct Code<long long> { static constexpr char value = 'q'; };
template <> struct Code<unsigned long> { static constexpr char value = sizeof(long) == 8 ? 'Q' : 'I'; };
template <> struct Code<unsigned long long> { static constexpr char value = 'Q'; };
template <> struct Code<float> { static constexpr char value = 'f'; };
template <> struct Code<double> { static constexpr char value = 'd'; };

template <char... Stated, class... Parameters>
OPBENCH_ABI_FUNCTION constexpr bool takes(void (*)(Parameters...)) {
  if constexpr (sizeof...(Stated) != sizeof...(Parameters)) {
    return false;
  } else {
    return ((Stated == Code<Parameters>::value) && ...);
  }
}

}  // namespace opbench_abi

#ifndef __CUDACC_RTC__
#include <cstdio>
#include <exception>
#include <utility>

namespace opbench_abi {

template <class T> T unpack(const char* slot) {
  T value;
  __builtin_memcpy(&value, slot, sizeof value);
  return value;
}

template <class... Parameters, std::size_t... Index>
void apply(void (*function)(Parameters...), const char* slots, std::index_sequence<Index...>) {
  function(unpack<Parameters>(slots + 8 * Index)...);
}

// Returns null, or the message of the exception that the function threw.
template <class... Parameters> const char* call(void (*function)(Parameters...), const char* slots) {
  static thread_local char message[1024];
  try {
    apply(function, slots, std::index_sequence_for<Parameters...>{});
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    return message;
  } catch (...) {
    return "threw an exception";
  }
}

}  // namespace opbench_abi
#endif
