// The memory that collectives are using until they are waited for.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <map>
#include <mutex>
#include <string>

namespace stand_in {

class InFlight {
 public:
  void add(long work, const char* name, const char* start, long bytes, bool written) {
    std::lock_guard lock(mutex_);
    buffers_.emplace(work, Buffer{name, start, start + bytes, written});
  }

  void remove(long work) {
    std::lock_guard lock(mutex_);
    buffers_.erase(work);
  }

  // Two readers are no race.
  void check(const at::Tensor& tensor, bool writes, const std::string& op) {
    if (!tensor.numel()) return;
    auto* start = static_cast<const char*>(tensor.const_data_ptr());
    auto* end =
        start + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    std::lock_guard lock(mutex_);
    for (const auto& [work, buffer] : buffers_) {
      bool overlaps = start < buffer.end && buffer.start < end;
      TORCH_CHECK(
          !overlaps || !(writes || buffer.written),
          "A buffer of ", buffer.name, " was ", writes ? "written" : "read", " before its wait, by ", op);
    }
  }

 private:
  struct Buffer {
    std::string name;
    const char *start, *end;
    bool written;
  };
  std::mutex mutex_;
  std::multimap<long, Buffer> buffers_;
};
inline InFlight in_flight;

}  // namespace stand_in
