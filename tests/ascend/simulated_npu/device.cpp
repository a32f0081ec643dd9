// A torch device named "npu" whose memory is the CPU's, and whose operators are the CPU's.
//
// It refuses what an NPU would, float64 and tensors of two devices, and counts the host's waits.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/library.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include <cstring>

extern "C" {
int64_t current_device, num_waits, is_capturing, capacity = 1 << 30;
}

namespace {

using at::Tensor;
using std::optional;

c10::Device here() { return {at::kPrivateUse1, c10::DeviceIndex(current_device)}; }

void wait_for_device() {
  TORCH_CHECK(!is_capturing, "the host waited for the device inside a graph");
  ++num_waits;
}

struct Memory : c10::DeviceAllocator {
  static inline std::atomic<int64_t> used, peak;

  // The size is kept in front of the data, and fresh memory reads as NaN or -1.
  c10::DataPtr allocate(size_t size) override {
    auto* start = static_cast<char*>(std::aligned_alloc(64, (size + 127) / 64 * 64));
    std::memcpy(start, &size, sizeof size);
    std::memset(start + 64, 0xff, size);
    peak = std::max<int64_t>(peak, used += size);
    return {start + 64, start, release, here()};
  }
  static void release(void* start) {
    used -= *static_cast<size_t*>(start);
    std::free(start);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { peak = used.load(); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = used;
    stats.allocated_bytes[0].peak = peak;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {capacity - used, capacity};
  }
} memory;
REGISTER_ALLOCATOR(at::kPrivateUse1, &memory)

// Work is done as it is queued, so streams and events have nothing to order.
struct Guard : c10::impl::NoOpDeviceGuardImpl<at::kPrivateUse1> {
  c10::Device getDevice() const override { return here(); }
  c10::Device exchangeDevice(c10::Device) const override { return here(); }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, here()); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for_device(); }
  void synchronizeStream(const c10::Stream&) const override { wait_for_device(); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
const bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

Tensor on_cpu(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto options = tensor.options().device(at::kCPU);
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), [tensor](void*) {}, options);
}

at::ScalarType supported(optional<at::ScalarType> dtype) {
  TORCH_CHECK(dtype != at::kDouble, "an NPU has no float64");
  return c10::dtype_or_default(dtype);
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, kKeys, supported(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &memory, kKeys, supported(dtype));
}

thread_local bool in_fallback;

Tensor transfer(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!in_fallback && from.is_cpu() != to.is_cpu() && (!non_blocking || is_capturing))
    wait_for_device();
  on_cpu(to).copy_(on_cpu(from));
  return to;
}

// These return a value, or a shape, that only the device knows.
bool needs_a_wait(const std::string& name, at::ArrayRef<c10::IValue> arguments) {
  for (const char* known : {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount"})
    if (name == "aten::" + std::string(known)) return true;
  // op-plugin's IndexFillKernelNpuOpApi.cpp reads each index on the host.
  if (name == "aten::index_fill_" || name == "aten::index_fill") return true;
  if (name.find("index") == std::string::npos || !arguments[1].isList()) return false;
  for (const c10::IValue& index : arguments[1].toListRef())
    if (index.isTensor() && index.toTensor().defined() &&
        (index.toTensor().is_cpu() || index.toTensor().scalar_type() == at::kBool))
      return true;
  return false;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  for (const c10::IValue& it : arguments)
    TORCH_CHECK(!it.isTensor() || !it.toTensor().defined() || !it.toTensor().is_cpu() ||
                    !it.toTensor().dim(),
                op.schema().name(), " was given tensors on the CPU and on the NPU");
  if (needs_a_wait(op.schema().name(), arguments)) wait_for_device();
  struct Inside {
    bool before = std::exchange(in_fallback, true);
    ~Inside() { in_fallback = before; }
  } inside;
  at::native::cpu_fallback(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", transfer);
  m.impl("_copy_from_and_resize", [](const Tensor& from, const Tensor& to) {
    return transfer(from, to.resize_(from.sizes()), false);
  });
  m.impl("_to_cpu", [](at::TensorList tensors) {
    std::vector<Tensor> copies;  // A CPU operator may resize its output, which a view forbids.
    for (const Tensor& tensor : tensors)
      copies.push_back(tensor.numel() ? on_cpu(tensor) : on_cpu(tensor).clone());
    return copies;
  });
  m.impl("resize_", at::native::resize_);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Storage", [](Tensor& self, at::Storage storage) -> Tensor& {
    return at::native::set_(self, storage);
  });
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  m.impl("record_stream", [](Tensor&, c10::Stream) {});
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY(simulated_npu, m) { m.def("on_cpu", on_cpu); }

// What Volley's binding takes from the real library.
c10_npu::NPUStream c10_npu::getCurrentNPUStream(c10::DeviceIndex) {
  return NPUStream(NPUStream::UNCHECKED, c10::Stream(c10::Stream::DEFAULT, here()));
}
aclrtStream c10_npu::NPUStream::stream(const bool) const { return nullptr; }
void at_npu::native::OpCommand::RunOpApi(const std::string&, PROC_FUNC launch, bool) { launch(); }
