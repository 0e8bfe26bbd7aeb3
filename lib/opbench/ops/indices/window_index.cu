// get_window_index: a thread works out one token's place. A window's first token also writes its bound.
#include "opbench/blocks.cuh"

using namespace opbench;

// `table` has a row for each image: its first token, its first window, and a frame's rows and columns.
__global__ void window_index(int64* __restrict__ order, int* __restrict__ bounds, const int64* __restrict__ table,
                             int64 images, int64 tokens, int64 side, int64 merge) {
  for (int64 token = int64(blockIdx.x) * blockDim.x + threadIdx.x; token < tokens;
       token += int64(gridDim.x) * blockDim.x) {
    const int64* image = table + 4 * last_at_most(table, images, 4, token);
    int64 rows = image[2], cols = image[3], number = token - image[0];
    int64 frame = number / (rows * cols), row = number / cols % rows, col = number % cols;
    int64 top = row / side * side, left = col / side * side;
    int64 height = min(side, rows - top), width = min(side, cols - left);
    int64 start = image[0] + (frame * rows + top) * cols + left * height;
    order[start + (row - top) * width + col - left] = token;
    if (row != top || col != left) continue;
    int64 down = (rows + side - 1) / side, across = (cols + side - 1) / side;
    bounds[image[1] + (frame * down + top / side) * across + left / side + 1] = (start + height * width) * merge * merge;
    if (token == 0) bounds[0] = 0;
  }
}
