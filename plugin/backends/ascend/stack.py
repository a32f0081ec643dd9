"""Whether CANN, torch_npu and Triton are there and fit each other."""

import importlib
import re
from importlib.util import find_spec

import torch

# What torch_npu 2.14 asks for in its README.
OLDEST_CANN = "9.1"
INSTALL = "install 'vllm-volley[ascend]'"
SET_ENV = "install CANN and source its set_env.sh"


def _series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def cann_version() -> str:
    from torch_npu import npu

    return npu.utils.get_cann_version()


def problem() -> str | None:
    """What stops the backend, with the fix. It opens no device."""
    if find_spec("torch_npu") is None:
        return f"torch_npu is not installed ({INSTALL})"
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:  # It raises several kinds, for a missing library or a wrong torch.
        return f"torch_npu cannot be imported: {error} ({SET_ENV}, and use a CPU build of torch)"
    if _series(torch_npu.__version__) != _series(torch.__version__):
        return (
            f"torch_npu {torch_npu.__version__} does not fit torch {torch.__version__} ({INSTALL})"
        )
    if _series(cann := cann_version()) < _series(OLDEST_CANN):
        return f"CANN is {cann or 'missing'}, and {OLDEST_CANN} or later is needed ({SET_ENV})"
    if not torch_npu.npu.device_count():
        return "no Ascend NPU was found (check npu-smi info and ASCEND_RT_VISIBLE_DEVICES)"
    return _triton_problem()


def _triton_problem() -> str | None:
    try:
        driver = importlib.import_module("triton.backends").backends["ascend"].driver
    except (ImportError, KeyError):
        return f"Triton has no Ascend backend (uninstall triton and triton-ascend, then {INSTALL})"
    return None if driver.is_active() else f"Triton cannot find the bisheng compiler ({SET_ENV})"
