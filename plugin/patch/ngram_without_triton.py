"""Lets vLLM's n-gram speculator start without Triton, on the host kernels."""

from .base import Patch

PATCH = Patch(
    name="ngram_without_triton",
    target="vllm.v1.worker.gpu.spec_decode.ngram.speculator:HAS_TRITON",
    parameters=None,
    backends=("cpu",),
    why="It refuses to start without Triton, even when the override hook has replaced its kernels.",
    remove_when="The speculator drops its HAS_TRITON check.",
    replace=lambda _: True,
    process="worker",
)
