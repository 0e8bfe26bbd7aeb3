// The virtual GPU's memory: host memory that is labelled cuda:0, counted, and limited.
#pragma once
#include <c10/core/Allocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

namespace virtual_gpu {

inline const c10::Device kGpu(c10::kCUDA, 0);
constexpr int64_t kAlignment = 512;  // of every block of torch's CUDA allocator
constexpr size_t kUnreservedBytes = size_t(1) << 30;

inline int64_t rounded(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

inline void* aligned(size_t bytes) { return std::aligned_alloc(kAlignment, rounded(bytes)); }

// Memory that costs nothing until it is touched, and so may be larger than the machine's.
inline void* unreserved(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return data == MAP_FAILED ? nullptr : data;
}

struct Block {
  char* start;
  size_t bytes;  // as requested
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> owner = {};
};

// The live blocks of one allocator.
class Blocks {
 public:
  void add(void* start, size_t bytes) {
    std::lock_guard lock(mutex_);
    by_start_.emplace(start, Block{static_cast<char*>(start), bytes});
  }

  Block remove(void* start) {
    std::lock_guard lock(mutex_);
    return std::move(by_start_.extract(start).mapped());
  }

  void set_owner(const c10::Storage& storage) {
    std::lock_guard lock(mutex_);
    if (auto found = by_start_.find(storage.data()); found != by_start_.end())
      found->second.owner = storage.getWeakStorageImpl();
  }

  // The block that holds `address`, or else the one that ends there.
  std::optional<Block> at(const void* address) {
    std::lock_guard lock(mutex_);
    const auto after = by_start_.upper_bound(address);
    if (after == by_start_.begin()) return {};
    const Block& block = std::prev(after)->second;
    return address <= block.start + block.bytes ? std::optional(block) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<const void*, Block> by_start_;
};

struct DeviceMemory final : c10::DeviceAllocator {
  static inline std::atomic<int64_t> limit = 0, allocated = 0, peak = 0;
  static inline Blocks& blocks = *new Blocks;  // tensors may outlive statics

  c10::DataPtr allocate(size_t wanted) override {
    if (!wanted) return {nullptr, kGpu};
    const bool fits = wanted <= size_t(limit) && allocated + rounded(wanted) <= limit;
    void* data = !fits ? nullptr : wanted >= kUnreservedBytes ? unreserved(wanted) : aligned(wanted);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory. Tried to allocate ", wanted,
                     " bytes on the virtual GPU, where ", allocated.load(), " of ", limit.load(), " are in use.");
    peak = std::max(peak.load(), allocated += rounded(wanted));
    blocks.add(data, wanted);
    return {data, data, &release, kGpu};
  }

  static void release(void* data) {
    const size_t bytes = blocks.remove(data).bytes;
    allocated -= rounded(bytes);
    if (bytes >= kUnreservedBytes) munmap(data, bytes);
    else std::free(data);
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
  static inline Blocks& blocks = *new Blocks;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = aligned(bytes + 1);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "cannot pin ", bytes, " bytes");
    blocks.add(data, bytes);
    return {data, data, &release, c10::kCPU};
  }

  static void release(void* data) {
    blocks.remove(data);
    std::free(data);
  }

  static bool holds(const void* data) { return blocks.at(data).has_value(); }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

// For a CPU tensor that only states a layout. Its address must not be used.
struct NoMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t) override { return {this, c10::kCPU}; }
  void copy_data(void*, const void*, size_t) const override {}
};

inline auto* const no_memory = new NoMemory;
inline auto* const device_memory = new DeviceMemory;
inline auto* const pinned_memory = new PinnedMemory;

}  // namespace virtual_gpu
