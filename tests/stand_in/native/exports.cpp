// What cuda.py and nccl.py call, through ctypes.
#include "kernels.h"

using namespace stand_in;

extern "C" {
void install(void (*wait_for_device)(const char*)) {
  on_wait = wait_for_device;
  SetAllocator(kCUDA, &memory);
  register_kernels();
}
void set_default_generator(int card, GeneratorImpl* generator) {
  default_generator(card) = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

int current_card() { return current; }
void set_current_card(int card) { current = card; }

int stream_in_use() { return current_stream; }
void use_stream(int stream) { current_stream = stream; }
void finish_all_copies() { streams.host_waits_for_all(); }

long allocated_bytes() { return Memory::allocated; }
long peak_bytes() { return Memory::peak; }
void reset_peak() { Memory::peak = Memory::allocated.load(); }

void resize_storage(StorageImpl* storage, long bytes) {
  DeviceGuard guard(storage->device());
  DataPtr resized = memory.allocate(bytes);
  if (size_t kept = std::min<size_t>(bytes, storage->nbytes()))
    std::memcpy(resized.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(bytes);
}

void lend_buffer(long work, const char* name, const char* start, long bytes, bool written) {
  in_flight.add(work, name, start, bytes, written);
}
void return_buffers(long work) { in_flight.remove(work); }
}
