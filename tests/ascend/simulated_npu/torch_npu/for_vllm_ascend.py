"""What vllm-ascend takes from torch_npu, and Volley's own backend does not."""

import sys
from types import ModuleType, SimpleNamespace

import torch

from torch_npu import device, graphs, hccl, npu, operators


@graphs.as_one_task
def _attend_into(*, out, workspace, **arguments):
    out[0].copy_(operators.call("npu_fused_infer_attention_score", **arguments)[0])


@torch.library.impl("aten::convolution_overrideable", "PrivateUse1")
def _convolve(*arguments):
    return torch.convolution(*device.on_cpu(arguments)).to("npu", non_blocking=True)


torch.ops.npu.npu_fused_infer_attention_score.out = _attend_into
NAMES = {
    # The formats of later chips, which it lists as it is imported.
    **{name: name for name in ("float4_e2m1fn_x2", "float8_e8m0fnu", "hifloat8")},
    "_C": SimpleNamespace(
        _weak_ref_tensor=lambda tensor: tensor,
        _distributed_c10d=SimpleNamespace(ProcessGroupHCCL=hccl.Hccl),
    ),
    "_npu_fused_infer_attention_score_get_max_workspace": lambda query, **_: query.new_empty(1),
    # It only compares an operator with this one, and only warms a library up with the other.
    "_npu_paged_attention": None,
    "_npu_matmul_add_fp32": lambda *_: None,
}
# It imports these, which set up compilers and hold kernels that a dense model never calls.
RECURRENT = "causal_conv1d_fn", "causal_conv1d_update", "recurrent_gated_delta_rule"
for name, names in {
    "torch_npu._C._distributed_c10d": {"ProcessGroupHCCL": hccl.Hccl},
    "torch_npu._inductor": {},
    "torch_npu.op_plugin.atb._atb_ops": {"_register_atb_extensions": lambda: None},
    "acl.rt": {"memcpy": None},
    "fla_npu.ops.ascendc": dict.fromkeys([*RECURRENT, "chunk_kda_fwd", "recurrent_kda"]),
}.items():
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(names)
npu.memory = SimpleNamespace(NPUPluggableAllocator=None)  # It is named in an annotation.
torch.distributed.is_hccl_available = lambda: True
