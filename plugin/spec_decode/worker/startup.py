"""The lines of the log that say how an engine will run."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm.logger import init_logger

from ...runtime import logger
from ..config import heads, spec

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


def announce(config: VllmConfig, backend: str, kernels: str) -> None:
    parts = [f"{backend} backend", kernels]
    if found := spec.find(config.speculative_config):
        name, options, has_weights = found.name, found.options, found.has_weights
        is_quantized = has_weights and config.speculative_config.draft_model_config.quantization
        weights = "quantized" if is_quantized else options.draft_weights
        drafter = f"{name} drafter" + f" on {weights} weights" * has_weights
        k = f"K {'up to' if options.adaptive else '='} {config.num_speculative_tokens}"
        parts += [drafter, k, f"{options.acceptance} acceptance"]
        if found.format and found.format.token_map:
            reads = "the text in its own tokens" if found.has_own_positions else "one for one"
            logger.info(
                "The drafter has %s. It reads %s.", found.format.token_map.describe(), reads
            )
        if not has_weights and heads.num_mtp_modules(config.model_config):
            logger.info('The target has an MTP head. To draft with it, set "model" to "mtp".')
    logger.info("Volley: %s.", ", ".join(parts))


def announce_limits(config: VllmConfig, cache: KVCacheConfig, layers: Collection[str]) -> None:
    """Says how much of the KV cache the drafter's `layers` take, and where drafting stops."""
    length = config.model_config.max_model_len
    sizes = {
        name: layer.page_size_bytes * group.max_allocated_blocks_per_request(config)
        for group in cache.kv_cache_groups
        for name, layer in group.kv_cache_specs.items()
    }
    share = sum(size for name, size in sizes.items() if name in layers) / sum(sizes.values())
    limit = getattr(config.speculative_config.speculator_config, "draft_context_len", None)
    reach = f"It drafts up to the full length of {length} tokens."
    if limit is not None and limit < length:
        reach = (
            f"Drafting stops when a request reaches {limit} tokens, the drafter's context; "
            f"generation goes on to {length}."
        )
    init_logger(logger.name).info_once(
        "The drafter takes %.0f%% of the KV cache. %s", 100 * share, reach
    )
