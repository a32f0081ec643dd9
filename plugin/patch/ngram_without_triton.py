"""Lets the host's n-gram speculator start where its two kernels have twins."""

import sys
from typing import Any

from .base import Patch


def _pass_the_check(speculator: Any) -> Any:
    vars(sys.modules[speculator.__module__])["HAS_TRITON"] = True
    return speculator


PATCH = Patch(
    name="ngram_without_triton",
    target="vllm.v1.worker.gpu.spec_decode.ngram.speculator:NgramGPUSpeculator",
    parameters=("vllm_config", "device", "req_states"),
    backends=("cpu",),
    why="It refuses to start without Triton, even when the override hook has replaced its kernels.",
    remove_when="The speculator drops its HAS_TRITON check.",
    replace=_pass_the_check,
    worker_only=True,
)
