"""Triton launches: each is recorded for Ascend's compiler, and then run on the CPU.

A kernel of vLLM's, or the backend's replacement for it, runs as its NumPy implementation, which
`test_lowered.py` holds equal to it and which is far faster. Any other runs in Triton's interpreter.
"""

import functools
import importlib
import inspect
import math
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from torch_npu import device, graphs
from torch_npu.rules import emulated

TESTS = Path(__file__).parents[3]
_driver = SimpleNamespace(
    is_active=lambda: True,
    get_current_target=lambda: SimpleNamespace(backend="npu"),
    get_benchmarker=lambda: None,
    # With one core of each kind, the interpreter has the fewest programs to run.
    utils=SimpleNamespace(get_device_properties=lambda _: {"num_aicore": 1, "num_vectorcore": 1}),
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


def _rotate(query, _, key, *arguments, IS_NEOX_STYLE, USE_COS_SIN, BLOCK_SIZE_HEAD):
    """vllm-ascend's rotary kernel, which would take most of the interpreter's time."""
    emulated(IS_NEOX_STYLE and USE_COS_SIN, "rotation by halves, from a table")
    table, _, positions = arguments[5:8]
    cos, sin = table[positions, None].float().chunk(2, -1)
    for heads in query, key:
        rotated = heads[..., : table.shape[1]]
        first, second = rotated.float().chunk(2, -1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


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
        if name == "vllm_ascend.ops.triton.rope._triton_rope":
            return _rotate(*args, **kwargs)
        interpret(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    return run


def _not_emulated(*_, **__):
    """Ascend's additions to Triton. vllm-ascend looks them up, and a dense model uses none."""
    emulated(False, "standard Triton")


def _keep_comparisons_boolean():
    """The interpreter gives a comparison its operands' type, and so spreads a scalar as that."""
    from triton.runtime.interpreter import InterpreterBuilder

    def binary_op(builder, *args, compute=InterpreterBuilder.binary_op):
        result = compute(builder, *args)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = binary_op


def _allow_blocks_of_any_size():
    """Ascend's Triton needs no power of two, and vllm-ascend sizes its blocks to the chip."""
    from triton.language.semantic import TritonSemantic

    def arange(semantic, start, end, *, ret_ty=None):
        block = ret_ty or tl.block_type(tl.int32, [end - start])
        return tl.tensor(semantic.builder.create_make_range(block, start, end), block)

    TritonSemantic.arange, tl.core.validate_block_shape = arange, math.prod


if triton.__version__ == "3.2.0":  # That is triton-ascend, which is here only to compile.
    # The releases that Volley supports call this package `cann`.
    for suffix in ("", ".libdevice"):
        module = importlib.import_module(f"triton.language.extra.ascend{suffix}")
        sys.modules[f"triton.language.extra.cann{suffix}"] = module
else:
    from triton.runtime.interpreter import InterpretedFunction

    runpy.run_path(str(TESTS / "triton_interpreter.py"))["patch_the_language_once_a_launch"]()
    _keep_comparisons_boolean()
    _allow_blocks_of_any_size()
    tl.insert_slice = tl.extract_slice = tl.get_element = _not_emulated
    InterpretedFunction.run = _on_the_npu(InterpretedFunction.run)
