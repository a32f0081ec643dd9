"""What the platforms share where Volley supplies the whole device layer: the CPU and Ascend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from vllm.platforms.interface import Platform, PlatformEnum

from . import engine
from .limits import Limits

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig


class BasePlatform(Platform):
    # PlatformEnum.CPU would send the host to `_C` ops that its CUDA wheel lacks.
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"
    speculator_traits = engine.TRAITS

    limits: ClassVar[Limits]
    # Classes by name, since most processes should not import them.
    worker: ClassVar[str]
    attention: ClassVar[str]
    latent_attention: ClassVar[str]
    communicator: ClassVar[str]
    # Unless the user has turned graphs off.
    graph_mode: ClassVar[str] = "NONE"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        if compilation.cudagraph_mode != CUDAGraphMode.NONE:
            compilation.cudagraph_mode = CUDAGraphMode[cls.graph_mode]

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        cls.limits.enforce(cls.limits.of_engine(vllm_config))
        if vllm_config.speculative_config is not None:
            engine.install_scheduler(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = cls.worker

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        engine.validate_request(params)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        cls.limits.enforce(cls.limits.of_attention(selected_backend, attn_selector_config))
        if selected_backend is not None:
            return selected_backend.get_path()
        return cls.latent_attention if attn_selector_config.use_mla else cls.attention

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from .latent import NoPrefill

        return NoPrefill

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return cls.communicator

    @classmethod
    def import_kernels(cls) -> None:
        """The host's own kernels are for CUDA."""

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """A target and its drafter may both have a layer 0."""
