"""What the NPU cannot do. FIA is `npu_fused_infer_attention_score`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ..limits import ANOTHER_MODEL, Limit, Limits, flags

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig

# FIA docs, "query".
DTYPES = [torch.bfloat16, torch.float16]
# FIA docs, "PageAttention": a multiple of 128 where a request has several rows.
BLOCK_SIZE = 128
# FIA docs, "TND". The v2 docs rule out 192 with paging.
HEAD_SIZE = 128
MAX_REQUESTS = 4096
# FIA docs, the table of axes and "num_key_value_heads".
MAX_LENGTH, MAX_HEADS, MAX_GROUP = 262144, 256, 64
# FIA docs, "MLA".
LATENT_SIZES, LATENT_HEADS = (512, 64), (1, 2, 4, 8, 16, 32, 64, 128)
# vllm-ascend's attention_v1.py verifies at most 16 rows a request. The docs give no limit.
MAX_DRAFTS = 15
# npu_grouped_matmul docs, "group_list".
MAX_EXPERTS = 1024
# torch_npu's NpuVariables.h: A2 is 910B1 to 910B4, and A3 is 910_93xx. The plain 910B is older.
CHIPS = re.compile(r"Ascend910(B\d|_93)")
SPLIT = "Change --tensor-parallel-size"


class AscendLimits(Limits):
    backend = "Ascend"
    # The host's model drafters keep a request's length on the device, and FIA takes it as a list.
    host_methods = ("ngram", "ngram_gpu")

    def of_engine(self, config: VllmConfig) -> Iterator[Limit]:
        yield from super().of_engine(config)
        yield (
            config.scheduler_config.max_num_seqs > MAX_REQUESTS,
            f"more than {MAX_REQUESTS} requests a step",
            "Lower --max-num-seqs",
        )
        yield from flags(config.cache_config, "enable_extensible_kv_cache")

    def of_model(self, model: ModelConfig) -> Iterator[Limit]:
        yield from super().of_model(model)
        yield model.dtype not in DTYPES, str(model.dtype), "Set --dtype to bfloat16 or float16"
        yield (
            model.max_model_len > MAX_LENGTH,
            f"a context of {model.max_model_len} tokens",
            f"Set --max-model-len to {MAX_LENGTH} or less",
        )
        # Its Triton has no float64.
        yield from flags(model, "use_fp64_gumbel", "enable_sleep_mode")

    def of_speculation(self, spec: SpeculativeConfig) -> Iterator[Limit]:
        yield from super().of_speculation(spec)
        yield (
            spec.num_speculative_tokens > MAX_DRAFTS,
            f"{spec.num_speculative_tokens} drafts a step",
            f"Set num_speculative_tokens to {MAX_DRAFTS} or less",
        )

    def of_heads(self, heads: int, kv_heads: int, head_size: int) -> Iterator[Limit]:
        yield head_size > HEAD_SIZE, f"a head size of {head_size}", ANOTHER_MODEL
        yield heads > MAX_HEADS, f"{heads} attention heads on one device", SPLIT
        yield heads > MAX_GROUP * kv_heads, f"{heads // kv_heads} heads for each KV head", SPLIT

    def of_window(self, window: int | None, max_model_len: int) -> Iterator[Limit]:
        # FIA docs, "pre_tokens" and "sparse_mode": both are ignored in a step of one row.
        yield (
            window and window < max_model_len,
            "a sliding window that is shorter than the context",
            f"Set --max-model-len to {window} or less",
        )

    def of_latent_heads(self, heads: int, sizes: tuple[int, int]) -> Iterator[Limit]:
        yield sizes != LATENT_SIZES, f"latent and rotary sizes of {sizes}", ANOTHER_MODEL
        yield heads not in LATENT_HEADS, f"{heads} latent attention heads on one device", SPLIT

    def of_chip(self, name: str) -> Iterator[Limit]:
        yield not CHIPS.match(name), f"the {name}", "Use an Atlas A2 or A3, or VOLLEY_BACKEND=cpu"


limits = AscendLimits()
