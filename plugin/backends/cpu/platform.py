"""The platform that vLLM sees."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from .. import engine
from . import memory, sharing
from .limits import limits

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig


class CpuPlatform(Platform):
    # PlatformEnum.CPU would send the host to `_C` ops that its CUDA wheel lacks.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    # See `spec_decode.options`.
    speculator_choices: ClassVar[dict[str, tuple[str, ...]]] = {
        "acceptance": engine.RULES,
        "draft_weights": ("int8", "original"),
    }

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        limits.enforce(limits.of_engine(vllm_config))
        sharing.record_workers(vllm_config)
        # The model and the scheduler share the cores, so there is nothing to overlap.
        vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.speculative_config is not None:
            engine.install_scheduler(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.CpuWorker"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        engine.validate_request(params)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        # The host's stand-ins for CUDA streams and events must be in place before its runner is
        # imported, and this is the first hook that runs in workers alone.
        import vllm.v1.worker.cpu.shm  # noqa: F401

        from ...patch import ledger
        from .. import host_kernels

        host_kernels.install()
        ledger.apply("cpu", worker=True)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        limits.enforce(limits.of_attention(selected_backend, attn_selector_config))
        if selected_backend is not None:
            return selected_backend.get_path()
        if attn_selector_config.use_mla:
            return f"{__package__}.latent.CpuLatentBackend"
        return f"{__package__}.attention.CpuAttentionBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from ..latent import NoPrefill

        return NoPrefill

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.communicator.CpuCommunicator"

    @classmethod
    def import_kernels(cls) -> None:
        """The host's own kernels are for CUDA."""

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

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """A target and its drafter may both have a layer 0."""
