// Runs one block. Each warp goes as far as it can before the next starts.
#pragma once
#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "fibers.h"
#include "runtime.h"

namespace emulator {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 * 1024;
constexpr size_t kGuardBytes = 64 * 1024;

enum class State { ready, at_warp, at_block, returned };

struct Thread {
  Fiber fiber;
  Index index;
  State state;
  unsigned mask;
  uint64_t value;
  const void* waiting_at;
};

Place place;
static const Launch* launch;
static Fault* fault;
static bool failed;
static uintptr_t library_base;
static Fiber scheduler;
static Thread threads[kMaxThreads];
static int thread_count, running;
static char* stacks;
static int barrier_votes, barrier_threads;

// A clock that ticks at every barrier. Two accesses are ordered if a barrier that both threads
// passed lies between them.
static uint64_t ticks, block_synced_at;
static uint64_t warp_synced_at[kMaxThreads / kWarpSize];
static uint64_t warp_values[kMaxThreads / kWarpSize][kWarpSize];

static void record_fault(int thread, const void* code, const char* format, va_list arguments) {
  std::vsnprintf(fault->message, sizeof fault->message, format, arguments);
  fault->block = place.block;
  fault->thread = threads[thread].index;
  // `code` is a return address: the call is just before it.
  fault->code_offset = code ? reinterpret_cast<uintptr_t>(code) - 1 - library_base : 0;
  failed = true;
}

// From the scheduler: blames a waiting thread.
static void blame(int thread, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record_fault(thread, threads[thread].waiting_at, format, arguments);
  va_end(arguments);
}

// From a thread: ends the launch.
[[noreturn]] static void fail_at(const void* code, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record_fault(running, code, format, arguments);
  va_end(arguments);
  switch_fiber(threads[running].fiber, scheduler);
  __builtin_unreachable();
}

static void wait(State state, const void* code) {
  threads[running].state = state;
  threads[running].waiting_at = code;
  switch_fiber(threads[running].fiber, scheduler);
}

void fail(const char* message) { fail_at(__builtin_return_address(0), "%s", message); }

int lane() { return running % kWarpSize; }

int sync_block(bool predicate, int* arrived) {
  threads[running].value = predicate;
  wait(State::at_block, __builtin_return_address(0));
  if (arrived) *arrived = barrier_threads;
  return barrier_votes;
}

Meeting meet(unsigned mask, uint64_t value) {
  const void* code = __builtin_return_address(0);
  if (!(mask >> lane() & 1)) fail_at(code, "divergent warp operation: the mask %#x leaves out the caller", mask);
  threads[running].mask = mask;
  threads[running].value = value;
  wait(State::at_warp, code);
  Meeting meeting;
  meeting.lanes = threads[running].mask;
  std::memcpy(meeting.values, warp_values[running / kWarpSize], sizeof meeting.values);
  return meeting;
}

static void thread_body() {
  if (const char* error = launch->entry(launch->arguments)) fail_at(nullptr, "%s", error);
  wait(State::returned, nullptr);
}

// Lets go every group of lanes that is complete. Returns whether there was one.
static bool release_meetings(int warp, Thread* lanes, int count) {
  bool released = false;
  for (int leader = 0; leader < count; ++leader) {
    if (lanes[leader].state != State::at_warp) continue;
    unsigned mask = lanes[leader].mask, expected = 0, present = 0;
    for (int i = 0; i < count; ++i) {
      if (!(mask >> i & 1) || lanes[i].state == State::returned) continue;
      expected |= 1u << i;
      if (lanes[i].state == State::at_warp && lanes[i].mask == mask) present |= 1u << i;
    }
    if (present != expected) continue;
    for (int i = 0; i < count; ++i) {
      if (!(present >> i & 1)) continue;
      warp_values[warp][i] = lanes[i].value;
      lanes[i].mask = present;
      lanes[i].state = State::ready;
    }
    warp_synced_at[warp] = ++ticks;
    released = true;
  }
  return released;
}

static void run_warp(int warp) {
  int first = warp * kWarpSize, count = std::min(kWarpSize, thread_count - first);
  do {
    for (running = first; running < first + count; ++running) {
      if (threads[running].state != State::ready) continue;
      place.thread = threads[running].index;
      switch_fiber(scheduler, threads[running].fiber);
      if (failed) return;
    }
  } while (release_meetings(warp, threads + first, count));
  for (int thread = first; thread < first + count; ++thread) {
    if (threads[thread].state == State::at_warp) {
      return blame(thread, "divergent warp operation: some lanes of the mask %#x never reach this shuffle, "
                   "vote or __syncwarp", threads[thread].mask);
    }
  }
}

// Returns whether any thread was waiting. As on a GPU, threads that have returned are not waited for.
static bool release_barrier() {
  barrier_votes = barrier_threads = 0;
  for (int thread = 0; thread < thread_count; ++thread) {
    if (threads[thread].state != State::at_block) continue;
    barrier_votes += threads[thread].value;
    ++barrier_threads;
    threads[thread].state = State::ready;
  }
  block_synced_at = ++ticks;
  return barrier_threads > 0;
}

static void run_block() {
  for (int thread = 0; thread < thread_count; ++thread) {
    threads[thread].state = State::ready;
    // Staggered, or the tops of all stacks would compete for the same cache lines.
    size_t bytes = kStackBytes - thread % 61 * 64;
    char* stack = stacks + thread * (kGuardBytes + kStackBytes) + kGuardBytes;
    start_fiber(threads[thread].fiber, stack, bytes, thread_body);
  }
  block_synced_at = ++ticks;
  do {
    for (int warp = 0; warp * kWarpSize < thread_count && !failed; ++warp) run_warp(warp);
  } while (!failed && release_barrier());
}

static bool allocate_stacks() {
  if (stacks) return true;
  constexpr size_t stride = kGuardBytes + kStackBytes;
  void* memory = mmap(nullptr, kMaxThreads * stride, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return false;
  for (int thread = 0; thread < kMaxThreads; ++thread) {
    char* stack = static_cast<char*>(memory) + thread * stride + kGuardBytes;
    if (mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE)) return false;
  }
  stacks = static_cast<char*>(memory);
  return true;
}

}  // namespace emulator
