"""What the platforms share where Volley supplies the whole device layer: the CPU and Ascend."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any, ClassVar

from vllm.platforms.interface import Platform, PlatformEnum

from ...families import DELTA_NETS, as_text_only
from .. import engine
from . import connectors
from .limits import Limits, is_text_only, models_of

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# vLLM imports torch's extension builder, which warns when it finds nvcc but no GPU. That import
# comes before any patch is applied.
logging.getLogger("torch.utils.cpp_extension").addFilter(
    lambda record: not record.getMessage().startswith("No CUDA runtime is found")
)


class BasePlatform(Platform):
    # PlatformEnum.CPU would make vLLM call its own CPU kernels, which its CUDA wheel lacks.
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"
    speculator_traits = engine.TRAITS._replace(adopts_heads=True)

    limits: ClassVar[Limits]
    # Classes by name, since most processes should not import them.
    worker: ClassVar[str]
    attention: ClassVar[str]
    latent_attention: ClassVar[str]
    communicator: ClassVar[str]
    # A module. See `quantization.products`.
    products: ClassVar[str]
    # What Gated DeltaNet's states may be kept in. The first stands in for any other.
    state_dtypes: ClassVar[tuple[str, ...]] = ("float32",)
    router: ClassVar[str] = "vllm.model_executor.layers.fused_moe.router.cpu_router.CPURouter"
    # The name of a `CUDAGraphMode`, used unless the user has turned graphs off.
    graph_mode: ClassVar[str] = "NONE"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        if vllm_config.model_config.runner_type == "pooling":  # It never decodes.
            compilation.cudagraph_mode = CUDAGraphMode.NONE
        if compilation.cudagraph_mode != CUDAGraphMode.NONE:
            compilation.cudagraph_mode = CUDAGraphMode[cls.graph_mode]
        if vllm_config.speculative_config is not None:
            engine.make_room_for_drafts(vllm_config)
        if vllm_config.kv_transfer_config:
            connectors.choose(vllm_config.kv_transfer_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        cache = vllm_config.cache_config
        cache.mamba_cache_dtype = "auto"  # A convolution's state is only its last inputs.
        for model in models_of(vllm_config):
            if model.runner == "draft" or is_text_only(model):
                as_text_only(model)
            if model.hf_text_config.model_type in DELTA_NETS:
                dtype = cls._state_dtype(model, cache.mamba_ssm_cache_dtype)
                model.hf_text_config.mamba_ssm_dtype = cache.mamba_ssm_cache_dtype = dtype
        if vllm_config.model_config.hf_text_config.model_type.startswith("gemma4"):
            attention = vllm_config.attention_config  # vLLM has chosen a GPU's, for its heads.
            if getattr(attention.backend, "name", None) == "TRITON_ATTN":
                attention.backend = None
        if vllm_config.model_config.is_mm_prefix_lm:  # A picture's tokens see each other.
            vllm_config.scheduler_config.disable_chunked_mm_input = True
        cls.limits.check(vllm_config)
        if vllm_config.speculative_config is not None:
            engine.install_scheduler(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = cls.worker

    @classmethod
    def _state_dtype(cls, model: ModelConfig, asked: str) -> str:
        """The user's, or else the checkpoint's, or else the model's own."""
        if asked == "auto":
            stated = getattr(model.hf_text_config, "mamba_ssm_dtype", None)
            asked = str(stated or model.dtype).removeprefix("torch.")
        return asked if asked in cls.state_dtypes else cls.state_dtypes[0]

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
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.adapters.Adapters"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return cls.communicator

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing: vLLM's compiled kernels are for CUDA."""

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Allows two KV caches with one layer number: a target and its drafter each have a 0."""
