// Tells a CPU build of torch that it has a CUDA device, so that indexing and autograd accept fake CUDA tensors.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

// Autograd asks for streams and events, which the no-op guard refuses.
struct IdleDevice final : c10::impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, Device(DeviceType::CUDA, 0)); }
  void block(void*, const Stream&) const override {}
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, IdleDevice)

// torch looks the hooks up by this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
