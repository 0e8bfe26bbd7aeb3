// Streams, events and graph capture.
//
// All work runs at once, on the calling thread. Where a GPU would not have run it yet, during a capture
// or behind torch.cuda._sleep, the bytes that it overwrites are kept, so that others can see the old values.
// Time is a model, which only gives events an order and the clocks' logic something to read.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <vector>

#include "memory.h"

namespace virtual_gpu {

constexpr double kHostSeconds = 5e-6, kKernelSeconds = 2e-6, kBytesPerSecond = 2e9;
constexpr c10::StreamId kPooledStreams = 32;  // as in torch, new streams come from a pool in turn
constexpr char kUnwritten = char(0xff);       // NaN in every floating-point dtype

using Storages = std::vector<c10::Storage>;

// What storages held before writes that a GPU would not have made yet.
class OldValues {
 public:
  void keep(const c10::Storage& storage, bool is_new) {
    auto [entry, added] = entries_.try_emplace(storage.unsafeGetStorageImpl(), Entry{storage.getWeakStorageImpl()});
    const auto* data = static_cast<const char*>(storage.data());
    if (added && !is_new && data) entry->second.bytes.assign(data, data + storage.nbytes());
  }

  // Exchanges the old values with the present ones. Returns whether there are any.
  bool swap(const c10::Storage& storage) {
    auto entry = entries_.find(storage.unsafeGetStorageImpl());
    if (entry == entries_.end() || !storage.data()) return false;
    auto& bytes = entry->second.bytes;
    bytes.resize(storage.nbytes(), kUnwritten);
    std::swap_ranges(bytes.begin(), bytes.end(), static_cast<char*>(storage.mutable_data()));
    return true;
  }

  void restore() {
    for (auto& [_, entry] : entries_)
      if (auto alive = entry.storage.lock()) swap(c10::Storage(std::move(alive)));
    clear();
  }

  void clear() { entries_.clear(); }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::vector<char> bytes = {};
  };
  std::unordered_map<c10::StorageImpl*, Entry> entries_;
};

struct Stream {
  double idle_at = 0, asleep_until = 0;
  OldValues old;
};

struct Event {
  double at = 0;
  c10::StreamId stream = 0;
  int64_t capture = 0;  // the number of the capture in which it was recorded
};

struct Node {
  c10::OperatorHandle op;
  torch::jit::Stack inputs, outputs;
};

struct Capture {
  int64_t number;
  c10::StreamId origin;
  std::set<c10::StreamId> streams, unjoined = {};
  std::vector<Node> nodes = {};
  OldValues old = {};
  bool failed = false;
};

inline thread_local c10::StreamId current_stream = 0;
inline thread_local bool replaying = false;

// Every method takes the lock, and none runs a kernel or calls Python while it holds it.
class Device {
 public:
  std::atomic<int64_t> operations = 0;  // kernels and copies so far
  std::atomic<int> sync_debug_mode = 0;
  std::atomic<bool> has_asserted = false;

  void require_usable() const {
    TORCH_CHECK(!has_asserted, "CUDA error: device-side assert triggered");
  }

  c10::StreamId new_stream() { return 1 + streams_made_++ % kPooledStreams; }

  void enqueue(double seconds) {
    Lock lock(mutex_);
    ++operations;
    if (is_captured(current_stream)) {
      if (current_stream != capture_->origin) capture_->unjoined.insert(current_stream);
      return;
    }
    if (!replaying) now_ += kHostSeconds;
    Stream& stream = streams_[current_stream];
    stream.idle_at = std::max({now_, fence_, stream.idle_at}) + seconds;
  }

  void sleep(double seconds) {
    Lock lock(mutex_);
    if (!is_asleep(streams_[current_stream])) streams_[current_stream].old.clear();
    enqueue(seconds);
    if (!is_captured(current_stream)) streams_[current_stream].asleep_until = streams_[current_stream].idle_at;
  }

  void note_write(const c10::Storage& storage, bool is_new) {
    Lock lock(mutex_);
    if (is_captured(current_stream)) capture_->old.keep(storage, is_new);
    else if (is_asleep(streams_[current_stream])) streams_[current_stream].old.keep(storage, is_new);
  }

  // Exchanges the present values with the old ones, where another stream's write is still to come.
  void swap_pending_writes(const Storages& storages) {
    Lock lock(mutex_);
    for (auto& [id, stream] : streams_)
      if (id != current_stream && is_asleep(stream))
        for (const auto& storage : storages) stream.old.swap(storage);
  }

  void synchronize(std::optional<c10::StreamId> only = {}) {
    Lock lock(mutex_);
    refuse_if(capture_ && (!only || is_captured(*only)), "operation not permitted when stream is capturing");
    require_usable();
    for (auto& [id, stream] : streams_)
      if (!only || id == *only) {
        now_ = std::max(now_, stream.idle_at);
        stream.old.clear();
      }
  }

  Event record(c10::StreamId id) {
    Lock lock(mutex_);
    require_usable();
    return {std::max(now_, streams_[id].idle_at), id, is_captured(id) ? capture_->number : 0};
  }

  // An event after all that any stream has been given.
  Event record_all() {
    Lock lock(mutex_);
    Event event{now_};
    for (auto& [_, stream] : streams_) {
      event.at = std::max(event.at, stream.idle_at);
      stream.old.clear();
    }
    return event;
  }

  void wait(c10::StreamId id, const Event& event) {
    Lock lock(mutex_);
    if (is_captured(event)) {
      refuse_if(id == 0, "operation would make the legacy stream depend on a capturing blocking stream");
      capture_->streams.insert(id);
      if (id != event.stream) capture_->unjoined.erase(event.stream);
      return;
    }
    refuse_if(is_captured(id), "dependency created on uncaptured work in another stream");
    streams_[id].idle_at = std::max(streams_[id].idle_at, event.at);
    if (id != event.stream) streams_[event.stream].old.clear();
  }

  void all_streams_wait(const Event& event) {
    Lock lock(mutex_);
    fence_ = event.at;
    streams_[event.stream].old.clear();
  }

  bool has_passed(const Event& event) {
    Lock lock(mutex_);
    refuse_if(is_captured(event), "operation not permitted on an event last recorded in a capturing stream");
    now_ += kHostSeconds;  // so that polling ends
    return now_ >= event.at;
  }

  void synchronize(const Event& event) {
    Lock lock(mutex_);
    require_usable();
    if (!has_passed(event)) now_ = event.at;
  }

  bool is_captured(c10::StreamId id) {
    Lock lock(mutex_);
    return capture_ && capture_->streams.count(id);
  }

  void begin_capture() {
    Lock lock(mutex_);
    TORCH_CHECK(current_stream, "CUDA graphs must be captured on a non-default stream.");
    refuse_if(bool(capture_), "operation not permitted when stream is capturing");
    capture_ = Capture{++captures_, current_stream, {current_stream}};
  }

  void capture(Node node) {
    Lock lock(mutex_);
    capture_->nodes.push_back(std::move(node));
  }

  size_t captured_nodes() {
    Lock lock(mutex_);
    return capture_->nodes.size();
  }

  std::vector<Node> end_capture() {
    std::optional<Capture> ended;  // freed after the lock: that may free Python's objects
    Lock lock(mutex_);
    ended.swap(capture_);
    TORCH_CHECK(ended, "capture_end() called before capture_begin().");
    ended->old.restore();
    TORCH_CHECK(!ended->failed, "CUDA error: operation failed due to a previous error during capture");
    TORCH_CHECK(ended->unjoined.empty(), "CUDA error: capturing stream has unjoined work");
    return std::move(ended->nodes);
  }

 private:
  using Lock = std::lock_guard<std::recursive_mutex>;

  bool is_asleep(const Stream& stream) const { return stream.asleep_until > now_; }
  bool is_captured(const Event& event) const { return capture_ && event.capture == capture_->number; }

  void refuse_if(bool is_illegal, const char* error) {
    if (is_illegal) capture_->failed = true;
    TORCH_CHECK(!is_illegal, "CUDA error: ", error);
  }

  std::recursive_mutex mutex_;
  std::map<c10::StreamId, Stream> streams_;
  std::optional<Capture> capture_;
  std::atomic<int64_t> streams_made_ = 0;
  int64_t captures_ = 0;
  double now_ = 0, fence_ = 0;
};

inline Device& device = *new Device;

// While this lives, `storages` hold what a kernel on the current stream would find in them.
class StreamView {
 public:
  explicit StreamView(Storages storages) : storages_(std::move(storages)) { device.swap_pending_writes(storages_); }
  ~StreamView() { device.swap_pending_writes(storages_); }
  StreamView(const StreamView&) = delete;

 private:
  Storages storages_;
};

inline double modelled_seconds(double bytes) { return kKernelSeconds + bytes / kBytesPerSecond; }

}  // namespace virtual_gpu
