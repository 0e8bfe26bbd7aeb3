// The CUDA emulator's runtime. It is linked into each emulated kernel's library.
#include "memory_checks.h"

namespace emulator {

static Index unravel(uint64_t flat, Index size) {
  return {unsigned(flat % size.x), unsigned(flat / size.x % size.y), unsigned(flat / size.x / size.y)};
}

static void run_grid() {
  map_memory();
  place.grid_size = launch->grid;
  place.block_size = launch->block;
  thread_count = launch->block.x * launch->block.y * launch->block.z;
  for (int thread = 0; thread < thread_count; ++thread) threads[thread].index = unravel(thread, launch->block);
  uint64_t blocks = uint64_t(launch->grid.x) * launch->grid.y * launch->grid.z;
  // Last block first: a GPU promises no order, and a kernel that counts on the obvious one should fail.
  for (uint64_t block = blocks; block-- > 0 && !failed;) {
    place.block = unravel(block, launch->grid);
    static_shared.poison();
    launch_shared.poison();
    run_block();
  }
}

}  // namespace emulator

// Returns 0, or 1 with `report` filled in.
extern "C" __attribute__((visibility("default"))) int opbench_emulate(const emulator::Launch* request,
                                                                      emulator::Fault* report) {
  using namespace emulator;
  if (!allocate_stacks()) {
    std::snprintf(report->message, sizeof report->message, "no memory for the emulator's stacks");
    return 1;
  }
  launch = request;
  fault = report;
  failed = false;
  run_grid();
  launch = nullptr;
  return failed;
}
