"""The Ascend twins of the ops: Ascend C where it matches the reference here, otherwise Triton."""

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

    def twin(*args: Any, **kwargs: Any) -> None:
        fields = describe(*args, **kwargs).values()
        tensors = [field for field in fields if isinstance(field, torch.Tensor)]
        launch(tensors, list(fields)[len(tensors) :])

    return twin


def load(device: torch.device) -> tuple[dict[str, Callable[..., None]], dict[str, str]]:
    """By each op's name: its twin, and why that is Triton's if it has a compiled one."""
    from .. import triton_twins
    from . import triton_memcpy

    twins: dict[str, Callable[..., None]] = {
        "batch_memcpy": triton_memcpy.batch_memcpy,
        "lay_out_draft": triton_twins.lay_out_draft,
        "verify": triton_twins.verify,
    }
    problems = {}
    for name in IN_ASCEND_C:
        try:
            if SELF_TESTS[name](twin := _compiled(name), device):
                twins[name] = twin
            else:
                problems[name] = "it does not match its reference on this device"
        except (OSError, RuntimeError) as error:
            problems[name] = str(error)
    return twins, problems


@functools.cache
def install(device: torch.device) -> dict[str, str]:
    """Makes the ops run on NPU tensors. Returns the problems of `load`."""
    twins, problems = load(device)
    for name, twin in twins.items():
        getattr(ops, name).add_twin("PrivateUse1", twin)
    return problems
