"""The platform that vLLM sees."""

from __future__ import annotations

from typing import TYPE_CHECKING

import psutil
import torch

from ... import runtime
from ..base.platform import BasePlatform
from . import memory, sharing
from .limits import limits

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class CpuPlatform(BasePlatform):
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"

    speculator_traits = BasePlatform.speculator_traits._replace(
        draft_weights=("int8", "original"),
        is_synchronous=True,
        verifies_cheaply=False,
        total_memory=lambda: memory.measure().total,
    )
    limits = limits
    worker = f"{__package__}.worker.CpuWorker"
    attention = f"{__package__}.attention.CpuAttentionBackend"
    latent_attention = f"{__package__}.latent.CpuLatentBackend"
    products = f"{__package__}.products"
    communicator = f"{__package__}.communicator.CpuCommunicator"

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        sharing.record_workers(vllm_config)
        # The model and the scheduler share the cores, so only stages have anything to overlap.
        if vllm_config.parallel_config.pipeline_parallel_size == 1:
            vllm_config.scheduler_config.async_scheduling = False
        super().check_and_update_config(vllm_config)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        # Importing this replaces CUDA's streams and events with dummies. That must happen before
        # vLLM's runner is imported, and this is the first hook that runs only in workers.
        import vllm.v1.worker.cpu.shm  # noqa: F401

        from ..base import host_kernels

        host_kernels.install()
        runtime.start_worker()

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return memory.measure().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.types.Device | None = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.cpu.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True
