"""The ops on Ascend: in Ascend C where that matches the reference here, otherwise in Triton."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from ... import ops
from .. import arguments
from ..self_tests import SELF_TESTS

IN_ASCEND_C = "batch_memcpy", "lay_out_draft"


def _compiled(name: str) -> Callable[..., None]:
    if (spec := find_spec(f"{__name__}._kernels")) is None:
        raise OSError("the package was installed without a working CANN and torch_npu")
    torch.ops.load_library(str(spec.origin))
    launch, describe = getattr(torch.ops.volley_ascend, name), getattr(arguments, name)

    def implementation(*args: Any, **kwargs: Any) -> None:
        fields = describe(*args, **kwargs).values()
        tensors = [field for field in fields if isinstance(field, torch.Tensor)]
        launch(tensors, list(fields)[len(tensors) :])

    return implementation


def load(device: torch.device) -> tuple[dict[str, Callable[..., None]], dict[str, str]]:
    """By each op's name: its implementation, and why that is Triton's if it has a compiled one."""
    from .. import triton_kernels
    from . import triton_memcpy

    implementations: dict[str, Callable[..., None]] = {
        "batch_memcpy": triton_memcpy.batch_memcpy,
        "lay_out_draft": triton_kernels.lay_out_draft,
        "verify": triton_kernels.verify,
    }
    problems = {}
    for name in IN_ASCEND_C:
        try:
            if SELF_TESTS[name](implementation := _compiled(name), device):
                implementations[name] = implementation
            else:
                problems[name] = "it does not match its reference on this device"
        except (OSError, RuntimeError) as error:
            problems[name] = str(error)
    return implementations, problems


@functools.cache
def install(device: torch.device) -> dict[str, str]:
    """Makes the ops run on NPU tensors. Returns the problems of `load`."""
    implementations, problems = load(device)
    for name, implementation in implementations.items():
        getattr(ops, name).add_implementation("PrivateUse1", implementation)
    return problems
