"""Whether a drafter is sharded like its target or replicated, and which ranks run in lockstep."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...runtime import logger

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig


def choose_size(spec: SpeculativeConfig, *, splits: bool) -> None:
    """Settles `draft_tensor_parallel_size`. vLLM takes the target's where it is left unset."""
    size, wanted = spec.target_parallel_config.tensor_parallel_size, spec.draft_tensor_parallel_size
    if wanted not in (None, size):
        return
    if not splits:
        spec.draft_tensor_parallel_size = 1
    elif what := _indivisible(spec.draft_model_config, size):
        problem = f"The drafter has {what}, which {size} devices cannot share."
        if wanted is not None:
            raise ValueError(f"{problem} Set draft_tensor_parallel_size to 1.")
        logger.info("%s Each holds all of it (draft_tensor_parallel_size 1).", problem)
        spec.draft_tensor_parallel_size = 1


def _indivisible(draft: ModelConfig, size: int) -> str | None:
    heads, kv_heads = (
        draft.model_arch_config.total_num_attention_heads,
        draft.get_total_num_kv_heads(),
    )
    width = getattr(draft.hf_text_config, "intermediate_size", None)
    if heads % size:
        return f"{heads} attention heads"
    if kv_heads % size and size % kv_heads:  # Devices may hold copies of one.
        return f"{kv_heads} KV heads"
    return f"an MLP size of {width}" if isinstance(width, int) and width % size else None


def share_experts(spec: SpeculativeConfig) -> bool:
    """Whether data-parallel ranks run in lockstep. Those of a dense model are separate engines."""
    return spec.target_parallel_config.data_parallel_size > 1 and spec.target_model_config.is_moe


def each_has_a_scheduler(parallel: ParallelConfig) -> bool:
    """Such ranks must all decide alike, so no decision may follow the clock."""
    return parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1


def is_replicated(spec: SpeculativeConfig) -> bool:
    return spec.draft_tensor_parallel_size < spec.target_parallel_config.tensor_parallel_size


def is_sharded(spec: SpeculativeConfig) -> bool:
    size = spec.draft_tensor_parallel_size or spec.target_parallel_config.tensor_parallel_size
    return size > 1
