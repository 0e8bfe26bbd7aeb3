// get_window_index on the CPU.
#include <algorithm>
#include <cstdint>

struct Image { int64_t first_token, first_window, rows, cols; };

void window_index(int64_t* order, int32_t* bounds, uint64_t table, int64_t images, int64_t tokens, int64_t side,
                  int64_t merge) {
  const Image* image = reinterpret_cast<const Image*>(table);
  int64_t written = 0;
  *bounds++ = 0;
  for (const Image* last = image + images; image < last; ++image) {
    auto [first_token, first_window, rows, cols] = *image;
    int64_t end = image + 1 < last ? image[1].first_token : tokens;
    for (int64_t frame = first_token; frame < end; frame += rows * cols) {
      for (int64_t top = 0; top < rows; top += side) {
        for (int64_t left = 0; left < cols; left += side) {
          int64_t bottom = std::min(top + side, rows), right = std::min(left + side, cols);
          for (int64_t row = top; row < bottom; ++row) {
            for (int64_t col = left; col < right; ++col) order[written++] = frame + row * cols + col;
          }
          *bounds++ = written * merge * merge;
        }
      }
    }
  }
}
