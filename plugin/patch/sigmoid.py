"""Makes an element's sigmoid independent of its place in the tensor, and so of the batch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .base import Patch

# A registration lasts only as long as its library.
_aten = torch.library.Library("aten", "IMPL")


def _sigmoid(x: Tensor) -> Tensor:
    """Built on torch's `exp`, which rounds every element alike."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.neg().exp_().add_(1).reciprocal_().to(torch.result_type(x, 1.0))


def replace_cpu_kernel(name: str, kernel: Callable[..., Tensor]) -> None:
    """That reaches an op's function, its method on tensors and its layer alike."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of any replacement.
        _aten.impl(name, kernel, "CPU")


def _with_own_cpu_kernel(sigmoid: Any) -> Any:
    replace_cpu_kernel("sigmoid", _sigmoid)
    return sigmoid


PATCH = Patch(
    name="sigmoid",
    target="torch:sigmoid",
    parameters=None,
    backends=("cpu",),
    why="Gates and routers call it directly, and it rounds a tensor's last elements differently.",
    remove_when="torch's CPU kernel rounds every element alike.",
    replace=_with_own_cpu_kernel,
    process="worker",
)
