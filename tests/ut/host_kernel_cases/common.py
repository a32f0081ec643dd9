"""What the cases share."""

import torch

from vllm_volley.backends.base.host_kernels.sampler_cases import Step

CPU = torch.device("cpu")
SEEDS = range(3)
VOCAB = 1100  # More than one of the sampler's blocks, and no multiple of 32.
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def ints(high, *shape, dtype=torch.int32):
    return torch.randint(high, shape, dtype=dtype)


def step():
    return Step(CPU, VOCAB)


def run(name, seed):
    torch.manual_seed(seed)
    return CASES[name]()
