// A stand-in for libcuda.so.1 with two GPUs. It is compiled against the real cuda.h, so its symbols,
// prototypes and constants are NVIDIA's, and it refuses what the driver's reference says is an error.
// It executes nothing: it records each launch of `probe` in test_cuda_driver.py.
#include <elf.h>

#include <cstring>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
#include <cuda.h>

struct CUctx_st { int device; };
struct CUmod_st { CUcontext context; std::string image; };
struct CUfunc_st { CUcontext context; unsigned shared_bytes_allowed; };

static CUctx_st contexts[2] = {{0}, {1}};
static bool initialised;
static thread_local std::vector<CUcontext> stack;

extern "C" {
double last_launch[15];
int modules_loaded;
int next_launch_status;
int context_depth() { return stack.size(); }
}

CUresult cuInit(unsigned flags) { return (initialised = !flags) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES ? "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
  *device = 100 + ordinal;
  return ordinal == 0 || ordinal == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = device == 100 ? 9 : 8;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = device == 100 ? 0 : 6;
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (device != 100 && device != 101) return CUDA_ERROR_INVALID_DEVICE;
  *context = &contexts[device - 100];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = stack.back();
  stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  auto* header = static_cast<const Elf64_Ehdr*>(image);
  if (std::memcmp(image, ELFMAG, SELFMAG) || header->e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
  std::string bytes(static_cast<const char*>(image), header->e_shoff);
  const char* architecture = stack.back()->device == 0 ? "sm_90" : "sm_86";
  if (bytes.find(architecture) == std::string::npos) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *module = new CUmod_st{stack.back(), bytes};
  ++modules_loaded;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  std::string section = std::string(".text.") + name + '\0';
  if (module->image.find(section) == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  *function = new CUfunc_st{module->context, 48 * 1024};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->shared_bytes_allowed = value;
  return CUDA_SUCCESS;
}

template <class T> static double read(void* parameter) { return *static_cast<T*>(parameter); }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void** parameters, void** extra) {
  if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (function->context != stack.back()) return CUDA_ERROR_INVALID_HANDLE;
  if (extra || !grid_x || shared_bytes > function->shared_bytes_allowed) return CUDA_ERROR_INVALID_VALUE;
  double record[] = {
      1.0 * stack.back()->device, 1.0 * grid_x, 1.0 * grid_y, 1.0 * grid_z, 1.0 * block_x, 1.0 * block_y,
      1.0 * block_z, 1.0 * shared_bytes, 1.0 * reinterpret_cast<uintptr_t>(stream),
      read<uintptr_t>(parameters[0]), read<bool>(parameters[1]), read<int>(parameters[2]),
      read<long long>(parameters[3]), read<float>(parameters[4]), read<uintptr_t>(parameters[5])};
  std::memcpy(last_launch, record, sizeof record);
  return CUresult(next_launch_status);
}
