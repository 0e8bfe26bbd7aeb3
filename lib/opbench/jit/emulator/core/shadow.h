// The record of who last touched each byte, from which races are found.
#pragma once
#include "base.h"

namespace ptx {

struct Access {
  static constexpr u32 kInFlight = ~0u;  // the time of a cp.async that has not been waited for

  u32 time;  // of the launch's logical clock, which also tells the block. 0: no access
  u32 thread : 10, pc : 20;
  u32 is_strong : 1;
  u32 is_silent : 1;  // a read, or a write of the value that was there
};

// The last plain write, and two of the reads and strong writes since.
struct Cell {
  Access write, first, other;
};

// Each page has a cell for as many bytes as its narrowest access took.
class Shadow {
 public:
  struct Cells {
    Cell *first, *last;
    u32 bytes;  // of each
  };

  // `size` is a power of two, and divides `offset`.
  Cells at(u64 offset, u32 size) {
    if (offset / kPageBytes >= pages_.size()) pages_.resize(offset / kPageBytes + 1);
    Page& page = pages_[offset / kPageBytes];
    if (size < 1u << page.shift) refine(page, __builtin_ctz(size));
    Cell* first = page.cells.get() + (offset % kPageBytes >> page.shift);
    return {first, first + (size >> page.shift), 1u << page.shift};
  }

 private:
  static constexpr u32 kPageBytes = 1024;

  struct Page {
    std::unique_ptr<Cell[]> cells;
    int shift = 31;
  };

  [[gnu::noinline]] static void refine(Page& page, int shift) {
    auto finer = std::make_unique<Cell[]>(kPageBytes >> shift);
    for (u32 i = 0; page.cells && i < kPageBytes >> shift; ++i) finer[i] = page.cells[i >> (page.shift - shift)];
    page = {std::move(finer), shift};
  }

  vector<Page> pages_;
};

}  // namespace ptx
