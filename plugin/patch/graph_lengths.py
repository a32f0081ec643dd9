"""Has the target's graphs captured for each length that an adaptive engine may choose."""

import functools
from typing import Any

from ..spec_decode.config import spec
from .base import ALL_BACKENDS, Patch


def _with_every_length(query_lens: Any) -> Any:
    @functools.wraps(query_lens)
    def get_decode_cudagraph_query_lens(self: Any, decode_query_len: int) -> dict[int, int]:
        if not spec.is_adaptive(self):
            return query_lens(self, decode_query_len)
        others = decode_query_len - self.num_speculative_tokens
        return {others + k: self.scheduler_config.max_num_seqs for k in spec.k_values(self)}

    return get_decode_cudagraph_query_lens


PATCH = Patch(
    name="graph_lengths",
    target="vllm.config:VllmConfig.get_decode_cudagraph_query_lens",
    parameters=("self", "decode_query_len"),
    backends=ALL_BACKENDS,
    why="It takes its lengths only from a fixed table of K by batch size.",
    remove_when="A speculative method can name the lengths to capture.",
    replace=_with_every_length,
)
