// get_rope_index on the CPU: one pass over the tokens.
#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "rope_index_run.h"

void rope_index(const int64_t* types, const int64_t* image_grids, const int64_t* video_grids, const float* seconds,
                const int64_t* mask, int64_t* positions, int64_t* deltas, int64_t batch, int64_t seq, int64_t images,
                int64_t videos, int64_t merge, float tokens_per_second, int64_t spatial) {
  Runs<int64_t> runs{image_grids, video_grids, seconds, images, videos, merge, tokens_per_second};
  int64_t *times = positions, *heights = times + batch * seq, *widths = heights + batch * seq;
  int64_t images_seen = 0, videos_seen = 0;
  auto require = [](bool fits) { if (!fits) throw std::invalid_argument("the token types do not fit the grids"); };
  for (int64_t row = 0; row < batch; ++row) {
    int64_t next = 0, furthest = 0, masked = 0, at = row * seq, end = at + seq, before = kText;
    auto pass_masked = [&] {
      for (; mask && at < end && !mask[at]; ++at, ++masked) times[at] = heights[at] = widths[at] = 0;
    };
    for (pass_masked(); at < end; pass_masked()) {
      int64_t kind = types[at];
      if (kind == kText) {
        times[at] = heights[at] = widths[at] = next++;
        ++at, before = kText;
        continue;
      }
      Run run;
      require(kind != before && runs.find(kind, kind == kImage ? images_seen++ : videos_seen++, run));
      for (int64_t frame = 0; frame < run.frames; ++frame) {
        int64_t time = next + run.time(frame);
        for (int64_t height = next; height < next + run.rows; ++height) {
          for (int64_t width = next; width < next + run.cols; ++width, ++at) {
            pass_masked();
            require(at < end && types[at] == kind);
            times[at] = time, heights[at] = height, widths[at] = width;
          }
        }
      }
      furthest = std::max<int64_t>(furthest, next + run.extent());
      next += run.span(spatial), before = kind;
    }
    deltas[row] = std::max(next, furthest) - (seq - masked);
  }
}
