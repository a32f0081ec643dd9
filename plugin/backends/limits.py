"""What no backend of Volley's own can run, refused at start-up with the fix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# Whether it is in use, what it is, and the fix.
Limit = tuple[object, str, str]

ANOTHER_MODEL = "Choose another text-only decoder model"


def flags(config: object, *names: str) -> Iterator[Limit]:
    for name in names:
        yield getattr(config, name), f"--{name.replace('_', '-')}", "Drop the flag"


class Limits:
    """A backend's subclass adds its own to `of_engine` and `of_model`."""

    backend: ClassVar[str]
    # Those of vLLM's speculative methods whose kernels run on it.
    host_methods: ClassVar[tuple[str, ...]] = ("draft_model", "eagle3", "ngram", "ngram_gpu")
    recurrent_models: ClassVar[tuple[str, ...]] = ()

    def refuse(self, what: str, fix: str = ANOTHER_MODEL) -> NoReturn:
        raise ValueError(f"Volley's {self.backend} backend does not support {what}. {fix}.")

    def enforce(self, limits: Iterable[Limit]) -> None:
        for in_use, what, fix in limits:
            if in_use:
                self.refuse(what, fix)

    def of_engine(self, config: VllmConfig) -> Iterator[Limit]:
        yield from self.of_layout(config.parallel_config)
        yield config.lora_config, "LoRA", "Merge the adapter into the model, and drop --enable-lora"
        yield config.kv_transfer_config, "KV connectors", "Drop --kv-transfer-config"
        yield config.watermark_config, "watermarking", "Drop --watermark-config"
        if config.model_config is not None:
            yield from self.of_model(config.model_config)
        if config.speculative_config is not None:
            yield from self.of_speculation(config.speculative_config)

    def of_layout(self, parallel: ParallelConfig) -> Iterator[Limit]:
        for kind in ("pipeline", "prefill_context", "decode_context"):
            yield (
                getattr(parallel, f"{kind}_parallel_size") > 1,
                f"{kind.replace('_', ' ')} parallelism",
                f"Use --tensor-parallel-size instead of --{kind.replace('_', '-')}-parallel-size",
            )
        yield (
            parallel.all2all_backend != "allgather_reducescatter",
            f"the {parallel.all2all_backend} way to reach experts",
            "Drop --all2all-backend",
        )
        yield from flags(
            parallel,
            "enable_eplb",
            "enable_dbo",
            "enable_elastic_ep",
            "enable_batch_sharded_sampling",
        )

    def of_model(self, model: ModelConfig) -> Iterator[Limit]:
        recurrent = model.is_hybrid or model.is_attention_free
        for in_use, kind in (
            (
                recurrent and model.hf_text_config.model_type not in self.recurrent_models,
                "state-space",
            ),
            (model.is_encoder_decoder, "encoder-decoder"),
            (model.is_multimodal_model, "multimodal"),
            (model.runner_type == "pooling", "pooling"),
        ):
            yield in_use, f"{kind} models such as {model.model}", ANOTHER_MODEL
        yield model.quantization, f"{model.quantization} weights", "Use an unquantized checkpoint"
        yield from flags(
            model, "enable_prompt_embeds", "enable_trace_replay", "return_sampling_mask"
        )

    def of_speculation(self, spec: SpeculativeConfig) -> Iterator[Limit]:
        method = spec.custom_method or spec.method
        yield (
            not method.startswith("volley") and method not in self.host_methods,
            f"the speculative method '{method}'",
            f"Use one of: {', '.join(('volley', *self.host_methods))}",
        )
        for name, default in (
            ("rejection_sample_method", "standard"),
            ("draft_sample_method", "greedy"),
            ("enable_adaptive_verification", False),
        ):
            value = getattr(spec, name)
            yield value != default, f"{name}={value!r}", "Remove it from the speculative config"
        if spec.draft_model_config is not None:
            yield from self.of_model(spec.draft_model_config)

    def of_attention(self, selected: Any, layer: AttentionSelectorConfig) -> Iterator[Limit]:
        yield (
            # The host's own are for other devices. One that a plugin registered may be for this.
            selected is not None and not selected.is_overridden(),
            f"the attention backend {selected}",
            "Drop --attention-backend",
        )
        yield (
            layer.kv_cache_dtype not in (None, "auto", str(layer.dtype).removeprefix("torch.")),
            f"a KV cache in {layer.kv_cache_dtype}",
            "Drop --kv-cache-dtype",
        )
        for in_use, what in (
            (layer.use_sparse, "sparse attention"),
            (layer.use_mla and layer.has_sliding_window, "latent attention in a window"),
            (layer.has_sink, "attention sinks"),
            (
                layer.attn_type != "decoder" or layer.use_non_causal or layer.use_mm_prefix,
                "attention that is not causal",
            ),
            (layer.use_rswa, "reference sliding-window attention"),
        ):
            yield in_use, what, ANOTHER_MODEL
