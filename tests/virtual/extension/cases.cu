// One function for each case of test_extensions.py, since a build takes most of a minute.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cooperative_groups.h>
#include <cublas_v2.h>
#include <torch/extension.h>

using torch::Tensor;

template <class T>
__global__ void scale_kernel(const T* __restrict__ x, T* y, float factor, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = T(factor * float(x[i]));  // the store
}

// It looks at no error code.
Tensor scale(Tensor x, int64_t excess, int64_t rows) {
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  Tensor y = torch::empty({x.numel() - excess}, x.options());
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "scale", [&] {
    scale_kernel<<<dim3((x.numel() + 31) / 32, rows), 32, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), FACTOR, x.numel());
  });
  return y;
}

struct Job {
  int n;
  const float* const* rows;
  float* sums;
};
__constant__ float weights[2];
__device__ int launches;

__global__ void weigh_kernel(Job job) {
  if (threadIdx.x == 0) ++launches;
  if (threadIdx.x < job.n) job.sums[threadIdx.x] = weights[0] * job.rows[0][threadIdx.x] + weights[1] * job.rows[1][threadIdx.x];
}

// Through a struct, a table of pointers and variables, on a stream of its own.
std::tuple<Tensor, int> weigh(Tensor a, Tensor b) {
  Tensor sums = torch::empty_like(a);
  const float *rows[] = {a.data_ptr<float>(), b.data_ptr<float>()}, values[] = {2, 5};
  const float** table;
  cudaStream_t stream;
  cudaEvent_t done;
  C10_CUDA_CHECK(cudaStreamCreate(&stream));
  C10_CUDA_CHECK(cudaEventCreate(&done));
  C10_CUDA_CHECK(cudaMalloc(&table, sizeof rows));
  C10_CUDA_CHECK(cudaMemcpyAsync(table, rows, sizeof rows, cudaMemcpyHostToDevice, stream));
  C10_CUDA_CHECK(cudaMemcpyToSymbol(weights, values, sizeof values));
  const cudaLaunchConfig_t how{dim3(1), dim3(32), 0, stream};
  C10_CUDA_CHECK(cudaLaunchKernelEx(&how, weigh_kernel, Job{int(a.numel()), table, sums.data_ptr<float>()}));
  C10_CUDA_CHECK(cudaEventRecord(done, stream));
  C10_CUDA_CHECK(cudaEventSynchronize(done));
  C10_CUDA_CHECK(cudaEventDestroy(done));
  C10_CUDA_CHECK(cudaFree(table));
  int count;
  C10_CUDA_CHECK(cudaMemcpyFromSymbol(&count, launches, sizeof count));
  return {sums, count};
}

__global__ void stage_kernel(float* y, int last) {
  extern __shared__ float staged[];
  if (threadIdx.x == 0) staged[last] = 7;
  __syncthreads();
  if (threadIdx.x == 1) *y = staged[last];
}

void stage(Tensor y, int bytes, int allowed) {
  C10_CUDA_CHECK(cudaFuncSetAttribute(stage_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, allowed));
  stage_kernel<<<1, 32, bytes>>>(y.data_ptr<float>(), bytes / 4 - 1);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

__global__ void rotate_kernel(int* written, int* read) {
  if (threadIdx.x == 0) written[blockIdx.x] = blockIdx.x;
  cooperative_groups::this_grid().sync();
  if (threadIdx.x == 0) read[blockIdx.x] = written[(blockIdx.x + 1) % gridDim.x];
}

// In as many blocks as can run at once, and `more`.
Tensor rotate(int more) {
  int each;
  C10_CUDA_CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, rotate_kernel, 1024, 0));
  const int blocks = each * at::cuda::getCurrentDeviceProperties()->multiProcessorCount + more;
  Tensor both = torch::empty({2, blocks}, torch::dtype(torch::kInt).device(torch::kCUDA));
  int *written = both.data_ptr<int>(), *read = written + blocks;
  void* arguments[] = {&written, &read};
  C10_CUDA_CHECK(cudaLaunchCooperativeKernel(rotate_kernel, blocks, 1024, arguments));
  return both[1];
}

void clear(Tensor y, int64_t bytes) { cudaMemsetAsync(y.data_ptr(), 0, bytes, at::cuda::getCurrentCUDAStream()); }

std::tuple<std::string, size_t, int> describe() {
  const cudaDeviceProp& card = *at::cuda::getCurrentDeviceProperties();
  int shared;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
  return {card.name, card.totalGlobalMem, shared};
}

std::vector<std::string> errors() {
  void* memory;
  cudaMalloc(&memory, size_t(1) << 50);
  return {cudaGetErrorName(cudaPeekAtLastError()), cudaGetErrorString(cudaGetLastError()), cudaGetErrorName(cudaGetLastError())};
}

void call_cublas() {
  cublasHandle_t handle;
  cublasCreate(&handle);
}

TORCH_LIBRARY(opbench_test_extension, library) { library.def("scale", &scale); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("scale", torch::wrap_pybind_function(scale));
  module.def("weigh", weigh).def("stage", stage).def("rotate", rotate).def("clear", clear);
  module.def("describe", describe).def("errors", errors).def("call_cublas", call_cublas);
  module.def("take_handle", [] { at::cuda::getCurrentCUDABlasHandle(); });
  module.def("take_memory", [] { c10::cuda::CUDACachingAllocator::raw_alloc(4); });
}
