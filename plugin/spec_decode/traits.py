"""What speculation must know about a device. Each of Volley's platforms declares its own."""

from collections.abc import Callable
from typing import NamedTuple


def _accelerator_memory() -> int:
    import torch

    return torch.accelerator.get_memory_info()[1]


class DeviceTraits(NamedTuple):
    """The defaults describe another plugin's platform, which runs vLLM's worker and scheduler."""

    # Whether Volley supplies the scheduler and the model runner.
    has_volley_engine: bool = False
    # Whether vLLM's own method names for heads and suffix drafting select Volley's.
    adopts_heads: bool = False
    # The values of the option `draft_weights`, default first.
    draft_weights: tuple[str, ...] = ("original",)
    # Whether work runs as it is issued, so that reading a result on the host costs no wait.
    is_synchronous: bool = False
    # Whether a step's time hardly grows with its drafts, so a parallel drafter's long ones pay.
    verifies_cheaply: bool = True
    # Whether attention takes exact sequence lengths from the host, where others take a bound.
    needs_host_lengths: bool = False
    # Whether the platform has its own speculators for heads. They see to those lengths and to a
    # rotated target, and their graph makes all of a head's later passes, whatever K is.
    has_own_heads: bool = False
    # In a worker, the bytes that its device has.
    total_memory: Callable[[], int] = _accelerator_memory


def of_platform() -> DeviceTraits:
    from vllm.platforms import current_platform

    return getattr(type(current_platform), "speculator_traits", DeviceTraits())
