"""Triton launches: each is recorded for Ascend's compiler, and then run on the CPU.

A kernel of vLLM's, or the backend's replacement for it, runs as its NumPy implementation, which
`test_lowered.py` holds equal to it and which is far faster. Any other runs in Triton's interpreter.
"""

import functools
import importlib
import inspect
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from torch_npu import device, graphs

TESTS = Path(__file__).parents[3]
_driver = SimpleNamespace(
    is_active=lambda: True,
    get_current_target=lambda: SimpleNamespace(backend="npu"),
    get_benchmarker=lambda: None,
)
_backend = triton.backends.backends.get("ascend")
triton.backends.backends["ascend"] = SimpleNamespace(
    driver=_driver, compiler=getattr(_backend, "compiler", None)
)
triton.runtime.driver.set_active(_driver)


def _variant(value, is_constant):
    """What of an argument the compiler sees."""
    if isinstance(value, torch.Tensor):
        return value.dtype
    if isinstance(value, tl.dtype):
        return value.name
    if is_constant or type(value) not in (int, float):
        return value
    if isinstance(value, float):
        return 0.5
    return value if value == 1 or value >= 2**31 else 16 + bool(value % 16)


@functools.cache
def _implementations():
    from vllm_volley.backends.ascend.host_kernels import REPLACEMENTS
    from vllm_volley.backends.base.host_kernels.implementation import IMPLEMENTATIONS

    for name, module in list(sys.modules.items()):
        if name.startswith(("vllm.", "vllm_volley.backends.ascend")):
            device.record("module", name, lambda: None)  # These must import under triton-ascend.
        if name.startswith("vllm.v1.worker") and "tldevice" in vars(module):  # It has no libdevice.
            module.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x))
    implementations = dict(IMPLEMENTATIONS)
    for name, kernel in REPLACEMENTS.items():
        if name in IMPLEMENTATIONS and hasattr(kernel, "fn"):
            implementations[_name(kernel)] = IMPLEMENTATIONS[name]
    return implementations


def _name(kernel):
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return f"{kernel.__module__}.{kernel.__name__}"


def _on_the_npu(interpret):
    @graphs.as_one_task
    def run(kernel, *args, grid, warmup, **kwargs):
        name, signature = _name(kernel), inspect.signature(kernel.fn)
        tensors = [it for it in (*args, *kwargs.values()) if torch.is_tensor(it)]
        assert len({tensor.device for tensor in tensors}) == 1, f"{name} mixes devices"
        given = dict(zip(signature.parameters, args, strict=False)) | kwargs
        constants = {p.name for p in signature.parameters.values() if "constexpr" in str(p)}
        variant = tuple((key, _variant(value, key in constants)) for key, value in given.items())
        device.record("launch", (name, variant), lambda: None)

        kwargs.pop("has_auto_blockify_blacklist_op", None)  # An option of Ascend's compiler.
        grid, args, kwargs = grid(given) if callable(grid) else grid, *device.on_cpu((args, kwargs))
        if implementation := _implementations().get(name):
            return implementation[grid](*args, **kwargs)
        interpret(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    return run


if triton.__version__ == "3.2.0":  # That is triton-ascend, which is here only to compile.
    # The releases that Volley supports call this package `cann`.
    for suffix in ("", ".libdevice"):
        module = importlib.import_module(f"triton.language.extra.ascend{suffix}")
        sys.modules[f"triton.language.extra.cann{suffix}"] = module
else:
    from triton.runtime.interpreter import InterpretedFunction

    runpy.run_path(str(TESTS / "triton_interpreter.py"))["patch_the_language_once_a_launch"]()
    InterpretedFunction.run = _on_the_npu(InterpretedFunction.run)
