"""Runs every case on lowered code, compiles what the engines launched, and saves a report.

It needs triton-ascend in place of Triton, and loads vLLM and the backend as a worker does.
"""

import importlib
import os
import pkgutil
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu.sample import gumbel

from tests.ascend import builds
from tests.ascend.lowered import compiler
from tests.kernels import cases as op_cases

# Tiny models give these constants small values. These are for 262,144 tokens and 15 drafts.
LARGEST = {
    "PADDED_NUM_BLOCKS": 256,
    "PADDED_RESAMPLE_NUM_BLOCKS": 256,
    "PADDED_VOCAB_NUM_BLOCKS": 32,
    "TOPK_BLOCK_SIZE": 32,
    "CHUNKS": 8,
    "WIDTH": 16,
    "BLOCK_L": 1024,
    "N_BLOCKS_PO2": 256,
}


def outcome(function, *args):
    """Its result, or as a string what went wrong."""
    try:
        return function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {getattr(error, 'stderr', error)}"[-1500:]


@triton.jit
def _draw(out, seeds, positions):
    at = tl.program_id(0)
    tl.store(out + at, gumbel.tl_rand32(tl.load(seeds + at), tl.load(positions + at), False))


def draws():
    """Each seed and position, and the number that the rejection test gets for them."""
    seeds, positions = torch.randint(-(2**63), 2**63 - 1, (50,)), torch.arange(50) ** 3
    _draw[(50,)](out := torch.zeros(50), seeds, positions)
    return list(zip(seeds.tolist(), positions.tolist(), out.tolist(), strict=True))


def run_cases():
    import vllm.v1.worker.cpu.shm  # noqa: F401

    from tests.ascend.lowered import cases
    from vllm_volley.ops import triton_kernels
    from vllm_volley.ops.ascend import triton_memcpy

    launched = compiler.interpret_launches()
    report = {"unreplaced": {it: outcome(cases.run, it, 0) for it in ("grammar", "block_tables")}}
    launched.clear()

    current_platform.register_triton_kernel_overrides()
    keys = [(name, seed) for name in cases.CASES for seed in cases.SEEDS]
    report["vllm"] = {key: outcome(cases.run, *key) for key in keys}
    implementations = SimpleNamespace(
        **vars(triton_kernels) | {"batch_memcpy": triton_memcpy.batch_memcpy}
    )
    report["draws"] = draws()
    report["ops"] = outcome(op_cases.check, op_cases.CASES, implementations)
    report["lowered"] = defaultdict(list)
    for name, linalg in launched:
        report["lowered"][name].append(linalg)
    report["refused"] = [(name, it) for name, linalg in launched if (it := compiler.errors(linalg))]
    return report


def errors(name, variant):
    """Of a launch that the simulated NPU recorded."""
    kernel = pkgutil.resolve_name(name)
    kernel = getattr(getattr(kernel, "func", None), "original", kernel)  # See `Relaunched`.
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn

    def given(value):
        if isinstance(value, torch.dtype):
            return triton.MockTensor(value)
        return tl.dtype(value) if isinstance(value, str) else value

    arguments = {key: given(value) for key, value in dict(variant).items()}
    return compiler.errors(compiler.lower(kernel, **arguments).linalg)


def enlarged(variant):
    """As a real vocabulary gives it. Its counts of blocks are not 1, which Triton would fold in."""
    if not LARGEST.keys() & dict(variant).keys():
        return variant
    return tuple(
        (key, 17 if key.islower() and value == 1 else LARGEST.get(key, value))
        for key, value in variant
    )


def compile_engine_launches(folder):
    for name in sorted(builds.records(folder, "module")):
        if ".third_party." not in name:  # vLLM copes without those.
            importlib.import_module(name)
    launches = set(builds.records(folder, "launch"))
    launches |= {(name, enlarged(variant)) for name, variant in launches}
    name, variant = next(launch for launch in launches if "_penalties_" in launch[0])
    return {
        "engine": {launch: outcome(errors, *launch) for launch in launches},
        "oversized": errors(name, dict(variant) | {"BLOCK_SIZE": 8192}),
    }


load_general_plugins()
torch.save(run_cases() | compile_engine_launches(os.environ["SIMULATED_NPU_BUILD"]), sys.argv[1])
