"""What the CPU and Ascend backends refuse or ignore, said at start-up with the fix."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from vllm import envs

from ...families import RECURRENT, SIGHTED
from ...runtime import logger
from . import connectors

if TYPE_CHECKING:
    from torch import nn
    from vllm import EngineArgs
    from vllm.config import LoRAConfig, ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# Something true if the feature is in use, the feature's name, and the fix.
Limit = tuple[object, str, str]

ANOTHER_MODEL = "Choose another model"
AT_LOAD = " at load"
MERGE = "Merge the adapter into the model, and drop --enable-lora"
TO_FREE_MEMORY = "stop the engine to free its memory"


@contextlib.contextmanager
def about(model: ModelConfig) -> Iterator[None]:
    """Makes an error raised inside it name the model, as the target or the drafter."""
    name = f"{'drafter' if model.runner == 'draft' else 'target'} {model.model}"
    try:
        yield
    except Exception as error:
        # A refusal carries the name in its message, which is all that pydantic passes on.
        if type(error) is ValueError:
            error.args = (f"The {name} cannot run. {error}",)
        else:
            error.add_note(f"This concerns the {name}.")
        raise


def models_of(config: VllmConfig) -> list[ModelConfig]:
    drafter = config.speculative_config and config.speculative_config.draft_model_config
    return list(filter(None, (config.model_config, drafter)))


def is_text_only(model: ModelConfig) -> bool:
    return model.is_multimodal_model and model.multimodal_config.language_model_only


def flags(config: object, *names: str) -> Iterator[Limit]:
    """A limit for each named field of `config`, which its command-line flag sets."""
    for name in names:
        yield getattr(config, name), f"--{name.replace('_', '-')}", "Drop the flag"


class Limits:
    """Each `of_` method lists the limits on one subject. A backend's subclass adds its own."""

    backend: ClassVar[str]
    # vLLM's own speculative methods that run on this backend.
    host_methods: ClassVar[tuple[str, ...]] = ("draft_model", "ngram", "ngram_gpu")
    # The kinds of quantization that run on it, as `Quantization.names` gives them.
    schemes: ClassVar[tuple[str, ...]] = ()
    # Ends the fix for what only a cluster needs, where another platform has that.
    for_clusters: ClassVar[str] = ""
    # The keys of --additional-config that it follows.
    additional_settings: ClassVar[tuple[str, ...]] = ()
    # By method of the engine: what it does, and the fix. See `patch.refused_calls`.
    refused_calls: ClassVar[dict[str, tuple[str, str]]] = {
        "sleep": ("sleeping at level 1 or 2", f"Use level 0 to pause it, or {TO_FREE_MEMORY}"),
        "release_kv_cache_memory": ("releasing the KV cache", TO_FREE_MEMORY.capitalize()),
    }

    def refusal(self, what: str, fix: str) -> str:
        return f"Volley's {self.backend} backend does not support {what}. {fix}."

    def refuse(self, what: str, fix: str = ANOTHER_MODEL) -> NoReturn:
        raise ValueError(self.refusal(what, fix))

    def enforce(self, limits: Iterable[Limit]) -> None:
        for in_use, what, fix in limits:
            if in_use:
                self.refuse(what, fix)

    def check(self, config: VllmConfig) -> None:
        """Enforces what a config alone shows. Layers enforce the rest as they are built."""
        # What no flag can mend comes first, so that a fix which is offered does lead to a server.
        for model in models_of(config):
            with about(model):
                self.enforce(self.of_quantization(model, config))
                self.enforce(self.of_model(model))
                self.enforce(self.of_loading(model, config))
        self.enforce(self.of_engine(config))

    def warn_of_ignored(self, args: EngineArgs, config: VllmConfig) -> None:
        for is_given, what, fix in self.of_ignored(args, config):
            if is_given:
                logger.warning("Volley's %s backend ignores %s. %s.", self.backend, what, fix)

    def of_ignored(self, args: EngineArgs, config: VllmConfig) -> Iterator[Limit]:
        """Settings that have no effect. `args` is what the user gave, and `config` the outcome."""
        yield (
            args.async_scheduling and not config.scheduler_config.async_scheduling,
            "--async-scheduling",
            "Drop the flag",
        )
        for name in ("mode", "cudagraph_mode"):
            asked, used = (getattr(it.compilation_config, name) for it in (args, config))
            yield (
                isinstance(asked, type(used)) and asked != used and not args.enforce_eager,
                f"{name} in --compilation-config, and uses {used.name}",
                "Remove it",
            )
        yield envs.VLLM_SSM_CONV_STATE_LAYOUT == "DS", "VLLM_SSM_CONV_STATE_LAYOUT", "Unset it"
        for name in ("mamba_cache_dtype", "mamba_ssm_cache_dtype"):
            is_changed = getattr(args, name) not in ("auto", getattr(config.cache_config, name))
            yield is_changed, f"--{name.replace('_', '-')}", "Drop the flag"
        for name in args.additional_config or ():
            what = f"{name} in --additional-config"
            yield name not in self.additional_settings, what, f"Remove it{self.for_clusters}"
        # -O2 is the default, and the lower levels only turn things off.
        yield args.optimization_level > 2, "-O3", "Drop the flag"
        for name in ("moe_backend", "linear_backend"):
            yield getattr(args, name) != "auto", f"--{name.replace('_', '-')}", "Drop the flag"

    def of_engine(self, config: VllmConfig) -> Iterator[Limit]:
        yield from self.of_layout(config.parallel_config)
        yield (
            config.speculative_config and config.model_config.runner_type == "pooling",
            "speculation for a pooling model, which generates nothing",
            "Drop --speculative-config",
        )
        if config.lora_config:
            yield from self.of_adapters(config.lora_config, config.model_config)
        if config.kv_transfer_config:
            yield from self.of_connector(config)
        # vLLM turns this flag into a KV connector only after the platform has seen the config.
        yield from flags(config.cache_config, "kv_offloading_size", "use_replayssm")
        spec, dtype = (
            config.speculative_config,
            str(config.model_config.dtype).removeprefix("torch."),
        )
        for asked, fix in (
            (config.cache_config.cache_dtype, "Set --kv-cache-dtype to auto"),
            (spec and spec.kv_cache_dtype, "Remove kv_cache_dtype from the speculative config"),
        ):
            yield asked not in (None, "auto", dtype), f"a KV cache in {asked}", fix
        yield config.watermark_config, "watermarking", "Drop --watermark-config"
        yield envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT", "Unset it"
        if config.speculative_config is not None:
            yield from self.of_speculation(config.speculative_config)

    def of_adapters(self, lora: LoRAConfig, model: ModelConfig) -> Iterator[Limit]:
        yield model.use_mla, "LoRA with latent attention", MERGE
        of_attention = {"qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj"}
        yield (
            model.is_moe and not (lora.target_modules and of_attention >= {*lora.target_modules}),
            "LoRA on experts",
            f"{MERGE}. For adapters of attention alone, add --lora-target-modules qkv_proj o_proj",
        )
        yield lora.lora_dtype != model.dtype, "adapters in another dtype", "Drop --lora-dtype"
        yield from flags(
            lora, "fully_sharded_loras", "enable_tower_connector_lora", "specialize_active_lora"
        )

    def of_connector(self, config: VllmConfig) -> Iterator[Limit]:
        """One from a module of the user's may fit, if it moves whole blocks."""
        transfer, drop = config.kv_transfer_config, "Drop --kv-transfer-config"
        yield (
            not transfer.kv_connector_module_path,
            f"the KV connector {transfer.kv_connector}",
            f"Use {connectors.NAME}{self.for_clusters}",
        )
        if transfer.kv_connector_module_path == connectors.MODULE:
            yield (
                not transfer.get_from_extra_config(connectors.FOLDER, None),
                f"{connectors.NAME} without a folder",
                f"Set {connectors.FOLDER} in kv_connector_extra_config",
            )
            model = config.model_config
            yield model.is_hybrid, f"{connectors.NAME} for a hybrid model", drop + self.for_clusters
            yield model.runner_type == "pooling", f"{connectors.NAME} for a pooling model", drop

    def of_layout(self, parallel: ParallelConfig) -> Iterator[Limit]:
        for kind in ("prefill_context", "decode_context"):
            yield (
                getattr(parallel, f"{kind}_parallel_size") > 1,
                f"{kind.replace('_', ' ')} parallelism",
                f"Use --tensor-parallel-size instead of --{kind.replace('_', '-')}-parallel-size",
            )
        yield (
            parallel.all2all_backend != "allgather_reducescatter",
            f"the {parallel.all2all_backend} way to reach experts",
            f"Drop --all2all-backend{self.for_clusters}",
        )
        yield parallel.enable_eplb, "--enable-eplb", f"Drop the flag{self.for_clusters}"
        yield from flags(
            parallel, "enable_dbo", "enable_elastic_ep", "enable_batch_sharded_sampling"
        )

    def of_model(self, model: ModelConfig) -> Iterator[Limit]:
        recurrent = model.is_hybrid or model.is_attention_free
        for in_use, kind in (
            (recurrent and model.hf_text_config.model_type not in RECURRENT, "state-space"),
            (model.is_encoder_decoder, "encoder-decoder"),
        ):
            yield in_use, f"{kind} models", ANOTHER_MODEL
        # vLLM builds these models on CUDA's kernels directly, so no layer of ours would see them.
        text = model.hf_text_config
        key_size = text.to_dict().get("head_dim")
        is_sparse = getattr(text, "index_topk", None)
        yield is_sparse, "sparse attention", ANOTHER_MODEL + self.for_clusters
        for in_use, what in (
            (text.model_type == "llama4_text", "experts with weighted inputs"),
            (
                not getattr(text, "kv_lora_rank", None)
                and key_size
                and getattr(text, "v_head_dim", key_size) != key_size,
                "attention whose values differ in size from its keys",
            ),
        ):
            yield in_use, what, ANOTHER_MODEL
        if model.runner != "draft" and model.is_multimodal_model and not is_text_only(model):
            yield (
                model.hf_config.model_type not in SIGHTED,
                f"the images, video or audio of {model.hf_config.model_type} models",
                "Add --language-model-only to serve its text",
            )
            yield from flags(model.multimodal_config, "video_pruning_rate")
        yield from flags(
            model, "enable_prompt_embeds", "enable_trace_replay", "return_sampling_mask"
        )

    def of_quantization(self, model: ModelConfig, config: VllmConfig) -> Iterator[Limit]:
        from .quantization.config import Quantization

        if (quantization := Quantization.of(model)) is None:
            return
        for name in quantization.names():
            yield name not in self.schemes, name, self._other_schemes(name, model)

    def of_loading(self, model: ModelConfig, config: VllmConfig) -> Iterator[Limit]:
        from .quantization.config import Quantization

        load_config = config.load_config
        if model is not config.model_config:
            load_config = config.speculative_config.draft_load_config or load_config
        yield (
            Quantization.of(model) is not None
            and load_config.load_format not in ("auto", "hf", "safetensors", "pt", "mistral"),
            f"quantized weights in the load format {load_config.load_format}",
            "Drop --load-format",
        )

    def _other_schemes(self, name: str, model: ModelConfig) -> str:
        stored = [it for it in self.schemes if not it.endswith(AT_LOAD)]
        if not name.endswith((AT_LOAD, "--quantization-config")):
            return f"Choose a checkpoint that is unquantized, or in one of: {', '.join(stored)}"
        if model.runner == "draft":
            return "Remove the quantization from the speculative config"
        if len(stored) == len(self.schemes):
            return "Drop --quantization and --quantization-config"
        return (
            "For 8 bits, give only --quantization int8_per_channel_weight_only. For 4, give only "
            "--quantization-config "
            """'{"linear": "int4_per_group_32", "moe": "int4_per_group_32"}'"""
        )

    def check_layers(self, model: nn.Module) -> None:
        """A model may pick an attention backend for itself, without asking the platform."""
        for layer in model.modules():
            backend = getattr(layer, "attn_backend", None)
            if isinstance(backend, type) and backend.__module__.startswith("vllm."):
                self.refuse(f"{backend.__name__}, the attention that this model chooses")

    def of_speculation(self, spec: SpeculativeConfig) -> Iterator[Limit]:
        method = spec.custom_method or spec.method
        methods = "volley", "eagle", "eagle3", "mtp", "dflash", "dspark", *self.host_methods
        yield (
            not method.startswith("volley") and method not in methods,
            f"the speculative method '{method}'",
            f"Use one of: {', '.join(methods)}, suffix",
        )
        for name, default in (
            ("rejection_sample_method", "standard"),
            ("draft_sample_method", "greedy"),
            ("enable_adaptive_verification", False),
        ):
            value = getattr(spec, name)
            yield value != default, f"{name}={value!r}", "Remove it from the speculative config"

    def of_attention(self, selected: Any, layer: AttentionSelectorConfig) -> Iterator[Limit]:
        yield (
            # vLLM's own backends are for other devices. One that a plugin registered may fit.
            selected is not None and not selected.is_overridden(),
            f"the attention backend {selected}",
            "Drop --attention-backend",
        )
        yield layer.use_sparse, "sparse attention", ANOTHER_MODEL + self.for_clusters
        for in_use, what in (
            (layer.use_mla and layer.has_sliding_window, "latent attention in a window"),
            (layer.attn_type not in ("decoder", "encoder_only"), "attention across two texts"),
            (layer.use_mla and layer.use_non_causal, "latent attention that is not causal"),
            (layer.use_rswa, "reference sliding-window attention"),
        ):
            yield in_use, what, ANOTHER_MODEL
