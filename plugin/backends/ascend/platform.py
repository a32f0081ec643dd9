"""The platform that vLLM sees. It finds whatever is not defined here in `torch.npu`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch_npu import npu

from ... import backends
from ...runtime import logger, start_worker
from ..base.platform import BasePlatform
from . import environment, graph_budget
from .limits import BLOCK_SIZE, DTYPES, limits

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults


class AscendPlatform(BasePlatform):
    device_name = "npu"
    device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    ray_device_key = "NPU"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"

    speculator_traits = BasePlatform.speculator_traits._replace(needs_host_lengths=True)
    limits = limits
    worker = f"{__package__}.worker.AscendWorker"
    attention = f"{__package__}.attention.AscendAttentionBackend"
    latent_attention = f"{__package__}.latent.AscendLatentBackend"
    products = f"{__package__}.products"
    communicator = f"{backends.__name__}.base.communicator.Communicator"
    router = f"{__package__}.router.AscendRouter"
    state_dtypes = "float32", "bfloat16"
    graph_mode = "FULL_DECODE_ONLY"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return DTYPES

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        cache, spec = vllm_config.cache_config, vllm_config.speculative_config
        is_hybrid = (spec.target_model_config if spec else vllm_config.model_config).is_hybrid
        # A hybrid's block is as large as a state, and attention sees it as several.
        if not is_hybrid or cache.block_size % BLOCK_SIZE:
            if cache.user_specified_block_size and (asked := cache.block_size) != BLOCK_SIZE:
                logger.info("The NPU takes blocks of %d tokens, not %d.", BLOCK_SIZE, asked)
            cache.block_size = BLOCK_SIZE
        if not is_hybrid:  # See `latent.split_cache`.
            vllm_config.scheduler_config.disable_hybrid_kv_cache_manager = True
        environment.set_defaults()
        vllm_config.kernel_config.enable_jit_warmup = False  # That one is for CUDA's kernels.
        super().check_and_update_config(vllm_config)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from . import host_kernels, sampling

        host_kernels.install()
        sampling.install()
        start_worker()

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    def get_cudagraph_capture_defaults(self, vllm_config: VllmConfig) -> CUDAGraphCaptureDefaults:
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        return CUDAGraphCaptureDefaults(
            max_prefill_tokens=0,
            max_decode_requests=graph_budget.MAX_REQUESTS,
            max_decode_tokens=graph_budget.MAX_TOKENS,
        )

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        from ...spec_decode.config.graph_sizes import request_counts

        return request_counts(max_requests)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return npu.get_device_name(device_id)

    @classmethod
    def get_current_memory_usage(cls, device: torch.types.Device | None = None) -> float:
        return npu.memory_allocated(device)

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        npu.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        npu.manual_seed_all(seed)
