"""What the NPU cannot do.

Sources: vllm-ascend 0.35, the C++ of CANN's ops-transformer, and the docs of torch_npu. FIA is the
attention operator, `npu_fused_infer_attention_score`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ...families import DELTA_NETS
from ..base.limits import ANOTHER_MODEL, Limit, Limits, about, flags, models_of
from . import cores, environment, graph_budget

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig

# FIA's C++: `CheckFAIQKV` and `CheckFAISinglePara`.
DTYPES, MAX_HEAD_SIZE = [torch.bfloat16, torch.float16], 256
# FIA's C++: `CheckFeatureHeadDim` and `CheckFeatureAxisInfo`.
LATENT_SIZES, MAX_LATENT_HEADS = (512, 64), 128
# vllm-ascend's attention_v1.py: the one block size that it uses, and 16 tokens a verification.
BLOCK_SIZE, MAX_DRAFTS = 128, 15
# FIA's docs: "TND", the table of axes and "num_key_value_heads".
MAX_REQUESTS, MAX_HEADS, MAX_GROUP = 4096, 256, 64
# The docs of npu_chunk_gated_delta_rule, of its recurrent form, and of FIA's "learnable_sink".
MAX_DELTA_HEADS, MAX_DELTA_SIZE, MAX_DELTA_ROWS, MAX_SINK_SIZE = 64, 128, 8, 128
# npu_grouped_matmul's docs, "group_list".
MAX_EXPERTS = 1024
# npu_quant_matmul's docs, and npu_grouped_matmul's.
MAX_QUANTIZED_SIZE = 65535
# torch_npu's NpuVariables.h: A2 is 910B1 to 910B4, and A3 is 910_93xx. The plain 910B is older.
CHIPS = re.compile(r"Ascend910(B\d|_93)")
SPLIT = "Raise --tensor-parallel-size"
FEWER_GRAPHS = (
    "List fewer decode_cudagraph_capture_request_sizes in --compilation-config, "
    "or add --enforce-eager"
)


class AscendLimits(Limits):
    backend = "Ascend"
    for_clusters = ", or run Volley on vllm-ascend: install that, and leave VOLLEY_BACKEND unset"
    additional_settings = (cores.SWITCH,)
    # vLLM's model drafters keep a request's length on the device, and FIA takes it as a list.
    host_methods = ("ngram", "ngram_gpu")
    schemes = (
        *(f"ModelSlim {kind}" for kind in ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC")),
        "compressed-tensors W8A8",
    )

    def check(self, config: VllmConfig) -> None:
        super().check(config)
        models = [(config.model_config, config.parallel_config)]
        if spec := config.speculative_config:
            models.append((spec.draft_model_config, spec.draft_parallel_config))
        for model, parallel in models:
            if model is not None:
                with about(model):
                    self.enforce(self.of_sizes(model, parallel))

    def of_engine(self, config: VllmConfig) -> Iterator[Limit]:
        yield from super().of_engine(config)
        yield (
            config.scheduler_config.max_num_seqs > MAX_REQUESTS,
            f"more than {MAX_REQUESTS} requests a step",
            "Lower --max-num-seqs",
        )
        yield (  # See `latent.split_cache`, which does not keep a block's bytes together.
            config.kv_transfer_config and any(it.use_mla for it in models_of(config)),
            "KV connectors with latent attention",
            f"Drop --kv-transfer-config{self.for_clusters}",
        )
        yield from flags(config.cache_config, "enable_extensible_kv_cache")
        profiler = config.profiler_config.profiler
        yield (
            profiler not in (None, "torch"),
            f"the {profiler} profiler",
            'Set "profiler" to "torch"',
        )
        with_graphs = bool(config.compilation_config.cudagraph_mode)
        yield from environment.conflicts(with_graphs)
        if with_graphs:
            planned = graph_budget.planned(config)
            affordable = graph_budget.affordable(config.parallel_config)
            what = f"{planned} graphs, since a device has streams for {affordable} in this layout"
            yield planned > affordable, what, FEWER_GRAPHS

    def of_model(self, model: ModelConfig) -> Iterator[Limit]:
        yield from super().of_model(model)
        yield model.dtype not in DTYPES, str(model.dtype), "Set --dtype to bfloat16 or float16"
        is_gemma4 = model.hf_text_config.model_type.startswith("gemma4")
        yield is_gemma4, "attention heads of several sizes, as in Gemma 4", ANOTHER_MODEL
        # Its Triton has no float64.
        yield from flags(model, "use_fp64_gumbel", "enable_sleep_mode")

    def of_speculation(self, spec: SpeculativeConfig) -> Iterator[Limit]:
        yield from super().of_speculation(spec)
        yield (
            spec.num_speculative_tokens > MAX_DRAFTS,
            f"{spec.num_speculative_tokens} drafts a step",
            f"Set num_speculative_tokens to {MAX_DRAFTS} or less",
        )
        target, drafter = spec.target_model_config, spec.draft_model_config
        yield (
            target.hf_text_config.model_type in DELTA_NETS
            and spec.num_speculative_tokens >= MAX_DELTA_ROWS,
            f"{spec.num_speculative_tokens} drafts a step with Gated DeltaNet",
            f"Set num_speculative_tokens to {MAX_DELTA_ROWS - 1} or less",
        )
        yield (
            target.is_hybrid and drafter and drafter.use_mla,
            "a drafter with latent attention for a hybrid target",
            "Choose another drafter",
        )

    def of_sizes(self, model: ModelConfig, parallel: ParallelConfig) -> Iterator[Limit]:
        """The limits on one device's share of a model."""
        text, heads = model.hf_text_config, model.get_num_attention_heads(parallel)
        yield from self.of_soft_cap(getattr(text, "attn_logit_softcapping", 0))
        if model.use_mla:
            yield from self.of_latent_heads(heads, (text.kv_lora_rank, text.qk_rope_head_dim))
        else:
            yield from self.of_heads(heads, model.get_num_kv_heads(parallel), model.get_head_size())
        if text.model_type in DELTA_NETS:
            count = text.linear_num_value_heads // parallel.tensor_parallel_size
            size = max(text.linear_key_head_dim, text.linear_value_head_dim)
            yield count > MAX_DELTA_HEADS, f"{count} DeltaNet heads on one device", SPLIT
            yield size > MAX_DELTA_SIZE, f"DeltaNet heads of {size}", ANOTHER_MODEL
        experts = model.get_num_experts()
        if parallel.enable_expert_parallel:
            experts = math.ceil(experts / parallel.world_size_across_dp)
        yield (
            experts > MAX_EXPERTS,
            f"{experts} experts on one device",
            "Add --enable-expert-parallel, or more devices",
        )

    def of_soft_cap(self, soft_cap: float) -> Iterator[Limit]:
        yield soft_cap, "capped attention scores", ANOTHER_MODEL

    def of_sinks(self, has_sinks: bool, head_size: int) -> Iterator[Limit]:
        yield (
            has_sinks and head_size > MAX_SINK_SIZE,
            f"sinks on attention heads of {head_size}",
            ANOTHER_MODEL,
        )

    def of_heads(self, heads: int, kv_heads: int, head_size: int) -> Iterator[Limit]:
        yield head_size > MAX_HEAD_SIZE, f"an attention head size of {head_size}", ANOTHER_MODEL
        yield heads > MAX_HEADS, f"{heads} attention heads on one device", SPLIT
        yield (
            heads > MAX_GROUP * kv_heads,
            f"{heads // kv_heads} query heads for each KV head",
            SPLIT,
        )

    def of_latent_heads(self, heads: int, sizes: tuple[int, ...]) -> Iterator[Limit]:
        yield sizes != LATENT_SIZES, f"latent and rotary sizes of {sizes}", ANOTHER_MODEL
        yield heads > MAX_LATENT_HEADS, f"{heads} latent attention heads on one device", SPLIT

    def of_chip(self, name: str) -> Iterator[Limit]:
        yield not CHIPS.match(name), f"the {name}", "Use an Atlas A2 or A3, or VOLLEY_BACKEND=cpu"


limits = AscendLimits()
