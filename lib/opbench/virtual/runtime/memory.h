// The virtual GPU's memory: host memory that is labelled cuda:0, counted, and limited.
#pragma once
#include <c10/core/Allocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace virtual_gpu {

inline const c10::Device kGpu(c10::kCUDA, 0);
constexpr int64_t kAlignment = 512;  // of every block of torch's CUDA allocator

inline int64_t rounded(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

inline void* aligned(size_t bytes) { return std::aligned_alloc(kAlignment, rounded(bytes)); }

struct DeviceMemory final : c10::DeviceAllocator {
  static inline std::atomic<int64_t> limit = 0, allocated = 0, peak = 0;

  struct Block {
    void* data;
    int64_t bytes;
  };

  c10::DataPtr allocate(size_t wanted) override {
    if (!wanted) return {nullptr, kGpu};
    const bool fits = wanted <= size_t(limit) && allocated + rounded(wanted) <= limit;
    void* data = fits ? aligned(wanted) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory. Tried to allocate ", wanted,
                     " bytes on the virtual GPU, where ", allocated.load(), " of ", limit.load(), " are in use.");
    peak = std::max(peak.load(), allocated += rounded(wanted));
    return {data, new Block{data, rounded(wanted)}, &release, kGpu};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    allocated -= block->bytes;
    std::free(block->data);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* stat : {&stats.allocated_bytes[0], &stats.reserved_bytes[0]}) {
      stat->current = allocated;
      stat->peak = peak;
    }
    return stats;
  }

  // Not marked `override`: torch 2.9 lacks it.
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) { return {limit - allocated, limit}; }
  void resetPeakStats(c10::DeviceIndex) override { peak = allocated.load(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
};

struct PinnedMemory final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& sizes = *new std::map<const char*, size_t>;  // by start; tensors may outlive statics

  c10::DataPtr allocate(size_t bytes) override {
    void* data = aligned(bytes + 1);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "cannot pin ", bytes, " bytes");
    std::lock_guard lock(mutex);
    sizes[static_cast<char*>(data)] = bytes;
    return {data, data, &release, c10::kCPU};
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    sizes.erase(static_cast<char*>(data));
    std::free(data);
  }

  static bool holds(const void* data) {
    std::lock_guard lock(mutex);
    auto after = sizes.upper_bound(static_cast<const char*>(data));
    return after != sizes.begin() && data <= std::prev(after)->first + std::prev(after)->second;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

inline auto* const device_memory = new DeviceMemory;
inline auto* const pinned_memory = new PinnedMemory;

}  // namespace virtual_gpu
