"""Which full graphs the target and the drafter capture. It needs only the config."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vllm.config.compilation import (
    decode_cudagraph_capture_max_tokens,
    decode_cudagraph_capture_shapes,
)

from . import spec

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# From a graph's tokens and drafts for each request, to the numbers of requests that it is made for.
DraftGraphSizes = dict[tuple[int, int], list[int]]
# A pass of fewer tokens than this is bound by its launches, so it never goes without a graph.
FEWEST_TOKENS = 256
# The most requests in a graph of a sequential drafter's later passes.
MOST_REQUESTS = 512


def request_counts(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on. Padding to the next takes under a third of a graph."""
    counts = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return sorted(count for count in {*counts, most} if 0 < count <= most)


def query_lens(config: VllmConfig) -> dict[int, int]:
    """From each number of tokens that a request has in a target's graph, to the most requests."""
    return config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)


def of_target(config: VllmConfig) -> list[tuple[int, int]]:
    """Each graph's requests, and its tokens for each."""
    compilation = config.compilation_config
    if not compilation.cudagraph_mode.has_full_cudagraphs():
        return []
    return decode_cudagraph_capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes or [],
        query_lens(config),
        decode_cudagraph_capture_max_tokens(compilation),
    )


def tokens_within(budget: int, sizes: Sequence[int], lens: Mapping[int, int], most: int) -> int:
    """The highest limit on a graph's tokens, up to `most`, that leaves `budget` graphs or fewer.

    Plain decoding keeps all its sizes, so it is the largest graphs with drafts that go.
    """
    limits = range(min(max(FEWEST_TOKENS, *sizes), most), most + 1)
    index = bisect.bisect_right(
        limits, budget, key=lambda tokens: len(decode_cudagraph_capture_shapes(sizes, lens, tokens))
    )
    return limits[max(index - 1, 0)]


def of_drafter(config: VllmConfig, *, joins_passes: bool) -> DraftGraphSizes:
    """joins_passes: whether one graph can hold all of a sequential drafter's later passes."""
    needs, target = spec.of(config.speculative_config).needs, of_target(config)
    if not (needs.kv_cache and target):
        return {}
    ceiling, most_reqs = config.num_speculative_tokens, {tokens: count for count, tokens in target}
    wanted: dict[tuple[int, int], int] = {}
    for tokens, count in most_reqs.items():
        k = tokens - 1
        # A parallel pass has a graph for keeping its K. When K changes, it drafts the ceiling.
        for drafts in {k or ceiling, ceiling} if needs.parallel else {1}:
            if not needs.recurrent:  # Its first pass has only the accepted tokens, which vary.
                wanted[tokens + needs.extra_tokens(drafts), drafts] = count
        if k > 1 and not needs.parallel:
            most = min(config.scheduler_config.max_num_seqs, MOST_REQUESTS)
            wanted[1, k - 1 if joins_passes else 1] = most

    # A drafter is small, so padding costs it little, and it takes only some of the target's sizes.
    sizes = sorted({count for count, _ in target})
    graphs = {}
    for (tokens, drafts), count in wanted.items():
        most = min(count, max_draft_tokens(config) // tokens)
        rounded = (next((it for it in sizes if it >= n), n) for n in request_counts(most))
        graphs[tokens, drafts] = sorted({min(size, most) for size in rounded})
    return graphs


def max_draft_tokens(config: VllmConfig) -> int:
    """A parallel pass has up to twice the target's tokens."""
    doubled = 2 * max(FEWEST_TOKENS, decode_cudagraph_capture_max_tokens(config.compilation_config))
    return min(doubled, config.scheduler_config.max_num_batched_tokens)
