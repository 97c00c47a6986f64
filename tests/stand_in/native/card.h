// What torch asks of a device: which card is current, memory, and random generators.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstring>
#include <vector>

#include "streams.h"

namespace stand_in {
using namespace c10;

inline const DeviceIndex cards = std::atoi(std::getenv("STAND_IN_CARDS"));
inline thread_local DeviceIndex current = 0;  // 0 in every new thread, as in CUDA

// Python hears of every point at which CUDA would make the host wait.
inline void (*on_wait)(const char* why) = nullptr;

inline void host_waits(const char* why, const Clock& until) {
  on_wait(why);
  streams.host_waits(until);
  streams.raise_fault();
}

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return cards; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < cards, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream numbered(Device device, int id) const {
    return Stream(Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }
  Stream getStream(Device device) const override { return numbered(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return numbered(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    static std::atomic<int> made{0};
    return numbered(device, 1 + made++ % (stream_count - 1));
  }
  Stream getNewStream(Device device, int) const override {
    return getStreamFromGlobalPool(device, false);
  }
  Stream exchangeStream(Stream stream) const override {
    return numbered(stream.device(), std::exchange(current_stream, stream.id()));
  }
  void record(void** event, const Stream& on, const DeviceIndex, const EventFlag) const override {
    delete static_cast<Clock*>(std::exchange(*event, new Clock(streams.now(on.id()))));
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) streams.stream_waits(stream.id(), *static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    if (event) streams.host_waits(*static_cast<Clock*>(event));
    return true;
  }
  bool queryStream(const Stream& stream) const override {
    streams.host_waits(streams.now(stream.id()));
    return true;
  }
  void synchronizeStream(const Stream& stream) const override {
    host_waits("a stream", streams.now(stream.id()));
  }
  void synchronizeEvent(void* event) const override {
    host_waits("an event", event ? *static_cast<Clock*>(event) : Clock{});
  }
  void synchronizeDevice(const DeviceIndex) const override {
    streams.host_waits_for_all();
    host_waits("synchronize", Clock{});
  }
};

// Counts bytes as CUDA's caching allocator does, in blocks of 512.
struct Memory final : Allocator {
  static constexpr long block = 512;
  static inline std::atomic<long> allocated{0}, peak{0};
  static inline std::atomic<int> own_card{-1};

  DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, Device(kCUDA, current)};
    // Real CUDA allows this, and the other card's rank then lacks the memory of a context.
    int own = -1;
    TORCH_CHECK(
        own_card.compare_exchange_strong(own, current) || own == current,
        "This process touched another rank's card: cuda:", int(current), " after cuda:", own);
    long size = (bytes + block - 1) / block * block;
    auto* start = static_cast<char*>(std::aligned_alloc(block, block + size));
    std::memset(start, 0xFF, block + size);  // NaN in every float type
    auto& header = *reinterpret_cast<Header*>(start);
    header.size = size;
    streams.allocated(header);
    peak = std::max(peak.load(), allocated += size);
    return {start + block, start, release, Device(kCUDA, current)};
  }
  static void release(void* start) {
    const auto& header = *static_cast<Header*>(start);
    streams.released(header, static_cast<char*>(start) + block);
    allocated -= header.size;
    std::free(start);
  }
  static Header* header_of(const at::Tensor& tensor) {
    return tensor.storage().data_ptr().cast_context<Header>(release);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};
inline Memory memory;

struct CardGenerator : at::CPUGeneratorImpl {
  explicit CardGenerator(DeviceIndex card) {
    device_ = Device(kCUDA, card);
    key_set_ = DispatchKeySet(DispatchKey::CUDA);
  }
};

inline at::Generator& default_generator(DeviceIndex card) {
  static auto* generators = new std::vector<at::Generator>(cards);  // outlives Python
  return (*generators)[card < 0 ? current : card];
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
}  // namespace stand_in

namespace at {
// Torch asks its registry for this very name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return stand_in::cards; }
  DeviceIndex deviceCount() const override { return stand_in::cards; }
  DeviceIndex current_device() const override { return stand_in::current; }
  DeviceIndex getCurrentDevice() const override { return stand_in::current; }
  const Generator& getDefaultGenerator(DeviceIndex card) const override {
    return stand_in::default_generator(card);
  }
  Generator getNewGenerator(DeviceIndex card) const override {
    return make_generator<stand_in::CardGenerator>(card < 0 ? stand_in::current : card);
  }
  bool isPinnedPtr(const void* data) const override { return stand_in::PinnedMemory::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &stand_in::pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &stand_in::memory; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
