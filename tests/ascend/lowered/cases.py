"""The cases of the CPU's twins, as far as the Ascend backend allows them, at a real vocabulary."""

import sys
from contextlib import ExitStack
from unittest import mock

from vllm.v1.worker.gpu.sample import gumbel

from tests.ut import host_kernel_cases

VOCAB = 151936
SEEDS = 0, 1
# The backend refuses state-space models, and filters by top-k and top-p without Triton.
NAMES = [
    name
    for name, case in host_kernel_cases.CASES.items()
    if case.__module__ != host_kernel_cases.recurrent.__name__ and name != "top_k_and_top_p"
]


def run(name, seed):
    def in_float32(*args, use_fp64=False, sample=gumbel.gumbel_sample, **kwargs):
        return sample(*args, **kwargs)  # The backend refuses --use-fp64-gumbel.

    home = sys.modules[host_kernel_cases.CASES[name].__module__]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(gumbel, "gumbel_sample", in_float32))
        for module in (host_kernel_cases.common, home):
            patches.enter_context(mock.patch.object(module, "VOCAB", VOCAB))
        return host_kernel_cases.run(name, seed)
