"""How many graphs an engine captures, and how many a device has streams for."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

# By default a graph holds at most this many requests, as in vllm-ascend, and twice as many tokens,
# which a parallel draft pass needs. Larger steps run eagerly.
MAX_REQUESTS, MAX_TOKENS = 512, 1024
# The figures of vllm-ascend's `update_aclgraph_sizes` (release 0.11). A device has 2,048 streams,
# some of which are kept back for other work, and each communication group takes some for itself.
STREAMS, STREAMS_A_GROUP = 1800, 40


def request_counts(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on. Padding to the next takes under a third of a graph."""
    counts = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return sorted(count for count in {*counts, most} if 0 < count <= most)


def planned(config: VllmConfig) -> int:
    """An upper bound on the graphs of the target and the drafter together."""
    from vllm.config.compilation import decode_cudagraph_capture_shapes

    compilation, spec = config.compilation_config, config.speculative_config
    sizes = compilation.decode_cudagraph_capture_request_sizes or []
    lengths = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    most_tokens = compilation.max_decode_cudagraph_capture_tokens
    most_tokens = most_tokens or config.scheduler_config.max_num_batched_tokens
    of_target = len(decode_cudagraph_capture_shapes(sizes, lengths, most_tokens))
    # A drafter has a graph for each of the target's, and one of a single row for each size.
    return of_target if spec is None else 2 * of_target + len(sizes)


def affordable(parallel: ParallelConfig) -> int:
    """A graph takes one stream, and more for each group that it communicates with."""
    groups = (parallel.tensor_parallel_size > 1) + (parallel.data_parallel_size > 1)
    groups += bool(groups and parallel.enable_expert_parallel)
    a_group = 1 if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV" else 2
    return (STREAMS - STREAMS_A_GROUP * groups) // (1 + a_group * groups)
