// An accelerator for torch that computes on the CPU. Like a GPU it refuses operators that mix devices, and it counts
// the moments at which the host would have to wait for it, and its peak memory.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <set>

using namespace at;
using std::optional;

long waits = 0, peak_bytes = 0;
static std::atomic<long> live_bytes = 0;
static thread_local bool computing = false;
static const Device DEVICE(kPrivateUse1, 0);
static const DispatchKeySet KEYS(DispatchKey::PrivateUse1);

static struct : Allocator {
  DataPtr allocate(size_t size) override {
    long* block = (long*)aligned_alloc(64, (size + 127) / 64 * 64);  // its first 64 bytes hold the size
    peak_bytes = std::max(peak_bytes, live_bytes += *block = size);
    return {size ? block + 8 : nullptr, block, [](void* block) { live_bytes -= *(long*)block, free(block); }, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} memory;

static void grow(const Storage& storage, size_t size) {
  DataPtr bigger = memory.allocate(size);
  if (storage.data() && size) memcpy(bigger.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(bigger));
  storage.set_nbytes(size);
}

struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override { grow(storage, size); }
};

struct Guard : c10::impl::NoOpDeviceGuardImpl<kPrivateUse1> {
  Device exchangeDevice(Device) const override { return DEVICE; }
  Device getDevice() const override { return DEVICE; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, DEVICE); }
  Stream getDefaultStream(Device) const override { return getStream(DEVICE); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(DEVICE); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

static Tensor on_host(const Tensor& t) {
  return t.is_cpu() ? t : from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(kCPU));
}

static Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  waits += !computing && (to.is_cpu() || (from.is_cpu() && !non_blocking));
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

static const Tensor& resize(const Tensor& t, IntArrayRef size, optional<MemoryFormat>) {
  if (t.sizes() == size) return t;
  t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (t.storage_offset() + t.numel()) * t.itemsize();
  if (needed > t.storage().nbytes()) grow(t.storage(), needed);
  return t;
}

static void compute(const OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> waiting = {
      "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select", "aten::bincount",
      "aten::_unique2", "aten::repeat_interleave"};
  const std::string& name = op.schema().name();
  waits += waiting.count(name);
  auto check = [&](const IValue& value) {
    bool is_on_host = value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu();
    TORCH_CHECK(!is_on_host || value.toTensor().dim() == 0, name, " mixes devices");
  };
  for (const IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    check(argument);
    if (argument.isList()) for (const IValue& item : argument.toListRef()) check(item);
  }
  computing = true;
  native::cpu_fallback(op, stack, true);
  computing = false;
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  c10::SetAllocator(kPrivateUse1, &memory);
  RegisterPrivateUse1HooksInterface(new Hooks);
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&compute>());
}

#define OPTIONS optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", [](IntArrayRef size, OPTIONS, optional<MemoryFormat> format) -> Tensor {
    return at::detail::empty_generic(size, &memory, KEYS, dtype_or_default(dtype), format);
  });
  m.impl("empty_strided", [](IntArrayRef size, IntArrayRef stride, OPTIONS) -> Tensor {
    return at::detail::empty_strided_generic(size, stride, &memory, KEYS, dtype_or_default(dtype));
  });
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", [](const Tensor& from, const Tensor& to) {
    return copy(from, resize(to, from.sizes(), {}), false);
  });
  m.impl("resize_", resize);
  m.impl("set_.source_Storage", [](Tensor& t, Storage storage) -> Tensor& {
    t.unsafeGetTensorImpl()->set_sizes_contiguous(storage.nbytes() / t.itemsize());
    t.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    return t;
  });
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("unfold", native::unfold);
  // A GPU has kernels for these. The general ones read their offsets back, or mix their lists.
  for (auto name : {"_grouped_mm", "_fused_adamw_"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&compute>());
}
