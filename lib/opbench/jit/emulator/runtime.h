// What the emulated kernel, the runtime and cuda.py share.
#pragma once
#include <cstddef>
#include <cstdint>

namespace emulator {

constexpr int kWarpSize = 32;

struct Index { unsigned x, y, z; };
struct Span { uintptr_t start, stop; };

struct Launch {
  const char* (*entry)(const char* arguments);
  const char* arguments;
  Index grid, block;
  size_t shared_bytes;
  const Span* spans;
  size_t span_count;
};

struct Fault {
  char message[256];
  Index block, thread;
  size_t code_offset;
  size_t stray_address, stray_size;
};

struct Place { Index thread, block, block_size, grid_size; };

// The lanes that met at a warp operation, and the value that each brought.
struct Meeting { unsigned lanes; uint64_t values[kWarpSize]; };

extern Place place;
alignas(1024) extern char dynamic_shared[227 * 1024];

int lane();
// Waits for the block. Returns how many threads passed a true predicate, and `threads` how many came.
int sync_block(bool predicate, int* threads);
// Waits for the lanes of `mask` that have not returned.
Meeting meet(unsigned mask, uint64_t value);
void check_access(const void* address, size_t size, bool write, bool atomic);
[[noreturn]] void fail(const char* message);

}  // namespace emulator
