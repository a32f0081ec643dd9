"""Whether CANN, torch, torch_npu and Triton fit each other, and the commands that mend them.

Versions are read from files, since importing a stack that does not fit can abort the process.
"""

import importlib
import os
import platform
import re
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...releases import SUPPORTED
from ...runtime import logger


class Stack(NamedTuple):
    """Each part's version, or "" for one that was not found."""

    python: str
    cann: str
    torch: str
    torchvision: str
    torch_npu: str
    triton_ascend: str


# What Huawei runs our vLLM on, newest first, from the metadata of the vllm-ascend release for it.
KNOWN_GOOD = (Stack("3.12", "9.2", "2.13", "0.28", "2.13", "3.6"),)
# The parts that must fit each other. Python and torchvision need only install.
JUDGED = "cann", "torch", "torch_npu", "triton_ascend"
# What torch_npu 2.14 asks for in its README, and the oldest that vllm-ascend still caters for.
OLDEST_CANN = "9.1"

_BEST = KNOWN_GOOD[0]
_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_HUAWEI = "--extra-index-url https://mirrors.huaweicloud.com/ascend/repos/pypi"
GET_TORCH = (
    f"pip install torch=={_BEST.torch}.0+cpu torchvision=={_BEST.torchvision}.0 "
    f"--index-url {_CPU_INDEX}"
)
GET_TORCH_NPU = f"pip install 'torch-npu=={_BEST.torch_npu}.*' {_HUAWEI}"
GET_VLLM = (
    "VLLM_TARGET_DEVICE=empty pip install "
    f"git+https://github.com/vllm-project/vllm@v{SUPPORTED['ascend'][-1]}.0 "
    f"--extra-index-url {_CPU_INDEX}"
)
# The two packages write the same files, so the one that is installed last wins.
GET_TRITON = (
    "pip uninstall -y triton triton-ascend",
    f"pip install 'triton-ascend=={_BEST.triton_ascend}.*' {_HUAWEI}",
)
SET_ENV = "source /usr/local/Ascend/ascend-toolkit/set_env.sh"
# vLLM's wheel on PyPI brings these, and they are all compiled against a CUDA build of torch.
DROP_CUDA = (
    "pip uninstall -y vllm torch torchvision torchaudio torchcodec torch-c-dlpack-ext "
    "flashinfer-python"
)


def _numbers(text: str, count: int = 2) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:count]))


def _run(*commands: str) -> str:
    return f"Run `{' && '.join(commands)}`"


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def _cann_version() -> str:
    if home := os.environ.get("ASCEND_HOME_PATH"):
        for package in ("toolkit", "all_cann"):
            for path in Path(home).glob(f"*-linux/ascend_{package}_install.info"):
                if match := re.search(r"(?im)^version=(\S+)", path.read_text()):
                    return match[1]
    return ""


def installed() -> Stack:
    return Stack(platform.python_version(), _cann_version(), *map(_version, Stack._fields[2:]))


def name_of(part: str) -> str:
    return {"cann": "CANN", "python": "Python"}.get(part, part.replace("_", "-"))


def describe(stack: Stack) -> str:
    return ", ".join(f"{name_of(part)} {getattr(stack, part) or 'unknown'}" for part in JUDGED)


def cuda_problem() -> str | None:
    spec = find_spec("torch")
    if not (spec and Path(str(spec.origin)).with_name("lib").joinpath("libc10_cuda.so").exists()):
        return None
    return f"torch {_version('torch')} is a CUDA build, and torch_npu needs a CPU build. " + _run(
        DROP_CUDA, GET_TORCH, GET_TORCH_NPU, GET_VLLM, *GET_TRITON
    )


def fault(found: Stack) -> str | None:
    """Why this set cannot work, with the fix."""
    if cuda := cuda_problem():
        return cuda if found.torch_npu else f"torch_npu is not installed, {cuda}"
    get_torch = _run(GET_TORCH, GET_TORCH_NPU)
    faults = (
        (not found.torch_npu, "torch_npu is not installed", get_torch),
        (
            _numbers(found.torch_npu) != _numbers(found.torch),
            f"torch_npu {found.torch_npu} does not fit torch {found.torch}",
            get_torch,
        ),
        (
            found.cann and _numbers(found.cann) < _numbers(OLDEST_CANN),
            f"CANN is {found.cann}, and {OLDEST_CANN} or later is needed",
            f"Install CANN {_BEST.cann}. {_run(SET_ENV)}",
        ),
        (not found.triton_ascend, "triton-ascend is not installed", _run(*GET_TRITON)),
        (
            _numbers(found.triton_ascend) == (3, 2) and _numbers(found.torch) >= (2, 14),
            f"triton-ascend {found.triton_ascend} compiles its launchers as C++17, and the "
            f"headers of torch {found.torch} need C++20",
            _run(GET_TORCH, GET_TORCH_NPU, *GET_TRITON),
        ),
        (
            _numbers(found.triton_ascend, 3) <= (3, 2, 0),
            f"triton-ascend {found.triton_ascend} cannot build its driver on CANN {OLDEST_CANN} "
            "or later",
            _run(*GET_TRITON),
        ),
    )
    return next((f"{cause}. {fix}" for applies, cause, fix in faults if applies), None)


def doubt(found: Stack) -> str | None:
    """The warning for a set that has no known fault, but is not known to work either."""
    for good in KNOWN_GOOD:
        if all(_numbers(getattr(found, part)) == _numbers(getattr(good, part)) for part in JUDGED):
            return None
    return (
        f"{describe(found)} is not a set that is known to work. If anything fails, install "
        f"{describe(_BEST)}"
    )


def problem() -> str | None:
    """What stops the backend, with the fix. It opens no device."""
    found = installed()
    if cause := fault(found):
        return cause
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:  # It raises several kinds, for a missing library or a wrong torch.
        return f"torch_npu cannot be imported: {error}. Install CANN {_BEST.cann}. {_run(SET_ENV)}"
    # Some images leave out the file that gives CANN's version.
    found = found._replace(cann=found.cann or torch_npu.npu.utils.get_cann_version())
    if not torch_npu.npu.device_count():
        return "no Ascend NPU was found (check npu-smi info and ASCEND_RT_VISIBLE_DEVICES)"
    if cause := fault(found) or _triton_problem():
        return cause
    if warning := doubt(found):
        logger.warning("Volley Ascend backend: %s.", warning)
    return None


def _triton_problem() -> str | None:
    try:
        driver = importlib.import_module("triton.backends").backends["ascend"].driver
    except Exception as error:  # A mixture of two releases' files fails in any way.
        return f"another Triton has overwritten triton-ascend ({error!r}). {_run(*GET_TRITON)}"
    if not driver.is_active():
        return f"Triton cannot find CANN's bisheng compiler. {_run(SET_ENV)}"
    return None
