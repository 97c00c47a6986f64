// Every CUDA kernel is the CPU's, run on aliases of the card's memory after CUDA's checks.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "card.h"
#include "in_flight.h"

namespace stand_in {
using at::Tensor;
using Names = std::set<std::string>;

inline const Names take_host_tensors = {
    "aten::copy_", "aten::index", "aten::_index_put_impl_", "aten::_ctc_loss"};
// Other kernels take a host tensor without dimensions as a number.
inline const Names refuse_host_scalars = {"aten::copy_", "aten::stack", "aten::cat"};
// The host needs their results, if only for a shape.
inline const Names wait_for_the_device = {
    "aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::_unique",
    "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive", "aten::equal",
    "aten::bincount", "aten::repeat_interleave"};
inline const Names change_only_metadata = {
    "aten::as_strided", "aten::view", "aten::_reshape_alias", "aten::unfold", "aten::view_as_real",
    "aten::view_as_complex", "aten::set_", "aten::resize_", "aten::is_set_to"};

inline Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& like) {
  auto tensor =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// Valid while `tensor` lives.
inline Tensor host_alias(const Tensor& tensor) {
  const Storage& storage = tensor.storage();
  Storage alias({}, storage.nbytes(), DataPtr(storage.mutable_data(), kCPU), GetCPUAllocator(), true);
  return tensor_over(std::move(alias), DispatchKey::CPU, tensor);
}

inline Storage uploaded(const Storage& storage) {
  Storage copy({}, storage.nbytes(), &memory, true);
  if (storage.nbytes()) std::memcpy(copy.mutable_data(), storage.data(), storage.nbytes());
  return copy;
}

template <class Function>
void map_tensors(IValue& value, Function function) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      IValue item = list.get(i);
      map_tensors(item, function);
      list.set(i, item);
    }
    value = list;
  }
}

// While it lives, CPU kernels draw from a card's generator and leave the host's alone.
struct DrawingFrom {
  at::Generator host = at::detail::getDefaultCPUGenerator(), card;
  Tensor host_state = host.get_state();

  explicit DrawingFrom(at::Generator generator) : card(std::move(generator)) {
    host.set_state(card.get_state());
  }
  ~DrawingFrom() {
    card.set_state(host.get_state());
    host.set_state(host_state);
  }
};

// One call of a kernel, whose arguments and results are on top of the stack.
class Call {
 public:
  Call(const OperatorHandle& op, Stack& stack)
      : op_(op), name_(op.schema().name()), is_copy_(name_ == "aten::copy_"), stack_(stack) {}

  void run() {
    streams.raise_fault();
    move_arguments_to_host();
    TORCH_CHECK(
        !has_host_tensor_ || take_host_tensors.count(name_),
        "Expected all tensors to be on the same device, but found cuda and cpu in ", name_);
    bool crosses = is_copy_ && has_host_tensor_ && host_.numel() && aliases_.front().first.numel();
    if (crosses) streams.before_copy(host_, Memory::header_of(aliases_.front().first), writes_host_);
    bool goes_on = crosses && stack_.back().toBool() && PinnedMemory::holds(host_.const_data_ptr());
    if (makes_host_wait())
      host_waits(is_copy_ ? "a blocking copy" : name_.c_str(), streams.now(current_stream));
    OptionalDeviceGuard guard(device_);
    {
      std::optional<DrawingFrom> drawing;
      if (op_.hasTag(at::Tag::nondeterministic_seeded))
        drawing.emplace(generator_.value_or(default_generator(current)));
      op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack_);
    }
    if (goes_on && host_.is_non_overlapping_and_dense())
      streams.copy_began(host_, aliases_.front().first, writes_host_);
    move_results_to_card();
  }

 private:
  void move_arguments_to_host() {
    const auto& arguments = op_.schema().arguments();
    for (size_t i = 0; i < arguments.size(); i++) {
      IValue& value = torch::jit::peek(stack_, i, arguments.size());
      if (value.isDevice() && value.toDevice().is_cuda()) {
        device_ = value.toDevice();
        value = Device(kCPU);
      } else if (value.isGenerator()) {
        generator_ = value.toGenerator();
        TORCH_CHECK(generator_->device().is_cuda(), "Expected a 'cuda' generator but found 'cpu'");
        value = IValue();
      }
      bool written = arguments[i].alias_info() && arguments[i].alias_info()->isWrite();
      map_tensors(value, [&](const Tensor& tensor) { return on_host(tensor, written); });
    }
  }

  Tensor on_host(const Tensor& tensor, bool written) {
    if (!tensor.is_cuda()) {
      has_host_tensor_ |= tensor.dim() > 0 || refuse_host_scalars.count(name_);
      host_ = tensor;
      writes_host_ = written;
      return tensor;
    }
    if (!device_ || !device_->has_index()) device_ = tensor.device();
    TORCH_CHECK(
        *device_ == tensor.device() || is_copy_, "Expected all tensors to be on the same device, ",
        "but found ", *device_, " and ", tensor.device(), " in ", name_);
    in_flight.check(tensor, written, name_);
    streams.kernel_uses(tensor, Memory::header_of(tensor), written, name_);
    for (auto& [card, host] : aliases_)
      if (card.is_same(tensor)) return host;
    return aliases_.emplace_back(tensor, host_alias(tensor)).second;
  }

  bool makes_host_wait() const {
    if (!is_copy_) return has_host_tensor_ || wait_for_the_device.count(name_);
    bool non_blocking = stack_.back().toBool();
    return has_host_tensor_ && !non_blocking && aliases_.front().first.numel();
  }

  void move_results_to_card() {
    for (auto& [card, host] : aliases_) {  // an `out=` argument may have been resized
      TensorImpl* impl = card.unsafeGetTensorImpl();
      if (host.storage().data() != card.storage().data())
        impl->set_storage_keep_dtype(uploaded(host.storage()));
      if (host.sizes() != card.sizes() || host.strides() != card.strides())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
    size_t results = op_.schema().returns().size();
    for (size_t i = 0; i < results; i++)
      map_tensors(torch::jit::peek(stack_, i, results), [&](const Tensor& result) {
        for (auto& [card, host] : aliases_)
          if (host.is_same(result)) return card;
        return is_copy_ ? result : tensor_over(uploaded(result.storage()), DispatchKey::CUDA, result);
      });
  }

  const OperatorHandle& op_;
  const std::string& name_;
  const bool is_copy_;
  Stack& stack_;
  std::vector<std::pair<Tensor, Tensor>> aliases_;  // the card's tensor, and the host's alias
  std::optional<Device> device_;
  std::optional<at::Generator> generator_;
  Tensor host_;  // of a copy
  bool has_host_tensor_ = false, writes_host_ = false;
};

inline void run_on_host(const OperatorHandle& op, Stack* stack) { Call(op, *stack).run(); }

inline void run_in_place(const OperatorHandle& op, Stack* stack) {
  const IValue& self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  OptionalDeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

inline Tensor empty(
    IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      size, &memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

inline Tensor empty_strided(
    IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, &memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

inline void register_kernels() {
  using torch::CppFunction;
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl("empty.memory_format", empty);
  library->impl("empty_strided", empty_strided);
  library->impl("record_stream", [](Tensor& tensor, Stream) {
    if (Header* header = Memory::header_of(tensor)) header->owner = -1;
  });
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findOp(name);
    if (!name.name.starts_with("aten::") || !op || op->hasKernelForDispatchKey(DispatchKey::CUDA))
      continue;
    if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && name.name != "aten::copy_") continue;
    if (toString(name) == "aten::histc") continue;  // cuda_only.py has it
    library->impl(
        toString(name).c_str(),
        change_only_metadata.count(name.name) ? CppFunction::makeFromBoxedFunction<run_in_place>()
                                              : CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

}  // namespace stand_in
