"""Saves what the original kernels give in Triton's interpreter."""

import sys
from types import SimpleNamespace

import torch
import triton.language as tl
import vllm.v1.worker.cpu.shm  # noqa: F401
from triton.runtime.interpreter import InterpretedFunction
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.metrics import logits
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

from tests.triton_interpreter import patch_the_language_once_a_launch
from tests.ut.host_kernel_cases import CASES, SEEDS, run


class WithOwnArguments:
    """For a grid function that writes to the arguments, which the interpreter would then use."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.kernel[lambda arguments: grid(dict(arguments))]


patch_the_language_once_a_launch()
assert isinstance(logits._num_nans_kernel, InterpretedFunction)
logits.libdevice = SimpleNamespace(isnan=lambda x: x != x)  # The interpreter has no libdevice.
rejection_sampler_utils.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x))
topk_topp_sampler.HAS_TRITON = False  # vLLM's torch version defines top-k and top-p.
mamba_utils._TEMPORAL_TILES = 1  # It takes as long over an idle tile as over a busy one.
causal_conv1d._causal_conv1d_fwd_kernel = WithOwnArguments(causal_conv1d._causal_conv1d_fwd_kernel)
torch.save({(name, seed): run(name, seed) for name in CASES for seed in SEEDS}, sys.argv[1])
