"""What the CPU backend cannot run, refused at start-up with the fix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from ...ops.cpu.arguments import BLOCK_MULTIPLE

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# Whether it is in use, what it is, and the fix.
Limit = tuple[object, str, str]

ANOTHER_MODEL = "Choose a dense, text-only decoder model"
# Those of vLLM's speculative methods whose kernels have twins.
HOST_METHODS = ("draft_model", "eagle3", "ngram", "ngram_gpu")


def refuse(what: str, fix: str = ANOTHER_MODEL) -> NoReturn:
    raise ValueError(f"Volley's CPU backend does not support {what}. {fix}.")


def _enforce(*limits: Limit) -> None:
    for in_use, what, fix in limits:
        if in_use:
            refuse(what, fix)


def check_engine(config: VllmConfig) -> None:
    parallel, cache = config.parallel_config, config.cache_config
    _enforce(
        (
            parallel.world_size_across_dp > 1,
            "more than one worker",
            "Set every parallel size to 1: a single worker uses all the cores",
        ),
        (config.lora_config, "LoRA", "Merge the adapter into the model, and drop --enable-lora"),
        (config.kv_transfer_config, "KV connectors", "Drop --kv-transfer-config"),
        (config.watermark_config, "watermarking", "Drop --watermark-config"),
        (
            cache.block_size % BLOCK_MULTIPLE,
            f"a block size of {cache.block_size}",
            f"Set --block-size to a multiple of {BLOCK_MULTIPLE}",
        ),
    )
    if config.model_config is not None:
        _enforce(*_model_limits(config.model_config))
    if config.speculative_config is not None:
        _enforce(*_speculation_limits(config.speculative_config))


def _model_limits(model: ModelConfig) -> Iterator[Limit]:
    recurrent = model.is_hybrid or model.is_attention_free
    for in_use, kind in (
        (model.is_moe, "mixture-of-experts"),
        (recurrent and model.hf_text_config.model_type != "lfm2", "state-space"),
        (model.is_encoder_decoder, "encoder-decoder"),
        (model.is_multimodal_model, "multimodal"),
        (model.runner_type == "pooling", "pooling"),
    ):
        yield in_use, f"{kind} models such as {model.model}", ANOTHER_MODEL
    yield model.quantization, f"{model.quantization} weights", "Use an unquantized checkpoint"
    for flag in ("enable_prompt_embeds", "enable_trace_replay", "return_sampling_mask"):
        yield getattr(model, flag), f"--{flag.replace('_', '-')}", "Drop the flag"


def _speculation_limits(spec: SpeculativeConfig) -> Iterator[Limit]:
    method = spec.custom_method or spec.method
    yield (
        not method.startswith("volley") and method not in HOST_METHODS,
        f"the speculative method '{method}'",
        f"Use one of: volley, {', '.join(HOST_METHODS)}",
    )
    for name, default in (
        ("rejection_sample_method", "standard"),
        ("draft_sample_method", "greedy"),
        ("enable_adaptive_verification", False),
    ):
        value = getattr(spec, name)
        yield value != default, f"{name}={value!r}", "Remove it from the speculative config"
    if spec.draft_model_config is not None:
        yield from _model_limits(spec.draft_model_config)


def check_attention(selected_backend: Any, layer: AttentionSelectorConfig) -> None:
    dtype = layer.kv_cache_dtype
    _enforce(
        (
            # The host's own are for other devices. One that a plugin registered may be for this.
            selected_backend is not None and not selected_backend.is_overridden(),
            f"the attention backend {selected_backend}",
            "Drop --attention-backend",
        ),
        (
            dtype not in (None, "auto", str(layer.dtype).removeprefix("torch.")),
            f"a KV cache in {dtype}",
            "Drop --kv-cache-dtype",
        ),
        (layer.use_mla or layer.use_sparse, "latent or sparse attention", ANOTHER_MODEL),
        (layer.has_sink, "attention sinks", ANOTHER_MODEL),
        (
            layer.attn_type != "decoder" or layer.use_non_causal or layer.use_mm_prefix,
            "attention that is not causal",
            ANOTHER_MODEL,
        ),
        (layer.use_rswa, "reference sliding-window attention", ANOTHER_MODEL),
    )
