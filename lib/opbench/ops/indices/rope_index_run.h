// For get_rope_index's CPU and CUDA kernels: a run of tokens. A text token is a run of one.
#pragma once

#ifdef __CUDACC_RTC__
#define RUN_FUNCTION __device__
#else
#define RUN_FUNCTION
#endif

enum Kind { kText, kImage, kVideo };

struct Run {
  long long frames = 1, rows = 1, cols = 1;
  float interval = 1;  // in positions, from one frame to the next

  RUN_FUNCTION long long size() const { return frames * rows * cols; }
  RUN_FUNCTION long long time(long long frame) const { return (long long)(float(frame) * interval); }

  RUN_FUNCTION long long side() const { return rows > cols ? rows : cols; }

  // From its first position to one past its largest.
  RUN_FUNCTION long long extent() const { return time(frames - 1) + 1 > side() ? time(frames - 1) + 1 : side(); }

  // How far the position moves on.
  RUN_FUNCTION long long span(bool spatial) const { return spatial ? side() : extent(); }
};

template <class Int> struct Runs {
  const Int *image_grids, *video_grids;
  const float* seconds;
  long long images, videos, merge;
  float tokens_per_second;

  // Sets `run` to that of the image or video with this number, from 0. False if there is no usable one.
  RUN_FUNCTION bool find(long long kind, long long number, Run& run) const {
    if ((kind != kImage && kind != kVideo) || number >= (kind == kImage ? images : videos)) return false;
    const Int* grid = (kind == kImage ? image_grids : video_grids) + 3 * number;
    float interval = kind == kImage ? 1 : (seconds ? seconds[number] : 1) * tokens_per_second;
    if (grid[0] < 1 || grid[1] < merge || grid[2] < merge || double(grid[0]) * grid[1] * grid[2] >= 0x1p31) return false;
    if (!(interval >= 0 && interval < 0x1p31f)) return false;
    run = {grid[0], grid[1] / merge, grid[2] / merge, interval};
    return true;
  }
};
