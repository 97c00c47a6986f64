// Streams, events and pinned memory. Kernels run at once, so only what they may rely on is kept.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <array>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string>

namespace stand_in {

inline constexpr int stream_count = 33;  // the default one, and a pool as large as torch's
inline thread_local int current_stream = 0;

// For each stream, how many of its operations are known to have ended.
struct Clock : std::array<long, stream_count> {
  void include(const Clock& other) {
    for (int n = 0; n < stream_count; n++) (*this)[n] = std::max((*this)[n], other[n]);
  }
};

struct Span {
  char *start, *end;

  explicit Span(const at::Tensor& tensor)
      : start(static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()))),
        end(start + at::detail::computeStorageNbytes(
                        tensor.sizes(), tensor.strides(), tensor.itemsize())) {}
  bool overlaps(const Span& other) const { return start < other.end && other.start < end; }
  std::string bytes() const { return {start, end}; }
};

// Precedes each block of the card's memory.
struct Header {
  long size;
  int owner;     // the stream that allocated it, and may reuse it at once
  long touched;  // by the default stream, or allocated there, as this operation of it
};

struct PinnedMemory final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::map<const char*, size_t>;  // outlives Python

  c10::DataPtr allocate(size_t bytes) override {
    size_t size = bytes / 64 * 64 + 64;
    auto* start = static_cast<char*>(std::memset(std::aligned_alloc(64, size), 0xFF, size));
    std::lock_guard lock(mutex);
    blocks[start] = size;
    return {start, start, release, c10::Device(c10::kCPU)};
  }
  static void release(void* start) {
    std::lock_guard lock(mutex);
    blocks.erase(static_cast<char*>(start));
    std::free(start);
  }
  static bool holds(const void* pointer) {
    auto* address = static_cast<const char*>(pointer);
    std::lock_guard lock(mutex);
    auto after = blocks.upper_bound(address);
    return after != blocks.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};
inline PinnedMemory pinned_memory;

// Copies from and to pinned memory stay under way for as long as nobody has waited for them.
//
// The host's kernels cannot be watched. So a download's target holds NaN until the host waits,
// and an upload's source is compared then with what was sent.
class Streams {
 public:
  Clock now(int stream) {
    std::lock_guard lock(mutex_);
    return clocks_[stream];
  }

  void stream_waits(int stream, const Clock& event) {
    std::lock_guard lock(mutex_);
    clocks_[stream].include(event);
  }

  void host_waits(const Clock& event) {
    std::lock_guard lock(mutex_);
    for (Clock& clock : clocks_) clock.include(event);  // whatever is launched from now on
    copies_.remove_if([&](Copy& copy) {
      if (event[copy.stream] < copy.time) return false;
      if (!copy.is_superseded && copy.host.bytes() != copy.as_left)
        fault_ = "Pinned memory was written before the host had waited for its copy";
      if (!copy.is_superseded && copy.is_download) copy.land();
      return true;
    });
  }

  void host_waits_for_all() {
    for (int stream = 0; stream < stream_count; stream++) host_waits(now(stream));
  }

  // Faults that were found where nothing could be thrown.
  void raise_fault() {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(!fault_, std::exchange(fault_, nullptr));
  }

  void allocated(Header& header) {
    std::lock_guard lock(mutex_);
    header.owner = current_stream;
    header.touched = current_stream ? 0 : ++clocks_[0][0];
  }

  void released(const Header& header, const char* start) {
    std::lock_guard lock(mutex_);
    for (Copy& copy : copies_) {
      if (copy.card.start < start || copy.card.start >= start + header.size) continue;
      if (header.owner >= 0 && clocks_[header.owner][copy.stream] < copy.time)
        fault_ = "The card's memory was freed before its stream had waited for its copy";
      copy.card.start = copy.card.end = nullptr;
    }
  }

  void kernel_uses(const at::Tensor& tensor, Header* header, bool writes, const std::string& op) {
    if (!tensor.numel()) return;
    Span span(tensor);
    std::lock_guard lock(mutex_);
    const Clock& clock = clocks_[current_stream];
    for (const Copy& copy : copies_)
      TORCH_CHECK(
          !copy.card.overlaps(span) || clock[copy.stream] >= copy.time ||
              (copy.is_download && !writes),
          "The card's side of a copy was ", writes ? "written" : "read",
          " before its stream had waited for it, by ", op);
    if (header && !current_stream) header->touched = ++clocks_[0][0];
  }

  // Before any copy between the card and `host`, which must find the true bytes there.
  void before_copy(const at::Tensor& host, const Header* card, bool is_download) {
    Span span(host);
    std::lock_guard lock(mutex_);
    const Clock& clock = clocks_[current_stream];
    TORCH_CHECK(
        !card || clock[0] >= card->touched,
        "A copy began on a stream that had not waited for the kernels before it");
    for (Copy& copy : copies_) {
      if (copy.is_superseded || !copy.host.overlaps(span) || !(is_download || copy.is_download))
        continue;
      TORCH_CHECK(
          clock[copy.stream] >= copy.time, "Two copies raced for the same pinned memory");
      if (copy.is_download) copy.land();
      copy.is_superseded = true;
    }
  }

  void copy_began(const at::Tensor& host, const at::Tensor& card, bool is_download) {
    std::lock_guard lock(mutex_);
    long time = ++clocks_[current_stream][current_stream];
    Copy copy{host.storage(), Span(host), Span(card), current_stream, time, is_download};
    if (is_download) {
      copy.arriving = copy.host.bytes();
      std::memset(copy.host.start, 0xFF, copy.arriving.size());
    }
    copy.as_left = copy.host.bytes();
    copies_.push_back(std::move(copy));
  }

 private:
  struct Copy {
    c10::Storage kept;  // as torch's allocator of pinned memory keeps it
    Span host, card;
    int stream;
    long time;
    bool is_download;
    bool is_superseded = false;  // by a later copy of the same pinned memory
    std::string arriving, as_left;

    void land() { std::memcpy(host.start, arriving.data(), arriving.size()); }
  };
  std::mutex mutex_;
  std::array<Clock, stream_count> clocks_{};
  std::list<Copy> copies_;
  const char* fault_ = nullptr;
};
inline Streams& streams = *new Streams;  // outlives Python

}  // namespace stand_in
