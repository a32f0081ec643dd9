// torch_npu is made for a CPU build of torch, and aborts if CUDA has registered allocator settings.
#include <c10/core/AllocatorConfig.h>

extern "C" void forget_cuda() {
  c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys().clear();
}
