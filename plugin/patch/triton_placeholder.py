"""Gives vLLM's placeholder for Triton the one helper that its kernel launchers still call."""

from typing import Any

from .base import Patch


def _add_next_power_of_2(placeholder: Any) -> Any:
    from vllm.utils.math_utils import next_power_of_2

    placeholder.next_power_of_2 = staticmethod(next_power_of_2)
    return placeholder


PATCH = Patch(
    name="triton_placeholder",
    target="vllm.triton_utils.importing:TritonPlaceholder",
    parameters=(),
    backends=("cpu",),
    why="The override hook replaces kernels, but not the code that works out their block sizes.",
    remove_when="TritonPlaceholder has next_power_of_2.",
    replace=_add_next_power_of_2,
)
