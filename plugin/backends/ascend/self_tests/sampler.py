"""Each of the sampler's kernels on the device, against the CPU backend's version of it.

An engine compiles them all as it starts, and a wrong one would change the text in silence.
"""

from collections.abc import Iterator

import numpy as np
import torch

from ....ops.self_tests import Mismatch
from ...base.host_kernels.sampler_cases import CASES, Step

# More than two of the widest kernel's blocks, and no multiple of 32.
VOCAB_SIZE = 33001


def _run(name: str, device: torch.device) -> list[np.ndarray]:
    torch.manual_seed(0)
    return [it.cpu().numpy() for it in CASES[name](Step(device, VOCAB_SIZE))]


def references() -> Iterator[dict[str, list[np.ndarray]]]:
    """For a process on the CPU backend. A process has only one version of each kernel."""
    from vllm.platforms import current_platform

    current_platform.register_triton_kernel_overrides()
    yield {name: _run(name, torch.device("cpu")) for name in CASES}


def check(name: str, expected: list[np.ndarray], device: torch.device) -> None:
    try:
        for actual, wanted in zip(_run(name, device), expected, strict=True):
            tolerance = 1e-3 if wanted.dtype.kind == "f" else 0
            torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=tolerance)
    except AssertionError as error:
        raise Mismatch(str(error)) from None
