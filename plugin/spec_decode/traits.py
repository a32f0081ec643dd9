"""What speculation must know about a device. Each of Volley's platforms declares its own."""

from typing import NamedTuple


class DeviceTraits(NamedTuple):
    """The defaults describe another plugin's platform, which runs vLLM's worker and scheduler."""

    # Whether Volley supplies the scheduler and the model runner.
    has_volley_engine: bool = False
    # Whether vLLM's own spellings for heads and suffix drafting run through Volley unasked.
    adopts_heads: bool = False
    # The values of the option `draft_weights`, default first.
    draft_weights: tuple[str, ...] = ("original",)
    # Whether work runs as it is issued, so that reading a result on the host costs no wait.
    is_synchronous: bool = False
    # Whether attention takes exact sequence lengths from the host, where others take a bound.
    needs_host_lengths: bool = False


def of_platform() -> DeviceTraits:
    from vllm.platforms import current_platform

    return getattr(type(current_platform), "speculator_traits", DeviceTraits())
