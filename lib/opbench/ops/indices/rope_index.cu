// get_rope_index: a block takes one row, a token a thread and step, and finds its runs by prefix sums.
// Grids are numbered through the batch, so a first launch counts each row's images and videos.
#include "opbench/blocks.cuh"
#include "rope_index_run.h"

using namespace opbench;

// The sum over this thread, those before it and all earlier steps.
__device__ __forceinline__ int64 running_sum(int64 value, int64& carried) {
  int64 total, sum = carried + block_scan(value, total);
  carried += total;
  return sum;
}

// `counts` is (batch, 2). The first launch writes each row's own; the second reads those of all rows before.
template <bool Counting>
__global__ void rope_index(const int64* __restrict__ types, const int64* __restrict__ image_grids,
                           const int64* __restrict__ video_grids, const float* __restrict__ seconds,
                           const int64* __restrict__ mask, int64* __restrict__ positions, int64* __restrict__ deltas,
                           int64 batch, int64 seq, int64 images, int64 videos, int64 merge, float tokens_per_second,
                           int64 spatial, int64* __restrict__ counts, bool* __restrict__ misfit) {
  __shared__ int64 kinds[513];  // of the tokens that are kept, after that of the last one before them
  __shared__ unsigned long long furthest;  // the end of any run that reaches past the start of the next
  if (!Counting && threadIdx.x == 0) furthest = 0;
  Runs<int64> runs{image_grids, video_grids, seconds, images, videos, merge, tokens_per_second};
  int64 row = blockIdx.x, kept_so_far = 0, sizes = 0, spans = 0;
  int64 images_seen = Counting ? 0 : counts[2 * row], videos_seen = Counting ? 0 : counts[2 * row + 1];
  int64 last_kind = kText;
  for (int64 first = 0; first < seq; first += blockDim.x) {
    int64 at = row * seq + first + threadIdx.x, kept_before = kept_so_far;
    bool inside = first + threadIdx.x < seq, kept = inside && (!mask || mask[at]);
    int64 kind = kept ? types[at] : kText, count = running_sum(kept, kept_so_far);
    if (threadIdx.x == 0) kinds[0] = last_kind;
    if (kept) kinds[count - kept_before] = kind;
    __syncthreads();
    bool starts = kept && (kind == kText || kind != kinds[count - kept_before - 1]);
    last_kind = kinds[kept_so_far - kept_before];
    int64 image = running_sum(starts && kind == kImage, images_seen) - 1;
    int64 video = running_sum(starts && kind == kVideo, videos_seen) - 1;
    if constexpr (!Counting) {
      Run run;
      bool found = kind == kText || runs.find(kind, kind == kImage ? image : video, run);
      int64 offset = count - 1 - (running_sum(starts ? run.size() : 0, sizes) - run.size());
      int64 span = run.span(spatial), start = running_sum(starts ? span : 0, spans) - span;
      if (starts && run.extent() > span) atomicMax(&furthest, (unsigned long long)(start + run.extent()));
      if (!found || (starts && offset != 0)) *misfit = true;
      if (inside) {
        positions[at] = kept ? start + run.time(offset / (run.rows * run.cols)) : 0;
        positions[batch * seq + at] = kept ? start + offset / run.cols % run.rows : 0;
        positions[2 * batch * seq + at] = kept ? start + offset % run.cols : 0;
      }
    }
  }
  __syncthreads();
  if (threadIdx.x) return;
  if constexpr (Counting) {
    counts[2 * row] = images_seen, counts[2 * row + 1] = videos_seen;
  } else {
    deltas[row] = max(spans, int64(furthest)) - kept_so_far;
    if (sizes != kept_so_far) *misfit = true;
  }
}
