"""How many graphs an engine captures, and how many a device has streams for."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

# By default a graph holds at most this many requests, as in vllm-ascend, and twice as many of the
# target's tokens. Larger steps run eagerly.
MAX_REQUESTS, MAX_TOKENS = 512, 1024
# The figures of vllm-ascend's `update_aclgraph_sizes` (release 0.11). A device has 2,048 streams,
# some of which are kept back for other work, and each communication group takes some for itself.
STREAMS, STREAMS_A_GROUP = 1800, 40


def planned(config: VllmConfig) -> int:
    """The graphs of the target and the drafter together. With one of vLLM's heads it is a bound."""
    from ...spec_decode.config import graph_sizes, heads, spec

    of_target = len(graph_sizes.of_target(config))
    variants = 2 if config.lora_config else 1  # With adapters, and without.
    if heads.is_adopted(config.speculative_config):
        # It has a graph for each of the target's, and one of a single token for each size.
        return (variants + 1) * of_target + len(config.get_draft_decode_cudagraph_request_sizes())
    sizes = graph_sizes.of_drafter(config, joins_passes=False) if spec.in_use(config) else {}
    return variants * of_target + sum(map(len, sizes.values()))


def affordable(parallel: ParallelConfig) -> int:
    """A graph takes one stream, and more for each group that it communicates with."""
    groups = (parallel.tensor_parallel_size > 1) + (parallel.data_parallel_size > 1)
    groups += bool(groups and parallel.enable_expert_parallel)
    a_group = 1 if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV" else 2
    return (STREAMS - STREAMS_A_GROUP * groups) // (1 + a_group * groups)
