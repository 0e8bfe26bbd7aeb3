// Kernels that share memory between threads or blocks. Each is sound with `Fault` 0, and otherwise has one fault.
// All take (int* data, float* out), and a comment marks each line that a message must name.
#include <cuda/barrier>
#include <cuda_pipeline.h>


// The last block to finish sums the others' results.
template <int Fault> __global__ void last_block(int* data, float* out) {
  __shared__ bool is_last;
  if (threadIdx.x == 0) {
    out[1 + blockIdx.x] = blockIdx.x + 1;
    if (Fault != 1) __threadfence();
    is_last = atomicAdd(data, 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last && threadIdx.x < gridDim.x) atomicAdd(out, out[1 + threadIdx.x]);  // last_block
  if (is_last && threadIdx.x == 0) *data = 0;
}

// Every thread takes one lock, so lanes of a warp wait for each other.
template <int Fault> __global__ void locked(int* data, float* out) {
  if (Fault != 1) while (atomicCAS(data, 0, 1)) {}
  __threadfence();
  *out += 1;  // locked
  if (Fault != 2) __threadfence();
  if (Fault != 1) atomicExch(data, 0);
}

// Each block waits for the one before it, which the emulator starts later.
template <int Fault> __global__ void chained(int* data, float* out) {
  if (threadIdx.x) return;
  volatile int* flags = data;
  float before = 0;
  if (blockIdx.x || Fault == 1) {
    while (!flags[blockIdx.x]) {}  // chained
    before = out[blockIdx.x];
  }
  out[blockIdx.x + 1] = before + 1;
  __threadfence();
  data[blockIdx.x + 1] = 1;
}

template <int Fault> __global__ void one_value(int* data, float* out) {
  *out = Fault == 1 ? blockIdx.x + 1 : Fault == 2 ? threadIdx.x + 1 : 7;  // one_value
  out[1 + blockIdx.x] = *(volatile float*)out;
}

// A float maximum by compare-and-swap, from a first guess that is read plainly.
template <int Fault> __global__ void maximum(int* data, float* out) {
  const float own = blockIdx.x * blockDim.x + threadIdx.x;
  int seen = *(int*)out, assumed;
  do {
    assumed = seen;
    seen = atomicCAS((int*)out, assumed, __float_as_int(fmaxf(own, __int_as_float(assumed))));
  } while (seen != assumed);
}

template <int Fault> __global__ void shared_total(int* data, float* out) {
  __shared__ float total;
  if (threadIdx.x == 0 && Fault != 2) total = 0;
  if (Fault != 1) __syncthreads();
  atomicAdd(&total, 1);  // shared_total
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}

// Only the first 40 elements are written. The others are read, and dropped unless there is a fault.
template <int Fault> __global__ void partly_written(int* data, float* out) {
  __shared__ float tile[64];
  if (threadIdx.x < 40) tile[threadIdx.x] = 1;
  __syncthreads();
  const float value = fmaxf(((volatile float*)tile)[threadIdx.x], 0);  // partly_written
  if (blockIdx.x == 0 && (Fault == 1 || threadIdx.x < 40 + *data)) out[threadIdx.x] = value;
}

template <int Fault> __global__ void copied(int* data, float* out) {
  __shared__ int tile[64];
  __pipeline_memcpy_async(tile + threadIdx.x, data + threadIdx.x, 4);
  __pipeline_commit();
  __pipeline_wait_prior(Fault == 1);
  if (Fault != 2) __syncthreads();
  out[blockIdx.x * 64 + threadIdx.x] = tile[63 - threadIdx.x] + 1;  // copied
}

template <int Fault> __global__ void around_barrier(int* data, float* out) {
  if (Fault == 0 && threadIdx.x >= 40) return;
  if (Fault == 0 || threadIdx.x < 40) __syncthreads();  // around_barrier
  if (Fault == 2) {
    data[threadIdx.x] = 0;
    __syncthreads();  // around_barrier
  }
  out[blockIdx.x * 64 + threadIdx.x] = 1;
}

// Lanes 20 and up have exited. Only a faulty kernel uses what it shuffles from them.
template <int Fault> __global__ void short_warp(int* data, float* out) {
  if (threadIdx.x >= 20) return;
  const float next = __shfl_down_sync(~0u, 1.0f + *data, 4);  // short_warp
  out[blockIdx.x * 64 + threadIdx.x] = Fault == 1 || threadIdx.x < 16 ? next : 0;
}

// The lanes of a warp meet at different calls of __syncwarp.
template <int Fault> __global__ void two_branches(int* data, float* out) {
  __shared__ volatile float pad[64];
  __shared__ float tile[64];
  if (threadIdx.x % 2) {
    tile[threadIdx.x] = 1;
    __syncwarp();
    pad[threadIdx.x] = 0;
  } else {
    pad[threadIdx.x] = 0;
    __syncwarp();
    out[blockIdx.x * 64 + threadIdx.x] = tile[threadIdx.x + 1];
  }
}

template <int Fault> __global__ void memory_barrier(int* data, float* out) {
  __shared__ cuda::barrier<cuda::thread_scope_block> ready;
  __shared__ float tile[64];
  if (threadIdx.x == 0) init(&ready, blockDim.x);
  __syncthreads();
  tile[threadIdx.x] = 1;
  auto token = ready.arrive();
  if (Fault != 1) ready.wait(static_cast<decltype(token)&&>(token));
  out[blockIdx.x * 64 + threadIdx.x] = tile[63 - threadIdx.x];  // memory_barrier
}

// The first warp produces and the second consumes, through a named barrier.
template <int Fault> __global__ void named_barrier(int* data, float* out) {
  __shared__ float tile[32];
  if (threadIdx.x < 32) {
    if (Fault != 1) tile[threadIdx.x] = 1;
    asm volatile("bar.arrive 1, 64;" ::: "memory");
    if (Fault == 1) tile[threadIdx.x] = 1;
  } else {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    out[blockIdx.x * 64 + threadIdx.x] = tile[threadIdx.x - 32];  // named_barrier
  }
}

// Some threads leave the loop a round early, and go on to an atomic.
template <int Fault> __global__ void uneven_loop(int* data, float* out) {
  float sum = 0;
  for (int i = threadIdx.x; i < (Fault ? 100 : 128) + *data; i += 64) sum += __syncthreads_or(1);  // uneven_loop
  atomicAdd(out, sum);
}

// A long loop over volatile loads is no deadlock.
template <int Fault> __global__ void long_read(int* data, float* out) {
  if (threadIdx.x || blockIdx.x) return;
  int sum = 1;
#pragma unroll 1
  for (int i = 0; i < 300000; ++i) sum += ((volatile int*)data)[i];
  *out = sum;
}
