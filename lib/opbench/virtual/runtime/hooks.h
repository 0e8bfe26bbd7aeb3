// The interfaces through which torch asks a CUDA backend about devices, streams, events and generators.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "streams.h"

namespace virtual_gpu {

inline c10::Device require_gpu(c10::Device wanted) {
  TORCH_CHECK(wanted.index() <= 0, "CUDA error: invalid device ordinal");
  return kGpu;
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  using Index = c10::DeviceIndex;

  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kGpu, id); }
  static Event& event(void* handle) { return *static_cast<Event*>(handle); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  Index deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kGpu; }
  c10::Device exchangeDevice(c10::Device wanted) const override { return require_gpu(wanted); }
  void setDevice(c10::Device wanted) const override { require_gpu(wanted); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void synchronizeDevice(Index) const override { device.synchronize(); }

  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(device.new_stream()); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(device.new_stream()); }
  c10::Stream exchangeStream(c10::Stream next) const override { return stream(std::exchange(current_stream, next.id())); }
  bool queryStream(const c10::Stream& s) const override { return device.has_passed(device.record(s.id())); }
  void synchronizeStream(const c10::Stream& s) const override { device.synchronize(s.id()); }
  // Not marked `override`: torch 2.9 lacks it.
  bool isStreamCapturing(const c10::Stream& s) const { return device.is_captured(s.id()); }

  void record(void** handle, const c10::Stream& s, Index, c10::EventFlag) const override {
    if (!*handle) *handle = new Event;
    event(*handle) = device.record(s.id());
  }
  void block(void* handle, const c10::Stream& s) const override {
    if (handle) device.wait(s.id(), event(handle));
  }
  void synchronizeEvent(void* handle) const override {
    if (handle) device.synchronize(event(handle));
  }
  bool queryEvent(void* handle) const override { return !handle || device.has_passed(event(handle)); }
  double elapsedTime(void* start, void* end, Index) const override { return 1e3 * (event(end).at - event(start).at); }
  void destroyEvent(void* handle, Index) const noexcept override { delete static_cast<Event*>(handle); }
};

// A CUDA generator. Kernels draw from the CPU generator inside it, so the numbers are not a card's.
struct Generator final : c10::GeneratorImpl {
  at::Generator host;
  uint64_t offset = 0;

  explicit Generator(at::Generator inner = at::detail::createCPUGenerator())
      : GeneratorImpl(kGpu, c10::DispatchKeySet(c10::DispatchKey::CUDA)), host(std::move(inner)) {}

  // A card gives other numbers than the CPU for one seed, and code must not count on the same.
  static constexpr uint64_t kSeedMask = 0x9e3779b9;
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ kSeedMask); }
  uint64_t current_seed() const override { return host.current_seed() ^ kSeedMask; }
  uint64_t seed() override { return host.seed() ^ kSeedMask; }
  void set_offset(uint64_t value) override { offset = value; }
  uint64_t get_offset() const override { return offset; }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new Generator(host.clone()); }
};

inline at::Generator& default_generator = *new at::Generator;  // Python makes it, so that both hold one

inline at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  return static_cast<Generator*>(generator.unsafeGetGeneratorImpl())->host;
}

struct Hooks final : at::CUDAHooksInterface {
  using Index = c10::DeviceIndex;

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(Index) const override { return true; }
  int getNumGPUs() const override { return 1; }
  Index deviceCount() const override { return 1; }
  Index getCurrentDevice() const override { return 0; }
  Index current_device() const override { return 0; }
  void deviceSynchronize(Index) const override { device.synchronize(); }
  c10::Device getDeviceFromPtr(void*) const override { return kGpu; }
  const at::Generator& getDefaultGenerator(Index) const override { return default_generator; }
  at::Generator getNewGenerator(Index) const override { return at::make_generator<Generator>(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_memory; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
};

}  // namespace virtual_gpu
