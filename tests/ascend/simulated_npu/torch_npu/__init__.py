"""The simulated NPU: a torch_npu on CPU memory. `tests.ascend.builds` sets its variables."""

import torch

from torch_npu import device, for_vllm_ascend, graphs, hccl, launches, npu, operators, profiler

__version__ = torch.__version__
__all__ = ["device", "graphs", "hccl", "launches", "npu", "profiler"]

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()
globals().update({name: getattr(torch.ops.npu, name) for name in operators.NAMES})
globals().update(for_vllm_ascend.NAMES)
# transformers imports this wherever it finds an NPU.
npu_fusion_attention = None
# vLLM calls this as it stops, and there is no allocator of pinned memory here for it to reach.
torch.accelerator.empty_host_cache = lambda: None
