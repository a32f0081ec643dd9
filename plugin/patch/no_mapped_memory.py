"""Makes the runner copy its small inputs to the device, from pinned memory."""

from .base import Patch

PATCH = Patch(
    name="no_mapped_memory",
    target="vllm.v1.worker.gpu.buffer_utils:is_uva_available",
    parameters=(),
    backends=("ascend",),
    why="vLLM takes pinned memory to mean that kernels can read it in place, by a CUDA op.",
    remove_when="A platform can say that it has pinned memory but no mapping of it.",
    replace=lambda _: lambda: False,
    process="worker",
)
