"""Drives vLLM's kernels through its own launchers. Each case returns the tensors to compare."""

from tests.ut.host_kernel_cases import recurrent, runner, sampler, speculation
from tests.ut.host_kernel_cases.common import CASES, SEEDS, run

__all__ = ["CASES", "SEEDS", "recurrent", "run", "runner", "sampler", "speculation"]
