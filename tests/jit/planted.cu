// A sound kernel for each `Fault` of 0, and the same kernel with one fault planted for the others.

enum { kSound, kNoBarrierAfterWrite, kNoBarrierAfterRead, kMisaligned, kStorePastEnd, kLoadBeforeStart,
       kDivergentShuffle, kNoWarpBarrier, kUnwrittenShared };

// out[i] = 2 * x[n - 1 - i] within each block of 64, by a needlessly roundabout way.
template <int Fault> __global__ void reverse(const float* x, float* out, int n) {
  __shared__ float tile[64], spare[64];
  int t = threadIdx.x, i = blockIdx.x * 64 + t;
  float4 four = *reinterpret_cast<const float4*>(x + i / 4 * 4 + (Fault == kMisaligned));  // misaligned
  tile[t] = t % 4 == 0 ? four.x + 0 * (four.y + four.z + four.w) : x[i - (Fault == kLoadBeforeStart) * 2];  // before start
  if (Fault != kNoBarrierAfterWrite) __syncthreads();
  float value = tile[63 - t];  // early read
  if (Fault != kNoBarrierAfterRead) __syncthreads();
  tile[t] = value;  // early write
  if (Fault != kNoWarpBarrier) __syncwarp();
  value = tile[t ^ 1];
  if (Fault != kDivergentShuffle || t % 2) value = __shfl_xor_sync(0xffffffff, value, 1);  // divergent
  __syncthreads();
  if (Fault == kUnwrittenShared) {
    if (n < 0) spare[t] = 0;
    value += spare[t];  // unwritten
  }
  out[i + (Fault == kStorePastEnd)] = 2 * value;  // past end
}
