"""Keeps a step's tokens whole on each tensor-parallel rank around the expert layers."""

from .base import Patch

PATCH = Patch(
    name="whole_sequences",
    target="vllm.config.parallel:ParallelConfig.use_sequence_parallel_moe",
    parameters=("self",),
    backends=("cpu", "ascend"),
    why=(
        "DeepSeek infers that tokens are split over ranks when it has fewer than the step. A lone "
        "token is padded to one a rank, so it is never gathered, and the text comes out wrong."
    ),
    remove_when="vLLM's models record whether their tokens are split.",
    replace=lambda _: property(lambda self: False),
)
