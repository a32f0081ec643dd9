"""The cases that `volley doctor` also runs, and those that an NPU has no Triton for."""

import torch
from vllm.v1.sample.ops import topk_topp_sampler

from tests.ut.host_kernel_cases.common import CASES, VOCAB, case, ints, step
from vllm_volley.backends.base.host_kernels import sampler_cases

CASES |= {name: lambda run=run: run(step()) for name, run in sampler_cases.CASES.items()}


@case
def sampling_in_float64():
    return sampler_cases.sampling(step(), use_fp64=True)


@case
def top_k_and_top_p():
    s = step()
    s.logits[:, ::3] = -torch.inf
    k, p = 1 + ints(60, 10), torch.rand(10)
    k[::3], p[::4] = VOCAB, 1
    apply = topk_topp_sampler.apply_top_k_top_p
    return [apply(s.logits.clone(), *limits) for limits in ((k, None), (None, p), (k, p))]
