// The virtual GPU's library: it takes the place of torch's CUDA backend in a process that is already running.
// Loading it changes nothing; `virtual_install` does. library.py declares these functions.
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "substitutes.h"

// Declared here, since torch/csrc/autograd/engine.h would double the time of the build.
namespace torch::autograd {
struct TORCH_API Engine {
  static Engine& get_default_engine();
  void initialize_device_threads_pool();
  void start_device_threads();
};
}  // namespace torch::autograd

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace virtual_gpu;
using c10::DispatchKey;

namespace {

// Null, or the message of the exception: none may cross into ctypes.
template <class F>
const char* error_of(const F& action) {
  static thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Only ATen's. A custom operator with no CUDA kernel is refused, as on a card.
void register_operators() {
  NoWarnings handler;  // about replacing the kernels of a CUDA build
  c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    if (is_among(name.name, {"aten::empty_like", "aten::new_empty", "aten::new_empty_strided"})) continue;  // they call `empty`
    const std::string full = c10::toString(name);
    const auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    const auto set = [&](DispatchKey key, torch::CppFunction kernel) {
      aten.impl(full.c_str(), torch::dispatch(key, std::move(kernel)));
    };
    using Kernel = torch::CppFunction;
    const bool is_composite = !has(DispatchKey::CPU) && has(DispatchKey::CompositeImplicitAutograd);
    if (name.name == "aten::record_stream") {
      set(DispatchKey::CUDA, Kernel::makeFromBoxedFunction<&do_nothing>());
    } else if (name.name.starts_with("aten::_use_") && name.name.ends_with("_ctc_loss")) {  // cuDNN's or MIOpen's
      set(DispatchKey::CUDA, Kernel::makeFromBoxedFunction<&answer_no>());
    } else if (is_among(name.name, {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"}) &&
               name.overload_name.starts_with("dtype")) {
      set(DispatchKey::CUDA, Kernel::makeFromBoxedFunction<&multiply_in_float32>());
    } else if (is_among(name.name, {"aten::lstm", "aten::gru", "aten::lstm_cell", "aten::gru_cell"})) {
      for (const auto key : {DispatchKey::CUDA, DispatchKey::AutogradCUDA})
        set(key, Kernel::makeFromBoxedFunction<&run_on_copies>());
    } else if (is_composite && has(DispatchKey::CUDA)) {  // fused on a card alone, and so is its backward
      for (const auto key : {DispatchKey::CUDA, DispatchKey::AutogradCUDA})
        set(key, Kernel::makeFromBoxedFunction<&decompose>());
    } else if (!is_composite && (has(DispatchKey::CPU) || has(DispatchKey::CUDA) || !is_view(*op))) {
      set(DispatchKey::CUDA, Kernel::makeFromBoxedFunction<&run_on_host>());
    }
  }
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(nullptr);  // attention takes the math kernel
}

Storages storages_at(c10::StorageImpl* const* impls, size_t count) {
  Storages storages;
  for (auto* impl : std::set(impls, impls + count)) storages.emplace_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(impl));
  return storages;
}

}  // namespace

EXPORT const char* virtual_install() {
  return error_of([] {
    // Autograd counts the devices once. Let that happen now, with none; `virtual_start` adds the thread.
    torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
    c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)] = new virtual_gpu::DeviceGuard;
    c10::SetAllocator(c10::kCUDA, device_memory, UINT8_MAX);
    // Torch looks its hooks up once and keeps the object, so the new ones must take its address.
    static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
    register_operators();
  });
}

// What creating a context is to a card: from here on the process cannot be forked.
EXPORT const char* virtual_start(c10::GeneratorImpl* generator) {
  return error_of([&] {
    default_generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
    torch::autograd::Engine::get_default_engine().start_device_threads();
  });
}

EXPORT int64_t virtual_operations() { return device.operations; }
EXPORT int64_t virtual_allocated() { return DeviceMemory::allocated; }
EXPORT int64_t virtual_peak() { return DeviceMemory::peak; }
EXPORT void virtual_reset_peak() { device_memory->resetPeakStats(0); }
EXPORT void virtual_limit_memory(int64_t bytes) { DeviceMemory::limit = bytes; }
EXPORT void virtual_set_sync_debug_mode(int mode) { device.sync_debug_mode = mode; }

EXPORT const char* virtual_resize_storage(c10::StorageImpl* storage, size_t bytes) {
  return error_of([&] {
    c10::DataPtr data = device_memory->allocate(bytes);
    if (data && storage->data()) std::memcpy(data.get(), storage->data(), std::min(bytes, storage->nbytes()));
    storage->set_data_ptr_noswap(std::move(data));
    storage->set_nbytes(bytes);
    DeviceMemory::blocks.set_owner(storages_at(&storage, 1)[0]);
  });
}

// Writes the start and the stop of the device or pinned block at `address`. False if there is none.
EXPORT bool virtual_block_at(const void* address, char** bounds) {
  auto block = DeviceMemory::blocks.at(address);
  if (!block) block = PinnedMemory::blocks.at(address);
  if (block) bounds[0] = block->start, bounds[1] = block->start + block->bytes;
  return block.has_value();
}

// The storage that owns the device block at `address`, or null.
EXPORT c10::StorageImpl* virtual_storage_at(const void* address) {
  const auto block = DeviceMemory::blocks.at(address);
  return block && block->owner ? block->owner->lock().get() : nullptr;
}

EXPORT int64_t virtual_current_stream() { return current_stream; }
EXPORT void virtual_set_stream(int64_t id) { current_stream = id; }
EXPORT void virtual_sleep(double seconds) { device.sleep(seconds); }
EXPORT const char* virtual_synchronize() { return error_of([] { device.synchronize(); }); }
EXPORT double virtual_event_time(Event* event) { return event->at; }
EXPORT void virtual_all_streams_wait(Event* event) { device.all_streams_wait(*event); }
EXPORT void virtual_record_all_streams(Event* event) { *event = device.record_all(); }

// An emulated kernel runs between these two. It may write to any of its storages.
EXPORT const char* virtual_begin_kernel(c10::StorageImpl* const* impls, size_t count) {
  return error_of([&] {
    device.require_usable();
    const Storages storages = storages_at(impls, count);
    device.swap_pending_writes(storages);
    for (const auto& storage : storages) device.note_write(storage, false);
  });
}

EXPORT void virtual_end_kernel(c10::StorageImpl* const* impls, size_t count, int64_t bytes) {
  device.swap_pending_writes(storages_at(impls, count));
  device.enqueue(modelled_seconds(bytes));
}

using Graph = std::vector<Node>;

EXPORT bool virtual_is_capturing() { return device.is_captured(current_stream); }
EXPORT size_t virtual_captured_nodes() { return device.captured_nodes(); }
EXPORT const char* virtual_begin_capture() { return error_of([] { device.begin_capture(); }); }
EXPORT const char* virtual_end_capture(Graph** graph) { return error_of([&] { *graph = new Graph(device.end_capture()); }); }
EXPORT void virtual_free_graph(Graph* graph) { delete graph; }
EXPORT void virtual_set_replaying(bool on) { replaying = on; }

EXPORT const char* virtual_replay(const Graph* graph, size_t start, size_t stop) {
  return error_of([&] {
    for (size_t i = start; i < std::min(stop, graph->size()); ++i) replay((*graph)[i]);
  });
}
