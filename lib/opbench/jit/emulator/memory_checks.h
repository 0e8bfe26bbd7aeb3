// Checks every memory access of a kernel: in bounds, aligned, and free of races in shared memory.
#pragma once
#include <link.h>

#include <vector>

#include "scheduler.h"

namespace emulator {

struct Access { uint64_t time; int thread; };

// A write races with any unordered read. Of those, the last one, the last by another thread and
// the last by another warp are enough to find one.
struct History { Access write, read, read_by_other_thread, read_by_other_warp; bool atomic; };

struct SharedMemory {
  uintptr_t start;
  size_t bytes;
  std::vector<History> history;  // one for each byte

  void reset(void* memory, size_t size) {
    start = reinterpret_cast<uintptr_t>(memory);
    bytes = size;
    if (history.size() < size) history.resize(size);
  }
  // A GPU leaves shared memory as the last block did. These bytes are NaN in every float type.
  void poison() { std::memset(reinterpret_cast<void*>(start), 0xff, bytes); }
  bool holds(uintptr_t address, size_t size) const { return address >= start && address + size <= start + bytes; }
};

alignas(1024) char dynamic_shared[227 * 1024];
static SharedMemory static_shared, launch_shared;
static Span library;  // constants, __device__ variables and the runtime's own data

// `__shared__` is `thread_local` here, so the library's thread-local block is its shared memory.
static thread_local volatile char allocate_thread_locals;

static int find_own_segments(dl_phdr_info* info, size_t, void*) {
  Span loaded = {UINTPTR_MAX, 0};
  size_t thread_local_bytes = 0;
  for (int i = 0; i < info->dlpi_phnum; ++i) {
    const auto& segment = info->dlpi_phdr[i];
    if (segment.p_type == PT_TLS) thread_local_bytes = segment.p_memsz;
    if (segment.p_type != PT_LOAD) continue;
    loaded.start = std::min<uintptr_t>(loaded.start, info->dlpi_addr + segment.p_vaddr);
    loaded.stop = std::max<uintptr_t>(loaded.stop, info->dlpi_addr + segment.p_vaddr + segment.p_memsz);
  }
  uintptr_t own = reinterpret_cast<uintptr_t>(&place);
  if (own < loaded.start || own >= loaded.stop) return 0;
  library = loaded;
  library_base = info->dlpi_addr;
  static_shared.reset(info->dlpi_tls_data, thread_local_bytes);
  return 1;
}

static void map_memory() {
  allocate_thread_locals = 0;
  dl_iterate_phdr(find_own_segments, nullptr);
  launch_shared.reset(dynamic_shared, launch->shared_bytes);
}

static bool unordered(Access earlier) {
  if (earlier.time < block_synced_at || earlier.thread == running) return false;
  int warp = running / kWarpSize;
  return earlier.thread / kWarpSize != warp || earlier.time >= warp_synced_at[warp];
}

[[noreturn]] static void fail_race(const void* code, const char* does, Access earlier, const char* did) {
  fail_at(code, "missing barrier: thread %d %s shared memory that thread %d %s, with no __syncthreads() between",
          running, does, earlier.thread, did);
}

// Two writes alone are let through: many threads may set one flag to one value.
static void check_race(History& history, bool write, bool atomic, const void* code) {
  Access now = {ticks, running};
  if ((!write || atomic) && !(atomic && history.atomic) && unordered(history.write)) {
    fail_race(code, "reads", history.write, "wrote");
  }
  if (write) {
    for (Access read : {history.read, history.read_by_other_thread, history.read_by_other_warp}) {
      if (unordered(read)) fail_race(code, "overwrites", read, "read");
    }
    history.write = now;
    history.atomic = atomic;
    return;
  }
  if (history.read.thread != running) history.read_by_other_thread = history.read;
  if (history.read.thread / kWarpSize != running / kWarpSize) history.read_by_other_warp = history.read;
  history.read = now;
}

static bool within(Span span, uintptr_t address, size_t size) {
  return address >= span.start && address <= span.stop && size <= span.stop - address;
}

static void check(const void* pointer, size_t size, bool write, bool atomic, const void* code) {
  if (!launch || !size) return;  // the library's initialisers run outside any launch
  uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (address - reinterpret_cast<uintptr_t>(stacks) < kMaxThreads * (kGuardBytes + kStackBytes)) return;
  for (size_t i = 0; i < launch->span_count; ++i) {
    if (within(launch->spans[i], address, size)) return;
  }
  for (SharedMemory* shared : {&static_shared, &launch_shared}) {
    if (!shared->holds(address, size)) continue;
    History* history = &shared->history[address - shared->start];
    for (size_t byte = 0; byte < size; ++byte) check_race(history[byte], write, atomic, code);
    return;
  }
  const char* kind = write ? "store" : "load";
  if (address - launch_shared.start < sizeof dynamic_shared) {
    fail_at(code, "out-of-bounds %s at byte %zu of dynamic shared memory, where the launch asked for %zu bytes",
            kind, size_t(address - launch_shared.start), launch_shared.bytes);
  }
  if (within(library, address, size)) return;
  fault->stray_address = address;
  fault->stray_size = size;
  fail_at(code, "out-of-bounds %s of %zu bytes", kind, size);
}

void check_access(const void* address, size_t size, bool write, bool atomic) {
  check(address, size, write, atomic, __builtin_return_address(0));
}

}  // namespace emulator

// The hooks that -fsanitize=thread and -fsanitize=alignment call.
#define HOOK(name, size, write) \
  void __tsan_##name(void* address) { emulator::check(address, size, write, false, __builtin_return_address(0)); }
#define HOOKS(size)                                                                \
  HOOK(read##size, size, false) HOOK(write##size, size, true)                      \
  HOOK(unaligned_read##size, size, false) HOOK(unaligned_write##size, size, true)

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_read_range(void* address, size_t size) {
  emulator::check(address, size, false, false, __builtin_return_address(0));
}
void __tsan_write_range(void* address, size_t size) {
  emulator::check(address, size, true, false, __builtin_return_address(0));
}
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void*, void*) {}

struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  unsigned char log_alignment, kind;
};

void __ubsan_handle_type_mismatch_v1(const TypeMismatch* mismatch, uintptr_t address) {
  size_t alignment = size_t(1) << mismatch->log_alignment;
  const char* kind = mismatch->kind == 0 ? "load" : mismatch->kind == 1 ? "store" : "access";
  emulator::fail_at(__builtin_return_address(0), "misaligned %s: the address is %zu bytes past a multiple of %zu",
                    kind, size_t(address % alignment), alignment);
}
}
