// rot_pos_emb: a thread writes N neighbouring angles of one patch. They may span its row's and its column's.
#include "opbench/blocks.cuh"

using namespace opbench;

// `table` has a row for each image: its first patch, height and width.
template <class T, int N>
__global__ void rot_pos_emb(const T* __restrict__ inv_freq, T* __restrict__ out, const int64* __restrict__ table,
                            int64 images, int64 patches, int64 width, int64 merge) {
  int64 packs = width / N, freqs = width / 2;
  for (int64 item = int64(blockIdx.x) * blockDim.x + threadIdx.x; item < patches * packs;
       item += int64(gridDim.x) * blockDim.x) {
    int64 patch = item / packs, first = (item - patch * packs) * N;
    const int64* image = table + 3 * last_at_most(table, images, 3, patch);
    int64 number = (patch - image[0]) % (image[1] * image[2]), across = image[2] / merge;
    int64 square = number / (merge * merge), corner = number % (merge * merge);
    float row = square / across * merge + corner / merge, col = square % across * merge + corner % merge;
    Floats<N> angles;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      bool of_row = first + i < freqs;
      angles[i] = (of_row ? row : col) * float(inv_freq[first + i - (of_row ? 0 : freqs)]);
    }
    store(out + item * N, angles);
  }
}
