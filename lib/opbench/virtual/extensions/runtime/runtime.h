// What the files of the stand-in runtime share. Like CUDA's static runtime, it is linked into each extension.
#pragma once
#include <c10/core/Stream.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cuda_runtime_api.h>

// Raises `Unsupported` in Python. Returns an error code only where nothing could catch that.
extern "C" cudaError_t opbench_unimplemented(const char* what);

namespace opbench {

inline c10::Device gpu() { return {c10::kCUDA, 0}; }

// The virtual GPU's streams and events.
inline const c10::impl::DeviceGuardImplInterface& backend() { return *c10::impl::getDeviceGuardImpl(c10::kCUDA); }

// A stream's handle is its number.
inline cudaStream_t handle_of(c10::Stream stream) { return reinterpret_cast<cudaStream_t>(stream.id()); }
inline c10::Stream stream_of(cudaStream_t handle) {
  return c10::Stream(c10::Stream::UNSAFE, gpu(), reinterpret_cast<c10::StreamId>(handle));
}

}  // namespace opbench
