"""The worker: its device, its kernels and its warm-up. Memory profiling is vLLM's."""

from typing import Any

import torch
from torch_npu import npu
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.utils import request_memory

from ...ops import ascend
from ...runtime import logger
from ...spec_decode.worker.startup import announce
from ..base.saving import SavingWorker
from ..base.worker import BaseWorker
from . import environment, layers
from .limits import limits
from .runner import ExactLengthsRunner


class AscendWorker(BaseWorker, SavingWorker):
    limits = limits

    def open_device(self) -> None:
        environment.set_defaults()  # Under Ray, a worker inherits nothing from the engine.
        self.device = choose_device(self.parallel_config.assigned_physical_gpu_ids, self.local_rank)
        self.local_rank: int = self.device.index  # vLLM's groups take their device from this.
        npu.set_device(self.device)
        limits.enforce(limits.of_chip(npu.get_device_name(self.device.index)))
        layers.install()
        for name, problem in (problems := ascend.install(self.device)).items():
            logger.warning(
                "Volley Ascend backend: %s runs in Triton, because %s. For the Ascend C kernel, "
                "source CANN's set_env.sh and reinstall vllm-volley from source.",
                name,
                problem,
            )
        announce(self.vllm_config, "Ascend", "Triton kernels" if problems else "Ascend C kernels")

    def _init_workspace_and_model_runner(self) -> None:
        npu.empty_cache()
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        super()._init_workspace_and_model_runner()

    def _make_model_runner(self) -> Any:
        if self.speculative_config is not None and self.scheduler_config.async_scheduling:
            return ExactLengthsRunner(self.vllm_config, self.device)
        return super()._make_model_runner()

    def compute_weight_checksums(self) -> dict[str, str]:
        self.refuse_if_quantized("checksums of")
        return super().compute_weight_checksums()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.refuse_if_quantized("reloading")
        super().reload_weights(*args, **kwargs)

    def start_weight_update(self, *args: Any, **kwargs: Any) -> None:
        self.refuse_if_quantized("updating")
        super().start_weight_update(*args, **kwargs)

    def warm_up(self) -> None:
        warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        if self.model_runner.needs_cudagraph_capture():
            self.model_runner.capture_model()


def choose_device(assigned: list[int] | None, local_rank: int) -> torch.device:
    """torch_npu numbers the devices in ASCEND_RT_VISIBLE_DEVICES from 0.

    assigned: this engine's share of the machine's devices, under data parallelism or --device-ids.
    """
    if assigned is not None:
        set_assigned_physical_gpu_ids(assigned)
    count = len(assigned) if assigned else npu.device_count()
    if local_rank < count:
        index = current_platform.logical_device_id_to_visible_device_id(local_rank)
        if index < npu.device_count():
            return torch.device("npu", index)
    raise ValueError(
        f"This layout needs more NPUs than the {npu.device_count()} that are visible. Lower the "
        "parallel sizes, or list more in ASCEND_RT_VISIBLE_DEVICES."
    )
