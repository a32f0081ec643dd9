"""Saves what the original kernels give in Triton's interpreter."""

import sys
from types import SimpleNamespace

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.metrics import logits

from tests.ut.host_kernel_cases import CASES, SEEDS, run

assert isinstance(logits._num_nans_kernel, InterpretedFunction)
logits.libdevice = SimpleNamespace(isnan=lambda x: x != x)  # The interpreter has no libdevice.
mamba_utils._TEMPORAL_TILES = 1  # It takes as long over an idle tile as over a busy one.
torch.save({(name, seed): run(name, seed) for name in CASES for seed in SEEDS}, sys.argv[1])
