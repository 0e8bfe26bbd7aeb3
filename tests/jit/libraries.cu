// Kernels that use NVIDIA's device libraries. All take (const float* x, float* out), in one block of 128 threads.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <mma.h>

#include <cassert>
#include <cstdio>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

namespace cg = cooperative_groups;
using namespace nvcuda;

enum { kScan, kSort, kGroups, kMatmul, kNarrow, kMath, kPrint, kAssert, kUnimplemented };

__device__ __noinline__ double cube(double x) { return pow(x, 3.0); }

template <int Which> __global__ void use(const float* x, float* out) {
  const int t = threadIdx.x;
  if constexpr (Which == kScan) {
    using Scan = cub::BlockScan<float, 128>;
    __shared__ typename Scan::TempStorage storage;
    Scan(storage).InclusiveSum(x[t], out[t]);
  } else if constexpr (Which == kSort) {
    using Sort = cub::BlockRadixSort<float, 128, 2>;
    __shared__ typename Sort::TempStorage storage;
    float keys[2] = {x[2 * t], x[2 * t + 1]};
    Sort(storage).Sort(keys);
    out[2 * t] = keys[0], out[2 * t + 1] = keys[1];
  } else if constexpr (Which == kGroups) {
    const auto block = cg::this_thread_block();
    out[t] = cg::reduce(cg::tiled_partition<8>(block), x[t], cg::plus<float>());
    out[128 + t] = cg::reduce(cg::tiled_partition<64>(block), x[t], cg::plus<float>());
  } else if constexpr (Which == kMatmul) {
    __shared__ __align__(32) half tile[256];
    tile[t] = x[t], tile[128 + t] = x[128 + t];
    __syncthreads();
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> b;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> c;
    wmma::fill_fragment(c, 1.0f);
    wmma::load_matrix_sync(a, tile, 16);
    wmma::load_matrix_sync(b, tile, 16);
    wmma::mma_sync(c, a, b, c);
    if (t < 32) wmma::store_matrix_sync(out, c, 16, wmma::mem_row_major);
  } else if constexpr (Which == kNarrow) {
    const half2 pair = __floats2half2_rn(x[t], x[t]);
    out[t] = __high2float(__hmul2(pair, pair));
    out[128 + t] = float(__nv_fp8_e4m3(x[t]));
  } else if constexpr (Which == kMath) {
    out[t] = sinf(1e6f * x[t]);
    out[128 + t] = cube(x[t]) + erff(x[t]);
  } else if constexpr (Which == kPrint) {
    if (t == 3) printf("%d %5.2f %s %llx%%\n", t, 1.5f, "text", 1ull << 40);
  } else if constexpr (Which == kAssert) {
    assert(t < 100);
  } else {
    if (*x > 0) asm volatile("vadd.u32.u32.u32 %0, %0, %0;" : "+r"(*(unsigned*)out));
  }
}
